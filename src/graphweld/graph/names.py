"""Unique names that come out the same on every run."""

from collections.abc import Iterable, Sequence

import onnx_ir as ir

from graphweld.graph.queries import defined_values, graphs_within

_OTHER_NAMES = "graphweld.other_names"  # one to a line


class Names:
    def __init__(self, taken: Iterable[str | None]) -> None:
        self._taken = set(taken)
        self._last_suffix: dict[str, int] = {}

    def fresh(self, wish: str) -> str:
        name = wish
        while name in self._taken:
            self._last_suffix[wish] = self._last_suffix.get(wish, 0) + 1
            name = f"{wish}_{self._last_suffix[wish]}"
        self._taken.add(name)
        return name


def add_other_name(value: ir.Value, name: str) -> None:
    """For a value that stands for several of the source's, as the input and output of a layer that does nothing."""
    value.metadata_props[_OTHER_NAMES] = "\n".join([*other_names(value), name])


def other_names(value: ir.Value) -> list[str]:
    return value.metadata_props.get(_OTHER_NAMES, "").splitlines()


def take_over(old: ir.Value, new: ir.Value) -> None:
    """Give a newly made value the readers and the name of the old one, whose producer is left dead."""
    old.replace_all_uses_with(new, replace_graph_outputs=True)
    old.name, new.name = new.name, old.name


def make_names_unique(graph: ir.Graph) -> None:
    """Give every node and value of a graph and its bodies a name of its own. The graph's interface keeps its names."""
    graphs = list(graphs_within(graph))
    nodes = [node for inner in graphs for node in inner]
    values = [*graph.inputs, *graph.outputs, *(value for inner in graphs for value in defined_values(inner))]
    # An output without a name is one that the node omits.
    named = [value for value in dict.fromkeys(values) if value.name or value.uses()]
    _rename_repeats(nodes, [node.op_type for node in nodes])
    _rename_repeats(named, ["value"] * len(named))


def _rename_repeats(items: Sequence[ir.Node | ir.Value], defaults: list[str]) -> None:
    names, seen = Names(item.name for item in items), {None, ""}
    for item, default in zip(items, defaults, strict=True):
        if item.name in seen:
            item.name = names.fresh(item.name or default)
        seen.add(item.name)
