"""Mixtures of experts: each token goes through the few small networks that its router chooses."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from graphweld.operators.block_matrix import BlockMatrix, unpack_codes
from graphweld.operators.dtypes import widened
from graphweld.operators.op import Op
from graphweld.operators.record import Compute, Operator
from graphweld.operators.registry import define
from graphweld.operators.signatures import FLAG_VALUES, Signature

ROUTER_WEIGHTS = 14  # an input of QMoE
INTERLEAVED, CONCATENATED = 1, 2
_BITS = (2, 4, 8)
# For each of the three projections, the positions of its weights, bias, scales and zero points.
_POSITIONS = {"MoE": ((2, 3), (4, 5), (6, 7)), "QMoE": ((2, 4, 3, 11), (5, 7, 6, 12), (8, 10, 9, 13))}


@dataclass(frozen=True)
class Projection:
    """One matrix for each expert. `weights` has the axes expert, column and depth, and with `scales` holds codes."""

    depth: int
    weights: np.ndarray
    bias: np.ndarray | None
    scales: np.ndarray | None = None
    zeros: np.ndarray | None = None
    bits: int = 0
    block_size: int = 0  # 0 for a scale to each column

    @property
    def columns(self) -> int:
        return self.weights.shape[1]

    def blocks(self, experts: slice = slice(None)) -> BlockMatrix:
        """The columns of these experts, side by side."""
        assert self.scales is not None
        codes, size = self.weights[experts].reshape(-1, self.weights.shape[2]), self.block_size or self.depth
        scales, zeros = np.asarray(self.scales[experts], np.float32).reshape(len(codes), -1), None
        if self.zeros is not None:
            count = self.depth // size if self.block_size else self.columns
            zeros = unpack_codes(self.zeros[experts], self.bits)[..., :count].reshape(scales.shape).astype(np.float32)
        return BlockMatrix(codes, self.bits, self.depth, size, scales, zeros)

    def apply(self, expert: int, rows: np.ndarray) -> np.ndarray:
        matrix = self.weights[expert] if self.scales is None else self.blocks(slice(expert, expert + 1)).dequantized()
        return rows @ matrix.T + (0 if self.bias is None else self.bias[expert])


@dataclass(frozen=True)
class Mixture:
    """A node's weights and attributes, checked. The gate's factor comes from `third`, or from `first` if `fusion`."""

    first: Projection
    second: Projection
    third: Projection | None
    chosen: int
    activation: str
    fusion: int
    alpha: float
    beta: float
    limit: float
    normalizes: bool

    @property
    def experts(self) -> int:
        return len(self.first.weights)

    def check_fit(self, tokens: Sequence[int], *scores: Sequence[int]) -> None:
        """Of the shapes of the input and of the router's results."""
        if len(tokens) not in (2, 3) or tokens[-1] != self.first.depth:
            raise ValueError(
                f"the input has shape {list(tokens)}, but needs 2 or 3 axes, the last of {self.first.depth}"
            )
        wanted = math.prod(tokens[:-1]), self.experts
        for shape in scores:
            if tuple(shape) != wanted:
                raise ValueError(f"the router's result has shape {list(shape)}, but must have shape {list(wanted)}")

    def halves(self, fused: np.ndarray) -> Sequence[np.ndarray]:
        """The gate and its factor."""
        return (fused[..., ::2], fused[..., 1::2]) if self.fusion == INTERLEAVED else np.split(fused, 2, -1)


def read_mixture(op: Op, inputs: Sequence[np.ndarray | None], has_router_weights: bool) -> Mixture:
    """Only the weights among the `inputs` are looked at, and only their shapes."""
    get, given = op.attributes.get, dict(enumerate(inputs))
    first, second, third = ([given.get(at) for at in positions] for positions in _POSITIONS[op.type])
    if first[0] is None or second[0] is None or first[0].ndim != 3 or second[0].ndim != 3:
        raise ValueError("the weights of fc1 and fc2 must each have 3 axes")
    activation, (experts, width, _) = get("activation_type", "relu"), second[0].shape
    fusion = get("swiglu_fusion", 0) if activation == "swiglu" else 0
    if activation == "swiglu" and bool(fusion) == (third[0] is not None):
        raise ValueError("swiglu needs either a swiglu_fusion of 1 or 2, or the weights of fc3")
    if third[0] is None and any(array is not None for array in third):
        raise ValueError("fc3 has no weights for its other inputs")
    if not 1 <= get("k", 1) <= experts:
        raise ValueError(f"k is {get('k', 1)}, but there are {experts} experts")
    inner = first[0].shape[1] // (2 if fusion else 1)
    # As in ONNX Runtime, QMoE's own probabilities are always those of a softmax over the chosen experts.
    always_normalizes = op.type == "QMoE" and not has_router_weights
    return Mixture(
        _projection(op, "fc1", (experts, inner * (2 if fusion else 1), width), *first),
        _projection(op, "fc2", (experts, width, inner), *second),
        None if third[0] is None else _projection(op, "fc3", (experts, inner, width), *third),
        get("k", 1),
        activation,
        fusion,
        get("activation_alpha", 1.0),
        get("activation_beta", 0.0),
        get("swiglu_limit", math.inf),
        always_normalizes or bool(get("normalize_routing_weights", 0)),
    )


def _projection(op: Op, name: str, shape: tuple[int, int, int], *arrays: np.ndarray | None) -> Projection:
    (experts, columns, depth), (weights, bias, scales, zeros) = shape, (*arrays, None, None)[:4]
    assert weights is not None

    def check(part: str, array: np.ndarray | None, *wanted: int, dtype: type | None = None) -> None:
        if array is not None and (array.shape != wanted or 0 in wanted):
            raise ValueError(f"{name}_{part} has shape {list(array.shape)}, where {list(wanted)} would fit the rest")
        if array is not None and dtype is not None and array.dtype != dtype:
            raise ValueError(f"{name}_{part} is {array.dtype}, but must be {np.dtype(dtype)}")

    check("experts_bias", bias, experts, columns)
    if op.type == "MoE":
        check("experts_weights", weights, *shape)
        return Projection(depth, weights, bias)
    bits = op.attributes.get(f"{name}_expert_weight_bits", op.attributes.get("expert_weight_bits", 4))
    if scales is None:
        raise ValueError(f"{name} has no scales")
    size = op.attributes.get("block_size", 0) if scales.ndim == 3 else 0
    if depth * bits % 8 or (scales.ndim == 3 and (size < 1 or depth % size)):
        raise ValueError(f"the {depth} terms of {name} do not fill whole bytes, and whole blocks of block_size={size}")
    layout = (experts, columns, depth // size) if size else (experts, columns)
    check("experts_weights", weights, experts, columns, depth * bits // 8, dtype=np.uint8)
    check("scales", scales, *layout)
    check("zero_points", zeros, *layout[:-1], -(-layout[-1] * bits // 8), dtype=np.uint8)
    return Projection(depth, weights, bias, scales, zeros, bits, size)


def _sigmoid(x: np.ndarray) -> np.ndarray:
    return 1 / (1 + np.exp(-x))


_ACTIVATIONS = {
    "identity": lambda x: x,
    "relu": lambda x: np.maximum(x, 0),
    "silu": lambda x: x * _sigmoid(x),
    "gelu": lambda x: x * _sigmoid(math.sqrt(8 / math.pi) * (x + 0.044715 * x**3)),
}


def _run_expert(mixture: Mixture, expert: int, rows: np.ndarray) -> np.ndarray:
    gate = mixture.first.apply(expert, rows)
    factor = np.float32(1) if mixture.third is None else mixture.third.apply(expert, rows)
    if mixture.activation != "swiglu":
        return mixture.second.apply(expert, _ACTIVATIONS[mixture.activation](gate) * factor)
    gate, linear = mixture.halves(gate) if mixture.fusion else (gate, factor)
    gate, linear = np.minimum(gate, mixture.limit), np.clip(linear, -mixture.limit, mixture.limit)
    return mixture.second.apply(expert, gate * _sigmoid(mixture.alpha * gate) * (linear + mixture.beta))


def _mix(op: Op) -> Compute:
    def run(x: np.ndarray, logits: np.ndarray, *others: np.ndarray | None) -> np.ndarray:
        shares = dict(enumerate(others, 2)).get(ROUTER_WEIGHTS)
        mixture = read_mixture(op, (x, logits, *others), shares is not None)
        mixture.check_fit(x.shape, logits.shape, logits.shape if shares is None else shares.shape)
        if shares is None:
            shares = np.exp(logits - logits.max(1, keepdims=True))
            shares /= shares.sum(1, keepdims=True)
        chosen = np.argsort(logits, 1, kind="stable")[:, -mixture.chosen :]  # of equals, the later expert
        shares = np.take_along_axis(shares, chosen, 1)
        if mixture.normalizes:
            totals = shares.sum(1, keepdims=True)
            shares = np.where(totals == 0, 0, shares / totals)
        rows = x.reshape(-1, x.shape[-1])
        result = np.zeros_like(rows)
        for expert in np.unique(chosen):
            tokens, ranks = np.nonzero(chosen == expert)
            result[tokens] += shares[tokens, ranks, None] * _run_expert(mixture, expert, rows[tokens])
        return result.reshape(x.shape)

    return widened(run)


_FREE = "k activation_alpha activation_beta swiglu_limit"
_LIMITED: dict[str, Sequence[object]] = {
    "activation_type": (*_ACTIVATIONS, "swiglu"),
    "normalize_routing_weights": FLAG_VALUES,
    "swiglu_fusion": (0, INTERLEAVED, CONCATENATED),
    "swiglu_limit_after_activation": (0,),
    "use_sparse_mixer": (0,),
}
_QUANTIZED: dict[str, Sequence[object]] = {
    "quant_type": ("int",),
    "weights_prepacked": (-1, 0),
    **{f"{stem}expert_weight_bits": _BITS for stem in ("", "fc1_", "fc2_", "fc3_")},
}
define(
    Operator("com.microsoft::MoE", bind=_mix, shape=lambda call: call.shape(), signature=Signature(8, _FREE, _LIMITED)),
    Operator(
        "com.microsoft::QMoE",
        bind=_mix,
        shape=lambda call: call.shape(),
        signature=Signature(
            15,
            f"{_FREE} accuracy_level block_size",
            _LIMITED | _QUANTIZED,
            later_inputs="fc1_global_scale fc2_global_scale",
        ),
    ),
)
