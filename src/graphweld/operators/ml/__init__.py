"""The operators of classical machine learning, in the domain `ai.onnx.ml`."""
