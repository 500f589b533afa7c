"""Element-wise operators on integers and float64, casts, and OneHot. Integers wrap around as they do in NumPy."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from graphweld.kernels.arguments import Arguments
from graphweld.kernels.blocks import Block, Walker, read_table
from graphweld.kernels.elementwise import along_columns
from graphweld.kernels.exact.numbers import convert, larger, less, load, number_type, smaller, store
from graphweld.kernels.kernel import Declined, Kernel, NotApplicable, Planner, input_at, required
from graphweld.kernels.language import Code, Term
from graphweld.kernels.nodes import Node, Value
from graphweld.kernels.store import Store
from graphweld.kernels.tensors import Tensor, broadcast_shapes, merge_axes
from graphweld.operators.axes import along, normalize_axis

_INT64 = np.dtype(np.int64)


class _Typed(NamedTuple):
    """What an operation knows beside its operands."""

    code: Code
    dtype: np.dtype  # of the first operand
    result: np.dtype


def _truncated(on: _Typed, a: Term, b: Term) -> tuple[Term, Term]:
    """The quotient, rounded toward zero, and the remainder."""
    with on.code.when(b.equals(0).any() if b.lanes else b.equals(0)):
        on.code.leave(1)
    if on.dtype.kind == "u":
        return divmod(a, b)
    negates = b.equals(-1)  # x86 traps where that overflows
    quotient = negates.select(-a, Term(a.builder, a.builder.sdiv(a.raw, negates.select(1, b).raw)))
    return quotient, a - quotient * b


def _modulo(on: _Typed, a: Term, b: Term) -> Term:
    """The remainder with the sign of the divisor."""
    _, rest = _truncated(on, a, b)
    return rest if on.dtype.kind == "u" else (rest.differs(0) & ((rest ^ b) < 0)).select(rest + b, rest)


def _one_hot(on: _Typed, index: Term, position: Term, from_end: Term, cold: Term, hot: Term) -> Term:
    index = convert(on.code, index, on.dtype, _INT64)
    return (index.equals(position) | index.equals(from_end)).select(hot, cold)


def _is_negative(on: _Typed, x: Term) -> Term:
    return less(x, x.like(0), on.dtype)


# For each: the kinds of type that it takes, the number of operands (0 for any), and the code.
_OPERATIONS: dict[str, tuple[str, int, Callable[..., Term]]] = {
    "Abs": ("iuf", 1, lambda on, x: abs(x) if x.is_float else _is_negative(on, x).select(-x, x)),
    "Add": ("iuf", 2, lambda on, a, b: a + b),
    "BitwiseAnd": ("iu", 2, lambda on, a, b: a & b),
    "BitwiseNot": ("iu", 1, lambda on, x: ~x),
    "BitwiseOr": ("iu", 2, lambda on, a, b: a | b),
    "BitwiseXor": ("iu", 2, lambda on, a, b: a ^ b),
    "Cast": ("biuf", 1, lambda on, x: convert(on.code, x, on.dtype, on.result)),
    "Clip": ("iu", 3, lambda on, x, low, high: smaller(larger(x, low, on.dtype), high, on.dtype)),
    "Div": ("iuf", 2, lambda on, a, b: a / b if a.is_float else _truncated(on, a, b)[0]),
    "Equal": ("biuf", 2, lambda on, a, b: a.equals(b)),
    "Greater": ("iuf", 2, lambda on, a, b: less(b, a, on.dtype)),
    "GreaterOrEqual": ("iuf", 2, lambda on, a, b: less(b, a, on.dtype) | a.equals(b)),
    "Less": ("iuf", 2, lambda on, a, b: less(a, b, on.dtype)),
    "LessOrEqual": ("iuf", 2, lambda on, a, b: less(a, b, on.dtype) | a.equals(b)),
    "Max": ("iuf", 0, lambda on, *terms: functools.reduce(lambda a, b: larger(a, b, on.dtype), terms)),
    "Min": ("iuf", 0, lambda on, *terms: functools.reduce(lambda a, b: smaller(a, b, on.dtype), terms)),
    "Mod": ("iu", 2, _modulo),
    "Mul": ("iuf", 2, lambda on, a, b: a * b),
    "Neg": ("if", 1, lambda on, x: -x),
    "OneHot": ("iuf", 5, _one_hot),
    "Relu": ("i", 1, lambda on, x: x.at_least(0)),
    "Remainder": ("iu", 2, lambda on, a, b: _truncated(on, a, b)[1]),
    "Sign": ("iu", 1, lambda on, x: _is_negative(on, x).select(-1, x.differs(0).to(x.element))),
    "Sub": ("iuf", 2, lambda on, a, b: a - b),
    "Sum": ("iuf", 0, lambda on, *terms: functools.reduce(Term.__add__, terms)),
    "Where": ("b", 3, lambda on, condition, a, b: condition.select(a, b)),
}
EXACT_OPERATORS = frozenset(_OPERATIONS) - {"OneHot", "Remainder"}
_DIVISIONS = ("Div", "Mod", "Remainder")


def apply_exactly(code: Code, name: str, type_names: tuple[str, ...]) -> None:
    """The last type is the result's. Along a row, each operand is dense or else one number."""
    block, dtypes = Block.parameters(code), [np.dtype(type_name) for type_name in type_names]
    (*operands, result), _ = read_table(code, block, len(dtypes), Arguments)
    operation = functools.partial(_OPERATIONS[name][2], _Typed(code, dtypes[0], dtypes[-1]))
    sources = list(zip(operands, dtypes, strict=False))
    has_vectors = name not in _DIVISIONS or dtypes[0].kind == "f"
    first, end = block.first_column, block.first_column + block.columns
    rest = first + (block.columns & -code.lanes) if has_vectors else first
    for row in code.range(block.first_row, block.first_row + block.rows):
        for column in code.range(first, rest, code.lanes) if has_vectors else ():
            vectors = [code.variable(load(operand.at(row), dtype).splat(code.lanes)) for operand, dtype in sources]
            for vector, (operand, dtype) in zip(vectors, sources, strict=True):
                with code.when(operand.column_stride.differs(0)):
                    vector.set(load(operand.at(row, column), dtype, code.lanes))
            store(result.at(row, column), operation(*(vector.get() for vector in vectors)))
        for column in code.range(rest, end):
            numbers = (load(operand.at(row, column), dtype) for operand, dtype in sources)
            store(result.at(row, column), operation(*numbers))


class _Exact(Kernel):
    def _compile(self, store: Store, name: str, operands: Sequence[np.dtype], output: Value | None) -> None:
        self._output, self._dtype = required(output), number_type(output)
        kinds, count, _ = _OPERATIONS[name]
        if operands[0].kind not in kinds or count not in (0, len(operands)):
            raise NotApplicable(f"no kernel runs it on {len(operands)} operands of {operands[0]}")
        type_names = tuple(dtype.name for dtype in (*operands, self._dtype))
        self._walker = Walker(store, store.routine(apply_exactly, name, type_names))
        self._cycles = 12 if name in _DIVISIONS else len(type_names) / store.machine.lanes

    def _apply(self, planner: Planner, tensors: Sequence[Tensor]) -> Mapping[Value, Tensor]:
        shape = broadcast_shapes(*(tensor.shape for tensor in tensors))
        if 0 in shape:
            raise Declined("its result is empty")
        whole = next((item for item in tensors if item.shape == shape and 0 not in item.strides), None)
        order = sorted(whole.memory_order() if whole else range(len(shape)), key=lambda axis: shape[axis] > 1)
        output = planner.allocate(shape, self._dtype, order)
        tensors = [*(along_columns(planner, tensor, shape, order) for tensor in tensors), output]
        axes = merge_axes(output.transposed(order).shape, [tensor.transposed(order).strides for tensor in tensors])
        call = self._walker.call(tensors, axes, cycles_per_element=self._cycles)
        call.failure = "an integer is divided by zero"
        planner.call(call)
        return {self._output: output}


class ExactElementwise(_Exact):
    name = "exact elementwise"

    def __init__(self, node: Node, store: Store) -> None:
        op, self._inputs = node.op, list(node.inputs)
        if op.attributes.get("broadcast"):
            raise NotApplicable(f"{node.name} broadcasts by the rules before opset 7")
        first = number_type(input_at(node, 0))
        if op.type == "Clip" and first.kind in "iu":
            limits = enumerate((np.iinfo(first).min, np.iinfo(first).max), 1)
            self._inputs[1:] = [input_at(node, at) or Value("", first, (), np.array(end, first)) for at, end in limits]
        dtypes, result = [number_type(value) for value in self._inputs], number_type(node.outputs[0])
        if len(set(dtypes[op.type == "Where" :])) != 1:
            raise Declined("its operands differ in type")
        if op.type == "Cast" and first.kind == "f" and result == np.uint64:
            raise Declined("it casts floats to uint64")
        self._compile(store, "Remainder" if op.attributes.get("fmod") else op.type, dtypes, node.outputs[0])
        self._has_bounds = op.type == "Clip"

    def plan(self, planner: Planner) -> Mapping[Value, Tensor]:
        tensors = [planner.tensor(required(value)) for value in self._inputs]
        if self._has_bounds and any(bound.shape for bound in tensors[1:]):
            raise Declined("its bounds are not scalars")
        return self._apply(planner, tensors)


class OneHot(_Exact):
    name = "one hot"

    def __init__(self, node: Node, store: Store) -> None:
        self._indices, self._depth, self._values = (required(input_at(node, at)) for at in range(3))
        self._axis, pair = node.op.attributes.get("axis", -1), [number_type(self._values)] * 2
        self._compile(store, "OneHot", [number_type(self._indices), _INT64, _INT64, *pair], node.outputs[0])

    def plan(self, planner: Planner) -> Mapping[Value, Tensor]:
        indices, values = planner.tensor(self._indices), planner.tensor(self._values)
        depth, rank = int(planner.known(self._depth).item()), len(indices.shape) + 1
        if depth < 1 or values.shape != (2,):
            raise ValueError("the depth is not positive, or there are not two values")
        axis, shape, strides = normalize_axis(self._axis, rank), indices.shape, indices.strides
        indices = indices.view((*shape[:axis], 1, *shape[axis:]), (*strides[:axis], 0, *strides[axis:]))
        positions = [planner.constant(along(np.arange(first, first + depth), axis, rank)) for first in (0, -depth)]
        return self._apply(planner, [indices, *positions, *(values.narrowed(0, at, 1) for at in range(2))])
