"""Calls a native function as a kernel. docs/writing-kernels.md gives the same interface in C."""

import ctypes
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

import numpy as np
from numpy.typing import DTypeLike

from graphweld.errors import GraphweldError
from graphweld.kernels.arguments import Arguments, Function, Input, Integer, Table
from graphweld.kernels.kernel import Declined, Kernel, Planner, required
from graphweld.kernels.language import I32, I64, Code
from graphweld.kernels.nodes import Node, Value
from graphweld.kernels.store import Store
from graphweld.kernels.tensors import Shape, Tensor
from graphweld.operators.dtypes import element_type_of

ABI_VERSION = 1
_FAILURE = "the native function returned status {status}"
# What the function costs is unknown. Counting it as small lets independent ones share a stage.
_MOST_CYCLES, _CYCLES_PER_ELEMENT = 50_000, 8
# Stands for a free axis, when `outputs` is tried before any input has been seen.
_ANY_SIZE = 8

# The base class of every ctypes function.
FunctionPointer: Any = ctypes.CFUNCTYPE(None).__base__


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("rank", ctypes.c_int32),
        ("type", ctypes.c_int32),
    )


_Tensors = ctypes.POINTER(_Tensor)
_Signature = ctypes.CFUNCTYPE(ctypes.c_int32, _Tensors, ctypes.c_int32, _Tensors, ctypes.c_int32, ctypes.c_void_p)


class NativeKernel:
    """A kernel in native code, given as a ctypes function or an address. It runs with the GIL released.

    `outputs` takes the input arrays and returns a (shape, dtype) for each output. By default there is one, like the
    first input. `context` is an array whose address the function gets, for attributes or packed weights.
    """

    def __init__(
        self,
        function: Any,
        outputs: Callable[..., Sequence[tuple[Sequence[int], DTypeLike]]] | None = None,
        context: np.ndarray | None = None,
        abi: int = ABI_VERSION,
    ) -> None:
        if abi != ABI_VERSION:
            raise GraphweldError(f"this graphweld calls native kernels of ABI version {ABI_VERSION}, not {abi!r}")
        address = function
        if isinstance(function, FunctionPointer | ctypes.c_void_p):
            address = ctypes.cast(function, ctypes.c_void_p).value
        if type(address) is not int or address <= 0:
            raise GraphweldError(f"a native kernel needs a ctypes function or its address, not {function!r}")
        # A ctypes callback's code lives only as long as its object.
        self._keep_alive = function
        self._address, self._function = address, _Signature(address)
        self._outputs = outputs or (lambda first, *_: [(first.shape, first.dtype)])
        self._context = None if context is None else np.ascontiguousarray(context)

    def __call__(self, *arrays: np.ndarray) -> list[np.ndarray]:
        inputs = [np.require(array, requirements=["C", "A"]) for array in arrays]
        outputs = [np.empty(shape, dtype) for shape, dtype in self._outputs(*inputs)]
        context = None if self._context is None else self._context.ctypes.data
        status = self._function(_describe(inputs), len(inputs), _describe(outputs), len(outputs), context)
        if status != 0:
            raise GraphweldError(_FAILURE.format(status=status))
        return outputs


def _describe(arrays: list[np.ndarray]) -> ctypes.Array[_Tensor]:
    tensors = (_Tensor * len(arrays))()
    for tensor, array in zip(tensors, arrays, strict=True):
        tensor.data = array.ctypes.data
        tensor.shape = (ctypes.c_int64 * array.ndim)(*array.shape)
        tensor.rank = array.ndim
        tensor.type = _type_number(array.dtype)
    return tensors


def _type_number(dtype: np.dtype) -> int:
    if dtype.kind in "OSU":
        raise GraphweldError("a native kernel cannot take or return strings")
    return element_type_of(dtype)


class _Outline:
    """An input as `outputs` sees it in a plan: the shape and type of an array, and no contents."""

    def __init__(self, shape: Shape, dtype: np.dtype) -> None:
        self.shape, self.dtype, self.ndim, self.itemsize = shape, dtype, len(shape), dtype.itemsize
        self.size = int(np.prod(shape))

    def __len__(self) -> int:
        return self.shape[0]

    def _refuse(self, *arguments: object, **keywords: object) -> NoReturn:
        raise TypeError("it reads the contents of an input")

    __array__ = __bool__ = __eq__ = __getattr__ = __getitem__ = _refuse


class _Forward(Arguments):
    function: Function
    inputs: Table
    input_count: Integer
    outputs: Table
    output_count: Integer
    context: Input


def forward(code: Code) -> None:
    job, _, _ = code.task(_Forward)
    status = code.call(job.function, job.inputs, job.input_count, job.outputs, job.output_count, job.context)
    code.leave(status.to(I32).to(I64))


class NativeCall(Kernel):
    """A `NativeKernel` as one call of a table. It declines if only the data can tell the shapes of the outputs."""

    takes_any_inputs = True

    def __init__(self, node: Node, store: Store, native: NativeKernel) -> None:
        self._inputs, self._outputs = [*map(required, node.inputs)], node.outputs
        self._native, self._forward = native, store.routine(forward)
        try:
            shapes: list[Any] = [value.shape for value in self._inputs]
            self._shapes([tuple(size if type(size) is int else _ANY_SIZE for size in shape) for shape in shapes])
        except Exception as error:
            raise Declined(f"the shapes of its outputs cannot be planned: {error}") from error

    def plan(self, planner: Planner) -> Mapping[Value, Tensor]:
        inputs, context = [planner.dense(value) for value in self._inputs], self._native._context
        shapes = self._shapes([tuple(map(int, tensor.shape)) for tensor in inputs])
        if len(shapes) != len(self._outputs):
            raise GraphweldError(f"it describes {len(shapes)} results for {len(self._outputs)} outputs")
        outputs = [planner.allocate(shape, dtype) for shape, dtype in shapes]
        job = _Forward(
            function=self._native._address,
            inputs=_descriptors(planner, inputs),
            input_count=len(inputs),
            outputs=_descriptors(planner, outputs),
            output_count=len(outputs),
            context=None if context is None else Tensor.of_constant(context),
        )
        cycles = min(_CYCLES_PER_ELEMENT * sum(tensor.size for tensor in (*inputs, *outputs)), _MOST_CYCLES)
        planner.call(job.call(self._forward, cycles=cycles, failure=_FAILURE, writes=outputs))
        return {value: tensor for value, tensor in zip(self._outputs, outputs, strict=True) if value is not None}

    def _shapes(self, shapes: Sequence[Shape]) -> list[tuple[Shape, np.dtype]]:
        operands = [
            _Outline(shape, np.dtype(value.dtype)) if value.constant is None else value.constant
            for value, shape in zip(self._inputs, shapes, strict=True)
        ]
        # Broadcasting reads a shape as `np.empty` does, and refuses a negative size.
        return [(np.broadcast_shapes(shape), np.dtype(dtype)) for shape, dtype in self._native._outputs(*operands)]


def _descriptors(planner: Planner, tensors: Sequence[Tensor]) -> list[int | Tensor]:
    """Three words for each, laid out as `_Tensor`."""
    words: list[int | Tensor] = []
    for tensor in tensors:
        shape = planner.constant(np.array([*tensor.shape, 0], np.int64))
        words += tensor, shape, len(tensor.shape) | _type_number(tensor.dtype) << 32
    return words
