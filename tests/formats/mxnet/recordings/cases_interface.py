"""What a caller chooses after a symbol is saved: inner outputs, and the ranks of inputs."""

import ctypes

import mxnet as mx
import numpy as np
from cases_gluon import record, residual_network
from cases_int8 import plain_network, quantized
from cases_models import distinct_scores
from mxnet.gluon import nn
from running import floats, normal, run, weights_for

s, c = mx.sym, mx.sym.contrib


def internals(symbol, weights=None, **feeds):
    """The outputs are all that get_internals() lists, variables included, and `internals` has their names."""
    inner = symbol.get_internals()
    _, params, _, outputs = run(inner, weights or weights_for(symbol, feeds), **feeds)
    return symbol.tojson(), params, {**feeds, "internals": np.array(inner.list_outputs())}, outputs


def merged_away():
    """Values that a translation has no need of."""
    x = s.FullyConnected(s.var("data"), num_hidden=4, flatten=False)
    rows = s.flatten(s.reshape(s.reshape(x, (-1,)), (2, 2, -1)))
    kept = s.where(rows > 0, rows, s.ones_like(rows) * -2)
    return internals(s.BatchNorm(kept), data=normal(2, 3, 5))


def named_otherwise():
    x, states = s.var("data"), [s.var("h"), s.var("c")]
    sequence = s.RNN(x, s.var("packed"), *states, state_size=2, num_layers=1, mode="lstm", state_outputs=True)[0]
    normalized = s.LayerNorm(sequence, output_mean_var=True)[0]
    ranked = [s.topk(x, k=2, ret_typ=kind)[0] for kind in ("both", "indices", "value")]
    heads = [s.make_loss(normalized), s.sort(x), *ranked, s.moments(x, axes=(1,))[0]]
    return internals(s.Group(heads), data=distinct_scores(3, 2, 4), h=normal(1, 2, 2), c=normal(1, 2, 2))


def proposals():
    """A negative threshold suppresses all but the best."""
    operands = s.var("scores"), s.var("offsets"), s.var("im_info")
    options = {"scales": (1,), "ratios": (1, 2), "rpn_min_size": 1, "rpn_post_nms_top_n": 4, "output_score": True}
    heads = [c.Proposal(*operands, threshold=threshold, **options)[0] for threshold in (0.7, -1)]
    feeds = {"scores": distinct_scores(1, 4, 3, 3), "offsets": normal(1, 8, 3, 3) / 4, "im_info": floats([48, 48, 1])}
    return internals(s.Group(heads), **feeds)


def cached_operator():
    symbol, feeds, handle = plain_network(), {"data": normal(2, 3, 6, 6)}, mx.base.SymbolHandle()
    names = mx.base.c_str_array(["Convolution", "Activation"])
    mx.base.check_call(mx.base._LIB.MXBuildSubgraphByOpNames(symbol.handle, b"default", 2, names, ctypes.byref(handle)))
    return internals(s.Symbol(handle), weights_for(symbol, feeds), **feeds)


def ranges():
    """Only the ranges of a calibrated model, since its integers depend on the CPU."""
    text, params, feeds, *_ = quantized(residual_network(), normal(2, 3, 6, 6))
    weights = {name.split(":")[1]: array for name, array in mx.nd.load_frombuffer(params).items()}
    _, _, listed, outputs = internals(s.load_json(text), weights, **feeds)
    kept = [index for index, output in enumerate(outputs) if output.shape == (1,)]
    return text, params, {**feeds, "internals": listed["internals"][kept]}, [outputs[index] for index in kept]


def with_state(F, layers, x, state):
    return F.contrib.foreach(lambda item, total: (F.tanh(item + total), item * total), layers[0](x), state)


def two_sequences(F, layers, x, y):
    return F.contrib.foreach(lambda items, _: (F.broadcast_mul(layers[0](items[0]), items[1]), []), [x, y], [])[0]


def repeated(F, layers, x, limit):
    def step(count, total):
        return total * 2, [count + 1, F.tanh(total) + x]

    return F.contrib.while_loop(lambda count, _: count < limit, step, [F.zeros((1,)), layers[0](x)], max_iterations=3)


def cases():
    for case in (merged_away, named_otherwise, proposals, cached_operator, ranges):
        yield f"inner_{case.__name__}", case()
    for function, second in ((with_state, normal(2, 8)), (two_sequences, normal(5, 8)), (repeated, floats(3))):
        layers = [nn.Dense(8, in_units=8, flatten=False)]
        first = normal(5, 2, 3, 8) if function is two_sequences else normal(5, 2, 8)
        yield f"ranks_{function.__name__}", record(function, layers, first, second)
