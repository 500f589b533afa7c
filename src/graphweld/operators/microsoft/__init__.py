"""The operators of ONNX Runtime's own domain. Most expand to standard ones. A signature says what each honours."""
