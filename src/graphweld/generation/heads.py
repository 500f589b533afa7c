"""Reads and edits a decoder's graph, so that a run gives the logits of just the tokens that are wanted."""

import onnx_ir as ir

from graphweld.graph.cleanup import remove_dead_nodes
from graphweld.graph.queries import (
    all_graphs,
    constant_tensor,
    input_at,
    integers_at,
    is_constant,
    is_op,
    producer_of,
    rank_of,
)

ROWS = "graphweld_logit_rows"
_BEYOND_ANY_LENGTH = 2**31 - 1
_HALVES = (ir.DataType.FLOAT16, ir.DataType.BFLOAT16)
_ROUNDING = {"QuantizeLinear", "DynamicQuantizeLinear", "DynamicQuantizeMatMul", "QAttention"}


def logits_of(model: ir.Model) -> ir.Value:
    return next((value for value in model.graph.outputs if value.name == "logits"), model.graph.outputs[0])


def gives_last_row_only(model: ir.Model) -> bool:
    shape = logits_of(model).shape
    return shape is not None and len(shape) == 3 and shape[1] == 1


def add_choice_of_rows(model: ir.Model) -> bool:
    """Add the input `ROWS`: the tokens that reach the output head, counted from the end. Return whether it could.

    A model that gave every token's logits is spared most of that product, and one that gave the last can give more.
    """
    logits = logits_of(model)
    path = _path_from_head(logits)
    if not path or rank_of(logits) != 3 or (hidden := path[-1].inputs[0]) is None:
        return False
    rows = ir.val(ROWS, ir.DataType.INT64, ir.Shape([ROWS]))
    gather = ir.node("Gather", [_before_last_row(hidden), rows], {"axis": 1}, name=f"{ROWS}/Gather")
    gather.outputs[0].name = f"{ROWS}/hidden"
    model.graph.inputs.append(rows)
    model.graph.insert_before(path[-1], gather)
    path[-1].replace_input_with(0, gather.outputs[0])
    for node in path:
        node.outputs[0].shape = None
    logits.shape = ir.Shape([None, ROWS, None])
    remove_dead_nodes(model.graph)
    return True


def _path_from_head(logits: ir.Value) -> list[ir.Node]:
    """The nodes from the logits back to their product, if all treat each token alone and serve nothing else."""
    path: list[ir.Node] = []
    value = logits
    while (node := value.producer()) is not None and len(value.uses()) + value.is_graph_output() == 1:
        path.append(node)
        if node.op_type in ("MatMul", "MatMulNBits") and all(map(_is_weight, node.inputs[1:])):
            return path
        varying = [operand for operand in node.inputs if operand is not None and not _is_vector(operand)]
        if not is_op(node, "Add", "Mul", "Div", "Tanh", "Cast", "Identity") or len(varying) != 1:
            break
        (value,) = varying
    return []


def _is_vector(value: ir.Value) -> bool:
    return (tensor := constant_tensor(value)) is not None and len(tensor.shape) <= 1


def _is_weight(value: ir.Value | None) -> bool:
    source = producer_of(value, "Transpose", "Cast", "DequantizeLinear", "Identity")
    return value is None or is_constant(value) or (source is not None and all(map(_is_weight, source.inputs)))


def _before_last_row(hidden: ir.Value) -> ir.Value:
    """The value that `hidden` is the last token of, or else itself."""
    node = producer_of(hidden)
    if node is None:
        return hidden
    if is_op(node, "Slice") and integers_at(node, 1) == [-1] and integers_at(node, 3) in ([1], [-2]):
        to_the_end = (integers_at(node, 2) or [0])[0] >= _BEYOND_ANY_LENGTH and integers_at(node, 4) in ([], [1])
        return node.inputs[0] or hidden if to_the_end else hidden
    rank = 1
    if is_op(node, "Unsqueeze") and integers_at(node, 1) == [1]:
        node, rank = producer_of(node.inputs[0]), 0
    if node is not None and is_op(node, "Gather") and node.attributes.get_int("axis", 0) == 1:
        index = constant_tensor(input_at(node, 1))
        if index is not None and len(index.shape) == rank and integers_at(node, 1) == [-1]:
            return node.inputs[0] or hidden
    return hidden


def obstacle_to_guessing(model: ir.Model) -> str | None:
    """Why several tokens in one run might differ from one at a time by more than float32's rounding.

    Their sums are taken in another order. Rounding to fewer bits turns a difference in the last bit into a whole step.
    """
    for graph in all_graphs(model):
        for node in graph:
            narrows = is_op(node, "Cast") and node.attributes.get_int("to", 0) in _HALVES
            if narrows or node.op_type in _ROUNDING or node.attributes.get_int("accuracy_level", 0) > 1:
                return "the model rounds its activations"
            if is_op(node, "If") and producer_of(node.inputs[0]) is not None:
                return "the model may branch on the length"
    if any(value.dtype in _HALVES for value in (*model.graph.inputs, *model.graph.outputs)):
        return "the model rounds its activations"
    return None
