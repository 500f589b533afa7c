"""ONNX files."""


class Malformed(Exception):
    """What is wrong with a model. The reader adds the file's name."""
