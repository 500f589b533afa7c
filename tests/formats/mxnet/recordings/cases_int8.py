"""Graphs that MXNet has quantized, with what each of their layers gives."""

import logging

import mxnet as mx
import numpy as np
from cases_gluon import attention_network, residual_network
from mxnet.contrib import quantization
from mxnet.gluon.model_zoo import vision
from running import array, floats, normal, rng, run, uniform, weights_for

s = mx.sym


def quantized(symbol, data, fused=True, weights=None, headroom=1, **options):
    weights = weights or weights_for(symbol, {"data": data})
    symbol = symbol.get_backend_symbol("MKLDNN_QUANTIZE") if fused else symbol
    auxiliary = {name: weights.pop(name) for name in symbol.list_auxiliary_states()}
    options = {"calib_mode": "naive", "quantized_dtype": "auto", "quantize_mode": "full", **options}
    batches = mx.io.NDArrayIter(data * headroom, batch_size=len(data))
    symbol, weights, auxiliary = quantization.quantize_model(
        symbol, weights, auxiliary, label_names=(), ctx=mx.cpu(), calib_data=batches, logger=logging, **options
    )
    symbol = symbol.get_backend_symbol("MKLDNN_QUANTIZE") if fused else symbol
    recording = run(symbol, weights | auxiliary, data=data)
    inner = s.Group([each for each in symbol.get_internals() if each.get_children() is not None])
    layers = zip(inner.list_outputs(), run(inner, weights | auxiliary, data=data)[3], strict=True)
    return *recording, {name: output for name, output in layers if output.size > 1 and output.dtype != np.int32}


def require_exact_products():
    """Without VNNI, oneDNN halves the weights of signed data, so a weight of one step is lost."""
    layer = s.Convolution(s.var("data"), s.var("weight"), kernel=(1, 1), num_filter=1, no_bias=True)
    weights = {"weight": array(floats(127.5, 1).reshape(1, 2, 1, 1))}
    (result,) = quantized(layer, floats(0, -1).reshape(1, 2, 1, 1), weights=weights)[3]
    if not result.any():
        raise SystemExit("The int8 family needs a CPU with VNNI: MXNet's own products are inexact without it.")


def convolution(x, channels=4, kernel=1):
    return s.Convolution(x, kernel=(kernel,) * 2, pad=(kernel // 2,) * 2, num_filter=channels)


def relu(x):
    return s.Activation(x, "relu")


def plain_network():
    stem = s.Activation(s.Convolution(s.var("data"), kernel=(3, 3), num_filter=4), "relu")
    normalized = s.BatchNorm(s.Pooling(stem, kernel=(2, 2)), fix_gamma=False)
    return s.FullyConnected(s.flatten(normalized + s.Pooling(stem, kernel=(2, 2), pool_type="avg")), num_hidden=5)


def narrow_resnet18_v2():
    return vision.ResNetV2(vision.BasicBlockV2, [2] * 4, [4, 4, 5, 6, 8], classes=10)(s.var("data"))


def joins():
    """Each way to join two tensors, for each pair of types. A pool keeps a sum out of the convolution before it."""
    data = s.var("data")

    def branch(unsigned):
        x = convolution(data)
        return s.Pooling(relu(x) if unsigned else x, kernel=(1, 1))

    pairs = [(False, False), (False, True), (True, False), (True, True)]
    return s.Group(
        [
            *(branch(first) + branch(second) for first, second in pairs),
            *(s.concat(branch(first), branch(second)) for first, second in pairs[1:]),
            *(convolution(data) + branch(unsigned) for unsigned in (False, True)),
            *(relu(convolution(data) + branch(unsigned)) for unsigned in (False, True)),
            branch(False) * branch(False),
        ]
    )


def cancelling_sum():
    """The unsigned term is larger than the sum, whose range MXNet rounds it to."""
    data = s.var("data")
    branches = [s.Convolution(data, kernel=(1, 1), num_filter=1, no_bias=True, name=name) for name in "ab"]
    first, second = (s.Pooling(x, kernel=(1, 1)) for x in (relu(branches[0]), branches[1]))
    weights = {"a_weight": array(floats([[[1]]])), "b_weight": array(floats([[[-0.6173]]]))}
    return quantized(first + second, uniform(0, 1, 2, 1, 5, 5), weights=weights)


def pools():
    x = convolution(s.var("data"))
    windows = [{"kernel": (2, 2)}, {"kernel": (3, 3), "pad": (1, 1), "count_include_pad": False}, {"kernel": (6, 6)}]
    return s.Group([s.Pooling(each, pool_type="avg", **window) for each in (x, relu(x + 0)) for window in windows])


def perceptron():
    hidden = s.FullyConnected(relu(s.FullyConnected(s.var("data"), num_hidden=24)), num_hidden=24)
    return s.FullyConnected(s.Activation(s.FullyConnected(hidden, num_hidden=24), "tanh"), num_hidden=5)


def cases():
    require_exact_products()
    image = normal(2, 3, 6, 6)
    yield "residual", quantized(residual_network(), image)
    yield "smart", quantized(residual_network(), abs(image), quantize_mode="smart")
    yield "channel_wise", quantized(residual_network(), image, quantize_granularity="channel-wise")
    yield "uncalibrated", quantized(plain_network(), image, calib_mode="none", excluded_op_names=["BatchNorm"])
    # MXNet's unfused int8 convolution doubles its result on a CPU, so it is left in float.
    yield "unfused", quantized(plain_network(), image, fused=False, excluded_op_names=["Convolution"])
    yield "attention", quantized(attention_network(), normal(5, 2, 8))
    yield "resnet18_v2", quantized(narrow_resnet18_v2(), uniform(0, 1, 1, 3, 40, 40))
    # A sum that MXNet makes in place in a uint8 addend wraps around at the top of its range.
    yield "joins", quantized(joins(), normal(1, 3, 6, 6), headroom=1.1)
    yield "cancelling_sum", cancelling_sum()
    pixels = np.arange(256, dtype="float32").reshape(1, 4, 8, 8)
    for name, data in (("centered", pixels / 127.5 - 1), ("shifted", (pixels - 127.5) * 0.017)):  # all on ties
        yield f"pixels_{name}", quantized(convolution(s.var("data")), data)
    yield "pools", quantized(pools(), image)
    yield "perceptron", quantized(perceptron(), normal(16, 6))
    yield "perceptron_unfused", quantized(perceptron(), normal(16, 6), fused=False, headroom=1.1)
    embedded = s.FullyConnected(s.Embedding(s.var("data"), input_dim=9, output_dim=4), num_hidden=5)
    yield "embedding", quantized(embedded, rng.integers(9, size=(4, 3)).astype("float32"))
    flattened = s.flatten(s.Convolution(s.var("data"), kernel=(3, 3), num_filter=4))
    yield "flattened", quantized(flattened, normal(2, 3, 3, 3), quantize_mode="smart", excluded_op_names=["Flatten"])
    for name, data in (("signed", normal(2, 4, 5, 5)), ("unsigned", uniform(0, 3, 2, 4, 5, 5))):
        for fixed in (False, True):
            network = s.BatchNorm(s.var("data"), fix_gamma=fixed)
            yield f"batch_norm_{name}{'_fix_gamma' * fixed}", quantized(network, data)
