"""The fused RNN operator, whose weights are packed into one vector."""

import math
from typing import Any

import numpy as np

from graphweld.formats.mxnet.attributes import Attributes
from graphweld.formats.mxnet.builder import Builder
from graphweld.formats.mxnet.operators.table import translates
from graphweld.formats.mxnet.sizes import describe, may_equal, multiply
from graphweld.formats.mxnet.tensor import Misfit, Tensor

# The ONNX operator, and which of MXNet's gates comes at each of its positions.
_MODES = {
    "lstm": ("LSTM", (0, 3, 1, 2)),
    "gru": ("GRU", (1, 0, 2)),
    "rnn_tanh": ("RNN", (0,)),
    "rnn_relu": ("RNN", (0,)),
}


class _Packed:
    """Hands out the matrices and biases in the order they are stored, with ONNX's order of gates."""

    def __init__(self, vector: Tensor, order: tuple[int, ...], hidden: int) -> None:
        self._vector, self._order, self._hidden = vector, order, hidden
        self._offset = 0

    def next(self, *width: int) -> Tensor:
        g, shape = self._vector.builder, (1, len(self._order), self._hidden, *width)
        start = self._offset
        self._offset += math.prod(shape)
        if self._vector.array is not None:
            gates = g.constant(self._vector.array[start : self._offset].reshape(shape)[:, self._order])
        else:
            gates = self._vector.take(0, math.prod(shape), start).reshape(shape).apply("Gather", self._order, axis=1)
        return gates.reshape([1, len(self._order) * self._hidden, *width])


def _input_width(x: Tensor, packed: Tensor, gate_rows: int, hidden: int, layers: int, directions: int) -> int:
    """The one size that the attributes leave out, found from the number of weights."""
    (count,), width = packed.shape, x.shape[2]
    if isinstance(count, int):
        others = directions * gate_rows * (layers * (hidden + 2) + (layers - 1) * directions * hidden)
        found, rest = divmod(count - others, directions * gate_rows)
        if rest or found < 1 or not may_equal(width, found):
            raise Misfit(f"its {count} weights do not fit its attributes and data of shape {describe(x.shape)}")
        return found
    if not isinstance(width, int):
        raise ValueError("its weights are an input, so it needs the shape of the data; give it with shapes= (--shape)")
    return width


@translates("RNN", "_npx_rnn")
def rnn(g: Builder, a: Attributes, x: Tensor, packed: Tensor, *others: Tensor) -> list[Tensor]:
    mode, hidden, layers = a.choice("mode", _MODES), a.positive("state_size"), a.positive("num_layers")
    (op_type, order), directions = _MODES[mode], 1 + a.flag("bidirectional")
    states, lengths = list(others), None
    if a.flag("use_sequence_length") and states:
        states[-1].expect_rank(1)
        lengths = states.pop().cast(np.int32)
    if len(states) != 1 + (mode == "lstm"):
        raise ValueError(f"mode {mode} does not take {len(states)} states")
    if "lstm_state_clip_min" in a or "lstm_state_clip_max" in a:
        raise ValueError("clipping the cell state is not supported, as in MXNet on a CPU")
    x.expect_rank(3)
    packed.expect_rank(1)
    steps, batch, _ = x.shape
    if a.integer("projection_size", 0):
        raise ValueError("projection_size is not supported")
    for state in states:
        state.expect_rank(3)
        state.expect_shape(*(None if state.has_blanks else size for size in (layers * directions, batch, hidden)))
    states = [state.cast(x.dtype) for state in states]
    states = [state.expand([layers * directions, batch, hidden]) if state.has_blanks else state for state in states]

    width = _input_width(x, packed, len(order) * hidden, hidden, layers, directions)
    stored = _Packed(packed.cast(x.dtype), order, hidden)
    widths = [width if layer == 0 else directions * hidden for layer in range(layers) for _ in range(directions)]
    matrices = [(stored.next(width), stored.next(hidden)) for width in widths]
    biases = [g.concat([stored.next(), stored.next()], 1) for _ in widths]

    attributes: dict[str, Any] = {"hidden_size": hidden, "direction": "bidirectional" if directions == 2 else "forward"}
    if mode == "gru":
        attributes["linear_before_reset"] = 1
    if mode == "rnn_relu":
        attributes["activations"] = ["Relu"] * directions
    shapes = [(steps, directions, batch, hidden), *[(directions, batch, hidden)] * len(states)]
    finals = []
    for first in range(0, layers * directions, directions):
        span = slice(first, first + directions)
        weights = [g.concat(parts, 0) for parts in (*zip(*matrices[span], strict=True), biases[span])]
        initial = [None if state.fill == 0 else state.take(0, directions, first) for state in states]
        sequence, *final = g.ops(op_type, [x, *weights, lengths, *initial], shapes, **attributes)
        x = (sequence.transpose(0, 2, 1, 3) if directions == 2 else sequence).reshape(
            [steps, batch, multiply([directions, hidden])]
        )
        finals.append(final)
    return [x, *(g.concat(parts, 0) for parts in zip(*finals, strict=True))]
