"""Global pools, and sums, means, norms and extremes over any axes."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from graphweld.kernels.blocks import Axis, Walker
from graphweld.kernels.formulas.builder import FLOAT
from graphweld.kernels.formulas.emit import apply_formula, scratch_bytes
from graphweld.kernels.kernel import Kernel, Planner, Word, input_at
from graphweld.kernels.nodes import Node, Value
from graphweld.kernels.spatial.pooled import Pooled
from graphweld.kernels.spatial.sampling import AXES, MAXIMUM, MEAN, MINIMUM, SQUARES, Sampler, Spans
from graphweld.kernels.store import Store
from graphweld.kernels.tensors import Tensor, merge_axes
from graphweld.operators.axes import integers, normalize_axes

# A sum is a mean that is divided by 1.
_METHODS = {
    **dict.fromkeys(("GlobalAveragePool", "ReduceMean", "ReduceSum"), (MEAN, "RowSum")),
    **dict.fromkeys(("GlobalMaxPool", "ReduceMax"), (MAXIMUM, "RowMax")),
    **dict.fromkeys(("ReduceL2", "ReduceSumSquare"), (SQUARES, "RowSum")),
    "ReduceMin": (MINIMUM, "RowMin"),
}
REDUCING = tuple(_METHODS)
# More terms than this are reduced in pieces, which keeps rounding errors small and gives each thread its own pixels.
_PIECE = 256


class Reduction(Kernel):
    """If the input's dense axis is kept, vectors lie along it. Otherwise they lie along what is reduced."""

    name = "reduction"

    def __init__(self, node: Node, store: Store) -> None:
        self._pooled = pooled = Pooled(node, _METHODS)
        method, along_rows = _METHODS[pooled.op.type]
        self._is_mean = method == MEAN and pooled.op.type != "ReduceSum"
        self._rows = pooled.along_rows(along_rows, self._is_mean)
        self._walker = Walker(store, store.routine(apply_formula, self._rows.expression))
        self._formula = pooled.epilogue()
        self._sampler = Sampler(store, method, pooled.dtype, self._formula.expression)
        # Only then can partial results be reduced again by the same routine.
        self._allows_pieces = not pooled.is_converted and method != SQUARES
        self._lanes = store.machine.lanes

    def plan(self, planner: Planner) -> Mapping[Value, Tensor]:
        pooled, data = self._pooled, planner.tensor(self._pooled.data)
        reduced = self._reduced_axes(planner, len(data.shape))
        output = self._across_pixels(planner, data, reduced) or self._along_rows(planner, data, reduced)
        if not pooled.op.attributes.get("keepdims", 1):
            kept = [axis for axis in range(len(data.shape)) if axis not in reduced]
            output = output.transposed(kept)
        return {pooled.output: output}

    def _reduced_axes(self, planner: Planner, rank: int) -> set[int]:
        op, given = self._pooled.op, input_at(self._pooled.anchor, 1)
        if op.type.startswith("Global"):
            if rank < 2:
                raise ValueError("the input has no channels")
            return set(range(2, rank))
        chosen: Sequence[int] = () if given is None else integers(planner.known(given))
        if not chosen and not op.attributes.get("noop_with_empty_axes", 0):
            chosen = range(rank)
        return set(normalize_axes(chosen, rank))

    def _along_rows(self, planner: Planner, data: Tensor, reduced: set[int]) -> Tensor:
        order = sorted(data.memory_order(), key=reduced.__contains__)
        kept = order[: len(order) - len(reduced)]
        if not data.transposed(order[len(kept) :]).is_contiguous():
            data = planner.arranged(data, order)
        output = planner.allocate(_kept_shape(data, reduced), self._rows.dtypes[0], order)
        columns = data.size // output.size
        axes = [*_merged(data, output, kept), (columns, (data.dtype.itemsize, output.dtype.itemsize))]
        planner.call(
            self._walker.call(
                [data, output],
                axes,
                scalars=self._rows.scalars,
                cycles_per_element=4 / self._lanes + 40 / columns,
                whole_rows=True,
                scratch=scratch_bytes(self._rows.expression, columns),
            )
        )
        return output

    def _across_pixels(self, planner: Planner, data: Tensor, reduced: set[int]) -> Tensor | None:
        order = sorted(data.memory_order(), key=lambda axis: data.shape[axis] > 1)
        if not order or order[-1] in reduced or data.strides[order[-1]] != data.dtype.itemsize:
            return None
        shape = _kept_shape(data, reduced)
        kept = [axis for axis in order if axis not in reduced]
        *outer, (channels, _) = merge_axes([shape[axis] for axis in kept], [data.transposed(kept).strides]) or [(1, ())]
        summed = data.transposed([axis for axis in order if axis in reduced])
        inner = [(size, stride) for size, (stride,) in merge_axes(summed.shape, [summed.strides])]
        images, *outer = outer or [(1, (0,))]
        if not inner or len(outer) + len(inner) > AXES:
            return None
        data, spans = data.view(images[:1], images[1]), [Spans.unchanged(size, step) for size, (step,) in outer]
        output = planner.allocate(shape, self._formula.dtypes[0], order)
        table = self._formula.table([(output, channels * output.dtype.itemsize, output.dtype.itemsize)])
        if self._allows_pieces and summed.size > 2 * _PIECE:
            data, inner = self._reduce_pieces(planner, data, spans, inner, output.size // channels, channels)
            spans = []
        spans += [Spans(np.zeros(1, np.int64), size, stride) for size, stride in inner]
        spans[-1] = spans[-1]._replace(divisors=summed.size if self._is_mean else 1)
        self._sampler.plan(planner, data, spans, output, channels, table, self._pooled.zero_point)
        return output

    def _reduce_pieces(
        self,
        planner: Planner,
        data: Tensor,
        kept: Sequence[Spans],
        inner: Sequence[tuple[int, int]],
        pixels: int,
        channels: int,
    ) -> tuple[Tensor, list[tuple[int, int]]]:
        """Cuts the outermost reduced axis. Gives the partial results, and the axis of theirs that is left to reduce."""
        (size, stride), *rest = inner
        length = max(_PIECE // math.prod(count for count, _ in rest), 1)
        starts = np.arange(0, size, length)
        spans = [*kept, Spans(starts * stride, np.minimum(size - starts, length), stride)]
        spans += [Spans(np.zeros(1, np.int64), count, step) for count, step in rest]
        partial = planner.allocate((pixels, len(starts), channels), FLOAT)
        table: list[Word] = [partial, *partial.strides[1:]]
        self._sampler.plan(planner, data, spans, partial, channels, table)
        return partial, [(len(starts), partial.strides[1])]


def _kept_shape(data: Tensor, reduced: set[int]) -> tuple[int, ...]:
    return tuple(1 if axis in reduced else size for axis, size in enumerate(data.shape))


def _merged(data: Tensor, output: Tensor, axes: Sequence[int]) -> list[Axis]:
    return merge_axes(data.transposed(axes).shape, [tensor.transposed(axes).strides for tensor in (data, output)])
