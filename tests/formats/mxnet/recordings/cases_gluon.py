"""Networks exported from Gluon: recurrent layers, control flow, and graphs that MXNet has fused."""

import mxnet as mx
from mxnet import gluon
from mxnet.gluon import nn, rnn
from running import array, export, floats, initialized, normal, run, uniform, weights_for

s = mx.sym


class Block(gluon.HybridBlock):
    """`function(F, layers, *inputs)` as a block."""

    def __init__(self, function, *layers):
        super().__init__()
        self.function, self.layers = function, layers
        for layer in layers:
            self.register_child(layer)

    def hybrid_forward(self, F, *inputs):
        return self.function(F, self.layers, *inputs)


def record(function, layers, *feeds):
    return export(initialized(Block(function, *layers), *feeds), *feeds)


def recurrent():
    tokens = floats([1, 4, 0], [3, 3, 2])
    for name, layer in {
        "lstm": rnn.LSTM(3, 2, "NTC", bidirectional=True, input_size=4),
        "gru": rnn.GRU(3, layout="NTC", input_size=4),
        "rnn": rnn.RNN(3, 2, layout="NTC", input_size=4),
    }.items():
        layers = [nn.Embedding(5, 4), layer, nn.Dense(2, flatten=False)]
        yield name, record(lambda F, layers, x: layers[2](layers[1](layers[0](x))), layers, tokens)
    with_states = record(
        lambda F, layers, x, *states: layers[0](x, list(states)),
        [rnn.LSTM(3, input_size=2)],
        normal(4, 2, 2),
        normal(1, 2, 3),
        normal(1, 2, 3),
    )
    yield "lstm_with_states", with_states


def scan_cell(F, layers, x):
    return F.contrib.foreach(layers[0], x, [F.zeros((0, 3)), F.zeros((0, 3))])


def scan_pair(F, layers, x, y, state):
    def step(items, states):
        total = F.tanh(layers[0](items[0]) + states[0] * state)
        return [F.broadcast_mul(total, F.reshape(items[1], (1, 1))), total], [total, states[1] + 1]

    return F.contrib.foreach(step, [x, y], [state, F.zeros((1,))])


def count_up(F, layers, limit, x):
    def step(count, total):
        return total * 2, [count + 1, F.tanh(layers[0](total)) + x]

    rows, states = F.contrib.while_loop(lambda count, _: count < limit, step, [F.zeros((1,)), x], max_iterations=4)
    return F.SequenceMask(rows.reshape((0, 1, -1)), states[0], True), states  # MXNet leaves later rows undefined


def choose(F, layers, x, y):
    return F.contrib.cond(F.sum(x) > 0, lambda: [layers[0](x), y], lambda: [x * y, x])


def nested(F, layers, x):
    def step(item, state):
        state = state * 0.5 + item
        rows, total = F.contrib.foreach(lambda cell, total: (cell + total, cell + total), state, F.sum(item, axis=0))
        return rows, F.broadcast_add(state, total)

    return F.contrib.cond(F.max(x) > 0, lambda: F.contrib.foreach(step, x, F.sum(x, axis=0))[0], lambda: x * 2)


def control_flow():
    yield "foreach_cell", record(scan_cell, [rnn.LSTMCell(3, input_size=2)], normal(4, 2, 2))
    yield "foreach_pair", record(scan_pair, [nn.Dense(3, in_units=2)], normal(4, 2, 2), normal(4), normal(2, 3))
    yield (
        "while_never",
        record(lambda *arguments: count_up(*arguments)[1], [nn.Dense(3, in_units=3)], floats(0), normal(2, 3)),
    )
    for steps in (2, 9):
        yield f"while_{steps}", record(count_up, [nn.Dense(3, in_units=3)], floats(steps), normal(2, 3))
    for name, sign in (("then", 1), ("else", -1)):
        yield f"cond_{name}", record(choose, [nn.Dense(3, in_units=3)], sign * uniform(0, 1, 2, 3), normal(2, 3))
    yield "nested", record(nested, [], normal(4, 3, 2))


def residual_network():
    def unit(x, kernel=3):
        return s.BatchNorm(
            s.Convolution(x, kernel=(kernel,) * 2, pad=(kernel // 2,) * 2, num_filter=4), fix_gamma=False
        )

    stem = s.Activation(unit(s.var("data")), "relu")
    first = s.Activation(unit(s.clip(unit(stem), 0, 6)) + unit(stem, 1), "relu")
    second = unit(first, 1) + s.Pooling(first, kernel=(3, 3), pad=(1, 1))
    joined = s.concat(s.Activation(unit(second, 1), "relu"), s.Activation(unit(second), "relu"))
    pooled = s.flatten(s.Pooling(joined, kernel=(2, 2), stride=(2, 2), pool_type="avg"))
    return s.FullyConnected(s.Activation(s.FullyConnected(pooled, num_hidden=8), "relu"), num_hidden=5)


def attention_network():
    packed = s.FullyConnected(s.var("data"), num_hidden=24, flatten=False)
    weights = s.softmax(s.contrib.interleaved_matmul_selfatt_qk(packed, heads=2))
    mixed = s.contrib.interleaved_matmul_selfatt_valatt(packed, weights, heads=2)
    return s.FullyConnected(mixed, num_hidden=4, flatten=False)


def backends():
    image, sequence = normal(2, 3, 6, 6), normal(5, 2, 8)
    yield "fused_residual", run(residual_network().get_backend_symbol("MKLDNN"), data=image)
    attention = attention_network()
    yield (
        "fused_attention",
        run(attention.get_backend_symbol("MKLDNN"), weights_for(attention, {"data": sequence}), data=sequence),
    )
    layers = [nn.Conv2D(3, 3, padding=1), nn.BatchNorm(), nn.Dense(4, "relu")]
    block = initialized(Block(lambda F, layers, x: layers[2](F.relu(x + layers[1](layers[0](x)))), *layers), image)
    block.optimize_for(array(image), backend="MKLDNN")
    yield "optimize_for", export(block, image)


def cases():
    for family in (recurrent, control_flow, backends):
        yield from family()
