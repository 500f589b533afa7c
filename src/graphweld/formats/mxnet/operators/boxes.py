"""Anchors, and arithmetic on boxes, whose four numbers lie along the last axis."""

import math
from collections.abc import Sequence

from graphweld.formats.mxnet.attributes import Attributes
from graphweld.formats.mxnet.operators.reductions import reduce
from graphweld.formats.mxnet.operators.table import translates
from graphweld.formats.mxnet.tensor import Tensor
from graphweld.formats.mxnet.translation import Translation
from graphweld.operators.sizes import product


def box_format(attributes: Attributes, name: str, default: str = "corner") -> str:
    return attributes.choice(name, ("corner", "center"), default)


def convert(boxes: Tensor, source: str, target: str) -> Tensor:
    if source == target:
        return boxes
    first, second = boxes.split(-1, 2)
    halves = [first - second / 2, first + second / 2] if target == "corner" else [(first + second) / 2, second - first]
    return boxes.translation.concat(halves, -1)


def decode(offsets: Tensor, centred_anchors: Tensor, deviations: Sequence[float], largest_log: float = 0) -> Tensor:
    """Corners, from a detector's offsets to its anchors."""
    translation = offsets.translation
    shift, growth = (offsets * translation.constant(deviations, offsets.dtype)).split(-1, 2)
    centre, size = centred_anchors.split(-1, 2)
    growth = growth.apply("Min", largest_log) if largest_log > 0 else growth
    return convert(translation.concat([shift * size + centre, growth.apply("Exp") * size], -1), "center", "corner")


@translates("_contrib_box_decode", "_npx_box_decode")
def box_decode(translation: Translation, attributes: Attributes, offsets: Tensor, anchors: Tensor) -> Tensor:
    offsets.expect_shape(None, None, 4)
    anchors.expect_shape(None, offsets.shape[1], 4)
    deviations = [attributes.number(f"std{index}", 1.0) for index in range(4)]
    return decode(
        offsets,
        convert(anchors, box_format(attributes, "format", "center"), "center"),
        deviations,
        attributes.number("clip", -1.0),
    )


@translates("_contrib_box_iou", "_npx_box_iou")
def box_iou(translation: Translation, attributes: Attributes, first: Tensor, second: Tensor) -> Tensor:
    def area(low: Tensor, high: Tensor) -> Tensor:
        return reduce("ReduceProd", (high - low).apply("Relu"), [-1], keep=False)

    for boxes in (first, second):
        boxes.axis(1)
    first = first.unsqueeze(*range(first.rank - 1, first.rank + second.rank - 2))
    one, other = (convert(boxes, box_format(attributes, "format"), "corner").split(-1, 2) for boxes in (first, second))
    shared = area(one[0].apply("Max", other[0]), one[1].apply("Min", other[1]))
    return (shared > 0).where(shared / (area(*one) + area(*other) - shared), 0)


@translates("_contrib_MultiBoxPrior", "MultiBoxPrior", "_npx_multibox_prior")
def multibox_prior(translation: Translation, attributes: Attributes, x: Tensor) -> Tensor:
    x.expect_rank(4)
    sizes, ratios = attributes.numbers("sizes", (1.0,)), attributes.numbers("ratios", (1.0,))
    kinds = [(size, ratios[0]) for size in sizes] + [(sizes[0], ratio) for ratio in ratios[1:]]
    height, width = (translation.size_scalar(size, x.dtype) for size in x.shape[2:])
    half_width = translation.constant([size * math.sqrt(ratio) / 2 for size, ratio in kinds], x.dtype) * height / width
    half_height = translation.constant([size / math.sqrt(ratio) / 2 for size, ratio in kinds], x.dtype)

    steps, offsets = attributes.numbers("steps", (-1.0, -1.0)), attributes.numbers("offsets", (0.5, 0.5))
    centres = []
    for size, extent, step, offset in zip(x.shape[2:], (height, width), steps, offsets, strict=True):
        cells = translation.arange(size, x.dtype) + offset
        centres.append(cells * step if min(steps) > 0 else cells / extent)
    y, x_centre = centres[0].unsqueeze(1, 2), centres[1].unsqueeze(1)
    edges = [x_centre - half_width, y - half_height, x_centre + half_width, y + half_height]
    shape = [*x.shape[2:], len(kinds)]
    anchors = translation.concat([edge.expand(shape).unsqueeze(-1) for edge in edges], -1).reshape(
        [1, product(shape), 4]
    )
    return anchors.apply("Clip", 0, 1) if attributes.flag("clip") else anchors
