"""What follows each product: the activation, and the weighted sum of a token's experts."""

import numpy as np

from graphweld.kernels.arguments import Arguments, Floats, Input, Integer, Output, Real, Shared
from graphweld.kernels.language import Code, Term
from graphweld.kernels.language.maths import gelu_by_tanh, sigmoid

_ACTIVATIONS = {
    "identity": lambda code, x: x,
    "relu": lambda code, x: x.at_least(0.0),
    "silu": lambda code, x: x * sigmoid(code, x),
    "gelu": gelu_by_tanh,
}


class Activating(Arguments):
    """Pitches count elements. A bias has a row for each expert."""

    gates: Floats
    gate_pitch: Integer
    gate_bias: Floats
    factors: Floats
    factor_pitch: Integer
    factor_bias: Floats
    width: Integer
    alpha: Real
    beta: Real
    limit: Real
    chosen: Input[np.int64]
    places: Input[np.int64]
    routes: Shared
    out: Output[np.float32]


def activate(code: Code, activation: str, has_factors: bool, is_interleaved: bool) -> None:
    """If interleaved, the factors lie among the gates."""
    job, _, _ = code.task(Activating)
    for route in code.range(*job.routes):
        row, bias_row = job.places[route], job.chosen[route] * job.width
        gates = job.gates + row * job.gate_pitch
        for at in code.vectors(job.width):
            if is_interleaved:
                low, high = ((gates + 2 * at[0] + shift).load(code.lanes) for shift in (0, code.lanes))
                gate, factor = (low.shuffle(range(first, 2 * code.lanes, 2), high) for first in (0, 1))
            else:
                gate = gates[at]
                factor = (job.factors + row * job.factor_pitch)[at] if has_factors else code.vector(1.0)
            gate += (job.gate_bias + bias_row)[at]
            if has_factors:
                factor += (job.factor_bias + bias_row)[at]
            is_swiglu = activation == "swiglu"
            result = _swiglu(code, job, gate, factor) if is_swiglu else _ACTIVATIONS[activation](code, gate) * factor
            (job.out + row * job.width)[at] = result


def _swiglu(code: Code, job: Activating, gate: Term, factor: Term) -> Term:
    gate = gate.at_most(job.limit)
    return gate * sigmoid(code, gate * job.alpha) * (factor.at_most(job.limit).at_least(-job.limit) + job.beta)


class Mixing(Arguments):
    results: Floats
    pitch: Integer
    bias: Floats
    width: Integer
    count: Integer
    chosen: Input[np.int64]
    places: Input[np.int64]
    shares: Floats
    tokens: Shared
    out: Output[np.float32]


def mix_results(code: Code) -> None:
    job, _, _ = code.task(Mixing)
    for token in code.range(*job.tokens):
        for at in code.vectors(job.width):
            total = code.variable(code.vector(0.0))
            for route in code.range(token * job.count, (token + 1) * job.count):
                result, bias = job.results + job.places[route] * job.pitch, job.bias + job.chosen[route] * job.width
                total.set((result[at] + bias[at]).times_plus(job.shares[route], total))
            (job.out + token * job.width)[at] = total.get()
