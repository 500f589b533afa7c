"""Upper bounds on the values of a graph, from its weights and norms.

A bound is a polynomial with no negative coefficient. Its variable is the length of the longest row among the values
that have to be measured on each run, such as a float input. Behind a norm, a bound is a plain number.
"""

import contextlib
import math
from collections.abc import Container

import numpy as np
import onnx_ir as ir
from numpy.polynomial import Polynomial

from graphweld.backends.cpu.common.operands import (
    axes_of,
    is_weight,
    operand,
    operands,
    order_of,
    other_operand,
    scalar_of,
)
from graphweld.backends.cpu.skipping.norms import constant_row, normalized
from graphweld.backends.cpu.skipping.selections import selection_of
from graphweld.rules import (
    RESHAPES,
    Numerics,
    constant_of,
    input_at,
    is_constant,
    is_op,
    kind_of,
    open_group,
    producer_of,
    release,
    sizes_of,
    traits_of,
)

# Past these a bound is of no use, and working it out is slow or overflows the stack.
_DEEPEST = 100
_HIGHEST_DEGREE = 8
_LARGEST_GRAM = 512


class UnboundedError(Exception):
    """Nothing is known of how large a value can be."""


class Bounds:
    """The values in `unmeasurable` are not at hand when the bound is needed. `measured` gathers those that it needs.

    A `rough` bound is quicker to find, and for each dense layer some tens of times as high.
    """

    def __init__(self, model: ir.Model, unmeasurable: Container[ir.Value], rough: bool = False) -> None:
        self._model, self._rough = model, rough
        # For the result of a group, the value in a copy of its body. For an input of that copy, the operand.
        self._same_as: dict[ir.Value | None, ir.Value | None] = {}
        self.measured: dict[ir.Value, None] = {}
        self._unmeasurable = unmeasurable
        self._known: dict[tuple[ir.Value, int, int], Polynomial] = {}
        self._depth = 0

    def peak(self, value: ir.Value) -> Polynomial:
        """Bound the magnitude of every element."""
        with np.errstate(all="ignore"):
            return self._length(value, -1, 1)

    def _length(self, value: ir.Value, axis: int, count: int) -> Polynomial:
        """Bound the Euclidean length of each piece, when `axis` is cut into pieces of `count` elements.

        The axis is counted from the back, so it means the same in each operand of a broadcast.
        """
        value = self._through_groups(value)
        if count == 1:
            axis = -1
        elif _size(value, axis) is None or (_size(value, axis) or 0) % count:
            return math.sqrt(count) * self.peak(value)
        key = value, axis, count
        if key not in self._known:
            self._depth += 1
            try:
                self._known[key] = self._derive(value, axis, count)
            except UnboundedError:
                if value in self._unmeasurable or value.graph is not self._model.graph or not sizes_of(value):
                    raise
                self.measured[value] = None
                self._known[key] = Polynomial([0, 1 if axis == -1 else math.sqrt(count)])
            finally:
                self._depth -= 1
        return self._known[key]

    def _through_groups(self, value: ir.Value) -> ir.Value:
        call = value.producer()
        if call is not None and kind_of(call) is not None and value not in self._same_as:
            body = open_group(self._model, call)
            self._same_as.update(zip((*call.outputs, *body.inputs), (*body.outputs, *call.inputs), strict=True))
        same = self._same_as.get(value)
        return value if same is None else self._through_groups(same)

    def _derive(self, value: ir.Value, axis: int, count: int) -> Polynomial:
        if is_weight(value):
            return Polynomial([_longest(_weights(value), axis, count)])
        node = value.producer()
        if node is None or node.domain != "" or self._depth > _DEEPEST:
            raise UnboundedError(f"no bound on {value.name} is known")
        if axis == -1 and (norm := normalized(value)):
            shift = np.broadcast_to(norm.shift, _size(value, -1) or 1)
            return Polynomial([norm.radius * np.abs(norm.scale).max() + _longest(shift, -1, count)])
        if Numerics.WITHIN_ONE in traits_of(node).numerics:
            return Polynomial([math.sqrt(count)])
        if is_op(node, "Gemm", "MatMul") and axis == -1:
            bound = self._product(node, count)
        elif is_op(node, "Concat", "Gather", "Slice", "Split", "Transpose", *RESHAPES):
            bound = self._moved(node, value, axis, count)
        else:
            bound = self._elementwise(node, axis, count)
        if bound is None and count > 1:
            bound = math.sqrt(count) * self.peak(value)
        if bound is None or bound.degree() > _HIGHEST_DEGREE:
            raise UnboundedError(f"no bound on {value.name} is known")
        return bound

    def _elementwise(self, node: ir.Node, axis: int, count: int) -> Polynomial | None:
        def length(index: int) -> Polynomial:
            return self._length(operand(node, index), axis, count)

        if is_op(node, "Expand") or Numerics.NO_LARGER in traits_of(node).numerics:
            return length(0)
        if is_op(node, "Cast") and all(item.dtype and item.dtype.is_floating_point() for item in operands(node)):
            return length(0) if node.outputs[0].dtype in (ir.DataType.FLOAT, ir.DataType.DOUBLE) else None
        if is_op(node, "Add", "Sub"):
            return length(0) + length(1)
        if is_op(node, "Where"):
            return length(1) + length(2)
        if is_op(node, "Mul"):
            # The factor that is a constant or a gate loses the least by being taken at its peak.
            gate = int(not _is_gate(operand(node, 0)))
            return length(1 - gate) * self.peak(operand(node, gate))
        if is_op(node, "Div") and (divisor := constant_of(node.inputs[1])) is not None and divisor.all():
            return length(0) / float(np.abs(divisor).min(initial=np.inf))
        return self._dequantized(node, axis, count) if is_op(node, "DequantizeLinear") else None

    def _dequantized(self, node: ir.Node, axis: int, count: int) -> Polynomial | None:
        """The codes have a range, and rounding moves no number by more than half a step."""
        codes, (step, zero) = operand(node, 0), _coding(node)
        if step is None or zero is None or codes.dtype is None or not codes.dtype.is_integer():
            return None
        unit = math.sqrt(count) * abs(step)
        whole_range = Polynomial([unit * max(codes.dtype.max - zero, zero - codes.dtype.min)])
        if (rounding := _rounding(node)) is None:
            return whole_range
        try:
            rounded = self._length(rounding[0], axis, count) + unit / 2
        except UnboundedError:
            return whole_range
        return rounded if rounded.degree() == 0 and rounded(0) < whole_range(0) else whole_range

    def _moved(self, node: ir.Node, value: ir.Value, axis: int, count: int) -> Polynomial | None:
        source = operand(node, 0)
        if node.op_type == "Concat":
            along = count > 1 and _size(source, axis) != _size(value, axis)
            counts = [_size(part, axis) if along else count for part in operands(node)]
            if None in counts:
                return None
            parts = zip(operands(node), counts, strict=True)
            return sum((self._length(part, axis, size) for part, size in parts if size), Polynomial([0]))
        if (earlier := _axis_before(node, value, axis)) is not None:
            piece = math.gcd(count, _size(source, earlier) or 1)
            return math.sqrt(count / piece) * self._length(source, earlier, piece)
        if count == 1:
            return self.peak(source)
        if node.op_type not in ("Slice", "Split") or (whole := _size(source, axis)) is None:
            return None
        return self._length(source, axis, count if _starts_at_piece(node, axis, count) else whole)

    def _product(self, node: ir.Node, count: int) -> Polynomial | None:
        left, right = operand(node, 0), operand(node, 1)
        depth = _size(left, -1)
        if node.attributes.get_int("transA", 0) or min(len(sizes_of(item) or ()) for item in (left, right)) < 2:
            return None
        if depth and is_weight(right) and len(sizes_of(right) or ()) == 2:
            weights = _weights(right).T if node.attributes.get_int("transB", 0) else _weights(right)
            bound = self._dense(left, weights, count)
            release(weights)
            bound *= abs(node.attributes.get_float("alpha", 1.0))
            if input_at(node, 2) is not None:
                bound += abs(node.attributes.get_float("beta", 1.0)) * self._length(operand(node, 2), -1, count)
            return bound
        if node.op_type == "MatMul" and _is_average(left):
            return self._length(right, -1, count)
        if node.op_type == "MatMul" and depth and count == 1:
            return self._length(left, -1, depth) * self._length(right, -2, depth)
        return None

    def _dense(self, rows: ir.Value, weights: np.ndarray, count: int) -> Polynomial:
        depth = len(weights)
        parts, shift = self._rows(rows, depth)
        shift = np.broadcast_to(shift, depth).astype(np.float32)
        if self._rough:
            lengths = (radius * float(np.abs(scale).max()) for radius, scale in parts)
            return sum(lengths, Polynomial([_longest(shift, -1, depth)])) * float(np.linalg.norm(weights))
        bound = Polynomial([_longest(shift @ weights, -1, count)])
        for radius, scale in parts:
            bound += radius * _largest_gain(weights * np.broadcast_to(scale, depth).astype(np.float32)[:, None], count)
        return bound

    def _rows(self, value: ir.Value, width: int) -> tuple[list[tuple[Polynomial, np.ndarray]], np.ndarray]:
        """Write each row as a shift and a sum of parts z * scale, and bound the length of each z.

        The scales can then be folded into the weights, where a few large ones cost little.
        """
        scale, shift = np.ones(()), np.zeros(())
        while node := (value := self._through_groups(value)).producer():
            if norm := normalized(value):
                return [(Polynomial([norm.radius]), scale * norm.scale)], shift + scale * norm.shift
            if rounding := _rounding(node):
                with contextlib.suppress(UnboundedError):
                    # Clipping shortens each z, and leaves an unknown part of the shift.
                    parts, clipped = self._rows(rounding[0], width)
                    error = _longest(np.broadcast_to(clipped, width), -1, width) + math.sqrt(width) * rounding[1] / 2
                    if all(radius.degree() == 0 for radius, _ in parts):
                        return [*((radius, scale * own) for radius, own in parts), (Polynomial([error]), scale)], shift
            given = next(filter(is_constant, operands(node)), None) if is_op(node, "Add", "Mul") else None
            if given is not None and (row := constant_row(given)) is not None:
                source = other_operand(node, given)
                changed = (scale * row, shift) if node.op_type == "Mul" else (scale, shift + scale * row)
            elif is_op(node, "Gather", "Slice", "Transpose", *RESHAPES) and _axis_before(node, value, -1) == -1:
                source, changed = operand(node, 0), (scale, shift)
            else:
                break
            if _size(source, -1) != width:
                break
            value, (scale, shift) = source, changed
        return [(self._length(value, -1, width), scale)], shift


def _size(value: ir.Value, axis: int) -> int | None:
    sizes = sizes_of(value) or ()
    size = sizes[axis] if -axis <= len(sizes) else None
    return size if isinstance(size, int) else None


def _axis_before(node: ir.Node, result: ir.Value, axis: int) -> int | None:
    """The axis of the first input on which neighbours along this axis of the result were neighbours, uncut."""
    before, after = sizes_of(node.inputs[0]), sizes_of(result)
    if not before or not after:
        return None
    if (order := order_of(node)) is not None:
        return order[axis] - len(order)
    if node.op_type in RESHAPES:
        inner = after[len(after) + axis + 1 :]
        same_steps = None not in inner and len(before) >= -axis and before[len(before) + axis + 1 :] == inner
        return axis if same_steps else None
    if node.op_type in ("Gather", "Split"):
        cut = node.attributes.get_int("axis", 0) % len(before) - len(before)
        return axis if axis > cut or (axis < cut and node.op_type == "Split") else None
    selection = selection_of(node)
    return axis if selection is not None and selection.axis != len(before) + axis else None


def _starts_at_piece(node: ir.Node, axis: int, count: int) -> bool:
    """Whether a Split or Slice along this axis leaves whole pieces of its input, such as heads."""
    if node.op_type == "Split":
        return all((_size(part, axis) or 1) % count == 0 for part in node.outputs)
    selection = selection_of(node)
    rows = selection and selection.rows(_size(operand(node, 0), axis) or 0)
    return isinstance(rows, range) and rows.step == 1 and rows.start % count == 0


def _coding(node: ir.Node) -> tuple[float | None, float | None]:
    return scalar_of(node.inputs[1]), 0 if input_at(node, 2) is None else scalar_of(node.inputs[2])


def _rounding(node: ir.Node) -> tuple[ir.Value, float] | None:
    """For a DequantizeLinear that undoes a QuantizeLinear to integers, the value that they round and the step."""
    quantize = producer_of(node.inputs[0], "QuantizeLinear") if is_op(node, "DequantizeLinear") else None
    if quantize is None or (dtype := quantize.outputs[0].dtype) is None or not dtype.is_integer():
        return None
    step, zero = _coding(node)
    return (
        (operand(quantize, 0), abs(step)) if step and zero is not None and _coding(quantize) == (step, zero) else None
    )


def _is_gate(value: ir.Value) -> bool:
    node = value.producer()
    return is_constant(value) or (node is not None and Numerics.WITHIN_ONE in traits_of(node).numerics)


def _is_average(value: ir.Value) -> bool:
    """Whether the magnitudes in each row add up to one at most."""
    node, sizes = value.producer(), sizes_of(value)
    if node is None or not sizes:
        return False
    if is_op(node, "Where") and 0 in map(scalar_of, node.inputs[1:]):
        source = operand(node, 2 if scalar_of(node.inputs[1]) == 0 else 1)
    elif is_op(node, "Identity", *RESHAPES):
        source = operand(node, 0)
    else:
        return is_op(node, "Softmax") and len(sizes) - 1 in (axes_of(node) or ())
    return sizes[-1] is not None and (sizes_of(source) or ())[-1:] == sizes[-1:] and _is_average(source)


def _weights(value: ir.Value) -> np.ndarray:
    if (array := constant_of(value)) is not None:
        return array
    node = value.producer()
    assert node is not None
    codes, *rest = (_weights(item).astype(np.float32) for item in operands(node))
    if node.attributes.get_int("block_size", 0) > 0:
        raise UnboundedError(f"{value.name} is quantized in blocks")
    shape = [1] * codes.ndim
    if rest[0].size > 1:
        shape[node.attributes.get_int("axis", 1)] = -1
    step, *zero = (item.reshape(shape) for item in rest)
    return (codes - sum(zero)) * step


def _longest(array: np.ndarray, axis: int, count: int) -> float:
    if count == 1:
        return max(float(array.max(initial=0)), -float(array.min(initial=0)))
    pieces = np.moveaxis(array, axis, -1).reshape(-1, count).astype(np.float64)
    return float(np.linalg.norm(pieces, axis=1).max(initial=0))


def _largest_gain(matrix: np.ndarray, count: int) -> float:
    """Bound the largest singular value of each block of `count` columns."""
    blocks = matrix.reshape(len(matrix), -1, count).transpose(1, 0, 2)
    if count > len(matrix):
        blocks = blocks.transpose(0, 2, 1)
    if not 1 < blocks.shape[2] <= _LARGEST_GRAM:
        return math.sqrt(np.einsum("bij,bij->b", blocks, blocks).max(initial=0))
    gram = (blocks.transpose(0, 2, 1) @ blocks).astype(np.float64)
    return math.sqrt(np.linalg.eigvalsh(gram).max(initial=0)) if np.isfinite(gram).all() else math.inf
