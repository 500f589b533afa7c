"""Finds all the groups that one property wants in one graph, without changing the graph."""

import copy
from collections import deque
from typing import NamedTuple

import onnx_ir as ir

from graphweld.errors import GraphweldError
from graphweld.partitioner.blame import call_hook, describe, hook_failed
from graphweld.partitioner.contraction import Contraction
from graphweld.partitioner.decisions import Decision
from graphweld.partitioner.edges import Edges
from graphweld.partitioner.patterns import Chain
from graphweld.partitioner.properties import Property
from graphweld.partitioner.selectors import Predicate, Selector
from graphweld.partitioner.sweep import sweep
from graphweld.system.caching import cached_property

# A growing group is checked for cycles at this size and at each doubling. A selector that accepts nearly
# everything would otherwise flood the whole graph from every seed.
_FIRST_CHECK = 128


class Match(NamedTuple):
    nodes: list[ir.Node]
    selector: Selector


class Search:
    def __init__(self, owner: Property, graph: ir.Graph, decisions: list[Decision]) -> None:
        self._owner = owner
        self._edges = Edges(graph)
        self._decisions = decisions
        self._claimed: set[ir.Node] = set()

    @cached_property
    def _contraction(self) -> Contraction:
        return Contraction(self._edges.producers)

    def find_matches(self) -> list[Match]:
        """Return the groups in an order in which they can run."""
        nodes = self._edges.nodes
        if not nodes:
            return []
        first = self._new_selector(nodes[0])
        if type(first) is Predicate:
            return self._sweep(first)
        found: list[tuple[list[int], Selector]] = []
        unused: Selector | None = first
        seed_types = first.seed_types
        for index, seed in enumerate(nodes):
            if (seed_types is not None and seed.op_type not in seed_types) or seed in self._claimed:
                continue
            selector = self._new_selector(seed) if unused is None else unused
            unused = None
            if isinstance(selector, Chain):
                # A property may hand out one pattern every time, and each match needs its own bindings.
                selector = copy.copy(selector)
                selector.search_in(self._edges, self._claimed)
            if call_hook(self._owner.name, (seed,), selector, "select", seed):
                found += [(members, selector) for members in self._claim(index, selector)]
            self._collect_near_misses(selector, seed)
        found.sort(key=lambda group: self._contraction.rank[self._contraction.find(group[0][0])])
        return [Match([nodes[member] for member in members], selector) for members, selector in found]

    def _new_selector(self, seed: ir.Node) -> Selector:
        selector = call_hook(self._owner.name, (seed,), self._owner, "create_selector")
        if isinstance(selector, Selector):
            return selector
        if callable(selector) and not isinstance(selector, type):
            return Predicate(selector)
        raise GraphweldError(
            f"property {self._owner.name!r}: create_selector must return a Selector instance or a predicate, "
            f"not {selector!r}"
        )

    def _sweep(self, predicate: Predicate) -> list[Match]:
        nodes = self._edges.nodes
        accepted = []
        try:
            for node in nodes:
                accepted.append(bool(predicate.accepts(node)))
                if predicate._near_misses:
                    self._collect_near_misses(predicate, node)
        except Exception as error:
            raise hook_failed(self._owner.name, "its predicate", (nodes[len(accepted)],), error) from error
        if not any(accepted):
            return []
        groups = sweep(self._edges.producers, accepted, predicate.connected)
        return [Match([nodes[member] for member in members], predicate) for members in groups]

    def _claim(self, seed: int, selector: Selector) -> list[list[int]]:
        """Grow and filter one group. What the filter keeps is split if it would close a cycle."""
        nodes = self._edges.nodes
        excluded: set[int] = set()
        while True:
            members, offenders = self._grow(seed, selector, excluded)
            if not offenders:
                break
            offender = nodes[min(offenders & members)]
            self._record(
                (nodes[seed], offender), f"grouping {offender.name} with {nodes[seed].name} would make a cycle"
            )
            excluded |= offenders
            call_hook(self._owner.name, (nodes[seed],), selector, "reset")
        kept = self._filter(nodes[seed], selector, sorted(members))
        if not kept:
            return []
        groups = [kept] if len(kept) == len(members) else self._contraction.stages(kept)
        for group in groups:
            self._contraction.merge(group)
        self._claimed.update(nodes[member] for member in kept)
        return groups

    def _grow(self, seed: int, selector: Selector, excluded: set[int]) -> tuple[set[int], set[int]]:
        """Return the members, and the nodes to exclude before trying again if they close a cycle."""
        edges, nodes = self._edges, self._edges.nodes
        members = {seed}
        passed_over: set[int] = set()
        queue = deque(members)
        next_check = _FIRST_CHECK
        directions = ((edges.producers, "select_input"), (edges.consumers, "select_output"))
        while queue:
            member = queue.popleft()
            for neighbours, offer in directions:
                for neighbour in neighbours[member]:
                    if neighbour in members:
                        continue
                    pair = (nodes[member], nodes[neighbour])
                    is_free = neighbour not in excluded and nodes[neighbour] not in self._claimed
                    if is_free and call_hook(self._owner.name, pair, selector, offer, *pair):
                        members.add(neighbour)
                        queue.append(neighbour)
                    else:
                        passed_over.add(neighbour)
            if len(members) > 1 and (not queue or len(members) >= next_check):
                next_check = 2 * len(members)
                if offenders := self._offenders(seed, members, passed_over - members):
                    return members, offenders
        return members, set()

    def _offenders(self, seed: int, members: set[int], outside: set[int]) -> set[int]:
        """If a path leaves the members and comes back, return the nodes on its far side from the seed."""
        contraction = self._contraction
        ranks = [contraction.rank[member] for member in members]
        outside = {contraction.find(node) for node in outside}
        exits = {node for node in outside if not contraction.predecessors[node].isdisjoint(members)}
        downstream = contraction.descendants(exits, max(ranks))
        if seed in downstream:
            return contraction.ancestors(exits & contraction.ancestors([seed], min(ranks)), min(ranks)) - outside
        return set() if downstream.isdisjoint(members) else downstream - outside

    def _filter(self, seed: ir.Node, selector: Selector, members: list[int]) -> list[int]:
        candidates = {self._edges.nodes[member]: member for member in members}
        try:
            kept = list(selector.filter(list(candidates)))
        except Exception as error:
            raise hook_failed(self._owner.name, "filter", (seed,), error) from error
        for node in kept:
            if not isinstance(node, ir.Node) or node not in candidates:
                stranger = describe([node]) if isinstance(node, ir.Node) else repr(node)
                raise GraphweldError(
                    f"property {self._owner.name!r}: filter returned {stranger}, "
                    f"which is not among the candidates grown from {describe([seed])}"
                )
        return sorted({candidates[node] for node in kept})

    def _collect_near_misses(self, selector: Selector, seed: ir.Node) -> None:
        if selector._near_misses:
            for missed, reason in dict.fromkeys(selector._near_misses):
                self._record(missed or (seed,), reason)
            selector._near_misses = ()

    def _record(self, nodes: tuple[ir.Node, ...], reason: str) -> None:
        self._decisions.append(Decision(self._owner.name, tuple(node.name or "" for node in nodes), False, reason))
