"""A directed acyclic graph whose vertices can be merged, with a topological order that stays up to date.

The order bounds every search to the ranks that a group spans, and a merge reorders only what lies in that
span, after Pearce and Kelly. Vertices are integers, whose sets iterate the same way on every run.
"""

import heapq
from collections.abc import Collection, Iterable, Sequence


class Contraction:
    def __init__(self, predecessors: Sequence[Iterable[int]]) -> None:
        """The vertices must be numbered in topological order."""
        self.rank = list(range(len(predecessors)))
        self.predecessors = [set(sources) for sources in predecessors]
        self.successors: list[set[int]] = [set() for _ in predecessors]
        for vertex, sources in enumerate(self.predecessors):
            for source in sources:
                self.successors[source].add(vertex)
        self._merged_into = list(self.rank)

    def find(self, vertex: int) -> int:
        """Return the vertex that now stands for this one."""
        return find_root(self._merged_into, vertex)

    def descendants(self, starts: Iterable[int], last_rank: int) -> set[int]:
        """Return the starts and all that they lead to, up to a rank."""
        return self._reach(starts, self.successors, 0, last_rank)

    def ancestors(self, starts: Iterable[int], first_rank: int) -> set[int]:
        """Return the starts and all that leads to them, down to a rank."""
        return self._reach(starts, self.predecessors, first_rank, len(self.rank))

    def _reach(self, starts: Iterable[int], neighbours: list[set[int]], first: int, last: int) -> set[int]:
        rank = self.rank
        seen = {vertex for vertex in starts if first <= rank[vertex] <= last}
        pending = list(seen)
        while pending:
            for vertex in neighbours[pending.pop()]:
                if vertex not in seen and first <= rank[vertex] <= last:
                    seen.add(vertex)
                    pending.append(vertex)
        return seen

    def has_detour(self, source: int, target: int) -> bool:
        """Whether a path of two or more edges leads from source to target."""
        first, last = self.rank[source], self.rank[target]
        start, goal, neighbours = source, target, self.successors
        # Starting at a hub would cost its whole degree for each of its neighbours.
        if len(self.successors[source]) > len(self.predecessors[target]):
            start, goal, neighbours = target, source, self.predecessors
        seen = {start}
        pending = [start]
        while pending:
            for vertex in neighbours[pending.pop()]:
                if vertex not in seen and first < self.rank[vertex] < last:
                    if goal in neighbours[vertex]:
                        return True
                    seen.add(vertex)
                    pending.append(vertex)
        return False

    def stages(self, members: Collection[int]) -> list[list[int]]:
        """Split the members into the fewest sets that can all be merged without a cycle."""
        inside = set(members)
        last = max(self.rank[member] for member in members)
        stage = dict.fromkeys(members, 0)
        queue = sorted((self.rank[member], member) for member in members)
        while queue:
            _, vertex = heapq.heappop(queue)
            for successor in self.successors[vertex]:
                if self.rank[successor] <= last:
                    if successor not in stage:
                        heapq.heappush(queue, (self.rank[successor], successor))
                    leaves = vertex in inside and successor not in inside
                    stage[successor] = max(stage.get(successor, 0), stage[vertex] + leaves)
        stages: dict[int, list[int]] = {}
        for member in members:
            stages.setdefault(stage[member], []).append(member)
        return [stages[number] for number in sorted(stages)]

    def merge(self, members: Collection[int]) -> int:
        """Contract the members, between which no path may run outside, and return the vertex that stands for them."""
        inside = set(members)
        rank = self._make_room(inside)
        leader = max(members, key=lambda member: len(self.successors[member]) + len(self.predecessors[member]))
        for member in inside - {leader}:
            self._merged_into[member] = leader
            for forward, backward in ((self.successors, self.predecessors), (self.predecessors, self.successors)):
                for neighbour in forward[member] - inside:
                    backward[neighbour].remove(member)
                    backward[neighbour].add(leader)
                    forward[leader].add(neighbour)
                forward[leader].discard(member)
                forward[member] = set()
        self.rank[leader] = rank
        return leader

    def _make_room(self, members: set[int]) -> int:
        """Move the members' ancestors before their descendants, and return a free rank between the two."""
        rank = self.rank
        first, last = min(rank[member] for member in members), max(rank[member] for member in members)
        after = self.descendants((member for member in members if rank[member] < last), last - 1) - members
        if not after:
            return last
        before = self.ancestors((member for member in members if rank[member] > first), first + 1) - members
        free = sorted(rank[vertex] for vertex in (*before, *members, *after))
        for vertices, ranks in ((before, free[: len(before)]), (after, free[-len(after) :])):
            for vertex, new_rank in zip(sorted(vertices, key=rank.__getitem__), ranks, strict=True):
                rank[vertex] = new_rank
        return free[len(before)]


def find_root(parents: list[int], vertex: int) -> int:
    """Union-find's look-up, with path halving."""
    while parents[vertex] != vertex:
        parents[vertex] = parents[parents[vertex]]
        vertex = parents[vertex]
    return vertex
