"""Proving with onnxruntime that two models agree."""
