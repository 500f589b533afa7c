"""Narrows the declared shapes of a model's inputs."""

import operator
from collections.abc import Mapping, Sequence

import onnx_ir as ir

from graphweld.errors import GraphweldError
from graphweld.graph.axis_names import relies_on_names
from graphweld.graph.copying import copy_model
from graphweld.graph.inference import NOT_NAMES


def with_input_shapes(model: ir.Model, shapes: Mapping[str, Sequence[int | str | None]]) -> ir.Model:
    """A copy in which the inputs have the given sizes. A name renames a free axis, and None leaves it as it is.

    The size of a named axis holds in every input that has an axis of that name.
    """
    if not isinstance(shapes, Mapping):
        raise GraphweldError(f"shapes must map input names to shapes, such as {{'x': (1, 128)}}, not {shapes!r}")
    model = copy_model(model)
    inputs = {value.name: value for value in model.graph.inputs}
    axes = [axis for value in inputs.values() for axis in value.shape or () if isinstance(axis, ir.SymbolicDim)]
    shared = [axis for axis in axes if axis.value not in NOT_NAMES and axes.count(axis) > 1]
    bound = shared if relies_on_names(model) else []
    sizes: dict[object, tuple[int, str]] = {}
    for name, shape in shapes.items():
        if name not in inputs:
            raise GraphweldError(f"shapes: there is no input {name}; the inputs are {', '.join(map(str, inputs))}")
        declared = inputs[name].shape
        inputs[name].shape = narrowed = _narrow(name, declared, shape)
        for axis, size in zip(declared or (), narrowed, strict=False):
            if axis in bound and not isinstance(size, int) and size != axis:
                raise GraphweldError(
                    f"shapes: the model was rewritten for one size of the axis {axis}, so rename it in the original"
                )
            if isinstance(axis, ir.SymbolicDim) and axis.value not in NOT_NAMES and isinstance(size, int):
                first, owner = sizes.setdefault(axis, (size, name))
                if size != first:
                    raise GraphweldError(
                        f"shapes: the axis {axis} is {first} in the input {owner} but {size} in {name}"
                    )
    for value in inputs.values():
        if value.shape is not None:
            value.shape = ir.Shape(sizes[axis][0] if axis in sizes else axis for axis in value.shape)
    return model


def _narrow(name: str, declared: ir.Shape | None, shape: Sequence[int | str | None]) -> ir.Shape:
    try:
        sizes = [size if size is None or isinstance(size, str) else operator.index(size) for size in shape]
    except TypeError:
        raise GraphweldError(f"shapes: {shape!r} is not a shape for the input {name}") from None
    if isinstance(shape, str) or any(isinstance(size, int) and size < 0 for size in sizes):
        raise GraphweldError(f"shapes: {shape!r} is not a shape for the input {name}")
    if declared is None:
        return ir.Shape(sizes)
    fixed = [size if isinstance(size, int) and size >= 0 else None for size in declared]
    if len(fixed) != len(sizes) or any(
        old is not None and isinstance(new, int) and old != new for old, new in zip(fixed, sizes, strict=True)
    ):
        raise GraphweldError(f"shapes: the input {name} has the shape {declared}, which {tuple(shape)} does not fit")
    return ir.Shape(
        old if size is not None or new is None else new for old, size, new in zip(declared, fixed, sizes, strict=True)
    )
