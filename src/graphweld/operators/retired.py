"""Experimental operators that ONNX dropped, and that old models still have and ONNX Runtime still runs."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from graphweld.operators.record import Operator
from graphweld.operators.registry import define, required
from graphweld.operators.signatures import Signature
from graphweld.operators.sizes import UnknownError
from graphweld.operators.slicing import SLICE
from graphweld.operators.terms import Term

if TYPE_CHECKING:
    import onnx_ir as ir

    from graphweld.graph.building import Builder
    from graphweld.graph.expansion.use import Use

_TO_THE_END = np.iinfo(np.int64).max


def _activation(name: str, formula: Callable[..., Term], **defaults: float | None) -> Operator:
    """An attribute whose default is None is required."""

    def expand(build: Builder, use: Use) -> list[ir.Value]:
        given = [
            required(use.op, key) if usual is None else use.attribute(key, usual) for key, usual in defaults.items()
        ]
        return [formula(build.term(use[0]), *map(float, given)).value]

    return Operator(name, expand=expand, signature=Signature(1, " ".join(defaults)))


def _image_scaler(build: Builder, use: Use) -> list[ir.Value]:
    bias = np.array(use.attribute("bias", ()), build.dtype(use[0]).numpy())
    if len(shape := build.shape(use[0])) != 4 or (bias.size and isinstance(shape[1], int) and shape[1] != bias.size):
        raise UnknownError(f"it takes images of rank 4 with a channel for each of its {bias.size} biases")
    scaled = build.op("Mul", use[0], float(use.attribute("scale", 1.0)))
    return [build.op("Add", scaled, bias.reshape(-1, 1, 1)) if bias.size else scaled]


def _crop(build: Builder, use: Use) -> list[ir.Value]:
    border, size, shape = use.attribute("border", ()), use.attribute("scale", ()), build.shape(use[0])
    if len(shape) != 4 or len(border) != 4 or len(size) not in (0, 2) or min(*border, *size) < 0:
        raise UnknownError("it takes images of rank 4, four borders, and optionally a height and a width")
    starts, margins = [border[1], border[0]], [border[3], border[2]]
    needed = [start + rest for start, rest in zip(starts, size or margins, strict=True)]
    if any(isinstance(given, int) and given < least for given, least in zip(shape[2:], needed, strict=True)):
        raise UnknownError(f"it needs images of at least {needed[0]} by {needed[1]} pixels")
    return [build.op("Slice", use[0], starts, needed if size else [-end or _TO_THE_END for end in margins], [2, 3])]


def _dynamic_slice(build: Builder, use: Use) -> list[ir.Value] | None:
    """Slice has fusions. Before operator set 10 it takes only constant bounds, and the builder refuses others."""
    return None if use.widened else [build.op("Slice", *use.inputs)]


define(
    _activation("Affine", lambda x, alpha, beta: x * alpha + beta, alpha=1.0, beta=0.0),
    _activation(
        "ParametricSoftplus", lambda x, alpha, beta: (x * beta).apply("Softplus") * alpha, alpha=None, beta=None
    ),
    _activation("Scale", lambda x, scale: x * scale, scale=1.0),
    _activation("ScaledTanh", lambda x, alpha, beta: (x * beta).apply("Tanh") * alpha, alpha=None, beta=None),
    Operator("Crop", expand=_crop, signature=Signature(1, "border scale")),
    Operator("ImageScaler", expand=_image_scaler, signature=Signature(1, "bias scale")),
    dataclasses.replace(SLICE, name="DynamicSlice", expand=_dynamic_slice, backward=None),
    # ONNX Runtime leaves these in a model that it optimized for another device.
    *(_activation(name, lambda x: x.apply("Identity")) for name in ("MemcpyFromHost", "MemcpyToHost")),
)
