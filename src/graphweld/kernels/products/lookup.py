"""Looks rows up in an embedding table that is packed as a product's weights, so that tied ones share a copy."""

from collections.abc import Mapping

import numpy as np

from graphweld.kernels.arguments import Arguments, Input, Integer, Output, Shared
from graphweld.kernels.formulas.builder import FLOAT
from graphweld.kernels.kernel import (
    Declined,
    Kernel,
    NotApplicable,
    Planner,
    input_at,
    operators_of,
    require_float32,
    required,
)
from graphweld.kernels.language import I32, I64, Code, Term
from graphweld.kernels.microkernels.formats import WeightFormat
from graphweld.kernels.movement.gather import INDEX_TYPES
from graphweld.kernels.nodes import Node, Value
from graphweld.kernels.products.panels import panel_at, panel_of
from graphweld.kernels.products.stored import stored_behind, stored_in_operator
from graphweld.kernels.store import Store
from graphweld.kernels.tensors import Tensor

# A smaller table is read where it lies, or is cheap to copy.
_LEAST_PACKED = 1 << 16


class _Lookup(Arguments):
    table: Input
    columns: Integer
    column_bytes: Integer
    narrow: Integer
    wide: Integer
    depth: Integer
    packed_depth: Integer
    order: Input[np.int32]
    indices: Input
    count: Shared
    out: Output[np.float32]


def look_up_columns(code: Code, weights: WeightFormat, index_type: str, fills_zeros: bool) -> None:
    """An index that is out of range gives zeros, or else a failure."""
    job, _, _ = code.task(_Lookup)
    for number in code.range(*job.count):
        index, out = job.indices.of(INDEX_TYPES[index_type])[number].to(I64), job.out + number * job.depth
        for is_inside in code.either((index >= -job.columns) & (index < job.columns)):
            if not is_inside and fills_zeros:
                for vector in code.vectors(job.depth):
                    out[vector] = 0.0
            elif not is_inside:
                code.leave(1)
            else:
                _copy_column(code, weights, job, (index < 0).select(index + job.columns, index), number * job.depth)


def _copy_column(code: Code, weights: WeightFormat, job: _Lookup, column: Term, start: Term) -> None:
    place, lane = divmod(column, code.lanes)
    first, vectors = panel_at(code, panel_of(code, column, job.narrow, job.wide), job.narrow, job.wide)
    panel, vector = job.table + first * job.column_bytes, place - first // code.lanes

    def write(term: Term, values: Term) -> None:
        target = code.variable(term)
        with code.when(job.order.is_given):
            target.set(job.order[term].to(I64))
        with code.when(target >= 0):
            job.out[start + target] = values.lane(lane)

    if weights.blocks is None:
        for term in code.range(job.depth):
            write(term, weights.load(code, panel, term * vectors + vector))
        return
    size, width = weights.blocks.size, vectors * code.lanes
    for first_term in code.range(0, job.packed_depth, size):
        block = panel + first_term // size * weights.column_bytes(size) * width
        header = weights.load_header(code, block, vectors, vector)
        codes = (block + weights.header_bytes * width).of(I32) + vector * code.lanes
        for word in code.range(size // weights.terms_per_lane):
            words = (codes + word * width).load(code.lanes)
            for at in range(weights.terms_per_lane):
                write(first_term + word * weights.terms_per_lane + at, weights.dequantize(code, words, at, header))


class PackedGather(Kernel):
    """GatherBlockQuantized, or a Gather of the rows of a table that is dequantized, widened or transposed."""

    def __init__(self, node: Node, store: Store) -> None:
        *before, gather = operators_of(node)
        self._indices, self._output = required(input_at(gather, 1)), required(gather.outputs[0])
        table, fills_zeros = required(gather.inputs[0]), gather.op.type == "GatherBlockQuantized"
        if fills_zeros:
            stored = stored_in_operator(gather)
        else:
            array, is_rows = (
                table.constant,
                gather.op.type == "Gather" and gather.op.attributes.get("axis", 0) in (0, -2),
            )
            is_transposed = (
                array is not None and array.ndim == 2 and array.size >= _LEAST_PACKED and not array.flags.c_contiguous
            )
            if not is_rows or not (before or (is_transposed and table.dtype == FLOAT)):
                raise NotApplicable("it does not gather the rows of a large table that is quantized or transposed")
            stored = stored_behind(table, {item.outputs[0]: item for item in before}, transposed=True)
        require_float32(self._output)
        if node.outputs != (self._output,) or str(self._indices.dtype) not in INDEX_TYPES:
            raise Declined(f"the group has other outputs, or the indices are {self._indices.dtype}")
        self._weights = weights = stored.pack(store, node, exactly=True)
        self._table = Tensor.of_constant(weights.values)
        self._order = None if weights.order is None else Tensor.of_constant(weights.order)
        self._routine = store.routine(look_up_columns, weights.kernel.weights, str(self._indices.dtype), fills_zeros)
        self.name = f"gather {weights.kernel.weights.name}"

    def plan(self, planner: Planner) -> Mapping[Value, Tensor]:
        indices, weights = planner.arranged(planner.tensor(self._indices)), self._weights
        output = planner.allocate((*indices.shape, weights.depth), FLOAT)
        job = _Lookup(
            table=self._table,
            columns=weights.columns,
            column_bytes=weights.kernel.column_bytes(weights.packed_depth),
            narrow=weights.panels.narrow,
            wide=weights.panels.wide,
            depth=weights.depth,
            packed_depth=weights.packed_depth,
            order=self._order,
            indices=indices,
            count=indices.size,
            out=output,
        )
        failure = f"an index in {self._indices.name!r} is out of range for an axis of size {weights.columns}"
        planner.call(job.call(self._routine, cycles=output.size * 5, threads=planner.threads, failure=failure))
        return {self._output: output}
