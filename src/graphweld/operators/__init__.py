"""What each ONNX operator computes, in NumPy. Serves constant folding and the host tier."""

# Importing a family registers its operators.
from graphweld.operators import casts, creation, elementwise, indexing, movement, reductions  # noqa: F401
from graphweld.operators.op import Op
from graphweld.operators.registry import Implementation, bind, implemented_types, is_deterministic

__all__ = ["Implementation", "Op", "bind", "implemented_types", "is_deterministic"]
