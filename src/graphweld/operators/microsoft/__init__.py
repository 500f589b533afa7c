"""The operators of ONNX Runtime's own domain. Each expands to standard ones, as far as its signature honours it."""
