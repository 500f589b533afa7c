"""The innermost loop of every product: a few rows times one panel of columns, summed in registers.

Operands are read as 32-bit words, which hold one float32, two bfloat16 or four 8-bit integers. A panel holds, for each
word of a row, one to four vectors of columns.

The `PAIRED` arithmetic is Winograd's inner product of 1968. It rests on

    a0 * b0 + a1 * b1 = (a0 + b1) * (a1 + b0) - a0 * a1 - b0 * b1

where the last two terms are summed once for a row and once for a column. Two of every three terms are taken that way,
which keeps a CPU's adders as busy as its multipliers: three terms cost two multiply-adds.
"""

from collections.abc import Container, Iterator
from typing import Any, NamedTuple

from graphweld.kernels.language import F32, I32, Code, Pointer, Term, Variable
from graphweld.kernels.machine import Machine
from graphweld.kernels.memory import CACHE_LINE, divide_up
from graphweld.kernels.store import Store

TILE_ROWS = 6
WORD = 4


class Arithmetic(NamedTuple):
    name: str
    terms_per_word: int
    words_per_step: int

    def words(self, depth: int) -> int:
        """How many words hold a row of `depth` terms."""
        return divide_up(depth, self.terms_per_word * self.words_per_step) * self.words_per_step

    def widest(self, machine: Machine) -> int:
        """The most vectors that a panel can have before the sums no longer fit the registers."""
        return 2 if machine.registers == 16 else 3 if self == PAIRED else 4

    def cycles(self, machine: Machine, rows: int, depth: int, columns: int) -> float:
        return rows * self.words(depth) * divide_up(columns, machine.lanes) * (0.7 if self == PAIRED else 1.0)

    @property
    def prefetches(self) -> int:
        return 3 if self == PAIRED else 2


PLAIN = Arithmetic("f32", 1, 1)
PAIRED = Arithmetic("f32 paired", 1, 3)
BF16 = Arithmetic("bf16", 2, 1)
INT8 = Arithmetic("int8", 4, 1)


class Tile(NamedTuple):
    """The parameters of `multiply_tile`. Pitches are in bytes."""

    rows: Any
    left: Any
    left_pitch: Any
    panel: Any
    words: Any
    start: Any  # the sums so far
    start_pitch: Any
    out: Any
    out_pitch: Any
    terms: Any  # 0 if more words follow. Else the sums become float32, and `PAIRED` reads each row's two terms here
    ahead: Any  # where to prefetch, and how far to move on with each step
    ahead_step: Any


def tile_routines(store: Store, arithmetic: Arithmetic, widths: Container[int] = range(1, 5)) -> list[int]:
    """The routine for panels of one to four vectors. A width that is not needed is not compiled, and gets 0."""
    needed = [vectors in widths and vectors <= arithmetic.widest(store.machine) for vectors in range(1, 5)]
    return [store.routine(multiply_tile, arithmetic, at + 1) if needed[at] else 0 for at in range(4)]


def tiles_of(code: Code, rows: Term) -> Iterator[tuple[Term, Term]]:
    """The first row and the height of each tile. One of a row or two would wait on its loads, so the last two share."""
    row = code.variable(0)
    with code.loop() as go_on_if:
        left = rows - row
        go_on_if(left > 0)
        count = ((left > TILE_ROWS) & (left < 2 * TILE_ROWS)).select((left + 1) >> 1, left.at_most(TILE_ROWS))
        yield row.get(), count
        row.set(row + count)


def prefetch_step(arithmetic: Arithmetic, pitch: Term, tiles: Term) -> Term:
    """Spreads the fetching of the next stretch of a panel over all the tiles that use this one."""
    return ((pitch * arithmetic.words_per_step + tiles - 1) // tiles).at_most(arithmetic.prefetches * CACHE_LINE)


def multiply_tile(code: Code, arithmetic: Arithmetic, vectors: int) -> None:
    """Returns where the next tile should go on prefetching."""
    tile = Tile._make(code.parameters(len(Tile._fields)))
    for rows in range(TILE_ROWS, 0, -1):
        with code.when(tile.rows.equals(rows)):
            for row, sums in enumerate(sum_products(code, arithmetic, tile, rows, vectors)):
                for vector, total in enumerate(sums):
                    (Pointer.at(tile.out + row * tile.out_pitch, F32) + vector * code.lanes).store(total)
            code.leave(tile.ahead + tile.words // arithmetic.words_per_step * tile.ahead_step)


def sum_products(code: Code, arithmetic: Arithmetic, tile: Tile, rows: int, vectors: int) -> list[list[Variable]]:
    lanes = code.lanes
    starts = [Pointer.at(tile.start, F32).plus_bytes(row * tile.start_pitch) for row in range(rows)]
    sums = [[code.variable((start + vector * lanes).load(lanes)) for vector in range(vectors)] for start in starts]
    lefts = [Pointer.at(tile.left, F32).plus_bytes(row * tile.left_pitch) for row in range(rows)]
    ahead, words = code.variable(tile.ahead), range(arithmetic.words_per_step)
    for first in code.range(0, tile.words, arithmetic.words_per_step):
        panel = Pointer.at(tile.panel, F32) + first * (vectors * lanes)
        columns = [[(panel + (word * vectors + at) * lanes).load(lanes) for word in words] for at in range(vectors)]
        for row in range(rows):
            terms = [broadcast(code, lefts[row] + first + word) for word in words]
            for total, column in zip(sums[row], columns, strict=True):
                total.set(_accumulate(code, arithmetic, total.get(), terms, column))
        for line in range(arithmetic.prefetches):
            (Pointer.at(ahead.get()) + line * CACHE_LINE).prefetch()
        ahead.set(ahead + tile.ahead_step)
    if arithmetic in (PAIRED, INT8):
        with code.when(tile.terms.differs(0)):
            for row in range(rows):
                own = Pointer.at(tile.terms, F32) + 2 * row
                for total in sums[row]:
                    total.set(total.reinterpret(I32).to(F32) if arithmetic == INT8 else (total - own[0]) * own[1])
    return sums


def broadcast(code: Code, word: Pointer) -> Term:
    if not code.machine.has_spare_adders:
        return word[0].splat(code.lanes)
    # On Zen the float form, which LLVM would choose, takes a turn on a multiplier. The integer form is a pure load.
    return code.load_by("vpbroadcastd", word)


def _accumulate(code: Code, arithmetic: Arithmetic, total: Term, terms: list[Term], column: list[Term]) -> Term:
    if arithmetic == PLAIN:
        return terms[0].times_plus(column[0], total)
    # Written as instructions because all 32 registers are in use, and any other order spills.
    if arithmetic == PAIRED:
        text = "vaddps $7, $4, $1; vaddps $6, $5, $2; vfmadd231ps $9, $8, $0; vfmadd231ps $1, $2, $0"
        return code.update(total, text, terms[0], terms[1], column[0], column[1], terms[2], column[2], temporaries=2)
    return code.update(total, f"{'vpdpbusd' if arithmetic == INT8 else 'vdpbf16ps'} $3, $2, $0", terms[0], column[0])
