"""The fused RNN operator, whose weights are packed into one vector."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from graphweld.formats.mxnet.attributes import Attributes
from graphweld.formats.mxnet.fitting import describe, may_equal
from graphweld.formats.mxnet.operators.table import translates
from graphweld.formats.mxnet.tensor import Misfit, Tensor
from graphweld.formats.mxnet.translation import Translation

# The ONNX operator, and which of MXNet's gates comes at each of its positions.
_MODES = {
    "lstm": ("LSTM", (0, 3, 1, 2)),
    "gru": ("GRU", (1, 0, 2)),
    "rnn_tanh": ("RNN", (0,)),
    "rnn_relu": ("RNN", (0,)),
}


@dataclass(frozen=True)
class _Layout:
    """What the attributes say of the packed weights."""

    order: tuple[int, ...]
    hidden: int
    projection: int  # 0 if there is none
    layers: int
    directions: int

    @property
    def output(self) -> int:
        return self.projection or self.hidden

    def count(self, input_width: int) -> int:
        widths = input_width + (self.layers - 1) * self.directions * self.output + self.layers * (self.output + 2)
        return self.directions * self.hidden * (len(self.order) * widths + self.layers * self.projection)


def _input_width(x: Tensor, packed: Tensor, layout: _Layout) -> int:
    """The one size that the attributes leave out, found from the number of weights."""
    (count,), width = packed.shape, x.shape[2]
    if isinstance(count, int):
        found, rest = divmod(count - layout.count(0), layout.count(1) - layout.count(0))
        if rest or found < 1 or not may_equal(width, found):
            raise Misfit(f"its {count} weights do not fit its attributes and data of shape {describe(x.shape)}")
        return found
    if not isinstance(width, int):
        raise ValueError("its weights are an input, so it needs the shape of the data; give it with shapes= (--shape)")
    return width


def _unpack(translation: Translation, packed: Tensor, layout: _Layout, input_width: int) -> list[list[Tensor]]:
    """For each layer and direction: ONNX's W, R and B, each with a leading axis of 1, and then any projection."""
    offset = 0

    def matrix(*shape: int) -> Tensor:
        nonlocal offset
        start, offset = offset, offset + math.prod(shape)
        return packed.take(0, offset - start, start).reshape(shape)

    def gates(*width: int) -> Tensor:
        stored = [matrix(1, layout.hidden, *width) for _ in layout.order]
        return translation.concat([stored[gate] for gate in layout.order], 1)

    matrices = []
    for index in range(layout.layers * layout.directions):
        width = input_width if index < layout.directions else layout.directions * layout.output
        matrices.append([gates(width), gates(layout.output)])
        if layout.projection:
            matrices[-1].append(matrix(1, layout.projection, layout.hidden))
    return [[w, r, translation.concat([gates(), gates()], 1), *projection] for w, r, *projection in matrices]


def _states(attributes: Attributes, x: Tensor, states: list[Tensor], layout: _Layout) -> list[Tensor]:
    if len(states) != 1 + (attributes.text("mode") == "lstm"):
        raise ValueError(f"mode {attributes.text('mode')} does not take {len(states)} states")
    checked = []
    for state, width in zip(states, (layout.output, layout.hidden), strict=False):
        shape = [layout.layers * layout.directions, x.shape[1], width]
        state.expect_shape(*(None if state.has_blanks else size for size in shape))
        checked.append(
            state.cast(x.dtype).expand(shape) if state.has_blanks and state.fill != 0 else state.cast(x.dtype)
        )
    return checked


def _layer(
    translation: Translation,
    mode: str,
    hidden: int,
    x: Tensor,
    weights: list[Tensor],
    lengths: Tensor | None,
    initial: list[Tensor | None],
) -> list[Tensor]:
    directions, (steps, batch, _) = weights[0].shape[0], x.shape
    attributes: dict[str, Any] = {"hidden_size": hidden, "direction": "bidirectional" if directions == 2 else "forward"}
    if mode == "gru":
        attributes["linear_before_reset"] = 1
    if mode == "rnn_relu":
        attributes["activations"] = ["Relu", "Relu"] if directions == 2 else ["Relu"]
    shapes = [(steps, directions, batch, hidden), *[(directions, batch, hidden)] * len(initial)]
    return translation.ops(_MODES[mode][0], [x, *weights, lengths, *initial], shapes, **attributes)


def _projected_layer(
    translation: Translation,
    layout: _Layout,
    x: Tensor,
    weights: list[Tensor],
    lengths: Tensor | None,
    initial: list[Tensor | None],
) -> list[Tensor]:
    """ONNX has no projection, but R (P h) is (R P) h. The first state has no h, so it enters as more input."""
    (w, r, bias, projection), (first, cell) = weights, initial
    if first is not None:
        positions = translation.arange(x.shape[0]).unsqueeze(1, 2)
        starts = [
            0,
            translation.size_scalar(x.shape[0], np.int64) - 1
            if lengths is None
            else (lengths - 1).cast(np.int64).unsqueeze(1),
        ]
        columns = [
            positions.apply("Equal", starts[way]).where(first.take(0, 1, way), 0) for way in range(layout.directions)
        ]
        x = translation.op("Concat", x, *columns, axis=2, shape=[*x.shape[:2], None])
        own = np.eye(layout.directions).reshape(layout.directions, layout.directions, 1, 1)
        w = translation.concat([w, *(r * translation.constant(flags, r.dtype) for flags in own)], 2)
    sequence, last, cell = _layer(
        translation, "lstm", layout.hidden, x, [w, r.apply("MatMul", projection), bias], lengths, [None, cell]
    )
    return [*(states.apply("MatMul", projection.swap_axes(1, 2)) for states in (sequence, last)), cell]


@translates("RNN", "_npx_rnn")
def rnn(translation: Translation, attributes: Attributes, x: Tensor, packed: Tensor, *others: Tensor) -> list[Tensor]:
    mode, directions = attributes.choice("mode", _MODES), 1 + attributes.flag("bidirectional")
    sizes = (
        attributes.positive("state_size"),
        attributes.integer("projection_size", 0),
        attributes.positive("num_layers"),
    )
    layout = _Layout(_MODES[mode][1], *sizes, directions)
    if "lstm_state_clip_min" in attributes or "lstm_state_clip_max" in attributes:
        raise ValueError("clipping the cell state is not supported, as in MXNet on a CPU")
    x.expect_rank(3)
    packed.expect_rank(1)
    states, lengths = list(others), None
    if attributes.flag("use_sequence_length"):
        lengths = states.pop().cast(np.int32)
        lengths.expect_rank(1)
    states = _states(attributes, x, states, layout)
    cells, finals = _unpack(translation, packed.cast(x.dtype), layout, _input_width(x, packed, layout)), []
    for first in range(0, len(cells), directions):
        weights = [translation.concat(parts, 0) for parts in zip(*cells[first : first + directions], strict=True)]
        initial = [None if state.fill == 0 else state.take(0, directions, first) for state in states]
        if layout.projection:
            sequence, *final = _projected_layer(translation, layout, x, weights, lengths, initial)
        else:
            sequence, *final = _layer(translation, mode, layout.hidden, x, weights, lengths, initial)
        sequence = sequence.transpose(0, 2, 1, 3) if directions == 2 else sequence
        x = sequence.reshape([*x.shape[:2], directions * layout.output])
        finals.append(final)
    return [x, *(translation.concat(parts, 0) for parts in zip(*finals, strict=True))]
