"""Decides once, for every shape, how each node of a region runs."""

import enum
from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field

from graphweld.kernels.kernel import Declined, Kernel, operators_of
from graphweld.kernels.magnitudes import InputCheck
from graphweld.kernels.nodes import Node, Value
from graphweld.kernels.registry import build_kernel
from graphweld.kernels.store import Store
from graphweld.kernels.tuning import Race
from graphweld.operators import bind, is_deterministic, record_of
from graphweld.runtime.denormals import multiplies_by_weights
from graphweld.runtime.host import HostNode, Plugin, Run, bind_operator
from graphweld.runtime.regions.repeats import Weights, structure_of
from graphweld.system.caching import cached_property


class Role(enum.Enum):
    FOLDED = "evaluated when a plan is made"
    VIEW = "only changes how a buffer is read"
    NATIVE = "has a kernel"
    HOST = "runs in NumPy, between the native calls of a plan"
    OUTSIDE = "cannot be part of a plan"


@dataclass(eq=False)
class Member:
    node: Node
    role: Role
    property: str | None
    reason: str = ""
    kernel: Kernel | None = None
    plugin: Plugin | None = None
    flushes: bool = False  # it counts denormal numbers as zero
    input_check: InputCheck | None = None  # it does so only on runs whose inputs pass this
    is_joining: bool = False  # it writes into the result of a Concat, or is that Concat
    repeat: int | None = None  # the same for members of one structure, if there are several
    weights_of_repeats: dict["Member", Weights | None] = field(default_factory=dict)

    @cached_property
    def computed_reads(self) -> list[Value]:
        return [value for value in self.reads if value.constant is None]

    @cached_property
    def reads(self) -> list[Value]:
        return [value for value in self.node.inputs if value is not None]

    @cached_property
    def names(self) -> tuple[str, ...]:
        return self.plugin.nodes if self.plugin else tuple(operator.name for operator in operators_of(self.node))

    @cached_property
    def on_host(self) -> list[tuple[Node, Run]]:
        return [(node, bind_operator(HostNode(node, None, ""))[0]) for node in operators_of(self.node)]


def assign_roles(
    nodes: Sequence[Node], store: Store, race: Race | None, plugins: Mapping[Node, Plugin]
) -> list[Member]:
    """A group that no kernel takes is replaced by its body, which keeps the group's property and the reason."""
    members: list[Member] = []
    folded: set[Value | None] = {None}
    pending: list[tuple[Node, str | None, str]] = [(node, None, "") for node in reversed(nodes)]
    while pending:
        node, owner, reason = pending.pop()
        owner = node.property or owner
        known = all(value in folded or (value is not None and value.constant is not None) for value in node.inputs)
        member = _assign_plugin(node, store, plugins[node]) if node in plugins else _assign(node, known, store, race)
        member.property, member.reason = owner, "; ".join(dict.fromkeys(filter(None, (reason, member.reason))))
        if node.body is not None and member.role != Role.NATIVE:
            pending.extend((inner, owner, member.reason) for inner in reversed(node.body))
            continue
        members.append(member)
        if member.role == Role.FOLDED:
            folded.update(node.outputs)
    return members


def find_repeats(members: Sequence[Member]) -> None:
    families: dict[Hashable, list[Member]] = {}
    uses = Counter(member.node.op.type for member in members if member.node.body is None)
    for member in members:
        if member.node.body is None and uses[member.node.op.type] == 1:
            continue  # describing a forest takes long
        if member.role in (Role.NATIVE, Role.VIEW) and not member.is_joining and member.plugin is None:
            key = member.kernel and member.kernel.name, member.input_check is None, structure_of(member.node)
            families.setdefault(key, []).append(member)
    for number, family in enumerate(families.values()):
        for member in family if len(family) > 1 else ():
            member.repeat = number


def _assign(node: Node, inputs_known: bool, store: Store, race: Race | None) -> Member:
    record = record_of(node.op)
    if (record.reads_only_shape or (inputs_known and is_deterministic(node.op))) and _is_plannable(node):
        return Member(node, Role.FOLDED, None)
    if record.view and _is_plannable(node):
        return Member(node, Role.VIEW, None)
    if node.graphs or inputs_known:
        return Member(node, Role.HOST if _is_plannable(node) else Role.OUTSIDE, None)
    try:
        if "native" in store.disabled:
            raise Declined("native kernels are switched off")
        kernel = build_kernel(node, store, race)
    except Declined as refusal:
        return Member(node, Role.HOST if _is_plannable(node) else Role.OUTSIDE, None, str(refusal))
    if node in store.flushing and multiplies_by_weights(node):
        return Member(node, Role.NATIVE, None, kernel=kernel, input_check=InputCheck(store))
    return Member(node, Role.NATIVE, None, kernel=kernel, flushes=node in store.flushing)


def _assign_plugin(node: Node, store: Store, plugin: Plugin) -> Member:
    if plugin.build is None:
        return Member(node, Role.OUTSIDE, None)
    try:
        for value in (*node.inputs, *node.outputs):
            if value is not None and value.dtype is None:
                raise Declined(f"the type of {value.name} is unknown")
        return Member(node, Role.NATIVE, None, kernel=plugin.build(node, store), plugin=plugin)
    except Declined as refusal:
        return Member(node, Role.OUTSIDE, None, str(refusal))


def _is_plannable(node: Node) -> bool:
    if node.body is not None or node.graphs or record_of(node.op).data_dependent:
        return False
    if any(value is not None and value.dtype is None for value in (*node.inputs, *node.outputs)):
        return False
    try:
        return bind(node.op) is not None
    except Exception:  # whoever binds it outside the region words the error
        return False
