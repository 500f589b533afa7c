"""Operators whose output is put together from copies of pieces of their inputs."""

import itertools
from collections.abc import Mapping, Sequence

import numpy as np

from graphweld.kernels.kernel import Declined, Kernel, Planner, input_at, required
from graphweld.kernels.nodes import Node, Value
from graphweld.kernels.store import Store
from graphweld.kernels.tensors import Tensor
from graphweld.operators.axes import integers, normalize_axes, normalize_axis


def _layout_of(tensors: Sequence[Tensor]) -> list[int] | None:
    """The order of axes of the largest input, so that channels-last activations stay so."""
    largest = max(tensors, key=lambda tensor: tensor.size)
    steps = [stride for size, stride in zip(largest.shape, largest.strides, strict=True) if size > 1]
    if 0 in steps or steps == sorted(steps, reverse=True):
        return None
    return sorted(largest.memory_order(), key=lambda axis: axis != 0)


class _Pieces(Kernel):
    def __init__(self, node: Node, store: Store) -> None:
        self._node, self._data, self._output = node, required(input_at(node, 0)), required(node.outputs[0])
        self.name, dtype = node.op.type.lower(), self._data.dtype
        if dtype is None or dtype.hasobject or dtype.itemsize > 8:
            raise Declined(f"{self._data.name} is {dtype or 'of unknown type'}")


class Concat(_Pieces):
    takes_empty_inputs = True  # as a decoder's cache is at first
    takes_half_caches = True

    def plan(self, planner: Planner) -> Mapping[Value, Tensor]:
        given = [planner.tensor(value) for value in map(required, self._node.inputs)]
        parts = [part for part in given if part.size]
        first = parts[0]
        axis = normalize_axis(self._node.op.attributes.get("axis", 1), len(first.shape))
        before, after = first.shape[:axis], first.shape[axis + 1 :]
        for part in given:
            if len(part.shape) <= axis or (part.shape[:axis], part.shape[axis + 1 :]) != (before, after):
                raise ValueError("the inputs do not fit")
        ends = list(itertools.accumulate(part.shape[axis] for part in parts))
        shape, dtype = (*before, ends[-1], *after), np.dtype(self._data.dtype)
        if any(value.dtype != dtype for value in map(required, self._node.inputs)):
            raise ValueError("the inputs differ in type")
        extended = planner.extend(self._data, shape)
        output = extended or planner.joined(self._output)

        def moves(whole: Tensor) -> list[tuple[Tensor, Tensor]]:
            places = [
                whole.narrowed(axis, end - part.shape[axis], part.shape[axis])
                for part, end in zip(parts, ends, strict=True)
            ]
            return [(part, place) for part, place in zip(parts, places, strict=True) if not part.coincides(place)]

        fits = output is not None and output.shape == shape and (output is extended or output.dtype == dtype)
        if output is None or not fits or any(part.buffer is output.buffer for part, _ in moves(output)):
            output = planner.allocate(shape, dtype, _layout_of(parts))
        for part, place in moves(output):
            planner.copy(part, place)
        return {self._output: output}


class Tile(_Pieces):
    def plan(self, planner: Planner) -> Mapping[Value, Tensor]:
        data, repeats = planner.tensor(self._data), integers(planner.known(required(input_at(self._node, 1))))
        if len(repeats) != len(data.shape) or min(repeats, default=1) < 1 or len(self._node.inputs) != 2:
            raise ValueError("the repeats do not fit")
        output = planner.allocate(tuple(np.multiply(repeats, data.shape, dtype=object)), data.dtype)
        shape = [size for pair in zip(repeats, data.shape, strict=True) for size in pair]
        reads = [step for stride in data.strides for step in (0, stride)]
        writes = [
            step for size, stride in zip(data.shape, output.strides, strict=True) for step in (size * stride, stride)
        ]
        planner.copy(data.view(shape, reads), output.view(shape, writes))
        return {self._output: output}


class Pad(_Pieces):
    def __init__(self, node: Node, store: Store) -> None:
        super().__init__(node, store)
        self._mode = node.op.attributes.get("mode", "constant")
        if self._mode not in ("constant", "edge", "reflect"):
            raise Declined(f"the mode is {self._mode}")

    def plan(self, planner: Planner) -> Mapping[Value, Tensor]:
        data, node = planner.tensor(self._data), self._node
        rank, pads, fill, axes = len(data.shape), input_at(node, 1), input_at(node, 2), input_at(node, 3)
        amounts = [] if pads is None else integers(planner.known(pads))
        chosen = range(rank) if axes is None else normalize_axes(integers(planner.known(axes)), rank)
        widths = dict(zip(chosen, zip(amounts[: len(chosen)], amounts[len(chosen) :], strict=True), strict=True))
        crops = min(amounts, default=0) < 0
        if len(widths) < len(chosen) or (crops and self._mode != "constant") or not data.size:
            raise Declined("an axis repeats, or a pad is negative and the mode is not constant")
        for axis, (before, after) in widths.items() if crops else ():
            left = data.shape[axis] + min(before, 0) + min(after, 0)
            if left < 1:
                raise Declined("it crops a whole axis")
            data, widths[axis] = data.narrowed(axis, -min(before, 0), left), (max(before, 0), max(after, 0))
        shape = tuple(size + sum(widths.get(axis, ())) for axis, size in enumerate(data.shape))
        output = planner.allocate(shape, data.dtype, _layout_of([data]))
        if self._mode != "constant":
            self._extend(planner, data, output, widths)
            return {self._output: output}
        blank = planner.tensor(fill) if fill else planner.constant(np.zeros((), data.dtype))
        if blank.size != 1 or blank.dtype != data.dtype:
            raise Declined("the fill value is not one number of the input's type")
        inside = output
        for axis, (before, after) in widths.items():
            for start, count in ((0, before), (shape[axis] - after, after)):
                if count:
                    planner.copy(blank.view((), ()), inside.narrowed(axis, start, count))
            inside = inside.narrowed(axis, before, data.shape[axis])
        planner.copy(data, inside)
        return {self._output: output}

    def _extend(self, planner: Planner, data: Tensor, output: Tensor, widths: Mapping[int, tuple[int, int]]) -> None:
        pairs, step = [(data, output)], -1 if self._mode == "reflect" else 0
        for axis, (before, after) in widths.items():
            size = data.shape[axis]
            if step and max(before, after) >= size:
                raise Declined("a reflection is longer than its axis")
            # Where each piece is read from and in which direction, where it goes, and its length.
            spans = (
                (-step * before, step, 0, before),
                (0, 1, before, size),
                (size - 1 + step, step, before + size, after),
            )
            pairs = [
                (_walking(source.narrowed(axis, start, count), axis, direction), target.narrowed(axis, place, count))
                for source, target in pairs
                for start, direction, place, count in spans
                if count
            ]
        for source, target in pairs:
            planner.copy(source, target)


def _walking(tensor: Tensor, axis: int, direction: int) -> Tensor:
    strides = list(tensor.strides)
    strides[axis] *= direction
    return tensor.view(tensor.shape, strides)
