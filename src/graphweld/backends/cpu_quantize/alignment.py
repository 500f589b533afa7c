"""Adjustments that give tensors the codings which kernels like best."""

from collections.abc import Iterable

import onnx_ir as ir

from graphweld.backends.cpu_quantize.codings import DEQUANTIZE, QUANTIZE, Coding, coding_of
from graphweld.rules import AdjustProperty, Editor, Selector, Subgraph, is_op, producer_of, read_switch

# These only pick among their inputs' values, so they can work on codes.
MOVERS = ("Concat", "MaxPool")


class _Recoding(AdjustProperty):
    inference_only = True
    recursive = True

    def pre_partition(self, model: ir.Model, options: dict[str, object]) -> None:
        self._editor = Editor(model, annotated=True)

    def recode(self, quantize: ir.Node, coding: Coding) -> None:
        """Change the coding of a QuantizeLinear and of the DequantizeLinear nodes after it."""
        codes = quantize.outputs[0]
        scale, zero_point = coding.arrays()
        build = self._editor.before(quantize)
        parameters = [
            build.constant(scale, f"{codes.name}_scale"),
            build.constant(zero_point, f"{codes.name}_zero_point"),
        ]
        codes.dtype = ir.DataType.from_numpy(coding.dtype)
        quantize.attributes.pop("output_dtype", None)
        for node in (quantize, *codes.consumers()):
            node.resize_inputs(3)
            for index, parameter in enumerate(parameters, 1):
                node.replace_input_with(index, parameter)


def _starts_round_trip(node: ir.Node | None) -> bool:
    """Whether the node is a QuantizeLinear whose codes are only ever turned back, so that they may change."""
    if node is None or not is_op(node, QUANTIZE) or (coding := coding_of(node)) is None:
        return False
    codes = node.outputs[0]
    turned_back = all(is_op(reader, DEQUANTIZE) and coding_of(reader) == coding for reader in codes.consumers())
    return turned_back and not codes.is_graph_output()


class _SignedRoundTrips(Selector):
    seed_types = (QUANTIZE,)

    def select(self, node: ir.Node) -> bool:
        return _starts_round_trip(node) and node.outputs[0].dtype == ir.DataType.INT8


class UnsignedActivations(_Recoding):
    """Shifts int8 activations to uint8, which changes no result and is what x86's 8-bit products take."""

    name = "unsigned_activations"

    def create_selector(self) -> Selector:
        return _SignedRoundTrips()

    def adjust(self, subgraph: Subgraph) -> None:
        (quantize,) = subgraph.nodes
        coding = coding_of(quantize)
        assert coding is not None
        self.recode(quantize, Coding(coding.scale, coding.zero_point + 128, signed=False))


class _MovedTensors(Selector):
    """The QuantizeLinear after a Concat or MaxPool, and upstream all that only these operators read."""

    seed_types = (QUANTIZE,)

    def select(self, node: ir.Node) -> bool:
        moved = is_op(producer_of(node.inputs[0]), *MOVERS)
        if not moved or not _starts_round_trip(node) or _is_only_moved(node):
            return False  # in the last case a later seed takes this one too
        self._members = {node}
        pending = [node]
        while pending:
            for producer in pending.pop().predecessors():
                if producer not in self._members and _joins(producer):
                    self._members.add(producer)
                    pending.append(producer)
        return sum(is_op(member, QUANTIZE) for member in self._members) > 1

    def select_input(self, node: ir.Node, producer: ir.Node) -> bool:
        return producer in self._members


def _joins(node: ir.Node) -> bool:
    if is_op(node, DEQUANTIZE):
        return _joins_from(producer_of(node.inputs[0]))
    return is_op(node, *MOVERS) or _joins_from(node)


def _joins_from(node: ir.Node | None) -> bool:
    return node is not None and _starts_round_trip(node) and _is_only_moved(node)


def _is_only_moved(quantize: ir.Node) -> bool:
    restored = [dequantize.outputs[0] for dequantize in quantize.successors()]
    return all(
        not value.is_graph_output() and all(is_op(reader, *MOVERS) for reader in value.consumers())
        for value in restored
    )


class AlignScales(_Recoding):
    """Gives the tensors that meet in a Concat or pass a MaxPool one scale, so that their bytes are only copied.

    The scale covers all their ranges. That moves results by a step or so, and other tools drop a Relu or Clip to let
    a range do its work. So ranges that differ are aligned only with `widen`, or the option `widen_scales`.
    """

    name = "align_scales"

    def __init__(self, widen: bool = False) -> None:
        self.widen = widen

    def pre_partition(self, model: ir.Model, options: dict[str, object]) -> None:
        super().pre_partition(model, options)
        self._may_widen = read_switch(options, "widen_scales", default=False) or self.widen

    def create_selector(self) -> Selector:
        return _MovedTensors()

    def adjust(self, subgraph: Subgraph) -> None:
        codings = {node: coding for node in subgraph.nodes if is_op(node, QUANTIZE) and (coding := coding_of(node))}
        shared = _union(codings.values())
        for node, coding in codings.items():
            if not (_covers(coding, shared) or self._may_widen):
                self.decline(f"{node.outputs[0].name} has a narrower range, which only the option widen_scales changes")
                return
        for node, coding in codings.items():
            if coding != shared:
                self.recode(node, shared)


def _covers(wide: Coding, narrow: Coding) -> bool:
    slack = narrow.scale / 2
    return wide.range[0] <= narrow.range[0] + slack and narrow.range[1] - slack <= wide.range[1]


def _union(codings: Iterable[Coding]) -> Coding:
    codings = list(codings)
    for coding in codings:
        if all(_covers(coding, other) for other in codings):
            return coding
    low, high = min(coding.range[0] for coding in codings), max(coding.range[1] for coding in codings)
    scale, signed = (high - low) / 255, any(coding.signed for coding in codings)
    return Coding(scale, round(-low / scale) - 128 * signed, signed)
