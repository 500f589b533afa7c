"""Properties say what becomes of the nodes that a selector chose."""

from collections.abc import Callable, Iterable, Sequence
from contextvars import ContextVar
from typing import Any

import onnx_ir as ir

from graphweld.errors import GraphweldError
from graphweld.graph.groups import Group
from graphweld.partitioner.selectors import Predicate, Selector
from graphweld.partitioner.subgraph import Subgraph

Replacement = ir.Node | ir.Value | Sequence[ir.Node | ir.Value] | None

# Kept off the property, which other models and threads share.
declined_because: ContextVar[str | None] = ContextVar("declined_because", default=None)


class _Derived:
    """An attribute that is worked out unless a subclass or an instance sets it."""

    def __init__(self, derive: Callable[[Any], str]) -> None:
        self._derive = derive

    def __get__(self, instance: object, owner: type) -> str:
        return self._derive(owner if instance is None else instance)


class Property:
    """One rule of a backend.

    `name` is what `disable=` and reports use, by default the class's name. `kind` is stored with each group and
    chooses its kernel, by default "<name>:1". Raise the number when the attributes or the order of inputs change.
    """

    name: Any = _Derived(lambda self: self.__name__ if isinstance(self, type) else type(self).__name__)
    kind: Any = _Derived(lambda self: f"{self.name}:1")
    inference_only = False
    recursive = False
    # Whether it waits for the rest of the list, and so for the backends that follow its own.
    runs_last = False
    # Whether its groups treat the rows of the last axis apart, and their kernel takes any leading axes.
    row_wise = False
    # How placements label the kernel that `create_kernel` makes: "plugin", or "delegate" for another runtime.
    tier = "plugin"

    def create_selector(self) -> Selector | Callable[[ir.Node], object]:
        """Return a new selector, or a stateless predicate, which grows both ways."""
        raise NotImplementedError(f"{type(self).__name__} must define create_selector()")

    def create_node(self, subgraph: Subgraph) -> Replacement:
        """Return what stands in for the subgraph, by default a call to a function that holds its nodes.

        It may instead be new nodes, whose last results replace `subgraph.outputs` in order, or one value for each of
        those outputs. The nodes and constants that they need are added to the graph, and members that they read stay.
        None leaves the nodes alone.
        """
        return subgraph._outline(self.name, self.kind, self.row_wise)

    def create_kernel(self, group: Group) -> Callable[..., Any] | None:
        """Return a function of the group's input arrays, a `NativeKernel`, a `Kernel` class, or None to run the body.

        The group also has the session's `threads`, `precision` and `options`.
        """
        return None

    def pre_partition(self, model: ir.Model, options: dict[str, Any]) -> None:
        """Called once before the search, with the caller's options."""

    def post_partition(self, model: ir.Model) -> None:
        """Called once after every group has been rewritten."""

    def decline(self, reason: str) -> Any:
        """Return None, for `create_node` to return, and record the reason for `explain`."""
        declined_because.set(reason)
        return None


class AdjustProperty(Property):
    """A rule that edits the selected nodes, and creates none. It may give them new constants."""

    def adjust(self, subgraph: Subgraph) -> None:
        raise NotImplementedError(f"{type(self).__name__} must define adjust(subgraph)")


class ByOpName(Property):
    """Makes the largest groups of the named operators, single nodes included.

    A name matches in any domain, unless it is written "domain::Name".
    """

    def __init__(
        self, names: Iterable[str], connected: bool = True, *, name: str | None = None, recursive: bool | None = None
    ) -> None:
        self.names = frozenset([names] if isinstance(names, str) else names)
        if not all(isinstance(item, str) for item in self.names):
            raise GraphweldError(f"ByOpName takes the names of operators, not {names!r}")
        self.connected = connected
        if name is not None:
            self.name = name
        if recursive is not None:
            self.recursive = recursive

    def create_selector(self) -> Selector:
        names = self.names
        return Predicate(
            lambda node: node.op_type in names or f"{node.domain}::{node.op_type}" in names, self.connected
        )


def overrides(owner: Property, hook: str) -> bool:
    """Whether the property has code of its own for a hook."""
    return getattr(getattr(owner, hook), "__func__", None) is not getattr(Property, hook)
