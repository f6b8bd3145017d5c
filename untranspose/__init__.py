"""A layout optimizer for ONNX."""
