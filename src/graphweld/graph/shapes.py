"""Element types and symbolic shapes."""

import contextlib

import onnx_ir as ir
from onnx_shape_inference import infer_symbolic_shapes

from graphweld.graph.copying import share_opsets


def infer_shapes(model: ir.Model) -> None:
    """Give every value the type and shape that can be worked out, in place."""
    share_opsets(model)
    with contextlib.suppress(Exception):
        infer_symbolic_shapes(model, warn_on_missing=False)
