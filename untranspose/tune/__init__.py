"""Measures inference time, and settles by measurement what the target's costs can only guess."""
