"""Operators that join, split and normalize strings."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import numpy as np

from graphweld.operators.dtypes import ElementType
from graphweld.operators.op import Op
from graphweld.operators.record import Compute, Operator
from graphweld.operators.registry import choice, define
from graphweld.operators.shapes import broadcast_shapes

if TYPE_CHECKING:
    from graphweld.graph.inference.facts import Call
    from graphweld.operators.shapes import PartialShape

# These languages pair their dotted and dotless letters i differently.
_TURKIC = ("tr", "az")


def texts_of(x: np.ndarray) -> list[str]:
    if x.dtype != object:
        raise TypeError(f"it takes strings, not {x.dtype}")
    return x.ravel().tolist()


def padded(rows: Sequence[list[str]], shape: tuple[int, ...], filler: str) -> np.ndarray:
    """A tensor with one more axis than `shape`, as long as the longest row."""
    width = max(map(len, rows), default=0)
    return np.array([row + [filler] * (width - len(row)) for row in rows], object).reshape(*shape, width)


def _concatenate(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    if first.dtype != object or second.dtype != object:
        raise TypeError(f"it takes strings, not {first.dtype} and {second.dtype}")
    return first + second


def _split(op: Op) -> Compute:
    delimiter, most = op.attributes.get("delimiter") or None, op.attributes.get("maxsplit", -1)

    def run(x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        rows = [(text if delimiter else text.strip()).split(delimiter, most) if text else [] for text in texts_of(x)]
        return padded(rows, x.shape, ""), np.array(list(map(len, rows)), np.int64).reshape(x.shape)

    return run


def _upper(text: str) -> str:
    """A letter whose capital is several letters, such as ß, stays as it is."""
    upper = text.upper()
    return upper if len(upper) == len(text) else "".join(a.upper() if len(a.upper()) == 1 else a for a in text)


def _normalizer(op: Op) -> Compute:
    is_turkic = op.attributes.get("locale", "").replace("-", "_").partition("_")[0] in _TURKIC
    changes: dict[str, Callable[[str], str]] = {
        "NONE": str,
        "LOWER": (lambda text: text.replace("I", "\u0131").replace("\u0130", "i").lower()) if is_turkic else str.lower,
        "UPPER": (lambda text: _upper(text.replace("i", "\u0130"))) if is_turkic else _upper,
    }
    change = changes[choice(op, "case_change_action", *changes)]
    fold = changes["NONE" if op.attributes.get("is_case_sensitive") else "LOWER"]
    stopwords = set(map(fold, op.attributes.get("stopwords", ())))

    def run(x: np.ndarray) -> np.ndarray:
        texts = texts_of(x)
        if not stopwords or not texts:
            return np.array(list(map(change, texts)), object).reshape(x.shape)
        if x.ndim == 0 or x.shape[:-1] not in ((), (1,)):
            raise ValueError(f"its input must have the shape [C] or [1, C], not {list(x.shape)}")
        return np.array([change(text) for text in texts if fold(text) not in stopwords] or [""], object, ndmin=x.ndim)

    return run


def _normalized_shape(call: Call) -> PartialShape:
    return [*call.shape()[:-1], None] if call.attribute("stopwords") else call.shape()


define(
    Operator(
        "StringConcat", bind=lambda op: _concatenate, shape=lambda call: broadcast_shapes(call.shape(0), call.shape(1))
    ),
    Operator(
        "StringSplit",
        bind=_split,
        many=True,
        shapes=lambda call: [[*call.shape(), None], call.shape()],
        types=(ElementType.STRING, ElementType.INT64),
        data_dependent=True,
    ),
    Operator("StringNormalizer", bind=_normalizer, shape=_normalized_shape, data_dependent=True),
)
