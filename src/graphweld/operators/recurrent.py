"""RNN, GRU and LSTM."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from graphweld.operators import special
from graphweld.operators.dtypes import widen
from graphweld.operators.matrices import multiply
from graphweld.operators.op import Op
from graphweld.operators.record import Compute, Operator
from graphweld.operators.registry import choice, define
from graphweld.operators.shapes import PartialShape

if TYPE_CHECKING:
    from graphweld.graph.inference.facts import Call


States = tuple[np.ndarray, ...]
# From the input's share of the gates and the states, to the next states.
Advance = Callable[[np.ndarray, States], States]
# Each has its formula, and the defaults of the alpha and beta that it takes.
_ACTIVATIONS: dict[str, tuple[Compute, tuple[float, ...]]] = {
    "relu": (lambda x: np.maximum(x, 0), ()),
    "tanh": (np.tanh, ()),
    "sigmoid": (lambda x: 0.5 * np.tanh(0.5 * x) + 0.5, ()),
    "affine": (lambda alpha, beta, x: alpha * x + beta, (1.0, 0.0)),
    "leakyrelu": (lambda alpha, x: np.where(x < 0, alpha * x, x), (0.01,)),
    "thresholdedrelu": (lambda alpha, x: np.where(x > alpha, x, 0), (1.0,)),
    "scaledtanh": (lambda alpha, beta, x: alpha * np.tanh(beta * x), (1.0, 1.0)),
    "hardsigmoid": (lambda alpha, beta, x: np.clip(alpha * x + beta, 0, 1), (0.2, 0.5)),
    "elu": (lambda alpha, x: np.where(x > 0, x, alpha * np.expm1(np.minimum(x, 0))), (1.0,)),
    "softsign": (lambda x: x / (1 + np.abs(x)), ()),
    "softplus": (special.softplus, ()),
}

_DEFAULT_ACTIVATIONS = {"RNN": ("tanh",), "GRU": ("sigmoid", "tanh"), "LSTM": ("sigmoid", "tanh", "tanh")}
GATE_COUNTS = {"RNN": 1, "GRU": 3, "LSTM": 4}


def activations_of(op: Op, directions: int) -> list[list[tuple[str, list[float]]]]:
    """For each direction, the name of each activation in lower case, with its alpha and beta."""
    defaults = _DEFAULT_ACTIVATIONS[op.type]
    names = op.attributes.get("activations") or defaults * directions
    if len(names) < len(defaults) * directions:
        raise ValueError(f"{directions} direction(s) need {len(defaults) * directions} activations, not {len(names)}")
    # Only the activations that take an alpha or a beta use one up.
    supplies = [iter(op.attributes.get(name, ())) for name in ("activation_alpha", "activation_beta")]
    functions = []
    for name in names:
        if name.lower() not in _ACTIVATIONS:
            raise ValueError(f"{name!r} is not an activation of recurrent operators")
        _, settings = _ACTIVATIONS[name.lower()]
        given = [next(supply, default) for supply, default in zip(supplies, settings, strict=False)]
        functions.append((name.lower(), given))
    return [functions[start : start + len(defaults)] for start in range(0, len(functions), len(defaults))]


def _clipper(op: Op) -> Compute:
    limit = op.attributes.get("clip")
    return (lambda x: x) if limit is None else (lambda x: np.clip(x, -limit, limit))


def _rnn_step(op: Op, activations: Sequence[Compute], recurrence: np.ndarray, bias: Any, peepholes: Any) -> Advance:
    clip = _clipper(op)
    return lambda gates, states: (activations[0](clip(gates + states[0] @ recurrence + bias)),)


def _gru_step(op: Op, activations: Sequence[Compute], recurrence: np.ndarray, bias: Any, peepholes: Any) -> Advance:
    (gate, candidate), clip, size = activations, _clipper(op), len(recurrence)
    resets_last = op.attributes.get("linear_before_reset", 0)

    def step(gates: np.ndarray, states: States) -> States:
        (hidden,) = states
        both = gate(clip(gates[:, : 2 * size] + hidden @ recurrence[:, : 2 * size] + bias[: 2 * size]))
        update, reset = both[:, :size], both[:, size:]
        recalled = (hidden if resets_last else reset * hidden) @ recurrence[:, 2 * size :] + bias[2 * size :]
        new = candidate(clip(gates[:, 2 * size :] + (reset * recalled if resets_last else recalled)))
        return (new + update * (hidden - new),)

    return step


def _lstm_step(op: Op, activations: Sequence[Compute], recurrence: np.ndarray, bias: Any, peepholes: Any) -> Advance:
    (gate, candidate, squash), clip, size = activations, _clipper(op), len(recurrence)
    coupled = op.attributes.get("input_forget", 0)

    def step(gates: np.ndarray, states: States) -> States:
        hidden, cell = states
        parts = (gates + hidden @ recurrence + bias).reshape(len(hidden), 4, size).swapaxes(0, 1)
        # The gates' order is input, output, forget, cell.
        sums = parts[:3] if peepholes is None else parts[:3] + peepholes.reshape(3, 1, size) * cell
        admit, emit, keep = gate(clip(sums))
        cell = (1 - admit if coupled else keep) * cell + admit * candidate(clip(parts[3]))
        if peepholes is not None:
            emit = gate(clip(parts[1] + peepholes[size : 2 * size] * cell))
        return emit * squash(cell), cell

    return step


_STEPS = {"RNN": _rnn_step, "GRU": _gru_step, "LSTM": _lstm_step}


def _unrolled(
    step: Advance, gates: np.ndarray, states: States, live: Any, backward: bool, outputs: np.ndarray
) -> States:
    """Run one direction into `outputs`. Where `live[time]` is false, a sequence keeps its states and gives zero."""
    for time in range(len(gates))[:: -1 if backward else 1]:
        following = step(gates[time], states)
        if live is None:
            states, outputs[time] = following, following[0]
        else:
            states = tuple(np.where(live[time], new, old) for new, old in zip(following, states, strict=True))
            outputs[time] = np.where(live[time], following[0], 0)
    # A sequence of length zero ends with zeros, whatever it began with.
    return states if live is None else tuple(np.where(live.any(0), state, 0) for state in states)


def _checked(name: str, given: np.ndarray | None, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    if given is None:
        return np.zeros(shape, dtype)
    if given.shape != shape:
        raise ValueError(f"{name} has shape {given.shape}, but must have shape {shape}")
    return widen(given)


def _live_steps(lengths: np.ndarray | None, steps: int, batch: int) -> np.ndarray | None:
    if lengths is None:
        return None
    if lengths.shape != (batch,) or np.any((lengths < 0) | (lengths > steps)):
        raise ValueError(f"the lengths {lengths.tolist()} do not fit {batch} sequence(s) of {steps} steps")
    return None if np.all(lengths == steps) else (np.arange(steps)[:, None] < lengths)[..., None]


def _recurrent(op: Op) -> Compute:
    direction = choice(op, "direction", "forward", "reverse", "bidirectional")
    directions, batch_first = 1 + (direction == "bidirectional"), op.attributes.get("layout", 0)
    activations = [
        [functools.partial(_ACTIVATIONS[name][0], *settings) for name, settings in side]
        for side in activations_of(op, directions)
    ]

    def run(*inputs: Any) -> list[np.ndarray]:
        x, weights, recurrence, bias, lengths, hidden, cell, peepholes = inputs + (None,) * (8 - len(inputs))
        if x.ndim != 3 or recurrence.ndim != 3:
            raise ValueError(f"X and R must have rank 3, but have shapes {x.shape} and {recurrence.shape}")
        if batch_first:
            x, hidden, cell = (None if part is None else part.swapaxes(0, 1) for part in (x, hidden, cell))
        wide, (steps, batch, features), size = widen(x), x.shape, op.attributes.get("hidden_size", recurrence.shape[2])
        rows, dtype = GATE_COUNTS[op.type] * size, wide.dtype
        weights = _checked("W", weights, (directions, rows, features), dtype)
        recurrence = _checked("R", recurrence, (directions, rows, size), dtype)
        bias = _checked("B", bias, (directions, 2 * rows), dtype)
        peepholes = (
            [None] * directions if peepholes is None else _checked("P", peepholes, (directions, 3 * size), dtype)
        )
        given = {"initial_h": hidden, "initial_c": cell} if op.type == "LSTM" else {"initial_h": hidden}
        initial = [_checked(name, state, (directions, batch, size), dtype) for name, state in given.items()]
        live, outputs, finals = (
            _live_steps(lengths, steps, batch),
            np.empty((steps, directions, batch, size), dtype),
            [],
        )
        for side, states in enumerate(zip(*initial, strict=True)):
            gates = multiply(wide, weights[side].T) + bias[side, :rows]
            step = _STEPS[op.type](op, activations[side], recurrence[side].T, bias[side, rows:], peepholes[side])
            finals.append(_unrolled(step, gates, states, live, side == 1 or direction == "reverse", outputs[:, side]))
        last = [np.stack(state, 1 if batch_first else 0) for state in zip(*finals, strict=True)]
        results = [outputs.transpose(2, 0, 1, 3) if batch_first else outputs, *last]
        return [result.astype(x.dtype, copy=False) for result in results]

    return run


def _recurrent_shape(call: Call) -> list[PartialShape]:
    first, second, _ = call.fact(0).shape or (None, None, None)
    directions = 2 if call.attribute("direction") == "bidirectional" else 1
    hidden = call.attribute("hidden_size") or call.shape(2)[2]
    if call.attribute("layout"):
        return [[first, second, directions, hidden], *[[first, directions, hidden]] * 2]
    return [[first, directions, second, hidden], *[[directions, second, hidden]] * 2]


define(*(Operator(name, bind=_recurrent, many=True, shapes=_recurrent_shape) for name in _STEPS))
