"""Runs one lowered graph: native segments, host operators and control flow, in order."""

import functools
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from graphweld.kernels.nodes import Graph, Node, Value
from graphweld.kernels.store import Store
from graphweld.operators import record_of
from graphweld.runtime.control_flow import bind_control_flow, operand_count
from graphweld.runtime.host import Plugin, Run, bind_operator, bind_plugin, failure
from graphweld.runtime.placement import PlacedStep
from graphweld.runtime.regions import HostNode, Segment, split
from graphweld.runtime.regions.caches import Cache, as_array
from graphweld.runtime.regions.loops import NativeLoop

# Values live in numbered slots. Omitted inputs read the first, and omitted outputs write the second.
_ABSENT, _DISCARDED = 0, 1

Watcher = Callable[[Value | None, Any], None]


@dataclass(eq=False)
class _Task:
    source: Segment | HostNode
    run: Run
    steps: list[PlacedStep]
    bodies: Mapping[str, "Executor"] = field(default_factory=dict)
    reads: tuple[int, ...] = ()
    writes: tuple[int, ...] = ()
    frees: list[int] = field(default_factory=list)


class Executor:
    """Takes the graph's inputs and then the `captured` values. It keeps nothing of a run, so threads can share it.

    `fresh` says of each output whether it is a new array that nothing else refers to.
    The body of a loop `repeats`, and has a `native_body` if a native loop can run it.
    """

    def __init__(
        self,
        graph: Graph,
        store: Store,
        plugins: Mapping[Node, Plugin],
        captured: Sequence[Value | None] = (),
        repeats: bool = False,
    ) -> None:
        sources = split(graph.nodes, set(graph.outputs), store, plugins, graph.inputs if repeats else ())
        self._tasks = [_bind(source, store, plugins) for source in sources]
        lone = sources[0] if repeats and len(sources) == 1 else None
        self.native_body = lone if isinstance(lone, Segment) and lone.can_repeat(graph.inputs) else None
        self.steps = [step for task in self._tasks for step in task.steps]
        self._assign_slots((*graph.inputs, *captured), graph.outputs)
        native = {slot for task in self._tasks for slot in _fresh_outputs(task)}
        self.constants = [at for at, value in enumerate(graph.outputs) if value.constant is not None]
        self.fresh = [slot in native and slot not in self._results[:at] for at, slot in enumerate(self._results)]
        self.uses_host = not all(map(_leaves_numpy_idle, self._tasks))

    def run(self, arrays: list[Any], call: Callable[[_Task, list[Any]], Sequence[Any]] | None = None) -> list[Any]:
        slots = [None, None, *arrays, *self._initial]
        for task in self._tasks:
            operands = []
            for slot in task.reads:  # quicker than a comprehension, for so few
                operands.append(slots[slot])
            results = task.run(operands) if call is None else call(task, operands)
            for slot, result in zip(task.writes, results):  # noqa: B905 (trailing outputs may be omitted)
                slots[slot] = result
            operands = results = result = []
            for slot in task.frees:
                slots[slot] = None
        return [slots[slot] for slot in self._results]

    def run_for_fresh_constants(self, arrays: list[Any]) -> list[Any]:
        """A branch often gives an empty constant where the other gives a cache, which should not be copied for that."""
        results = self.run(arrays)
        for at in self.constants:
            results[at] = results[at].copy()
        return results

    def profile(self, arrays: list[Any], tally: np.ndarray, see: Watcher | None = None) -> list[Any]:
        """Run, and add to the row of `tally` for each of `steps` its seconds and its number of calls."""
        start = 0

        def call(task: _Task, operands: list[Any]) -> Sequence[Any]:
            nonlocal start
            own = tally[start : start + len(task.steps)]
            start += len(task.steps)
            results = _profile(task, operands, own, see)
            if see is not None:
                ends = task.source.node if isinstance(task.source, HostNode) else task.source
                for value, array in (
                    *zip(ends.inputs, operands, strict=True),
                    *zip(ends.outputs, results, strict=False),
                ):
                    see(value, array)
            return results

        return self.run(arrays, call)

    def close(self) -> None:
        for task in self._tasks:
            if not isinstance(task.source, HostNode):
                task.source.close()
            for body in task.bodies.values():
                body.close()

    def _assign_slots(self, inputs: Sequence[Value | None], outputs: Sequence[Value]) -> None:
        slots = {value: _DISCARDED + 1 + index for index, value in enumerate(inputs)}
        slots[None] = _ABSENT
        self._initial: list[np.ndarray | None] = []

        def slot_of(value: Value | None) -> int:
            if value is not None and value not in slots:
                slots[value] = _DISCARDED + 1 + len(inputs) + len(self._initial)
                self._initial.append(value.constant)
            return slots[value]

        last_use: dict[int, _Task] = {}
        for task in self._tasks:
            ends = task.source.node if isinstance(task.source, HostNode) else task.source
            task.reads = tuple(slot_of(value) for value in ends.inputs)
            task.writes = tuple(_DISCARDED if value is None else slot_of(value) for value in ends.outputs)
            last_use.update((slot, task) for slot in task.reads if slot in last_use)
            last_use.update((slot, task) for slot in task.writes)
        self._results = [slot_of(value) for value in outputs]
        for slot in last_use.keys() - set(self._results):
            last_use[slot].frees.append(slot)


def _bind(source: Segment | HostNode, store: Store, plugins: Mapping[Node, Plugin]) -> _Task:
    if not isinstance(source, HostNode):
        return _Task(source, source.run, source.steps)
    node = source.node
    if not node.graphs:
        run, step = bind_plugin(source, plugins[node]) if node in plugins else bind_operator(source)
        return _Task(source, _on_arrays(run), [step])
    captured = node.inputs[operand_count(node) :]
    if any(value is None for value in captured):
        raise failure(node, "it has more inputs than its body")
    repeats = node.op.type in ("Loop", "Scan") and store.disabled.isdisjoint(("native", "native_loops"))
    bodies = {name: Executor(graph, store, plugins, captured, repeats) for name, graph in node.graphs.items()}
    segment = bodies["body"].native_body if repeats else None
    native = None if segment is None else NativeLoop(node, captured, segment, store)
    if node.op.type == "If":
        runs = {name: body.run_for_fresh_constants for name, body in bodies.items()}
        run = bind_control_flow(node, runs)
    else:
        run = _on_arrays(bind_control_flow(node, {name: body.run for name, body in bodies.items()}, native))
    step = PlacedStep((node.name,), source.property, node.op.type, "generated" if native else "host", "control flow")
    return _Task(source, run, [step, *(inner for body in bodies.values() for inner in body.steps)], bodies)


def _on_arrays(run: Run) -> Run:
    """Only segments and the branches of an If know what to do with a stream's cache."""
    return lambda operands: run([*map(as_array, operands)] if Cache in map(type, operands) else operands)


def _leaves_numpy_idle(task: _Task) -> bool:
    return not isinstance(task.source, HostNode) or record_of(task.source.node.op).repacks


def _fresh_outputs(task: _Task) -> Iterable[int]:
    """The slots that the task fills with arrays of their own."""
    if not isinstance(task.source, HostNode) or record_of(task.source.node.op).repacks:
        return task.writes
    if task.source.node.op.type != "If" or not task.bodies:
        return ()
    branches = task.bodies.values()
    return [slot for at, slot in enumerate(task.writes) if all(b.fresh[at] or at in b.constants for b in branches)]


def _profile(task: _Task, operands: list[Any], tally: np.ndarray, see: Watcher | None) -> Sequence[Any]:
    if not isinstance(task.source, HostNode):
        outputs, spent = task.source.profile(operands)
        tally[:, 0] += spent
        tally[:, 1] += 1
        return outputs

    def run_body(body: Executor, own: np.ndarray, arrays: list[Any]) -> list[Any]:
        began = time.perf_counter()
        results = body.profile(arrays, own, see)
        tally[0, 0] -= time.perf_counter() - began  # the node itself is charged only for what its bodies are not
        return results

    bodies: dict[str, Run] = {}
    start = 1
    for name, body in task.bodies.items():
        bodies[name] = functools.partial(run_body, body, tally[start : start + len(body.steps)])
        start += len(body.steps)
    seconds = tally[:, 0]
    is_native, before = bool(bodies) and task.steps[0].tier == "generated", seconds.copy()
    run = bind_control_flow(task.source.node, bodies) if bodies else task.run
    began = time.perf_counter()
    results = run(operands)
    tally[0] += time.perf_counter() - began, 1
    if is_native:  # its steps were timed from Python, so they share out the time of a real run
        began = time.perf_counter()
        task.run(operands)
        seconds[:] = before + (seconds - before) * ((time.perf_counter() - began) / (seconds - before).sum())
    return results
