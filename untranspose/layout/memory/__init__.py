"""Tensors in memory: orders, symbolic sizes as integers, views of the same data, and the nodes that move it."""
