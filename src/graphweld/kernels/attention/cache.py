"""Writes the present keys and values: the past ones, unless they are in place, then the new ones, then zeros."""

from graphweld.kernels.attention.few_rows import part_of
from graphweld.kernels.attention.job import Job, Sequence, row_of
from graphweld.kernels.attention.stored import narrowed, typed
from graphweld.kernels.language import F32, Code, Pointer
from graphweld.kernels.memory import CACHE_LINE


def fill_slots(code: Code, half: bool) -> None:
    """Some slots of one head, for a sequence that has been checked. `spare` has room for a key.

    If the caller `is_done_with` the slots, it ends its task with `finish_stores`.
    """
    record, number, head, first, end, spare, is_done_with = code.parameters(7)
    job = code.read(Job, record)
    sequence = Sequence(code, job, number)
    kept = sequence.kept
    for is_key in (True, False):
        past, new, present = (
            (job.past_keys, job.new_keys, job.keys) if is_key else (job.past_values, job.new_values, job.values)
        )
        size, is_in_place = job.depth if is_key else job.width, past[0].equals(present[0])
        is_aligned = (
            (present[0] | present[1] | present[2] | present[3] | size * (2 if half else 4)) % CACHE_LINE
        ).equals(0)
        lanes = code.lanes * (2 if half else 1)
        for bypasses in code.either(is_aligned & is_done_with.differs(0)):
            for slot in code.range(first, is_in_place.select(0, end.at_most(kept))):
                source, target = (typed(row_of(heads, number, head, slot), half) for heads in (past, present))
                if bypasses:
                    for column in code.range(0, size, lanes):
                        (target + column).store_past_caches((source + column).load(lanes))
                else:
                    for at in code.vectors(size, lanes):
                        target[at] = source[at]
        for slot in code.range(first.at_least(kept), end.at_most(kept + job.added)):
            source, target = row_of(new, number, head, slot - kept), typed(row_of(present, number, head, slot), half)
            if is_key:
                code.call(job.transform, job.key_transform, source, spare, sequence.position(slot - kept))
                source = Pointer.at(spare)
            for at in code.vectors(size):
                target[at] = narrowed(code, source.of(F32)[at], half)
        blank = first.at_least(kept + job.added).at_least(is_in_place.select(job.past_slots, 0))
        for slot in code.range(blank, end):
            target = typed(row_of(present, number, head, slot), half)
            for at in code.vectors(size):
                target[at] = 0


def finish_stores(code: Code) -> None:
    if code.machine.is_x86:  # elsewhere the fence that ends a task covers them
        code.intrinsic("llvm.x86.sse.sfence", None)


def fill_cache(code: Code) -> None:
    """A task takes one part of every head."""
    record, part, scratch = code.parameters(3)
    job = code.read(Job, record)
    for number in code.range(job.sequences):
        sequence = Sequence(code, job, number)
        sequence.check(0, job.tokens)
        # Slots that stay in place take no work.
        start = job.past_keys[0].equals(job.keys[0]).select(sequence.kept, 0)
        first, end = part_of(start, job.slots, part, job.parts)
        for head in code.range(job.key_heads):
            code.call(job.fill, record, number, head, first, end, scratch + CACHE_LINE, 0)
