"""The code of the attention kernel."""

from collections.abc import Iterator

from graphweld.kernels.arguments import Arguments, Function, Integer, Table
from graphweld.kernels.attention.masks import has_extreme_scores
from graphweld.kernels.blocks import place_table
from graphweld.kernels.formulas.emit import WORDS_PER_POINTER
from graphweld.kernels.language import F32, I64, Code, Pointer, Term
from graphweld.kernels.memory import CACHE_LINE
from graphweld.kernels.microkernels.table import float32_microkernel
from graphweld.kernels.products.tiles import TILE_ROWS, WORD, plain_tile, tiles_of

SCORE_ROWS = 2 * TILE_ROWS


class Heads(Arguments):
    rows: Integer
    depth: Integer
    keys: Integer
    width: Integer
    block_rows: Integer
    blocks: Integer
    copy: Function
    count_live_keys: Function
    softmax: Function
    finish: Function
    tiles: Table  # a routine for each width of panel
    input_table: Table  # three batched tables
    softmax_table: Table
    epilogue_table: Table
    table_bytes: Integer
    score_pitch: Integer
    scores_at: Integer  # offsets in the scratch
    spare_at: Integer
    keys_at: Integer
    values_at: Integer


def attend(code: Code) -> None:
    arguments, task, scratch = code.parameters(3)
    job = Heads.read(code, arguments)
    inputs, softmax, epilogue = (Pointer.at(scratch + CACHE_LINE + at * job.table_bytes, I64) for at in range(3))
    scores, keys, values = scratch + job.scores_at, scratch + job.keys_at, scratch + job.values_at
    head, block = divmod(task, job.blocks)
    state = Pointer.at(scratch, I64)

    with code.when(state[0].differs(head)):  # else the scratch still holds this head's tables and panels
        state[0] = head
        place_table(code, job.input_table, head, inputs)
        place_table(code, job.softmax_table, head, softmax)
        place_table(code, job.epilogue_table, head, epilogue)
        # An input is an address, a row stride and a column stride: the queries, the keys and then the values.
        operands = (inputs + 3, keys, job.depth, job.keys), (inputs + 6, values, job.keys, job.width)
        for operand in operands:
            _copy_to_panels(code, job.copy, *operand)

    zeros, sums = code.zeros(4), code.stack(F32, TILE_ROWS * 4 * code.lanes)

    def multiply(
        rows: Term, left: Term, left_pitch: Term, panel: Term, pitch: Term, words: Term, out: Term, out_pitch: Term
    ) -> None:
        tile = plain_tile(rows, left, left_pitch, panel, words, zeros, out, out_pitch)
        code.call(job.tiles[pitch // (code.lanes * WORD) - 1], *tile)

    def score(top: Term, rows: Term, live: Term) -> None:
        for column, _, pitch in _panels(code, job.keys, live):
            for row, count in tiles_of(code, rows):
                queries, out = inputs[0] + (top + row) * inputs[1], scores + row * job.score_pitch + column * WORD
                query_pitch, panel = inputs[1], keys + column * job.depth * WORD
                multiply(count, queries, query_pitch, panel, pitch, job.depth, out, job.score_pitch)

    def weigh_values(top: Term, rows: Term, live: Term) -> None:
        for column, columns, pitch in _panels(code, job.width):
            for row, count in tiles_of(code, rows):
                panel, weights = values + column * job.keys * WORD, scores + row * job.score_pitch
                multiply(count, weights, job.score_pitch, panel, pitch, live, sums.address, pitch)
                code.call(job.finish, epilogue, sums, pitch, top + row, count, column, columns)

    first = block * job.block_rows
    end = (first + job.block_rows).at_most(job.rows)
    for top in code.range(first, end, SCORE_ROWS):
        rows, live = (end - top).at_most(SCORE_ROWS), code.variable(job.keys)
        with code.when(job.count_live_keys.differs(0)):
            live.set(code.call(job.count_live_keys, softmax, top, rows, job.keys))
        with code.loop() as again_if:
            score(top, rows, live.get())
            again_if(live < job.keys)
            again_if(has_extreme_scores(code, scores, job.score_pitch, rows, live.get()))
            live.set(job.keys)
        # The softmax's last pointer is its output, which is the scores again.
        softmax[(job.softmax_table[0] - 1) * WORDS_PER_POINTER] = scores - top * job.score_pitch
        code.call(job.softmax, softmax, scores, job.score_pitch, top, rows, 0, live, scratch + job.spare_at)
        weigh_values(top, rows, live)


def _copy_to_panels(code: Code, copy: Term, matrix: Pointer, target: Term, depth: Term, width: Term) -> None:
    for column, columns, pitch in _panels(code, width):
        panel = target + column * depth * WORD
        code.call(copy, matrix[0] + column * matrix[2], matrix[1], matrix[2], panel, pitch, WORD, depth, columns)


def _panels(code: Code, total: Term, needed: Term | None = None) -> Iterator[tuple[Term, Term, Term]]:
    """The first column, the number of columns and the pitch of each panel that holds a needed column."""
    widest = float32_microkernel(code.machine).vectors * code.lanes
    for column in code.range(0, total if needed is None else needed, widest):
        columns = (total - column).at_most(widest)
        yield column, columns, ((columns + (code.lanes - 1)) & -code.lanes) * WORD
