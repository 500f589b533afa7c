"""Cuts a graph's nodes into segments and host nodes."""

import itertools
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence

from graphweld.kernels.nodes import Node, Value
from graphweld.kernels.store import Store
from graphweld.operators import bind, record_of
from graphweld.runtime.host import HostNode, Plugin
from graphweld.runtime.regions.members import Member, Role, assign_roles
from graphweld.runtime.regions.race import LayerRace
from graphweld.runtime.regions.segment import Segment, can_repeat

_REGION = "static_shape:1"


def split(
    nodes: Sequence[Node],
    needed: Collection[Value],
    store: Store,
    plugins: Mapping[Node, Plugin],
    changing: Collection[Value] = (),
) -> list[Segment | HostNode]:
    """Build the kernels, and give the order to run. A static region puts several nodes in one segment.

    So does the body of a loop, if it can be all native. `changing` are then its inputs that differ between trips.
    """
    race = LayerRace(nodes, store) if store.tune else None
    pieces = [(piece, node) for node in nodes for piece in _pieces(node, store, race, plugins)]
    members = [member for piece, _ in pieces for member in piece]
    if is_whole := bool(changing and members) and can_repeat(members, changing):
        pieces = [(members, next((node for node in nodes if node.kind == _REGION), nodes[0]))]
    readers = Counter(value for piece, _ in pieces for member in piece for value in member.reads)
    conditions = {node.inputs[0] for node in nodes if node.op.type == "If" and node.inputs}
    order: list[Segment | HostNode] = []
    for piece, source in pieces:
        if len(piece) == 1 and piece[0].role != Role.NATIVE and not is_whole:
            order.append(HostNode(piece[0].node, piece[0].property, piece[0].reason))
            continue
        if len(piece) == 1 and _is_small_test(piece[0].node, conditions):
            order.append(HostNode(piece[0].node, piece[0].property, "NumPy is quicker at one element"))
            continue
        inside = Counter(value for member in piece for value in member.reads)
        written = [value for member in piece for value in member.node.outputs if value is not None]
        outputs = [value for value in written if value in needed or readers[value] > inside[value]]
        options = source.op.attributes if source.kind == _REGION else {}
        keeps_arena, keeps_plans = (bool(options.get(name, 1)) for name in ("static_alloc", "static_shape"))
        order.append(Segment(piece, outputs, store, keeps_arena, keeps_plans))
    return order


def _is_small_test(node: Node, conditions: set[Value | None]) -> bool:
    """Whether the node is one operator on single elements, that chooses a branch."""
    if node.body is not None or conditions.isdisjoint(node.outputs) or not record_of(node.op).elementwise:
        return False
    return all(value is not None and value.shape in ((), (1,)) for value in node.inputs) and bind(node.op) is not None


def _pieces(node: Node, store: Store, race: LayerRace | None, plugins: Mapping[Node, Plugin]) -> Iterator[list[Member]]:
    is_region = node.kind == _REGION and node.body is not None
    members = assign_roles(node.body or () if is_region else [node], store, race, plugins)
    for joined, run in itertools.groupby(members, lambda member: is_region and member.role != Role.OUTSIDE):
        if joined:
            yield _host_first(list(run))
        else:
            yield from ([member] for member in run)


def _host_first(members: list[Member]) -> list[Member]:
    """Move what no kernel feeds to the front, so that the kernels follow one another in a single native call."""
    late: set[Value | None] = set()
    front: list[Member] = []
    back: list[Member] = []
    for member in members:
        if member.role == Role.NATIVE or late.intersection(member.reads):
            late.update(member.node.outputs)
            back.append(member)
        else:
            front.append(member)
    return front + back
