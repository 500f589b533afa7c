"""RNN, GRU and LSTM: one product for the inputs of all steps, and one native call for the recurrence."""

from collections.abc import Mapping, Sequence

import numpy as np

from graphweld.kernels.formulas.builder import FLOAT, FormulaBuilder
from graphweld.kernels.formulas.formula import Formula
from graphweld.kernels.kernel import Declined, Kernel, Planner, Word, input_at, require_float32, required
from graphweld.kernels.memory import divide_up
from graphweld.kernels.nodes import Node, Value
from graphweld.kernels.products.cells import GATES, Cell, Matrix, Recurrence, recur, scratch_bytes
from graphweld.kernels.products.dense import as_rows
from graphweld.kernels.products.multiplier import Multiplier, odd_pitch
from graphweld.kernels.products.tiles import TILE_ROWS, WORD, tile_routines
from graphweld.kernels.products.weights import float_microkernel, pack_weights
from graphweld.kernels.store import Store
from graphweld.kernels.tensors import Shape, Tensor

_ACTIVATIONS = {"RNN": ("Tanh",), "GRU": ("Sigmoid", "Tanh"), "LSTM": ("Sigmoid", "Tanh", "Tanh")}
_DIRECTIONS = {"forward": 1, "reverse": 1, "bidirectional": 2}


def _constant(value: Value | None, shape: Shape) -> np.ndarray:
    if value is None:
        return np.zeros(shape, np.float32)
    if value.constant is None or value.constant.shape != shape or value.dtype != FLOAT or 0 in shape:
        raise Declined(f"{value.name} is not a float32 constant of shape {shape}")
    return value.constant


def _cell_of(node: Node, directions: int) -> Cell:
    kind, attributes = node.op.type, node.op.attributes
    names = tuple(name.title() for name in attributes.get("activations") or _ACTIVATIONS[kind] * directions)
    own = names[: len(_ACTIVATIONS[kind])]
    if (
        names != own * directions
        or len(own) < len(_ACTIVATIONS[kind])
        or set(own) - {"Relu", "Sigmoid", "Softsign", "Tanh"}
    ):
        raise Declined(f"the activations are {', '.join(names)}")
    flags = input_at(node, 7), attributes.get("linear_before_reset"), attributes.get("input_forget")
    return Cell(kind, own, attributes.get("clip"), *map(bool, flags))


def _input_product(store: Store, owner: Value, projection: np.ndarray, bias: np.ndarray) -> tuple[Formula, Multiplier]:
    """The product of the inputs with the weights of every direction and gate, and its epilogue, which adds the bias."""
    directions, width, features = projection.shape
    columns = directions * width
    kernel = float_microkernel(store, features, columns)
    weights = pack_weights(
        store, (owner, "rows"), (1, features, columns), lambda: projection.reshape(1, columns, -1).mT, kernel
    )
    builder, projected = FormulaBuilder(-1), Value("projected")
    scales = np.ones(columns, np.float32) if weights.column_scales is None else weights.column_scales[0, :columns]
    terms = builder.add("source"), builder.constant(scales), builder.constant(bias.ravel())
    builder.define(projected, builder.add("MulAdd", *terms))
    formula = builder.finish([projected])
    return formula, Multiplier(store, weights, FLOAT, formula.expression)


def _packed_matrix(store: Store, key: tuple[Value, str], matrix: np.ndarray) -> Sequence[Word]:
    """The words of a `Matrix`, or none if the cell has no such product."""
    if not matrix.size:
        return ()
    packed = pack_weights(store, key, matrix.shape, matrix.view)
    values, (panels, narrow, wide) = Tensor.of_constant(packed.values), packed.panels
    return Matrix(values=values, direction_stride=values.strides[0], panels=panels, narrow=narrow, wide=wide).words()


class Recurrent(Kernel):
    def __init__(self, node: Node, store: Store) -> None:
        self._node, self.name, attributes = node, node.op.type.lower(), node.op.attributes
        data, inputs, recurrence = (required(input_at(node, at)) for at in range(3))
        require_float32(data, input_at(node, 5), input_at(node, 6))
        directions = _DIRECTIONS.get(attributes.get("direction", "forward"), 0)
        shapes = [value.constant.shape for value in (inputs, recurrence) if value.constant is not None]
        if list(map(len, shapes)) != [3, 3] or not directions:
            raise Declined("the weights are not constants of rank 3")
        cell, features, size = _cell_of(node, directions), shapes[0][2], shapes[1][2]
        if attributes.get("hidden_size", size) != size:
            raise Declined("hidden_size does not fit the weights")
        width, self._sizes = GATES[cell.kind] * size, (directions, features, size)
        projection = _constant(inputs, (directions, width, features))
        matrix = _constant(recurrence, (directions, width, size)).transpose(0, 2, 1)
        bias, recurrent_bias = np.split(_constant(input_at(node, 3), (directions, 2 * width)), 2, axis=1)
        shared = 2 * size if cell.kind == "GRU" else width  # a GRU's candidate has a product and a bias of its own
        bias = bias + np.where(np.arange(width) < shared, recurrent_bias, 0)
        extras = recurrent_bias if cell.kind == "GRU" else _constant(input_at(node, 7), (directions, 3 * size))

        self._formula, self._multiplier = _input_product(store, inputs, projection, bias)
        self._tiles = tile_routines(store)
        self._gates = _packed_matrix(store, (recurrence, "gates"), matrix[..., :shared])
        self._candidate = _packed_matrix(store, (recurrence, "candidate"), matrix[..., shared:])
        self._extras, self._recur = Tensor.of_constant(np.array(extras)), store.routine(recur, cell)
        self._width, self._lanes = width, store.machine.lanes

    def plan(self, planner: Planner) -> Mapping[Value, Tensor]:
        node, (directions, features, size) = self._node, self._sizes
        order = (1, 0, 2) if node.op.attributes.get("layout") else (0, 1, 2)

        def given(position: int, shape: Shape, dtype: type = np.float32) -> Tensor | None:
            value = input_at(node, position)
            if value is None:
                return None
            tensor = planner.tensor(value)
            tensor = tensor.transposed(order) if len(tensor.shape) == 3 else tensor
            if (tensor.shape, tensor.dtype) != (shape, dtype):
                raise ValueError(f"{value.name} does not fit")
            return planner.arranged(tensor)

        data = planner.tensor(required(node.inputs[0]))
        if len(data.shape) != 3 or data.shape[2] != features or not data.size:
            raise ValueError("the input does not fit the weights")
        data = data.transposed(order)
        steps, batch, _ = data.shape
        states = directions, batch, size
        starts = given(4, (batch,), np.int32), given(5, states), given(6, states)
        table, projected = self._formula.epilogue(planner, (steps * batch, directions * self._width), (0, 1))
        planner.call(self._multiplier.call(*as_rows(planner, data), steps * batch, table, projected))

        written = [planner.allocate(shape, FLOAT) for shape in (states, states, (steps, batch, directions, size))]
        block_rows = min(TILE_ROWS, divide_up(batch * directions, planner.threads), batch)
        blocks, pitch = divide_up(batch, block_rows), odd_pitch((size + self._lanes) * WORD)
        hidden, memory, outputs = written
        job = Recurrence(
            steps=steps,
            batch=batch,
            size=size,
            directions=directions,
            is_reversed=node.op.attributes.get("direction") == "reverse",
            block_rows=block_rows,
            blocks=blocks,
            projected=projected,
            lengths=starts[0],
            first_hidden=starts[1],
            first_cell=starts[2],
            last_hidden=hidden,
            last_cell=memory,
            outputs=outputs,
            extras=self._extras,
            pitch=pitch,
            tiles=self._tiles,
            gates=self._gates,
            candidate=self._candidate,
        )
        cycles = steps * directions * max(batch, 2) * (size + 30) * self._width / self._lanes
        failure, scratch = f"a sequence length is not between 0 and {steps}", scratch_bytes(pitch)
        planner.call(job.call(self._recur, cycles=cycles, tasks=directions * blocks, scratch=scratch, failure=failure))
        results = (
            outputs.transposed((1, 0, 2, 3) if order[0] else (0, 2, 1, 3)),
            hidden.transposed(order),
            memory.transposed(order),
        )
        return {value: tensor for value, tensor in zip(node.outputs, results, strict=False) if value is not None}
