"""Spells a translated model for the operator set that it is to have."""

import itertools
import numbers

import onnx
import onnx_ir as ir

from graphweld.errors import GraphweldError
from graphweld.formats.mxnet import OPSETS
from graphweld.formats.mxnet.translation import OPSET
from graphweld.graph.cleanup import remove_dead_nodes
from graphweld.graph.editing import Editor
from graphweld.graph.queries import bodies_of, describe, is_op
from graphweld.graph.shapes import infer_shapes
from graphweld.graph.spelling import is_spelled_otherwise
from graphweld.operators.sizes import UnknownError

_INT8_OPSET = 19  # which needs no conversions added for ONNX Runtime's sake
_TYPED_QUANTIZE_OPSET = 21
_MOVERS = ("MaxPool", "Reshape", "Slice", "Squeeze", "Transpose", "Unsqueeze")
_SHIFTED_REGIONS_OPSET = 16  # before it, RoiAlign has no choice of coordinates


def check_opset(wanted: int | None) -> None:
    if wanted is not None and not (isinstance(wanted, numbers.Real) and wanted in OPSETS):
        raise GraphweldError(f"opset must be a whole number from {OPSETS[0]} to {OPSETS[-1]}, not {wanted!r}")


def settle_opset(model: ir.Model, wanted: int | None) -> None:
    """Raises ValueError if the model needs more than the operator set has."""
    nodes = list(model.graph.all_nodes())
    is_int8 = any(node.op_type in ("QuantizeLinear", "DequantizeLinear") for node in nodes)
    opset = int(wanted or (_INT8_OPSET if is_int8 else OPSET))
    if is_int8 and opset >= _TYPED_QUANTIZE_OPSET:
        _requantize_moved_values(model)
    if opset == OPSET:
        return
    outdated = [node for node in nodes if is_spelled_otherwise(node, opset)]
    if outdated:
        infer_shapes(model)
    for graph in (model.graph, *(body for node in nodes for body in bodies_of(node))):
        graph.opset_imports[""] = opset
    for node in nodes:
        node.version = None
        is_unshifted = node.attributes.get_string("coordinate_transformation_mode") == "output_half_pixel"
        if is_unshifted and opset < _SHIFTED_REGIONS_OPSET:
            del node.attributes["coordinate_transformation_mode"]
    editor = Editor(model, annotated=True)
    for node in outdated:
        build, attributes = editor.after(node), {name: item.value for name, item in node.attributes.items()}
        try:
            build.finish(build.ops(node.op_type, node.inputs, len(node.outputs), **attributes))
        except UnknownError as reason:
            raise ValueError(f"{describe(node)} does not fit operator set {opset}: {reason}") from None
    remove_dead_nodes(model.graph)
    if opset < OPSET and wanted is not None:
        infer_shapes(model)
        misfits = [node for node in model.graph.all_nodes() if not _fits(node, opset)]
        if misfits:
            node = max(misfits, key=lambda node: _first_to_fit(node, opset))
            raise ValueError(f"{describe(node)} needs operator set {_first_to_fit(node, opset)} or later, not {opset}")


def _requantize_moved_values(model: ir.Model) -> None:
    """Round dequantized int8 again wherever it was only moved, which changes no value.

    Otherwise ONNX Runtime 1.32 adds these conversions itself, with an `output_dtype` that its next pass contradicts.
    """
    infer_shapes(model)
    editor = Editor(model, annotated=True)
    for node in [node for node in model.graph.all_nodes() if is_op(node, *_MOVERS)]:
        moved, data = node.outputs[0], node.inputs[0]
        source = None if data is None else data.producer()
        if source is None or not is_op(source, "DequantizeLinear") or "axis" in source.attributes:
            continue
        _, scale, zero = source.inputs
        is_quantized_next = all(is_op(reader, "QuantizeLinear") for reader in moved.consumers())
        if zero is not None and zero.dtype == ir.DataType.INT8 and (moved.is_graph_output() or not is_quantized_next):
            build = editor.after(node)
            again = build.op(node.op_type, *node.inputs, **{name: item.value for name, item in node.attributes.items()})
            build.finish([build.op("DequantizeLinear", build.op("QuantizeLinear", again, scale, zero), scale, zero)])
    remove_dead_nodes(model.graph)


def _first_to_fit(node: ir.Node, lowest: int) -> int:
    return next((opset for opset in range(lowest, OPSET) if _fits(node, opset)), OPSET)


def _fits(node: ir.Node, opset: int) -> bool:
    """Whether the operator set has the node's operator, with its attributes, inputs and types."""
    if not onnx.defs.has(node.op_type, opset):
        return False
    schema = onnx.defs.get_schema(node.op_type, opset)
    formals = itertools.chain(schema.inputs, itertools.cycle(schema.inputs[-1:]))
    return (
        node.attributes.keys() <= schema.attributes.keys()
        and len(node.inputs) <= schema.max_input
        and all(
            value is None or value.dtype is None or f"tensor({value.dtype.name.lower()})" in formal.types
            for value, formal in zip(node.inputs, formals, strict=False)
        )
    )
