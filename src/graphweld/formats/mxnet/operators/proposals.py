"""The region proposals of Faster R-CNN. Corners are the first and last pixels, so a side is their difference plus 1."""

import math

import numpy as np

from graphweld.formats.mxnet.attributes import Attributes
from graphweld.formats.mxnet.operators.reductions import reduce, top
from graphweld.formats.mxnet.operators.suppression import at_most, chosen_first, rows_at, survivors
from graphweld.formats.mxnet.operators.table import translates
from graphweld.formats.mxnet.tensor import Tensor
from graphweld.formats.mxnet.translation import Translation
from graphweld.operators.sizes import product


def _anchor_sides(attributes: Attributes, stride: int) -> list[tuple[float, float]]:
    """The width and height of each anchor. Before scaling they are whole, and cover about one cell."""
    sides = []
    for ratio in np.array(attributes.numbers("ratios", (0.5, 1.0, 2.0)), np.float32):
        width = math.floor(math.sqrt(math.floor(np.float32(stride * stride) / ratio)) + 0.5)
        height = math.floor(np.float32(width) * ratio + 0.5)
        sides += [(width * scale, height * scale) for scale in attributes.numbers("scales", (4.0, 8.0, 16.0, 32.0))]
    return sides


def _candidates(
    translation: Translation, attributes: Attributes, probabilities: Tensor, offsets: Tensor, images: Tensor
) -> Tensor:
    """Rows of four corners and a score. A box that is too small, or in an image's padding, scores -1."""
    stride = attributes.positive("feature_stride", 16)
    sides = translation.constant(_anchor_sides(attributes, stride), offsets.dtype)
    anchors = sides.shape[0]
    probabilities.expect_shape(None, 2 * anchors, None, None)
    batch, _, height, width = probabilities.shape
    offsets.expect_shape(batch, 4 * anchors, height, width)
    images.expect_shape(batch, 3)

    # Everything below has the axes (batch, row, column, anchor, x and y).
    rows, columns = translation.arange(height, offsets.dtype).unsqueeze(1), translation.arange(width, offsets.dtype)
    cells = translation.concat([line.expand([height, width]).unsqueeze(2, 3) for line in (columns, rows)], 3)
    image_height, image_width, zoom = images.reshape([batch, 1, 1, 1, 3]).split(4, 3)
    extent = translation.concat([image_width, image_height], 4)
    first, second = offsets.move_axis(1, 3).reshape([batch, height, width, anchors, 4]).split(4, 2)
    centres = cells * stride + (stride - 1) / 2
    if attributes.flag("iou_loss"):
        corners = centres - (sides - 1) / 2 + first, centres + (sides - 1) / 2 + second
    else:
        centres, reach = first * sides + centres, (second.apply("Exp") * sides - 1) / 2
        corners = centres - reach, centres + reach
    low, high = (corner.apply("Min", extent - 1).apply("Max", 0) for corner in corners)

    def on_either_axis(condition: Tensor) -> Tensor:
        along_x, along_y = condition.split(4, 2)
        return along_x | along_y

    least = zoom * attributes.integer("rpn_min_size", 16)
    is_small = on_either_axis(high - low + 1 < least)
    is_padding = on_either_axis(cells >= (extent / stride).apply("Floor"))
    growth = is_small.where(least / 2, 0)
    scores = (is_small | is_padding).where(-1, probabilities.split(1, 2)[1].move_axis(1, 3).unsqueeze(4))
    shape = [batch, height, width, anchors, 5]
    candidates = translation.op("Concat", low - growth, high + growth, scores, axis=4, shape=shape)
    return candidates.reshape([batch, product(shape[1:4]), 5])


@translates("_contrib_Proposal", "_contrib_MultiProposal", "Proposal", "MultiProposal")
def proposal(
    translation: Translation, attributes: Attributes, probabilities: Tensor, offsets: Tensor, images: Tensor
) -> list[Tensor]:
    candidates = _candidates(translation, attributes, probabilities, offsets, images)
    batch, wanted = candidates.shape[0], attributes.positive("rpn_post_nms_top_n", 300)
    considered = at_most(translation, candidates.shape[1], attributes.integer("rpn_pre_nms_top_n", 6000))
    best = rows_at(candidates, top(candidates.take(2, 1, 4).squeeze(2), 1, considered)[1])
    areas = translation.concat([best.take(2, 2), best.take(2, 2, 2) + 1], 2)
    everything = translation.full([batch, considered], 1, np.dtype(np.bool_))
    alive = survivors(translation, areas, everything, None, attributes.number("threshold", 0.7), wanted)

    # Too few survivors are repeated in turn.
    turns = translation.arange(wanted).apply("Mod", reduce("ReduceSum", alive.cast(np.int64), [1]))
    chosen = rows_at(best, chosen_first(alive)[0].apply("GatherElements", turns, axis=1, shape=[batch, wanted]))
    owners = translation.arange(batch, chosen.dtype).unsqueeze(1, 2).expand([batch, wanted, 1])
    regions = translation.concat([owners, chosen.take(2, 4)], 2)
    return [regions.reshape([batch * wanted, 5]), chosen.take(2, 1, 4).reshape([batch * wanted, 1])]
