"""Decides which nodes may count denormal numbers as zero.

Intel's CPUs take about 150 cycles over each instruction that meets one, which would ruin a product with tiny weights or
with a softmax's probabilities. Only those flush, and only if nothing after them can tell. To know that, each value gets
a gain: the factor by which a change of about 1e-38 in it may grow before it is rounded away or leaves the model.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from graphweld.kernels.kernel import input_at, operators_of
from graphweld.kernels.magnitudes import Magnitudes, magnitudes_of
from graphweld.kernels.nodes import Graph, Node, Value, every_node
from graphweld.kernels.store import Store
from graphweld.operators import Numerics, record_of


def _types(names: str) -> frozenset[str]:
    return frozenset(names.split())


_PRODUCTS = _types("Conv ConvTranspose Gemm GRU LSTM MatMul RNN com.microsoft::MatMulBnb4 com.microsoft::MatMulNBits")
_NORMS = _types("BatchNormalization GroupNormalization InstanceNormalization LayerNormalization RMSNormalization")
_COMPARISONS = _types("Equal Greater GreaterOrEqual Less LessOrEqual")

_ROUNDED_AWAY, _RETURNED, _TELLING = 0.5, 1.0, 2.0**20
# Multipliers up to this are what every layer has, and would add up to infinity over any deep model.
_ORDINARY = 2.0**10
# Beside this a change of 1e-38 is rounded away, whatever gain short of telling it has had.
_ABSORBING = 1e-20
# The smallest epsilon that norms use.
_SAFE_DIVISOR = 9e-13


def flushing_nodes(graph: Graph, store: Store) -> set[Node]:
    """Groups and lone operators, in control-flow bodies too."""
    nodes = list(every_node(graph.nodes))

    def decide() -> dict[str, np.ndarray]:
        analysis = _Analysis(graph, store)
        return {"flushes": np.array([analysis.flushes(node) for node in nodes], bool)}

    flushes = store.keep((graph, "denormals"), decide)["flushes"]
    return {node for node, flag in zip(nodes, flushes, strict=True) if flag}


def multiplies_by_weights(node: Node) -> bool:
    """Such a node flushes only after a look at its inputs, since a huge one would make a tiny weight count."""
    products = [operator for operator in operators_of(node) if _type_of(operator) in _PRODUCTS]
    return any(value is not None and value.constant is not None for product in products for value in product.inputs)


class _Extent(NamedTuple):
    """What is known of a value as a multiplier or a divisor. The results of layers are taken to be ordinary."""

    largest: float = math.inf
    is_safe_divisor: bool = False
    is_probability: bool = False


class _Analysis:
    def __init__(self, graph: Graph, store: Store) -> None:
        self._store = store
        self._constants: dict[Value, Magnitudes] = {}
        self._extents: dict[Value | None, _Extent] = {}
        self._gains: dict[Value | None, float] = dict.fromkeys(graph.outputs, _RETURNED)
        self._scores: set[Value] = set()  # on their way to a Softmax
        self._exact: set[Node] = set()
        for node in every_node(graph.nodes):
            if node.body is None:
                self._extents.update(dict.fromkeys(filter(None, node.outputs), self._extent_after(node)))
        self._walk_back(graph)

    def flushes(self, node: Node) -> bool:
        operators = operators_of(node)
        return self._exact.isdisjoint(operators) and any(map(self._meets_denormals, operators))

    def _meets_denormals(self, node: Node) -> bool:
        return _type_of(node) in _PRODUCTS and any(
            self._is_tiny(value) or self._extent(value).is_probability for value in node.inputs
        )

    def _walk_back(self, graph: Graph) -> None:
        for node in reversed([operator for group in graph.nodes for operator in operators_of(group)]):
            for body in node.graphs.values():
                # A loop may magnify a value on every trip.
                gains = [self._gains.get(value, 0.0) for value in node.outputs] if node.op.type == "If" else []
                for index, result in enumerate(body.outputs):
                    self._raise(result, gains[index] if index < len(gains) else math.inf)
                self._walk_back(body)
            after = max((self._gains.get(value, 0.0) for value in node.outputs), default=0.0)
            op, numerics = _type_of(node), record_of(node.op).numerics
            if (
                Numerics.BLIND in numerics
                and after >= (_RETURNED if Numerics.EXPONENTIAL in numerics else _TELLING)
                and _is_float(node.outputs[0])
            ):
                self._exact.add(node)  # its results may be tiny where its inputs are not
            if op == "Softmax" or ((op in ("Div", "Mul") or _is_steady(node)) and node.outputs[0] in self._scores):
                self._scores.update(filter(None, node.inputs))
            for index, value in enumerate(node.inputs if op != "If" else ()):
                if _is_float(value) and (self._constant(value) is None or self._is_tiny(value)):
                    gain = self._gain_before(node, index, after)
                    self._raise(value, gain)
                    if gain >= _TELLING:
                        self._exact.add(node)

    def _raise(self, value: Value | None, gain: float) -> None:
        self._gains[value] = max(gain, self._gains.get(value, 0.0))

    def _gain_before(self, node: Node, index: int, after: float) -> float:
        """The gain of an input as this operator reads it, given that of its results."""
        op, others = _type_of(node), [value for at, value in enumerate(node.inputs) if at != index and value]
        if Numerics.BLIND in record_of(node.op).numerics:
            return _ROUNDED_AWAY
        if op in ("Add", "Sub", *_COMPARISONS) and self._absorbs(others[0] if others else None):
            return _ROUNDED_AWAY
        if op in ("Clip", "Max") and index == 0 and self._is_floor(input_at(node, 1), _ABSORBING):
            return _ROUNDED_AWAY
        if _is_steady(node):
            return math.inf if op == "MaxPool" and any(node.outputs[1:]) else after
        if op in ("DequantizeLinear", "Mul", "PRelu"):
            return self._multiplied(max(after, _RETURNED) if op == "PRelu" else after, others)
        if op in _PRODUCTS or (op in _NORMS and node.op.attributes.get("epsilon", 1.0) >= _SAFE_DIVISOR):
            return self._gain_before_layer(node, index, after)
        if op == "Cast":
            target = node.outputs[0] and node.outputs[0].dtype
            return after if _is_float(node.outputs[0]) else math.inf if target == np.bool_ else _ROUNDED_AWAY
        if index == 0 and op in ("Div", "QuantizeLinear") and self._extent(input_at(node, 1)).is_safe_divisor:
            divisor = self._constant(input_at(node, 1))
            return _ROUNDED_AWAY if op != "Div" else _times(after, 1 / divisor.smallest if divisor else 1)
        return after if index == 0 and op == "Pow" and self._is_floor(input_at(node, 1), 1) else math.inf

    def _gain_before_layer(self, node: Node, index: int, after: float) -> float:
        op, attributes = _type_of(node), node.op.attributes
        has_bias = op in ("Conv", "ConvTranspose", "Gemm", *_NORMS) and attributes.get("beta", 1) == 1
        if has_bias and index != 2 and self._absorbs(input_at(node, 2)):
            after = _ROUNDED_AWAY
        after = _times(after, max(abs(attributes.get(name, 1)) for name in ("alpha", "beta")))
        others = [value for at, value in enumerate(node.inputs[:3]) if at != index and (at < 2 or not has_bias)]
        # What a layer's weights and attention's operands are multiplied by is taken to be ordinary.
        operand = node.inputs[index]
        if self._is_tiny(operand) or self._extent(operand).is_probability or node.outputs[0] in self._scores:
            others = [value for value in others if self._constant(value)]
        return self._multiplied(after, others)

    def _multiplied(self, gain: float, factors: Sequence[Value | None]) -> float:
        return _times(gain, max((self._extent(value).largest for value in factors), default=1))

    def _extent_after(self, node: Node) -> _Extent:
        op, inputs = _type_of(node), [self._extent(value) for value in node.inputs]
        largest = max((extent.largest for extent in inputs), default=math.inf)
        if Numerics.WITHIN_ONE in record_of(node.op).numerics:
            return _Extent(1, is_probability=op == "Softmax")
        if op in _PRODUCTS or op in _NORMS:
            return _Extent(max((found.largest for found in map(self._constant, node.inputs) if found), default=1))
        if inputs and (record_of(node.op).view or op in ("Cast", "Dropout", "Sqrt", "Tile")):
            return inputs[0]
        if op in ("DequantizeLinear", "Mul", "PRelu"):
            return _Extent(math.prod((_times(1, extent.largest) for extent in inputs), start=1.0))
        if op in ("Div", "Reciprocal") and inputs and inputs[-1].is_safe_divisor:
            divisor = self._constant(node.inputs[-1])
            return _Extent(_times(inputs[0].largest if op == "Div" else 1, 1 / divisor.smallest if divisor else 1))
        if not _is_steady(node):
            return _Extent()
        floors = node.inputs[1:2] if op == "Clip" else node.inputs if op in ("Add", "Max") else ()
        is_probability = op == "Where" and any(extent.is_probability for extent in inputs)
        return _Extent(largest, any(self._is_floor(value, _SAFE_DIVISOR) for value in floors), is_probability)

    def _extent(self, value: Value | None) -> _Extent:
        if found := self._constant(value):
            return _Extent(found.largest, found.smallest >= _SAFE_DIVISOR)
        return self._extents.get(value, _Extent()) if _is_float(value) else _Extent(1)

    def _constant(self, value: Value | None) -> Magnitudes | None:
        if value is None or value.constant is None or value.constant.dtype.kind != "f":
            return None
        if value not in self._constants:
            self._constants[value] = magnitudes_of(value.constant, self._store)
        return self._constants[value]

    def _is_tiny(self, value: Value | None) -> bool:
        return (found := self._constant(value)) is not None and found.has_tiny

    def _absorbs(self, value: Value | None) -> bool:
        return (found := self._constant(value)) is not None and found.smallest >= _ABSORBING

    @staticmethod
    def _is_floor(value: Value | None, least: float) -> bool:
        array = None if value is None else value.constant
        return array is not None and array.size == 1 and array.dtype.kind in "fiu" and array.item() >= least


def _times(gain: float, factor: float) -> float:
    return gain * factor if gain and factor > _ORDINARY else gain


def _is_steady(node: Node) -> bool:
    operator = record_of(node.op)
    return operator.view is not None or Numerics.STEADY in operator.numerics


def _type_of(node: Node) -> str:
    return node.op.name


def _is_float(value: Value | None) -> bool:
    """Or of a type that is not known, such as a sequence."""
    return value is not None and (value.dtype is None or value.dtype.kind not in "biuO")
