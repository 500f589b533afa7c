"""Attention in one kernel. A few rows of scores exist at a time, and never leave the cache."""

import math
from collections.abc import Mapping, Sequence

from graphweld.kernels.attention.attend import SCORE_ROWS, Heads, attend
from graphweld.kernels.attention.few_rows import key_parts, padded, pass_cycles, score_keys, weigh_values
from graphweld.kernels.attention.masks import count_live_keys, keeps_zeros, masked_score
from graphweld.kernels.attention.short import Groups, Phase, attend_in_place
from graphweld.kernels.attention.stored import HALF, SINGLE, as_rows
from graphweld.kernels.blocks import batched_table
from graphweld.kernels.elementwise import along_columns
from graphweld.kernels.formulas.builder import FLOAT, FormulaBuilder
from graphweld.kernels.formulas.emit import apply_formula, finish_tile, scratch_bytes
from graphweld.kernels.formulas.expression import REDUCTIONS
from graphweld.kernels.formulas.formula import Formula
from graphweld.kernels.formulas.translate import translate
from graphweld.kernels.kernel import (
    Call,
    Declined,
    Kernel,
    Planner,
    Word,
    operators_of,
    require_float32,
    required,
    task_count,
)
from graphweld.kernels.lengths import roughly
from graphweld.kernels.memory import CACHE_LINE, divide_up, round_up
from graphweld.kernels.movement.copy import copy_matrix
from graphweld.kernels.nodes import Node, Value
from graphweld.kernels.products.multiplier import odd_pitch
from graphweld.kernels.products.tiles import WORD, tile_routines
from graphweld.kernels.store import Store
from graphweld.kernels.tensors import Shape, Tensor, broadcast_shapes, merge_axes
from graphweld.operators import record_of

# The cycles that the softmax takes for each vector of scores.
_SOFTMAX_CYCLES = 30
# For more queries than this, or than a quarter of their depth, it pays to copy the keys and values into panels.
_FEW_ROWS = 12
# A shorter part of a head's keys is not worth the three more calls.
_LEAST_PART = 96


class Attention(Kernel):
    name = "attention"
    takes_half_caches = True

    def __init__(self, node: Node, store: Store) -> None:
        operators = operators_of(node)
        products = [item for item in operators if item.op.type == "MatMul"]
        if len(products) != 2 or len(node.outputs) != 1:
            raise Declined("the group is not two products with one output")
        first, second = products
        producers = {value: item for item in operators for value in item.outputs}
        (query, query_scale), (key, key_scale) = (_unscaled(required(value), producers) for value in first.inputs)
        self._inputs = query, key, required(second.inputs[1])
        require_float32(*self._inputs)
        if any(value in producers for value in self._inputs):
            raise Declined("the queries, keys or values are computed inside the group")

        between = _between(operators, second.inputs[0], first.outputs[0])
        self._softmax = _formula_after(first, between, [second.inputs[0]], query_scale * key_scale)
        self._epilogue = _formula_after(second, _between(operators, node.outputs[0], second.outputs[0]), node.outputs)
        reductions = [item.op.type for item in between if record_of(item.op).row_wise or record_of(item.op).reduction]
        if (
            reductions != ["Softmax"]
            or self._softmax.dtypes != (FLOAT,)
            or self._epilogue.expression.positions(*REDUCTIONS)
        ):
            raise Declined("the group does not have one softmax, between its products")

        expression = self._softmax.expression
        probe = None if "skip_masked" in store.disabled or not keeps_zeros(between) else masked_score(expression)
        self._copy = store.routine(copy_matrix, WORD)
        self._count_live_keys = 0 if probe is None else store.routine(count_live_keys, expression, probe)
        self._apply_softmax = store.routine(apply_formula, expression, True)
        self._finish = store.routine(finish_tile, self._epilogue.expression)
        self._attend, self._tiles, self._lanes = store.routine(attend), tile_routines(store), store.machine.lanes
        self._store, self._attend_in_place = store, store.routine(attend_in_place)
        for routine in (score_keys, weigh_values):
            store.routine(routine, False)

    def plan(self, planner: Planner) -> Mapping[Value, Tensor]:
        query, key, value = (planner.tensor(item) for item in self._inputs)
        if min(len(query.shape), len(key.shape), len(value.shape)) < 2 or 0 in (query.size, key.size, value.size):
            raise Declined("an operand is a vector or empty")
        (rows, depth), (keys, width) = query.shape[-2:], value.shape[-2:]
        if key.shape[-2:] != (depth, keys):
            raise ValueError("the operands do not fit")
        masks, sides = (
            [_single(planner, item) for item in formula.tensors(planner)] for formula in (self._softmax, self._epilogue)
        )
        stack = broadcast_shapes(*(tensor.shape[:-2] for tensor in (query, key, value, *masks)))
        rank = len(stack) + 2
        if max(*self._softmax.ranks, *self._epilogue.ranks) > rank:
            raise Declined("a constant adds axes to the result")
        # Heads lie side by side in each row, so that the transpose and reshape that usually follow cost nothing.
        order = (0, rank - 2, *range(1, rank - 2), rank - 1) if rank > 3 else range(rank)
        output = planner.allocate((*stack, rows, width), self._epilogue.dtypes[0], order)
        query = as_rows(planner, query)
        is_short = rows <= min(_FEW_ROWS, max(depth // 4, 1)) and value.has_dense_rows()
        is_short = is_short and (key.has_dense_rows() or key.swapped().has_dense_rows())
        if not is_short:
            key, value = _single(planner, key), _single(planner, value)
        inputs = [tensor.broadcast((*stack, *tensor.shape[-2:])) for tensor in (query, key, value)]
        masks = [along_columns(planner, tensor, (*stack, rows, keys), range(rank)) for tensor in masks]
        sides = [along_columns(planner, tensor, output.shape, range(rank)) for tensor in sides]
        score_pitch = odd_pitch(round_up(keys, 4 * self._lanes) * WORD)
        scores = output.view(output.shape, (*[0] * len(stack), score_pitch, WORD))  # the kernel fills in the address
        tables = [
            _table(stack, inputs, None),
            _table(stack, [*masks, scores], self._softmax),
            _table(stack, [*sides, output], self._epilogue),
        ]
        sizes = rows, depth, keys, width
        if is_short:
            self._plan_in_place(planner, inputs, score_pitch, tables, output)
        else:
            planner.call(self._call(planner.threads, math.prod(stack), sizes, score_pitch, tables, output))
        return {self._epilogue.outputs[0]: output}

    def _plan_in_place(
        self, planner: Planner, inputs: Sequence[Tensor], score_pitch: int, tables: Sequence[list[Word]], output: Tensor
    ) -> None:
        query, key, value = inputs
        (*stack, rows, depth), (keys, width) = query.shape, value.shape[-2:]
        heads, members = math.prod(stack), 1
        for axis in reversed(range(len(stack))):
            if stack[axis] > 1 and (key.strides[axis] or value.strides[axis]):
                break
            members *= stack[axis]
        groups, has_key_rows = int(heads // members), key.swapped().has_dense_rows()
        parts = key_parts(planner.threads, groups, roughly(keys) // _LEAST_PART)
        scores = planner.allocate((heads * rows, score_pitch // WORD), SINGLE)
        weights = scores if parts == 1 else planner.allocate(scores.shape, SINGLE)
        sums = planner.allocate((parts * heads * rows, padded(width)), SINGLE)
        spare_at = round_up(8 * max(map(len, tables)), CACHE_LINE)
        scratch = (
            spare_at + scratch_bytes(self._softmax.expression, keys) + members * rows * (depth + padded(width)) * WORD
        )
        softmax = heads * rows * (100 + roughly(keys) / self._lanes * _SOFTMAX_CYCLES)
        products = groups * pass_cycles(self._lanes, members * rows, roughly(keys) * (depth + width))
        phases = [(Phase.ALL, groups, softmax + products, [scores, sums, output])]
        if parts > 1:
            # The scheduler lets calls that write one buffer run together, so each phase writes its own.
            phases = [
                (Phase.SCORE, groups * parts, products / 2, [scores]),
                (Phase.SOFTMAX, heads, softmax, [weights]),
                (Phase.WEIGH, groups * parts, products / 2, [sums]),
                (Phase.FINISH, 1, 50 * parts * heads * rows, [output]),
            ]
        for phase, tasks, cycles, writes in phases:
            job = Groups(
                phase=int(phase),
                groups=groups,
                members=members,
                rows=rows,
                depth=depth,
                keys=keys,
                width=width,
                parts=parts,
                has_key_rows=has_key_rows,
                scores=scores,
                weights=weights,
                score_pitch=score_pitch,
                sums=sums,
                score=self._store.routine(score_keys if has_key_rows else weigh_values, key.dtype == HALF),
                weigh=self._store.routine(weigh_values, value.dtype == HALF),
                count_live_keys=self._count_live_keys,
                softmax=self._apply_softmax,
                finish=self._finish,
                input_table=tables[0],
                softmax_table=tables[1],
                epilogue_table=tables[2],
                spare_at=spare_at,
            )
            planner.call(job.call(self._attend_in_place, cycles=cycles, tasks=tasks, scratch=scratch, writes=writes))

    def _call(
        self, threads: int, heads: int, sizes: Shape, score_pitch: int, tables: Sequence[list[Word]], output: Tensor
    ) -> Call:
        rows, depth, keys, width = sizes
        cycles = heads * (rows + 4) * (100 + divide_up(keys, self._lanes) * (depth + width + _SOFTMAX_CYCLES))
        wanted = task_count(threads, cycles, heads * rows)
        block_rows = round_up(divide_up(rows, divide_up(wanted, heads)), SCORE_ROWS)
        blocks = divide_up(rows, block_rows)
        table_bytes = round_up(8 * max(map(len, tables)), CACHE_LINE)
        scores_at = CACHE_LINE + 3 * table_bytes
        spare_at = scores_at + SCORE_ROWS * score_pitch
        keys_at = spare_at + round_up(scratch_bytes(self._softmax.expression, keys), CACHE_LINE)
        values_at = keys_at + depth * round_up(keys, 16) * WORD
        job = Heads(
            rows=rows,
            depth=depth,
            keys=keys,
            width=width,
            block_rows=block_rows,
            blocks=blocks,
            copy=self._copy,
            count_live_keys=self._count_live_keys,
            softmax=self._apply_softmax,
            finish=self._finish,
            tiles=self._tiles,
            input_table=tables[0],
            softmax_table=tables[1],
            epilogue_table=tables[2],
            table_bytes=table_bytes,
            score_pitch=score_pitch,
            scores_at=scores_at,
            spare_at=spare_at,
            keys_at=keys_at,
            values_at=values_at,
        )
        scratch = values_at + keys * round_up(width, 16) * WORD
        return job.call(self._attend, cycles=cycles, tasks=heads * blocks, scratch=scratch, writes=[output])


def _single(planner: Planner, tensor: Tensor) -> Tensor:
    """What a stream keeps in 16 bits is widened, and keeps its order in memory."""
    if tensor.dtype != HALF:
        return tensor
    wide = planner.allocate(tensor.shape, SINGLE, tensor.memory_order())
    planner.copy(tensor, wide)
    return wide


def _formula_after(
    product: Node, operators: Sequence[Node], outputs: Sequence[Value | None], scale: float = 1.0
) -> Formula:
    """What the operators make of a product's sums, once those are scaled."""
    builder = FormulaBuilder(-1)
    sums = builder.add("source")
    builder.define(product.outputs[0], sums if scale == 1 else builder.add("Mul", sums, builder.scalar(scale)))
    translate(builder, operators)
    return builder.finish(outputs)


def _table(stack: Shape, tensors: Sequence[Tensor], formula: Formula | None) -> list[Word]:
    outer = merge_axes(stack, [tensor.strides[:-2] for tensor in tensors])
    pointers = [(tensor, tensor.strides[-2], tensor.strides[-1]) for tensor in tensors]
    return batched_table(pointers, formula.scalars if formula else (), outer)


def _unscaled(value: Value, producers: Mapping[Value | None, Node]) -> tuple[Value, float]:
    """Look through multiplications by constant scalars, which the scores can take instead."""
    scale = 1.0
    while (node := producers.get(value)) and node.op.type in ("Mul", "Div"):
        other, factor = map(required, node.inputs)
        if node.op.type == "Mul" and factor.constant is None:
            other, factor = factor, other
        number = factor.constant
        if number is None or number.size != 1 or number.ndim > len(other.shape or (0, 0)) or not number.item():
            break
        value, scale = other, scale * number.item() if node.op.type == "Mul" else scale / number.item()
    return value, scale


def _between(operators: Sequence[Node], end: Value | None, start: Value | None) -> list[Node]:
    """The operators that `end` needs, given `start`."""
    needed, found = {end}, []
    for node in reversed(operators):
        if start not in node.outputs and needed.intersection(node.outputs):
            needed.update(filter(None, node.inputs))
            found.append(node)
    if start not in needed:
        raise Declined("the second product does not follow from the first")
    return found[::-1]
