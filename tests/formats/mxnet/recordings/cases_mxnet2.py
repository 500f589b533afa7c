"""Networks exported by MXNet 2, where Gluon uses the NumPy operators and params files are zip archives."""

from mxnet import gluon, np, npx
from mxnet.contrib import quantization
from mxnet.gluon import nn, rnn
from running import export, floats, normal, seeded

npx.set_np()


class Block(gluon.HybridBlock):
    def __init__(self, function, layers):
        super().__init__()
        self.function, self.layers = function, nn.HybridSequential()
        self.layers.add(*layers)

    def forward(self, *inputs):
        return self.function(self.layers, *inputs)


def built(function, layers, *feeds):
    block = Block(function, layers)
    block.initialize()
    block(*map(np.array, feeds))
    for name, parameter in block.collect_params().items():
        parameter.set_data(np.array(seeded(name, parameter.shape)))
    block.hybridize()
    return block


def record(function, layers, *feeds):
    return export(built(function, layers, *feeds), *feeds, wrap=np.array)


def operators(layers, x):
    heads = [x[0], x[:, 1:, ::2], x.T, x.reshape(-1, 4), x.sum(), x.mean(1), x.max(-1), x.copy()]
    heads += [np.concatenate([x, x], -1), *np.split(x, 2, 2), np.squeeze(x[:1], 0)]
    heads += [np.pad(x, ((0, 0), (1, 0), (0, 2)), constant_values=2), np.tril(x), np.triu(x, 1), np.argmax(x, 1)]
    heads += [
        np.where(x > 0, x, 1.0),
        1 - x,
        2 / x,
        x % 0.7,
        x**3,
        np.dot(x, x[0].T),
        np.zeros_like(x),
        np.repeat(x, 2, 1),
    ]
    heads += [
        npx.masked_softmax(x, x > -0.5, temperature=2),
        npx.masked_log_softmax(x, x > -0.5),
        npx.softmax(x, axis=1),
    ]
    heads += [npx.activation(x, kind) for kind in ("log_sigmoid", "mish")] + [npx.leaky_relu(x, act_type="gelu")]
    heads += [npx.arange_like(x, axis=1), npx.pick(x, x.sum(-1) * 0 + 1), np.clip(x, 0, None), np.rint(x * 0 + 2.5)]
    return [*heads, np.take(x, np.arange(2), 1), np.cumsum(x, 1), np.std(x, 0), npx.one_hot(np.argmax(x, 1), 3)]


def vision(layers, x):
    skip = layers[0](x)
    total = npx.relu(layers[2](layers[1](skip)) + skip)
    return total, layers[3:](total)


def vision_layers():
    head = [nn.GroupNorm(2), nn.MaxPool2D(ceil_mode=True), nn.Conv2DTranspose(2, 2), nn.PReLU(), nn.Flatten()]
    return [nn.Conv2D(4, 3, activation="relu"), nn.Conv2D(4, 3, padding=1), nn.BatchNorm(), *head, nn.Dense(3)]


def attention(layers, x):
    q, k, v = (np.swapaxes(npx.reshape(part, (-2, -2, 2, -1)), 1, 2) for part in np.split(layers[0](x), 3, axis=-1))
    mixed = npx.batch_dot(npx.softmax(npx.batch_dot(q, k, transpose_b=True) / 2), v)
    return layers[2](layers[1](npx.reshape(np.transpose(mixed, (0, 2, 1, 3)), (-2, -2, -1))) + x)


def attention_layers():
    return [nn.Dense(24, flatten=False), nn.Dense(8, flatten=False), nn.LayerNorm()]


def cases():
    image, sequence = normal(2, 3, 7, 7), normal(2, 5, 8)
    yield "operators", record(operators, [], normal(2, 3, 4))
    yield "vision", record(vision, vision_layers(), image)
    yield "attention", record(attention, attention_layers(), sequence)
    yield (
        "lstm",
        record(
            lambda layers, x: layers(x),
            [nn.Embedding(4, 3), rnn.LSTM(2, 2, "NTC", bidirectional=True)],
            floats([1, 3, 0]),
        ),
    )
    for name, function, layers, data in (
        ("vision", vision, vision_layers, image),
        ("attention", attention, attention_layers, sequence),
    ):
        block = built(function, layers(), data)
        block.optimize_for(np.array(data), backend="ONEDNN")
        yield f"fused_{name}", export(block, data, wrap=np.array)
        batches = gluon.data.DataLoader(gluon.data.ArrayDataset(np.array(data)), batch_size=2)
        block = quantization.quantize_net(built(function, layers(), data), calib_data=batches, calib_mode="naive")
        yield f"int8_{name}", export(block, data, wrap=np.array)
