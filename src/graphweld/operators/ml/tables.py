"""Tables of features, and the attributes that describe them."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from graphweld.operators.dtypes import ElementType, is_float, is_integer
from graphweld.operators.op import Op
from graphweld.operators.sizes import Dim, UnknownError

if TYPE_CHECKING:
    import onnx_ir as ir

    from graphweld.graph.building import Builder
    from graphweld.graph.expansion.use import Use
    from graphweld.graph.inference.facts import Call

# The elements in a block's largest temporary. Forests took 1.5 times as long with 2**13, and 6% less with 2**18.
_BLOCK_ELEMENTS = 2**16
_LIST_TYPES = {"floats": np.float32, "int64s": np.int64, "ints": np.int64, "strings": object}


def numbers(x: np.ndarray) -> np.ndarray:
    if not (is_float(x.dtype) or is_integer(x.dtype)):
        raise TypeError(f"it takes numbers, not {'strings' if x.dtype == object else x.dtype}")
    return x


def as_rows(x: np.ndarray, features: int | None = None) -> np.ndarray:
    """A vector is one row."""
    if x.ndim not in (1, 2):
        raise ValueError(f"its input must have rank 1 or 2, but has the shape {x.shape}")
    if features is not None and x.shape[-1] != features:
        raise ValueError(f"it takes {features} features, but its input has {x.shape[-1]}")
    return np.atleast_2d(numbers(x))


def row_count(call: Call) -> Dim | None:
    shape = call.fact(0).shape
    return None if not shape else 1 if len(shape) == 1 else shape[0]


def float_table(build: Builder, use: Use, features: int = 1) -> ir.Value:
    """For an expansion: the input, if it is a float32 matrix that fits this many parameters. One fits any."""
    x = use[0]
    if use.widened or build.dtype(x) != ElementType.FLOAT or len(build.shape(x)) != 2:
        raise UnknownError
    if features not in (1, build.shape(x)[1]):
        raise UnknownError
    return x


def in_blocks(compute: Callable[[np.ndarray], np.ndarray], rows: np.ndarray, elements_per_row: int) -> np.ndarray:
    """Apply a function of rows to a few at a time, so that its temporaries stay small."""
    step = max(_BLOCK_ELEMENTS // max(elements_per_row, 1), 16)
    if len(rows) <= step:
        return compute(rows)
    return np.concatenate([compute(rows[start : start + step]) for start in range(0, len(rows), step)])


def reals(op: Op, name: str) -> np.ndarray:
    """A list of floats, which newer versions may also give as a tensor of doubles. It is empty if it is absent."""
    return np.ravel(op.attributes.get(f"{name}_as_tensor", np.array(op.attributes.get(name, ()), np.float32)))


def integers(op: Op, name: str) -> np.ndarray:
    return np.array(op.attributes.get(name, ()), np.int64).ravel()


def typed_list(op: Op, stem: str) -> np.ndarray:
    """The one attribute of `stem_strings`, `stem_int64s`, `stem_tensor` and their like that is given."""
    given = {
        suffix: op.attributes[f"{stem}_{suffix}"]
        for suffix in (*_LIST_TYPES, "tensor")
        if f"{stem}_{suffix}" in op.attributes
    }
    given = {suffix: items for suffix, items in given.items() if len(items)} or given
    if len(given) != 1:
        raise ValueError(f"it needs exactly one of the attributes {stem}_*")
    ((suffix, items),) = given.items()
    return np.array(items, _LIST_TYPES.get(suffix)).ravel()


def check_lengths(**lists: np.ndarray) -> None:
    if len({len(items) for items in lists.values()}) > 1:
        sizes = ", ".join(f"{name} has {len(items)}" for name, items in lists.items())
        raise ValueError(f"its attributes must have equal lengths, but {sizes}")


def check_range(name: str, indices: np.ndarray, count: int) -> None:
    outside = indices[(indices < 0) | (indices >= count)]
    if outside.size:
        raise ValueError(f"{name} has {outside[0]}, which is outside [0, {count})")
