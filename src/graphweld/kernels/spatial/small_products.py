"""The loop of convolutions with few weights. It reads its input in place, and applies the epilogue in registers.

With a short depth, the general product spends as long on packing rows and on storing sums as on multiplying.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from graphweld.kernels.arguments import Arguments, Function, Input, Integer, Output, Table
from graphweld.kernels.formulas.emit import Lanes
from graphweld.kernels.formulas.expression import Expression
from graphweld.kernels.language import F32, Code, Pointer, Term
from graphweld.kernels.memory import CACHE_LINE
from graphweld.kernels.products.tiles import WORD, broadcast


class TileShape(NamedTuple):
    """The `width` of a panel may end in half a vector, which takes half the time where vectors are split anyway."""

    rows: int
    width: int
    is_ragged: bool  # there are fewer columns than that
    has_offsets: bool  # the terms of a row do not lie side by side


class SmallProduct(Arguments):
    """The last panel overlaps the one before it."""

    pitch: Integer
    offsets: Input[np.int64]
    depth: Integer
    weights: Input[np.float32]
    columns: Integer
    epilogue: Table


class RowBlock(Arguments):
    """The parameters of `multiply_rows`."""

    product: Input
    left: Input  # points at the first of the rows
    output: Output  # points at row 0
    first_row: Integer
    rows: Integer


class Blocks(Arguments):
    routine: Function
    left: Input[np.float32]
    output: Output
    rows: Integer
    task_rows: Integer
    block_rows: Integer
    product: Table


def multiply_blocks(code: Code) -> None:
    job, task, _ = code.task(Blocks)
    pitch, end = code.read(SmallProduct, job.product).pitch, ((task + 1) * job.task_rows).at_most(job.rows)
    for row in code.range(task * job.task_rows, end, job.block_rows):
        left, rows = job.left.plus_bytes(row * pitch), (end - row).at_most(job.block_rows)
        block = RowBlock(product=job.product, left=left, output=job.output, first_row=row, rows=rows)
        code.call(job.routine, *block.words())


def multiply_rows(code: Code, shape: TileShape, epilogue: Expression) -> None:
    block = RowBlock.parameters(code)
    job, rows = code.read(SmallProduct, block.product), block.rows
    lanes = Lanes(code, epilogue, job.epilogue)
    lanes.redirect(block.output.address)
    panel_bytes = job.depth * (shape.width * WORD)
    # The tiles of a panel share the work of fetching the next one.
    ahead_step = (shape.width * WORD * shape.rows + rows - 1) // rows
    for number in code.range((job.columns + (shape.width - 1)) // shape.width):
        column = (number * shape.width).at_most(job.columns - shape.width).at_least(0)
        panel = job.weights.address + number * panel_bytes
        ahead = code.variable(panel + panel_bytes)
        for top in code.range(0, rows, shape.rows):
            # A tile that hangs over the end repeats the last row.
            places = [(top + index).at_most(rows - 1) for index in range(shape.rows)]
            lefts = [(block.left + place * job.pitch).of(F32) for place in places]
            sums = _sum_tile(
                code, shape, job, lefts, Pointer.at(panel, F32), ahead.get(), ahead_step.at_most(CACHE_LINE)
            )
            ahead.set(ahead + ahead_step.at_most(CACHE_LINE) * job.depth)
            finishers = []
            for at in range(0, shape.width, code.lanes):
                is_whole = at + code.lanes <= shape.width and not (shape.is_ragged and at + code.lanes == shape.width)
                count = job.columns - at if shape.is_ragged else code.integer(shape.width - at)
                mask = None if is_whole else code.lanes_below(count)
                finishers.append((lanes.with_biases(column + at, mask), column + at, mask))
            for place, totals in zip(places, sums, strict=True):
                for total, (finisher, start, mask) in zip(totals, finishers, strict=True):
                    whole = total.shuffle(range(code.lanes), total.like(0.0))
                    finisher.at_row(block.first_row + place).finish(whole, start, mask)


def _sum_tile(
    code: Code, shape: TileShape, job: SmallProduct, lefts: Sequence[Pointer], panel: Pointer, ahead: Term, step: Term
) -> list[list[Term]]:
    pieces = [(at, min(code.lanes, shape.width - at)) for at in range(0, shape.width, code.lanes)]
    sums = [[code.variable(code.vector(0.0).shuffle(range(count))) for _, count in pieces] for _ in lefts]
    for term in code.range(job.depth):
        weights = [(panel + (term * shape.width + at)).load(count) for at, count in pieces]
        offset = job.offsets[term] if shape.has_offsets else term
        for left, totals in zip(lefts, sums, strict=True):
            value = broadcast(code, left + offset)
            for total, weight in zip(totals, weights, strict=True):
                total.set(value.shuffle(range(weight.lanes)).times_plus(weight, total))
        Pointer.at(ahead + term * step).prefetch()
    return [[total.get() for total in totals] for totals in sums]
