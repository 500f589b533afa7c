"""Multiplies each expert's run of rows by that expert's weights.

The experts' matrices are packed side by side as one, and a run meets only the panels that hold its expert's columns.
The first and last of those may hold a neighbour's too. Their sums land in a margin on either side of the result.
"""

import numpy as np

from graphweld.kernels.arguments import Arguments, Function, Input, Integer, Table
from graphweld.kernels.experts.routing import Run
from graphweld.kernels.formulas.builder import FLOAT, FormulaBuilder
from graphweld.kernels.kernel import Planner, task_count
from graphweld.kernels.language import I64, Code
from graphweld.kernels.memory import CACHE_LINE, divide_up, round_up
from graphweld.kernels.nodes import Node
from graphweld.kernels.products.gemm import Batch, Product
from graphweld.kernels.products.multiplier import Multiplier
from graphweld.kernels.products.panels import panel_of
from graphweld.kernels.products.tiles import WIDEST_PANEL
from graphweld.kernels.products.weights import pack_block_weights, pack_weights
from graphweld.kernels.store import Store
from graphweld.kernels.tensors import Tensor
from graphweld.operators.microsoft.experts import Projection
from graphweld.system.pages import release

# A longer run is multiplied in several blocks.
_MOST_ROWS = 96


class _Grouped(Arguments):
    runs: Input[np.int64]
    parts: Integer  # how many tasks share a run's panels
    columns: Integer  # of one expert
    margin: Integer
    pitch: Integer
    multiply: Function
    copy_at: Integer  # in the scratch, behind what the product needs
    product_words: Integer
    product: Table  # a `Product` with all the experts' columns


def multiply_runs(code: Code) -> None:
    """Calls the general product on a copy of its arguments, which describes one block of rows and their panels."""
    job, task, scratch = code.task(_Grouped)
    number, part = divmod(task, job.parts)
    run, product = code.read(Run, job.runs + number * Run.word_count()), code.read(Product, job.product)
    batch = (scratch + job.copy_at).of(I64)
    words, column = batch + Batch.word_count(), run.expert * job.columns
    for at in code.range(job.product_words):
        words[at] = job.product[at]
    first, last = (panel_of(code, at, product.narrow, product.wide) for at in (column, column + job.columns - 1))
    changes = {
        "batches": batch.address,
        "blocks": 1,
        "parts": job.parts,
        "first_panel": first,
        "panels": last + 1 - first,
    }
    for name, word in changes.items():
        words[Product.position(name)] = word
    for done in code.range(0, run.count, product.block_rows):
        row, rows = run.first + done, (run.count - done).at_most(product.block_rows)
        corner = Batch(left=row * job.pitch, right=0, starts=0, first_row=row, first_column=job.margin - column)
        for field, word in enumerate(corner.words()):
            batch[field] = word
        words[Product.position("rows")] = rows
        scratch.of(I64)[0] = -1  # it holds no packed rows yet
        code.call(job.multiply, words, part, scratch)


class GroupedProduct:
    """It leaves the bias to whatever reads its result."""

    def __init__(self, node: Node, store: Store, role: str, projection: Projection, in_8_bits: bool) -> None:
        self._depth, self._columns = depth, columns = projection.depth, projection.columns
        total = len(projection.weights) * columns
        if projection.scales is None:
            shape = 1, depth, total
            weights = pack_weights(
                store, (node, role), shape, lambda: projection.weights.reshape(total, depth).T[None], may_narrow=True
            )
        else:
            weights = pack_block_weights(store, (node, role), depth, total, projection.blocks, in_8_bits)
        release(projection.weights)
        builder = FormulaBuilder(-1)
        builder.define(node.outputs[0], builder.add("source"))
        self._formula = builder.finish(node.outputs[:1])
        self._multiplier = Multiplier(store, weights, FLOAT, self._formula.expression)
        self._routine, self._machine, self.kernel = store.routine(multiply_runs), store.machine, weights.kernel

    def plan(self, planner: Planner, rows: Tensor, runs: Tensor, tokens: int) -> Tensor:
        """The result's rows are spaced, and may be read a few vectors past their ends."""
        routes, run_count, margin = rows.shape[0], runs.shape[0], WIDEST_PANEL * self._machine.lanes
        wide = planner.allocate((routes, self._columns + 2 * margin), FLOAT)
        table = self._formula.table([(wide, wide.strides[0], FLOAT.itemsize)])
        call = self._multiplier.call(rows, rows.strides[0], min(tokens, _MOST_ROWS), table, wide)
        cycles = self.kernel.cycles(self._machine, routes + 2 * run_count, self._depth, self._columns)
        parts = divide_up(task_count(planner.threads, cycles, run_count * self._columns // margin), run_count)
        copy_at = round_up(call.scratch, CACHE_LINE)
        job = _Grouped(
            runs=runs,
            parts=parts,
            columns=self._columns,
            margin=margin,
            pitch=rows.strides[0],
            multiply=call.function,
            copy_at=copy_at,
            product_words=len(call.words),
            product=call.words,
        )
        scratch = copy_at + 8 * (Batch.word_count() + len(call.words))
        planner.call(job.call(self._routine, cycles=cycles, tasks=run_count * parts, scratch=scratch, writes=[wide]))
        return wide.narrowed(1, margin, self._columns)
