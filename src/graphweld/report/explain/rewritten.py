"""The graph as it runs: the operators of each step, under the user's names."""

from collections.abc import Iterator, Mapping, Sequence

import onnx_ir as ir

from graphweld.graph.copying import copy_model
from graphweld.graph.groups import kind_of, operators_in, original_names
from graphweld.graph.lineage import Lineage
from graphweld.graph.opening import open_groups, open_static_regions
from graphweld.graph.queries import all_graphs, bodies_of, is_constant, is_op
from graphweld.report.arithmetic import count_bytes, count_operations
from graphweld.report.explain.records import GraphNode, StepReport
from graphweld.report.explain.stories import FREE_KERNELS, UserNames
from graphweld.report.precisions import precision_of
from graphweld.report.table import format_shape
from graphweld.runtime.placement import PlacedStep

_CONVERSIONS = ("Cast", "DequantizeLinear", "DynamicQuantizeLinear", "QuantizeLinear")
_OUTSIDE = ("plugin", "delegate")


class Rewritten:
    """The operators of a partitioned model, with its groups opened."""

    def __init__(self, lineage: Lineage) -> None:
        opened = copy_model(lineage.model)
        self._lineage, self._graph = lineage, opened.graph
        self._followed = {node.name: node for graph in all_graphs(lineage.model) for node in graph if not kind_of(node)}
        open_static_regions(opened)
        calls = filter(kind_of, _operators(opened.graph))
        self._subgraphs = {node.name: at for at, call in enumerate(calls) for node in operators_in(opened, call)}
        open_groups(opened)
        self._named = {node.name or "": node for node in _operators(opened.graph)}
        self._by_origin: dict[str, list[ir.Node]] = {}
        for node in self._named.values():
            for name in original_names(node):
                self._by_origin.setdefault(name, []).append(node)

    def members_of(self, step: PlacedStep) -> list[ir.Node]:
        members: dict[ir.Node, None] = {}
        for name in step.nodes:
            if step.tier in _OUTSIDE:  # these go by the original names
                members.update(dict.fromkeys(self._by_origin.get(name, ())))
            while name and name not in self._named:  # a part of an operator that was expanded only to be run
                name = name.rpartition("/")[0]
            members.update({self._named[name]: None} if name else {})
        return list(members)

    def describe(self, step: PlacedStep, members: Sequence[ir.Node], names: UserNames) -> StepReport:
        chief = max(members, key=lambda node: (count_operations(node), self._is_weighty(node)), default=None)
        nodes = [name for node in members for name in self._user_names(node)]
        report = StepReport(
            name=(chief and next(iter(self._user_names(chief)), chief.name)) or step.nodes[0],
            nodes=list(dict.fromkeys(nodes)),
            operators=[node.op_type for node in members],
            property=step.property,
            kernel=step.kernel,
            tier=step.tier,
            reason=names.in_sentence(step.reason),
            precision=precision_of(step.kernel),
        )
        if step.kernel in FREE_KERNELS:
            report.name = f"({step.kernel})"
        elif chief is not None and not self._user_names(chief) and (author := self._added_by(chief)):
            report.reason = "; ".join(filter(None, [f"added by {author}", report.reason]))
        if chief is not None and step.kernel not in FREE_KERNELS and not self._is_part(step):
            operands = [value for value in chief.inputs[:2] if value is not None]
            report.shapes = f"{', '.join(map(_shape, operands))} -> {_shape(next(iter(members[-1].outputs), None))}"
            report.flops, report.bytes = sum(map(count_operations, members)), count_bytes(members)
        return report

    def draw(self, steps_of: Mapping[str | None, list[int]]) -> tuple[list[GraphNode], dict[str | None, int]]:
        """Also return where each operator is among the drawn."""
        drawn = [GraphNode(value.name or "", "input", _shape(value), []) for value in self._graph.inputs]
        position = {value: index for index, value in enumerate(self._graph.inputs)}
        drawn_at = {}

        def sources(values: Sequence[ir.Value | None]) -> list[int]:
            return list(dict.fromkeys(position[value] for value in values if value is not None and value in position))

        for node in _operators(self._graph):
            reads = sources([*node.inputs, *(value for body in bodies_of(node) for value in body.outputs)])
            drawn_at[node.name] = len(drawn)
            position.update(dict.fromkeys(node.outputs, len(drawn)))
            name, *merged = self._user_names(node) or [node.name or ""]
            shape, step = _shape(next(iter(node.outputs), None)), next(iter(steps_of.get(node.name, ())), None)
            author = None if self._user_names(node) else self._added_by(node)
            drawn.append(
                GraphNode(name, node.op_type, shape, reads, step, self._subgraphs.get(node.name), merged, author)
            )
        outputs = [
            GraphNode(value.name or "", "output", _shape(value), sources([value])) for value in self._graph.outputs
        ]
        return drawn + outputs, drawn_at

    def _is_part(self, step: PlacedStep) -> bool:
        """Whether the step runs only some of an operator's expansion, whose work is not known."""
        return step.tier not in _OUTSIDE and step.property is not None and not self._named.keys() & step.nodes

    def _user_names(self, node: ir.Node) -> list[str]:
        followed = self._followed.get(node.name)
        return [] if followed is None else [story.name for story in self._lineage.stories_of(followed)]

    def _added_by(self, node: ir.Node) -> str | None:
        followed = self._followed.get(node.name)
        return None if followed is None else self._lineage.added_by.get(followed)

    def _is_weighty(self, node: ir.Node) -> tuple[bool, ...]:
        """Ranks the members of a step whose shapes are unknown, or which has no product."""
        is_product = "MatMul" in node.op_type or "Conv" in node.op_type or is_op(node, "Gemm")
        converts_weights = all(value is None or is_constant(value) for value in node.inputs)
        return is_product, bool(self._user_names(node)), not is_op(node, *_CONVERSIONS), not converts_weights


def _operators(graph: ir.Graph) -> Iterator[ir.Node]:
    """Every node after those it reads, so a control-flow node comes after its bodies."""
    for node in graph:
        for body in bodies_of(node):
            yield from _operators(body)
        yield node


def _shape(value: ir.Value | None) -> str:
    if value is None or value.shape is None:
        return "?"
    return format_shape([size if isinstance(size, int) else "?" for size in value.shape])
