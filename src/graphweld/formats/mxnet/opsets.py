"""Spells a translated model for the operator set that it is to have."""

import onnx
import onnx_ir as ir

from graphweld.formats.mxnet.translation import OPSET
from graphweld.graph.cleanup import remove_dead_nodes
from graphweld.graph.editing import Editor
from graphweld.graph.queries import bodies_of, describe
from graphweld.graph.shapes import infer_shapes
from graphweld.graph.spelling import is_spelled_otherwise
from graphweld.operators.sizes import UnknownError

# From operator set 21 on, ONNX Runtime 1.32 fails to load a model that reshapes between int8 conversions.
_INT8_OPSET = 19
# Reshape can give an empty axis from the first of these. None of them changes the meaning of what is translated to.
_OPSETS = range(14, 25)


def settle_opset(model: ir.Model, wanted: int | None) -> None:
    """Raises ValueError if the model needs more than the operator set has."""
    if wanted is not None and wanted not in _OPSETS:
        raise ValueError(f"opset must be from {_OPSETS[0]} to {_OPSETS[-1]}, not {wanted!r}")
    nodes = list(model.graph.all_nodes())
    is_int8 = any(node.op_type in ("QuantizeLinear", "DequantizeLinear") for node in nodes)
    opset = int(wanted or (_INT8_OPSET if is_int8 else OPSET))
    if opset == OPSET:
        return
    outdated = [node for node in nodes if is_spelled_otherwise(node, opset)]
    if outdated:
        infer_shapes(model)
    for graph in (model.graph, *(body for node in nodes for body in bodies_of(node))):
        graph.opset_imports[""] = opset
    for node in nodes:
        node.version = None
    editor = Editor(model, annotated=True)
    for node in outdated:
        build, attributes = editor.after(node), {name: item.value for name, item in node.attributes.items()}
        try:
            build.finish(build.ops(node.op_type, node.inputs, len(node.outputs), **attributes))
        except UnknownError as reason:
            raise ValueError(f"{describe(node)} does not fit operator set {opset}: {reason}") from None
    remove_dead_nodes(model.graph)
    if wanted is not None:
        try:
            onnx.checker.check_model(ir.to_proto(model), full_check=True)
        except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
            raise ValueError(f"the model needs a later operator set than {opset}: {error}") from None
