"""Removes casts that provably change nothing, such as the last two of Cast, Unsqueeze, Cast, Cast to one type."""

from itertools import pairwise

import onnx_ir as ir

from graphweld.backends.cpu.common.operands import Verdict, operand
from graphweld.backends.cpu.common.rules import Rewrite
from graphweld.rules import Builder, Chain, Grow, Step, Subgraph, View, sizes_of, views

_Type = ir.DataType
_CASTS = ("Cast", "CastLike")
_MOVES = ("Identity", *views(View.BROADCAST, View.RESHAPE, View.TRANSPOSE))
_SIGNED = (_Type.INT8, _Type.INT16, _Type.INT32, _Type.INT64)
_UNSIGNED = (_Type.UINT8, _Type.UINT16, _Type.UINT32, _Type.UINT64)
# Bits of the significand, the hidden one included, and of the exponent.
_FLOATS = {_Type.FLOAT16: (11, 5), _Type.BFLOAT16: (8, 8), _Type.FLOAT: (24, 8), _Type.DOUBLE: (53, 11)}


class RemoveCasts(Rewrite):
    """Removes a cast to the same type, and a round trip through types that hold every value."""

    name = "remove_casts"
    inference_only = False

    def create_selector(self) -> Chain:
        between = Grow(lambda node: node.domain == "" and node.op_type in _CASTS + _MOVES, limit=8)
        return Chain(Step(*_CASTS), between, where=_changes_nothing)

    def create_node(self, subgraph: Subgraph) -> ir.Value:
        build, value = Builder(subgraph.nodes[0]), operand(subgraph.nodes[0], 0)
        for node in subgraph.nodes:
            if node.op_type in _MOVES:
                (value,) = build.repeat(node, [value, *node.inputs[1:]], sizes=sizes_of(node.outputs[0]))
        return value


def holds_every_value(wide: ir.DataType | None, narrow: ir.DataType | None) -> bool:
    if wide is None or narrow is None:
        return False
    if wide == narrow:
        return True
    if narrow in _FLOATS:
        return wide in _FLOATS and all(more >= less for more, less in zip(_FLOATS[wide], _FLOATS[narrow], strict=True))
    if narrow != _Type.BOOL and narrow not in _SIGNED + _UNSIGNED:
        return False
    bits = 1 if narrow == _Type.BOOL else narrow.bitwidth - (narrow in _SIGNED)
    if wide in _FLOATS:
        return bits <= _FLOATS[wide][0]
    if wide in _SIGNED:
        return bits < wide.bitwidth
    return wide in _UNSIGNED and narrow not in _SIGNED and bits <= wide.bitwidth


def _changes_nothing(chain: Chain) -> Verdict:
    nodes = chain.nodes
    source = operand(nodes[0], 0)
    if nodes[-1].op_type not in _CASTS or source.dtype is None or nodes[-1].outputs[0].dtype != source.dtype:
        return False
    for previous, node in pairwise(nodes):
        made = previous.outputs[0]
        if node.inputs[0] is not made or any(value and value.producer() in nodes for value in node.inputs[1:]):
            return False
        if not holds_every_value(made.dtype, source.dtype):
            return f"{previous.name} can lose values of {source.name}"
    return True
