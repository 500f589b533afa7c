"""Operators that choose elements by index or by mask. MXNet's indices are usually floats."""

import numpy as np

from graphweld.formats.mxnet.attributes import Attributes
from graphweld.formats.mxnet.operators.table import translates
from graphweld.formats.mxnet.tensor import Misfit, Tensor
from graphweld.formats.mxnet.translation import Translation
from graphweld.operators.sizes import Dim


def _positions(translation: Translation, indices: Tensor, size: Dim, mode: str) -> Tensor:
    if mode == "clip":
        if indices.dtype == np.float32 and isinstance(size, int) and size <= 2**24:
            return indices.apply("Clip", 0, size - 1).cast(np.int64)  # so that huge values cannot overflow
        last = translation.size_scalar(translation.compute("Sub", size, 1), np.int64)
        return indices.cast(np.int64).apply("Clip", 0, last)
    indices = indices.cast(np.int64)
    return indices.apply("Mod", translation.size_scalar(size, np.int64)) if mode == "wrap" else indices


def _mode(attributes: Attributes) -> str:
    return attributes.choice("mode", ("clip", "wrap", "raise"), "clip")


@translates("Embedding", "_npx_embedding", "_contrib_SparseEmbedding")
def embedding(translation: Translation, attributes: Attributes, indices: Tensor, weight: Tensor) -> Tensor:
    weight.expect_shape(attributes.integer("input_dim", 0) or None, attributes.integer("output_dim", 0) or None)
    return weight.apply("Gather", _positions(translation, indices, weight.shape[0], "clip"))


@translates("take", "_npi_take")
def take(translation: Translation, attributes: Attributes, x: Tensor, indices: Tensor) -> Tensor:
    axis = x.axis(attributes.integer("axis", 0))
    return x.apply("Gather", _positions(translation, indices, x.shape[axis], _mode(attributes)), axis=axis)


def _pick(translation: Translation, x: Tensor, indices: Tensor, axis: int, mode: str) -> Tensor:
    shape = (*x.shape[:axis], 1, *x.shape[axis + 1 :])
    translation.prefer_rank(x, 2)
    translation.prefer_rank(indices, x.rank - 1)
    return x.apply("GatherElements", _positions(translation, indices, x.shape[axis], mode).reshape(shape), axis=axis)


@translates("pick", "choose_element_0index", "_npx_pick")
def pick(translation: Translation, attributes: Attributes, x: Tensor, indices: Tensor) -> Tensor:
    axis = x.axis(attributes.integer("axis", -1))
    picked = _pick(translation, x, indices, axis, _mode(attributes))
    return picked if attributes.flag("keepdims") else picked.squeeze(axis).at_least_vector()


@translates("batch_take")
def batch_take(translation: Translation, attributes: Attributes, x: Tensor, indices: Tensor) -> Tensor:
    x.expect_rank(2)
    return _pick(translation, x, indices, 1, "clip").squeeze(1)


def _coordinates(translation: Translation, indices: Tensor, rank: int) -> tuple[Tensor, int]:
    """MXNet has the coordinates on the first axis and ONNX on the last. If their number is free, it is `rank`."""
    translation.prefer_rank(indices, 2)
    count = indices.shape[indices.axis(0)]
    count = count if isinstance(count, int) else rank
    return indices.cast(np.int64).reshape([count, *indices.shape[1:]]).move_axis(0, -1), count


@translates("gather_nd", "_npi_gather_nd", "_npx_gather_nd")
def gather_nd(translation: Translation, attributes: Attributes, x: Tensor, indices: Tensor) -> Tensor:
    coordinates, count = _coordinates(translation, indices, x.rank)
    if count > x.rank:
        raise Misfit(f"it has {count} coordinates for {x.rank} axes", x)
    return x.apply("GatherND", coordinates).at_least_vector()


@translates("scatter_nd")
def scatter_nd(translation: Translation, attributes: Attributes, values: Tensor, indices: Tensor) -> Tensor:
    shape = attributes.integers("shape")
    coordinates, _ = _coordinates(translation, indices, len(shape) - values.rank + indices.rank - 1)
    return translation.full(shape, 0, values.dtype).apply("ScatterND", coordinates, values)


@translates("_contrib_index_copy")
def index_copy(translation: Translation, attributes: Attributes, old: Tensor, indices: Tensor, new: Tensor) -> Tensor:
    indices.expect_rank(1)
    for tensor in (old, new):
        tensor.expect_rank(max(old.rank, new.rank))
    return old.apply("ScatterND", indices.cast(np.int64).unsqueeze(1), new)


@translates("_contrib_boolean_mask", "_npi_boolean_mask")
def boolean_mask(translation: Translation, attributes: Attributes, x: Tensor, mask: Tensor) -> Tensor:
    if attributes.integer("axis", 0) != 0:
        raise ValueError("MXNet masks only axis 0")
    mask.expect_shape(x.shape[x.axis(0)])
    return x.apply("Compress", mask.cast(np.bool_), axis=0, shape=[None, *x.shape[1:]])


@translates("_npx_nonzero", "_npi_nonzero")
def nonzero(translation: Translation, attributes: Attributes, x: Tensor) -> Tensor:
    return x.at_least_vector().cast(np.bool_).apply("NonZero").transpose(1, 0)


@translates("diag", "_np_diag", "_npi_diag")
def diagonal(translation: Translation, attributes: Attributes, x: Tensor) -> Tensor:
    offset = attributes.integer("k", 0)
    if x.rank == 1:
        padded = x.apply("Pad", [max(-offset, 0), max(offset, 0)]).unsqueeze(1)
        positions = translation.arange(padded.shape[0])
        return (positions.unsqueeze(1) + offset).apply("Equal", positions).where(padded, 0)
    first, second = x.axis(attributes.integer("axis1", 0)), x.axis(attributes.integer("axis2", 1))
    others = [axis for axis in range(x.rank) if axis not in (first, second)]
    square = x.transpose(*others, first, second).slice(-2, max(-offset, 0), None).slice(-1, max(offset, 0), None)
    steps = translation.arange(translation.compute("Min", *square.shape[-2:])) * (
        translation.size_scalar(square.shape[-1], np.int64) + 1
    )
    return square.reshape([*square.shape[:-2], None]).apply("Gather", steps, axis=-1)
