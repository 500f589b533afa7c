"""Walks a forest without a jump that depends on a comparison, since those cannot be predicted."""

import math
from collections.abc import Sequence

import numpy as np

from graphweld.kernels.arguments import Arguments, Function, Input, Integer, Output, Table
from graphweld.kernels.exact.numbers import convert, load
from graphweld.kernels.language import F64, I64, Code, Pointer, Term
from graphweld.kernels.language.values import bits_of, element_of
from graphweld.kernels.memory import CACHE_LINE
from graphweld.kernels.trees.layout import ENTRY_BYTES, WALKS, Field


class Walk(Arguments):
    x: Input
    row_stride: Integer
    column_stride: Integer
    rows: Integer
    task_rows: Integer
    block_rows: Integer  # a multiple of `WALKS`. Each tree serves this many rows while it is in the cache
    columns: Input[np.int64]
    column_count: Integer
    first_leaf: Input
    roots: Input[np.int64]
    trees: Integer
    entries: Input
    leaf_bytes: Integer
    targets: Integer
    takes_least: Integer
    labels: Output[np.int64]
    results: Output
    finish: Function  # `finish_rows`
    finishing: Table


def row_bytes(columns: int, key_bytes: int, targets: int) -> int:
    """Of scratch."""
    return columns * key_bytes + 8 * (targets + 1)


def walk_trees(code: Code, input_type: str, compared_type: str) -> None:
    job, task, scratch = code.task(Walk)
    given, compared = np.dtype(input_type), np.dtype(compared_type)
    pitch, scores = job.targets + 1, (scratch + CACHE_LINE).of(F64)
    keys = (scores + job.block_rows * pitch).of(element_of(np.dtype(f"i{compared.itemsize}")))

    def keys_of(row: Term) -> Pointer:
        """The rows of a group lie side by side, feature after feature."""
        return keys + ((row & -WALKS) * job.column_count + (row & WALKS - 1))

    end = ((task + 1) * job.task_rows).at_most(job.rows)
    for first in code.range(task * job.task_rows, end, job.block_rows):
        count = (end - first).at_most(job.block_rows)
        for row in code.range(count):
            source, target = job.x + (first + row) * job.row_stride, keys_of(row)
            for at in code.range(job.column_count):
                number = load(source + job.columns[at] * job.column_stride, given)
                target[at * WALKS] = _key(convert(code, number, given, compared), keys)
        for at in code.range(count * pitch):
            scores[at] = job.takes_least.differs(0).select(code.integer(0, F64).like(math.nan), 0.0)

        # Whole groups of rows go down one tree together. Any other row goes down several trees at once.
        grouped, lanes = count & -WALKS, range(WALKS)
        for tree in code.range(job.trees):
            for row in code.range(0, grouped, WALKS):
                leaves = _descend(code, job, [job.roots[tree]] * WALKS, [keys_of(row) + lane for lane in lanes])
                _credit(code, job, leaves, [scores + (row + lane) * pitch for lane in lanes])
        for row in code.range(grouped, count):
            for tree in code.range(0, job.trees, WALKS):
                leaves = _descend(code, job, [job.roots[tree + lane] for lane in lanes], [keys_of(row)] * WALKS)
                _credit(code, job, leaves, [scores + row * pitch] * WALKS)
        code.call(job.finish, job.finishing, scores, first, count, job.labels, job.results)


def _key(number: Term, keys: Pointer) -> Term:
    bits, lowest = number.reinterpret(keys.element, 0), -(2 ** (bits_of(keys.element) - 1))
    return number.differs(number).select(lowest, (bits < 0).select(lowest - bits, bits))


def _descend(code: Code, job: Walk, roots: Sequence[Term], keys: Sequence[Pointer]) -> list[Pointer]:
    """Take each walk to its leaf, and give the entries there."""
    walks, element = [code.variable(root) for root in roots], keys[0].element
    with code.loop() as go_on_if:
        signs = code.integer(0)
        for walk, own in zip(walks, keys, strict=True):
            node = (job.first_leaf + walk.get()).of(element)
            beyond = own.plus_bytes(node[Field.FEATURE].to(I64))[0] - node[Field.START]
            holds = Term(code.builder, code.builder.icmp_unsigned("<", beyond.raw, node[Field.COUNT].raw))
            walk.set((node + Field.IF_FALSE)[holds.to(I64)].to(I64))
            signs |= walk.get()
        go_on_if(signs < 0)
    return [job.entries + (job.first_leaf + walk.get()).of(element)[Field.START].to(I64) for walk in walks]


def _credit(code: Code, job: Walk, leaves: Sequence[Pointer], rows: Sequence[Pointer]) -> None:
    """A least score is NaN until a leaf has given it a weight."""
    for takes_least in code.either(job.takes_least.differs(0)):
        for leaf, scores in zip(leaves, rows, strict=True):
            at = code.variable(0)
            with code.loop() as go_on_if:
                entry = leaf + at.get()
                weight, score = entry.of(F64)[0], scores + entry.of(I64)[1]
                score[0] = weight.at_most(score[0]) if takes_least else score[0] + weight
                at.set(at + ENTRY_BYTES)
                go_on_if(at < job.leaf_bytes)
