"""Nodes that run as one plan for each set of input shapes."""

import operator
import weakref
from collections.abc import Hashable, Sequence

import numpy as np

from graphweld.errors import GraphweldError
from graphweld.kernels.kernel import operators_of
from graphweld.kernels.movement.copy import Copier
from graphweld.kernels.nodes import Value
from graphweld.kernels.store import Store
from graphweld.kernels.tensors import Shape
from graphweld.kernels.threads.pool import Pool
from graphweld.operators import record_of
from graphweld.runtime.host import failure
from graphweld.runtime.placement import Step
from graphweld.runtime.regions.joining import find_shares
from graphweld.runtime.regions.members import Member, Role, pair_twins
from graphweld.runtime.regions.plan import Plan
from graphweld.runtime.regions.planner import SegmentPlanner
from graphweld.runtime.regions.replanner import Replanner
from graphweld.runtime.regions.workspace import Workspace
from graphweld.runtime.resources import default_thread_count, memory_limit

PLAN_CACHE_BYTES = 48 << 20


class _Shared:
    """What the segments of a session share. Every change is one dict or list operation, so there is no lock."""

    def __init__(self, store: Store) -> None:
        self.pool = Pool(store, default_thread_count())
        self.idle: list[Workspace] = []
        self.plans: dict[Hashable, Plan] = {}
        self._bytes = 0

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
        pair_twins(members)
        deciding = _deciding_values(members)
        self._deciding = [index for index, value in enumerate(self.inputs) if value in deciding]
        if store not in _shared:
            _shared[store] = _Shared(store)
        self._shared, self._identity = _shared[store], object()
        self._last_shapes: list[Shape] = []
        self._replanners: list[Replanner] = []
        self._groups = _group_for_steps(members)
        self.steps = [_describe(group) for group in self._groups]

    def run(self, arrays: list[np.ndarray], seconds: dict[Member, float] | None = None) -> list[np.ndarray]:
        shared = self._shared
        key = self._identity, *[(array.shape, array.dtype) for array in arrays]
        if self._deciding:
            key += tuple([arrays[index].tobytes() for index in self._deciding])
        plan = shared.plans.get(key)
        if plan is None:
            plan = self._plan(arrays)
            if self._keeps_plans:
                shared.remember(key, plan)
        try:
            workspace = shared.idle.pop()
        except IndexError:
            workspace = Workspace(shared.pool, self._store.threads)
        try:
            results = plan.run(arrays, workspace, seconds)
        except MemoryError as error:
            raise failure(self._members[-1].node, error) from error
        if self._keeps_arena:
            shared.idle.append(workspace)
        return results

    def profile(self, arrays: list[np.ndarray]) -> list[float]:
        """The seconds that each of `steps` takes in one run."""
        seconds = dict.fromkeys(self._members, 0.0)
        self.run(arrays, seconds)
        return [sum(seconds[member] for member in group) for group in self._groups]

    def close(self) -> None:
        self._shared.idle.clear()
        self._shared.plans.clear()
        self._replanners.clear()

    def _planner_for(self, shapes: list[Shape]) -> SegmentPlanner:
        """Keeping track of changes pays only if some input has the shape that it had in the last plan."""
        last, self._last_shapes = self._last_shapes, shapes
        if not self._keeps_plans or not any(map(operator.eq, last, shapes)):
            return SegmentPlanner(self._copier, self._store, self._shares)
        try:
            planner = self._replanners.pop()
        except IndexError:
            return Replanner(self._copier, self._store, self._shares)
        planner.restart()
        return planner

    def _plan(self, arrays: Sequence[np.ndarray]) -> Plan:
        planner = self._planner_for([array.shape for array in arrays])
        for index, (value, array) in enumerate(zip(self.inputs, arrays, strict=True)):
            planner.add_input(value, array, index in self._deciding)
        with np.errstate(all="ignore"):
            for member in self._members:
                planner.add(member)
        outputs = [planner.add_output(value) for value in self.outputs]
        plan = Plan(planner, outputs, "parallel_nodes" not in self._store.disabled)
        if isinstance(planner, Replanner):
            self._replanners = [planner]
        plan.size += sum(arrays[index].nbytes * 2 for index in self._deciding)
        if plan.needs.arena > memory_limit():
            shapes = ", ".join(f"{value.name} {array.shape}" for value, array in zip(self.inputs, arrays, strict=True))
            raise GraphweldError(f"the inputs {shapes} need {plan.needs.arena >> 20} MiB, more than this machine has")
        return plan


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


def _describe(group: Sequence[Member]) -> Step:
    first, names = group[0], tuple(name for member in group for name in member.names)
    if first.role == Role.FOLDED:
        return Step(names, None, "shape arithmetic", "host", "evaluated once for each input shape")
    if first.role == Role.VIEW:
        return Step(names, None, "views", "generated")
    if first.kernel is None:
        return Step(names, first.property, first.node.op.type, "host", first.reason)
    return Step(names, first.property, first.kernel.name, first.kernel.tier, first.reason)
