"""Simplifies the reshaping that exporters write, so that less is left to match and to evaluate for each new shape."""

import onnx_ir as ir

from graphweld.graph.editing import Editor
from graphweld.graph.queries import input_at, is_constant, is_op
from graphweld.operators.sizes import UnknownError


def merge_transposes(editor: Editor, node: ir.Node) -> bool:
    outer = _order_of(editor, node)
    source = _producer(node)
    inner = outer and _order_of(editor, source)
    if not outer or not inner or len(inner) != len(outer) or source is None or source.inputs[0] is None:
        return False
    build = editor.after(node)
    return build.finish([build.transpose(source.inputs[0], [inner[axis] for axis in outer])])


def unflatten_transpose(editor: Editor, node: ir.Node) -> bool:
    """Flattening the leading axes, transposing the others and restoring the leading ones is one Transpose.

    PyTorch transposes the keys of attention in this way, and the flattening would cost a copy.
    """
    middle = _producer(node) if is_op(node, "Reshape") else None
    order, first = _order_of(editor, middle), _producer(middle)
    if not order or order[0] != 0 or first is None or not is_op(first, "Reshape") or first.inputs[0] is None:
        return False
    before, flat, after = (editor.fact(value).shape for value in (first.inputs[0], first.outputs[0], node.outputs[0]))
    if before is None or flat is None or len(flat) != len(order) or len(before) < len(flat):
        return False
    extra = len(before) - len(flat)
    whole = [*range(extra), *(axis + extra for axis in order)]
    if before[extra + 1 :] != flat[1:] or after != tuple(before[axis] for axis in whole):
        return False
    build = editor.after(node)
    return build.finish([build.transpose(first.inputs[0], whole)])


def fix_reshape_target(editor: Editor, node: ir.Node) -> bool:
    """Write a computed target as a constant, with 0 for a size that is kept and -1 for what is left."""
    if not is_op(node, "Reshape") or len(node.inputs) != 2 or len(node.outputs) != 1 or is_constant(node.inputs[1]):
        return False
    call = editor.inference.call(node)
    source, wanted, result = call.fact(0).shape or (), call.fact(1).content, editor.fact(node.outputs[0]).shape
    if wanted is None or result is None or wanted.shape != (len(result),) or None in wanted.tolist() or 0 in result:
        return False
    target = [
        dim if isinstance(dim, int) else 0 if source[axis : axis + 1] == (dim,) else -1
        for axis, dim in enumerate(result)
    ]
    # Beside a size that may be zero, -1 has no answer. It is used there only if the model did so itself.
    if target.count(-1) > 1 or (-1 in target and 0 in target and wanted[target.index(-1)] != -1):
        return False
    build = editor.after(node)
    return build.finish([build.op("Reshape", node.inputs[0], target)])


def read_sizes_at_origin(editor: Editor, node: ir.Node) -> bool:
    """Take sizes from the first values that have them. A Shape that reads an inner value stops its fusion."""
    if not is_op(node, "Shape") or len(node.inputs) != 1 or len(node.outputs) != 1:
        return False
    content, build = editor.fact(node.outputs[0]).content, editor.after(node)
    try:
        origins = [
            value for dim in build.shape(node.inputs[0]) for value, _ in editor.origins(dim, node.graph).values()
        ]
    except UnknownError:
        return False
    return content is not None and node.inputs[0] not in origins and build.finish([build.sizes(content.tolist())])


def _producer(node: ir.Node | None) -> ir.Node | None:
    operand = None if node is None else input_at(node, 0)
    return None if operand is None else operand.producer()


def _order_of(editor: Editor, node: ir.Node | None) -> list[int] | None:
    if node is None or not is_op(node, "Transpose") or len(node.inputs) != 1 or len(node.outputs) != 1:
        return None
    # A shape was inferred only if the permutation is sound.
    call, shape = editor.inference.call(node), editor.fact(node.outputs[0]).shape
    if shape is None or call.fact(0).shape is None:
        return None
    return list(call.attribute("perm") or reversed(range(len(shape))))
