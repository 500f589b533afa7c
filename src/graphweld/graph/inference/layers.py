"""Shape rules for the operators that compute."""

from graphweld.graph.inference.facts import (
    Call,
    PartialShape,
    Shape,
    axis_in,
    broadcast_shapes,
    shape_rule,
    shapes_rule,
)
from graphweld.operators.sizes import Dim, UnknownError, floor_quotient
from graphweld.operators.windows import resolve_transposed_window, resolve_window

UNARY = frozenset(
    """
    Abs Acos Acosh Asin Asinh Atan Atanh BitwiseNot Cast Ceil Celu Clip Cos Cosh Elu Erf Exp Expm1 Floor Gelu
    HardSigmoid HardSwish Identity IsInf IsNaN LeakyRelu Log Log1p Mish Neg Not PRelu Reciprocal Relu Round Selu
    Shrink Sigmoid Sign Sin Sinh Softplus Softsign Sqrt Swish Tan Tanh ThresholdedRelu
    """.split()  # noqa: SIM905
)
BROADCASTING = frozenset(
    """
    Add And BitShift BitwiseAnd BitwiseOr BitwiseXor Div Equal Greater GreaterOrEqual Less LessOrEqual Max Mean Min Mod
    Mul Or Pow Sub Sum Where Xor
    """.split()  # noqa: SIM905
)
REDUCTIONS = frozenset(
    f"Reduce{name}" for name in ("L1", "L2", "LogSum", "LogSumExp", "Max", "Mean", "Min", "Prod", "Sum", "SumSquare")
)
_SHAPE_KEEPING = """
    CastLike CumSum DequantizeLinear Dropout GroupNormalization Hardmax InstanceNormalization LRN LogSoftmax
    LpNormalization MeanVarianceNormalization QuantizeLinear RMSNormalization ReverseSequence RotaryEmbedding Scatter
    ScatterElements ScatterND Softmax Trilu
    """.split()  # noqa: SIM905


@shape_rule(*UNARY, *_SHAPE_KEEPING)
def _same(call: Call) -> PartialShape:
    return call.shape()


@shape_rule(*BROADCASTING)
def _broadcast(call: Call) -> PartialShape:
    # Before operator set 7 this attribute fits the second operand to the first.
    if call.attribute("broadcast"):
        return call.shape()
    return broadcast_shapes(*(call.shape(index) for index in range(len(call.inputs))))


@shapes_rule("BatchNormalization")
def _batch_normalization(call: Call) -> list[PartialShape | None]:
    return [call.shape(), *[call.fact(3).shape] * 4]


@shapes_rule("LayerNormalization")
def _layer_normalization(call: Call) -> list[PartialShape]:
    shape = call.shape()
    axis = axis_in(call.attribute("axis", -1), len(shape))
    statistics = [*shape[:axis], *[1] * (len(shape) - axis)]
    return [shape, statistics, statistics]


@shapes_rule("DynamicQuantizeLinear")
def _dynamic_quantize(call: Call) -> list[PartialShape | None]:
    return [call.fact(0).shape, [], []]


def reduced_axes(call: Call) -> set[int]:
    rank = len(call.shape())
    axes = [call.attribute("axis", 0)] if call.op.type.startswith("Arg") else call.listed("axes", 1)
    if not axes:
        return set() if call.attribute("noop_with_empty_axes") else set(range(rank))
    if None in axes:
        raise UnknownError
    return {axis_in(axis, rank) for axis in axes}


@shape_rule(*REDUCTIONS, "ArgMax", "ArgMin")
def _reduce(call: Call) -> PartialShape:
    shape, keep = call.shape(), call.attribute("keepdims", 1)
    if keep and call.has(1) and call.fact(1).constant is None:
        return [None] * len(shape)
    axes = reduced_axes(call)
    return [1 if axis in axes else dim for axis, dim in enumerate(shape) if keep or axis not in axes]


@shape_rule("MatMul", "MatMulInteger", "QLinearMatMul")
def _matmul(call: Call) -> PartialShape:
    left, right = call.shape(), call.shape(3 if call.op.type == "QLinearMatMul" else 1)
    if not left or not right:
        raise ValueError("a scalar is not a matrix")
    columns = right[-1:] if len(right) > 1 else ()
    return [*broadcast_shapes(left[:-2], right[:-2]), *left[-2:-1], *columns]


@shape_rule("Gemm")
def _gemm(call: Call) -> PartialShape:
    # From operator set 29 the left operand may have any rank.
    left = call.shape() if call.op.opset >= 29 else call.fact(0).shape or (None, None)
    right = call.fact(1).shape or (None, None)
    rows = left[-1:] if call.attribute("transA") and len(left) > 1 else left[-2:-1]
    return [*left[:-2], *rows, right[0 if call.attribute("transB") else 1]]


@shape_rule("Einsum")
def _einsum(call: Call) -> PartialShape:
    operands, arrow, result = call.attribute("equation").replace(" ", "").replace("...", ".").partition("->")
    sizes: dict[str, Shape] = {}
    for index, labels in enumerate(operands.split(",")):
        dims = list(call.shape(index))
        hidden = len(dims) - len(labels) + 1
        for label in labels:
            count = hidden if label == "." else 1
            sizes[label] = broadcast_shapes(sizes.get(label, ()), tuple(dims[:count]))
            del dims[:count]
    if not arrow:
        result = "".join(sorted(label for label in sizes if label == "." or operands.count(label) == 1))
    return [dim for label in result for dim in sizes.get(label, ())]


@shape_rule("Conv", "ConvInteger", "QLinearConv")
def _conv(call: Call) -> PartialShape:
    filters, _, *kernel = call.shape(3 if call.op.type == "QLinearConv" else 1)
    if call.fact(0).shape is None:
        return [None, filters, *[None] * len(kernel)]
    return [call.shape()[0], filters, *_window_counts(call, call.attribute("kernel_shape") or kernel)]


@shape_rule("AveragePool", "LpPool", "MaxPool")
def _pool(call: Call) -> PartialShape:
    return [*call.shape()[:2], *_window_counts(call, call.attribute("kernel_shape"))]


def _window_counts(call: Call, kernel: list) -> PartialShape:
    sizes = call.shape()[2:]
    if not all(isinstance(size, int) for size in kernel):
        return [None] * len(sizes)
    # A free axis gets a stand-in size, which settles everything but its count.
    window = resolve_window(call.op.attributes, [size if isinstance(size, int) else 2**40 for size in sizes], kernel)
    counts: list[Dim | None] = []
    for axis, size in enumerate(sizes):
        stride, extent = window.strides[axis], (kernel[axis] - 1) * window.dilations[axis] + 1
        if isinstance(size, int):
            counts.append(window.output_shape[axis])
        elif call.attribute("auto_pad", "").startswith("SAME"):
            counts.append(floor_quotient(size + stride - 1, stride))
        elif call.attribute("ceil_mode"):
            counts.append(None)
        else:
            padded = size + window.pads_begin[axis] + window.pads_end[axis]
            counts.append(floor_quotient(padded - extent + stride, stride))
    return counts


@shape_rule("ConvTranspose")
def _conv_transpose(call: Call) -> PartialShape:
    (batch, _, *sizes), (_, filters, *kernel) = call.shape(), call.shape(1)
    leading = [batch, filters * call.attribute("group", 1)]
    fixed = [size for size in kernel if isinstance(size, int)]
    if fixed != kernel:
        return [*leading, *[None] * len(sizes)]
    stand_ins = [size if isinstance(size, int) else 2**40 for size in sizes]
    window = resolve_transposed_window(call.op.attributes, stand_ins, fixed)
    if call.attribute("output_shape"):
        return [*leading, *window.output_shape]
    axes = zip(window.output_shape, sizes, stand_ins, window.strides, strict=True)
    return [*leading, *(count + (size - stand_in) * stride for count, size, stand_in, stride in axes)]


@shape_rule("GlobalAveragePool", "GlobalLpPool", "GlobalMaxPool")
def _global_pool(call: Call) -> PartialShape:
    return [*call.shape()[:2], *[1] * (len(call.shape()) - 2)]


@shapes_rule("GRU", "LSTM", "RNN")
def _recurrent(call: Call) -> list[PartialShape]:
    first, second, _ = call.fact(0).shape or (None, None, None)
    directions = 2 if call.attribute("direction") == "bidirectional" else 1
    hidden = call.attribute("hidden_size") or call.shape(2)[2]
    if call.attribute("layout"):
        return [[first, second, directions, hidden], *[[first, directions, hidden]] * 2]
    return [[first, directions, second, hidden], *[[directions, second, hidden]] * 2]
