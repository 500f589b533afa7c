"""An Einsum that is a product of matrices."""

import string
from typing import NamedTuple

import onnx_ir as ir

from graphweld.backends.cpu.common.building import apply, transposed, with_axes
from graphweld.backends.cpu.common.operands import FLOAT, operands
from graphweld.backends.cpu.common.rules import Rewrite
from graphweld.backends.cpu.common.sizes import broadcast, same_size, sizes_of
from graphweld.graph.plain import opset_of
from graphweld.graph.queries import rank_of
from graphweld.partitioner import Chain, Step, Subgraph


class _Product(NamedTuple):
    """The labels of both operands and the result, and then the same labels by their role."""

    left: str
    right: str
    result: str
    batch: str
    rows: str
    summed: str
    column: str


class EinsumProduct(Rewrite):
    """Turns an Einsum that sums over one shared axis into MatMul between Transposes, which are views."""

    name = "einsum"

    def create_selector(self) -> Chain:
        return Chain(Step("Einsum", where=lambda node: _read(node) is not None))

    def create_node(self, subgraph: Subgraph) -> ir.Value:
        (node,) = subgraph.nodes
        product, opset = _read(node), opset_of(node)
        assert product is not None
        _, _, _, batch, rows, summed, column = product

        def arranged(value: ir.Value, labels: str, wanted: str) -> ir.Value:
            return value if labels == wanted else transposed(value, [labels.index(label) for label in wanted], opset)

        left, right = operands(node)
        left = arranged(left, product.left, batch + rows + summed)
        right = arranged(right, product.right, batch + summed + column)
        left_sizes, right_sizes = sizes_of(left) or (), sizes_of(right) or ()
        if batch and len(rows) > 1:
            right_sizes = (*right_sizes[:-2], *[1] * (len(rows) - 1), *right_sizes[-2:])
            right = with_axes("Unsqueeze", right, range(len(batch), len(right_sizes) - 2), right_sizes, opset)
        sizes = (*broadcast(left_sizes[:-2], right_sizes[:-2]), left_sizes[-2], right_sizes[-1])
        return arranged(apply("MatMul", [left, right], sizes, node.name), batch + rows + column, product.result)


def _read(node: ir.Node) -> _Product | None:
    given, arrow, result = node.attributes.get_string("equation", "").replace(" ", "").partition("->")
    terms, ranks = given.split(","), [rank_of(value) for value in node.inputs]
    if not arrow or len(terms) != 2 or len(ranks) != 2 or None in ranks or node.outputs[0].dtype != FLOAT:
        return None
    # Digits stand for the axes of an ellipsis, which are lined up from the right.
    hidden = [(rank or 0) - len(term.replace("...", "")) for rank, term in zip(ranks, terms, strict=True)]
    left, right, result = (
        term.replace("...", string.digits[: max(count, 0)][::-1])
        for term, count in zip((*terms, result), (*hidden, max(hidden)), strict=True)
    )
    if [len(left), len(right)] != ranks or any(len(set(term)) < len(term) for term in (left, right, result)):
        return None
    batch = "".join(label for label in result if label in left and label in right)
    rows = "".join(label for label in result if label in left and label not in right)
    column = "".join(label for label in result if label in right and label not in left)
    summed = "".join(label for label in left if label not in result)
    if not rows or len(column) != 1 or len(summed) != 1 or set(right) != set(batch + summed + column):
        return None
    # Einsum would broadcast a size of 1 along the summed axis, and MatMul would not.
    depths = [
        (sizes_of(value) or ())[term.index(summed)] for value, term in zip(node.inputs, (left, right), strict=True)
    ]
    is_whole = len(batch + rows + column) == len(result) and same_size(*depths)
    return _Product(left, right, result, batch, rows, summed, column) if is_whole else None
