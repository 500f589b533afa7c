"""The names of ONNX Runtime, so that its clients can run on graphweld."""
