"""Translations of MXNet's operators, one file for each family. Importing a family registers it."""

from graphweld.formats.mxnet.operators import (  # noqa: F401
    arithmetic,
    boxes,
    control_flow,
    convolution,
    creation,
    fused,
    indexing,
    joining,
    normalization,
    pooling,
    products,
    proposals,
    quantized,
    recurrent,
    reductions,
    regions,
    resampling,
    reshaping,
    sequences,
    suppression,
    unary,
)
from graphweld.formats.mxnet.operators.table import find_translator

__all__ = ["find_translator"]
