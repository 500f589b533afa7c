"""Rules for tensors with no elements, whose other sizes cannot be read off their data."""

import contextlib

import onnx_ir as ir

from graphweld.graph.editing import Editor
from graphweld.graph.inference.facts import RULE_ERRORS
from graphweld.graph.queries import is_op, is_read
from graphweld.operators.axes import normalize_axis
from graphweld.operators.sizes import Dim
from graphweld.operators.slicing import is_placeholder

_RESHAPED = "graphweld.rows_reshaped"


def drop_placeholders(editor: Editor, node: ir.Node) -> bool:
    """Take from a Concat the operands that never add anything, so that their sizes cast no doubt on the result's."""
    if not is_op(node, "Concat"):
        return False
    axis = node.attributes.get_int("axis", 1)
    kept = [x for x in node.inputs if x is None or not is_placeholder(editor.fact(x).shape or (), axis)]
    if len(kept) in (0, len(node.inputs)):
        return False
    build = editor.after(node)
    return build.finish(build.repeat(node, kept))


def restore_row_sizes(editor: Editor, node: ir.Node) -> bool:
    """Reshape what a Loop or Scan stacks: after no trips there is no row to take the free sizes from."""
    if not is_op(node, "Loop", "Scan") or _RESHAPED in node.metadata_props:
        return False
    node.metadata_props[_RESHAPED] = "1"
    with contextlib.suppress(*RULE_ERRORS):
        body = node.attributes["body"].as_graph()
        if node.op_type == "Loop":
            carried = len(body.inputs) - 2
            rows = body.outputs[1 + carried :]
        else:
            carried = len(body.inputs) - node.attributes["num_scan_inputs"].as_int()
            rows = body.outputs[carried:]
        axes = node.attributes.get_ints("scan_output_axes") or [0] * len(rows)
        for stacked, row, axis in zip(node.outputs[carried:], rows, axes, strict=False):
            if is_read(stacked) and editor.fact(stacked).shape is not None:
                _reshape_rows(editor, node, stacked, row, axis)
    return False


def _reshape_rows(editor: Editor, node: ir.Node, stacked: ir.Value, row: ir.Value, axis: int) -> None:
    build = editor.after(node)
    sizes = list(build.shape(row))
    position = normalize_axis(axis, len(sizes) + 1)
    sizes.insert(position, build.shape(stacked)[position])
    # A zero keeps the size that the loop gave, as it must for one that only the body can work out.
    target: list[Dim] = [0] * len(sizes)
    for index, (size, given) in enumerate(zip(sizes, build.shape(stacked), strict=True)):
        with contextlib.suppress(*RULE_ERRORS):
            if size != given and editor.origins(size, node.graph):
                target[index] = size
    if target == [0] * len(sizes):
        return
    readers = stacked.uses()
    reshaped = build.op("Reshape", stacked, build.sizes(target))
    editor.take_over(stacked, reshaped, readers=False)
    stacked.name = editor.value_names.fresh(f"{stacked.name}/stacked")
    for reader, index in readers:
        reader.replace_input_with(index, reshaped)
