"""RotaryEmbedding, standard and ONNX Runtime's."""

from collections.abc import Mapping

import numpy as np

from graphweld.kernels.arguments import Arguments, Function, Input, Integer, Shared, Table
from graphweld.kernels.attention.heads import Rotation, transform_head
from graphweld.kernels.attention.job import row_of
from graphweld.kernels.attention.stored import HALF, SINGLE, as_rows
from graphweld.kernels.attention.whole import WholeOperator, plain_transform, split_heads, words_of
from graphweld.kernels.kernel import Planner, required
from graphweld.kernels.language import Code
from graphweld.kernels.nodes import Node, Value
from graphweld.kernels.store import Store
from graphweld.kernels.tensors import Tensor


class _Job(Arguments):
    source: Table
    target: Table
    transform: Table
    routine: Function
    heads: Integer
    tokens: Integer
    # A position is the entry of `positions`, if they are given, plus these steps for each sequence and token.
    positions: Input[np.int64]
    position_strides: Table
    position_steps: Table
    angle_rows: Integer
    items: Shared  # the tokens of all sequences


def rotate_tokens(code: Code) -> None:
    job, _, _ = code.task(_Job)
    for item in code.range(*job.items):
        sequence, token = divmod(item, job.tokens)
        position = code.variable(sequence * job.position_steps[0] + token * job.position_steps[1])
        with code.when(job.positions.is_given):
            offset = sequence * job.position_strides[0] + token * job.position_strides[1]
            position.set(position + job.positions.plus_bytes(offset)[0])
        with code.when((position < 0) | (position >= job.angle_rows)):
            code.leave(1)
        for head in code.range(job.heads):
            source, target = (row_of(heads, sequence, head, token) for heads in (job.source, job.target))
            code.call(job.routine, job.transform, source, target, position.get())


class RotaryEmbedding(WholeOperator):
    name, operator_type = "rotary", "RotaryEmbedding"
    takes_empty_inputs = takes_half_caches = False

    def __init__(self, node: Node, store: Store) -> None:
        super().__init__(node, store)
        self._is_standard = not self._operator.op.domain
        self._tables, self._positions = ((1, 2), 3) if self._is_standard else ((2, 3), 1)
        rotation = Rotation(bool(self._attributes.get("interleaved")), self._dtype == HALF)
        self._transform, self._rotate = store.routine(transform_head, rotation), store.routine(rotate_tokens)

    def plan(self, planner: Planner) -> Mapping[Value, Tensor]:
        x = self._floats(planner, 0)
        cosines, sines = (
            as_rows(planner, planner.dense(required(self._inputs[at])), self._dtype) for at in self._tables
        )
        if cosines.shape != sines.shape or len(cosines.shape) < 2 or len(x.shape) not in (3, 4):
            raise ValueError("the input or the tables do not fit")
        output, columns = planner.allocate(x.shape, SINGLE), cosines.shape[-1]
        source, target = x, output
        if len(x.shape) == 3:
            count = self._attributes.get("num_heads") or (0 if self._is_standard else x.shape[2] // (2 * columns))
            source, target = split_heads(x, count), split_heads(output, count)
        sequences, heads, tokens, size = source.shape
        rotated = self._attributes.get("rotary_embedding_dim") or size
        if rotated % 2 or not 0 < rotated <= min(size, 2 * columns):
            raise ValueError("the tables do not fit the heads")
        positions, steps = self._places(planner, cosines, sequences, tokens)
        angles = {"cosines": cosines, "sines": sines, "angle_pitch": columns * cosines.dtype.itemsize}
        job = _Job(
            source=words_of(source),
            target=words_of(target),
            transform=plain_transform(size, 1.0, pairs=rotated // 2, **angles).words(),
            routine=self._transform,
            heads=heads,
            tokens=tokens,
            positions=positions,
            position_strides=positions.strides if positions else (0, 0),
            position_steps=steps,
            angle_rows=cosines.size // columns,
            items=sequences * tokens,
        )
        failure, cycles = "a position is beyond the rotary tables", x.size // 2 + 30 * sequences * tokens * heads
        planner.call(job.call(self._rotate, cycles=cycles, threads=planner.threads, failure=failure, writes=[output]))
        return self._results(planner, output)

    def _places(
        self, planner: Planner, table: Tensor, sequences: int, tokens: int
    ) -> tuple[Tensor | None, tuple[int, int]]:
        positions = self._given(planner, self._positions)
        if positions is None:
            if len(table.shape) != 3 or table.shape[0] not in (1, sequences) or table.shape[1] != tokens:
                raise ValueError("the tables do not have a row for each token")
            return None, (0 if table.shape[0] == 1 else tokens, 1)
        is_start = not self._is_standard and len(positions.shape) < 2
        if len(table.shape) != 2 or (positions.size != 1 if is_start else len(positions.shape) != 2):
            raise ValueError("the positions do not fit")
        return positions.broadcast((sequences, tokens)), (0, int(is_start))
