"""Raises a model to operator set 13 for quantizing, or to 16 for gradients. Nothing else changes a model's."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from graphweld.graph.editing import Editor
from graphweld.graph.names import take_over
from graphweld.graph.plain import to_op
from graphweld.graph.prepare import prepare
from graphweld.graph.queries import all_graphs, constant_of, describe, input_at, rank_of
from graphweld.graph.shapes import infer_shapes
from graphweld.operators.versions import MOVED_TO_INPUTS, Feature

PER_CHANNEL_OPSET = int(Feature.CHANNEL_SCALES)
_FIRST_IR_VERSION = 7


def update_opset(model: ir.Model) -> bool:
    """Raises an old model to operator set 13, which has scales for each channel and pooling of 8 bits."""
    if model.opset_imports.get("", 0) >= PER_CHANNEL_OPSET or obstacle_to_raising(model) is not None:
        return False
    raise_opset(model)
    prepare(model)
    return True


def obstacle_to_raising(model: ir.Model, target: int = PER_CHANNEL_OPSET) -> str | None:
    """Say why `raise_opset` cannot keep the model's meaning, if that is so."""
    version = model.opset_imports.get("", target)
    if version >= target:
        return None
    if version < 7:
        return f"operator set {version} is older than 7"
    for node in (node for graph in all_graphs(model) for node in graph if node.domain == ""):
        old_form = node.op_type == "Scan" or node.attributes.get_int("spatial", 1) == 0
        if (version < 9 and old_form) or (version < 13 and any(item.is_ref() for item in node.attributes.values())):
            return f"{describe(node)} has no counterpart in operator set {target}"
        if version < 14 <= target and node.op_type == "BatchNormalization" and len(node.outputs) > 1:
            return f"{describe(node)} is in training mode. Export it with operator set 14 or later"
    return None


def raise_opset(model: ir.Model, target: int = PER_CHANNEL_OPSET) -> None:
    """Rewrite the model in place, for a target from 13 to 16. Check `obstacle_to_raising` first."""
    infer_shapes(model)  # an old Softmax stays one node only if its rank is known
    editor = Editor(model, annotated=True)
    written = model.opset_imports.setdefault("", target)
    versions = {graph: graph.opset_imports.get("", written) for graph in all_graphs(model)}
    for graph, version in versions.items():
        if version < target:
            for node in [node for node in graph if node.domain == ""]:
                if version < 13:
                    _raise_to_13(editor, node, version)
                if node.op_type == "RoiAlign" and target == 16:
                    node.attributes.add(ir.AttrString("coordinate_transformation_mode", "output_half_pixel"))
                node.version = None
            graph.opset_imports[""] = target
    model.ir_version = max(model.ir_version, _FIRST_IR_VERSION)


def _raise_to_13(editor: Editor, node: ir.Node, version: int) -> None:
    since, names = MOVED_TO_INPUTS.get(node.op_type, (0, ()))
    if version < since <= PER_CHANNEL_OPSET:
        _set_inputs(node, to_op(node).arrange(node.inputs, lambda array: _constant_for(editor, node, array)))
        for name in names:
            node.attributes.pop(name, None)
    if node.op_type in ("Softmax", "LogSoftmax", "Hardmax"):
        _raise_softmax(editor, node)
    elif node.op_type in ("Upsample", "Resize"):
        _raise_resize(node, version)
    elif node.op_type == "Scatter":
        node.op_type = "ScatterElements"
    elif node.op_type == "Dropout":
        node.attributes.pop("ratio", None)
    elif node.op_type == "BatchNormalization":
        node.attributes.pop("spatial", None)


def _constant_for(editor: Editor, node: ir.Node, array: np.ndarray) -> ir.Value:
    """A node's result, since a function's body can hold no initializer. A lone number takes the type of the data."""
    data = node.inputs[0]
    if array.ndim == 0 and data is not None and data.dtype is not None:
        with np.errstate(over="ignore"):
            array = array.astype(data.dtype.numpy())
    return editor.before(node).op("Constant", value=ir.tensor(array))


def _raise_softmax(editor: Editor, node: ir.Node) -> None:
    """These used to work on the input flattened to two axes."""
    axis, data = node.attributes.get_int("axis", 1), node.inputs[0]
    node.attributes["axis"] = ir.AttrInt64("axis", -1)
    if axis != -1 and axis + 1 != rank_of(data):
        build = editor.before(node)
        rows = build.op(node.op_type, build.op("Flatten", data, axis=axis), axis=-1)
        take_over(node.outputs[0], build.op("Reshape", rows, build.op("Shape", data)))


def _raise_resize(node: ir.Node, version: int) -> None:
    if version >= 11 and node.op_type == "Resize":  # an empty tensor used to stand for an omitted input
        constants = [constant_of(value) for value in node.inputs]
        kept = zip(node.inputs, constants, strict=True)
        _set_inputs(node, [value if array is None or array.size else None for value, array in kept])
        return
    if len(node.inputs) == 2:
        _set_inputs(node, [node.inputs[0], None, node.inputs[1]])
    scales = constant_of(input_at(node, 2))
    shrinks = scales is not None and bool((scales < 1).any())
    node.op_type = "Resize"
    node.attributes.add(ir.AttrString("coordinate_transformation_mode", "asymmetric"))
    node.attributes.add(ir.AttrString("nearest_mode", "ceil" if shrinks else "floor"))


def _set_inputs(node: ir.Node, given: Sequence[ir.Value | None]) -> None:
    inputs = list(given)
    while inputs[-1] is None:
        inputs.pop()
    node.resize_inputs(len(inputs))
    for index, value in enumerate(inputs):
        node.replace_input_with(index, value)
