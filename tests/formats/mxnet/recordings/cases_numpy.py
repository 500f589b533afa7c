"""The NumPy-compatible operators, as MXNet 1.9 names them."""

import mxnet as mx
from running import floats, normal, run

n, extension = mx.sym.np, mx.sym.npx
x, y = (mx.sym.var(name).as_np_ndarray() for name in "xy")


def record(heads, **feeds):
    return run([head.as_nd_ndarray() for head in heads], **feeds)


def cases():
    with mx.np_shape(True):
        pair = {"x": floats([-3, 5, 0.5], [2, 7.5, -4]), "y": floats(2, -3, 1)}
        names = "add subtract multiply true_divide mod maximum minimum hypot arctan2 copysign equal not_equal greater"
        functions = [getattr(n, name) for name in f"{names} greater_equal less less_equal".split()]
        yield "binary", record([function(x, y) for function in functions] + [n.power(x, y)], **pair)
        yield "scalar", record([f(x, 2) for f in functions] + [f(2, x) for f in functions] + [x**2, 2**x], x=pair["x"])
        whole = x.astype("int32")
        heads = [whole / 2, whole * 3, whole + y, (x > 0).sum(), n.where(x > 0, x, y), n.where(x > 0, x, 2.0)]
        heads += [
            n.where(x > 0, 2.0, x),
            n.where(x > 0, 1.0, 3.0),
            n.logical_not(x),
            (x > 0) * x,
            n.any(x > 6),
            n.all(x, 0),
        ]
        yield "types", record(heads, **pair)
        names = "abs negative sign square ceil floor rint fix trunc exp tanh sin cbrt isnan isinf isfinite around"
        heads = [getattr(n, name)(x) for name in names.split()] + [extension.relu(x), extension.sigmoid(x)]
        yield (
            "unary",
            record([*heads, n.nan_to_num(n.log(x)), n.clip(x, -1, 1)], x=floats(-2.5, -0.5, 0, 0.5, 1.5, 0.7)),
        )
        block = normal(2, 3, 4)
        heads = [
            n.sum(x),
            n.sum(x, 1, keepdims=True),
            n.sum(x, ()),
            n.mean(x, (0, 2)),
            n.max(x, -1),
            n.min(x),
            n.prod(x, 0),
        ]
        heads += [
            n.var(x, 1, ddof=1),
            n.std(x),
            n.argmax(x),
            n.argmin(x, 1),
            n.cumsum(x, 2),
            n.sort(x),
            n.argsort(x, 1),
        ]
        yield "reduce", record([*heads, n.sum(x) * 2, extension.softmax(x), extension.topk(x, k=2)], x=block)
        heads = [n.reshape(x, (-1, 6)), n.transpose(x), n.transpose(x, (1, 0, 2)), n.squeeze(n.expand_dims(x, 1), 1)]
        heads += [extension.reshape(x, codes) for codes in ((-2, -5), (-6, 1, -1, -4), (-1, 4), (-2, -2, -6, 2, 2))]
        heads += [
            extension.reshape(x, (-1, -2), True),
            extension.reshape(n.expand_dims(x, 0), (-3, -4)),
            n.swapaxes(x, 0, 1),
        ]
        heads += [
            n.moveaxis(x, 0, -1),
            n.flip(x),
            n.flip(x, 1),
            n.roll(x, 2),
            n.roll(x, -1, 1),
            n.tile(x, 2),
            n.repeat(x, 2, 0),
        ]
        heads += [n.broadcast_to(x, (2, 2, 3, 4)), n.tril(x, 1), mx.sym.np.copy(x)]
        yield "rearrange", record(heads, x=block)
        heads = [n.concatenate([x, x]), n.concatenate([x, x], -1), n.stack([x, x], 1)]
        heads += [n.vstack([x, x]), *n.split(x, 2, 2), n.take(x, n.arange(2), 1)]
        heads += [n.zeros((2,)), n.ones(()), n.full((1, 2), 3.0), n.zeros_like(x), n.linspace(0, 1, 3), n.eye(2)]
        yield "join_and_create", record(heads, x=block)
        heads = [n.dot(x, y), n.matmul(x, y), n.tensordot(x, y, 1), n.tensordot(x, x, ((0, 2), (0, 2)))]
        heads += [n.einsum("bij,jk->bki", x, y), n.einsum("...j,jk", x, y), n.dot(n.transpose(y), n.swapaxes(x, 1, 2))]
        yield "products", record(heads, x=block, y=normal(4, 2))
