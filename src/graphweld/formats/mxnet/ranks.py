"""Finds the ranks of a model's inputs, by translating it with ever higher ones until they fit."""

import heapq
from collections.abc import Callable, Mapping
from typing import TypeVar

from graphweld.formats.mxnet.walk import NodeError

T = TypeVar("T")

_HIGHEST_RANK = 6
_ATTEMPTS_PER_INPUT = 24  # a misfit that no rank cures must be reported soon, however many inputs there are


def lowest_fit(attempt: Callable[[Mapping[str, int]], T], start: Mapping[str, int]) -> T:
    """The first attempt that succeeds, or the error of the one that got furthest.

    Each failure names the inputs behind the operand at fault. Only those are raised, singly or all together, and
    the search goes on from whichever ranks came furthest.
    """
    names = list(start)
    queue: list[tuple[tuple[float, ...], int, int, tuple[int, ...]]] = [((), 0, 0, tuple(start.values()))]
    seen = {queue[0][-1]}
    furthest: NodeError | None = None
    for _ in range(_ATTEMPTS_PER_INPUT * (len(names) + 1)):
        if not queue:
            break
        ranks = heapq.heappop(queue)[-1]
        try:
            return attempt(dict(zip(names, ranks, strict=True)))
        except NodeError as error:
            if error.suspects is None:
                raise
            if furthest is None or error.progress >= furthest.progress:
                furthest = error
            suspects = [name for name in names if name in error.suspects]
            priority = (*(-index for index in error.progress), float("inf"))
            for raised in [*([name] for name in suspects), suspects]:
                higher = tuple(rank + (name in raised) for name, rank in zip(names, ranks, strict=True))
                if higher not in seen and max(higher, default=0) <= _HIGHEST_RANK:
                    seen.add(higher)
                    heapq.heappush(queue, (priority, sum(higher), len(seen), higher))
    assert furthest is not None
    raise furthest
