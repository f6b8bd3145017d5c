"""Patterns for computations that exporters spell out and runtimes fuse. Passes replace them or keep them whole."""
