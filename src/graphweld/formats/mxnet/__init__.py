"""MXNet models, translated to standard ONNX operators as they are read."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from graphweld.formats.mxnet.checkpoint import is_mxnet_source

if TYPE_CHECKING:
    import onnx_ir as ir

__all__ = ["OPSETS", "is_mxnet_source", "load_mxnet"]

# Reshape can give an empty axis from the first of these. None of them changes the meaning of what is translated to.
OPSETS = range(14, 25)


def load_mxnet(
    path: str | os.PathLike[str],
    *,
    params: str | os.PathLike[str] | None = None,
    epoch: int | None = None,
    shapes: Mapping[str, Sequence[int | str | None]] | None = None,
    opset: int | None = None,
    outputs: Sequence[str] = (),
) -> ir.Model:
    """Read the model that `path` names: a symbol file, a params file or a checkpoint prefix.

    It has every value that `outputs` names as MXNet's `get_internals()` does.
    """
    from graphweld.formats.mxnet.loader import load  # imports onnx_ir, which is slow

    return load(path, params=params, epoch=epoch, shapes=shapes, opset=opset, outputs=outputs)
