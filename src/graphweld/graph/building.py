"""The one way to make nodes."""

import contextlib
import functools
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import numpy as np
import onnx.defs
import onnx_ir as ir

from graphweld.graph.annotations import Annotations, to_shape
from graphweld.graph.inference.facts import Fact
from graphweld.graph.lineage import note_copy
from graphweld.graph.plain import opset_of, to_tensor
from graphweld.graph.queries import constant_of
from graphweld.graph.spelling import formula_for, respell
from graphweld.operators.shapes import Shape
from graphweld.operators.sizes import Dim, Size, UnknownError, terms_of
from graphweld.operators.terms import Term
from graphweld.operators.versions import Feature

# A float takes the type of the operator's first float operand. Integers, alone or in a list, are int64.
Operand = ir.Value | Term | np.ndarray | float | Sequence[int] | None


class Facts(Protocol):
    """Where a builder learns types and shapes, and whom it tells of each new node."""

    def fact(self, value: ir.Value) -> Fact: ...

    def add(self, node: ir.Node) -> None: ...


class Builder:
    """Makes standard nodes, and infers the types and shapes of their results.

    Write each operator in its current form. It is spelled for the operator set of `like`, a node or a version.
    The nodes belong to no graph, so that `create_node` can return their results. `Editor.after` and `Editor.before`
    give a builder that adds them to a graph. A method that needs what is not known raises `UnknownError`.
    """

    def __init__(self, like: ir.Node | int, facts: Facts | None = None) -> None:
        self._opset = like if isinstance(like, int) else opset_of(like, "")
        self.nodes: list[ir.Node] = []
        self._facts = facts or Annotations()

    def op(
        self,
        op_type: str,
        *operands: Operand,
        name: str | None = None,
        sizes: Sequence[Dim | None] | None = None,
        **attributes: Any,
    ) -> ir.Value:
        """The result of a new node. `sizes` states its shape, where the caller knows more than inference."""
        result = self.ops(op_type, operands, 1, name=name, **attributes)[0]
        if sizes is not None:
            result.shape = to_shape(sizes)
        return result

    def ops(
        self, op_type: str, operands: Sequence[Operand], count: int, *, name: str | None = None, **attributes: Any
    ) -> Sequence[ir.Value]:
        """The results of a new node with `count` outputs. An attribute given as None is left out."""
        attributes = {key: given for key, given in attributes.items() if given is not None}
        formula = formula_for(op_type, attributes, self._opset, lambda: len(self.shape(self._value(operands[0], ()))))
        if formula is not None and count == 1:
            values = [self._value(operand, operands) for operand in operands]
            first = len(self.nodes)
            result = formula(*(value and self.term(value) for value in values), **attributes).value
            if name is not None:
                self._rename(next((new for new in self.nodes[first:] if new.op_type == op_type), self.nodes[-1]), name)
            return [result]
        return self._node(op_type, *respell(op_type, operands, attributes, self._opset), count, name).outputs

    def repeat(
        self,
        node: ir.Node,
        operands: Sequence[Operand] | None = None,
        *,
        sizes: Sequence[Dim | None] | None = None,
        **changes: Any,
    ) -> Sequence[ir.Value]:
        """Copy a node as it is written, with other operands or attributes."""
        operands = node.inputs if operands is None else operands
        copy = self._node(node.op_type, operands, {**node.attributes, **changes}, len(node.outputs), None, node)
        for old, new in zip(node.outputs, copy.outputs, strict=True):
            if old.name == "":  # an omitted output
                new.name = ""
        if sizes is not None:
            copy.outputs[0].shape = to_shape(sizes)
        return copy.outputs

    @property
    def opset(self) -> int:
        return self._opset

    def allows(self, feature: Feature) -> bool:
        return self._opset >= feature

    def term(self, value: ir.Value) -> Term:
        """The value with arithmetic operators, as in `(build.term(x) * 2 + 1).value`."""
        return Term(self, value)

    def constant(self, data: np.ndarray | ir.TensorProtocol, name: str | None = None) -> ir.Value:
        tensor = to_tensor(np.asarray(data)) if isinstance(data, np.ndarray | np.generic) else data
        name, shape = self._constant_name(name), ir.Shape(tensor.shape.numpy())
        value = ir.Value(name=name, type=ir.TensorType(tensor.dtype), shape=shape, const_value=tensor)
        self._place_constant(value)
        return value

    def scalar(self, number: float, like: ir.Value | None) -> ir.Value:
        return self.constant(np.asarray(number).astype(self.dtype(like).numpy()))

    def takes_indices(self, op_type: str, position: int) -> bool:
        """Whether this input of a standard operator is for indices, axes or sizes, whatever the type of the data."""
        inputs = onnx.defs.get_schema(op_type).inputs if onnx.defs.has(op_type) else []
        types = inputs[position].types if position < len(inputs) else set()
        return "tensor(int64)" in types and types <= {"tensor(int32)", "tensor(int64)"}

    def array_of(self, value: ir.Value | None) -> np.ndarray | None:
        """The contents of a constant."""
        return constant_of(value)

    def dtype(self, value: ir.Value | None) -> ir.DataType:
        dtype = None if value is None else self._facts.fact(value).dtype
        if dtype is None:
            raise UnknownError(f"the type of {value and value.name!r} is not known")
        return dtype

    def shape(self, value: ir.Value | None) -> Shape:
        shape = None if value is None else self._facts.fact(value).shape
        if shape is None:
            advice = "Give the model's inputs shapes, and keep it the same in each branch and on each trip of a loop"
            raise UnknownError(f"the rank of {value and value.name!r} is not known. {advice}")
        return shape

    def fixed_size(self, value: ir.Value | None, axis: int) -> int:
        size = self.shape(value)[axis]
        if not isinstance(size, int):
            raise UnknownError(f"axis {axis} of {value and value.name!r} has no fixed size")
        return size

    def cast(self, value: ir.Value, dtype: int) -> ir.Value:
        return value if self._facts.fact(value).dtype == dtype else self.op("Cast", value, to=int(dtype))

    def transpose(self, value: ir.Value, order: Sequence[int]) -> ir.Value:
        return value if list(order) == sorted(order) else self.op("Transpose", value, perm=list(order))

    def reshape(self, value: ir.Value, target: Sequence[Dim | ir.Value]) -> ir.Value:
        """As in ONNX, 0 copies a size and -1 is what is left."""
        source = self._facts.fact(value).shape or ()
        kept = [isinstance(dim, Size) and source[axis : axis + 1] == (dim,) for axis, dim in enumerate(target)]
        copied = [0 if same else dim for same, dim in zip(kept, target, strict=True)]
        if (
            self.allows(Feature.EMPTY_RESHAPE)
            and not all(isinstance(dim, int) for dim in copied)
            and not {0, -1} & {*target}
        ):
            # A computed size that turns out to be zero must not be taken for a copy.
            with contextlib.suppress(UnknownError):
                return self.op("Reshape", value, self.sizes(target), allowzero=1)
        return self.op("Reshape", value, self.sizes(copied))

    def unsqueeze(self, value: ir.Value, axes: Sequence[int]) -> ir.Value:
        return self.op("Unsqueeze", value, list(axes)) if axes else value

    def squeeze(self, value: ir.Value, axes: Sequence[int]) -> ir.Value:
        return self.op("Squeeze", value, list(axes)) if axes else value

    def split(self, value: ir.Value, sizes: Sequence[int], axis: int) -> Sequence[ir.Value]:
        return self.ops("Split", [value, list(sizes)], len(sizes), axis=axis)

    def reduce(self, op_type: str, value: ir.Value, axes: Sequence[int], keep: bool = True) -> ir.Value:
        return self.op(op_type, value, list(axes), keepdims=int(keep))

    def slice(self, value: ir.Value, axis: int, start: int | ir.Value, end: int | ir.Value) -> ir.Value:
        return self.op(
            "Slice", value, *([bound] if isinstance(bound, int) else bound for bound in (start, end)), [axis]
        )

    def size(self, value: ir.Value, axis: int) -> ir.Value:
        """The size of an axis, as a vector of one element."""
        return self.op("Shape", value, start=axis, end=axis + 1 or None)

    def positions(self, value: ir.Value, axis: int) -> ir.Value:
        """The indices along an axis."""
        return self.op("Range", 0, self.squeeze(self.size(value, axis), [0]), 1)

    def sizes(self, dims: Sequence[Dim | ir.Value]) -> ir.Value:
        """A vector of sizes. The symbolic ones are read off the first values that have them."""
        fixed = [dim for dim in dims if isinstance(dim, int)]
        if len(fixed) == len(dims):
            return self.constant(np.array(fixed, np.int64))
        pieces = [dim if isinstance(dim, ir.Value) else self._computed_size(dim) for dim in dims]
        return pieces[0] if len(pieces) == 1 else self.op("Concat", *pieces, axis=0)

    def _node(
        self,
        op_type: str,
        operands: Sequence[Operand],
        attributes: Mapping[str, Any],
        count: int,
        name: str | None,
        original: ir.Node | None = None,
    ) -> ir.Node:
        inputs = [self._value(operand, operands) for operand in operands]
        while inputs and inputs[-1] is None:
            inputs.pop()
        converted = ir.convenience.convert_attributes(attributes)
        domain, _, op_type = (original.domain, "", op_type) if original else op_type.rpartition("::")
        node = ir.Node(domain, op_type, inputs, converted, num_outputs=count, name=name)
        if original is not None:
            note_copy(original, node)
        self._place(node, original)
        self.nodes.append(node)
        self._facts.add(node)
        return node

    def _place(self, node: ir.Node, original: ir.Node | None) -> None:
        node.version = self._opset if original is None else opset_of(original)
        if original is not None:
            node.name = original.name

    def _rename(self, node: ir.Node, wish: str) -> None:
        node.name = wish

    def _constant_name(self, wish: str | None) -> str | None:
        return wish

    def _place_constant(self, value: ir.Value) -> None:
        """Whoever adds the nodes to a graph finds their constants among their inputs."""

    def _origins(self, dim: Dim) -> dict[Dim, tuple[ir.Value, int]]:
        raise UnknownError(f"no value is known to have the size {dim}. Read it with `size`")

    def _computed_size(self, dim: Dim) -> ir.Value:
        if isinstance(dim, int):
            return self.sizes([dim])
        known = {part: self.size(*origin) for part, origin in self._origins(dim).items()}
        if dim in known:
            return known[dim]
        products = []
        for monomial, coefficient in terms_of(dim).items():
            factors = [known[Size({(factor,): 1})] for factor in monomial]
            if coefficient != 1 or not factors:
                factors.append(self.sizes([coefficient]))
            products.append(functools.reduce(functools.partial(self.op, "Mul"), factors))
        return functools.reduce(functools.partial(self.op, "Add"), products)

    def _value(self, operand: Operand, operands: Sequence[Operand]) -> ir.Value | None:
        if isinstance(operand, Term):
            return operand.value
        if operand is None or isinstance(operand, ir.Value):
            return operand
        if isinstance(operand, float):
            values = [self._value(item, ()) for item in operands if isinstance(item, ir.Value | Term)]
            return self.scalar(operand, next((item for item in values if self.dtype(item).is_floating_point()), None))
        return self.constant(operand if isinstance(operand, np.ndarray | np.generic) else np.array(operand, np.int64))
