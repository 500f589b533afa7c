"""MaxPool and AveragePool, in one to three dimensions."""

from collections.abc import Mapping

import numpy as np

from graphweld.kernels.kernel import Declined, Kernel, Planner, Word
from graphweld.kernels.nodes import Node, Value
from graphweld.kernels.spatial.pooled import Pooled
from graphweld.kernels.spatial.sampling import AXES, MAXIMUM, MEAN, Sampler, Spans, with_dense_channels
from graphweld.kernels.store import Store
from graphweld.kernels.tensors import Tensor, channels_last
from graphweld.operators.windows import Window, resolve_window

_METHODS = {"AveragePool": MEAN, "MaxPool": MAXIMUM}


def require_modest(window: Window) -> None:
    """Beyond this, offsets in bytes could overflow."""
    if max(abs(number) for field in vars(window).values() for number in field) >= 1 << 24:
        raise Declined("the window is too large")


class WindowPool(Kernel):
    name = "pool"

    def __init__(self, node: Node, store: Store) -> None:
        self._pooled = pooled = Pooled(node, _METHODS)
        self._kernel = tuple(pooled.op.attributes.get("kernel_shape", ()))
        if not 1 <= len(self._kernel) <= AXES:
            raise Declined(f"the window has {len(self._kernel)} axes")
        self._formula = pooled.epilogue() if pooled.is_converted else None
        epilogue = None if self._formula is None else self._formula.expression
        self._sampler = Sampler(store, _METHODS[pooled.op.type], pooled.dtype, epilogue)

    def plan(self, planner: Planner) -> Mapping[Value, Tensor]:
        pooled, data = self._pooled, planner.tensor(self._pooled.data)
        window, order = (
            resolve_window(pooled.op.attributes, data.shape[2:], self._kernel),
            channels_last(len(data.shape)),
        )
        require_modest(window)
        data, shape = with_dense_channels(planner, data, order), (*data.shape[:2], *window.output_shape)
        table: list[Word] = []
        if self._formula is None:
            output = planner.allocate(shape, data.dtype, order)
        else:
            table, output = self._formula.epilogue(planner, shape, order)
        spans = [self._spans(data, window, axis) for axis in range(len(self._kernel))]
        self._sampler.plan(planner, data, spans, output, shape[1], table, pooled.zero_point)
        return {pooled.output: output}

    def _spans(self, data: Tensor, window: Window, axis: int) -> Spans:
        size, stride, dilation = data.shape[2 + axis], data.strides[2 + axis], window.dilations[axis]
        starts = np.arange(window.output_shape[axis]) * window.strides[axis] - window.pads_begin[axis]

        def taps_before(place: int) -> np.ndarray:
            return np.minimum(np.maximum(-((starts - place) // dilation), 0), window.kernel[axis])

        skipped = taps_before(0)
        counts = taps_before(size) - skipped
        counts_pads = self._pooled.op.attributes.get("count_include_pad", 0)
        divisors = taps_before(size + window.pads_end[axis]) if counts_pads else counts
        return Spans((starts + skipped * dilation) * stride, counts, dilation * stride, np.maximum(divisors, 1))
