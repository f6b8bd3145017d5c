"""Recognizers for computations that exporters spell out and runtimes fuse.

The rules in `passes/fuse` replace them by standard operators. Where the opset has none, other passes keep them whole.
"""
