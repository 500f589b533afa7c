"""Groups the nodes that a stateless predicate accepts, in one pass over the graph."""

from collections.abc import Sequence

from graphweld.partitioner.contraction import Contraction, find_root

_Producers = Sequence[Sequence[int]]


def sweep(producers: _Producers, accepted: Sequence[bool], connected: bool) -> list[list[int]]:
    """Return groups of positions, in an order in which they can run.

    Without `connected`, no partition has fewer groups. With it, no two groups that touch could be merged.
    """
    levels = _levels(producers, accepted)
    labels = _pieces(producers, accepted, levels) if connected else levels
    groups: dict[int, list[int]] = {}
    for node, label in enumerate(labels):
        if accepted[node]:
            groups.setdefault(label, []).append(node)
    return [groups[label] for label in sorted(groups)]


def _levels(producers: _Producers, accepted: Sequence[bool]) -> list[int]:
    """Give each node the lowest level that is not below its producers': odd if it is accepted, else even.

    No path can leave a level and come back, so any part of one level can be a group.
    """
    levels: list[int] = []
    for sources, wanted in zip(producers, accepted, strict=True):
        level = 0
        for source in sources:
            if levels[source] > level:
                level = levels[source]
        levels.append(level if level % 2 == wanted else level + 1)
    return levels


def _pieces(producers: _Producers, accepted: Sequence[bool], levels: list[int]) -> list[int]:
    """Label each node with the rank of its connected piece."""
    parents = list(range(len(producers)))
    for node, sources in enumerate(producers):
        if accepted[node]:
            for source in sources:
                if levels[source] == levels[node]:
                    parents[find_root(parents, node)] = find_root(parents, source)
    roots = sorted((node for node, parent in enumerate(parents) if node == parent), key=levels.__getitem__)
    number = {root: index for index, root in enumerate(roots)}
    piece = [number[find_root(parents, node)] for node in range(len(producers))]

    sources_of: list[set[int]] = [set() for _ in roots]
    for node, sources in enumerate(producers):
        for source in sources:
            if piece[source] != piece[node]:
                sources_of[piece[node]].add(piece[source])
    contraction = Contraction(sources_of)
    _join_neighbours(contraction, [accepted[root] for root in roots])
    ranks = [contraction.rank[contraction.find(index)] for index in range(len(roots))]
    return [ranks[index] for index in piece]


def _join_neighbours(contraction: Contraction, accepted: list[bool]) -> None:
    """Merge pieces across levels. The sweep puts each as early as it can go, which may be far from its readers."""
    pairs = [
        (source, target)
        for target, sources in enumerate(contraction.predecessors)
        if accepted[target]
        for source in sorted(sources, reverse=True)
        if accepted[source]
    ]
    # A detour may run through a piece that is merged later, so refused pairs get another turn.
    while True:
        refused = []
        for pair in pairs:
            source, target = map(contraction.find, pair)
            if source == target:
                continue
            if contraction.has_detour(source, target):
                refused.append((source, target))
            else:
                contraction.merge((source, target))
        if len(refused) == len(pairs):
            return
        pairs = list(dict.fromkeys(refused))
