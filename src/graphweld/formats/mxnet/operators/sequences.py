"""Operators on batches of sequences whose lengths differ."""

import numpy as np

from graphweld.formats.mxnet.attributes import Attributes
from graphweld.formats.mxnet.operators.table import translates
from graphweld.formats.mxnet.tensor import Tensor
from graphweld.formats.mxnet.translation import Translation


def _time_axis(attributes: Attributes, x: Tensor) -> int:
    x.axis(1)
    return int(attributes.choice("axis", ("0", "1"), "0"))


def _lengths(translation: Translation, attributes: Attributes, x: Tensor, lengths: Tensor | None) -> Tensor | None:
    if not attributes.flag("use_sequence_length"):
        return None
    if lengths is None:
        raise ValueError("use_sequence_length needs a second input")
    batch = x.shape[1 - _time_axis(attributes, x)]
    lengths.expect_shape(batch)
    translation.note_equal(batch, lengths.shape[0])
    return lengths.cast(np.int64)


def _along(vector: Tensor, axis: int, rank: int) -> Tensor:
    return vector.unsqueeze(*(other for other in range(rank) if other != axis))


@translates("SequenceMask", "_npx_sequence_mask")
def sequence_mask(translation: Translation, attributes: Attributes, x: Tensor, lengths: Tensor | None = None) -> Tensor:
    time, lengths = _time_axis(attributes, x), _lengths(translation, attributes, x, lengths)
    if lengths is None:
        return x
    inside = _along(translation.arange(x.shape[time]), time, x.rank) < _along(lengths, 1 - time, x.rank)
    return inside.apply("Where", x, translation.constant(attributes.number("value", 0.0), x.dtype), shape=x.shape)


@translates("SequenceLast", "_npx_sequence_last")
def sequence_last(translation: Translation, attributes: Attributes, x: Tensor, lengths: Tensor | None = None) -> Tensor:
    time, lengths = _time_axis(attributes, x), _lengths(translation, attributes, x, lengths)
    if lengths is None:
        return x.apply("Gather", translation.constant(-1), axis=time)
    x = x.move_axis(time, 1)
    return x.apply("GatherND", (lengths - 1).unsqueeze(1), batch_dims=1, shape=[x.shape[0], *x.shape[2:]])


@translates("SequenceReverse", "_npx_sequence_reverse")
def sequence_reverse(
    translation: Translation, attributes: Attributes, x: Tensor, lengths: Tensor | None = None
) -> Tensor:
    if _time_axis(attributes, x) != 0:
        raise ValueError("MXNet reverses only axis 0")
    lengths = _lengths(translation, attributes, x, lengths)
    if lengths is not None:
        return x.apply("ReverseSequence", lengths, time_axis=0, batch_axis=1)
    return x.reverse(0)
