"""Non-maximum suppression. MXNet's results keep a fixed shape, with -1 in the rows that are left over."""

import numpy as np

from graphweld.formats.mxnet.attributes import Attributes
from graphweld.formats.mxnet.operators.boxes import box_format, convert, decode
from graphweld.formats.mxnet.operators.reductions import reduce, top
from graphweld.formats.mxnet.operators.table import translates
from graphweld.formats.mxnet.tensor import Tensor
from graphweld.formats.mxnet.translation import Translation
from graphweld.operators.sizes import Dim, product


def _column(rows: Tensor, index: int) -> Tensor:
    return rows.take(2, 1, index).squeeze(2)


def rows_at(rows: Tensor, positions: Tensor) -> Tensor:
    return rows.apply("GatherND", positions.unsqueeze(2), batch_dims=1, shape=[*positions.shape, rows.shape[2]])


def chosen_first(chosen: Tensor) -> tuple[Tensor, Tensor]:
    """The positions that bring the chosen rows to the front in their order, and which of those are chosen."""
    flags, positions = top(chosen.cast(np.float32), 1, chosen.shape[1])
    return positions, flags > 0


def survivors(
    translation: Translation, corners: Tensor, valid: Tensor, classes: Tensor | None, overlap: float, most: int = 0
) -> Tensor:
    """Which of the boxes, given best first, no better box of their class overlaps by more than `overlap`.

    The search may stop once it has found `most` of them.
    """
    if overlap >= 1:
        return valid
    batch, count = valid.shape
    members = valid.unsqueeze(1)
    if classes is not None:
        classes = classes.cast(np.int64)
        present = classes.flatten().apply("Unique", shape=[None])
        members = members & classes.unsqueeze(1).apply("Equal", present.unsqueeze(1))
    # Ranks stand in for the scores, so that ties fall the same way in every runtime.
    ranks = members.where(translation.size_scalar(count, np.float32) - translation.arange(count, np.float32), 0)
    low, high = corners.cast(np.float32).split(2, 2)
    boxes = translation.concat(
        [low, high.apply("Max", low)], 2
    )  # ONNX would turn an inverted box round; to MXNet it is empty
    if overlap < 0:  # even boxes that lie apart overlap by more
        boxes = translation.constant([0, 0, 1, 1], np.float32).expand(boxes.shape)
    limits = [translation.constant([limit], np.float32) for limit in (max(overlap, 0), 0.5)]
    kept = boxes.apply("NonMaxSuppression", ranks, [most or count], *limits, shape=[None, 3]).slice(1, None, None, 2)
    marks = translation.full([kept.shape[0]], 1, np.dtype(np.float32))
    return translation.full([batch, count], 0, marks.dtype).apply("ScatterND", kept, marks) > 0


def at_most(translation: Translation, count: Dim, limit: int) -> Dim:
    return translation.compute("Min", count, limit) if limit > 0 else count


@translates("_contrib_box_nms", "_contrib_box_non_maximum_suppression", "_npx_box_nms")
def box_nms(translation: Translation, attributes: Attributes, x: Tensor) -> Tensor:
    x.axis(1)
    count, width = x.shape[-2:]
    rows = x.reshape([product(x.shape[:-2]), count, width])
    id_index, start = attributes.integer("id_index", -1), attributes.integer("coord_start", 2)
    if attributes.integer("topk", -1) == 0:
        return x

    def validity(rows: Tensor) -> tuple[Tensor, Tensor]:
        scores = _column(rows, attributes.integer("score_index", 1))
        valid = scores > attributes.number("valid_thresh", 0.0)
        if id_index >= 0:
            valid = valid & ~_column(rows, id_index).apply("Equal", attributes.integer("background_id", -1))
        return scores, valid

    scores, valid = validity(rows)
    considered = at_most(translation, count, attributes.integer("topk", -1))
    rows = rows_at(rows, top(valid.where(scores, -np.inf), 1, considered)[1])
    boxes, source = rows.take(2, 4, start), box_format(attributes, "in_format")
    classes = _column(rows, id_index) if id_index >= 0 and not attributes.flag("force_suppress") else None
    alive = survivors(
        translation,
        convert(boxes, source, "corner"),
        validity(rows)[1],
        classes,
        attributes.number("overlap_thresh", 0.5),
    )
    if source != box_format(attributes, "out_format"):
        # MXNet takes a box whose first number is negative for padding, and leaves it as it is.
        boxes = (boxes.take(2, 1) < 0).where(boxes, convert(boxes, source, box_format(attributes, "out_format")))
        rows = translation.concat([rows.slice(2, 0, start), boxes, rows.slice(2, start + 4, None)], 2)

    positions, filled = chosen_first(alive)
    rows = filled.unsqueeze(2).where(rows_at(rows, positions), -1)
    if considered != count:
        spare = translation.compute("Sub", count, considered)
        rows = rows.apply("Pad", [0, 0, 0, 0, spare, 0], -1, shape=[rows.shape[0], count, width])
    return rows.reshape(x.shape)


@translates("_contrib_MultiBoxDetection", "MultiBoxDetection", "_npx_multibox_detection")
def multibox_detection(
    translation: Translation, attributes: Attributes, probabilities: Tensor, offsets: Tensor, anchors: Tensor
) -> Tensor:
    probabilities.expect_rank(3)
    offsets.expect_rank(2)
    batch, _, count = probabilities.shape
    anchors.expect_shape(None, count, 4)
    objects = probabilities.slice(1, 1, None)  # class 0 is the background
    scores = reduce("ReduceMax", objects, [1], keep=False)
    classes = objects.apply("ArgMax", axis=1, keepdims=0).cast(scores.dtype)
    variances = attributes.numbers("variances", (0.1, 0.1, 0.2, 0.2))
    corners = decode(offsets.reshape([batch, count, 4]), convert(anchors, "corner", "center"), variances)
    corners = corners.apply("Clip", 0, 1) if attributes.flag("clip", True) else corners
    rows = translation.concat([classes.unsqueeze(2), scores.unsqueeze(2), corners], 2)
    positions, valid = chosen_first(scores >= attributes.number("threshold", 0.01))
    rows = valid.unsqueeze(2).where(rows_at(rows, positions), -1)

    overlap = attributes.number("nms_threshold", 0.5)
    if not 0 < overlap <= 1:
        return rows
    considered = at_most(translation, count, attributes.integer("nms_topk", -1))
    best = rows_at(rows, top(valid.where(_column(rows, 1), -np.inf), 1, considered)[1])
    classes = _column(best, 0)
    just_below = float(np.nextafter(np.float32(overlap), np.float32(0)))  # here an equal overlap suppresses
    alive = survivors(
        translation,
        best.take(2, 4, 2),
        classes >= 0,
        None if attributes.flag("force_suppress") else classes,
        just_below,
    )
    ids, rest = alive.where(classes, -1).unsqueeze(2), best.take(2, 5, 1)
    if considered != count:  # rows beyond nms_topk lose their id, and stay where they were before sorting
        spare = translation.compute("Sub", count, considered)
        ids = ids.apply("Pad", [0, 0, 0, 0, spare, 0], -1, shape=[batch, count, 1])
        rest = translation.concat([rest, rows.take(1, spare, considered).take(2, 5, 1)], 1)
    return translation.op("Concat", ids, rest, axis=2, shape=[batch, count, 6])
