"""Runs a symbol or a Gluon block in MXNet, with seeded data."""

import json
import tempfile
from pathlib import Path

import mxnet as mx
import numpy as np

rng = np.random.default_rng(0)


def normal(*shape):
    return (np.round(rng.normal(0, 1, shape) * 256) / 256).astype("float32")  # coarse values compress well


def uniform(low, high, *shape):
    return rng.uniform(low, high, shape).astype("float32")


def floats(*values):
    return np.array(values, "float32")


def seeded(name, shape):
    if name.endswith(("gamma", "var")):
        return uniform(0.6, 1.2, *shape)
    return normal(*shape) * np.float32(0.25 if len(shape) < 2 else 1.3 / np.sqrt(np.prod(shape[1:])))


def compact(text):
    return json.dumps(json.loads(text), separators=(",", ":"))


def saved(arrays):
    with tempfile.TemporaryDirectory() as folder:
        mx.nd.save(f"{folder}/params", arrays)
        return Path(folder, "params").read_bytes()


def array(values):
    return mx.nd.array(values, dtype=values.dtype)


def weights_for(symbol, feeds):
    argument_shapes, _, auxiliary_shapes = symbol.infer_shape_partial(**{k: v.shape for k, v in feeds.items()})
    names = symbol.list_arguments() + symbol.list_auxiliary_states()
    shapes = zip(names, argument_shapes + auxiliary_shapes, strict=True)
    return {name: array(seeded(name, shape)) for name, shape in shapes if name not in feeds}


def run(heads, weights=None, **feeds):
    """Variables that `feeds` leaves out are weights. The symbol is saved first, since binding may edit it."""
    symbol = mx.sym.Group(heads) if isinstance(heads, list) else heads
    text = compact(symbol.tojson(remove_amp_cast=False))
    if weights is None:
        weights = weights_for(symbol, feeds) if set(symbol.list_inputs()) - set(feeds) else {}
    stored = {f"{'aux' if 'moving' in k else 'arg'}:{k}": v for k, v in weights.items() if "label" not in k}
    params = saved(stored) if stored else None
    values = {**weights, **{name: array(feed) for name, feed in feeds.items()}}
    auxiliary = {name: values.pop(name) for name in symbol.list_auxiliary_states()}
    outputs = symbol.bind(mx.cpu(), values, aux_states=auxiliary, grad_req="null").forward(is_train=False)
    return text, params, feeds, [output.asnumpy() for output in outputs]


def initialized(block, *feeds):
    block.initialize()
    block.hybridize()
    block(*map(array, feeds))
    for name, parameter in block.collect_params().items():
        parameter.set_data(array(seeded(name, parameter.shape)))
    return block


def leaves(nested):
    return [leaf for each in nested for leaf in leaves(each)] if isinstance(nested, list | tuple) else [nested]


def export(block, *feeds, wrap=array):
    outputs = [each.asnumpy() for each in leaves(block(*map(wrap, feeds)))]
    names = ["data"] if len(feeds) == 1 else [f"data{number}" for number in range(len(feeds))]
    with tempfile.TemporaryDirectory() as folder:
        block.export(f"{folder}/m")
        params = Path(folder, "m-0000.params")
        files = compact(Path(folder, "m-symbol.json").read_text()), params.read_bytes() if params.exists() else None
    return *files, dict(zip(names, feeds, strict=True)), outputs
