"""Turns the builder's nodes into graphs and a model: drops what is unused, and settles names and types."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import onnx_ir as ir

from graphweld.formats.mxnet.builder import OPSET, Builder
from graphweld.formats.mxnet.sizes import Size
from graphweld.formats.mxnet.tensor import Tensor

_IR_VERSION = 10


def assemble_body(
    name: str, nodes: Sequence[ir.Node], parameters: Sequence[Tensor], results: Sequence[Tensor]
) -> ir.Graph:
    for tensor in (*parameters, *results):
        _declare(tensor, {})
    values = [[tensor.value for tensor in tensors] for tensors in (parameters, results)]
    return _graph(name, nodes, *values)


def assemble_model(
    builder: Builder,
    name: str,
    inputs: Sequence[Tensor],
    outputs: Sequence[tuple[str, Tensor]],
    stated: Mapping[Size, str],
) -> ir.Model:
    """`stated` has the names that the user gave to free sizes."""
    results: list[Tensor] = []
    for output_name, tensor in outputs:
        builder.label = output_name
        is_taken = tensor.value.producer() is None or tensor in results
        results.append(tensor.apply("Identity") if is_taken else tensor)
        results[-1].value.name = output_name
    size_names = _size_names(builder, inputs, stated)
    for tensor in (*inputs, *results):
        _declare(tensor, size_names)
    graph = _graph(name, builder.nodes, [tensor.value for tensor in inputs], [tensor.value for tensor in results])
    constants = [value for value in dict.fromkeys(_reads(graph)) if builder.tensors[value].array is not None]
    _name_everything(graph, constants)
    for value in constants:
        tensor = builder.tensors[value]
        _declare(tensor, {})
        value.const_value = ir.Tensor(np.asarray(tensor.array, order="C"), name=value.name)
        graph.register_initializer(value)
    graph.opset_imports[""] = OPSET
    _forget_dropped_readers(builder, graph)
    return ir.Model(graph, ir_version=_IR_VERSION, producer_name="graphweld")


def _graph(name: str, nodes: Sequence[ir.Node], inputs: list[ir.Value], outputs: list[ir.Value]) -> ir.Graph:
    needed, kept = set(outputs), []
    for node in reversed(nodes):
        if needed.intersection(node.outputs):
            kept.append(node)
            needed.update(value for value in node.inputs if value is not None)
            for attribute in node.attributes.values():
                if attribute.type == ir.AttributeType.GRAPH:
                    needed.update(_reads(attribute.as_graph()))
    for node in kept:
        for index, value in enumerate(node.outputs):
            value.name = value.name or f"{node.name}_output{index if len(node.outputs) > 1 else ''}"
    return ir.Graph(inputs, outputs, nodes=reversed(kept), name=name)


def _reads(graph: ir.Graph) -> Iterator[ir.Value]:
    return (value for node in graph.all_nodes() for value in node.inputs if value is not None)


def _forget_dropped_readers(builder: Builder, graph: ir.Graph) -> None:
    """A node that was left out would still count as a reader of its inputs, and block their fusion."""
    kept = set(graph.all_nodes())
    for value in builder.tensors:
        for node, index in list(value.uses()):
            if node not in kept:
                node.replace_input_with(index, None)


def _declare(tensor: Tensor, size_names: Mapping[Size, str]) -> None:
    tensor.value.type = ir.TensorType(ir.DataType.from_numpy(tensor.dtype))
    tensor.value.shape = ir.Shape([size if isinstance(size, int) else size_names.get(size) for size in tensor.shape])


def _size_names(builder: Builder, inputs: Sequence[Tensor], stated: Mapping[Size, str]) -> dict[Size, str]:
    """A name for each free size of the inputs. Sizes that the graph requires to be equal share one."""
    leaders: dict[str, str] = {}

    def leader(symbol: str) -> str:
        while symbol in leaders:
            symbol = leaders[symbol]
        return symbol

    for first, second in builder.equal_sizes:
        if leader(first) != leader(second):
            leaders[leader(second)] = leader(first)
    shared: dict[str, str] = {}
    names: dict[Size, str] = {}
    for number, tensor in enumerate(inputs):
        stem = tensor.value.name if str(tensor.value.name).isidentifier() else f"input{number}"
        for axis, size in enumerate(tensor.shape):
            if not isinstance(size, int):
                names[size] = stated.get(size) or shared.setdefault(leader(size.symbols[0]), f"{stem}_dim{axis}")
    return names


class _Names:
    def __init__(self) -> None:
        self._counts: dict[str, int] = {}

    def claim(self, wanted: str) -> str:
        name = wanted
        while name in self._counts:
            self._counts[wanted] += 1
            name = f"{wanted}_{self._counts[wanted]}"
        self._counts[name] = 0
        return name


def _name_everything(graph: ir.Graph, constants: Sequence[ir.Value]) -> None:
    """Inputs, outputs and weights have the first claim to their names."""
    node_names, value_names = _Names(), _Names()
    values = [*graph.inputs, *graph.outputs, *constants]
    for body in graph.subgraphs():
        values.extend(body.inputs)
    for node in graph.all_nodes():
        node.name = node_names.claim(node.name or node.op_type)
        values += node.outputs
    for value in dict.fromkeys(values):
        value.name = value_names.claim(value.name or "constant")
