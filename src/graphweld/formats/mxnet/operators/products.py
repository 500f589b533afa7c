"""Dense layers, matrix products and the attention products of GluonNLP."""

import math
from collections.abc import Sequence

from graphweld.formats.mxnet.attributes import Attributes
from graphweld.formats.mxnet.fitting import describe, may_equal
from graphweld.formats.mxnet.operators.table import translates
from graphweld.formats.mxnet.tensor import Misfit, Tensor
from graphweld.formats.mxnet.translation import Translation
from graphweld.operators.sizes import Dim, product


@translates("FullyConnected", "_npx_fully_connected")
def fully_connected(
    translation: Translation, attributes: Attributes, x: Tensor, weight: Tensor, bias: Tensor | None = None
) -> Tensor:
    units = attributes.positive("num_hidden")
    translation.prefer_rank(x, 2)
    x = x.as_matrix() if attributes.flag("flatten", True) else x
    weight.expect_shape(units, x.shape[x.axis(-1)], blame=x)
    if bias is not None:
        bias = (bias.flatten() if bias.shape == (units, 1) else bias).cast(x.dtype)  # a sparse bias is a column
        bias.expect_shape(units)
    if x.rank == 2:
        return x.apply("Gemm", weight.cast(x.dtype), bias, transB=1, shape=[x.shape[0], units])
    product = x.apply("MatMul", _transposed(weight.cast(x.dtype)), shape=[*x.shape[:-1], units])
    return product if bias is None else product + bias


def _transposed(weight: Tensor) -> Tensor:
    """Int8 kernels want a DequantizeLinear directly in front of the product."""
    match weight.made_by("DequantizeLinear"):
        case [integers, step, zero]:
            return integers.transpose(1, 0).apply("DequantizeLinear", step, zero, axis=1)
    return weight.transpose(1, 0)


def _contract(x: Tensor, x_axes: Sequence[int], y: Tensor, y_axes: Sequence[int]) -> Tensor:
    """NumPy's tensordot."""
    x_axes, y_axes = [x.axis(axis) for axis in x_axes], [y.axis(axis) for axis in y_axes]
    x = x.transpose(*(axis for axis in range(x.rank) if axis not in x_axes), *x_axes)
    y = y.transpose(*y_axes, *(axis for axis in range(y.rank) if axis not in y_axes))
    rows, columns = x.shape[: x.rank - len(x_axes)], y.shape[len(y_axes) :]
    left = x.reshape([*(rows or [1]), product(x.shape[len(rows) :])])
    right = y.reshape([product(y.shape[: len(y_axes)]), product(columns)])
    return _matmul(left, right).reshape([*rows, *columns])


def _matmul(x: Tensor, y: Tensor, shape: Sequence[Dim] | None = None) -> Tensor:
    if not may_equal(x.shape[x.axis(-1)], y.shape[y.axis(-2 if y.rank > 1 else 0)]):
        raise Misfit(f"shapes {describe(x.shape)} and {describe(y.shape)} cannot be multiplied", x, y)
    return x.apply("MatMul", y.cast(x.dtype), shape=shape)


def _prefer_matrices(translation: Translation, *tensors: Tensor) -> None:
    for tensor in tensors:
        translation.prefer_rank(tensor, 2)


@translates("dot")
def dot(translation: Translation, attributes: Attributes, x: Tensor, y: Tensor) -> Tensor:
    _prefer_matrices(translation, x, y)
    return _contract(
        x, [0 if attributes.flag("transpose_a") else -1], y, [-1 if attributes.flag("transpose_b") else 0]
    ).at_least_vector()


@translates("_np_dot", "_npi_dot")
def numpy_dot(translation: Translation, attributes: Attributes, x: Tensor, y: Tensor) -> Tensor:
    _prefer_matrices(translation, x, y)
    return _contract(x, [-1], y, [-2 if y.rank > 1 else 0]) if x.rank and y.rank else x * y


@translates("_npi_tensordot")
def tensordot(translation: Translation, attributes: Attributes, x: Tensor, y: Tensor) -> Tensor:
    return _contract(x, attributes.integers("a_axes_summed", ()), y, attributes.integers("b_axes_summed", ()))


@translates("_npi_tensordot_int_axes")
def tensordot_by_count(translation: Translation, attributes: Attributes, x: Tensor, y: Tensor) -> Tensor:
    count = attributes.integer("axes")
    return _contract(x, range(-count, 0), y, range(count))


@translates("_npi_matmul")
def matmul(translation: Translation, attributes: Attributes, x: Tensor, y: Tensor) -> Tensor:
    _prefer_matrices(translation, x, y)
    return _matmul(x, y)


def _batched(
    translation: Translation, attributes: Attributes, x: Tensor, y: Tensor, lowest_rank: int, axis: int = -2
) -> Tensor:
    for tensor in (x, y):
        tensor.expect_rank(max(x.rank, y.rank, lowest_rank))
    x, y = x.move_axis(axis, -2), y.move_axis(axis, -2)
    x = x.swap_axes(-1, -2) if attributes.flag("transpose_a") else x
    y = y.swap_axes(-1, -2) if attributes.flag("transpose_b") else y
    for pair in zip(x.shape[:-2], y.shape[:-2], strict=True):
        translation.note_equal(*pair)
    return _matmul(x, y, [*x.shape[:-1], y.shape[-1]]).move_axis(-2, axis)


@translates("batch_dot", "_npx_batch_dot")
def batch_dot(translation: Translation, attributes: Attributes, x: Tensor, y: Tensor) -> Tensor:
    return _batched(translation, attributes, x, y, lowest_rank=3)


@translates("_linalg_gemm2", "linalg_gemm2")
def gemm2(translation: Translation, attributes: Attributes, x: Tensor, y: Tensor) -> Tensor:
    product, alpha = (
        _batched(translation, attributes, x, y, 2, attributes.integer("axis", -2)),
        attributes.number("alpha", 1.0),
    )
    return product if alpha == 1 else product * alpha


@translates("_linalg_gemm", "linalg_gemm")
def gemm(translation: Translation, attributes: Attributes, x: Tensor, y: Tensor, addend: Tensor) -> Tensor:
    product = gemm2(translation, attributes, x, y)
    addend.expect_rank(product.rank)
    return product + addend * attributes.number("beta", 1.0)


@translates("_npi_einsum")
def einsum(translation: Translation, attributes: Attributes, *tensors: Tensor) -> Tensor:
    terms, arrow, result = attributes.text("subscripts").replace(" ", "").partition("->")
    sizes: dict[str, Dim] = {}
    broadcast: tuple[Dim, ...] = ()
    for term, tensor in zip(terms.split(","), tensors, strict=True):
        head, dots, tail = term.partition("...")
        tensor.expect_rank(max(len(head + tail), tensor.rank if dots else 0))
        end = tensor.rank - len(tail)
        broadcast = max(broadcast, tensor.shape[len(head) : end], key=len)
        for letter, size in zip(head + tail, tensor.shape[: len(head)] + tensor.shape[end:], strict=True):
            sizes[letter] = size if sizes.get(letter, 1) == 1 else sizes[letter]
    if not arrow:
        result = "..." * ("..." in terms) + "".join(sorted(letter for letter in sizes if terms.count(letter) == 1))
    head, dots, tail = result.partition("...")
    shape = [*(sizes[letter] for letter in head), *(broadcast if dots else ()), *(sizes[letter] for letter in tail)]
    return translation.op("Einsum", *tensors, equation=f"{terms}->{result}", shape=shape)


@translates("_contrib_div_sqrt_dim")
def divide_by_root_of_width(translation: Translation, attributes: Attributes, x: Tensor) -> Tensor:
    width = x.shape[x.axis(-1)]
    return x / (math.sqrt(width) if isinstance(width, int) else translation.size_scalar(width, x.dtype).apply("Sqrt"))


def _heads(translation: Translation, attributes: Attributes, packed: Tensor, count: int, index: int) -> Tensor:
    """One of the `count` projections interleaved in (length, batch, width), as (batch * heads, length, depth)."""
    packed.expect_rank(3)
    length, batch, width = packed.shape
    heads = attributes.positive("heads")
    depth = translation.quotient(width, heads * count, packed)
    view = packed.reshape([length, product([batch, heads]), product([count, depth])])
    return view.split(2, count)[index].transpose(1, 0, 2)


def _scores(translation: Translation, attributes: Attributes, queries: Tensor, keys: Tensor) -> Tensor:
    queries = divide_by_root_of_width(translation, attributes, queries)
    return _matmul(queries, keys.swap_axes(1, 2), [*queries.shape[:2], keys.shape[1]])


def _attend(translation: Translation, attributes: Attributes, packed: Tensor, count: int, weights: Tensor) -> Tensor:
    weights.expect_rank(3)
    values = _heads(translation, attributes, packed, count, count - 1)
    mixed = _matmul(weights, values, [values.shape[0], weights.shape[1], values.shape[2]]).transpose(1, 0, 2)
    return mixed.reshape([mixed.shape[0], packed.shape[1], product([attributes.integer("heads"), values.shape[2]])])


def _interleaved(name: str) -> tuple[str, str]:
    return f"_contrib_interleaved_matmul_{name}", f"_npx_interleaved_matmul_{name}"


translates(*_interleaved("selfatt_qk"))(
    lambda translation, attributes, qkv: _scores(
        translation, attributes, _heads(translation, attributes, qkv, 3, 0), _heads(translation, attributes, qkv, 3, 1)
    )
)
translates(*_interleaved("encdec_qk"))(
    lambda translation, attributes, q, kv: _scores(
        translation, attributes, _heads(translation, attributes, q, 1, 0), _heads(translation, attributes, kv, 2, 0)
    )
)
translates(*_interleaved("selfatt_valatt"))(
    lambda translation, attributes, qkv, weights: _attend(translation, attributes, qkv, 3, weights)
)
translates(*_interleaved("encdec_valatt"))(
    lambda translation, attributes, kv, weights: _attend(translation, attributes, kv, 2, weights)
)
