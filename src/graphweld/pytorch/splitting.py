"""Cuts an ATen graph into pieces for graphweld, and leaves the rest to PyTorch.

Views and arithmetic on sizes belong to neither side: each side repeats those that it needs. So a view that PyTorch sees
shares its memory with its base, just as in eager mode.
"""

import operator
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import fx

from graphweld.errors import warn
from graphweld.pytorch.support import is_arithmetic, is_view, objection_to, value_of

# Takes a piece's graph and the positions of the weights among its inputs.
NewPiece = Callable[[fx.GraphModule, Sequence[int]], Callable[..., Any]]


def split(module: fx.GraphModule, weights: Collection[fx.Node], new_piece: NewPiece) -> fx.GraphModule:
    calls = [node for node in module.graph.nodes if node.op == "call_function"]
    if any(isinstance(node.target, torch._ops.OpOverload) and node.target._schema.is_mutable for node in calls):
        warn("this graph resizes or replaces a tensor in place, so it stays in PyTorch")
        return module
    objections = {node: objection_to(node) for node in calls if not is_arithmetic(node)}
    if reasons := {f"{node.target} ({reason})": None for node, reason in objections.items() if reason}:
        warn(f"these operators stay in PyTorch: {', '.join(reasons)}")
    repeated = {node for node in calls if is_arithmetic(node) or (is_view(node) and objections[node] is None)}
    repeated.update(node for node in calls if node.target is torch.ops.aten.sym_size.int)
    stages = _stages(calls, objections, repeated)

    graph, copies = fx.Graph(), {}

    def copy(node: fx.Node) -> fx.Node:
        if node not in copies:
            copies[node] = graph.node_copy(node, copy)
        return copies[node]

    for node in module.graph.find_nodes(op="placeholder"):
        copy(node)
    for number, members in enumerate(stages):
        if number % 2 == 0:
            for node in members:
                copy(node)
        elif outputs := _read_outside(members, repeated):
            piece, inputs = _extract(members, outputs, repeated)
            run = new_piece(piece, [at for at, node in enumerate(inputs) if node in weights and _is_packed(node)])
            call = graph.call_function(_named(run), tuple(map(copy, inputs)))
            copies.update((node, graph.call_function(operator.getitem, (call, at))) for at, node in enumerate(outputs))
    copy(module.graph.output_node())
    return fx.GraphModule(module, graph)


def _stages(
    calls: Sequence[fx.Node], objections: dict[fx.Node, str | None], repeated: Collection[fx.Node]
) -> list[list[fx.Node]]:
    """Even stages are PyTorch's. Each node runs as early as it can, but PyTorch's keep their order."""
    stages: list[list[fx.Node]] = [[]]
    stage_of: dict[fx.Node, int] = {}
    latest_in_pytorch = 0
    for node in calls:
        stage = max((stage_of.get(source, 0) for source in node.all_input_nodes), default=0)
        if node not in repeated:
            if objections[node] is None:
                stage |= 1
            else:
                stage = latest_in_pytorch = max(stage + stage % 2, latest_in_pytorch)
            stages += [[] for _ in range(stage + 1 - len(stages))]
            stages[stage].append(node)
        stage_of[node] = stage
    return stages


def _read_outside(members: Sequence[fx.Node], repeated: Collection[fx.Node]) -> list[fx.Node]:
    inside = set(members)

    def escapes(node: fx.Node) -> bool:
        return any(escapes(user) if user in repeated else user not in inside for user in node.users)

    return [node for node in members if escapes(node)]


def _extract(
    members: Sequence[fx.Node], outputs: Sequence[fx.Node], repeated: Collection[fx.Node]
) -> tuple[fx.GraphModule, list[fx.Node]]:
    """Return the piece's graph, and the nodes that are its inputs."""
    graph, inside, copies = fx.Graph(), set(members), dict[fx.Node, fx.Node]()
    inputs: list[fx.Node] = []
    sizes: dict[Any, tuple[fx.Node, int]] = {}  # for each symbolic size, a tensor that has it, and the axis

    def note_sizes(tensor: fx.Node) -> None:
        for axis, size in enumerate(getattr(value_of(tensor), "shape", ())):
            if isinstance(size, torch.SymInt):
                sizes.setdefault(size.node.expr, (tensor, axis))

    def copy(node: fx.Node) -> fx.Node:
        if node not in copies:
            value = value_of(node)
            if isinstance(value, torch.SymInt) and value.node.expr in sizes:
                tensor, axis = sizes[value.node.expr]
                copies[node] = graph.call_function(torch.ops.aten.sym_size.int, (copy(tensor), axis))
            elif node in inside or node in repeated:
                copies[node] = graph.node_copy(node, copy)
            else:
                copies[node] = graph.placeholder(f"input_{len(inputs)}")
                copies[node].meta["val"] = value
                inputs.append(node)
        return copies[node]

    # A size that is read off an input lets the compiler see that the two are equal.
    pending, seen = list(reversed(members)), set(members)
    while pending:
        for source in pending.pop().all_input_nodes:
            if source not in seen and not isinstance(value_of(source), torch.SymInt):
                seen.add(source)
                if source in repeated:
                    pending.append(source)
                else:
                    note_sizes(source)
    for node in members:
        copy(node)
    graph.output(tuple(copies[node] for node in outputs))
    for node in reversed(inputs):
        if (first := next(iter(graph.nodes))) is not copies[node]:
            first.prepend(copies[node])
    return fx.GraphModule(torch.nn.Module(), graph), inputs


def _is_packed(weight: fx.Node) -> bool:
    """A table that is only looked up in is read where it lies, and so need not be watched."""
    value = value_of(weight)
    if not isinstance(value, torch.Tensor) or not all(isinstance(size, int) for size in value.shape):
        return False
    return not all(user.target is torch.ops.aten.embedding.default and user.args[0] is weight for user in weight.users)


def _named(run: Callable[..., Any]) -> Callable[..., Any]:
    """FX writes its graph out as Python, and can only call what has a name."""

    def run_in_graphweld(*inputs: Any) -> Any:
        return run(*inputs)

    return run_in_graphweld
