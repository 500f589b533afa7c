"""Normalizations, and softmax in its many forms."""

from collections.abc import Sequence

import numpy as np

from graphweld.formats.mxnet.attributes import Attributes
from graphweld.formats.mxnet.operators.reductions import reduce
from graphweld.formats.mxnet.operators.table import translates
from graphweld.formats.mxnet.tensor import Tensor
from graphweld.formats.mxnet.translation import Translation
from graphweld.operators.sizes import Dim


def _vectors(x: Tensor, size: Dim, vectors: Sequence[Tensor]) -> list[Tensor]:
    """Per-channel weights, checked, and in the data's type."""
    lengths = [size, *(vector.shape[0] for vector in vectors if vector.rank == 1)]
    known = [length for length in lengths if isinstance(length, int)]
    for vector in vectors:
        vector.expect_shape(known[0] if known else None, blame=x)
    return [vector.cast(x.dtype) for vector in vectors]


@translates(
    "BatchNorm", "BatchNorm_v1", "CuDNNBatchNorm", "_npx_batch_norm", "_contrib_SyncBatchNorm", "_npx_sync_batch_norm"
)
def batch_norm(
    translation: Translation,
    attributes: Attributes,
    x: Tensor,
    gamma: Tensor,
    beta: Tensor,
    mean: Tensor,
    variance: Tensor,
) -> list[Tensor]:
    axis, epsilon = x.axis(attributes.integer("axis", 1)), attributes.number("eps", 1e-3)
    gamma, beta, mean, variance = _vectors(x, x.shape[axis], (gamma, beta, mean, variance))
    if attributes.flag("fix_gamma", True):
        gamma = (
            translation.full(gamma.shape, 1, x.dtype)
            if gamma.array is None
            else translation.constant(np.ones_like(gamma.array))
        )
    if axis == 1:
        result = x.apply("BatchNormalization", gamma, beta, mean, variance, epsilon=epsilon)
    else:
        scale, trailing = gamma / (variance + epsilon).apply("Sqrt"), range(1, x.rank - axis)
        result = x * scale.unsqueeze(*trailing) + (beta - mean * scale).unsqueeze(*trailing)
    return [result, mean, (variance + epsilon).apply("Sqrt").apply("Reciprocal")]


@translates("_contrib_BatchNormWithReLU", "_npx_batch_norm_with_relu")
def batch_norm_relu(translation: Translation, attributes: Attributes, x: Tensor, *weights: Tensor) -> list[Tensor]:
    result, *statistics = batch_norm(translation, attributes, x, *weights)
    return [result.apply("Relu"), *statistics]


@translates("LayerNorm", "_npx_layer_norm")
def layer_norm(
    translation: Translation, attributes: Attributes, x: Tensor, gamma: Tensor, beta: Tensor
) -> list[Tensor]:
    axis, epsilon = x.axis(attributes.integer("axis", -1)), attributes.number("eps", 1e-5)
    translation.prefer_rank(x, 2)
    gamma, beta = _vectors(x, x.shape[axis], (gamma, beta))
    result = x.move_axis(axis, -1).apply("LayerNormalization", gamma, beta, epsilon=epsilon).move_axis(-1, axis)
    if not attributes.flag("output_mean_var"):
        return [result]
    mean = reduce("ReduceMean", x, [axis])
    return [result, mean, (reduce("ReduceMean", (x - mean) * (x - mean), [axis]) + epsilon).apply("Sqrt")]


@translates("InstanceNorm", "_npx_instance_norm")
def instance_norm(translation: Translation, attributes: Attributes, x: Tensor, gamma: Tensor, beta: Tensor) -> Tensor:
    x.axis(2)
    return x.apply(
        "InstanceNormalization", *_vectors(x, x.shape[1], (gamma, beta)), epsilon=attributes.number("eps", 1e-3)
    )


@translates("GroupNorm", "_npx_group_norm")
def group_norm(translation: Translation, attributes: Attributes, x: Tensor, gamma: Tensor, beta: Tensor) -> Tensor:
    x.axis(2)
    groups, epsilon = attributes.positive("num_groups", 1), attributes.number("eps", 1e-5)
    grouped = x.reshape([x.shape[0], groups, None])
    if gamma.shape == (groups,):  # MXNet 1 has a weight for each group, and MXNet 2 for each channel
        return grouped.apply("InstanceNormalization", *_vectors(x, groups, (gamma, beta)), epsilon=epsilon).reshape(
            x.shape
        )
    neutral = (translation.full([groups], fill, x.dtype) for fill in (1, 0))
    normal = grouped.apply("InstanceNormalization", *neutral, epsilon=epsilon).reshape(x.shape)
    gamma, beta = (vector.unsqueeze(*range(1, x.rank - 1)) for vector in _vectors(x, x.shape[1], (gamma, beta)))
    return normal * gamma + beta


@translates("L2Normalization")
def l2_normalization(translation: Translation, attributes: Attributes, x: Tensor) -> Tensor:
    mode = attributes.choice("mode", ("instance", "channel", "spatial"), "instance")
    first = x.axis(2 if mode == "spatial" else 1)
    axes = [1] if mode == "channel" else range(first, x.rank)
    return x / (reduce("ReduceSumSquare", x, axes) + attributes.number("eps", 1e-10)).apply("Sqrt")


@translates("LRN")
def local_response(translation: Translation, attributes: Attributes, x: Tensor) -> Tensor:
    x.expect_rank(4)
    alpha, beta, bias = (
        attributes.number("alpha", 1e-4),
        attributes.number("beta", 0.75),
        attributes.number("knorm", 2.0),
    )
    return x.apply("LRN", size=attributes.positive("nsize"), alpha=alpha, beta=beta, bias=bias)


def _softmax_over(op_type: str, x: Tensor, axis: int, mask: Tensor | None = None, outside: float = 0) -> Tensor:
    axis = x.axis(axis)
    if mask is not None:
        x = mask.apply("Where", x, x.translation.constant(-np.inf, x.dtype), shape=x.shape)
    result = x.apply(op_type, axis=-1 if axis == x.rank - 1 else axis)
    return (
        result if mask is None else mask.apply("Where", result, x.translation.constant(outside, x.dtype), shape=x.shape)
    )


def _cooled(attributes: Attributes, x: Tensor) -> Tensor:
    x, temperature = x.cast(attributes.dtype(default=x.dtype)), attributes.number("temperature", 1.0)
    return x if temperature == 1 else x / temperature


@translates("softmax", "_npx_softmax")
def softmax(translation: Translation, attributes: Attributes, x: Tensor, lengths: Tensor | None = None) -> Tensor:
    axis, mask = x.axis(attributes.integer("axis", -1)), None
    if lengths is not None:
        translation.prefer_rank(x, lengths.rank + 1)
        lengths.expect_shape(*(x.shape[:axis] + x.shape[axis + 1 :] or (1,)))
        steps = translation.arange(x.shape[axis]).unsqueeze(*range(1, x.rank - axis))
        mask = steps < (lengths.unsqueeze(axis) if x.rank > 1 else lengths).cast(np.int64)
    return _softmax_over("Softmax", _cooled(attributes, x), axis, mask)


@translates("log_softmax", "_npx_log_softmax")
def log_softmax(translation: Translation, attributes: Attributes, x: Tensor) -> Tensor:
    return _softmax_over("LogSoftmax", _cooled(attributes, x), attributes.integer("axis", -1))


@translates("softmin")
def softmin(translation: Translation, attributes: Attributes, x: Tensor) -> Tensor:
    return _softmax_over("Softmax", _cooled(attributes, x).apply("Neg"), attributes.integer("axis", -1))


@translates("masked_softmax", "_npx_masked_softmax")
def masked_softmax(translation: Translation, attributes: Attributes, x: Tensor, mask: Tensor) -> Tensor:
    mask.expect_rank(max(mask.rank, x.rank))
    x.expect_rank(mask.rank)
    return _softmax_over("Softmax", _cooled(attributes, x), attributes.integer("axis", -1), mask.cast(np.bool_))


@translates("masked_log_softmax", "_npx_masked_log_softmax")
def masked_log_softmax(translation: Translation, attributes: Attributes, x: Tensor, mask: Tensor) -> Tensor:
    mask.expect_rank(max(mask.rank, x.rank))
    x.expect_rank(mask.rank)
    return _softmax_over(
        "LogSoftmax", _cooled(attributes, x), attributes.integer("axis", -1), mask.cast(np.bool_), -np.inf
    )


@translates("SoftmaxOutput", "Softmax")
def softmax_output(translation: Translation, attributes: Attributes, x: Tensor) -> Tensor:
    translation.prefer_rank(x, 2)
    # Without either flag, all but the batch axis go together; but at rank 4 oneDNN steps in, and takes the last.
    if not attributes.flag("multi_output") and not attributes.flag("preserve_shape") and x.rank in (3, 5):
        return x.as_matrix().apply("Softmax", axis=-1).reshape(x.shape)
    return _softmax_over("Softmax", x, 1 if attributes.flag("multi_output") else -1)


@translates("SoftmaxActivation")
def softmax_activation(translation: Translation, attributes: Attributes, x: Tensor) -> Tensor:
    translation.prefer_rank(x, 2)
    return _softmax_over(
        "Softmax", x, 1 if attributes.choice("mode", ("instance", "channel"), "instance") == "channel" else -1
    )
