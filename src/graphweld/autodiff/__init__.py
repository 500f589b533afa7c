"""Reverse-mode gradients, built as ordinary ONNX nodes."""

# Importing a family registers its rules.
from graphweld.autodiff import (  # noqa: F401
    elementwise,
    losses,
    matrices,
    movement,
    normalization,
    reductions,
    resize,
    windows,
)
from graphweld.autodiff.model import grad

__all__ = ["grad"]
