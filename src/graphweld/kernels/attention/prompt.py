"""An attention operator for many tokens, once the cache is filled.

The lanes of a vector are queries. So keys and values are read as they lie, a number at a time, and the running softmax
needs no sums across lanes. A panel is as many queries as a register tile is wide, and several share each block of keys.
"""

import math
from typing import Any, NamedTuple

from graphweld.kernels.attention.few_rows import padded
from graphweld.kernels.attention.job import LOWEST, Features, Job, Sequence, capped, load_bias, row_of, shares
from graphweld.kernels.attention.masks import LIVE, MASKED
from graphweld.kernels.attention.stored import typed, widened
from graphweld.kernels.language import F32, I32, Code, Pointer, Term, Variable
from graphweld.kernels.machine import Machine
from graphweld.kernels.movement.copy import transpose
from graphweld.kernels.products.tiles import broadcast

_TILE = 6
_BLOCK = 96
CHUNK_ROWS = 64  # at most


def panel_rows(machine: Machine) -> int:
    return machine.lanes * (2 if machine.registers == 16 else 4)


class _Layout(NamedTuple):
    """Offsets in the scratch, in words of four bytes. Those up to `keys` have a column for each query of a chunk."""

    queries: Any
    sums: Any
    peaks: Any
    totals: Any
    firsts: Any
    ends: Any
    scores: Any
    bias: Any
    rows: Any
    keys: Any
    values: Any
    size: Any


def layout_of(depth: Any, width: Any) -> _Layout:
    depth, width = padded(depth), padded(width)
    heights = depth, width, 1, 1, 1, 1, _BLOCK, _BLOCK, depth + width
    offsets = [0]
    for size in (*(height * CHUNK_ROWS for height in heights), _BLOCK * depth, _BLOCK * width):
        offsets.append(offsets[-1] + size)
    return _Layout(*offsets)


def attend_to_chunks(code: Code, features: Features) -> None:
    job, task, scratch = code.task(Job)
    rows = job.tokens * job.group
    chunks = (rows + job.chunk_rows - 1) // job.chunk_rows
    # Later chunks see more keys, so each task takes some from all over.
    for item in code.range(task, job.sequences * job.key_heads * chunks, job.parts):
        pair, chunk = divmod(item, chunks)
        number, head = divmod(pair, job.key_heads)
        sequence, top = Sequence(code, job, number), chunk * job.chunk_rows
        bottom = (top + job.chunk_rows).at_most(rows)
        sequence.check(top // job.group, (bottom - 1) // job.group + 1)
        _Chunk(code, job, features, sequence, head, scratch.of(F32)).attend(top, bottom)


class _Panel(NamedTuple):
    top: Term
    last: Term  # row. Lanes beyond it repeat it
    queries: Pointer
    sums: Pointer
    peaks: Pointer
    totals: Pointer
    firsts: Pointer
    ends: Pointer


class _Chunk:
    def __init__(
        self, code: Code, job: Job, features: Features, sequence: Sequence, head: Term, scratch: Pointer
    ) -> None:
        self._code, self._job, self._features, self._sequence, self._head = code, job, features, sequence, head
        self._at = _Layout(*(scratch + offset for offset in layout_of(job.depth, job.width)))
        self._size = panel_rows(code.machine)
        self._columns = range(0, self._size, code.lanes)

    def attend(self, top: Term, bottom: Term) -> None:
        code, job, sequence = self._code, self._job, self._sequence
        for row in code.range(top, bottom, self._size):
            self._start(self._panel(top, row, bottom))
        end = sequence.visible(bottom - 1)[1]
        for start in code.range(sequence.visible(top)[0], end, _BLOCK):
            count = (end - start).at_most(_BLOCK)
            keys = self._block(job.keys, start, count, job.depth, self._at.keys)
            values = self._block(job.values, start, count, job.width, self._at.values)
            for row in code.range(top, bottom, self._size):
                panel = self._panel(top, row, bottom)
                needed = (panel.ends[self._size - 1].to(start.type) - start).at_most(count)
                with code.when(needed > 0), code.when(self._load_bias(panel, start, needed)):
                    self._score(panel, *keys, needed)
                    self._weigh(panel, *values, needed, self._soften(panel, start, needed))
        for row in code.range(top, bottom, self._size):
            self._finish(self._panel(top, row, bottom))

    def _panel(self, top: Term, row: Term, bottom: Term) -> _Panel:
        job, at, before = self._job, self._at, row - top
        return _Panel(
            row,
            (row + self._size).at_most(bottom) - 1,
            at.queries + before * job.depth,
            at.sums + before * job.width,
            at.peaks + before,
            at.totals + before,
            at.firsts.of(I32) + before,
            at.ends.of(I32) + before,
        )

    def _start(self, panel: _Panel) -> None:
        code, job, size = self._code, self._job, self._size
        for lane in code.range(size):
            row = (panel.top + lane).at_most(panel.last)
            self._sequence.load_query(self._head, row, self._at.rows + lane * job.depth)
            panel.firsts[lane], panel.ends[lane] = (bound.to(I32) for bound in self._sequence.visible(row))
            sink = self._sequence.sink(self._head, row)
            peak = sink.at_least(LOWEST)
            panel.peaks[lane], panel.totals[lane] = peak.lane(0), (sink > -math.inf).lane(0).to(F32)
        code.call(job.copy, self._at.rows, 4, 4 * job.depth, panel.queries, 4 * size, 4, job.depth, size)
        for index in code.range(0, job.width * size, code.lanes):
            (panel.sums + index).store(code.vector(0.0))

    def _block(self, heads: Pointer, start: Term, count: Term, size: Term, spare: Pointer) -> tuple[Pointer, Term]:
        """Some keys or values as float32, and their pitch in bytes."""
        code, first = self._code, row_of(heads, self._sequence.number, self._head, start)
        if not self._features.half_cache:
            return first.of(F32), heads[3]
        pitch = heads[3]
        for key in code.range(count):
            source, target = typed(first + key * pitch, True), spare + key * size
            for at in code.vectors(size):
                target[at] = widened(code, source[at])
        return spare, 4 * size

    def _load_bias(self, panel: _Panel, start: Term, count: Term) -> Term:
        """Returns whether any key of the block can get weight."""
        code, job, lanes = self._code, self._job, self._code.lanes
        matters = code.variable(job.skips_masked.equals(0) if self._features.bias else count > 0)
        for column in code.range(0, self._size, lanes) if self._features.bias else ():
            rows = [(panel.top + column + lane).at_most(panel.last) for lane in range(lanes)]
            starts = [self._sequence.row_in(job.bias, self._head, row) for row in rows]
            has_peak = (panel.peaks + column).load(lanes) > LIVE
            floor = has_peak.select(code.vector(MASKED), -math.inf)
            for key in code.range(0, count, lanes):
                square = [load_bias(code, self._features, row, start + key, count - key) for row in starts]
                for index, bias in enumerate(transpose(square)):
                    (self._at.bias + (key + index) * self._size + column).store(bias)
                    matters.set(matters | ((~(bias <= floor)).any() & (key + index < count)))
        return matters.get()

    def _multiply(
        self, sums: list[list[Variable]], lefts: list[Pointer], stride: Term | int, right: Pointer, steps: Term
    ) -> None:
        """Each row of sums has its own numbers on the left, `stride` bytes apart."""
        code = self._code
        for step in code.range(steps):
            vectors = [(right + step * self._size + column).load(code.lanes) for column in self._columns]
            for left, row in zip(lefts, sums, strict=True):
                number = broadcast(code, left.plus_bytes(step * stride))
                for total, vector in zip(row, vectors, strict=True):
                    total.set(number.times_plus(vector, total))

    def _store(self, sums: list[list[Variable]], target: Pointer) -> None:
        for index, row in enumerate(sums):
            for column, total in zip(self._columns, row, strict=True):
                (target + index * self._size + column).store(total)

    def _score(self, panel: _Panel, keys: Pointer, pitch: Term, count: Term) -> None:
        code = self._code
        for first in code.range(0, count, _TILE):
            rows = [keys.plus_bytes((first + key).at_most(count - 1) * pitch) for key in range(_TILE)]
            sums = [[code.variable(code.vector(0.0)) for _ in self._columns] for _ in rows]
            self._multiply(sums, rows, 4, panel.queries, self._job.depth)
            self._store(sums, self._at.scores + first * self._size)

    def _soften(self, panel: _Panel, start: Term, count: Term) -> Pointer:
        """Turn the scores into weights. Returns what the sums so far must be multiplied by."""
        code, features, lanes, size = self._code, self._features, self._code.lanes, self._size
        scores, decays = self._at.scores, code.stack(F32, size)
        before = [(panel.peaks + column).load(lanes) for column in self._columns]
        peaks = [code.variable(peak) for peak in before]
        is_all_visible = (panel.firsts[size - 1] <= start.to(I32)) & (panel.ends[0] >= (start + count).to(I32))
        for is_open in code.either(is_all_visible):
            for key in code.range(count):
                for column, peak in zip(self._columns, peaks, strict=True):
                    place = key * size + column
                    score = capped(code, self._job, features, (scores + place).load(lanes))
                    if features.bias:
                        score += (self._at.bias + place).load(lanes)
                    if not is_open:
                        first, end = ((bounds + column).load(lanes) for bounds in (panel.firsts, panel.ends))
                        score = ((first <= start + key) & (end > start + key)).select(score, -math.inf)
                    if features.bias or features.has_softcap or not is_open:
                        (scores + place).store(score)
                    peak.set(peak.at_least(score))
        totals = [code.variable(code.vector(0.0)) for _ in peaks]
        for key in code.range(count):
            for column, peak, total in zip(self._columns, peaks, totals, strict=True):
                place = scores + key * size + column
                weight = features.exp(code, place.load(lanes) - peak)
                place.store(weight)
                total.set(total + weight)
        for column, old, peak, total in zip(self._columns, before, peaks, totals, strict=True):
            decay = features.exp(code, old - peak)
            (decays + column).store(decay)
            (panel.peaks + column).store(peak)
            (panel.totals + column).store((panel.totals + column).load(lanes).times_plus(decay, total))
        return decays

    def _weigh(self, panel: _Panel, values: Pointer, pitch: Term, count: Term, decays: Pointer) -> None:
        code, width, lanes = self._code, self._job.width, self._code.lanes
        done = code.variable(0)
        for height in (_TILE, 4, 1):
            with code.loop() as go_on_if:
                first = done.get()
                go_on_if((width - first >= height) & (width - first).differs(8 if height == _TILE else 0))
                target, left = panel.sums + first * self._size, values + first
                sums = [
                    [
                        code.variable((target + index * self._size + at).load(lanes) * (decays + at).load(lanes))
                        for at in self._columns
                    ]
                    for index in range(height)
                ]
                self._multiply(sums, [left + index for index in range(height)], pitch, self._at.scores, count)
                self._store(sums, target)
                done.set(first + height)

    def _finish(self, panel: _Panel) -> None:
        code, job, size = self._code, self._job, self._size
        code.call(job.copy, panel.sums, 4, 4 * size, self._at.rows, 4 * job.width, 4, size, job.width)
        for lane in code.range(panel.last + 1 - panel.top):
            source, share = self._at.rows + lane * job.width, shares(panel.totals[lane])
            output = self._sequence.row_in(job.output, self._head, panel.top + lane).of(F32)
            for at in code.vectors(job.width):
                output[at] = source[at] * share
