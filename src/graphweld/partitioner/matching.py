"""Matches a pattern at one seed, with backtracking. Longer matches come first."""

import heapq
from collections.abc import Callable, Collection, Container, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import onnx_ir as ir

from graphweld.partitioner.edges import Edges, why_visible
from graphweld.partitioner.steps import Grow, OneOf, Operand, Step


class State(NamedTuple):
    """A match so far. The results of `shared` nodes may be seen outside, and `droppable` nodes are not essential."""

    nodes: frozenset[ir.Node]
    bound: dict[str, Any]
    shared: frozenset[ir.Node] = frozenset()
    droppable: frozenset[ir.Node] = frozenset()

    def bind(self, name: str | None, found: Any) -> "State":
        return self if name is None else self._replace(bound={**self.bound, name: found})


class Miss(NamedTuple):
    nodes: frozenset[ir.Node]
    reason: str


def is_yes(answer: object) -> bool:
    return not isinstance(answer, str) and bool(answer)


class Matcher:
    def __init__(self, edges: Edges, claimed: Container[ir.Node]) -> None:
        self._edges = edges
        self._claimed = claimed
        self._misses: list[Miss] = []

    def matches(self, steps: Sequence[Step | Grow], seed: ir.Node) -> Iterator[State]:
        for state, last in self._chain(steps, State(frozenset(), {}), None, seed):
            inner = self.in_order(state.nodes - state.shared - {last})
            reasons = (why_visible(value, state.nodes) for node in inner for value in node.outputs)
            if reason := next(filter(None, reasons), None):
                self._misses.append(Miss(state.nodes, reason))
            else:
                yield state

    def passes(self, test: Callable[[Any], object] | None, subject: Any, nodes: Iterable[ir.Node]) -> bool:
        """Run a user's test, and keep its reason if it gives one."""
        answer = True if test is None else test(subject)
        if isinstance(answer, str):
            self._misses.append(Miss(frozenset(nodes), answer))
        return is_yes(answer)

    def nearest_miss(self, taken: Collection[ir.Node]) -> Miss | None:
        """Return the largest attempt that would have taken something more."""
        misses = [miss for miss in self._misses if not miss.nodes.issubset(taken)]
        return max(misses, key=lambda miss: len(miss.nodes), default=None)

    def in_order(self, nodes: Collection[ir.Node]) -> list[ir.Node]:
        return sorted(nodes, key=self._edges.position.__getitem__) if len(nodes) > 1 else list(nodes)

    def _is_free(self, node: ir.Node) -> bool:
        return node in self._edges.position and node not in self._claimed

    def _readers(self, node: ir.Node) -> list[ir.Node]:
        """Return the free nodes of this graph that have one of the node's results as an operand."""
        return self.in_order({reader for value in node.outputs for reader, _ in value.uses() if self._is_free(reader)})

    def _chain(
        self, steps: Sequence[Step | Grow], state: State, last: ir.Node | None, seed: ir.Node
    ) -> Iterator[tuple[State, ir.Node]]:
        if not steps:
            if last is not None:
                yield state, last
            return
        step, rest = steps[0], steps[1:]
        if isinstance(step, Grow):
            for grown, end in self._grow(step, state, last, seed):
                yield from self._chain(rest, grown, end, seed)
            return
        for node in [seed] if last is None else self._readers(last):
            if node in state.nodes or not step.fits(node):
                continue
            if last is not None and step.at is not None and not _reads_at(node, step.at, last):
                reason = f"{node.name} does not read {last.outputs[0].name} as input {step.at}"
                self._misses.append(Miss(state.nodes | {node}, reason))
                continue
            for extended in self._step(step, node, state):
                yield from self._chain(rest, extended, node, seed)
        if step.optional:
            yield from self._chain(rest, state, last, seed)

    def _step(self, step: Step, node: ir.Node, state: State) -> Iterator[State]:
        nodes = state.nodes | {node}
        if step.name is not None and state.bound.get(step.name, node) is not node:
            return
        if isinstance(step, OneOf):
            for choice in step.choices:
                if choice.fits(node):
                    yield from self._step(choice, node, state.bind(step.name, node))
            return
        if not self.passes(step.where, node, nodes):
            return
        state = state._replace(nodes=nodes, shared=state.shared | {node} if step.shared else state.shared)
        state = state.bind(step.name, node)
        operands = [*node.inputs, *[None] * (len(step.inputs) - len(node.inputs))]
        yield from self._operands(step.inputs, operands, state)
        if step.commutative and step.inputs and len(operands) > 1:
            yield from self._operands(step.inputs, [operands[1], operands[0], *operands[2:]], state)

    def _operands(
        self, patterns: Sequence[Step | Operand | None], values: Sequence[ir.Value | None], state: State
    ) -> Iterator[State]:
        if not patterns:
            yield state
            return
        for extended in self._operand(patterns[0], values[0], state):
            yield from self._operands(patterns[1:], values[1:], extended)

    def _operand(self, pattern: Step | Operand | None, value: ir.Value | None, state: State) -> Iterator[State]:
        if pattern is None:
            yield state
        elif isinstance(pattern, Operand):
            same = pattern.name is None or state.bound.get(pattern.name, value) is value
            if value is not None and same and self.passes(pattern.where, value, state.nodes):
                yield state.bind(pattern.name, value)
        else:
            producer = None if value is None else value.producer()
            if producer is not None and pattern.fits(producer) and self._is_free(producer):
                yield from self._step(pattern, producer, state)
            if pattern.optional:
                yield from self._operand(pattern.inputs[0] if pattern.inputs else None, value, state)

    def _grow(self, grow: Grow, state: State, last: ir.Node | None, seed: ir.Node) -> Iterator[tuple[State, ir.Node]]:
        """Yield the state and the last node for each place at which the tail could end."""
        if last is None and not self.passes(grow.accepts, seed, [seed]):
            return
        start = seed if last is None else last
        path, ends = self._downstream(grow, state.nodes | {start}, start)
        for length in reversed(ends):
            tail = {*path[:length], *([seed] if last is None else [])}
            if grow.upstream:
                tail |= self._upstream(grow, state.nodes | tail, tail | {start} if grow.shared else tail)
            grown = state._replace(nodes=state.nodes | tail).bind(grow.name, self.in_order(tail))
            if grow.shared:
                grown = grown._replace(shared=state.shared | tail | {start}, droppable=state.droppable | tail)
            yield grown, path[length - 1] if length else start

    def _downstream(self, grow: Grow, matched: frozenset[ir.Node], start: ir.Node) -> tuple[list[ir.Node], list[int]]:
        """Add readers in graph order. Return them, and the counts at which only the latest is seen from outside."""
        edges = self._edges
        members = set(matched)
        path: list[ir.Node] = []
        ends = [0]
        visible = list(start.outputs)
        offered = set(matched)
        queue: list[int] = []
        latest = start
        while len(members) < grow.limit:
            readers = [reader for reader in self._readers(latest) if reader not in offered]
            offered.update(readers)
            accepted = [reader for reader in readers if self.passes(grow.accepts, reader, (*members, reader))]
            for reader in accepted:
                heapq.heappush(queue, edges.position[reader])
            if not queue:
                break
            latest = edges.nodes[heapq.heappop(queue)]
            members.add(latest)
            path.append(latest)
            visible = [value for value in visible if why_visible(value, members)]
            if grow.shared or not visible:
                ends.append(len(path))
            else:
                # A reader that is not waiting its turn will never join, so no longer tail has one result.
                hopeful = members.union(edges.nodes[index] for index in queue)
                if any(why_visible(value, hopeful) for value in visible):
                    break
            visible += latest.outputs
        if ends[-1] < len(path):
            end = path[ends[-1] - 1] if ends[-1] else start
            attempt = matched.union(path[: ends[-1] + 1])
            reasons = (why_visible(value, attempt) for value in end.outputs)
            if reason := next(filter(None, reasons), None):
                self._misses.append(Miss(attempt, reason))
        return path, ends

    def _upstream(self, grow: Grow, matched: frozenset[ir.Node], starts: set[ir.Node]) -> set[ir.Node]:
        members = set(matched)
        pending = self.in_order(starts)
        while pending:
            for value in pending.pop().inputs:
                producer = None if value is None else value.producer()
                if producer is None or producer in members or not self._is_free(producer):
                    continue
                is_private = not any(why_visible(output, members) for output in producer.outputs)
                if len(members) < grow.limit and (grow.shared or is_private) and is_yes(grow.accepts(producer)):
                    members.add(producer)
                    pending.append(producer)
        return members - matched


def _reads_at(node: ir.Node, position: int, producer: ir.Node) -> bool:
    return position < len(node.inputs) and node.inputs[position] in producer.outputs
