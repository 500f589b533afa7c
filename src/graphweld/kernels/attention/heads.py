"""What happens to one head of a query or a key before attention: a norm, a scale and the rotary embedding."""

from typing import NamedTuple

from graphweld.kernels.arguments import Arguments, Floats, Input, Integer, Real
from graphweld.kernels.attention.stored import typed, widened
from graphweld.kernels.language import F32, Code, Pointer


class Rotation(NamedTuple):
    interleaved: bool = False
    half_angles: bool = False


class Transform(Arguments):
    size: Integer
    factor: Real
    gain: Floats  # of an RMS norm, if there is one
    epsilon: Real
    pairs: Integer  # how many are rotated
    cosines: Input
    sines: Input
    angle_pitch: Integer


def transform_head(code: Code, rotation: Rotation) -> None:
    """The caller has checked that the tables have a row for the position."""
    record, source_address, target_address, position = code.parameters(4)
    job, source, target = code.read(Transform, record), Pointer.at(source_address, F32), Pointer.at(target_address, F32)
    for normalizes in code.either(job.gain.is_given):
        factor = job.factor
        if normalizes:
            factor = (
                factor / (code.sum(source[at] ** 2 for at in code.vectors(job.size)) / job.size + job.epsilon).sqrt()
            )
        for at in code.vectors(job.size):
            target[at] = source[at] * factor * job.gain[at] if normalizes else source[at] * factor
    tables = [typed(table + position * job.angle_pitch, rotation.half_angles) for table in (job.cosines, job.sines)]
    if not rotation.interleaved:
        upper = target + job.pairs
        for at in code.vectors(job.pairs):
            (cosine, sine), first, second = (widened(code, table[at]) for table in tables), target[at], upper[at]
            target[at], upper[at] = first * cosine - second * sine, first * sine + second * cosine
        return
    lanes = range(code.lanes)
    twice = [lane // 2 for lane in lanes]
    for at in code.vectors(job.pairs, code.lanes // 2):
        cosine, sine = (widened(code, table[at]).shuffle(twice) for table in tables)
        place, mask = target + 2 * at[0], None if at[1] is None else at[1].shuffle(twice)
        both = place.load(code.lanes, mask)
        turned = both.shuffle([lane - 1 if lane % 2 else code.lanes + lane + 1 for lane in lanes], -both)
        place.store(both * cosine + turned * sine, mask)
