import numpy as np
import pytest

import graphweld as gw
from graphweld.kernels.movement.copy import Copier
from tests.kernels.support import assert_close, build, kernels_of
from tests.peer import run_peer

AS_PYTORCH = """s = Reshape({x}, grouped)  n = InstanceNormalization<epsilon=0.001>(s, a, b)  shape = Shape({x})
    m = Reshape(n, shape)  g = Mul(m, gamma)  h = Add(g, beta)  e = Sigmoid(h)  {y} = Mul(h, e)"""


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def parameters(channels, groups, rank=4):
    affine = {name: normal(channels, *[1] * (rank - 2), seed=at) for at, name in enumerate(("gamma", "beta"))}
    return {"grouped": np.array([0, groups, -1]), "a": normal(groups), "b": normal(groups, seed=1), **affine}


def check(body, x, constants, opset=21, tolerance=1e-5):
    """Gives the kernels. All axes but the channels are free."""
    model = build(body, {"x": x}, constants, opset=opset)
    model.graph.input[0].type.tensor_type.shape.dim[1].dim_value = x.shape[1]
    session, plain = gw.compile(model, threads=2), gw.compile(model, backend=[], disable=["native"])
    for right in (*run_peer(model, {"x": x}), plain.run({"x": x})["y"]):
        assert_close(session.run({"x": x})["y"], right, tolerance)
    return kernels_of(session)


@pytest.mark.parametrize(("channels", "groups"), [(32, 8), (21, 3), (4, 1), (1, 1)])
@pytest.mark.parametrize("pixels", [(1, 1), (7, 5), (50, 47)])
def test_either_layout(channels, groups, pixels):
    constants = {**parameters(channels, groups), "w": normal(channels, channels, 1, 1)}
    x = normal(2, channels, *pixels)
    assert check(AS_PYTORCH.format(x="x", y="y"), x, constants) == ["group norm"]
    assert "group norm" in check("c = Conv(x, w) " + AS_PYTORCH.format(x="c", y="y"), x, constants, tolerance=1e-4)


def test_nothing_is_transposed_between_convolutions(monkeypatch):
    copies, call = [], Copier.call
    monkeypatch.setattr(Copier, "call", lambda self, *pair: copies.append(pair[0].shape) or call(self, *pair))
    body = f"c = Conv(x, w) {AS_PYTORCH.format(x='c', y='z')} y = Conv(z, v)"
    check(body, normal(1, 8, 9, 9), {**parameters(24, 4), "w": normal(24, 8, 3, 3), "v": normal(8, 24, 3, 3)})
    assert copies and (1, 24, 7, 7) not in copies


@pytest.mark.parametrize(
    ("norm", "scales", "opset"),
    [("InstanceNormalization", 6, 11), ("GroupNormalization<num_groups=3>", 6, 21)],
)
@pytest.mark.parametrize("shape", [(2, 6, 11), (1, 6, 3, 4, 5)])
def test_the_operators_themselves(norm, scales, opset, shape):
    constants = {"a": normal(scales), "b": normal(scales, seed=1)}
    assert check(f"n = {norm}(x, a, b) r = Relu(n) y = Add(r, x)", normal(*shape), constants, opset) == ["group norm"]


def test_a_strided_input_and_computed_parameters():
    body = """v = Slice(x, first, last, axes, steps) a = ReduceMax<keepdims=0>(x, others)
        y = InstanceNormalization(v, a, a)"""
    lists = {"first": [0, 1], "last": [9, 9], "axes": [2, 3], "steps": [2, 2], "others": [0, 2, 3]}
    assert "group norm" in check(body, normal(2, 5, 9, 9), lists)


def test_a_large_offset_costs_no_accuracy():
    x, ones = normal(1, 8, 60, 60) + 1000, np.ones(8, "f4")
    body = "t = Transpose<perm=[0,3,1,2]>(x) y = InstanceNormalization(t, a, a)"
    feeds = {"x": np.ascontiguousarray(x.transpose(0, 2, 3, 1))}
    wide = x.astype("f8")
    right = (wide - wide.mean((2, 3), keepdims=True)) / np.sqrt(wide.var((2, 3), keepdims=True) + 1e-5) + 1
    assert_close(gw.compile(build(body, feeds, {"a": ones})).run(feeds)["y"], right.astype("f4"), 3e-5)


@pytest.mark.parametrize(
    ("change", "constants"),
    [
        (("", ""), {"grouped": np.array([1, 4, -1])}),  # the groups span the images
        (("", ""), {"grouped": np.array([0, 3, -1]), "a": normal(3), "b": normal(3)}),  # they cut through channels
        (("Reshape(n, shape)", "Reshape(n, other)"), {"other": np.array([1, 8, 6, 6])}),
        (("Mul(h, e)", "Mul(h, wide)"), {"wide": normal(2, 1, 1, 1, 1)}),
    ],
)
def test_near_misses(change, constants):
    body = AS_PYTORCH.format(x="x", y="y").replace(*change)
    check(body, normal(2, 8, 3, 6), parameters(8, 4) | constants)
