"""Element-wise and row-wise groups, in one pass over memory."""

from collections.abc import Iterable, Mapping, Sequence

from graphweld.kernels.blocks import Walker
from graphweld.kernels.formulas.builder import FormulaBuilder
from graphweld.kernels.formulas.emit import apply_formula, scratch_bytes
from graphweld.kernels.formulas.expression import REDUCTIONS, Expression
from graphweld.kernels.formulas.operations import COSTLY
from graphweld.kernels.formulas.translate import translate
from graphweld.kernels.kernel import Declined, Kernel, NotApplicable, Planner, operators_of
from graphweld.kernels.nodes import Node, Value
from graphweld.kernels.store import Store
from graphweld.kernels.tensors import Shape, Tensor, broadcast_shapes, merge_axes


def cycles_per_element(expression: Expression, lanes: int) -> float:
    return (2 * len(expression.instructions) + 16 * len(expression.positions(*COSTLY))) / lanes


def along_columns(planner: Planner, tensor: Tensor, shape: Shape, order: Sequence[int]) -> Tensor:
    """The tensor broadcast to `shape`, and dense along the last axis of `order` unless it has size 1 there."""
    extended = tensor.broadcast((1,) * (len(shape) - len(tensor.shape)) + tensor.shape)
    if order and extended.shape[order[-1]] > 1 and extended.strides[order[-1]] != tensor.dtype.itemsize:
        extended = planner.arranged(extended, order)
    return extended.broadcast(shape)


def operands_read(expression: Expression, root: int, stop: Iterable[int] = ()) -> list[int]:
    found = expression.ancestors([root], stop).intersection(expression.positions("operand"))
    return [expression.instructions[position].detail[0] for position in sorted(found)]


class Elementwise(Kernel):
    """The result takes the layout of the inputs, so activations stay channels-last between convolutions."""

    name = "elementwise"
    _column_axis: int | None = None

    def __init__(self, node: Node, store: Store) -> None:
        builder = FormulaBuilder(self._column_axis)
        translate(builder, operators_of(node))
        self._formula = builder.finish([value for value in node.outputs if value is not None])
        expression = self._formula.expression
        self._reads = [operands_read(expression, root) for root, _ in expression.outputs]
        if not all(self._reads):
            raise Declined("an output reads only scalars")
        if (reduces := bool(expression.positions(*REDUCTIONS))) != (self._column_axis is not None):
            raise NotApplicable("it reduces along rows" if reduces else "it has no reduction along rows")
        self._cycles = cycles_per_element(expression, store.machine.lanes)
        self._walker = Walker(store, store.routine(apply_formula, expression))

    def plan(self, planner: Planner) -> Mapping[Value, Tensor]:
        return self.apply(planner, {})

    def apply(self, planner: Planner, given: Mapping[Value, Tensor]) -> Mapping[Value, Tensor]:
        """Plan it as a part of another kernel, which has `given` some of the operands."""
        formula = self._formula
        tensors = [
            given.get(item) or planner.tensor(item) if isinstance(item, Value) else item for item in formula.operands
        ]
        shape = self._common_shape(tensors)
        whole = next((item for item in tensors if item.shape == shape and 0 not in item.strides), None)
        order = sorted(whole.memory_order() if whole else range(len(shape)), key=lambda axis: shape[axis] > 1)
        outputs = [planner.allocate(shape, dtype, order) for dtype in formula.dtypes]
        tensors = [along_columns(planner, tensor, shape, order) for tensor in tensors] + outputs
        strides = [[tensor.strides[axis] for axis in order] for tensor in tensors]
        axes = merge_axes([shape[axis] for axis in order], strides)
        planner.call(
            self._walker.call(
                tensors, axes, outputs=len(outputs), scalars=formula.scalars, cycles_per_element=self._cycles
            )
        )
        return dict(zip(formula.outputs, outputs, strict=True))

    def _common_shape(self, tensors: Sequence[Tensor]) -> Shape:
        shape = self._formula.shape(tensors)
        for reads, rank in zip(self._reads, self._formula.ranks, strict=True) if len(self._reads) > 1 else ():
            if broadcast_shapes((1,) * rank, *(tensors[index].shape for index in reads)) != shape:
                raise Declined("its outputs differ in shape")
        return shape


class Rows(Elementwise):
    """Norms, softmax and any other arithmetic with reductions along the last axis."""

    name = "rows"
    _column_axis = -1

    def __init__(self, node: Node, store: Store) -> None:
        super().__init__(node, store)
        expression = self._formula.expression
        per_row = expression.per_row()
        self._narrow = [root in per_row for root, _ in expression.outputs]
        passes = [expression.instructions[position].inputs[0] for position in expression.positions(*REDUCTIONS)]
        passes += [root for root, _ in expression.outputs if root not in per_row]
        self._passes = {tuple(operands_read(expression, root, per_row)) for root in passes}

    def plan(self, planner: Planner) -> Mapping[Value, Tensor]:
        formula, tensors = self._formula, self._formula.tensors(planner)
        shape = self._common_shape(tensors)
        for reads in self._passes:
            if not any(tensors[index].shape[-1:] == shape[-1:] != () for index in reads):
                raise Declined("a reduction or an output is narrower than the row")
        order, columns = range(len(shape)), shape[-1]
        outputs = [
            planner.allocate((*shape[:-1], 1 if narrow else columns), dtype)
            for narrow, dtype in zip(self._narrow, formula.dtypes, strict=True)
        ]
        tensors = [along_columns(planner, tensor, shape, order) for tensor in tensors] + outputs
        axes = merge_axes(shape[:-1], [tensor.strides[:-1] for tensor in tensors])
        axes.append((columns, tuple([tensor.strides[-1] for tensor in tensors])))
        planner.call(
            self._walker.call(
                tensors,
                axes,
                outputs=len(outputs),
                scalars=formula.scalars,
                cycles_per_element=self._cycles + 60 / columns,
                whole_rows=True,
                scratch=scratch_bytes(formula.expression, columns),
            )
        )
        return dict(zip(formula.outputs, outputs, strict=True))
