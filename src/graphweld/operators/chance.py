"""Random operators. With a seed, each session draws the same series; without one, every run is new."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from graphweld.operators.dtypes import ElementType, dtype_of, widen
from graphweld.operators.op import Op
from graphweld.operators.record import Compute, Numerics, Operator
from graphweld.operators.registry import define, required
from graphweld.operators.shapes import same_shape
from graphweld.operators.softmax import softmax
from graphweld.operators.terms import Term

if TYPE_CHECKING:
    from graphweld.autodiff.backward import Backward


def _source(op: Op) -> Callable[[], Any]:
    if "seed" not in op.attributes:
        # A new generator each time, or forked workers would all draw the same numbers.
        return lambda: np.random.default_rng()
    # Unlike `Generator`, this keeps its series from one NumPy release to the next.
    state = np.random.RandomState(int(op.attributes["seed"]) % 2**32)
    return lambda: state


def _random(op: Op) -> Compute:
    source, attributes = _source(op), op.attributes
    dtype = dtype_of(attributes["dtype"]) if "dtype" in attributes else None

    def draw(shape: tuple[int, ...], default: np.dtype) -> np.ndarray:
        if op.type.startswith("RandomNormal"):
            numbers = source().normal(attributes.get("mean", 0), attributes.get("scale", 1), shape)
        else:
            numbers = source().uniform(attributes.get("low", 0), attributes.get("high", 1), shape)
        return np.asarray(numbers, default if dtype is None else dtype)

    if op.type.endswith("Like"):
        return lambda like: draw(like.shape, like.dtype)
    shape = required(op, "shape")
    return lambda: draw(shape, np.dtype(np.float32))


def _bernoulli(op: Op) -> Compute:
    source, wanted = _source(op), op.attributes.get("dtype")
    return lambda odds: (source().random(odds.shape) < widen(odds)).astype(dtype_of(wanted) if wanted else odds.dtype)


def _multinomial(op: Op) -> Compute:
    source, dtype = _source(op), dtype_of(op.attributes.get("dtype", 6))

    def run(logits: np.ndarray) -> np.ndarray:
        if logits.ndim != 2 or not logits.shape[1]:
            raise ValueError(f"the input must have the shape (batch, classes), not {logits.shape}")
        result = np.empty((len(logits), op.attributes.get("sample_size", 1)), dtype)
        for row, totals in enumerate(softmax(logits.astype(np.float64), 1).cumsum(1)):
            result[row] = np.searchsorted(totals[:-1], source().random(result.shape[1]) * totals[-1], "right")
        return result

    return run


define(
    Operator("RandomNormal", bind=_random, random=True),
    Operator("RandomNormalLike", bind=_random, random=True, flat=True),
    Operator("RandomUniform", bind=_random, random=True),
    Operator("RandomUniformLike", bind=_random, random=True, flat=True),
    Operator("Bernoulli", bind=_bernoulli, random=True, flat=True),
    Operator("Multinomial", bind=_multinomial, random=True, flat=True),
)


def _mask(like: np.ndarray, ratio: float) -> np.ndarray:
    """Raw bits cost a fraction of what floats do. The mask lies in memory as its operand does."""
    kept = np.empty_like(like, bool)
    bits = np.random.SFC64().random_raw((like.size + 1) // 2).view(np.uint32)
    np.greater_equal(bits[: like.size], np.uint32(ratio * 2**32), out=kept.ravel("K"))
    return kept


def _dropout(op: Op) -> Compute:
    source = _source(op)

    def run(x: np.ndarray, given_ratio: Any = None, training: Any = None) -> tuple[np.ndarray, np.ndarray]:
        ratio = 0.5 if given_ratio is None else given_ratio.item()
        if training is None or not training.item() or ratio == 0:
            return x, np.broadcast_to(np.ones((), x.dtype if op.attributes.get("numeric_mask") else bool), x.shape)
        if not 0 < ratio < 1:
            raise ValueError(f"ratio is {ratio}, but must be at least 0 and below 1")
        kept = source().random(x.shape) >= ratio if "seed" in op.attributes else _mask(x, ratio)
        result = widen(x) * kept
        result /= 1 - ratio
        return result.astype(x.dtype, copy=False), kept

    return run


def _dropout_gradient(node: Backward) -> list[Term]:
    _, _, gradient = node.first()
    ratio, training = node.input(1), node.input(2)
    if training is None or any(
        term is not None and term.constant is not None and not term.constant.any() for term in (ratio, training)
    ):
        return [gradient]
    node.refuse_gradient_for(1)
    kept = gradient.where(node.outputs[1]) / (0.5 if ratio is None else 1 - ratio.cast(gradient.dtype))
    return [kept.where(training, gradient) if training.constant is None else kept]


define(
    Operator(
        "Dropout",
        bind=_dropout,
        many=True,
        shape=same_shape,
        types=lambda call: (0,) if call.attribute("numeric_mask") else (0, ElementType.BOOL),
        backward=_dropout_gradient,
        random=lambda op: not op.attributes.get("never_drops"),
        numerics=Numerics.STEADY,
    )
)
