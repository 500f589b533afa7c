"""Follows each node of a model through every rewrite, for reports. Unless someone is `following`, it costs nothing.

The editor and the partitioner report each replacement that they make. Whatever else a stage does to the graph is found
by comparing the graph before and after it, so no rule or pass has to take part.
"""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import NamedTuple

import onnx_ir as ir

from graphweld.graph.groups import is_group, kind_of, original_names
from graphweld.graph.queries import all_graphs, is_op


class Event(NamedTuple):
    """`kind` is "rewritten", "merged", "folded" or "removed". `text` says it in words."""

    by: str
    kind: str
    text: str


@dataclass(eq=False)
class Story:
    """A node of the model as it was given. `replaces` names the nodes that an earlier tool had merged into it."""

    name: str
    operator: str
    replaces: list[str]
    events: list[Event] = field(default_factory=list)
    heirs: dict[ir.Node, None] = field(default_factory=dict)  # the nodes that do its work now


class _Before(NamedTuple):
    """A node at the start of a stage."""

    name: str
    inputs: Sequence[ir.Value | None]
    outputs: list[tuple[str | None, Iterable[tuple[ir.Node, int]]]]


class Lineage:
    def __init__(self, model: ir.Model) -> None:
        self.model = model
        self.stories: list[Story] = []
        self.added_by: dict[ir.Node, str] = {}
        self.cause = ""  # the rule or stage that is at work
        self._carried: dict[ir.Node, list[Story]] = {}
        self._made_with: dict[ir.Node, list[ir.Node]] = {}
        self._copies: dict[ir.Node, list[Story]] = {}  # which may never enter the graph
        self._named: dict[str, list[Story]] = {}
        self._before: dict[ir.Node, _Before] = {}
        for node in self._nodes():
            self._begin_story(node)
        self.settle()

    def stories_of(self, node: ir.Node) -> list[Story]:
        """The stories that the node carries on, first that of the node which it most resembles."""
        return self._carried.get(node, [])

    def stories_named(self, name: str) -> list[Story]:
        """The given nodes behind a name that a node had at any stage: one, or one for each operator of a group."""
        return self._named.get(name, [])

    def crediting(self, rule: Callable[..., bool]) -> Callable[..., bool]:
        """The rule, with its replacements put down to its `name`, or to that of the function which it is."""
        name = str(getattr(rule, "name", None) or getattr(rule, "__name__", type(rule).__name__))

        def credited(*arguments: object) -> bool:
            outer, self.cause = self.cause, name
            try:
                return rule(*arguments)
            finally:
                self.cause = outer

        return credited

    def inline(self, call: ir.Node, nodes: Sequence[ir.Node]) -> None:
        """The nodes of the user's own function are the user's too, once for each call."""
        stories = self._release(call, Event("inline_functions", "rewritten", "replaced by its function's nodes"))
        for node in nodes:
            self._begin_story(node)
            self._carry(node, stories)

    def copy(self, original: ir.Node, copy: ir.Node) -> None:
        if stories := self._copies.get(original) or self.stories_of(original):
            self._copies[copy] = list(stories)

    def replace(self, old: Sequence[ir.Node], results: Iterable[ir.Value | None]) -> None:
        """Call this while the old nodes still have their inputs."""
        self._replace(old, [value for node in old for value in node.inputs], results)

    def settle(self) -> None:
        """End a stage, and put down to it every change that nobody reported."""
        nodes = self._nodes()
        self._adopt_copies(nodes)
        new = {node.name: node for node in nodes if node not in self._carried}
        values = {value.name: value for graph in all_graphs(self.model) for value in graph.initializers.values()}
        values |= {value.name: value for node in nodes for value in node.outputs}
        for node in [node for node in self._carried if node not in nodes]:
            before = self._before.get(node)
            if before is not None and (namesake := new.get(before.name)) is not None:
                is_copy = namesake.op_type == node.op_type
                self._carry(namesake, self._release(node, None if is_copy else self._rewritten([namesake])))
            elif before is not None:
                self._replace([node], before.inputs, _stand_ins(node, before, values, nodes))
            else:
                self._replace([node], (), ())
        for node in nodes:
            if node not in self._carried:
                self._carried[node], self.added_by[node] = [], self.cause
        self._made_with.clear()
        self._copies.clear()
        self._before = {
            node: _Before(node.name or "", node.inputs, [(value.name, value.uses()) for value in node.outputs])
            for node in nodes
        }
        for node in nodes:
            if stories := self._leading_stories(node):
                self._named[node.name or ""] = stories

    def _nodes(self) -> dict[ir.Node, None]:
        roots = [self.model.graph, *(item.graph for item in self.model.functions.values() if is_group(item))]
        return dict.fromkeys(node for root in roots for node in root.all_nodes())

    def _leading_stories(self, node: ir.Node) -> list[Story]:
        function = self.model.functions.get(node.op_identifier()) if kind_of(node) else None
        if function is None:
            return self.stories_of(node)[:1]
        return list(dict.fromkeys(story for inner in function for story in self._leading_stories(inner)))

    def _begin_story(self, node: ir.Node) -> None:
        name = node.name or node.op_type
        self.stories.append(Story(name, node.op_type, [other for other in original_names(node) if other != name]))
        self._carry(node, self.stories[-1:])

    def _carry(self, node: ir.Node, stories: Iterable[Story]) -> None:
        carried = self._carried.setdefault(node, [])
        for story in stories:
            if node not in story.heirs:
                story.heirs[node] = None
                carried.append(story)

    def _release(self, node: ir.Node, event: Event | None) -> list[Story]:
        """What befalls one of several heirs is no event for the story."""
        stories = self._carried.pop(node, [])
        for story in stories:
            del story.heirs[node]
            if event is not None and not story.heirs:
                story.events.append(event)
        return stories

    def _replace(
        self, old: Sequence[ir.Node], inputs: Sequence[ir.Value | None], results: Iterable[ir.Value | None]
    ) -> None:
        values = [value for value in results if value is not None]
        computed = [value for value in values if value not in inputs]
        producers = [node for value in computed if (node := value.producer()) is not None]
        earlier = (self._made_with.get(node) for node in producers if self.added_by.get(node) == self.cause)
        made = self._new_nodes(producers, inputs)
        own = {story for node in old for story in self.stories_of(node)}
        others = [node for node in made if node in self._copies and own.isdisjoint(self._copies[node])]
        self._adopt_copies(others)
        heirs = [node for node in made if node not in others] or made or next(filter(None, earlier), [])
        if heirs:
            event = self._rewritten(heirs)
            released = {node: self._release(node, event) for node in old}
            paired = pair_off(old, heirs)
            first = next(iter(paired.values()))[:1]
            for heir in dict.fromkeys([*paired, *heirs]):
                self._made_with[heir] = heirs
                self.added_by.setdefault(heir, self.cause)
                self._carry(heir, [story for node in paired.get(heir, first) for story in released[node]])
            return
        for node in old:
            if producers and producers[0].op_type == node.op_type:
                twin = next(iter(self.stories_of(producers[0])), producers[0]).name
                event = Event(self.cause, "merged", f"merged with {twin}, which computes the same")
                self._carry(producers[0], self._release(node, event))
            elif not values:
                self._release(node, Event(self.cause, "removed", "removed, since nothing read its result any more"))
            elif all(value.const_value is not None for value in values):
                text = "is a constant" if is_op(node, "Constant") else "folded into a constant"
                self._release(node, Event(self.cause, "folded", text))
            else:
                self._release(node, Event(self.cause, "removed", f"removed, and its readers read {values[0].name}"))

    def _adopt_copies(self, nodes: Iterable[ir.Node]) -> None:
        """A copy with other operands, as when a selection moves up past it, carries on its original's stories."""
        for node in nodes:
            if node in self._copies and node not in self._carried:
                event = Event(self.cause, "rewritten", "given other operands")
                self._carry(node, self._copies[node])
                for story in self._copies[node]:
                    story.events += [event] * (event not in story.events)

    def _new_nodes(self, last: Sequence[ir.Node], inputs: Sequence[ir.Value | None]) -> list[ir.Node]:
        """The nodes never seen before that lie between the inputs and the `last`, roughly in the order of running."""
        found: dict[ir.Node, None] = {}
        pending = list(last)
        for node in pending:
            if node not in found and node not in self._carried:
                found[node] = None
                pending += filter(None, (value.producer() for value in node.inputs if value and value not in inputs))
        return list(reversed(found))

    def _rewritten(self, heirs: Sequence[ir.Node]) -> Event:
        operators = ", ".join(dict.fromkeys(node.op_type for node in heirs))
        return Event(self.cause, "rewritten", f"rewritten as {operators}")


def pair_off(old: Sequence[ir.Node], new: Sequence[ir.Node]) -> dict[ir.Node, list[ir.Node]]:
    """Give each old node to the new one of its name, or else of its operator. The rest go to the first so found."""
    forebears: dict[ir.Node, list[ir.Node]] = {}
    left = list(old)
    for key in ("name", "op_type"):
        for heir in new:
            like = next((node for node in left if getattr(node, key) == getattr(heir, key)), None)
            if like is not None and heir not in forebears:
                forebears[heir] = [like]
                left.remove(like)
    chief = next(iter(forebears), new[-1])
    forebears[chief] = [*forebears.get(chief, ()), *left]
    return forebears


def _stand_ins(
    node: ir.Node, before: _Before, values: dict[str | None, ir.Value], nodes: dict[ir.Node, None]
) -> Iterator[ir.Value | None]:
    """What has taken the name of each of a vanished node's results, or else its place in a reader."""
    for old, (name, uses) in zip(node.outputs, before.outputs, strict=False):
        read = (reader.inputs[index] for reader, index in uses if reader in nodes and index < len(reader.inputs))
        found = (name and values.get(name)) or next(read, None)
        yield None if found is old else found


_lineage: ContextVar[Lineage | None] = ContextVar("lineage", default=None)


@contextlib.contextmanager
def following(model: ir.Model) -> Iterator[Lineage]:
    lineage = Lineage(model)
    token = _lineage.set(lineage)
    try:
        yield lineage
    finally:
        _lineage.reset(token)


def lineage_of(model: ir.Model) -> Lineage | None:
    lineage = _lineage.get()
    return lineage if lineage is not None and lineage.model is model else None


def note_copy(original: ir.Node, copy: ir.Node) -> None:
    if (lineage := _lineage.get()) is not None:
        lineage.copy(original, copy)


@contextlib.contextmanager
def credited_to(name: str, model: ir.Model) -> Iterator[None]:
    """Around a stage that may change the model."""
    lineage = lineage_of(model)
    if lineage is None:
        yield
        return
    outer, lineage.cause = lineage.cause, name
    yield
    lineage.settle()
    lineage.cause = outer
