"""Finds the layers that can write their channels straight into the Concat that follows, which then copies nothing."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from graphweld.kernels.kernel import required
from graphweld.kernels.nodes import Value
from graphweld.kernels.registry import WRITES_SPACED_PIXELS
from graphweld.operators import View, record_of
from graphweld.runtime.regions.members import Member


class Share(NamedTuple):
    """A value's place among the channels of `whole`. The sizes come from hints, so the Concat checks the outcome."""

    whole: Value
    start: int
    channels: int
    total: int


def find_shares(members: Sequence[Member]) -> dict[Value, Share]:
    """Also marks the members that take part. The first Concat that reads a value gets it."""
    producers = {value: member for member in members for value in member.node.outputs}
    shares: dict[Value, Share] = {}

    def source_of(part: Value) -> Value:
        """A tensor that is cut up and joined again can stay whole."""
        cut = producers.get(part)
        return cut.reads[0] if cut is not None and record_of(cut.node.op).view == View.SLICE else part

    for concat in filter(_joins_channels, members):
        whole, start, total = required(concat.node.outputs[0]), 0, sum(map(_channels, concat.reads))
        for source, pieces in itertools.groupby(concat.reads, source_of):
            writer, channels = producers.get(source), sum(map(_channels, pieces))
            is_free = source not in shares and channels == _channels(source)
            if is_free and writer is not None and isinstance(writer.kernel, WRITES_SPACED_PIXELS):
                shares[source] = Share(whole, start, channels, total)
                writer.is_joining = concat.is_joining = True
            start += channels
    return shares


def _joins_channels(member: Member) -> bool:
    op = member.node.op
    if member.kernel is None or record_of(op).name != "Concat" or not all(map(_channels, member.reads)):
        return False
    return op.attributes.get("axis") in (1, 1 - len(member.reads[0].shape or ()))


def _channels(value: Value) -> int:
    """0 unless the value is an image with a known number of channels."""
    shape = value.shape or ()
    return shape[1] if len(shape) > 2 and isinstance(shape[1], int) else 0
