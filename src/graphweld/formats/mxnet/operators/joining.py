"""Operators that join tensors, or cut them into ranges."""

import itertools
from collections.abc import Sequence

from graphweld.formats.mxnet.attributes import Attributes
from graphweld.formats.mxnet.operators.arithmetic import common_shape
from graphweld.formats.mxnet.operators.table import translates
from graphweld.formats.mxnet.tensor import Tensor
from graphweld.formats.mxnet.translation import Translation

_MOST_OUTPUTS = 2**16


def _join(translation: Translation, tensors: Sequence[Tensor], axis: int) -> Tensor:
    rank = max(tensor.rank for tensor in tensors)
    for tensor in tensors:
        tensor.axis(axis)
        tensor.expect_rank(rank)
    model = next((tensor for tensor in tensors if tensor.inputs), tensors[0])
    axis, parts = model.axis(axis), []
    for tensor in tensors:
        shape = list(tensor.shape)
        for other in set(range(rank)) - {axis}:
            translation.note_equal(model.shape[other], shape[other])
            if tensor.has_blanks and shape[other] == 1:
                shape[other] = model.shape[other]
        parts.append(tensor.cast(model.dtype).expand(shape))
    return translation.concat(parts, axis)


@translates("Concat", "concat", "_rnn_param_concat", "_npi_rnn_param_concat")
def concat(translation: Translation, attributes: Attributes, *tensors: Tensor) -> Tensor:
    return _join(translation, tensors, attributes.integer("dim", 1))


@translates("_npi_concatenate")
def concatenate(translation: Translation, attributes: Attributes, *tensors: Tensor) -> Tensor:
    if attributes.is_none("axis") or attributes.is_none("dim"):
        return _join(translation, [tensor.flatten() for tensor in tensors], 0)
    return _join(translation, tensors, attributes.integer(attributes.first_of("axis", "dim"), 0))


@translates("stack", "_npi_stack")
def stack(translation: Translation, attributes: Attributes, *tensors: Tensor) -> Tensor:
    shape, axis = common_shape(translation, tensors), attributes.integer("axis", 0)
    return _join(translation, [(x.expand(shape) if x.has_blanks else x).unsqueeze(axis) for x in tensors], axis)


@translates("_npi_vstack")
def stack_rows(translation: Translation, attributes: Attributes, *tensors: Tensor) -> Tensor:
    return _join(translation, [x.unsqueeze(*range(2 - x.rank)) for x in tensors], 0)


@translates("_npi_hstack")
def stack_columns(translation: Translation, attributes: Attributes, *tensors: Tensor) -> Tensor:
    return _join(translation, [x.at_least_vector() for x in tensors], int(max(x.rank for x in tensors) > 1))


def _split(attributes: Attributes, x: Tensor, count: int) -> list[Tensor]:
    if count > _MOST_OUTPUTS:
        raise ValueError(f"{count} outputs are too many")
    return x.split(attributes.integer("axis", 1), count)


def _squeezed(attributes: Attributes, parts: list[Tensor]) -> list[Tensor]:
    return (
        [part.squeeze(attributes.integer("axis", 1)).at_least_vector() for part in parts]
        if attributes.flag("squeeze_axis")
        else parts
    )


@translates("SliceChannel", "split", "_npi_slice_channel")
def slice_channel(translation: Translation, attributes: Attributes, x: Tensor) -> list[Tensor]:
    return _squeezed(attributes, _split(attributes, x, attributes.positive("num_outputs")))


@translates("_split_v2", "_npi_split")
def split(translation: Translation, attributes: Attributes, x: Tensor) -> list[Tensor]:
    if attributes.integer("sections", 0) > 0:
        return _squeezed(attributes, _split(attributes, x, attributes.integer("sections")))
    bounds = itertools.pairwise([*attributes.integers("indices"), None])
    return _squeezed(attributes, [x.slice(attributes.integer("axis", 1), start, stop) for start, stop in bounds])


@translates("slice", "crop", "_npi_slice", "_npx_slice")
def slice_(translation: Translation, attributes: Attributes, x: Tensor) -> Tensor:
    for axis, (start, stop, step) in enumerate(
        itertools.zip_longest(*map(attributes.bounds, ("begin", "end", "step")))
    ):
        x = x.slice(axis, start, stop, step or 1)
    return x


@translates("slice_axis")
def slice_axis(translation: Translation, attributes: Attributes, x: Tensor) -> Tensor:
    return x.slice(
        attributes.integer("axis"),
        attributes.integer("begin", 0),
        attributes.integer("end") if "end" in attributes else None,
    )


@translates("slice_like")
def slice_like(translation: Translation, attributes: Attributes, x: Tensor, like: Tensor) -> Tensor:
    if "axes" not in attributes:
        for tensor in (x, like):
            tensor.expect_rank(max(x.rank, like.rank))
    for axis in attributes.integers("axes", tuple(range(x.rank))):
        axis = x.axis(axis)  # a negative axis counts from the end of the first operand, for both
        x = x.take(axis, like.shape[like.axis(axis)])
    return x


@translates("Crop")
def crop(translation: Translation, attributes: Attributes, x: Tensor, like: Tensor | None = None) -> Tensor:
    for tensor in (x, like or x):
        tensor.expect_rank(4)
    sizes = like.shape[2:] if like else attributes.integers("h_w")
    for axis, size, offset in zip((2, 3), sizes, attributes.integers("offset", (0, 0)), strict=True):
        centred = attributes.flag("center_crop")
        x = x.take(
            axis,
            size,
            translation.compute("Div", translation.compute("Sub", x.shape[axis], size), 2) if centred else offset,
        )
    return x
