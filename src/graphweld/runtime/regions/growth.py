"""Decides when a segment gets a plan for many lengths, and keeps those plans."""

from collections.abc import Hashable, Sequence
from typing import Any

from graphweld.kernels.tensors import Shape
from graphweld.runtime.regions.caches import Cache
from graphweld.runtime.regions.plan import Binding, Plan

_KEPT_PLANS, _KEPT_INPUTS = 32, 4096
# Such a plan is slower to make. After this many that served one run each, most new shapes get an ordinary one.
_MOST_WASTED, _RETRY_EVERY = 4, 64


class Growth:
    """A segment grows when some inputs are as on an earlier run, and others are not: a new token, a longer cache.

    Threads share it without a lock. A change that is lost costs one more plan.
    """

    def __init__(self) -> None:
        self.plans: list[Plan] = []
        self._seen: set[Hashable] = set()
        self._last: Sequence[Shape] = ()
        self._wasted = 0

    def find(self, inputs: Sequence[Any]) -> tuple[Plan, Binding] | None:
        plans = self.plans
        for plan in plans:
            if (binding := plan.bind(inputs)) is not None:
                if plan is not plans[0]:
                    self.plans = [plan, *(other for other in plans if other is not plan)]
                self._wasted = 0
                return plan, binding
        return None

    def add(self, plan: Plan) -> None:
        self.plans = [plan, *self.plans[: _KEPT_PLANS - 1]]

    def free_axes(self, inputs: Sequence[Any], contents: dict[int, Hashable]) -> list[list[int]] | None:
        """The axes of each input that are to be lengths, or None if the plan should be for these shapes alone."""
        shapes = [item.shape for item in inputs]
        keys = [(index, shape, hash(contents.get(index))) for index, shape in enumerate(shapes)]
        is_new = [key not in self._seen for key in keys]
        if len(self._seen) > _KEPT_INPUTS:
            self._seen = set()
        self._seen.update(keys)
        last, self._last = self._last or shapes, shapes
        cached = [item.length for item in inputs if type(item) is Cache]
        if cached:  # only what is as long as a cache can have grown with it
            return [[axis for axis, size in enumerate(shape) if size >= min(cached) > 1] for shape in shapes]
        if all(is_new) or not any(is_new):
            return None
        self._wasted += 1
        if self._wasted > _MOST_WASTED and self._wasted % _RETRY_EVERY:
            return None
        return [
            [axis for axis, size in enumerate(shape) if new and before[axis : axis + 1] != (size,)]
            for shape, before, new in zip(shapes, last, is_new, strict=True)
        ]
