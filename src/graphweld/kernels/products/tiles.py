"""The innermost loops of every product: a few rows times one panel of columns, summed in registers.

A row is read as 32-bit words. A panel holds, for each step along the depth, one to four vectors of columns. The
microkernel says what a word and a vector hold, and how they are multiplied.
"""

from collections.abc import Container, Iterator

import numpy as np

from graphweld.kernels.arguments import Arguments, Input, Integer, Output
from graphweld.kernels.language import F32, I32, Code, Pointer, Term, Variable
from graphweld.kernels.memory import CACHE_LINE, divide_up
from graphweld.kernels.microkernels.activations import GROUP_TRAILER_WORDS, group_size
from graphweld.kernels.microkernels.formats import Header
from graphweld.kernels.microkernels.microkernel import Dot, Microkernel
from graphweld.kernels.microkernels.table import float32_microkernel
from graphweld.kernels.store import Store

# The height of the float32 tile on every CPU, and the most that any row of the table has.
TILE_ROWS = 6
WIDEST_PANEL = 4
WORD = 4
# Packed weights are read once, in order, so their tile asks for them this many bytes early.
_STREAM_DISTANCE = 4096
# Multiply-adds that have to be in flight to keep the multipliers busy.
_CHAINS = 8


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
    store: Store, kernel: Microkernel | None = None, widths: Container[int] = range(1, 5), unpacks: bool = False
) -> list[int]:
    """The routine for panels of one to four vectors, in float32 by default. A width that is not needed gets 0."""
    kernel, routine = kernel or float32_microkernel(store.machine), unpack_tile if unpacks else multiply_tile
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
    return ((step_bytes + tiles - 1) // tiles).at_most(_prefetches(kernel) * CACHE_LINE)


def _prefetches(kernel: Microkernel) -> int:
    return max(kernel.unroll, 2)


def multiply_tile(code: Code, kernel: Microkernel, vectors: int) -> None:
    """Returns where the next tile should go on prefetching."""
    tile = Tile.parameters(code)
    for rows in range(kernel.rows, 0, -1):
        with code.when(tile.rows.equals(rows)):
            _Sums(code, kernel, tile, rows, vectors).emit()
            code.leave(tile.ahead + tile.length // kernel.words_per_step * tile.ahead_step)


def unpack_tile(code: Code, kernel: Microkernel, vectors: int) -> None:
    """A tile of full height that also writes out the panel, as `kernel.unpacked` reads it."""
    tile = UnpackingTile.parameters(code)
    _Sums(code, kernel, tile, kernel.rows, vectors, tile.unpacked).emit()


class _Sums:
    """Emits a tile of one height and width."""

    def __init__(
        self, code: Code, kernel: Microkernel, tile: Tile, rows: int, vectors: int, unpacked: Pointer | None = None
    ) -> None:
        self.code, self.kernel, self.tile, self.vectors = code, kernel, tile, vectors
        self.weights, self.width = kernel.weights, vectors * code.lanes
        self.sums = [self._load_sums(tile.start.plus_bytes(row * tile.start_pitch)) for row in range(rows)]
        self.lefts = [tile.left.plus_bytes(row * tile.left_pitch) for row in range(rows)]
        self.ahead = code.variable(tile.ahead)
        self.written = None if unpacked is None else code.variable(unpacked.address)
        # One row has too few sums to hide the latency of a multiply-add, which matters once weights are narrow.
        is_split = rows == 1 and kernel.unpacked is not None and not isinstance(kernel.step, Dot)
        spare = _CHAINS // vectors // kernel.unroll - 1 if is_split else 0
        self.chains = [self.sums, *([[code.variable(code.vector(0.0)) for _ in range(vectors)]] for _ in range(spare))]

    def emit(self) -> None:
        if isinstance(self.kernel.step, Dot):
            self._sum_groups(self.kernel.step)
        elif self.weights.blocks:
            self._sum_dequantized()
        else:
            self._sum_words()
        for (spare,) in self.chains[1:]:
            for total, part in zip(self.sums[0], spare, strict=True):
                total.set(total + part)
        self._complete()
        for row, sums in enumerate(self.sums):
            for vector, total in enumerate(sums):
                (self.tile.out.plus_bytes(row * self.tile.out_pitch) + vector * self.code.lanes).store(total)

    def _load_sums(self, start: Pointer) -> list[Variable]:
        return [self.code.variable((start + at).load(self.code.lanes)) for at in range(0, self.width, self.code.lanes)]

    def _sum_words(self) -> None:
        code, unroll, length = self.code, self.kernel.unroll, self.tile.length
        word_bytes = self.width * self.weights.lane_bytes

        def step(first: Term, chain: int = 0) -> None:
            panel, words = self.tile.panel + first * word_bytes, range(unroll)
            columns = [
                [self.weights.load(code, panel, word * self.vectors + at) for word in words]
                for at in range(self.vectors)
            ]
            self._write([column[word] for word in words for column in columns])
            self._add(chain, first, columns)

        span = unroll * len(self.chains)
        whole = length - length % span if span > unroll else length
        for first in code.range(0, whole, span):
            for chain in range(len(self.chains)):
                step(first + chain * unroll, chain)
            self._prefetch(self.tile.panel + first * word_bytes, span * word_bytes)
        if span > unroll:
            for first in code.range(whole, length, unroll):
                step(first)

    def _sum_dequantized(self) -> None:
        code, weights = self.code, self.weights
        for first, headers, codes in self._blocks():
            for word in code.range(self.kernel.terms_per_step // weights.terms_per_lane):
                place = codes + word * self.width
                for term in range(weights.terms_per_lane):
                    column = [
                        weights.dequantize(code, (place + at * code.lanes).load(code.lanes), term, header)
                        for at, header in enumerate(headers)
                    ]
                    self._write(column)
                    at = first + word * weights.terms_per_lane + term
                    self._add(term % len(self.chains), at, [[vector] for vector in column])
                self._prefetch(place, self.width * WORD)

    def _sum_groups(self, dot: Dot) -> None:
        code, size = self.code, group_size(self.weights)
        words = size // self.weights.terms_per_lane
        for first, headers, codes in self._blocks():
            for group in code.range(self.kernel.terms_per_step // size):
                place = codes + group * (words * self.width)
                lefts = [left + (first + group * (size // 4 + GROUP_TRAILER_WORDS)) for left in self.lefts]
                self._write([header.scale for header in headers])
                self._write([header.zero for header in headers if header.zero is not None])
                self._add_group(dot, lefts, place, headers, size // 4)
                self._prefetch(place, words * self.width * WORD)

    def _add_group(self, dot: Dot, lefts: list[Pointer], codes: Pointer, headers: list[Header], words: int) -> None:
        """The products of a group are summed exactly, as integers, and then scaled."""
        code, weights = self.code, self.weights
        # Codes are unsigned, and the sum of the activations makes up for their zero point.
        takes_off_middle = headers[0].zero is None and not dot.centres
        parts: list[list[Term | None]] = []
        for left in lefts:
            start = self._word(left + (words + 1)) if takes_off_middle and not dot.widen else None
            parts.append([start] * self.vectors)
        for word in range(words):
            stored, plane = divmod(word, 8 // weights.bits)
            columns = [(codes + (stored * self.width + at)).load(code.lanes) for at in range(0, self.width, code.lanes)]
            if weights.bits < 8:
                columns = [(column >> plane * weights.bits) & 0x01010101 * (2**weights.bits - 1) for column in columns]
            self._write(columns)
            if dot.centres:
                columns = [column ^ -0x7F7F7F80 for column in columns]
            for left, row in zip(lefts, parts, strict=True):
                terms = self._word(left + word)
                row[:] = [dot.add(code, part, column, terms) for part, column in zip(row, columns, strict=True)]
        for left, row, sums in zip(lefts, parts, self.sums, strict=True):
            scale, total = broadcast(code, left + words), broadcast(code, left + (words + 1))
            for part, header, variable in zip(row, headers, sums, strict=True):
                assert part is not None
                if dot.widen:
                    part = dot.widen(code, part)
                    part = part + total.reinterpret(I32) if takes_off_middle else part
                product = part.to(F32)
                if header.zero is not None:
                    product = total.times_plus((weights.middle_code if dot.centres else 0) - header.zero, product)
                variable.set(product.times_plus(scale * header.scale, variable))

    def _blocks(self) -> Iterator[tuple[Term, list[Header], Pointer]]:
        """The first word of the rows, the scales and zero points, and the codes of each block of the panel."""
        code, kernel = self.code, self.kernel
        for number in code.range(self.tile.length // kernel.words_per_step):
            block = self.tile.panel + number * (kernel.bytes_per_step * self.width)
            headers = [self.weights.load_header(code, block, self.vectors, at) for at in range(self.vectors)]
            if kernel.unpacked is not None:
                self._prefetch(block, self.weights.header_bytes * self.width)
            yield number * kernel.words_per_step, headers, (block + self.weights.header_bytes * self.width).of(I32)

    def _word(self, place: Pointer) -> Term:
        return broadcast(self.code, place).reinterpret(I32)

    def _add(self, chain: int, first: Term, columns: list[list[Term]]) -> None:
        step = self.kernel.step
        assert not isinstance(step, Dot)
        for left, sums in zip(self.lefts, self.chains[chain], strict=True):
            terms = [broadcast(self.code, left + first + word) for word in range(self.kernel.unroll)]
            for total, column in zip(sums, columns, strict=True):
                total.set(step(self.code, total.get(), terms, column))

    def _write(self, vectors: list[Term]) -> None:
        """Append to the unpacked panel, if there is one."""
        if self.written is not None:
            for index, vector in enumerate(vectors):
                (Pointer.at(self.written.get(), F32) + index * self.code.lanes).store(vector)
            self.written.set(self.written + len(vectors) * self.code.lanes * WORD)

    def _prefetch(self, place: Pointer, size: int) -> None:
        """Once for each `size` bytes of the panel that are read at `place`."""
        if self.kernel.unpacked is not None:
            for line in range(divide_up(size, CACHE_LINE)):
                place.plus_bytes(_STREAM_DISTANCE + line * CACHE_LINE).prefetch()
            return
        for line in range(_prefetches(self.kernel)):
            (Pointer.at(self.ahead.get()) + line * CACHE_LINE).prefetch()
        self.ahead.set(self.ahead + self.tile.ahead_step)

    def _complete(self) -> None:
        sums_integers = self.kernel.activations.sums_integers
        if sums_integers or self.kernel.is_paired:
            with self.code.when(self.tile.terms.is_given):
                for row, sums in enumerate(self.sums):
                    own = self.tile.terms + 2 * row
                    for total in sums:
                        total.set(total.reinterpret(I32).to(F32) if sums_integers else (total - own[0]) * own[1])


def broadcast(code: Code, word: Pointer) -> Term:
    if not code.machine.has_spare_adders:
        return word[0].splat(code.lanes)
    # On Zen the float form, which LLVM would choose, takes a turn on a multiplier. The integer form is a pure load.
    return code.load_by("vpbroadcastd", word)
