"""Translates a symbol's nodes in order."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from types import MappingProxyType

from graphweld.formats.mxnet.operators import find_translator
from graphweld.formats.mxnet.output_names import names_of
from graphweld.formats.mxnet.symbol import Entry, Symbol, SymbolNode
from graphweld.formats.mxnet.tensor import Misfit, Tensor
from graphweld.formats.mxnet.translation import Translation

_NOTHING: Mapping[int, Tensor] = MappingProxyType({})


class NodeError(Exception):
    """A node could not be translated."""

    def __init__(self, message: str, weights: Sequence[str], suspects: frozenset[str] | None) -> None:
        super().__init__(message)
        self.weights = weights  # the stored arrays that the node reads, if sizes are the trouble
        self.suspects = suspects  # the inputs whose rank may be too low; None if no rank would help
        self.progress: tuple[int, ...] = ()  # the node's index, then its index in each nested graph


def unsupported_operators(symbol: Symbol) -> Counter[str]:
    counts: Counter[str] = Counter()
    for node in symbol.live().values():
        if not node.is_variable and find_translator(node.op) is None:
            is_custom = node.op in ("Custom", "_npi_Custom")
            counts[f"{node.op} ({node.attributes.text('op_type', 'unnamed')})" if is_custom else node.op] += 1
        for subgraph in node.subgraphs:
            counts += unsupported_operators(subgraph)
    return counts


def translate_graph(translation: Translation, symbol: Symbol, given: Mapping[int, Tensor]) -> list[Tensor]:
    """The heads. `given` has the value of every variable, and of any other node that is to be skipped."""
    results: dict[int, Sequence[Tensor]] = {}

    def look_up(entry: Entry) -> Tensor:
        if entry.output >= len(results[entry.node]):
            raise NodeError(f"node {symbol.nodes[entry.node].name} has no output {entry.output}", (), None)
        return results[entry.node][entry.output]

    for index, node in symbol.live().items():
        try:
            results[index] = (
                [given[index]] if index in given else _translate_node(translation, node, [*map(look_up, node.inputs)])
            )
        except NodeError as error:
            error.progress = (index, *error.progress)
            raise
    return [look_up(head) for head in symbol.heads]


@dataclass
class _Body:
    translation: Translation
    symbol: Symbol

    def __call__(self, arguments: Sequence[Tensor], given: Mapping[int, Tensor] = _NOTHING) -> list[Tensor]:
        variables, label = self.symbol.variable_indices(), self.translation.label
        if len(arguments) != len(variables):
            raise ValueError(f"its subgraph takes {len(variables)} inputs, and is given {len(arguments)}")
        results = translate_graph(
            self.translation, self.symbol, {**dict(zip(variables, arguments, strict=True)), **given}
        )
        self.translation.label = label
        return results


def _translate_node(translation: Translation, node: SymbolNode, operands: list[Tensor]) -> Sequence[Tensor]:
    translate = find_translator(node.op)
    assert translate is not None
    translation.label, first = node.name, len(translation.nodes)
    for operand in operands:
        translation.read_sizes_from(operand)
    try:
        made = translate(
            translation, node.attributes, *(_Body(translation, subgraph) for subgraph in node.subgraphs), *operands
        )
    except Misfit as error:
        weights = [str(x.value.name) for x in operands if x.array is not None and x.value.name]
        raise NodeError(f"node {node.name} ({node.op}): {error}", weights, error.inputs) from error
    except ValueError as error:
        raise NodeError(f"node {node.name} ({node.op}): {error}", (), None) from error
    except (ArithmeticError, AttributeError, LookupError, MemoryError, TypeError) as error:
        # MXNet never writes these: the wrong number of operands or subgraphs, or attributes that contradict them.
        problem = f"its {len(operands)} inputs, {len(node.subgraphs)} subgraphs and attributes do not fit together"
        raise NodeError(f"node {node.name} ({node.op}): {problem} ({error})", (), None) from error
    results = [made] if isinstance(made, Tensor) else made
    if results and (producer := results[0].value.producer()) in translation.nodes[first:]:
        producer.name = producer.name if node.subgraphs else node.name
        results[0].value.name = f"{node.name}_output"
    for position, result in enumerate(results):
        for name in names_of(node, position, len(results) > 1):
            translation.note_output(name, result)
    return results
