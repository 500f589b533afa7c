"""Narrows the declared shapes of a model's inputs."""

import operator
from collections.abc import Mapping, Sequence

import onnx_ir as ir

from graphweld.errors import GraphweldError
from graphweld.graph.copying import copy_model


def with_input_shapes(model: ir.Model, shapes: Mapping[str, Sequence[int | str | None]]) -> ir.Model:
    """A copy in which the inputs have the given sizes. A name renames a free axis, and None leaves it as it is."""
    if not isinstance(shapes, Mapping):
        raise GraphweldError(f"shapes must map input names to shapes, such as {{'x': (1, 128)}}, not {shapes!r}")
    model = copy_model(model)
    inputs = {value.name: value for value in model.graph.inputs}
    for name, shape in shapes.items():
        if name not in inputs:
            raise GraphweldError(f"shapes: there is no input {name}; the inputs are {', '.join(map(str, inputs))}")
        inputs[name].shape = _narrow(name, inputs[name].shape, shape)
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
