"""A product followed by the element-wise nodes that its kernel applies before it stores the result."""

from collections.abc import Callable, Collection, Sequence

import onnx_ir as ir

from graphweld.backends.cpu.common.operands import Verdict, is_elementwise, is_weight, operands
from graphweld.backends.cpu.common.rules import QuietChain
from graphweld.backends.cpu.common.sizes import is_wider, same_sizes
from graphweld.backends.cpu.common.stored import is_block_product
from graphweld.rules import ROW_WISE, Chain, Grow, Step, View, is_op, only_reader, producer_of, sizes_of, views

PRODUCTS = ("Conv", "ConvTranspose", "Gemm", "MatMul")
VIEWS = views(View.RESHAPE, View.SLICE, View.TRANSPOSE)

# How far a look along a chain goes, which keeps every search linear.
REACH = 32


def with_epilogue(
    op_types: Collection[str],
    where: Callable[[ir.Node], Verdict],
    whole: Callable[[Chain], Verdict] = lambda chain: True,
    inputs: Sequence[Step | None] = (),
) -> Chain:
    """The pattern. Its parts are named "product" and "epilogue", and `whole` is a further test of the match."""

    def holds(chain: Chain) -> Verdict:
        verdict = keeps_shape(chain["product"], chain.nodes[-1])
        return verdict if verdict is not True else not _belongs_to_another(chain) and whole(chain)

    steps = Step(*op_types, name="product", where=where, inputs=inputs), Grow(is_elementwise, name="epilogue")
    return QuietChain(*steps, where=holds, reports=_is_a_loss)


def keeps_shape(first: ir.Node, last: ir.Node) -> Verdict:
    """Where sizes are not known, the kernel checks this for each plan."""
    start, end = first.outputs[0], last.outputs[0]
    return not is_wider(end, start) or f"{last.name} broadcasts {start.name} to a larger shape"


def side_inputs(chain: Chain) -> list[ir.Value]:
    """What the epilogue reads besides constants and its own values, such as a residual."""
    read = [value for node in chain["epilogue"] for value in operands(node)]
    return [value for value in read if value.producer() not in chain.nodes and not is_weight(value)]


def product_behind(value: ir.Value) -> ir.Node | None:
    """The product whose epilogue the only reader of `value` could join."""
    pending = [value]
    for current in pending:
        producer = current.producer()
        if is_op(producer, *PRODUCTS) or is_block_product(producer):
            return producer
        if producer is not None and len(pending) < REACH and is_elementwise(producer):
            pending += [read for read in operands(producer) if read not in pending and _is_inner(read, producer)]
    return None


def _is_inner(value: ir.Value, reader: ir.Node) -> bool:
    if only_reader(value) is reader:
        return True
    # A branch that joins again, as in x * sigmoid(x).
    return not value.is_graph_output() and all(map(is_elementwise, value.consumers()))


def _belongs_to_another(chain: Chain) -> bool:
    """In relu(conv) + conv, the sum is left to the second, so that both epilogues have the usual order."""
    product = chain["product"]
    for node in chain["epilogue"]:
        if is_op(node, "Add", "Sum") and product.outputs[0] not in node.inputs:
            for value in operands(node):
                rival = producer_of(value, "Conv")
                is_free = rival is not None and is_weight(rival.inputs[1]) and only_reader(value) is node
                if is_free and same_sizes(sizes_of(value), sizes_of(node.outputs[0])):
                    return True
    return False


def _is_a_loss(attempt: Sequence[ir.Node]) -> bool:
    """Whether the node that could not join has no better place: a norm, or the epilogue of another product."""
    last = attempt[-1]
    if is_op(last, *PRODUCTS) or is_block_product(last):
        return True
    others = [value for value in operands(last) if value.producer() not in attempt]
    if any(only_reader(value) is last and product_behind(value) for value in others):
        return False
    neighbours = [*last.outputs[0].consumers(), *(reader for value in operands(last) for reader in value.consumers())]
    return not any(is_op(node, *ROW_WISE) for node in neighbours)


def ends_fusion(result: ir.Value) -> bool:
    """Whether only views and products read the result, so that a Split in its place keeps nothing from fusing."""
    return not result.is_graph_output() and all(is_op(node, *VIEWS, "MatMul", "Shape") for node in result.consumers())
