"""Describes a convolution or a matrix product to oneDNN. The numbers are those of its C headers."""

import ctypes
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from graphweld.kernels.onednn.library import Handle, Library, Refused
from graphweld.kernels.tensors import Shape, dense_strides

# The roles of a primitive's arguments.
SOURCE, RESULT, WEIGHTS, BIAS, SCRATCHPAD = 1, 17, 33, 41, 80
SCALES, ZERO_POINT = 4096 | WEIGHTS, 8192 | SOURCE
_SECOND_SOURCE, _POST_OP = 2, 32768
# Post-ops.
RELU, ELU, LINEAR, TANH_GELU, CLIP, GELU, ROUND, ADD = 32, 34, 38, 43, 46, 49, 50, 0x1FFF0

_TYPES = {"bfloat16": 2, "float32": 3, "int32": 4, "int8": 5, "uint8": 6}
_WEIGHTS_TYPES = {"bfloat16": "bfloat16", "float32": "float32", "int8": "int8", "uint8": "int8"}
_ANY_LAYOUT, _INFERENCE, _USER_SCRATCHPAD, _STRICT_MATHS, _IN_ORDER = 1, 96, 1, 0, 1
_ALGORITHMS = {"convolution": 1, "deconvolution": 10}
_QUERY_NAME, _QUERY_WEIGHTS, _QUERY_SCRATCHPAD = 8, 131, 136
_QUERY_STRIDES, _QUERY_BLOCK_COUNT, _QUERY_BLOCK_SIZES, _QUERY_BLOCK_AXES = 14, 263, 264, 265
_Sizes = ctypes.c_int64 * 12


class PostOp(NamedTuple):
    """`ADD` reads a tensor of `dtype` that is laid out like the result."""

    algorithm: int
    alpha: float = 0.0
    beta: float = 0.0
    dtype: str = "float32"


class Problem(NamedTuple):
    """The source and the result are dense, with their axes in `order`.

    The source's zero point is taken off first. The sums then get a scale for each filter, the bias, and the post-ops.
    """

    operation: str  # convolution, deconvolution or matmul
    source: Shape
    weights: Shape
    result: Shape
    order: Shape
    window: tuple[Shape, ...]  # strides, gaps between taps, pads before, pads after
    has_bias: bool
    post_ops: tuple[PostOp, ...]
    threads: int
    source_type: str = "float32"
    result_type: str = "float32"
    has_zero_point: bool = False
    has_scales: bool = False

    @property
    def is_integer(self) -> bool:
        return _WEIGHTS_TYPES[self.source_type] == "int8"


class Layout:
    """How a tensor lies in memory."""

    def __init__(self, library: Library, handle: Handle, rank: int) -> None:
        self._library, self.handle, self._rank = library, handle, rank
        self.size: int = library.api.dnnl_memory_desc_get_size(handle)

    @classmethod
    def dense(
        cls, library: Library, shape: Shape, order: Sequence[int] | None = None, dtype: str = "float32"
    ) -> "Layout":
        sizes, strides = _Sizes(*shape), _Sizes(*dense_strides(shape, 1, order))
        handle = library.create(
            "memory_desc", "memory_desc_create_with_strides", len(shape), sizes, _TYPES[dtype], strides
        )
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
        source = Layout.dense(library, problem.source, problem.order, problem.source_type)
        result = Layout.dense(library, problem.result, problem.order, problem.result_type)
        addends = [
            Layout.dense(library, problem.result, problem.order, item.dtype)
            for item in problem.post_ops
            if item.algorithm == ADD
        ]
        weights_type = _TYPES[_WEIGHTS_TYPES[problem.source_type]]
        bias_shape = (1, problem.result[1]) if problem.operation == "matmul" else problem.result[1:2]
        bias, rank = Layout.dense(library, bias_shape) if problem.has_bias else None, len(problem.weights)
        any_layout = "memory_desc_create_with_tag", rank, _Sizes(*problem.weights), weights_type, _ANY_LAYOUT
        packed = weights.handle if weights else library.create("memory_desc", *any_layout)
        arguments: list[Any] = [source.handle, packed, bias and bias.handle, result.handle]
        name = problem.operation
        if name in _ALGORITHMS:
            arguments = [_INFERENCE, _ALGORITHMS[name], *arguments, *(_Sizes(*sizes) for sizes in problem.window)]
            name += "_forward"
        arguments.append(_attributes(library, problem, addends))
        with library.using_threads(problem.threads):
            self._handle = library.create("primitive_desc", f"{name}_primitive_desc_create", library.engine, *arguments)
        code = ctypes.c_char_p()
        library.call("primitive_desc_query", self._handle, _QUERY_NAME, 0, ctypes.byref(code))
        self.code = (code.value or b"").decode()
        if self.code.startswith("ref"):
            raise Refused("oneDNN has only its reference code for this layer")
        if problem.is_integer and may_saturate(self.code):
            raise Refused("without VNNI, oneDNN's sums of 8-bit products saturate")
        self.layouts = {SOURCE: source, WEIGHTS: self._queried(_QUERY_WEIGHTS, rank), RESULT: result}
        self.layouts[SCRATCHPAD] = self._queried(_QUERY_SCRATCHPAD, 1)
        if bias:
            self.layouts[BIAS] = bias
        if problem.has_scales:
            self.layouts[SCALES] = Layout.dense(library, problem.result[1:2])
        if problem.has_zero_point:
            self.layouts[ZERO_POINT] = Layout.dense(library, (1,), dtype="int32")
        self.layouts.update(zip(addend_roles(problem.post_ops), addends, strict=True))

    def primitive(self) -> Handle:
        with self._library.using_threads(self._threads):
            return self._library.create("primitive", "primitive_create", self._handle)

    def _queried(self, query: int, rank: int) -> Layout:
        borrowed = ctypes.c_void_p(self._library.api.dnnl_primitive_desc_query_md(self._handle, query, 0))
        return Layout(self._library, self._library.create("memory_desc", "memory_desc_clone", borrowed), rank)


def may_saturate(code: str) -> bool:
    """Goes by the code and not the CPU, since oneDNN may fall back on older instructions for some shapes."""
    return "vnni" not in code and "amx" not in code


def addend_roles(post_ops: Sequence[PostOp]) -> list[int]:
    return [_POST_OP * number | _SECOND_SOURCE for number, item in enumerate(post_ops, 1) if item.algorithm == ADD]


def _attributes(library: Library, problem: Problem, addends: Sequence[Layout]) -> Handle:
    attributes = library.create("primitive_attr", "primitive_attr_create")
    chain, layouts = library.create("post_ops", "post_ops_create"), iter(addends)
    for algorithm, alpha, beta, _ in problem.post_ops:
        if algorithm == ADD:
            library.call("post_ops_append_binary", chain, algorithm, next(layouts).handle)
        else:
            library.call("post_ops_append_eltwise", chain, algorithm, ctypes.c_float(alpha), ctypes.c_float(beta))
    if problem.has_scales:
        # A bit for each axis of the weights that runs over filters.
        axes = 0b10 if problem.operation == "matmul" else 0b11 if len(problem.weights) > len(problem.source) else 0b1
        library.call("primitive_attr_set_scales_mask", attributes, WEIGHTS, axes)
    if problem.has_zero_point:
        library.call("primitive_attr_set_zero_points_mask", attributes, SOURCE, 0)
    library.call("primitive_attr_set_post_ops", attributes, chain)
    library.call("primitive_attr_set_scratchpad_mode", attributes, _USER_SCRATCHPAD)
    library.call("primitive_attr_set_fpmath_mode", attributes, _STRICT_MATHS)
    return attributes


class _Argument(ctypes.Structure):
    _fields_ = (("role", ctypes.c_int), ("memory", ctypes.c_void_p))


def execute(
    library: Library, primitive: Handle, layouts: Mapping[int, Layout], arrays: Mapping[int, np.ndarray], threads: int
) -> None:
    """Run a primitive now. Both mappings go by role."""
    memories = {
        role: library.create("memory", "memory_create", layout.handle, library.engine, arrays[role].ctypes)
        for role, layout in layouts.items()
    }
    arguments = (_Argument * len(memories))(*(_Argument(role, memory.address) for role, memory in memories.items()))
    with library.using_threads(threads):
        stream = library.create("stream", "stream_create", library.engine, _IN_ORDER)
        library.call("primitive_execute", primitive, stream, len(arguments), arguments)


def reorder(library: Library, array: np.ndarray, layout: Layout, target: np.ndarray, threads: int) -> None:
    """Write the array into the bytes of `target`, in this layout and its type. Integers must fit int8."""
    order = sorted(range(array.ndim), key=lambda axis: -array.strides[axis])
    source = np.require(array.transpose(order), np.int8 if array.dtype.kind in "iu" else np.float32, ["C", "A"])
    plain = Layout.dense(library, array.shape, order, source.dtype.name)
    with library.using_threads(threads):
        ends = plain.handle, library.engine, layout.handle, library.engine
        description = library.create("primitive_desc", "reorder_primitive_desc_create", *ends, None)
        primitive = library.create("primitive", "primitive_create", description)
    execute(library, primitive, {SOURCE: plain, RESULT: layout}, {SOURCE: source, RESULT: target}, threads)
