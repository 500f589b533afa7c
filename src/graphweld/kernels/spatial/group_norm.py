"""Group and instance normalization in the layout that the input has, with the element-wise nodes that follow."""

import math
from collections.abc import Mapping
from typing import Any

from graphweld.kernels.elementwise import Elementwise
from graphweld.kernels.formulas.builder import FLOAT
from graphweld.kernels.kernel import Declined, Kernel, Planner, input_at, operators_of, require_float32, required
from graphweld.kernels.memory import divide_up
from graphweld.kernels.nodes import Node, Value
from graphweld.kernels.spatial.moments import Groups, Pieces, combine_pieces, sum_pieces
from graphweld.kernels.store import Store
from graphweld.kernels.tensors import Tensor, channels_last
from graphweld.operators.op import Op

_NORMS = ("GroupNormalization", "InstanceNormalization")
# A piece has about this many numbers if it spans the channels, and else at most `_LONGEST_ROW`.
_PIECE, _LONGEST_ROW = 1 << 15, 2048


class GroupNorm(Kernel):
    """The norm may stand between two Reshapes that form the groups and undo them, as PyTorch exports it."""

    name = "group norm"

    def __init__(self, node: Node, store: Store) -> None:
        operators = operators_of(node)
        self._norm = norm = next((item for item in operators if item.op.type in _NORMS), node)
        reshapes = [item for item in operators if item.op.type == "Reshape"]
        if norm is node or len(reshapes) not in (0, 2) or operators[: 1 + bool(reshapes)][-1] is not norm:
            raise Declined("it does not start with a norm")
        self._x, self._scale, self._bias = map(required, (operators[0].inputs[0], input_at(norm, 1), input_at(norm, 2)))
        require_float32(self._x, self._scale, self._bias)
        self._is_reshaped, normalized = bool(reshapes), (reshapes[1] if reshapes else norm).outputs[0]
        self._parameters = [Value(name, FLOAT) for name in ("center", "factor", "shift")]
        chain = [self._x, Value("centered", FLOAT), Value("scaled", FLOAT), normalized]
        steps = [
            Node(norm.name, Op(op_type, 21), (chain[at], self._parameters[at]), (chain[at + 1],))
            for at, op_type in enumerate(("Sub", "Mul", "Add"))
        ]
        steps += [item for item in operators if item is not norm and item not in reshapes]
        self._rest = Elementwise(Node(node.name, node.op, (), node.outputs, body=tuple(steps)), store)
        self._sum, self._combine = store.routine(sum_pieces), store.routine(combine_pieces)
        self._lanes = store.machine.lanes

    def plan(self, planner: Planner) -> Mapping[Value, Tensor]:
        x, scales, biases = planner.tensor(self._x), planner.dense(self._scale), planner.dense(self._bias)
        if len(x.shape) < 3 or len(scales.shape) != 1 or scales.shape != biases.shape:
            raise ValueError("the input has no pixels, or the parameters are not vectors of one length")
        (images, channels, *spatial), attributes = x.shape, self._norm.op.attributes
        groups, pixels = attributes.get("num_groups", scales.size), math.prod(spatial)
        is_per_group = scales.size == groups and (self._is_reshaped or attributes.get("scale_per_group"))
        if groups < 1 or channels % groups or not (is_per_group or scales.size == channels):
            raise ValueError("the groups or the parameters do not fit the channels")
        flat = x.reshaped((images, channels, pixels))
        if flat is None or FLOAT.itemsize not in flat.strides[1:]:
            x = planner.arranged(x, channels_last(len(x.shape)))
            flat = x.view(
                (images, channels, pixels), [size * FLOAT.itemsize for size in (pixels * channels, 1, channels)]
            )

        is_last = flat.strides[1] == FLOAT.itemsize and (channels > 1 or flat.strides[2] != FLOAT.itemsize)
        piece_pixels = min(max(_PIECE // channels, 32), 256) if is_last else _LONGEST_ROW
        pieces = divide_up(pixels, piece_pixels)
        means, squares = (planner.allocate((images, pieces, channels), FLOAT) for _ in range(2))
        shared: dict[str, Any] = {"means": means, "squares": squares, "channels": channels, "pixels": pixels}
        shared |= {"piece_pixels": piece_pixels, "pieces": pieces}
        summing = Pieces(
            x=flat,
            image_stride=flat.strides[0] // FLOAT.itemsize,
            stride=flat.strides[2 if is_last else 1] // FLOAT.itemsize,
            is_channels_last=int(is_last),
            items=images * pieces * (1 if is_last else channels),
            **shared,
        )
        planner.call(summing.call(self._sum, cycles=4 * x.size / self._lanes, threads=planner.threads))
        results = [planner.allocate((images, channels, *[1] * len(spatial)), FLOAT) for _ in self._parameters]
        combining = Groups(
            group_size=channels // groups,
            scales=scales,
            biases=biases,
            channels_per_scale=channels // scales.size,
            epsilon=attributes.get("epsilon", 1e-5),
            centers=results[0],
            factors=results[1],
            shifts=results[2],
            groups=images * groups,
            **shared,
        )
        planner.call(combining.call(self._combine, cycles=8 * means.size + 50 * groups, threads=planner.threads))
        return self._rest.apply(planner, {self._x: x, **dict(zip(self._parameters, results, strict=True))})
