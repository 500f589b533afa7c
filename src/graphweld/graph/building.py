"""Writes new nodes the way the model's operator set spells them."""

import contextlib
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from graphweld.graph.editing import Editor
from graphweld.graph.inference.facts import Shape
from graphweld.graph.plain import to_tensor
from graphweld.operators.sizes import Dim, Size, UnknownError, terms_of

# A float takes the type of the operator's first float operand. Integers, alone or in a list, are int64.
Operand = ir.Value | np.ndarray | float | Sequence[int] | None


class Builder:
    """Adds nodes after `anchor` and names them after it, or after `stem`. Each is inferred as it is added."""

    def __init__(self, editor: Editor, anchor: ir.Node, stem: str | None = None) -> None:
        assert anchor.graph is not None
        self.editor = editor
        self.anchor = anchor
        self.graph = anchor.graph
        self.opset = self.graph.opset_imports.setdefault("", editor.model.opset_imports.setdefault("", 13))
        self._stem = stem or anchor.name
        self._heir: ir.Node | None = None
        self._last = anchor
        self._made: set[ir.Value] = set()

    def finish(self, results: Sequence[ir.Value | None]) -> bool:
        """Replace the anchor. New results take the names of its outputs. Returns True, for a rule to return."""
        for old, new in zip(self.anchor.outputs, results, strict=False):
            if new is not None and new in self._made and old.name:
                self._made.remove(new)
                if (producer := new.producer()) is not None:
                    self.editor.take_over(old, new)
                    self._hand_down_name(producer)
                elif not old.is_graph_output():
                    new.name = old.name
        self.editor.replace(self.anchor, results, self._last)
        return True

    def shape(self, value: ir.Value | None) -> Shape:
        shape = None if value is None else self.editor.fact(value).shape
        if shape is None:
            raise UnknownError
        return shape

    def fixed_size(self, value: ir.Value | None, axis: int) -> int:
        size = self.shape(value)[axis]
        if not isinstance(size, int):
            raise UnknownError
        return size

    def dtype(self, value: ir.Value | None) -> ir.DataType:
        dtype = None if value is None else self.editor.fact(value).dtype
        if dtype is None:
            raise UnknownError
        return dtype

    def constant(self, data: np.ndarray | ir.TensorProtocol) -> ir.Value:
        tensor = to_tensor(np.asarray(data)) if isinstance(data, np.ndarray | np.generic) else data
        name = self.editor.value_names.fresh(f"{self._stem}/constant")
        shape = ir.Shape(tensor.shape.numpy())
        value = ir.Value(name=name, type=ir.TensorType(tensor.dtype), shape=shape, const_value=tensor)
        self.graph.register_initializer(value)
        self._made.add(value)
        return value

    def scalar(self, number: float, like: ir.Value | None) -> ir.Value:
        return self.constant(np.array(number, self.dtype(like).numpy()))

    def op(self, op_type: str, *operands: Operand, **attributes: Any) -> ir.Value:
        return self.ops(op_type, operands, 1, **attributes)[0]

    def ops(self, op_type: str, operands: Sequence[Operand], count: int, **attributes: Any) -> Sequence[ir.Value]:
        inputs = [self._value(operand, operands) for operand in operands]
        while inputs and inputs[-1] is None:
            inputs.pop()
        name = self.editor.node_names.fresh(f"{self._stem}/{op_type}")
        outputs = [ir.Value(name=self.editor.value_names.fresh(f"{name}_output")) for _ in range(count)]
        node = ir.Node("", op_type, inputs, ir.convenience.convert_attributes(attributes), outputs=outputs, name=name)
        self.graph.insert_after(self._last, node)
        self.editor.inference.visit(node)
        self._last = node
        self._made.update(outputs)
        return outputs

    def repeat(self, node: ir.Node, operands: Sequence[Operand]) -> Sequence[ir.Value]:
        """Apply a node's operator, with its attributes, to other operands."""
        outputs = self.ops(node.op_type, operands, len(node.outputs), **node.attributes)
        self._last.metadata_props.update(node.metadata_props)
        for old, new in zip(node.outputs, outputs, strict=True):
            new.name = old.name and new.name
        if node is self.anchor:
            self._hand_down_name(self._last)
        return outputs

    def cast(self, value: ir.Value, dtype: ir.DataType) -> ir.Value:
        return value if self.editor.fact(value).dtype == dtype else self.op("Cast", value, to=int(dtype))

    def transpose(self, value: ir.Value, order: Sequence[int]) -> ir.Value:
        return value if list(order) == sorted(order) else self.op("Transpose", value, perm=list(order))

    def reshape(self, value: ir.Value, target: Sequence[Dim | ir.Value]) -> ir.Value:
        """As in ONNX, 0 copies a size and -1 is what is left."""
        source = self.editor.fact(value).shape or ()
        kept = [isinstance(dim, Size) and source[axis : axis + 1] == (dim,) for axis, dim in enumerate(target)]
        copied = [0 if same else dim for same, dim in zip(kept, target, strict=True)]
        if self.opset >= 14 and not all(isinstance(dim, int) for dim in copied) and not {0, -1} & {*target}:
            # A computed size that turns out to be zero must not be taken for a copy.
            with contextlib.suppress(UnknownError):
                return self.op("Reshape", value, self.sizes(target), allowzero=1)
        return self.op("Reshape", value, self.sizes(copied))

    def unsqueeze(self, value: ir.Value, axes: Sequence[int]) -> ir.Value:
        return self._with_list("Unsqueeze", 13, value, "axes", axes)[0] if axes else value

    def squeeze(self, value: ir.Value, axes: Sequence[int]) -> ir.Value:
        return self._with_list("Squeeze", 13, value, "axes", axes)[0] if axes else value

    def split(self, value: ir.Value, sizes: Sequence[int], axis: int) -> Sequence[ir.Value]:
        return self._with_list("Split", 13, value, "split", sizes, len(sizes), axis=axis)

    def reduce(self, op_type: str, value: ir.Value, axes: Sequence[int], keep: bool = True) -> ir.Value:
        since = 13 if op_type == "ReduceSum" else 18
        return self._with_list(op_type, since, value, "axes", axes, keepdims=int(keep))[0]

    def slice(self, value: ir.Value, axis: int, start: int | ir.Value, end: int | ir.Value) -> ir.Value:
        if self.opset < 10:
            return self.op("Slice", value, starts=[start], ends=[end], axes=[axis])
        return self.op("Slice", value, self.sizes([start]), self.sizes([end]), [axis])

    def size(self, value: ir.Value, axis: int) -> ir.Value:
        """The size of an axis, as a vector of one element."""
        if self.opset >= 15:
            return self.op("Shape", value, start=axis, end=axis + 1 or None)
        return self.op("Gather", self.op("Shape", value), [axis])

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

    def _hand_down_name(self, heir: ir.Node) -> None:
        """Let one new node go by the anchor's name, so that reports and errors still show it."""
        if self._heir is None:
            self._heir, heir.name = heir, self.anchor.name

    def _computed_size(self, dim: Dim) -> ir.Value:
        known = {part: self.size(*origin) for part, origin in self.editor.origins(dim, self.graph).items()}
        if dim in known:
            return known[dim]
        products = []
        for monomial, coefficient in terms_of(dim).items():
            factors = [known[Size({(factor,): 1})] for factor in monomial]
            if coefficient != 1 or not factors:
                factors.append(self.sizes([coefficient]))
            products.append(functools.reduce(functools.partial(self.op, "Mul"), factors))
        return functools.reduce(functools.partial(self.op, "Add"), products)

    def _with_list(
        self, op_type: str, since: int, value: ir.Value, name: str, items: Sequence[int], count: int = 1, **rest: Any
    ) -> Sequence[ir.Value]:
        """The list is an input from operator set `since` on, and an attribute before."""
        if self.opset >= since:
            return self.ops(op_type, [value, list(items)], count, **rest)
        return self.ops(op_type, [value], count, **{name: list(items)}, **rest)

    def _value(self, operand: Operand, operands: Sequence[Operand]) -> ir.Value | None:
        if operand is None or isinstance(operand, ir.Value):
            return operand
        if isinstance(operand, float):
            values = [value for value in operands if isinstance(value, ir.Value)]
            return self.scalar(operand, next((item for item in values if self.dtype(item).is_floating_point()), None))
        return self.constant(operand if isinstance(operand, np.ndarray) else np.array(operand, np.int64))
