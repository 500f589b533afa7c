"""One attempt to translate a symbol. It follows the types and shapes of its nodes, and refuses those that misfit."""

from __future__ import annotations

import contextlib
import itertools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from graphweld.formats.mxnet.fitting import describe, factor_of, may_divide, may_equal
from graphweld.formats.mxnet.tensor import Misfit, Tensor
from graphweld.graph.building import Builder
from graphweld.graph.inference.facts import Fact
from graphweld.operators.sizes import Dim, Size, exact_quotient, product, symbol, symbols_of

OPSET = 21
_SMALL = 64  # elements; constants up to this size are shared, and shown to ONNX's shape inference
_VIEWS = frozenset({"Expand", "Reshape", "Slice", "Squeeze", "Tile", "Transpose", "Unsqueeze"})
_SIZE_ARITHMETIC: dict[str, Callable[[int, int], int]] = {
    "Add": operator.add,
    "Sub": operator.sub,
    "Div": operator.floordiv,
    "Mod": operator.mod,
    "Min": min,
    "Max": max,
}

Shape = Sequence[Dim | None]  # None asks for a new unknown


class Translation:
    def __init__(self, numpy_shapes: bool, adjustable: frozenset[str]) -> None:
        self.numpy_shapes = numpy_shapes
        self._adjustable = adjustable  # the inputs whose rank may be raised to suit a preference
        self._build = Builder(OPSET, self)  # of the graph being built, which may be a loop's body
        self.tensors: dict[ir.Value, Tensor] = {}
        self.label = ""  # the name of the MXNet node being translated
        self.outputs_by_name: dict[str, Tensor] = {}  # as MXNet's get_internals() has them
        self.equal_sizes: list[tuple[Size, Size]] = []  # unknowns that the graph requires to be equal
        self._depth = 0
        self._small_constants: dict[tuple[Any, ...], Tensor] = {}
        self._sizes_by_name: dict[str, Dim] = {}
        self._input_symbols: set[Size] = set()
        self._sources: dict[Dim, tuple[Tensor, int | None]] = {}  # a tensor and its axis, or the size itself
        self._size_tensors: dict[Dim, Tensor] = {}
        self._numbers = itertools.count()

    @property
    def nodes(self) -> list[ir.Node]:
        return self._build.nodes

    def fact(self, value: ir.Value) -> Fact:
        tensor = self.tensors[value]
        return Fact(ir.DataType.from_numpy(tensor.dtype), tensor.shape)

    def add(self, node: ir.Node) -> None:
        """There is nothing to infer: `emit` is told the types."""

    def input(self, name: str, dtype: np.dtype, shape: Shape) -> Tensor:
        tensor = self.track(ir.Value(name=name), dtype, shape, frozenset([name]))
        self._input_symbols.update(part for size in tensor.shape for part in symbols_of(size))
        return tensor

    def track(self, value: ir.Value, dtype: np.dtype, shape: Shape, inputs: frozenset[str]) -> Tensor:
        sizes = tuple(self.unknown() if size is None else size for size in shape)
        tensor = self.tensors[value] = Tensor(self, value, dtype, sizes, inputs, is_data=bool(inputs))
        for axis, size in enumerate(sizes):
            if not isinstance(size, int):
                self._sources.setdefault(size, (tensor, axis))
                self._sizes_by_name[repr(size)] = size
        return tensor

    def constant(self, contents: Any, dtype: Any = None, name: str | None = None) -> Tensor:
        with np.errstate(all="ignore"):
            array = np.asarray(contents) if dtype is None else np.asarray(contents).astype(dtype)
        key = (array.dtype, array.shape, array.tobytes()) if name is None and array.size <= _SMALL else None
        if key in self._small_constants:
            return self._small_constants[key]
        tensor = self.track(ir.Value(name=name), array.dtype, array.shape, frozenset())
        tensor.array = array
        if key:
            self._small_constants[key] = tensor
        return tensor

    def full(self, shape: Sequence[Dim], fill: float, dtype: np.dtype) -> Tensor:
        value = onnx.numpy_helper.from_array(np.array([fill]).astype(dtype))
        tensor = self.op("ConstantOfShape", list(shape), value=value, shape=shape)
        tensor.fill = fill
        return tensor

    def arange(self, count: Dim, dtype: Any = np.int64) -> Tensor:
        limit = self.size_tensor(count).reshape([])
        return self.op("Range", 0, limit, 1, shape=[count]).cast(dtype)

    def concat(self, tensors: Sequence[Tensor], axis: int) -> Tensor:
        if len(tensors) == 1:
            return tensors[0]
        joined = self.op("Concat", *tensors, axis=tensors[0].axis(axis))
        arrays = [tensor.foldable for tensor in tensors if tensor.foldable is not None]
        return self.constant(np.concatenate(arrays, axis)) if len(arrays) == len(tensors) else joined

    def op(self, op_type: str, *operands: Any, shape: Shape | None = None, **attributes: Any) -> Tensor:
        """Add a node. A number among the operands takes the first tensor's type, and a list of sizes is a vector."""
        first = operands[0]
        if op_type in _VIEWS and first.truth is not None:
            # Masks stay boolean until they are used as numbers, which they seldom are.
            return self.op(op_type, first.truth, *operands[1:], shape=shape, **attributes).cast(first.dtype)
        return self.ops(op_type, operands, [shape], **attributes)[0]

    def ops(
        self, op_type: str, operands: Sequence[Any], shapes: Sequence[Shape | None], **attributes: Any
    ) -> list[Tensor]:
        """Add a node with an output for each of `shapes`. Where one is None, ONNX infers it."""
        inputs = [self._operand(operand, operands) for operand in operands]
        while inputs[-1] is None:
            inputs.pop()
        names = ["" if tensor is None else f"i{index}" for index, tensor in enumerate(inputs)]
        proto = onnx.helper.make_node(op_type, names, [f"o{index}" for index in range(len(shapes))], **attributes)
        inferred = _infer(proto, {name: tensor for name, tensor in zip(names, inputs, strict=True) if tensor})
        types = []
        for name, shape in zip(proto.output, shapes, strict=True):
            found = inferred[name].tensor_type
            if shape is None and not found.HasField("shape"):
                raise ValueError(f"the rank of its {op_type} cannot be told")
            sizes = [self._size_of(dim) for dim in found.shape.dim] if shape is None else shape
            if any(isinstance(size, int) and size < 0 for size in sizes):
                raise ValueError("its operands are too small for it")
            types.append((ir.DataType(found.elem_type).numpy(), sizes))
        return self.emit(op_type, inputs, [ir.serde.deserialize_attribute(each) for each in proto.attribute], types)

    def emit(
        self,
        op_type: str,
        inputs: Sequence[Tensor | None],
        attributes: Sequence[ir.Attr],
        types: Sequence[tuple[np.dtype, Shape]],
    ) -> list[Tensor]:
        if any(tensor.of_length for tensor in inputs if tensor):
            raise ValueError("only an element-wise operator can give a length to an arange with infer_range=True")
        values = [None if tensor is None else tensor.value for tensor in inputs]
        given: dict[str, Any] = {attribute.name: attribute for attribute in attributes}
        results = self._build.ops(op_type, values, len(types), name=f"{self.label}/{op_type}", **given)
        behind = frozenset[str]().union(*(tensor.inputs for tensor in inputs if tensor))
        outputs = [self.track(value, *type_, behind) for value, type_ in zip(results, types, strict=True)]
        for output in outputs:
            output.is_data = op_type != "Shape" and any(tensor.is_data for tensor in inputs if tensor)
            output.has_blanks = not behind and any(tensor.has_blanks for tensor in inputs if tensor)
        return outputs

    def reshape(self, tensor: Tensor, wanted: list[Dim | None]) -> Tensor:
        total, stated = product(tensor.shape), product(size for size in wanted if size is not None)
        if not (may_divide if None in wanted else may_equal)(total, stated):
            shown = describe(-1 if size is None else size for size in wanted)
            raise Misfit(f"shape {describe(tensor.shape)} cannot become {shown}", tensor)
        shape = [exact_quotient(total, stated) if size is None else size for size in wanted]
        if tuple(shape) != tensor.shape and (earlier := tensor.made_by("Reshape")):
            tensor = earlier[0]
        if tuple(shape) == tensor.shape:
            return tensor
        if tensor.foldable is not None:
            if all(isinstance(size, int) for size in shape):
                return self.constant(tensor.foldable.reshape(shape), name=tensor.value.name)  # type: ignore[arg-type]
        elif 0 in shape:
            return self.op(
                "Reshape", tensor, [-1 if size is None else size for size in shape], shape=shape, allowzero=1
            )
        # A constant target is kinder to every runtime: 0 copies a size, and -1 stands for one more unknown.
        target: list[Dim | None] = list(shape)
        for axis, size in enumerate(shape):
            if isinstance(size, Size) and tensor.shape[axis : axis + 1] == (size,):
                target[axis] = 0
        left = [axis for axis, size in enumerate(target) if not isinstance(size, int)]
        if len(left) == 1:
            target[left[0]] = None
        return self.op("Reshape", tensor, [-1 if size is None else size for size in target], shape=shape)

    def unknown(self) -> Size:
        return symbol(f"s{next(self._numbers)}")

    def prefer_rank(self, tensor: Tensor, lowest: int) -> None:
        """MXNet would accept a lower rank, but nobody means it."""
        if tensor.rank < lowest and tensor.inputs & self._adjustable:
            raise Misfit(f"an operand of shape {describe(tensor.shape)} should have rank {lowest}", tensor)

    def note_equal(self, first: Dim, second: Dim) -> None:
        match symbols_of(first), symbols_of(second):
            case [one], [other] if factor_of(first) == factor_of(second) and not self._depth:
                self.equal_sizes.append((one, other))

    def note_output(self, name: str, tensor: Tensor) -> None:
        if not self._depth:
            self.outputs_by_name.setdefault(name, tensor)

    def is_known_here(self, size: Dim) -> bool:
        return size in self._sources or all(part in self._sources for part in symbols_of(size))

    def read_sizes_from(self, tensor: Tensor) -> None:
        """Take unknown sizes from `tensor` from now on, so that no Shape node pins a value inside a fusion."""
        if not tensor.made_by("Mul"):  # GluonCV passes `x * 0` where only the shape of x is wanted
            for axis, size in enumerate(tensor.shape):
                if not self._input_symbols.issuperset(symbols_of(size)):
                    self._sources[size] = (tensor, axis)

    def size_tensor(self, size: Dim) -> Tensor:
        """The size as an int64 vector of one element."""
        if isinstance(size, int):
            return self.constant([size], np.int64)
        if size not in self._size_tensors:
            parts = symbols_of(size)
            is_simple = parts == [size]
            if not is_simple and (size not in self._sources or self._input_symbols.issuperset(parts)):
                tensor = self.size_tensor(parts[0])
                for part in parts[1:]:
                    tensor = tensor * self.size_tensor(part)
                tensor = tensor if factor_of(size) == 1 else tensor * factor_of(size)
            else:
                tensor, axis = self._sources[size]
                tensor = tensor if axis is None else tensor.apply("Shape", start=axis, end=axis + 1)
            self._size_tensors[size] = tensor
        return self._size_tensors[size]

    def size_scalar(self, size: Dim, dtype: Any) -> Tensor:
        return self.size_tensor(size).reshape([]).cast(dtype)

    def size_from(self, tensor: Tensor) -> Dim:
        """The size that a tensor of one element holds."""
        size = self.unknown()
        self._sources[size] = (tensor.cast(np.int64).reshape([1]), None)
        return size

    def compute(self, op_type: str, first: Dim, second: Dim) -> Dim:
        if isinstance(first, int) and isinstance(second, int):
            return _SIZE_ARITHMETIC[op_type](first, second)
        if op_type in ("Add", "Sub") and second == 0:
            return first
        if op_type == "Add" and first == 0:
            return second
        return self.size_from(self.op(op_type, [first], [second]))

    def quotient(self, total: Dim, part: Dim, blamed: Tensor) -> Dim:
        """For a division that must be exact."""
        if not may_divide(total, part):
            raise Misfit(f"an axis of an operand of shape {describe(blamed.shape)} does not divide by {part}", blamed)
        exact = exact_quotient(total, part)
        return self.compute("Div", total, part) if exact is None else exact

    @contextlib.contextmanager
    def body(self) -> Iterator[list[ir.Node]]:
        """Collect nodes for a nested graph. Sizes found inside it are not visible afterwards."""
        outer = self._build, self._sources, self._size_tensors, self.label
        self._build, self._sources, self._size_tensors = (
            Builder(OPSET, self),
            dict(self._sources),
            dict(self._size_tensors),
        )
        self._depth += 1
        try:
            yield self.nodes
        finally:
            self._depth -= 1
            self._build, self._sources, self._size_tensors, self.label = outer

    def _operand(self, operand: Any, siblings: Sequence[Any]) -> Tensor | None:
        if operand is None or isinstance(operand, Tensor):
            return operand
        if not isinstance(operand, list | tuple):
            return self.constant(operand, next(each.dtype for each in siblings if isinstance(each, Tensor)))
        pieces: list[Tensor] = []
        for is_number, run in itertools.groupby(operand, lambda size: isinstance(size, int)):
            sizes = list(run)
            pieces += [self.constant(np.array(sizes, np.int64))] if is_number else map(self.size_tensor, sizes)
        return self.concat(pieces or [self.constant([], np.int64)], 0)

    def _size_of(self, dim: onnx.TensorShapeProto.Dimension) -> Dim | None:
        return dim.dim_value if dim.HasField("dim_value") else self._sizes_by_name.get(dim.dim_param)


def _infer(node: onnx.NodeProto, inputs: dict[str, Tensor]) -> dict[str, onnx.TypeProto]:
    types, contents = {}, {}
    for name, tensor in inputs.items():
        dims = [size if isinstance(size, int) else repr(size) for size in tensor.shape]
        types[name] = onnx.helper.make_tensor_type_proto(ir.DataType.from_numpy(tensor.dtype), dims)
        if tensor.array is not None and tensor.array.size <= _SMALL:
            contents[name] = onnx.numpy_helper.from_array(tensor.array)
    try:
        schema = onnx.defs.get_schema(node.op_type, OPSET)
        return onnx.shape_inference.infer_node_outputs(schema, node, types, contents)
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError) as error:
        shown = ", ".join(f"{tensor.dtype} {describe(tensor.shape)}" for tensor in inputs.values())
        raise Misfit(f"{node.op_type} does not fit operands {shown}: {error}", *inputs.values()) from error
