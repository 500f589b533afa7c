"""Small float models, samples for them, and ways to look into what `quantize` returns."""

import numpy as np
import onnx

from graphweld.graph.queries import constant_of
from tests.peer import as_proto, run_peer
from tests.small_models import normal, parse


def weights(*shape):
    return normal(*shape) / np.float32(np.sqrt(np.prod(shape[1:]) if len(shape) > 2 else shape[0]))


def mlp(**changed):
    return parse(
        """mlp (float[batch, 16] x) => (float[batch, 12] y) {
            first = MatMul(x, w1)
            biased = Add(first, b1)
            hidden = Relu(biased)
            y = Gemm<transB = 1>(hidden, w2, b2)
        }""",
        **{"w1": weights(16, 32), "b1": normal(32), "w2": weights(12, 32), "b2": normal(12)} | changed,
    )


def residual_net():
    return parse(
        """net (float[batch, 3, height, width] x) => (float[batch, 10] y) {
            stem = Conv<pads = [1, 1, 1, 1]>(x, w0)
            normed = BatchNormalization(stem, gamma, b8, b8, gamma)
            active = Relu(normed)
            pooled = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(active)
            main = Conv<pads = [1, 1, 1, 1]>(pooled, w1, b8)
            inner = Relu(main)
            wide = Conv(inner, w2, b16)
            shortcut = Conv(pooled, w3)
            sum = Add(wide, shortcut)
            block = Relu(sum)
            again = Conv<pads = [1, 1, 1, 1]>(block, w4, b16)
            residual = Add(block, again)
            last = Relu(residual)
            mean = GlobalAveragePool(last)
            flat = Flatten(mean)
            y = Gemm(flat, w5)
        }""",
        w0=weights(8, 3, 3, 3),
        gamma=np.abs(normal(8)) + 0.5,
        b8=normal(8) / 4,
        b16=normal(16) / 4,
        w1=weights(8, 8, 3, 3),
        w2=weights(16, 8, 1, 1),
        w3=weights(16, 8, 1, 1)[::-1].copy(),
        w4=weights(16, 16, 3, 3),
        w5=weights(16, 10),
    )


def transformer():
    """One layer. A few channels are far louder than the rest, as they are in real ones."""
    loud = np.where(np.arange(32) % 11 == 0, 40, 1).astype(np.float32)
    projections = weights(32, 128)
    query, key, value, out = np.split(projections, 4, axis=1)
    return parse(
        """layer (float[batch, length, 32] x) => (float[batch, length, 32] y) {
            normed = LayerNormalization(x, loud)
            q0 = MatMul(normed, wq)
            q1 = Add(q0, bias)
            q2 = Reshape(q1, heads)
            q = Transpose<perm = [0, 2, 1, 3]>(q2)
            k0 = MatMul(normed, wk)
            k2 = Reshape(k0, heads)
            k = Transpose<perm = [0, 2, 3, 1]>(k2)
            v0 = MatMul(normed, wv)
            v1 = Add(bias, v0)
            v2 = Reshape(v1, heads)
            v = Transpose<perm = [0, 2, 1, 3]>(v2)
            scores = MatMul(q, k)
            scaled = Mul(scores, quarter)
            shares = Softmax(scaled)
            mixed = MatMul(shares, v)
            turned = Transpose<perm = [0, 2, 1, 3]>(mixed)
            joined = Reshape(turned, whole)
            projected = MatMul(joined, wo)
            sum = Add(projected, normed)
            y = Div(sum, loud)
        }""",
        loud=loud,
        wq=query / loud[:, None],
        wk=key / loud[:, None],
        wv=value / loud[:, None] * loud,
        wo=out / loud[:, None] * loud,
        bias=normal(32) / 4,
        heads=np.array([0, 0, 2, 16]),
        whole=np.array([0, 0, 32]),
        quarter=np.array(0.25, np.float32),
    )


SHAPES = {mlp: (16, 16), residual_net: (2, 3, 12, 12), transformer: (2, 9, 32)}


def samples(make, count=8, seed=0):
    random = np.random.default_rng(seed)
    return [{"x": random.standard_normal(SHAPES[make], np.float32)} for _ in range(count)]


def error_of(quantized, original, feeds):
    """The relative error of the first output, after checking that the model is valid, standard ONNX."""
    proto = as_proto(quantized)
    onnx.checker.check_model(proto, full_check=True)
    assert not proto.functions and all(node.domain == "" for node in proto.graph.node)
    expected, actual = run_peer(original, feeds)[0], run_peer(proto, feeds)[0]
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


def node_named(model, name):
    return next(node for node in model.graph.all_nodes() if node.name == f"{name}_node")


def dequantized(model, name, position=0):
    """The codes, scale and zero point behind an input of a node, or None if it reads plain floats."""
    source = node_named(model, name).inputs[position].producer()
    is_coded = source is not None and source.op_type == "DequantizeLinear"
    return [constant_of(value) for value in source.inputs] if is_coded else None


def range_of(model, name, position=0):
    _, scale, zero_point = dequantized(model, name, position)
    limits = np.iinfo(zero_point.dtype)
    return (limits.min - int(zero_point)) * float(scale), (limits.max - int(zero_point)) * float(scale)
