"""Turns the translation's nodes into graphs and a model: drops what is unused, and settles names and types."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import onnx_ir as ir

from graphweld.formats.mxnet.tensor import Tensor
from graphweld.formats.mxnet.translation import OPSET, Translation
from graphweld.graph.names import Names, add_other_name
from graphweld.operators.sizes import Dim, Size, symbols_of

_IR_VERSION = 10


def assemble_body(
    name: str, nodes: Sequence[ir.Node], parameters: Sequence[Tensor], results: Sequence[Tensor]
) -> ir.Graph:
    for tensor in (*parameters, *results):
        _declare(tensor, {})
    values = [[tensor.value for tensor in tensors] for tensors in (parameters, results)]
    return _graph(name, nodes, *values)


def assemble_model(
    translation: Translation,
    name: str,
    inputs: Sequence[Tensor],
    outputs: Sequence[tuple[str, Tensor]],
    stated: Mapping[Dim, str],
) -> ir.Model:
    """`stated` has the names that the user gave to free sizes."""
    results: list[Tensor] = []
    for output_name, tensor in outputs:
        translation.label = output_name
        is_taken = tensor.value.producer() is None or tensor in results
        results.append(tensor.apply("Identity") if is_taken else tensor)
        results[-1].value.name = output_name
    size_names = _size_names(translation, inputs, stated)
    for tensor in (*inputs, *results):
        _declare(tensor, size_names)
    graph = _graph(name, translation.nodes, [tensor.value for tensor in inputs], [tensor.value for tensor in results])
    constants = [value for value in dict.fromkeys(_reads(graph)) if translation.tensors[value].array is not None]
    _name_everything(graph, constants, translation.outputs_by_name)
    for value in constants:
        tensor = translation.tensors[value]
        _declare(tensor, {})
        value.const_value = ir.Tensor(np.asarray(tensor.array, order="C"), name=value.name)
        graph.register_initializer(value)
    for other, tensor in translation.outputs_by_name.items():
        if tensor.value.graph is graph and tensor.value.name != other:
            add_other_name(tensor.value, other)
    graph.opset_imports[""] = OPSET
    _forget_dropped_readers(translation, graph)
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


def _forget_dropped_readers(translation: Translation, graph: ir.Graph) -> None:
    """A node that was left out would still count as a reader of its inputs, and block their fusion."""
    kept = set(graph.all_nodes())
    for value in translation.tensors:
        for node, index in list(value.uses()):
            if node not in kept:
                node.replace_input_with(index, None)


def _declare(tensor: Tensor, size_names: Mapping[Dim, str]) -> None:
    tensor.value.type = ir.TensorType(ir.DataType.from_numpy(tensor.dtype))
    tensor.value.shape = ir.Shape([size if isinstance(size, int) else size_names.get(size) for size in tensor.shape])


def _size_names(translation: Translation, inputs: Sequence[Tensor], stated: Mapping[Dim, str]) -> dict[Dim, str]:
    """A name for each free size of the inputs. Sizes that the graph requires to be equal share one."""
    leaders: dict[Size, Size] = {}

    def leader(symbol: Size) -> Size:
        while symbol in leaders:
            symbol = leaders[symbol]
        return symbol

    for first, second in translation.equal_sizes:
        if leader(first) != leader(second):
            leaders[leader(second)] = leader(first)
    shared: dict[Size, str] = {}
    names: dict[Dim, str] = {}
    for number, tensor in enumerate(inputs):
        stem = tensor.value.name if str(tensor.value.name).isidentifier() else f"input{number}"
        for axis, size in enumerate(tensor.shape):
            if not isinstance(size, int):
                names[size] = stated.get(size) or shared.setdefault(leader(symbols_of(size)[0]), f"{stem}_dim{axis}")
    return names


def _name_everything(graph: ir.Graph, constants: Sequence[ir.Value], owners: Mapping[str, Tensor]) -> None:
    """Inputs, outputs and weights have the first claim to their names, and then the values that MXNet calls so."""
    node_names, value_names = Names(()), Names(())
    values = [*graph.inputs, *graph.outputs, *constants]
    first = set(values)
    for body in graph.subgraphs():
        values.extend(body.inputs)
    for node in graph.all_nodes():
        node.name = node_names.fresh(node.name or node.op_type)
        values += node.outputs
    for value in dict.fromkeys(values):
        name = value.name or "constant"
        is_anothers = name in owners and owners[name].value is not value and value not in first
        value.name = value_names.fresh(f"{name}_part" if is_anothers else name)
