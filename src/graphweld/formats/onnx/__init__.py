"""ONNX files."""

# The location of weights inside the model's own file. No file has this name, since a path cannot hold a NUL.
SAME_FILE = "\0"


class Malformed(Exception):
    """What is wrong with a model. The reader adds the file's name."""
