"""Seeded inputs that a model can make sense of: token ids within its vocabulary, masks of ones."""

import math
import re
from collections.abc import Mapping, Sequence

import numpy as np
import onnx_ir as ir

from graphweld.errors import GraphweldError
from graphweld.graph.copying import copy_model
from graphweld.graph.inference import NOT_NAMES
from graphweld.graph.opening import open_groups
from graphweld.graph.queries import input_at
from graphweld.graph.shapes import infer_shapes
from graphweld.operators.kinds import views

_LARGEST_SAMPLE = 2**30  # elements
_LENGTH = 16
_IMAGE_SIDE = 224
_AUDIO_LENGTH = 4000  # speech models stride over some hundreds of samples at a time
_KEEPS_VALUES = {"Cast", "Gather", "Identity", *views()}


def required_inputs(model: ir.Model) -> list[ir.Value]:
    return [value for value in model.graph.inputs if value.name not in model.graph.initializers]


def sample_feeds(
    model: ir.Model, shapes: Mapping[str, Sequence[int]] | None = None, seed: int = 0
) -> dict[str, np.ndarray]:
    """An array for each required input. A size given for one input holds wherever its axis has the same name."""
    shapes = shapes or {}
    if model.functions:  # what an input is for shows only in the operators that read it
        open_groups(model := copy_model(model))
    inputs = required_inputs(model)
    sizes = _head_sizes(model, inputs) | _given_sizes(inputs, shapes)
    decoding = any("past" in str(value.shape) for value in inputs)
    random = np.random.default_rng(seed)
    feeds = {}
    for value in inputs:
        name = str(value.name)
        if not isinstance(value.type, ir.TensorType):
            raise GraphweldError(f"cannot make up data for the input {name}, which is not declared as a tensor")
        shape = tuple(shapes[name]) if name in shapes else _choose_shape(value, sizes, decoding)
        if math.prod(size or 1 for size in shape) > _LARGEST_SAMPLE:
            raise GraphweldError(f"the input {name} of shape {shape} is too large to make up data for")
        feeds[name] = np.asarray(_choose_values(value, shape, random)).astype(value.type.dtype.numpy())
    return feeds


def _fixed(size: int | ir.SymbolicDim) -> bool:
    return isinstance(size, int) and size >= 0


def _axis_name(size: int | ir.SymbolicDim) -> str:
    return "" if isinstance(size, int) or size.value in NOT_NAMES else str(size.value)


def _given_sizes(inputs: list[ir.Value], shapes: Mapping[str, Sequence[int]]) -> dict[str, int]:
    declared = {value.name: value.shape for value in inputs}
    sizes = {}
    for name, shape in shapes.items():
        if name not in declared:
            raise GraphweldError(f"--shape: there is no input {name}; the inputs are {', '.join(map(str, declared))}")
        if (axes := declared[name]) is None:
            continue
        if len(axes) != len(shape) or any(_fixed(a) and a != size for a, size in zip(axes, shape, strict=True)):
            raise GraphweldError(f"--shape: the input {name} has the shape {axes}, which {tuple(shape)} does not fit")
        sizes.update({_axis_name(axis): size for axis, size in zip(axes, shape, strict=True) if _axis_name(axis)})
    return sizes


def _head_sizes(model: ir.Model, inputs: list[ir.Value]) -> dict[str, int]:
    """Some decoders leave the width of their cached heads free, although the queries fix it."""
    readers = {
        node.name: _axis_name(value.shape[-1])
        for value in inputs
        for node, position in value.uses()
        if node.op_type == "GroupQueryAttention" and position in (3, 4) and value.shape and _axis_name(value.shape[-1])
    }
    if not readers:
        return {}
    infer_shapes(model := copy_model(model))
    sizes = {}
    for node in model.graph:
        query = input_at(node, 0) if node.name in readers else None
        if query is not None and query.shape and isinstance(width := query.shape[-1], int):
            packed = 2 * node.attributes.get_int("kv_num_heads", 0) if input_at(node, 1) is None else 0
            sizes[readers[node.name]] = width // (node.attributes.get_int("num_heads", 0) + packed or 1)
    return sizes


def _choose_shape(value: ir.Value, sizes: dict[str, int], decoding: bool) -> tuple[int, ...]:
    if value.shape is None:
        raise GraphweldError(f"the input {value.name} has no declared shape; give one with --shape {value.name}=SIZES")
    shape = []
    for position, axis in enumerate(value.shape):
        name = _axis_name(axis)
        size = int(str(axis)) if _fixed(axis) else _free_size(value, position, name.lower(), sizes, decoding)
        shape.append(sizes.setdefault(name, size) if name else size)
    return tuple(shape)


def _free_size(value: ir.Value, position: int, name: str, sizes: dict[str, int], decoding: bool) -> int:
    assert value.shape is not None
    if "+" in name:  # such as "past_sequence_length + 1"
        terms = [term.strip() for term in name.split("+")]
        return sum(
            int(term) if term.isdecimal() else sizes.get(term) or _free_size(value, position, term, sizes, decoding)
            for term in terms
        )
    if "batch" in name or (position == 0 and len(value.shape) > 1 and "seq" not in name):
        return 1
    if decoding:  # one new token after the cached ones
        return _LENGTH + 1 if "total" in name else _LENGTH if "past" in name or "encoder" in name else 1
    conv = next((node for node, at in _readers(value) if node.op_type == "Conv" and at == 0), None)
    if conv is not None and position == 1 and conv.inputs[0] is value:
        filters = input_at(conv, 1)
        if filters is not None and filters.shape is not None and filters.shape.is_static() and len(filters.shape) > 1:
            return filters.shape.numpy()[1] * conv.attributes.get_int("group", 1)
    if "channel" in name:
        return 3
    if len(value.shape) == 4 and (conv is not None or re.search("height|width", name)):
        return 3 if position == 1 and value.shape[3] not in (1, 3) else _IMAGE_SIDE
    return _AUDIO_LENGTH if conv is not None and len(value.shape) < 4 else _LENGTH


def _readers(value: ir.Value) -> list[tuple[ir.Node, int]]:
    """Who reads the input's values, looking through operators that only move them."""
    readers, pending = [], [value]
    while pending:
        for node, position in pending.pop().uses():
            if position == 0 and node.op_type in _KEEPS_VALUES:
                pending += node.outputs
            else:
                readers.append((node, position))
    return readers


def _table_size(value: ir.Value) -> int | None:
    """The rows of the smallest table that the input indexes."""
    sizes = []
    for node, position in _readers(value):
        if node.op_type == "Gather" and position == 1 and (table := node.inputs[0]) is not None:
            axis = node.attributes.get_int("axis", 0)
            if table.shape is not None and -len(table.shape) <= axis < len(table.shape):
                sizes.append(table.shape[axis])
    return min((size for size in sizes if isinstance(size, int) and size > 0), default=None)


def _choose_values(value: ir.Value, shape: tuple[int, ...], random: np.random.Generator) -> np.ndarray:
    assert value.dtype is not None
    name = str(value.name).lower()
    if value.dtype == ir.DataType.STRING:
        return random.choice(["graph", "weld", "node"], shape)
    if "mask" in name or value.dtype == ir.DataType.BOOL:
        return np.ones(shape)
    rows = _table_size(value)
    if rows is None and not value.dtype.is_integer():
        return random.standard_normal(shape, np.float32)
    if "token_type" in name or "segment" in name:
        return np.zeros(shape)
    if "position" in name and shape:
        return np.broadcast_to(np.arange(shape[-1]) % (rows or shape[-1] or 1), shape)
    if rows is not None:
        return random.integers(0, min(rows, int(value.dtype.max) + 1), shape)
    if value.dtype.bitwidth == 8 and len(shape) > 2:  # pixels
        return random.integers(0, int(value.dtype.max) + 1, shape)
    return np.ones(shape)  # a safe count, length, divisor and index
