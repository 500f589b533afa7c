"""Moves a Reshape from after a product of matrices to before it.

Reshape [B,S,K] to [B*S,K] -> Gemm -> Reshape to [B,S,N] -> Add     becomes     MatMul -> Add -> Add
"""

import onnx_ir as ir

from graphweld.backends.cpu.common.affine import channels_of, matrix_of
from graphweld.backends.cpu.common.operands import FLOAT, operand, other_operand
from graphweld.backends.cpu.common.rules import QuietChain, Rewrite
from graphweld.backends.cpu.common.sizes import same_sizes
from graphweld.rules import (
    Builder,
    Chain,
    Feature,
    Step,
    Subgraph,
    allows,
    constant_of,
    input_at,
    is_constant,
    producer_of,
    rank_of,
    remove_dead_nodes,
    sizes_of,
)


class DenseReshape(Rewrite):
    """Lets a dense layer that was flattened to two axes fuse with what follows the Reshape back."""

    name = "dense_reshape"

    def create_selector(self) -> Chain:
        return QuietChain(
            Step("Gemm", "MatMul", name="product", where=_is_plain),
            Step("Add", name="bias", optional=True),
            Step("Reshape", name="reshape", at=0),
            where=_splits_only_rows,
        )

    def create_node(self, subgraph: Subgraph) -> ir.Value:
        product, bias, reshape = (subgraph.selector[part] for part in ("product", "bias", "reshape"))  # type: ignore[index]
        build, weights = Builder(product), product.inputs[1]
        if product.attributes.get_int("transB", 0):
            weights = build.constant(matrix_of(product), f"{weights.name}_transposed")
        value = build.op("MatMul", _unflattened(build, product, reshape), weights, name=product.name)
        if input_at(product, 2) is not None:
            value = build.op("Add", value, product.inputs[2], name=f"{product.name}_bias")
        return value if bias is None else build.repeat(bias, [value, other_operand(bias, product.outputs[0])])[0]

    def post_partition(self, model: ir.Model) -> None:
        remove_dead_nodes(model.graph)


def _is_plain(product: ir.Node) -> bool:
    attributes = product.attributes
    return (
        product.outputs[0].dtype == FLOAT
        and allows(product, Feature.SLICE_INPUTS)
        and rank_of(product.inputs[0]) == 2
        and is_constant(product.inputs[1])
        and channels_of(product) is not None
        and not attributes.get_int("transA", 0)
        and attributes.get_float("alpha", 1.0) == attributes.get_float("beta", 1.0) == 1
        and (input_at(product, 2) is None or _is_row(operand(product, 2), product))
    )


def _is_row(value: ir.Value, product: ir.Node) -> bool:
    channels = channels_of(product)
    return is_constant(value) and sizes_of(value) in ((), (1,), (channels,), (1, channels))


def _splits_only_rows(chain: Chain) -> bool:
    product, bias, reshape = chain["product"], chain["bias"], chain["reshape"]
    sizes = sizes_of(reshape.outputs[0])
    if sizes is None or len(sizes) < 3 or sizes[-1] != channels_of(product):
        return False
    if bias is not None and not _is_row(other_operand(bias, product.outputs[0]), product):
        return False
    # A 0 at position 1 of the target would copy the number of channels, which differs before the product.
    return sizes[1] != sizes[-1] or _source_of(product, reshape) is not None


def _source_of(product: ir.Node, reshape: ir.Node) -> ir.Value | None:
    """The value that was flattened, if it has the leading axes that the Reshape restores."""
    flatten = producer_of(product.inputs[0], "Flatten", "Reshape")
    wanted = (*(sizes_of(reshape.outputs[0]) or ())[:-1], len(matrix_of(product)))
    return flatten.inputs[0] if flatten is not None and same_sizes(sizes_of(flatten.inputs[0]), wanted) else None


def _unflattened(build: Builder, product: ir.Node, reshape: ir.Node) -> ir.Value:
    if (source := _source_of(product, reshape)) is not None:
        return source
    depth = len(matrix_of(product))
    rows = (sizes_of(reshape.outputs[0]) or ())[:-1]
    if (given := constant_of(reshape.inputs[1])) is not None:
        target = build.sizes([*given[:-1].tolist(), depth])
    else:
        target = build.sizes([build.slice(operand(reshape, 1), 0, 0, -1), depth])
    return build.repeat(reshape, [product.inputs[0], target], sizes=(*rows, depth))[0]
