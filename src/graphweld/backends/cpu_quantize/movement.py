"""Moves QuantizeLinear up and DequantizeLinear down, so that what only moves data moves bytes.

Rounding commutes with all of these operators, so no result changes. Afterwards a QuantizeLinear follows the operator
that computes its input, and a DequantizeLinear comes just before the one that needs floats.
"""

import math

import numpy as np
import onnx_ir as ir

from graphweld.backends.cpu.common.operands import operand
from graphweld.backends.cpu_quantize.codings import DEQUANTIZE, QUANTIZE, coding_of, dequantizes_activation
from graphweld.rules import (
    Editor,
    Feature,
    View,
    allows,
    constant_of,
    graphs_within,
    is_constant,
    is_op,
    only_reader,
    producer_of,
    remove_dead_nodes,
    take_over,
    typed_like,
    views,
)

_VIEWS = ("Identity", *views(View.RESHAPE, View.TRANSPOSE))
_SLICES = views(View.SLICE)


def move_quantization(model: ir.Model) -> bool:
    """Runs views, MaxPool and Concat on 8-bit tensors, and drops round trips that change nothing."""
    editor, changed = Editor(model, annotated=True), False
    for graph in list(graphs_within(model.graph)):
        for node in list(graph):
            changed |= _sink_dequantize(editor, node)
        remove_dead_nodes(model.graph)
        pending = [node for node in graph if is_op(node, QUANTIZE)]
        while pending:
            moved = _hoist_quantize(editor, pending.pop())
            changed |= moved is not None
            pending += moved or []
    remove_dead_nodes(model.graph)
    return changed


def _moved_operands(node: ir.Node) -> list[ir.Value]:
    """Return the inputs whose elements the node only moves or picks from, in a way that works on 8 bits."""
    if is_op(node, *_VIEWS, *_SLICES, "Gather") or (
        is_op(node, "MaxPool") and len(node.outputs) == 1 and allows(node, Feature.BYTE_POOLING)
    ):
        return [value for value in node.inputs[:1] if value is not None]
    return [value for value in node.inputs if value is not None] if is_op(node, "Concat") else []


def _sink_dequantize(editor: Editor, node: ir.Node) -> bool:
    operands = _moved_operands(node)
    sources = [value.producer() for value in operands]
    if not sources or not all(source is not None and is_op(source, DEQUANTIZE) for source in sources):
        return False
    first, codings = sources[0], {coding_of(source) for source in sources}
    assert first is not None
    # A scale that is known only at run time might be negative, and would then turn a maximum into a minimum.
    at_run_time = dequantizes_activation(first) and not is_op(node, "MaxPool", "Concat")
    if not at_run_time and (None in codings or len(codings) > 1):
        return False
    if is_constant(first.inputs[0]) and not is_op(node, "Gather"):
        return False
    codes = [source.inputs[0] for source in sources if source is not None]
    assert node.graph is not None and codes[0] is not None
    outputs = _stand_in(editor, node, [*codes, *node.inputs[len(codes) :]])
    for old, moved in zip(node.outputs, outputs, strict=True):
        restored = editor.before(node).op(DEQUANTIZE, moved, *first.inputs[1:], name=f"{old.name}_dequantized")
        take_over(old, typed_like(restored, old))
    return True


def _stand_in(editor: Editor, node: ir.Node, inputs: list[ir.Value | None]) -> list[ir.Value]:
    """Put the same operator, under the same name, before the node, which is about to die."""
    build = editor.before(node)
    outputs = build.repeat(node, inputs)
    (copy,) = build.nodes
    node.name, copy.name = copy.name, node.name
    return [typed_like(new, old, new.dtype) for new, old in zip(outputs, node.outputs, strict=True)]


def _hoist_quantize(editor: Editor, node: ir.Node) -> list[ir.Node] | None:
    """Move the node up by one step. Return the QuantizeLinear nodes that may move further, or None if it stays."""
    floats, codes, coding = node.inputs[0], node.outputs[0], coding_of(node)
    source = producer_of(floats)
    if coding is None or floats is None or source is None:
        return None
    if is_op(source, DEQUANTIZE) and coding_of(source) == coding:
        if codes.is_graph_output():
            take_over(
                codes,
                typed_like(editor.before(node).op("Identity", source.inputs[0], name=f"{codes.name}_copy"), codes),
            )
        else:
            codes.replace_all_uses_with(operand(source, 0))
        _remove(node)
        return []
    if only_reader(floats) is not node:
        return None
    if is_op(source, "Mul"):
        return [node] if _hoist_scaling(editor, source) else None
    # What picks out a part is left alone, as the whole would have to be quantized.
    operands = _moved_operands(source) if is_op(source, *_VIEWS, "Concat", "MaxPool") else []
    if not operands or any(is_constant(value) for value in operands):
        return None
    hoisted = {
        value: typed_like(editor.before(source).repeat(node, [value, *node.inputs[1:]])[0], value, codes.dtype)
        for value in dict.fromkeys(operands)
    }
    (moved,) = _stand_in(editor, source, [*(hoisted[value] for value in operands), *source.inputs[len(operands) :]])
    take_over(codes, moved)
    _remove(node, source)
    return [producer for value in hoisted.values() if (producer := value.producer()) is not None]


def _hoist_scaling(editor: Editor, scaling: ir.Node) -> bool:
    """Swap a Mul by a constant with the view before it, as when the result of attention is smoothed."""
    floats, factors = scaling.inputs if is_constant(scaling.inputs[1]) else scaling.inputs[::-1]
    view, array = producer_of(floats), constant_of(factors)
    if (
        floats is None
        or view is None
        or array is None
        or not is_op(view, *_VIEWS)
        or only_reader(floats) is not scaling
    ):
        return False
    source = view.inputs[0]
    if source is None or floats.shape is None or source.shape is None or array.ndim > len(floats.shape):
        return False
    array = _before_view(view, array.reshape((1,) * (len(floats.shape) - array.ndim) + array.shape))
    if array is None:
        return False
    build = editor.before(view)
    (scaled,) = build.repeat(scaling, [source, build.constant(array, f"{scaling.name}_factors")])
    (moved,) = _stand_in(editor, view, [typed_like(scaled, source), *view.inputs[1:]])
    take_over(scaling.outputs[0], moved)
    _remove(scaling, view)
    return True


def _before_view(view: ir.Node, factors: np.ndarray) -> np.ndarray | None:
    """Return the factors that do to the view's input what these, which have its full rank, do to its output."""
    before, after = operand(view, 0).shape, view.outputs[0].shape
    assert before is not None and after is not None
    if any(size not in (1, wanted) for size, wanted in zip(factors.shape, after, strict=True)):
        return None
    if view.op_type == "Transpose":
        order = view.attributes.get_ints("perm") or range(factors.ndim)[::-1]
        return np.ascontiguousarray(factors.transpose(np.argsort(order)))
    if factors.size == 1:
        return factors.reshape(())
    sizes: list[int] = []
    for size in list(before)[::-1]:
        if not isinstance(size, int) or math.prod(sizes) == factors.size:
            break
        sizes.insert(0, size)
    return factors.reshape(sizes) if math.prod(sizes) == factors.size == factors.shape[-1] else None


def _remove(*nodes: ir.Node) -> None:
    """Remove dead nodes at once, so that they do not count as readers."""
    assert nodes[0].graph is not None
    nodes[0].graph.remove(nodes, safe=True)
