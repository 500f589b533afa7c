"""Conversions between element types."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from graphweld.operators.dtypes import ElementType, dtype_named, dtype_of, is_float, is_integer
from graphweld.operators.op import Op
from graphweld.operators.record import Compute, Operator
from graphweld.operators.registry import choice, define, required
from graphweld.operators.shapes import same_shape
from graphweld.operators.terms import Term

if TYPE_CHECKING:
    import onnx_ir as ir

    from graphweld.autodiff.backward import Backward
    from graphweld.graph.building import Builder
    from graphweld.graph.expansion.use import Use
    from graphweld.kernels.formulas.elements import Element, Translation


_POWERS_OF_TWO = "float8_e8m0fnu"


def convert(x: np.ndarray, dtype: np.dtype, saturate: bool = True, round_mode: str = "up") -> np.ndarray:
    """`x` as `dtype`, by the rules of Cast."""
    if x.dtype == dtype:
        return x
    if dtype.kind == "O":
        return _to_strings(x)
    if x.dtype.kind in "OUS":
        x = _from_strings(x, dtype)
    # Types from `ml_dtypes` convert to NumPy's own, but not always to each other.
    if not _is_native(x.dtype):
        x = x.astype(np.int32 if is_integer(x.dtype) else np.float32)
    if _is_native(dtype):
        return x.astype(dtype, copy=False)
    if dtype.name == _POWERS_OF_TWO:
        return _to_powers_of_two(x, saturate, round_mode)
    if is_integer(dtype):
        return x.astype(dtype)
    if saturate and dtype.itemsize == 1:
        import ml_dtypes

        largest = float(ml_dtypes.finfo(dtype).max)
        x = np.clip(x.astype(np.float64), -largest, largest)
    return x.astype(dtype)


def _is_native(dtype: np.dtype) -> bool:
    # Not `isbuiltin`, which a type loses when its array is pickled.
    return dtype.type.__module__ == "numpy"


def _to_powers_of_two(x: np.ndarray, saturate: bool, round_mode: str) -> np.ndarray:
    magnitude = np.abs(x.astype(np.float64))
    fraction, exponent = np.frexp(magnitude)
    rounds_up = {"up": fraction > 0.5, "nearest": fraction >= 0.75, "down": False}[round_mode]
    code = np.select([magnitude == 0, np.isinf(magnitude)], [-1, 255], exponent + 126 + rounds_up)
    not_a_number = 255
    code = np.clip(code, 0, 254) if saturate else np.where((code < 0) | (code > 254), not_a_number, code)
    return np.where(np.isnan(magnitude), not_a_number, code).astype(np.uint8).view(dtype_named(_POWERS_OF_TWO))


def _to_strings(x: np.ndarray) -> np.ndarray:
    if x.dtype.kind in "US":
        return x.astype(object)
    if is_float(x.dtype):
        spellings = {"nan": "NaN", "inf": "INF", "-inf": "-INF"}
        words = [spellings.get(word, word) for word in (f"{float(number):.8g}" for number in x.flat)]
    else:
        words = [str(int(number)) for number in x.flat]
    return np.array(words, object).reshape(x.shape)


def _from_strings(x: np.ndarray, dtype: np.dtype) -> np.ndarray:
    if not is_integer(dtype):
        return np.array([float(word) for word in x.flat]).reshape(x.shape)
    return np.array([_parse_integer(word) for word in x.flat], dtype).reshape(x.shape)


def _parse_integer(word: str | bytes) -> int:
    try:
        return int(word)
    except ValueError:
        return int(float(word))


def _rounding(op: Op) -> tuple[bool, str]:
    return bool(op.attributes.get("saturate", 1)), choice(op, "round_mode", "up", "down", "nearest")


def _cast(op: Op) -> Compute:
    dtype, (saturate, round_mode) = dtype_of(required(op, "to")), _rounding(op)
    return lambda x: convert(x, dtype, saturate, round_mode)


def _cast_gradient(node: Backward) -> list[Term]:
    x, _, gradient = node.first()
    return [gradient.cast(x.dtype)]


def _cast_formula(node: Translation) -> Element:
    x, target = node.read_any(0), node.get("to")
    if target == ElementType.FLOAT16 and x.dtype == np.float32:
        return x.emit("ToHalf", dtype=dtype_of(target))
    if target not in (ElementType.FLOAT, ElementType.BOOL):
        raise node.refusal("casts to a type other than float32 or bool, and not from float32 to float16")
    return x if x.dtype == dtype_of(target) else x.emit("ToBool" if target == ElementType.BOOL else "ToFloat")


define(
    Operator(
        "Cast",
        bind=_cast,
        types=lambda call: (ElementType(call.attribute("to")),),
        backward=_cast_gradient,
        translate=_cast_formula,
        elementwise=True,
        keeps_types=True,
    )
)


def _cast_like(op: Op) -> Compute:
    saturate, round_mode = _rounding(op)
    return lambda x, like: convert(x, like.dtype, saturate, round_mode)


def _cast_like_expansion(build: Builder, use: Use) -> list[ir.Value] | None:
    if use.widened:
        return None
    return [build.op("Cast", use[0], to=int(build.dtype(use[1])), **use.op.attributes)]


define(
    Operator(
        "CastLike",
        bind=_cast_like,
        shape=same_shape,
        types=(1,),
        backward=_cast_gradient,
        expand=_cast_like_expansion,
        keeps_types=True,
    )
)


def _bit_cast(op: Op) -> Compute:
    dtype = dtype_of(required(op, "to"))

    def run(x: np.ndarray) -> np.ndarray:
        if x.dtype.itemsize != dtype.itemsize:
            raise ValueError(f"{x.dtype} and {dtype} differ in width")
        return x.view(dtype)

    return run


define(Operator("BitCast", bind=_bit_cast))
