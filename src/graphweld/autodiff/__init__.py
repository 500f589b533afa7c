"""Reverse-mode gradients, built as ordinary ONNX nodes."""

from graphweld.autodiff.model import grad

__all__ = ["grad"]
