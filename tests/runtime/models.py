"""Small models for the runtime's tests."""

import numpy as np
import onnx

from tests.peer import peer_session


def parse(text, opset=18, ir_version=9, **weights):
    model = onnx.parser.parse_model(f'<ir_version: {ir_version}, opset_import: ["": {opset}, "custom": 1]> {text}')
    model.graph.initializer.extend(onnx.numpy_helper.from_array(np.asarray(a), name) for name, a in weights.items())
    return model


def floats(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32)


def encoder(width=32, words=50):
    """Embedding, attention, a feed-forward layer and a norm, with free batch and sequence axes."""
    return parse(
        f"""encoder (int64[batch, length] ids, float[batch, length] mask) => (float[batch, length, {width}] hidden) {{
            [embed] x = Gather(table, ids)
            q = MatMul(x, wq)
            k = MatMul(x, wk)
            kt = Transpose<perm = [0, 2, 1]>(k)
            scores = MatMul(q, kt)
            bias = Unsqueeze(mask, one)
            masked = Add(scores, bias)
            weights = Softmax(masked)
            mixed = MatMul(weights, x)
            product = MatMul(mixed, wo)
            biased = Add(product, b)
            active = Relu(biased)
            sum = Add(active, x)
            hidden = LayerNormalization(sum, gain, b)
        }}""",
        table=floats(words, width),
        **{name: floats(width, width, seed=seed) / width**0.5 for seed, name in enumerate(["wq", "wk", "wo"], 1)},
        b=floats(width, seed=4),
        gain=floats(width, seed=5),
        one=[1],
    )


def encoder_feeds(batch, length, seed=0):
    ids = np.random.default_rng(seed).integers(0, 50, (batch, length))
    return {"ids": ids, "mask": floats(batch, length, seed=seed)}


def convolutional():
    return parse(
        """convolutional (float[batch, 3, height, width] image) => (float[batch, 10] logits) {
            a = Conv<pads = [1, 1, 1, 1]>(image, w1)
            normal = BatchNormalization(a, scale, shift, mean, variance)
            b = Relu(normal)
            c = Conv<pads = [1, 1, 1, 1]>(b, w2)
            d = Add(c, b)
            e = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(d)
            f = GlobalAveragePool(e)
            g = Flatten(f)
            logits = Gemm<transB = 1>(g, w3)
        }""",
        w1=floats(16, 3, 3, 3) / 5,
        w2=floats(16, 16, 3, 3, seed=1) / 12,
        w3=floats(10, 16, seed=2),
        **{name: floats(16, seed=seed) for seed, name in enumerate(["scale", "shift", "mean"], 3)},
        variance=floats(16, seed=6) ** 2 + 1,
    )


def assert_close(actual, expected):
    if isinstance(expected, dict):
        assert list(actual) == list(expected)
        actual, expected = list(actual.values()), list(expected.values())
    if isinstance(expected, list):
        for item, wanted in zip(actual, expected, strict=True):
            assert_close(item, wanted)
    else:
        np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-4, strict=True)


def assert_agrees(session, model, feeds):
    assert_close(list(session.run(feeds).values()), peer_session(model).run(None, feeds))
