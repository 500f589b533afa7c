"""The innermost loops of every product: a few rows times one panel of columns, summed in registers.

A row is read as 32-bit words. A panel holds, for each step along the depth, one to four vectors of columns. The
microkernel says what a word and a vector hold, and how they are multiplied.
"""

from collections.abc import Callable, Container, Iterator
from itertools import chain, zip_longest

import numpy as np

from graphweld.kernels.arguments import Arguments, Input, Integer, Output
from graphweld.kernels.language import F32, I32, Code, Pointer, Term, Variable
from graphweld.kernels.memory import CACHE_LINE, divide_up, round_up
from graphweld.kernels.microkernels.activations import GROUP_TRAILER_WORDS, group_size
from graphweld.kernels.microkernels.formats import Header
from graphweld.kernels.microkernels.matrices import Matrix, Sums, interleave, swap_corners
from graphweld.kernels.microkernels.microkernel import Dot, Microkernel
from graphweld.kernels.microkernels.table import float32_microkernel
from graphweld.kernels.store import Store

# The height of the float32 tile on every CPU, and the most that any row of the table has.
TILE_ROWS = 6
WIDEST_PANEL = 4
WORD = 4
# Packed weights are read once, in order, so their tile asks for them this many bytes early.
_STREAM_DISTANCE = 4096
# The most panels that a lone row reads at once. Two cores of a Zen 3 read 45 GB/s as one stream each, and 62 as four.
STREAMS = 4


class Tile(Arguments):
    """The parameters of `multiply_tile`. Pitches are in bytes."""

    rows: Integer
    left: Input[np.float32]
    left_pitch: Integer
    panel: Input
    length: Integer  # of the rows, in words
    start: Input[np.float32]  # the sums so far
    start_pitch: Integer
    out: Output[np.float32]
    out_pitch: Integer
    terms: Input[np.float32]  # None if more words follow. Else sums become float32, and paired rows read two terms here
    ahead: Integer  # where to prefetch, and how far to move on with each step
    ahead_step: Integer


class UnpackingTile(Tile):
    unpacked: Output


class RowTile(Tile):
    """Its `rows` are panels, which all meet the same row."""

    panel_pitch: Integer


def plain_tile(
    rows: Term, left: Term, left_pitch: Term, panel: Term, length: Term, zeros: Pointer, out: Term, out_pitch: Term
) -> list[Term | int]:
    """The parameters for a whole float32 product whose panel is in the cache."""
    return Tile(
        rows=rows,
        left=left,
        left_pitch=left_pitch,
        panel=panel,
        length=length,
        start=zeros,
        start_pitch=0,
        out=out,
        out_pitch=out_pitch,
        terms=None,
        ahead=panel,
        ahead_step=0,
    ).words()


def tile_routines(
    store: Store,
    kernel: Microkernel | None = None,
    widths: Container[int] = range(1, 5),
    routine: Callable[[Code, Microkernel, int], None] | None = None,
) -> list[int]:
    """The routine for panels of one to four vectors, in float32 by default. A width that is not needed gets 0."""
    kernel, routine = kernel or float32_microkernel(store.machine), routine or multiply_tile
    return [
        store.routine(routine, kernel, vectors) if vectors in widths and vectors <= kernel.vectors else 0
        for vectors in range(1, WIDEST_PANEL + 1)
    ]


def tiles_of(code: Code, rows: Term, height: int = TILE_ROWS) -> Iterator[tuple[Term, Term]]:
    """The first row and the height of each tile. One of a row or two would wait on its loads, so the last two share."""
    row = code.variable(0)
    with code.loop() as go_on_if:
        left = rows - row
        go_on_if(left > 0)
        count = ((left > height) & (left < 2 * height)).select((left + 1) >> 1, left.at_most(height))
        yield row.get(), count
        row.set(row + count)


def prefetch_step(kernel: Microkernel, step_bytes: Term, tiles: Term) -> Term:
    """Spreads the fetching of the next stretch of a panel over all the tiles that use this one."""
    return ((step_bytes + tiles - 1) // tiles).at_most(_prefetches(kernel) * CACHE_LINE // kernel.steps_per_trip)


def _prefetches(kernel: Microkernel) -> int:
    return max(kernel.unroll, 2)


def multiply_tile(code: Code, kernel: Microkernel, vectors: int) -> None:
    """Returns where the next tile should go on prefetching."""
    tile = Tile.parameters(code)
    for rows in range(kernel.rows, 0, -1):
        with code.when(tile.rows.equals(rows)):
            _emit(code, kernel, tile, [_Sums(code, kernel, tile, rows, vectors)])
            code.leave(tile.ahead + tile.length // kernel.words_per_step * tile.ahead_step)


def unpack_tile(code: Code, kernel: Microkernel, vectors: int) -> None:
    """A tile of full height that also writes out the panel, as `kernel.unpacked` reads it."""
    tile = UnpackingTile.parameters(code)
    _emit(code, kernel, tile, [_Sums(code, kernel, tile, kernel.rows, vectors, unpacked=tile.unpacked)])


def streams_of(kernel: Microkernel) -> int:
    """Blocks keep their scales in registers too, and were no faster with more."""
    return 2 if kernel.weights.blocks else STREAMS


def multiply_row(code: Code, kernel: Microkernel, vectors: int) -> None:
    """One row by several panels at once, because memory delivers several streams faster than one."""
    tile = RowTile.parameters(code)
    for count in range(streams_of(kernel), 0, -1):
        with code.when(tile.rows.equals(count)):
            streams = [_Sums(code, kernel, tile, 1, vectors, number, tile.panel_pitch) for number in range(count)]
            _emit(code, kernel, tile, streams)
            code.leave()


def _emit(code: Code, kernel: Microkernel, tile: Tile, panels: list["_Sums"]) -> None:
    """The loop along the depth. Its steps are short, so that it moves through all the panels together."""
    if kernel.weights.blocks is None:
        steps, done = panels[0].steps_per_trip, code.integer(0)
        if steps > 1:
            done = tile.length - tile.length % (steps * kernel.unroll)
            for first in code.range(0, done, steps * kernel.unroll):
                panels[0].add_words(first, steps)
        for first in code.range(done, tile.length, kernel.unroll):
            for sums in panels:
                sums.add_words(first)
    else:
        code.align_stack()
        is_integer = isinstance(kernel.step, Dot)
        terms = group_size(kernel.weights) if is_integer else kernel.weights.terms_per_lane
        for block in code.range(tile.length // kernel.words_per_step):
            for sums in panels:
                sums.start_block(block)
            for part in code.range(kernel.terms_per_step // terms):
                for sums in panels:
                    (sums.add_group if is_integer else sums.add_dequantized)(block, part)
    for sums in panels:
        sums.complete()
    for sums in panels:
        sums.store()


class _Sums:
    """Emits the steps of some rows by one panel. Of several panels, the one with `number` has that row of the tile."""

    def __init__(
        self,
        code: Code,
        kernel: Microkernel,
        tile: Tile,
        rows: int,
        vectors: int,
        number: int = 0,
        panel_pitch: Term | None = None,
        unpacked: Pointer | None = None,
    ) -> None:
        self.code, self.kernel, self.tile, self.vectors = code, kernel, tile, vectors
        self.weights, self.width, self.number = kernel.weights, vectors * code.lanes, number
        self.panel = tile.panel if panel_pitch is None else tile.panel + number * panel_pitch
        self.is_stream = panel_pitch is not None or kernel.unpacked is not None
        self.distance = _STREAM_DISTANCE // (1 if panel_pitch is None else streams_of(kernel))
        # Low tiles are rare or wait for memory, so longer code would only take longer to compile.
        self.steps_per_trip = kernel.steps_per_trip if 2 * rows > kernel.rows and not self.is_stream else 1
        # A group's integer sums need the registers. Left to choose what to spill, LLVM is 7% slower with AVX2.
        self.is_crowded = isinstance(kernel.step, Dot) and 2 * rows * vectors >= code.machine.registers
        self.sums = [self._load_sums(tile.start.plus_bytes((number + row) * tile.start_pitch)) for row in range(rows)]
        if isinstance(kernel.step, Matrix):
            self.sums += [[code.variable(total) for total in self.sums[-1]]] if rows % 2 else []
            self._set_sums(swap_corners(self._get_sums()))
        self.lefts = [tile.left.plus_bytes(row * tile.left_pitch) for row in range(rows)]
        self.ahead = code.variable(tile.ahead)
        self.written = None if unpacked is None else code.variable(unpacked.address)

    def add_words(self, first: Term, steps: int = 1) -> None:
        word_bytes, unroll = self.width * self.weights.lane_bytes, self.kernel.unroll
        panel = self.panel + first * word_bytes
        across, down = (unroll, 1) if self.weights.adjacent_words > 1 else (1, self.vectors)
        for start in range(0, steps * unroll, unroll):
            passed, words = start * self.vectors, range(unroll)
            columns = [
                [self.weights.load(self.code, panel, at * across + word * down + passed) for word in words]
                for at in range(self.vectors)
            ]
            self._write([column[word] for word in words for column in columns])
            self._add(first + start, columns)
        self._prefetch(panel, steps * unroll * word_bytes, steps)

    def start_block(self, number: Term) -> None:
        self.block = block = self.panel + number * (self.kernel.bytes_per_step * self.width)
        self.headers = self._load_headers()
        self.codes = (block + self.weights.header_bytes * self.width).of(I32)
        if self.is_stream:
            self._prefetch(block, self.weights.header_bytes * self.width)

    def add_dequantized(self, block: Term, word: Term) -> None:
        code, weights, place = self.code, self.weights, self.codes + word * self.width
        for term in range(weights.terms_per_lane):
            column = [
                weights.dequantize(code, (place + at * code.lanes).load(code.lanes), term, header)
                for at, header in enumerate(self.headers)
            ]
            self._write(column)
            at = block * self.kernel.words_per_step + word * weights.terms_per_lane + term
            self._add(at, [[vector] for vector in column])
        self._prefetch(place, self.width * WORD)

    def add_group(self, block: Term, group: Term) -> None:
        """The products of a group are summed exactly, as integers, and then scaled."""
        code, weights, dot = self.code, self.weights, self.kernel.step
        assert isinstance(dot, Dot)
        words, stored_words = group_size(weights) // 4, group_size(weights) // weights.terms_per_lane
        first = block * self.kernel.words_per_step + group * (words + GROUP_TRAILER_WORDS)
        lefts, codes = [left + first for left in self.lefts], self.codes + group * (stored_words * self.width)
        self._write([header.scale for header in self.headers])
        self._write([header.zero for header in self.headers if header.zero is not None])
        parts = self._sum_group(dot, lefts, codes, words)
        headers = self._load_headers() if self.is_crowded else self.headers
        for left, row, sums in zip(lefts, parts, self.sums, strict=True):
            scale, total = (broadcast(code, left + (words + at)) for at in range(GROUP_TRAILER_WORDS))
            for part, header, variable in zip(row, headers, sums, strict=True):
                product = (dot.widen(code, part) if dot.widen else part).to(F32)
                if header.zero is not None:
                    offset = (weights.middle_code if dot.centres else 0) - header.zero
                    product = total.times_plus(offset, product) * scale
                else:
                    product = product * scale if dot.centres else product.times_plus(scale, total)
                variable.set(product.times_plus(header.scale, variable))
        self._prefetch(codes, stored_words * self.width * WORD)

    def _sum_group(self, dot: Dot, lefts: list[Pointer], codes: Pointer, words: int) -> Sums:
        code, weights, rows = self.code, self.weights, len(lefts)

        def load(word: int) -> list[Term]:
            stored, plane = divmod(word, 8 // weights.bits)
            columns = [(codes + (stored * self.width + at)).load(code.lanes) for at in range(0, self.width, code.lanes)]
            if weights.bits == 8:
                return columns
            return [(column >> plane * weights.bits) & 0x01010101 * (2**weights.bits - 1) for column in columns]

        def centred(columns: list[Term]) -> list[Term]:
            self._write(columns)
            return [column ^ -0x7F7F7F80 for column in columns] if dot.centres else columns  # the top bit of each byte

        if dot.matrix and (rows > 1 or weights.adjacent_words > 1):
            squares = [[code.vector(0, I32)] * self.vectors] * round_up(rows, 2)
            for word in range(0, words, 2):
                first, second = load(word), load(word + 1)
                is_ready = weights.adjacent_words > 1
                halves = centred(first + second if is_ready else [*chain(*map(interleave, first, second))])
                columns = [halves[at : at + 2] for at in range(0, len(halves), 2)]
                squares = dot.matrix.add_words(code, squares, [left + word for left in lefts], columns)
            return swap_corners(squares)[:rows]
        parts: Sums = [[] for _ in lefts]
        for word in range(words):
            vectors = centred(load(word))
            for left, row in zip(lefts, parts, strict=True):
                terms = broadcast(code, left + word).reinterpret(I32)
                row[:] = [dot.add(code, part, vector, terms) for part, vector in zip_longest(row, vectors)]
        return parts

    def complete(self) -> None:
        if isinstance(self.kernel.step, Matrix):
            self._set_sums(swap_corners(self._get_sums()))
            del self.sums[len(self.lefts) :]
        sums_integers = self.kernel.activations.sums_integers
        if sums_integers or self.kernel.is_paired:
            with self.code.when(self.tile.terms.is_given):
                for row, sums in enumerate(self.sums):
                    own = self.tile.terms + 2 * row
                    for total in sums:
                        total.set(total.reinterpret(I32).to(F32) if sums_integers else (total - own[0]) * own[1])

    def store(self) -> None:
        for row, sums in enumerate(self.sums, self.number):
            for vector, total in enumerate(sums):
                (self.tile.out.plus_bytes(row * self.tile.out_pitch) + vector * self.code.lanes).store(total)

    def _load_sums(self, start: Pointer) -> list[Variable]:
        code, lanes = self.code, self.code.lanes
        return [code.variable((start + at).load(lanes), self.is_crowded) for at in range(0, self.width, lanes)]

    def _get_sums(self) -> Sums:
        return [[total.get() for total in row] for row in self.sums]

    def _set_sums(self, values: Sums) -> None:
        for total, value in zip(chain(*self.sums), chain(*values), strict=True):
            total.set(value)

    def _load_headers(self) -> list[Header]:
        return [self.weights.load_header(self.code, self.block, self.vectors, at) for at in range(self.vectors)]

    def _add(self, first: Term, columns: list[list[Term]]) -> None:
        step = self.kernel.step
        assert not isinstance(step, Dot)
        if isinstance(step, Matrix):
            self._set_sums(step.add_words(self.code, self._get_sums(), [left + first for left in self.lefts], columns))
            return
        for left, sums in zip(self.lefts, self.sums, strict=True):
            terms = [broadcast(self.code, left + first + word) for word in range(self.kernel.unroll)]
            for total, column in zip(sums, columns, strict=True):
                total.set(step(self.code, total.get(), terms, column))

    def _write(self, vectors: list[Term]) -> None:
        """Append to the unpacked panel, if there is one."""
        if self.written is not None:
            for index, vector in enumerate(vectors):
                (Pointer.at(self.written.get(), F32) + index * self.code.lanes).store(vector)
            self.written.set(self.written + len(vectors) * self.code.lanes * WORD)

    def _prefetch(self, place: Pointer, size: int, steps: int = 1) -> None:
        """Once for each `size` bytes of the panel that are read at `place`."""
        if not self.is_stream:
            for line in range(_prefetches(self.kernel)):
                (Pointer.at(self.ahead.get()) + line * CACHE_LINE).prefetch()
            self.ahead.set(self.ahead + self.tile.ahead_step * steps)
        else:
            for line in range(divide_up(size, CACHE_LINE)):
                place.plus_bytes(self.distance + line * CACHE_LINE).prefetch()


def broadcast(code: Code, word: Pointer) -> Term:
    if not code.machine.has_spare_adders:
        return word[0].splat(code.lanes)
    # On Zen the float form, which LLVM would choose, takes a turn on a multiplier. The integer form is a pure load.
    return code.load_by("vpbroadcastd", word)
