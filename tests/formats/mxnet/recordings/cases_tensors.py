"""The classic tensor operators. Each case has many heads, one for each variant."""

import json

import numpy as np
from mxnet import sym as s
from mxnet.symbol import _internal as internal
from running import floats, normal, run, uniform

x, y, z = s.var("x"), s.var("y"), s.var("z")
BINARY = "plus minus mul div mod power maximum minimum hypot equal not_equal greater greater_equal lesser lesser_equal"
LOGICAL = "logical_and logical_or logical_xor"


def each(names, *operands, space=s, pattern="{}", **attributes):
    return [getattr(space, pattern.format(name))(*operands, **attributes) for name in names.split()]


def renamed(recording, **names):
    """MXNet saves only an operator's main name, but files from other versions use the others."""
    graph = json.loads(recording[0])
    for node in graph["nodes"]:
        node["op"] = names.get(node["op"], node["op"])
    text = json.dumps(graph)
    return text, None, recording[2], run(s.load_json(text), **recording[2])[3]


def elementwise():
    halves = floats(-2.5, -1.5, -0.5, 0, 0.5, 1.5, 2.5, 0.3, -1.7, 1e-4)
    anywhere = (
        "abs negative relu sign square ceil fix floor rint round trunc cos cosh erf exp sigmoid sin sinh softsign"
    )
    anywhere += " tan tanh arcsinh arctan cbrt degrees radians expm1 logical_not hard_sigmoid identity BlockGrad"
    yield "unary", run(each(anywhere, x), x=halves)
    positive = "log log2 log10 log1p sqrt rsqrt rcbrt reciprocal arccos arcsin arctanh"
    yield "unary_positive", run([*each(positive, x), s.arccosh(x + 1)], x=uniform(0.1, 0.9, 2, 3))
    heads = [s.clip(x, -1, 0.4), s.smooth_l1(x, 2), s.contrib.quadratic(x, 1, 2, 3), s.make_loss(x), s.Dropout(x), x]
    heads += [s.cast(x, "int32"), s.cast(s.abs(x), "uint8"), s.cast(s.cast(x, "float16"), "float32")]
    heads += [s.amp_cast(x, "float16"), s.amp_multicast(x, x, num_outputs=2)[1], s.add_n(x, x, x)]
    yield "unary_with_attributes", run(heads, x=halves)
    pair = {"x": floats(-3, 5, 0, 2, 7.5, -4), "y": floats(2, -3, 1, 2, 0, -3)}
    yield "binary", run(each(f"{BINARY} {LOGICAL}", x, y, space=internal, pattern="_{}"), **pair)
    heads = each(f"{BINARY} {LOGICAL}", x, y, pattern="broadcast_{}")
    yield "broadcast", run(heads, x=pair["x"].reshape(2, 1, 3), y=floats([2], [-3]))
    names = f"{BINARY} {LOGICAL} rminus rdiv rmod rpower"
    yield "scalar", run(each(names, x, space=internal, pattern="_{}_scalar", scalar=2), x=pair["x"])
    whole = s.cast(x, "int32")
    heads = [whole * 1.5, whole / 2, whole % -3, whole > 1, s.clip(whole, -1, 3), s.relu(whole), s.sum(whole)]
    yield "integers", run(heads, x=pair["x"])
    old = {"elemwise_add": "_Plus", "elemwise_mul": "_mul", "_rdiv_scalar": "_RDivScalar", "sum": "sum_axis"}
    old |= {"_greater_equal_scalar": "_GreaterEqualScalar", "broadcast_sub": "broadcast_minus", "slice": "crop"}
    heads = [x + y, x * y, 3 / x, x >= 2, s.broadcast_sub(x, y), s.sum(x, 0), s.slice(x, 1, 3)]
    yield "old_names", renamed(run(heads, **pair), **old)
    heads = [s.where(x > 0, x, y), s.where(z, x, y), s.where(y, s.ones_like(x) * 3 - 1, x), 2 - s.zeros_like(x)]
    heads += [s.where(z, s.zeros_like(x), s.ones_like(x))]
    yield "where", run(heads, x=normal(3, 2), y=normal(3, 2).round(), z=floats(1, 0, -2))


def shapes():
    block = normal(2, 3, 4)
    codes = [(4, 0, -1), (6, 1, -1), (-2,), (2, -2, 1), (-3, 4), (0, -3), (-4, 1, 2, -2), (0, 0, -4, -1, 2), (-1, 0)]
    heads = [s.reshape(x, shape) for shape in codes] + [s.Reshape(x, target_shape=(0, 6))]
    heads += [s.reshape(x, shape, reverse=True) for shape in ((-1, 0), (-2, 2, -1, -4), (-1, 2, 0, 0), (0, -3))]
    heads += [s.Reshape(x, target_shape=(9, 4, 0), keep_highest=True), s.flatten(x), s.reshape_like(x, y)]
    heads += [s.reshape_like(x, y, lhs_begin=0, lhs_end=2, rhs_begin=0, rhs_end=-1), s.shape_array(x), s.size_array(x)]
    yield "reshape", run(heads, x=block, y=normal(6, 4))
    wide = s.expand_dims(x, -2)
    heads = [s.transpose(x), s.transpose(x, (1, 2, 0)), s.swapaxes(x, 0, 2), wide, s.squeeze(wide), s.squeeze(wide, 2)]
    heads += [s.flip(x, 1), s.reverse(x, (0, 2)), s.tile(x, (2,)), s.tile(x, (2, 1, 1, 2)), s.repeat(x, 2)]
    heads += [s.repeat(x, 3, axis=-2), s.broadcast_axis(wide, 2, 3), s.broadcast_to(wide, (0, 0, 2, 0))]
    heads += [s.broadcast_like(wide, y, (2,), (0,)), s.broadcast_like(s.max(x, 1, keepdims=True), x)]
    yield "rearrange", run([*heads, s.squeeze(s.sum(x, keepdims=True))], x=block, y=normal(5))
    heads = [s.pad(x, mode, (0, 0, 0, 0, 1, 0, 2, 1), 1.5) for mode in ("constant", "edge", "reflect")]
    yield "pad", run([*heads, s.depth_to_space(x, 2), s.space_to_depth(x, 2)], x=normal(1, 8, 2, 4))
    heads = [s.concat(x, x * 2), s.concat(x, x, dim=-1), s.stack(x, x + 1, axis=-1), s.stack(x), *s.split(x, 2, -1)]
    heads += [*s.split(x, 3, squeeze_axis=True), *s.split_v2(x, (1, 3), 2), *s.split_v2(x, 2, 0, squeeze_axis=True)]
    heads += [s.concat(s.zeros((0, 1, 0)), x), s.zeros((0, 3, 0)) + x]
    yield "join_and_split", run(heads, x=block)
    heads = [s.slice(x, (None, 1), (1, None)), s.slice(x, (None, -1, 3), (None, None, 0), (None, -1, -2))]
    heads += [s.slice_axis(x, -1, -3, -1), s.slice_axis(x, 1, 1, None), s.slice_like(x, y), s.slice_like(x, y, (0, -1))]
    yield "slice", run(heads, x=block, y=normal(1, 2, 3))
    heads = [s.Crop(x, y), s.Crop(x, y, center_crop=True), s.Crop(x, h_w=(2, 3), offset=(1, 2))]
    yield "crop", run(heads, x=normal(1, 2, 5, 7), y=normal(1, 1, 2, 4))
    heads = [
        s.zeros((2, 1)),
        s.ones(3, "int32"),
        s.full((2,), 1.5),
        s.arange(4),
        s.arange(1, 3, 0.5, 2),
        s.eye(2, 3, 1),
    ]
    heads += [s.arange(5, 0, -2, dtype="int64"), s.linspace(1, 2, 4), s.linspace(1, 2, 4, False)]
    heads += [s.contrib.arange_like(x), s.contrib.arange_like(x, 2, 0.5, axis=-1), s.contrib.index_array(x, (2, 0))]
    yield "create", run([*heads, s.contrib.arange_like(x, repeat=2, axis=1)], x=block)
    yield "inferred_range", run(s.arange(1, step=2, infer_range=True) + s.zeros_like(x), x=np.zeros(3, "float32"))


def indexing():
    block, places = normal(2, 3, 4), floats([-1, 0.9, 2.2], [7, 1, -5])
    heads = [s.take(x, y), s.take(x, y, -1, "wrap"), s.pick(x, y), s.pick(x, y, 2, True, "wrap"), s.one_hot(y, 3)]
    heads += [s.one_hot(y, 2, 5, -1, "int32"), s.Embedding(y, input_dim=4, output_dim=2)]
    yield "take", run(heads, x=block, y=places)
    pairs = s.reshape(y, (2, -1))
    heads = [s.gather_nd(x, pairs), s.scatter_nd(s.gather_nd(x, pairs), pairs, (2, 3, 4))]
    heads += [
        s.batch_take(s.flatten(x), s.cast(z, "int32")),
        s.contrib.index_copy(x, z * 0 + s.arange(1, -1, -1), x * 2),
    ]
    yield "gather", run(heads, x=block, y=floats([1, 0, 1], [2, 0, 1]), z=floats(5, 1))
    yield (
        "diag",
        run([s.diag(x), s.diag(x, 1, 1, 2), s.diag(x, -1, 1, 2), s.diag(y, 1), s.diag(y, -2)], x=block, y=normal(2)),
    )
    kept = s.contrib.boolean_mask(x, y)
    yield "boolean_mask", run([kept, s.sum(kept * 2, 0), s.flatten(kept)], x=normal(4, 2, 2), y=floats(0, 2, 0, -1))
    heads = each("sum mean max min prod nansum nanprod norm", x) + each("sum max", x, axis=(0, -1), keepdims=True)
    heads += [s.sum(x, 1, exclude=True), s.mean(x, (), exclude=True), s.norm(x, 1, 1), s.norm(x, 2, -1, keepdims=True)]
    heads += [s.sum(x, (0, 1, 2)), *s.moments(x, (0, 2)), s.cumsum(x, 1), s.cumsum(x), s.nansum(s.sqrt(x), 1)]
    yield "reduce", run(heads, x=block)
    heads = [
        s.argmax(x),
        s.argmax(x, keepdims=True),
        s.argmin(x, -1),
        s.argmax(x, 1, True),
        s.argmax_channel(s.flatten(x)),
    ]
    heads += [s.topk(x), *s.topk(x, 1, 2, "both", True), s.topk(x, k=2, ret_typ="mask"), s.topk(x, 0, 0, "value")]
    heads += [s.topk(x, k=3, dtype="int32"), s.sort(x), s.sort(x, 1, False), s.argsort(x, 0), s.argsort(x.round())]
    yield "order", run(heads, x=block)
    heads = [s.SequenceMask(x), s.SequenceMask(x, y, True, -1), s.SequenceLast(x), s.SequenceLast(x, y, True)]
    heads += [s.SequenceReverse(x), s.SequenceReverse(x, y, True), s.SequenceLast(s.swapaxes(x, 0, 1), y, True, 1)]
    yield (
        "sequences",
        run([*heads, s.SequenceMask(s.swapaxes(x, 0, 1), y, True, axis=1)], x=normal(4, 3, 2), y=floats(2, 4, 1)),
    )


def products():
    flipped = s.transpose(y)
    heads = [s.dot(x, y), s.dot(x, flipped, transpose_b=True), s.dot(x, x, transpose_a=True), s.dot(z, z), s.dot(x, z)]
    yield "dot", run([*heads, s.dot(x, x, transpose_b=True)], x=normal(2, 3, 4), y=normal(4, 5), z=normal(4))
    heads = [s.batch_dot(x, y), s.batch_dot(x, x, transpose_a=True), s.batch_dot(y, x, True, True)]
    heads += [s.linalg.gemm2(x, y, alpha=2), s.linalg.gemm(x, x, s.batch_dot(x, x, False, True), False, True, 2, 0.5)]
    yield "batch_dot", run([*heads, s.contrib.div_sqrt_dim(x)], x=normal(2, 3, 4), y=normal(2, 4, 5))
    c = s.contrib
    scores, crossed = c.interleaved_matmul_selfatt_qk(x, heads=2), c.interleaved_matmul_encdec_qk(y, z, heads=2)
    heads = [scores, c.interleaved_matmul_selfatt_valatt(x, s.softmax(scores), heads=2), crossed]
    heads += [c.interleaved_matmul_encdec_valatt(z, s.softmax(crossed), heads=2)]
    yield "interleaved", run(heads, x=normal(3, 2, 24), y=normal(3, 2, 8), z=normal(5, 2, 16))
    mask = s.broadcast_lesser(s.reshape(s.arange(3), (1, 1, 3)), s.reshape(y, (-1, 1, 1))).broadcast_axes(1, 3)
    scores = s.batch_dot(x, x, transpose_b=True)
    weights = s.softmax(s.where(mask, scores, s.ones_like(scores) * -1e18)) * mask
    lookalike = s.softmax(s.where(mask, scores, s.ones_like(scores) * -2)) * mask
    yield "masked_attention", run([s.batch_dot(weights, x), lookalike], x=normal(3, 3, 4), y=floats(2, 0, 3))


def cases():
    with np.errstate(all="ignore"):
        for family in (elementwise, shapes, indexing, products):
            yield from family()
