"""Keeps the programs of ONNX files in the user's cache, so that a later start skips `onnx` and the compiler."""
