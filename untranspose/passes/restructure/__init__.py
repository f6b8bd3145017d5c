"""Exact algebra that does less work."""
