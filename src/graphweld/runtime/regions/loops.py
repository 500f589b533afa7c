"""Runs the trips of a Loop or a Scan in native code, where the body is one table and its shapes stay the same.

The body's inputs and outputs get buffers of their own, and between two trips the results are copied to where they go.
"""

import array
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from graphweld.kernels.language.jit import native_function
from graphweld.kernels.memory import data_address
from graphweld.kernels.nodes import Node, Value
from graphweld.kernels.store import Store
from graphweld.kernels.threads.runner import Stretch, run_table
from graphweld.kernels.threads.trips import Trips, run_trips
from graphweld.runtime.regions.host_calls import FIRST_SLOT
from graphweld.runtime.regions.segment import Segment
from graphweld.runtime.regions.table import BETWEEN_SIGNALS, NativeTable
from graphweld.runtime.regions.workspace import Workspace

# Beyond either of these, a trip's turn through Python costs little, or less than copying the state does.
_MOST_CYCLES, _MOST_STATE_BYTES = 5_000_000, 512 << 10
# A loop that may end early gets room for its stacked results in pieces of this size.
_PIECE_BYTES = 4 << 20
_CYCLES_BETWEEN_TRIPS = 500
_MADE = Trips.position("made")

_Move = tuple[int, int, int, int, int]


class NativeLoop:
    """The body of a Loop takes a counter and a condition before its state, and gives a condition before its results."""

    def __init__(self, node: Node, captured: Sequence[Value | None], body: Segment, store: Store) -> None:
        graph, is_loop = node.graphs["body"], node.op.type == "Loop"
        self._inputs, self._outputs, self._body = (*graph.inputs, *captured), graph.outputs, body
        self._state = slice(2 * is_loop, len(graph.inputs) - node.op.attributes.get("num_scan_inputs", 0))
        self._is_loop, self._changing = is_loop, frozenset(graph.inputs)
        self._makes_every_trip = not is_loop or _passes_on(graph.nodes, graph.inputs[1], graph.outputs[0])
        self._run_table = store.routine(run_table)
        self._routine = native_function(store.routine(run_trips), Stretch.word_count() + 1)

    def run(
        self, arrays: Sequence[Any], sequences: Sequence[np.ndarray], first: int, end: int | None
    ) -> tuple[list[np.ndarray], list[np.ndarray]] | None:
        """Given the body's inputs for trip `first`, return the last state and the stacked results, or else None.

        The inputs of a Scan that follow its state are the items of `sequences`.
        """
        if any(type(item) is not np.ndarray or item.dtype.hasobject for item in arrays):
            return None
        held = {
            value: item.copy() if value in self._changing or not item.flags.c_contiguous else item
            for value, item in zip(self._inputs, arrays, strict=True)
        }
        operands = [held[value] for value in self._body.inputs]
        plan = self._body.fixed_plan(operands)
        table = plan.lone_table()
        if table is None or table.cycles > _MOST_CYCLES:
            return None
        with self._body.workspace_for(plan) as workspace:
            for slot, operand in enumerate(operands, FIRST_SLOT + 1):
                workspace.frame[slot] = data_address(operand)
            held.update(zip(self._body.outputs, plan.lasting_outputs(workspace), strict=True))
            return self._make_trips(table, workspace, held, sequences, first, end)

    def _make_trips(
        self,
        table: NativeTable,
        workspace: Workspace,
        held: Mapping[Value | None, np.ndarray],
        sequences: Sequence[np.ndarray],
        first: int,
        end: int | None,
    ) -> tuple[list[np.ndarray], list[np.ndarray]] | None:
        state, (results, moves) = [held[value] for value in self._inputs[self._state]], self._results(held)
        condition = results.pop(0) if self._is_loop else None
        following, rows = results[: len(state)], results[len(state) :]
        if any((old.shape, old.dtype) != (new.shape, new.dtype) for old, new in zip(state, following, strict=True)):
            return None
        if condition is not None and (condition.size != 1 or condition.dtype != bool):
            return None
        if sum(item.nbytes for item in state) > _MOST_STATE_BYTES or any(row.dtype.hasobject for row in rows):
            return None
        moves += map(_copy, state, following)
        sequences = [np.ascontiguousarray(sequence) for sequence in sequences]
        items = [held[value] for value in self._inputs[self._state.stop :][: len(sequences)]]
        most = BETWEEN_SIGNALS // (int(table.cycles) + _CYCLES_BETWEEN_TRIPS)
        most = max(min(most, _PIECE_BYTES // (1 + sum(row.nbytes for row in rows))), 1)
        pieces: list[list[np.ndarray]] = []
        start, whole = first, None
        if end is not None and self._makes_every_trip:
            whole = [self._body.memory.take((end - first, *row.shape), row.dtype)[0] for row in rows]
        while True:
            count = most if end is None else min(most, end - first)
            if whole is None:
                stacks = [np.empty((count, *row.shape), row.dtype) for row in rows]
            else:
                stacks = [stack[first - start :] for stack in whole]
            before = [_take(item, sequence[first:]) for item, sequence in zip(items, sequences, strict=True)]
            after = [*moves, *map(_put, stacks, rows)]
            job = Trips(
                run_table=self._run_table,
                first=first,
                end=first + count,
                counter=data_address(held[self._inputs[0]]) if self._is_loop else 0,
                condition=0 if condition is None else data_address(condition),
                moves_before=len(before),
                moves_after=len(after),
                made=0,
            )
            words = array.array("q", itertools.chain(job.words(), *before, *after))
            table.run_through(workspace, self._routine, words.buffer_info()[0])
            first += words[_MADE]
            if whole is not None:
                if first == end:
                    return state, whole
                continue
            pieces.append([stack if words[_MADE] == count else stack[: words[_MADE]].copy() for stack in stacks])
            if first == end or (condition is not None and not condition.item()):
                return state, pieces[0] if len(pieces) == 1 else list(map(np.concatenate, zip(*pieces, strict=True)))

    def _results(self, held: Mapping[Value | None, np.ndarray]) -> tuple[list[np.ndarray], list[_Move]]:
        """Where each result of a trip will lie. An input that is passed on is set aside before the state changes."""
        results, moves = [], []
        for value in self._outputs:
            result = held[value] if value.constant is None else np.asarray(value.constant, order="C")
            if value in self._changing:
                results.append(np.empty_like(result))
                moves.append(_copy(results[-1], result))
            else:
                results.append(result)
        return results, moves


def _passes_on(nodes: Sequence[Node], source: Value, result: Value | None) -> bool:
    for node in reversed(nodes):
        if node.op.name == "Identity" and node.outputs[0] is result:
            result = node.inputs[0]
    return result is source


def _copy(target: np.ndarray, source: np.ndarray) -> _Move:
    return data_address(target), 0, data_address(source), 0, source.nbytes


def _take(item: np.ndarray, sequence: np.ndarray) -> _Move:
    return data_address(item), 0, data_address(sequence), item.nbytes, item.nbytes


def _put(stack: np.ndarray, row: np.ndarray) -> _Move:
    return data_address(stack), row.nbytes, data_address(row), 0, row.nbytes
