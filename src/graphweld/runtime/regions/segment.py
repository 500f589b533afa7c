"""Nodes that run as one plan for each set of input shapes."""

import contextlib
import weakref
from collections.abc import Collection, Hashable, Iterator, Sequence
from typing import Any

import numpy as np

from graphweld.errors import GraphweldError
from graphweld.kernels.kernel import operators_of
from graphweld.kernels.lengths import Trace
from graphweld.kernels.movement.copy import Copier, is_copyable
from graphweld.kernels.nodes import Value
from graphweld.kernels.store import Store
from graphweld.kernels.tensors import Tensor
from graphweld.kernels.threads.pool import Pool
from graphweld.operators import record_of
from graphweld.runtime.host import failure
from graphweld.runtime.placement import PlacedStep
from graphweld.runtime.regions.caches import Cache, as_array
from graphweld.runtime.regions.growth import Growth
from graphweld.runtime.regions.guards import is_guarded
from graphweld.runtime.regions.joining import find_shares
from graphweld.runtime.regions.members import Member, Role, find_repeats
from graphweld.runtime.regions.outputs import Outputs
from graphweld.runtime.regions.plan import Binding, Plan
from graphweld.runtime.regions.planner import SegmentPlanner
from graphweld.runtime.regions.tracing import TracingPlanner
from graphweld.runtime.regions.workspace import Workspace
from graphweld.runtime.resources import cpu_limit, memory_limit

PLAN_CACHE_BYTES = 48 << 20


class _Shared:
    """What the segments of a session share. Every change is one dict or list operation, so there is no lock."""

    def __init__(self, store: Store) -> None:
        self.pool = Pool(store, cpu_limit())
        self.outputs = Outputs()
        self.idle: list[Workspace] = []
        self.plans: dict[Hashable, Plan] = {}
        self._threads, self._bytes = store.threads, 0

    def borrow_workspace(self) -> Workspace:
        try:
            return self.idle.pop()
        except IndexError:
            return Workspace(self.pool, self._threads)

    def remember(self, key: Hashable, plan: Plan) -> None:
        self.plans[key] = plan
        self._bytes += plan.size
        if self._bytes > PLAN_CACHE_BYTES:
            oldest_first = list(self.plans.copy().items())
            self._bytes = sum(old.size for _, old in oldest_first)
            for old_key, old in oldest_first[:-1]:
                if self._bytes > PLAN_CACHE_BYTES * 3 // 4:
                    self.plans.pop(old_key, None)
                    self._bytes -= old.size


_shared: weakref.WeakKeyDictionary[Store, _Shared] = weakref.WeakKeyDictionary()


class _CopyingPlanner(SegmentPlanner):
    def _can_be_read_in_its_slot(self, tensor: Tensor) -> bool:
        return not is_copyable(tensor) and super()._can_be_read_in_its_slot(tensor)


class Segment:
    """`run` is safe from many threads. It never writes its inputs, and the caller owns its outputs."""

    def __init__(
        self, members: Sequence[Member], outputs: Sequence[Value], store: Store, keeps_arena: bool, keeps_plans: bool
    ) -> None:
        written = {value for member in members for value in member.node.outputs}
        read = dict.fromkeys(value for member in members for value in member.reads)
        self.inputs = tuple(value for value in read if value not in written and value.constant is None)
        self.outputs = tuple(outputs)
        self._members, self._store, self._copier = members, store, Copier(store)
        self._keeps_arena, self._keeps_plans = keeps_arena, keeps_plans
        self._shares = {} if "concat_in_place" in store.disabled else find_shares(members)
        find_repeats(members)
        self._deciding_values = _deciding_values(members)
        self._deciding = [index for index, value in enumerate(self.inputs) if value in self._deciding_values]
        if store not in _shared:
            _shared[store] = _Shared(store)
        self._shared, self._identity = _shared[store], object()
        self._growth = Growth()
        self._groups = _group_for_steps(members)
        self.steps = [_describe(group) for group in self._groups]

    def run(self, arrays: list[Any], seconds: dict[Member, float] | None = None) -> list[np.ndarray]:
        shared = self._shared
        plan, binding = (self._growth.plans and self._find_traced(arrays)) or self._find_or_plan(arrays)
        workspace = shared.borrow_workspace()
        try:
            results = plan.run(arrays, binding, workspace, shared.outputs, seconds)
        except MemoryError as error:
            raise failure(self._members[-1].node, error) from error
        if self._keeps_arena:
            shared.idle.append(workspace)
        return results

    def can_repeat(self, changing: Collection[Value]) -> bool:
        return can_repeat(self._members, changing)

    @property
    def memory(self) -> Outputs:
        return self._shared.outputs

    def fixed_plan(self, arrays: Sequence[np.ndarray]) -> Plan:
        """A plan for just these shapes, which writes each output that varies to an array of its own."""
        key = "fixed", self._key(arrays)
        if (plan := self._shared.plans.get(key)) is None:
            with np.errstate(all="ignore"):
                plan = self._plan_for_shapes(_CopyingPlanner, key, arrays)
        return plan

    @contextlib.contextmanager
    def workspace_for(self, plan: Plan) -> Iterator[Workspace]:
        workspace = self._shared.borrow_workspace()
        workspace.fit(plan.needs)
        yield workspace
        if self._keeps_arena:
            self._shared.idle.append(workspace)

    def profile(self, arrays: list[np.ndarray]) -> tuple[list[np.ndarray], list[float]]:
        """The results of one run, and the seconds that each of `steps` took."""
        seconds = dict.fromkeys(self._members, 0.0)
        results = self.run(arrays, seconds)
        return results, [sum(seconds[member] for member in group) for group in self._groups]

    def close(self) -> None:
        self._shared.idle.clear()
        self._shared.plans.clear()
        self._shared.outputs.clear()
        self._growth = Growth()

    def _find_traced(self, arrays: Sequence[Any]) -> tuple[Plan, Binding] | None:
        with np.errstate(all="ignore"):
            return self._growth.find(arrays)

    def _key(self, arrays: Sequence[Any]) -> tuple[Hashable, ...]:
        key = self._identity, *[(array.shape, array.dtype) for array in arrays]
        if self._deciding:
            key += tuple([as_array(arrays[index]).tobytes() for index in self._deciding])
        return key

    def _find_or_plan(self, arrays: Sequence[Any]) -> tuple[Plan, Binding | None]:
        key = self._key(arrays)
        plan = self._shared.plans.get(key)
        if plan is not None:
            return plan, None
        with np.errstate(all="ignore"):
            free_axes = self._growth.free_axes(arrays, dict(zip(self._deciding, key[1 + len(arrays) :], strict=True)))
            has_caches = Cache in map(type, arrays)
            if free_axes is not None and self._keeps_plans and not is_guarded():
                # Whatever cannot take a length raises, and so does bad input. An ordinary plan tells them apart.
                with contextlib.suppress(Exception):
                    return self._plan_with_lengths(arrays, free_axes, Trace())
            if has_caches:
                return self._plan_with_lengths(arrays, [()] * len(arrays), Trace(pinned=True))
            return self._plan_for_shapes(SegmentPlanner, key, arrays), None

    def _plan_for_shapes(self, kind: type[SegmentPlanner], key: Hashable, arrays: Sequence[np.ndarray]) -> Plan:
        planner = kind(self._copier, self._store, self._shares)
        for index, (value, array) in enumerate(zip(self.inputs, arrays, strict=True)):
            planner.add_input(value, array, index in self._deciding)
        plan = self._finish(planner, arrays)
        if self._keeps_plans:
            self._shared.remember(key, plan)
        return plan

    def _plan_with_lengths(
        self, arrays: Sequence[Any], free_axes: Sequence[Collection[int]], trace: Trace
    ) -> tuple[Plan, Binding]:
        planner = TracingPlanner(self._copier, self._store, self._shares, self._deciding_values, trace)
        try:
            for index, value in enumerate(self.inputs):
                planner.trace_input(value, index, arrays[index], free_axes[index])
            plan = self._finish(planner, arrays)
        finally:
            trace.is_open = False
        binding = plan.bind(arrays)
        assert binding is not None, "a plan holds for the inputs that it was made for"
        if self._keeps_plans:
            self._growth.add(plan)
        return plan, binding

    def _finish(self, planner: SegmentPlanner, arrays: Sequence[Any]) -> Plan:
        for member in self._members:
            planner.add(member)
        outputs = [planner.add_output(value) for value in self.outputs]
        plan = Plan(planner, outputs, "parallel_nodes" not in self._store.disabled)
        plan.size += sum(as_array(arrays[index]).nbytes * 2 for index in self._deciding)
        if plan.needs.arena > memory_limit():
            shapes = ", ".join(f"{value.name} {array.shape}" for value, array in zip(self.inputs, arrays, strict=True))
            raise GraphweldError(f"the inputs {shapes} need {plan.needs.arena >> 20} MiB, more than this machine has")
        return plan


def can_repeat(members: Sequence[Member], changing: Collection[Value]) -> bool:
    """Whether one native table can compute the members, whatever the values in `changing` hold."""
    is_native = all(member.role in (Role.FOLDED, Role.VIEW, Role.NATIVE) for member in members)
    return is_native and _deciding_values(members).isdisjoint(changing)


def _deciding_values(members: Sequence[Member]) -> set[Value | None]:
    """The values whose contents, and not only whose shapes, a plan depends on."""
    deciding: set[Value | None] = set()
    for node in reversed([node for member in members for node in operators_of(member.node)]):
        if not record_of(node.op).reads_only_shape and any(value in deciding for value in node.outputs if value):
            deciding.update(node.inputs)
        positions = record_of(node.op).controls
        deciding.update(node.inputs[position] for position in positions if position < len(node.inputs))
    return deciding


def _group_for_steps(members: Sequence[Member]) -> list[list[Member]]:
    """A step for each node that does work on every run, one for all the views, and one for the shape arithmetic."""
    groups: dict[Member | Role, list[Member]] = {}
    for member in members:
        groups.setdefault(member.role if member.role in (Role.FOLDED, Role.VIEW) else member, []).append(member)
    return list(groups.values())


def _describe(group: Sequence[Member]) -> PlacedStep:
    first, names = group[0], tuple(name for member in group for name in member.names)
    if first.role == Role.FOLDED:
        return PlacedStep(names, None, "shape arithmetic", "host", "evaluated once for each input shape")
    if first.role == Role.VIEW:
        return PlacedStep(names, None, "views", "generated")
    if first.kernel is None:
        return PlacedStep(names, first.property, first.node.op.type, "host", first.reason)
    return PlacedStep(names, first.property, first.kernel.name, first.kernel.tier, first.reason)
