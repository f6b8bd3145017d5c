"""Narrower types for each layer, chosen by their cost and by their error on samples."""
