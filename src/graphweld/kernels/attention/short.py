"""Spelled-out attention for a few queries, which reads keys and values where they lie.

The heads that share keys form one product. If its keys are split among tasks, each phase is a call of its own, since
the softmax is a formula of whole rows.
"""

import enum
from typing import Any

import numpy as np

from graphweld.kernels.arguments import Arguments, Function, Input, Integer, Table
from graphweld.kernels.attention.few_rows import BLOCK, Product, padded, part_of
from graphweld.kernels.attention.masks import has_extreme_scores
from graphweld.kernels.blocks import Operand, place_table
from graphweld.kernels.formulas.emit import WORDS_PER_POINTER
from graphweld.kernels.language import F32, I64, Code, Pointer, Term


class Phase(enum.IntEnum):
    ALL = 0
    SCORE = 1
    SOFTMAX = 2
    WEIGH = 3
    FINISH = 4


class Groups(Arguments):
    phase: Integer
    groups: Integer
    members: Integer  # heads in each
    rows: Integer
    depth: Integer
    keys: Integer
    width: Integer
    parts: Integer
    has_key_rows: Integer  # else it is the keys' numbers of one depth that lie side by side
    scores: Input[np.float32]
    weights: Input[np.float32]
    score_pitch: Integer
    sums: Input[np.float32]  # for each part
    score: Function
    weigh: Function
    count_live_keys: Function
    softmax: Function
    finish: Function
    input_table: Table  # three batched tables
    softmax_table: Table
    epilogue_table: Table
    spare_at: Integer  # in the scratch, after a table


def attend_in_place(code: Code) -> None:
    job, task, scratch = code.task(Groups)
    table, spare, rows = scratch.of(I64), (scratch + job.spare_at).of(F32), job.members * job.rows
    group, part = divmod(task, job.parts)
    is_whole = job.phase.equals(Phase.ALL)

    def span(in_all: tuple[Term, Term], own: tuple[Term | int, Term]) -> list[Term]:
        return [is_whole.select(first, second) for first, second in zip(in_all, own, strict=True)]

    def in_phase(phase: Phase) -> Term:
        return is_whole | job.phase.equals(phase)

    def inputs(head: Term) -> list[Operand]:
        place_table(code, job.input_table, head, table)
        return [code.read(Operand, table + index * WORDS_PER_POINTER) for index in range(3)]

    def rows_of(matrix: Pointer, head: Term) -> Pointer:
        return matrix.plus_bytes(head * job.rows * job.score_pitch)

    def sums_of(head: Term, part: Term | int) -> Pointer:
        return job.sums + (job.groups * rows * part + head * job.rows) * padded(job.width)

    heads = group * job.members, (group + 1) * job.members
    scores, live = rows_of(job.scores, heads[0]), code.variable(job.keys)
    with code.when(is_whole & job.count_live_keys.differs(0)):
        live.set(0)
        for head in code.range(*heads):
            place_table(code, job.softmax_table, head, table)
            live.set(live.at_least(code.call(job.count_live_keys, table, 0, job.rows, job.keys)))

    with code.when(in_phase(Phase.SCORE)):
        for head in code.range(*heads):
            query = inputs(head)[0]
            for row in code.range(job.rows):
                target = spare + ((head - heads[0]) * job.rows + row) * job.depth
                for at in code.vectors(job.depth):
                    target[at] = query.at(row).of(F32)[at]
        _, keys, values = inputs(heads[0])
        with code.loop() as again_if:
            _score(code, job, spare, keys, values, scores, *part_of(code.integer(0), live.get(), part, job.parts))
            again_if(live < job.keys)
            again_if(has_extreme_scores(code, scores.address, job.score_pitch, rows, live.get()))
            live.set(job.keys)

    with code.when(in_phase(Phase.SOFTMAX)):
        for head in code.range(*span(heads, (task, task + 1))):
            place_table(code, job.softmax_table, head, table)
            # The softmax's last pointer is its output.
            table[(job.softmax_table[0] - 1) * WORDS_PER_POINTER] = rows_of(job.weights, head).address
            code.call(job.softmax, table, rows_of(job.scores, head), job.score_pitch, 0, job.rows, 0, live.get(), spare)

    with code.when(in_phase(Phase.WEIGH)):
        values, sums = inputs(heads[0])[2], sums_of(heads[0], part)
        _clear(code, sums, rows * padded(job.width))
        first, end = part_of(code.integer(0), live.get(), part, job.parts)
        for start in code.range(first, end, BLOCK):
            product = Product(
                left=rows_of(job.weights, heads[0]) + start,
                left_pitch=job.score_pitch,
                rows=rows,
                stored=values.at(start),
                stored_pitch=values.row_stride,
                count=(end - start).at_most(BLOCK),
                size=job.width,
                out=sums,
                out_pitch=4 * padded(job.width),
                ahead=values.at((start + BLOCK < end).select(start + BLOCK, start)),
            )
            code.call(job.weigh, *product.words())

    with code.when(in_phase(Phase.FINISH)):
        for head in code.range(*span(heads, (0, job.groups * job.members))):
            for place in code.range(0, job.rows * padded(job.width), code.lanes):
                total = code.variable(code.vector(0.0))
                for each in code.range(job.parts):
                    total.set(total + (sums_of(head, each) + place).load(code.lanes))
                (spare + place).store(total)
            place_table(code, job.epilogue_table, head, table)
            code.call(job.finish, table, spare, 4 * padded(job.width), 0, job.rows, 0, job.width)


def _score(
    code: Code, job: Groups, queries: Pointer, keys: Operand, values: Operand, scores: Pointer, first: Term, end: Term
) -> None:
    rows = job.members * job.rows
    common: dict[str, Any] = {"left": queries, "left_pitch": 4 * job.depth, "rows": rows, "out_pitch": job.score_pitch}
    for start in code.range(first, end, BLOCK):
        count, stored, out = (end - start).at_most(BLOCK), keys.at(code.integer(0), start), scores + start
        for has_key_rows in code.either(job.has_key_rows.differs(0)):
            sizes: dict[str, Any]
            if has_key_rows:
                ahead = (start + BLOCK < end).select(
                    (stored + BLOCK * keys.column_stride).address, values.at(first).address
                )
                sizes = {"stored_pitch": keys.column_stride, "count": count, "size": job.depth, "ahead": ahead}
            else:  # a query then weighs the rows of the transposed keys
                for row in code.range(rows):
                    _clear(code, out.plus_bytes(row * job.score_pitch), count)
                sizes = {"stored_pitch": keys.row_stride, "count": job.depth, "size": count, "ahead": stored}
            code.call(job.score, *Product(stored=stored, out=out, **common, **sizes).words())


def _clear(code: Code, numbers: Pointer, count: Term) -> None:
    for at in code.range(0, count, code.lanes):
        (numbers + at).store(code.vector(0.0))
