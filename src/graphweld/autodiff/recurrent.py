"""Spells RNN, GRU and LSTM as a Scan for each direction, which has a gradient."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from graphweld.autodiff.bodies import body_of
from graphweld.graph.annotations import to_shape
from graphweld.graph.building import Builder
from graphweld.graph.editing import Edit
from graphweld.graph.plain import to_op
from graphweld.operators import Op
from graphweld.operators.recurrent import GATE_COUNTS, activations_of
from graphweld.operators.terms import Term

RECURRENT = tuple(GATE_COUNTS)

_OPERATORS = ("Relu", "Tanh", "Sigmoid", "LeakyRelu", "ThresholdedRelu", "HardSigmoid", "Elu", "Softsign", "Softplus")
_OPERATORS_BY_NAME = {op_type.lower(): op_type for op_type in _OPERATORS}


@dataclass(frozen=True)
class _Cell:
    """One direction's weights, as its body sees them."""

    op: Op
    activations: Sequence[tuple[str, Sequence[float]]]
    recurrence: Sequence[Term]  # a GRU's candidate has a matrix of its own
    candidate_bias: Term | None
    peepholes: Sequence[Term]

    def recall(self, hidden: Term, addend: Term | None, part: int = 0) -> Term:
        """The way back keeps a product's result, and then has no use for what was added to it."""
        return hidden.apply("Gemm", self.recurrence[part], addend, transB=1)

    def activate(self, which: int, x: Term, clips: bool = True) -> Term:
        name, settings = self.activations[which]
        if clips and (limit := self.op.attributes.get("clip")) is not None:
            x = x.apply("Clip", -limit, limit)
        if name == "affine":
            return x * settings[0] + settings[1]
        if name == "scaledtanh":
            return (x * settings[1]).apply("Tanh") * settings[0]
        return x.apply(_OPERATORS_BY_NAME[name], **dict(zip(("alpha", "beta"), settings, strict=False)))


def _split(x: Term, sizes: Sequence[int], axis: int) -> list[Term]:
    return [x] if len(sizes) == 1 else x.apply_all("Split", list(sizes), count=len(sizes), axis=axis)


def _rnn_step(cell: _Cell, size: int, gates: Term, hidden: Term) -> list[Term]:
    return [cell.activate(0, cell.recall(hidden, gates))]


def _gru_step(cell: _Cell, size: int, gates: Term, hidden: Term) -> list[Term]:
    both, candidate = _split(gates, [2 * size, size], 1)
    update, reset = _split(cell.activate(0, cell.recall(hidden, both)), [size] * 2, 1)
    resets_last = cell.op.attributes.get("linear_before_reset", 0)
    recalled = cell.recall(hidden if resets_last else reset * hidden, cell.candidate_bias, 1)
    new = cell.activate(1, candidate + (reset * recalled if resets_last else recalled))
    return [new + update * (hidden - new)]


def _lstm_step(cell: _Cell, size: int, gates: Term, hidden: Term, memory: Term) -> list[Term]:
    *sums, candidate = _split(cell.recall(hidden, gates), [size] * 4, 1)

    def gate(index: int, seen: Term) -> Term:
        """The order is input, output, forget."""
        return cell.activate(0, sums[index] + seen * cell.peepholes[index] if cell.peepholes else sums[index])

    admit = gate(0, memory)
    keep = 1 - admit if cell.op.attributes.get("input_forget", 0) else gate(2, memory)
    memory = keep * memory + admit * cell.activate(1, candidate)
    return [gate(1, memory) * cell.activate(2, memory, clips=False), memory]


_STEPS: dict[str, Callable[..., list[Term]]] = {"RNN": _rnn_step, "GRU": _gru_step, "LSTM": _lstm_step}


def spell_as_scans(build: Edit) -> None:
    """Replace the builder's anchor."""
    node, op = build.anchor, to_op(build.anchor)
    operands = [None if value is None else build.term(value) for value in (*node.inputs, *[None] * 8)][:8]
    x, weights, recurrence, bias, lengths, hidden, memory, peepholes = operands
    if x is None or weights is None or recurrence is None:
        raise ValueError("it lacks X, W or R")
    direction, batch_first = op.attributes.get("direction", "forward"), op.attributes.get("layout", 0)
    count = 1 + (direction == "bidirectional")
    size = op.attributes.get("hidden_size") or build.fixed_size(recurrence.value, 2)
    width = GATE_COUNTS[op.type] * size
    parts = [2 * size, size] if op.type == "GRU" else [width]

    def swapped(term: Term) -> Term:
        return term.transpose(1, 0, 2) if batch_first else term

    def sides(term: Term | None, *shape: int | Term) -> Sequence[Term | None]:
        """The reshape tells inference that the sizes of the operands agree."""
        return [None] * count if term is None else [side.reshape(shape) for side in _split(term, [1] * count, 0)]

    x = swapped(x)
    steps, batch, features = x.sizes()
    live = None
    if lengths is not None:
        times = build.term(build.positions(x.value, 0)).reshape([steps, 1, 1])
        live = times < lengths.cast(ir.DataType.INT64).reshape([1, batch, 1])
    given = [hidden, memory] if op.type == "LSTM" else [hidden]
    initial = [sides(state and swapped(state), batch, size) for state in given]
    matrices = sides(weights, width, features), sides(recurrence, width, size)
    vectors = sides(bias, 2 * width), sides(peepholes, 3 * size)
    columns = []
    for side, (activations, w, r, b, p) in enumerate(zip(activations_of(op, count), *matrices, *vectors, strict=True)):
        assert w is not None and r is not None
        gates, biases = x @ w.transpose(1, 0), list[Term]()
        if b is not None:  # all but a GRU's last bias are added once, and not on each step
            input_bias, recurrent_bias, *biases = _split(b, [width, *parts], 0)
            gates += input_bias + recurrent_bias.apply("Pad", [0, width - parts[0]])
        cell = _Cell(
            op,
            activations,
            _split(r, parts, 0),
            next(iter(biases), None),
            [] if p is None else _split(p, [size] * 3, 0),
        )
        states = [each[side] or x.full(0, [batch, size]) for each in initial]
        sequences = [gates, *([] if live is None else [live])]
        *finals, outputs = _scan(build, cell, size, states, sequences, side == 1 or direction == "reverse")
        if lengths is not None:  # a sequence of length zero ends with zeros, whatever it began with
            finals = [final.where((lengths > 0).reshape([batch, 1])) for final in finals]
        columns.append([outputs.reshape([steps, 1, batch, size]), *(final.apply("Unsqueeze", [0]) for final in finals)])
    outputs, *finals = (
        first.apply("Concat", *rest, axis=int(index == 0))
        for index, (first, *rest) in enumerate(zip(*columns, strict=True))
    )
    results = [outputs.transpose(2, 0, 1, 3) if batch_first else outputs, *map(swapped, finals)]
    build.finish([result.value for result in results])


def _scan(
    build: Builder, cell: _Cell, size: int, initial: Sequence[Term], sequences: Sequence[Term], is_reversed: bool
) -> list[Term]:
    """The last states, and the hidden state of each step. A second sequence says which steps are not padding."""
    inner = Builder(cell.op.opset)

    def parameter(like: Term, skipped: int) -> Term:
        shape = to_shape(build.shape(like.value)[skipped:])
        return inner.term(ir.Value(type=ir.TensorType(like.dtype), shape=shape))

    states, (gates, *live) = [parameter(state, 0) for state in initial], [parameter(each, 1) for each in sequences]
    updated = _STEPS[cell.op.type](cell, size, gates, *states)
    output = updated[0]
    for is_live in live:
        output, updated = (
            output.where(is_live),
            [new.where(is_live, old) for new, old in zip(updated, states, strict=True)],
        )
    inputs, results = ([term.value for term in terms] for terms in ((*states, gates, *live), (*updated, output)))
    return initial[0].apply_all(
        "Scan",
        *initial[1:],
        *sequences,
        count=len(results),
        body=body_of(inner, cell.op.type, inputs, results),
        num_scan_inputs=len(sequences),
        scan_input_directions=[int(is_reversed)] * len(sequences),
        scan_output_directions=[int(is_reversed)],
    )
