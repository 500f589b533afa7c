"""A product copies a run-time right side and reads its left in place. So few rows and a large matrix change places."""

from collections.abc import Mapping

from graphweld.kernels.kernel import Planner
from graphweld.kernels.nodes import Value
from graphweld.kernels.products.layer import Layer
from graphweld.kernels.products.multiplier import Multiplier
from graphweld.kernels.store import Store
from graphweld.kernels.tensors import Tensor

# With AVX2 this was 1.05 to 1.5 times as fast within these bounds, and down to 0.8 times outside them.
_MOST_ROWS, _LEAST_SIDE, _DEPTH_FOR_ANY_ROWS = 32, 256, 1024


class TransposedProduct:
    def __init__(self, layer: Layer, store: Store) -> None:
        self._formula, self._lanes = layer.epilogue(is_transposed=True), store.machine.lanes
        self._multiplier = Multiplier(store, None, layer.data.dtype, self._formula.expression)

    @staticmethod
    def may_pay(layer: Layer) -> bool:
        left, right = layer.data.stored.shape or (), layer.weights.stored.shape or ()
        if (
            len(left) != 2
            or len(right) != 2
            or not all(isinstance(size, int) and size >= _LEAST_SIDE for size in right)
        ):
            return False
        rows = left[bool(layer.attributes.get("transA"))]
        return not isinstance(rows, int) or rows <= _MOST_ROWS

    def pays(self, left: Tensor, right: Tensor) -> bool:
        if len(left.shape) != 2 or len(right.shape) != 2 or any(type(size) is not int for size in left.shape):
            return False
        (rows, depth), is_dense = left.shape, right.strides[0] == right.dtype.itemsize
        return is_dense and rows <= _MOST_ROWS and (rows % (2 * self._lanes) == 0 or depth >= _DEPTH_FOR_ANY_ROWS)

    def plan(self, planner: Planner, left: Tensor, right: Tensor) -> Mapping[Value, Tensor]:
        columns = right.shape[1]
        table, output = self._formula.epilogue(planner, (left.shape[0], columns), (1, 0))
        rows = right.swapped()
        planner.call(self._multiplier.call(rows, rows.strides[0], columns, table, output, right=left.swapped()))
        return {self._formula.outputs[0]: output}
