"""Params files with every type and sparse form that MXNet can write."""

import mxnet as mx
import numpy as np
from running import array, compact, normal, saved

s = mx.sym


def sum_of(weights):
    """A graph that adds each stored array to the input."""
    data = normal(4, 3)
    symbol = s.Group([s.var("data") + s.cast(s.var(name), "float32") for name in weights])
    outputs = [data + weight.tostype("default").asnumpy().astype("float32") for weight in weights.values()]
    return compact(symbol.tojson()), saved(weights), {"data": data}, outputs


def cases():
    names = ["float16", "float32", "float64", "uint8", "int8", "int32", "int64", "bool"]
    yield "types", sum_of({name: array(abs(normal(4, 3) * 9).astype(name)) for name in names})
    sparse = array(normal(4, 3) * np.array([[0, 0, 0], [1, 0, 1], [0, 0, 0], [0, 1, 0]], "float32"))
    forms = {form: sparse.tostype(form) for form in ("row_sparse", "csr")}
    yield "sparse", sum_of(forms | {f"empty_{form}": mx.nd.sparse.zeros(form, (4, 3)) for form in forms})
