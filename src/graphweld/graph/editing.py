"""Edits a model while keeping its names unique and its inferred facts up to date."""

from collections.abc import Callable, Iterable, Sequence

import onnx_ir as ir

from graphweld.graph.annotations import Annotations
from graphweld.graph.building import Builder
from graphweld.graph.cleanup import discard
from graphweld.graph.inference import Inference
from graphweld.graph.lineage import lineage_of
from graphweld.graph.names import Names
from graphweld.graph.queries import all_graphs, bodies_of, defined_values, is_constant, is_read
from graphweld.operators.sizes import Dim, Size, UnknownError, symbols_of

# Returns whether it replaced the node.
Rule = Callable[["Editor", ir.Node], bool]


class Editor:
    """`protected` initializers are treated as data: they are never folded, merged or dropped.

    Facts come from `sweep`, or with `annotated` from the types and shapes on the values, as a property finds them.
    """

    def __init__(self, model: ir.Model, protected: Iterable[ir.Value] = (), *, annotated: bool = False) -> None:
        self.model = model
        self.protected = frozenset(protected)
        self.inference = Annotations(model) if annotated else Inference(model, self.protected)
        self.fact = self.inference.fact
        self._lineage = lineage_of(model)
        graphs = list(all_graphs(model))
        self.node_names = Names(node.name for graph in graphs for node in graph)
        self.value_names = Names(value.name for graph in graphs for value in defined_values(graph))
        # For each graph, the first value and axis that has each size.
        self._origins: dict[ir.Graph | None, dict[Dim, tuple[ir.Value, int]]] = {}

    def after(self, anchor: ir.Node, stem: str | None = None) -> "Edit":
        """A builder that adds its nodes behind `anchor`, and names them after it or after `stem`."""
        return Edit(self, anchor, stem or anchor.name, behind=True)

    def before(self, anchor: ir.Node, stem: str | None = None) -> "Edit":
        """Like `after`, for nodes whose results the anchor can read."""
        return Edit(self, anchor, stem or anchor.name, behind=False)

    def sweep(self, rules: Sequence[Rule], graph: ir.Graph | None = None) -> None:
        """Infer each node in order and offer it to the rules. The nodes that a rule makes are offered in turn."""
        graph = self.model.graph if graph is None else graph
        self._origins[graph] = {}
        offered = rules if self._lineage is None else list(map(self._lineage.crediting, rules))
        self._note_sizes(graph, graph.inputs)
        for node in graph:
            self.inference.visit(node)
            if any(rule(self, node) for rule in offered):
                continue
            if rules and (bodies := bodies_of(node)):
                for body in bodies:
                    self.sweep(rules, body)
                self.inference.visit(node)
            self._note_sizes(graph, node.outputs)

    def origins(self, dim: Dim, graph: ir.Graph | None) -> dict[Dim, tuple[ir.Value, int]]:
        """Return the first value of the graph and the axis that has each symbol of a size, or else the whole size."""
        known = self._origins.get(graph, {})
        for parts in (symbols_of(dim), [dim]):
            if all(part in known for part in parts):
                return {part: known[part] for part in parts}
        raise UnknownError(f"no value is known to have the size {dim}")

    def is_foldable(self, value: ir.Value | None) -> bool:
        return is_constant(value) and value not in self.protected

    def replace(self, node: ir.Node, results: Sequence[ir.Value | None], after: ir.Node | None = None) -> None:
        """Let the node's readers read these values, and remove it. `after` is the last new node, if there are any."""
        graph = node.graph
        assert graph is not None
        if self._lineage is not None:
            self._lineage.replace([node], results)
        for old, new in zip(node.outputs, results, strict=False):
            if new is None or not is_read(old):
                continue
            if old.is_graph_output():
                # An output keeps its name, and must be made by a node of its own graph.
                copy = ir.Node("", "Identity", [new], name=self.node_names.fresh(f"{node.name}/Identity"))
                graph.insert_after(after or node, copy)
                self.take_over(old, copy.outputs[0], readers=False)
            old.replace_all_uses_with(new)
        self.remove(node)

    def take_over(self, old: ir.Value, new: ir.Value, readers: bool = True) -> None:
        """Give a new value the name of an old one, and its place among the graph's outputs."""
        new.name, new.type, new.shape, new.doc_string = old.name, new.type or old.type, old.shape, old.doc_string
        new.metadata_props.update(old.metadata_props)
        if old.is_graph_output():
            assert old.graph is not None
            outputs = old.graph.outputs
            for position in [position for position, value in enumerate(outputs) if value is old]:
                outputs[position] = new
        if readers:
            old.replace_all_uses_with(new)

    def remove(self, node: ir.Node) -> None:
        """Remove the node, and at once the constants that only it read, as a chain of folds can be large."""
        operands = node.inputs
        discard(node)
        for value in operands:
            if value is not None and value.is_initializer() and self.is_foldable(value) and not is_read(value):
                assert value.graph is not None and value.name is not None
                del value.graph.initializers[value.name]
                self.inference.facts.pop(value, None)

    def _note_sizes(self, graph: ir.Graph, values: Iterable[ir.Value]) -> None:
        origins = self._origins[graph]
        for value in values:
            fact = self.fact(value)
            for axis, dim in enumerate(fact.shape or ()):
                if isinstance(dim, Size) and fact.container is None and value.name:
                    origins.setdefault(dim, (value, axis))


class Edit(Builder):
    """A builder whose nodes and constants go straight into the anchor's graph, under names that nothing else has."""

    def __init__(self, editor: Editor, anchor: ir.Node, stem: str | None, behind: bool) -> None:
        assert anchor.graph is not None
        self.editor = editor
        self.anchor = anchor
        self.graph = anchor.graph
        opset = self.graph.opset_imports.setdefault("", editor.model.opset_imports.setdefault("", 13))
        super().__init__(opset, editor.inference)
        self._stem = stem
        self._behind = behind
        self._heir: ir.Node | None = None
        self._made: set[ir.Value] = set()

    def finish(self, results: Sequence[ir.Value | None]) -> bool:
        """Replace the anchor. New results take the names of its outputs. Returns True, for a rule to return."""
        for old, new in zip(self.anchor.outputs, results, strict=False):
            if new is not None and new in self._made and old.name:
                self._made.remove(new)
                if (producer := new.producer()) is not None:
                    self.editor.take_over(old, new)
                    self._hand_down_name(producer)
                elif not old.is_graph_output():
                    new.name = old.name
        self.editor.replace(self.anchor, results, self.nodes[-1] if self.nodes else None)
        return True

    def _place(self, node: ir.Node, original: ir.Node | None) -> None:
        wish = node.name if original is None or self._behind else original.name
        node.name = self.editor.node_names.fresh(wish or f"{self._stem}/{node.op_type}")
        for value in node.outputs:
            value.name = self.editor.value_names.fresh(wish or f"{node.name}_output")
        if self._behind:
            self.graph.insert_after(self.nodes[-1] if self.nodes else self.anchor, node)
        else:
            self.graph.insert_before(self.anchor, node)
        self._made.update(node.outputs)
        if original is not None and self._behind:
            node.metadata_props.update(original.metadata_props)
            if original is self.anchor:
                self._hand_down_name(node)

    def _rename(self, node: ir.Node, wish: str) -> None:
        node.name = self.editor.node_names.fresh(wish)

    def _constant_name(self, wish: str | None) -> str:
        return self.editor.value_names.fresh(wish or f"{self._stem}/constant")

    def _place_constant(self, value: ir.Value) -> None:
        self.graph.register_initializer(value)
        self._made.add(value)

    def _origins(self, dim: Dim) -> dict[Dim, tuple[ir.Value, int]]:
        return self.editor.origins(dim, self.graph)

    def _hand_down_name(self, heir: ir.Node) -> None:
        """Let one new node go by the anchor's name, so that reports and errors still show it."""
        if self._heir is None:
            self._heir, heir.name = heir, self.anchor.name
