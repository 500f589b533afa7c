"""Operators that rearrange one tensor without choosing among its elements."""

import functools
from collections.abc import Sequence

import numpy as np

from graphweld.formats.mxnet.attributes import Attributes
from graphweld.formats.mxnet.fitting import describe
from graphweld.formats.mxnet.operators.table import translates
from graphweld.formats.mxnet.tensor import Misfit, Tensor
from graphweld.formats.mxnet.translation import Translation
from graphweld.operators.sizes import Dim, product

_CLASSIC_CODES = {0: "copy", -1: "infer", -2: "rest", -3: "merge", -4: "split"}
_NUMPY_CODES = {-1: "infer", -2: "copy", -3: "drop", -4: "rest", -5: "merge", -6: "split"}


def _reshape_by_codes(x: Tensor, codes: Sequence[int], meanings: dict[int, str], reverse: bool) -> Tensor:
    """Each code consumes axes of the input and gives axes of the result."""
    direction = -1 if reverse else 1
    sizes, pending = list(x.shape[::direction]), list(codes[::direction])
    shape: list[Dim | None] = []

    def next_size() -> Dim:
        if not sizes:
            raise Misfit(f"shape {describe(x.shape)} has too few axes for {tuple(codes)}", x)
        return sizes.pop(0)

    while pending:
        code = pending.pop(0)
        match meanings.get(code):
            case "copy":
                shape.append(next_size())
            case "drop":
                next_size()
            case "rest":
                shape += sizes
                sizes.clear()
            case "merge":
                shape.append(product([next_size(), next_size()]))
            case "split":
                if len(pending) < 2 or max(pending[:2]) < 1:
                    raise ValueError(f"in {tuple(codes)}, {code} needs two sizes to split into")
                whole, parts = next_size(), (pending.pop(0), pending.pop(0))
                shape += [x.translation.quotient(whole, max(parts), x) if part == -1 else part for part in parts]
            case meaning:
                if code < -1:
                    raise ValueError(f"{code} has no meaning in a shape")
                shape.append(None if meaning else code)
                del sizes[:1]
    if shape.count(None) > 1:
        raise ValueError(f"{tuple(codes)} leaves more than one size to infer")
    return x.reshape(shape[::direction])


@translates("Reshape", "reshape")
def reshape(translation: Translation, attributes: Attributes, x: Tensor) -> Tensor:
    if "shape" in attributes:
        return _reshape_by_codes(x, attributes.integers("shape"), _CLASSIC_CODES, attributes.flag("reverse"))
    shape: list[Dim | None] = [size or None for size in attributes.integers("target_shape")]
    if attributes.flag("keep_highest"):
        shape[0] = x.shape[x.axis(0)]
    return x.reshape(shape)


@translates("_npx_reshape")
def extended_reshape(translation: Translation, attributes: Attributes, x: Tensor) -> Tensor:
    return _reshape_by_codes(x, attributes.integers("newshape", ()), _NUMPY_CODES, attributes.flag("reverse"))


@translates("_np_reshape", "_npi_reshape")
def numpy_reshape(translation: Translation, attributes: Attributes, x: Tensor) -> Tensor:
    attributes.choice("order", ("C",), "C")
    return _reshape_by_codes(x, attributes.integers("newshape", ()), {-1: "infer"}, reverse=False)


@translates("reshape_like", "_npx_reshape_like")
def reshape_like(translation: Translation, attributes: Attributes, x: Tensor, like: Tensor) -> Tensor:
    def span(side: str, tensor: Tensor) -> slice:
        begin, end = attributes.integer(f"{side}_begin", 0), attributes.integer(f"{side}_end", tensor.rank)
        for bound in (begin, end - 1 if end > 0 else end):
            tensor.axis(bound)
        return slice(begin, end)

    shape = list(x.shape)
    shape[span("lhs", x)] = like.shape[span("rhs", like)]
    return x.reshape(shape)


@translates("Flatten", "flatten", "_npx_batch_flatten")
def flatten(translation: Translation, attributes: Attributes, x: Tensor) -> Tensor:
    return x.as_matrix()


@translates("expand_dims", "_npi_expand_dims")
def expand_dims(translation: Translation, attributes: Attributes, x: Tensor) -> Tensor:
    return x.unsqueeze(attributes.integer("axis"))


@translates("_np_squeeze", "_npi_squeeze")
def numpy_squeeze(translation: Translation, attributes: Attributes, x: Tensor) -> Tensor:
    if "axis" in attributes:
        return x.squeeze(*attributes.integers("axis"))
    # The rank must be settled now, so an axis whose size is free counts as one that stays.
    return x.squeeze(*(axis for axis, size in enumerate(x.shape) if size == 1))


translates("squeeze")(lambda translation, attributes, x: numpy_squeeze(translation, attributes, x).at_least_vector())


@translates("transpose", "_np_transpose", "_npi_transpose")
def transpose(translation: Translation, attributes: Attributes, x: Tensor) -> Tensor:
    if "axes" not in attributes:
        translation.prefer_rank(x, 2)
    return x.transpose(*attributes.integers("axes", tuple(reversed(range(x.rank)))))


@translates("SwapAxis", "swapaxes", "_npi_swapaxes")
def swap_axes(translation: Translation, attributes: Attributes, x: Tensor) -> Tensor:
    return x.swap_axes(
        attributes.integer(attributes.first_of("dim1", "axis1"), 0),
        attributes.integer(attributes.first_of("dim2", "axis2"), 0),
    )


@translates("_np_moveaxis", "_npi_moveaxis")
def move_axes(translation: Translation, attributes: Attributes, x: Tensor) -> Tensor:
    sources, targets = ([x.axis(axis) for axis in attributes.integers(name)] for name in ("source", "destination"))
    order = [axis for axis in range(x.rank) if axis not in sources]
    for target, source in sorted(zip(targets, sources, strict=True)):
        order.insert(target, source)
    return x.transpose(*order)


@translates("reverse", "flip", "_npi_flip")
def reverse(translation: Translation, attributes: Attributes, x: Tensor) -> Tensor:
    return x.reverse(*attributes.integers("axis", tuple(range(x.rank))))


@translates("_np_roll", "_npi_roll")
def roll(translation: Translation, attributes: Attributes, x: Tensor) -> Tensor:
    rolled, shifts, axes = (
        x if "axis" in attributes else x.flatten(),
        attributes.integers("shift"),
        attributes.integers("axis", (0,)),
    )
    for axis, shift in zip(axes, shifts * len(axes) if len(shifts) == 1 else shifts, strict=True):
        size = rolled.shape[rolled.axis(axis)]
        rolled = rolled.apply(
            "Gather",
            (translation.arange(size) - shift).apply("Mod", translation.size_scalar(size, np.int64)),
            axis=axis,
        )
    return rolled.reshape(x.shape)


@translates("broadcast_axis", "broadcast_axes")
def broadcast_axis(translation: Translation, attributes: Attributes, x: Tensor) -> Tensor:
    shape = list(x.shape)
    for axis, size in zip(attributes.integers("axis", ()), attributes.integers("size", ()), strict=True):
        shape[x.axis(axis)] = size
    return x.expand(shape)


@translates("broadcast_to")
def broadcast_to(translation: Translation, attributes: Attributes, x: Tensor) -> Tensor:
    wanted = attributes.integers("shape")
    x.expect_rank(len(wanted))
    return x.expand([size if size > 0 else own for size, own in zip(wanted, x.shape, strict=True)])


@translates("_npi_broadcast_to", "_np_broadcast_to")
def numpy_broadcast_to(translation: Translation, attributes: Attributes, x: Tensor) -> Tensor:
    wanted = attributes.integers("shape", ())
    own = (1,) * (len(wanted) - x.rank) + x.shape
    return x.expand([kept if size == -2 else size for size, kept in zip(wanted, own, strict=True)])


@translates("broadcast_like", "_npx_broadcast_like")
def broadcast_like(translation: Translation, attributes: Attributes, x: Tensor, like: Tensor) -> Tensor:
    if "lhs_axes" not in attributes:
        for tensor in (x, like):
            tensor.expect_rank(max(x.rank, like.rank))
        return x.expand(like.shape)
    shape = list(x.shape)
    for own, other in zip(attributes.integers("lhs_axes"), attributes.integers("rhs_axes"), strict=True):
        shape[x.axis(own)] = like.shape[like.axis(other)]
    return x.expand(shape)


@translates("tile", "_npi_tile")
def tile(translation: Translation, attributes: Attributes, x: Tensor) -> Tensor:
    repeats = attributes.integers("reps", ())
    x = x.unsqueeze(*range(len(repeats) - x.rank))
    repeats = (1,) * (x.rank - len(repeats)) + repeats
    return x.apply("Tile", repeats, shape=[product(pair) for pair in zip(x.shape, repeats, strict=True)])


def repeat_each(x: Tensor, axis: int, times: Dim) -> Tensor:
    axis = x.axis(axis)
    if times == 1:
        return x
    before, size, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
    return (
        x.unsqueeze(axis + 1).expand([*before, size, times, *after]).reshape([*before, product([size, times]), *after])
    )


@translates("repeat", "_np_repeat", "_npi_repeat", "_npi_repeats")
def repeat(translation: Translation, attributes: Attributes, x: Tensor) -> Tensor:
    x, axis, counts = (
        x if "axis" in attributes else x.flatten(),
        attributes.integer("axis", 0),
        attributes.integers("repeats"),
    )
    if len(counts) == 1:
        return repeat_each(x, axis, counts[0])
    return translation.concat(
        [repeat_each(x.take(axis, 1, index), axis, n) for index, n in enumerate(counts) if n], axis
    )


@translates("Pad", "pad", "_npi_pad")
def pad(translation: Translation, attributes: Attributes, x: Tensor) -> Tensor:
    widths, mode = (
        attributes.integers("pad_width"),
        attributes.choice("mode", ("constant", "edge", "reflect"), "constant"),
    )
    x.expect_rank(len(widths) // 2)
    value = (
        attributes.number(attributes.first_of("constant_value", "constant_values"), 0.0) if mode == "constant" else None
    )
    return x.apply("Pad", widths[0::2] + widths[1::2], value, mode=mode)


def _rearrange_blocks(op_type: str, translation: Translation, attributes: Attributes, x: Tensor) -> Tensor:
    x.expect_rank(4)
    return x.apply(op_type, blocksize=attributes.positive("block_size"))


translates("depth_to_space")(functools.partial(_rearrange_blocks, "DepthToSpace"))
translates("space_to_depth")(functools.partial(_rearrange_blocks, "SpaceToDepth"))
translates("shape_array", "_npx_shape_array")(lambda translation, attributes, x: x.apply("Shape"))
translates("size_array")(lambda translation, attributes, x: translation.size_tensor(product(x.shape)))
