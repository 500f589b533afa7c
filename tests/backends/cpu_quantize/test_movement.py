import numpy as np
import pytest

import graphweld as gw
from graphweld.backends.cpu_quantize.alignment import UnsignedActivations
from tests.backends.cpu_quantize.checking import build, check, codes
from tests.small_models import normal

IMAGE = {"x": codes(1, 4, 6, 6, dtype=np.uint8)}
POOL = "MaxPool<kernel_shape = [2, 2], strides = [2, 2]>"


def between(middle, shape, result="s, u", opset=18):
    graph = f"g (uint8[1, 4, 6, 6] x) => (uint8[{shape}] y) {{ a = DQ(x, s, u)  {middle}  y = Q(m, {result}) }}"
    return build(graph, opset, negative=np.array(-0.5, np.float32))


@pytest.mark.parametrize("opset", [11, 18])
@pytest.mark.parametrize(
    ("middle", "shape", "left"),
    [
        (f"m = {POOL}(a)", "1, 4, 3, 3", ["MaxPool"]),
        ("m = Concat<axis = 2>(a, a)", "1, 4, 12, 6", ["Concat"]),
        ("v = Transpose(a)  m = Flatten(v)", "6, 24", ["Transpose", "Flatten"]),
    ],
)
def test_what_moves_data_moves_bytes(middle, shape, left, opset):
    assert check(between(middle, shape, opset=opset), IMAGE) == left


def test_a_change_of_scale_is_kept():
    steps = check(between(f"m = {POOL}(a)", "1, 4, 3, 3", result="t, u"), IMAGE)
    assert steps == ["MaxPool", "elementwise:1[DQ Q]"]


def test_a_negative_scale_does_not_cross_a_maximum():
    model = build(
        f"g (uint8[1, 4, 6, 6] x) => (float[1, 4, 3, 3] y) {{ a = DQ(x, negative, u)  y = {POOL}(a) }}",
        negative=np.array(-0.5, np.float32),
    )
    assert check(model, IMAGE) == ["DQ", "MaxPool"]


def test_scales_for_each_channel_do_not_cross_a_transpose():
    model = build(
        "g (uint8[1, 4, 6, 6] x) => (float[6, 6, 4, 1] y) { a = DQ(x, each)  y = Transpose(a) }", each=normal(4) ** 2
    )
    assert check(model, IMAGE) == ["DQ", "Transpose"]


@pytest.mark.parametrize(
    ("target", "factors", "moves"), [([4, 12], (12,), True), ([4, 12], (4, 1), False), ([8, 6], (6,), False)]
)
def test_smoothing_moves_up_through_views_where_it_can(target, factors, moves):
    model = build(
        f"""g (float[3, 4, 4] x) => (uint8{target} y) {{
            r = Relu(x)  v = Transpose<perm = [1, 0, 2]>(r)  f = Reshape(v, target)  m = Mul(factors, f)  y = Q(m, s, u)
        }}""",
        target=np.array(target),
        factors=normal(*factors),
    )
    assert ("elementwise:1[Relu Mul Q]" in check(model, {"x": normal(3, 4, 4)}, 1)) == moves


def test_signed_activations_become_unsigned_unless_their_codes_are_seen():
    def types(outputs):
        model = build(f"g (float[8] x) => ({outputs}) {{ q = Q(x, s, i)  y = DQ(q, s, i) }}")
        check(model, {"x": normal(8) * 3})
        return [node.inputs[2].dtype.name for node in gw.partition(model, [UnsignedActivations()]).graph]

    assert types("float[8] y") == ["UINT8", "UINT8"]
    assert types("float[8] y, int8[8] q") == ["INT8", "INT8"]


def test_a_range_that_stands_for_a_relu_is_widened_only_when_asked():
    model = build(
        """g (float[1, 9] x) => (float[2, 9] y) {
            q1 = Q(x, s, zero)  a = DQ(q1, s, zero)
            n = Neg(x)  q2 = Q(n, t, u)  b = DQ(q2, t, u)
            c = Concat<axis = 0>(a, b)  q = Q(c, t, u)  y = DQ(q, t, u)
        }"""
    )
    feeds = {"x": normal(1, 9)}
    check(model, feeds)
    widened = gw.compile(model, options={"widen_scales": True}).run(feeds)["y"]
    np.testing.assert_allclose(widened, [feeds["x"][0], -feeds["x"][0]], atol=0.03)
