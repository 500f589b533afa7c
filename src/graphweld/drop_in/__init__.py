"""Stands in for ONNX Runtime's Python API, so that its clients run on graphweld with one changed line."""
