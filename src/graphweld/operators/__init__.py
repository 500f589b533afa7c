"""What each ONNX operator computes, in NumPy. Serves constant folding and the host tier."""

# Importing a family registers its operators.
from graphweld.operators import (  # noqa: F401
    casts,
    chance,
    convolution,
    creation,
    detection,
    elementwise,
    indexing,
    losses,
    matrices,
    movement,
    normalization,
    pooling,
    quantized,
    recurrent,
    reductions,
    resize,
    sampling,
    sequences,
    spectral,
)
from graphweld.operators.op import Op
from graphweld.operators.registry import Implementation, bind, implemented_types, is_deterministic

__all__ = ["Implementation", "Op", "bind", "implemented_types", "is_deterministic"]
