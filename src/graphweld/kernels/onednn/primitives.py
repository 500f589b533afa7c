"""Describes a convolution or a matrix product to oneDNN. The numbers are those of its C headers."""

import ctypes
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from graphweld.kernels.onednn.library import Handle, Library, Refused
from graphweld.kernels.tensors import Shape, dense_strides

# The roles of a primitive's arguments.
SOURCE, RESULT, WEIGHTS, BIAS, SCRATCHPAD = 1, 17, 33, 41, 80
_SECOND_SOURCE, _POST_OP = 2, 32768
# Post-ops.
RELU, ELU, ADD = 32, 34, 0x1FFF0

_FLOAT32, _ANY_LAYOUT, _INFERENCE, _USER_SCRATCHPAD, _STRICT_MATHS, _IN_ORDER = 3, 1, 96, 1, 0, 1
_ALGORITHMS = {"convolution": 1, "deconvolution": 10}
_QUERY_NAME, _QUERY_WEIGHTS, _QUERY_SCRATCHPAD = 8, 131, 136
_QUERY_STRIDES, _QUERY_BLOCK_COUNT, _QUERY_BLOCK_SIZES, _QUERY_BLOCK_AXES = 14, 263, 264, 265
_Sizes = ctypes.c_int64 * 12


class PostOp(NamedTuple):
    """`ADD` reads a tensor that is laid out like the result."""

    algorithm: int
    alpha: float = 0.0


class Problem(NamedTuple):
    """The source and the result are dense, with their axes in `order`."""

    operation: str  # convolution, deconvolution or matmul
    source: Shape
    weights: Shape
    result: Shape
    order: Shape
    window: tuple[Shape, ...]  # strides, gaps between taps, pads before, pads after
    has_bias: bool
    post_ops: tuple[PostOp, ...]
    threads: int


class Layout:
    """How a tensor lies in memory."""

    def __init__(self, library: Library, handle: Handle, rank: int) -> None:
        self._library, self.handle, self._rank = library, handle, rank
        self.size: int = library.api.dnnl_memory_desc_get_size(handle)

    @classmethod
    def dense(cls, library: Library, shape: Shape, order: Sequence[int] | None = None) -> "Layout":
        sizes, strides = _Sizes(*shape), _Sizes(*dense_strides(shape, 1, order))
        handle = library.create("memory_desc", "memory_desc_create_with_strides", len(shape), sizes, _FLOAT32, strides)
        return cls(library, handle, len(shape))

    def spelled(self) -> str:
        """Equal for equal layouts of one shape, in any process."""
        count, lists = ctypes.c_int(), []
        self._library.call("memory_desc_query", self.handle, _QUERY_BLOCK_COUNT, ctypes.byref(count))
        lengths = {_QUERY_STRIDES: self._rank, _QUERY_BLOCK_SIZES: count.value, _QUERY_BLOCK_AXES: count.value}
        for query, length in lengths.items():
            numbers = ctypes.POINTER(ctypes.c_int64)()
            self._library.call("memory_desc_query", self.handle, query, ctypes.byref(numbers))
            lists.append(numbers[:length])
        return f"{self.size} {lists}"


class Description:
    """oneDNN's choice of code for a problem. Without a layout for the weights, it chooses that too."""

    def __init__(self, library: Library, problem: Problem, weights: Layout | None = None) -> None:
        self._library, self._threads = library, problem.threads
        source, result = (Layout.dense(library, shape, problem.order) for shape in (problem.source, problem.result))
        bias_shape = (1, problem.result[1]) if problem.operation == "matmul" else problem.result[1:2]
        bias, rank = Layout.dense(library, bias_shape) if problem.has_bias else None, len(problem.weights)
        any_layout = "memory_desc_create_with_tag", rank, _Sizes(*problem.weights), _FLOAT32, _ANY_LAYOUT
        packed = weights.handle if weights else library.create("memory_desc", *any_layout)
        arguments: list[Any] = [source.handle, packed, bias and bias.handle, result.handle]
        name = problem.operation
        if name in _ALGORITHMS:
            arguments = [_INFERENCE, _ALGORITHMS[name], *arguments, *(_Sizes(*sizes) for sizes in problem.window)]
            name += "_forward"
        arguments.append(_attributes(library, problem.post_ops, result))
        with library.using_threads(problem.threads):
            self._handle = library.create("primitive_desc", f"{name}_primitive_desc_create", library.engine, *arguments)
        code = ctypes.c_char_p()
        library.call("primitive_desc_query", self._handle, _QUERY_NAME, 0, ctypes.byref(code))
        self.code = (code.value or b"").decode()
        if self.code.startswith("ref"):
            raise Refused("oneDNN has only its reference code for this layer")
        self.layouts = {SOURCE: source, WEIGHTS: self._queried(_QUERY_WEIGHTS, rank), RESULT: result}
        self.layouts[SCRATCHPAD] = self._queried(_QUERY_SCRATCHPAD, 1)
        if bias:
            self.layouts[BIAS] = bias
        self.layouts.update(dict.fromkeys(addend_roles(problem.post_ops), result))

    def primitive(self) -> Handle:
        with self._library.using_threads(self._threads):
            return self._library.create("primitive", "primitive_create", self._handle)

    def _queried(self, query: int, rank: int) -> Layout:
        borrowed = ctypes.c_void_p(self._library.api.dnnl_primitive_desc_query_md(self._handle, query, 0))
        return Layout(self._library, self._library.create("memory_desc", "memory_desc_clone", borrowed), rank)


def addend_roles(post_ops: Sequence[PostOp]) -> list[int]:
    return [_POST_OP * number | _SECOND_SOURCE for number, item in enumerate(post_ops, 1) if item.algorithm == ADD]


def _attributes(library: Library, post_ops: Sequence[PostOp], result: Layout) -> Handle:
    attributes = library.create("primitive_attr", "primitive_attr_create")
    chain = library.create("post_ops", "post_ops_create")
    for algorithm, alpha in post_ops:
        if algorithm == ADD:
            library.call("post_ops_append_binary", chain, algorithm, result.handle)
        else:
            library.call("post_ops_append_eltwise", chain, algorithm, ctypes.c_float(alpha), ctypes.c_float(0))
    library.call("primitive_attr_set_post_ops", attributes, chain)
    library.call("primitive_attr_set_scratchpad_mode", attributes, _USER_SCRATCHPAD)
    library.call("primitive_attr_set_fpmath_mode", attributes, _STRICT_MATHS)
    return attributes


class _Argument(ctypes.Structure):
    _fields_ = (("role", ctypes.c_int), ("memory", ctypes.c_void_p))


def reorder(library: Library, array: np.ndarray, layout: Layout, target: np.ndarray, threads: int) -> None:
    """Write the array into the bytes of `target`, in this layout."""
    order = sorted(range(array.ndim), key=lambda axis: -array.strides[axis])
    source, engine = np.require(array.transpose(order), np.float32, ["C", "A"]), library.engine
    plain = Layout.dense(library, array.shape, order)
    memories = [
        library.create("memory", "memory_create", item.handle, engine, ctypes.c_void_p(place.ctypes.data))
        for item, place in ((plain, source), (layout, target))
    ]
    arguments = (_Argument * 2)(_Argument(SOURCE, memories[0].address), _Argument(RESULT, memories[1].address))
    with library.using_threads(threads):
        ends = plain.handle, engine, layout.handle, engine
        description = library.create("primitive_desc", "reorder_primitive_desc_create", *ends, None)
        primitive = library.create("primitive", "primitive_create", description)
        stream = library.create("stream", "stream_create", engine, _IN_ORDER)
        library.call("primitive_execute", primitive, stream, len(arguments), arguments)
