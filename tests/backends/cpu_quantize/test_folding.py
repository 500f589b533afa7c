import numpy as np
import pytest

import graphweld as gw
from graphweld.partitioner.registry import resolve
from tests.backends.cpu_quantize.checking import build, check, codes, scales
from tests.quantization.models import residual_net, samples, transformer
from tests.small_models import normal

IMAGE = {"x": codes(2, 8, 6, 6, dtype=np.uint8)}
ROWS = {"x": codes(7, 16, dtype=np.uint8)}


def conv(rest, outputs="uint8[2, 8, 6, 6] y"):
    return build(
        f"""g (uint8[2, 8, 6, 6] x) => ({outputs}) {{
            a = DQ(x, s, u)
            w = DQ<axis = 0>(wq, ws)
            b = DQ<axis = 0>(bq, ws)
            c = Conv<pads = [1, 1, 1, 1]>(a, w, b)
            {rest}
        }}""",
        wq=codes(8, 8, 3, 3),
        ws=scales(8),
        bq=codes(8).astype(np.int32) * 3,
    )


def dense(rest, outputs="uint8[7, 16] y", axis=1):
    return build(
        f"""g (uint8[7, 16] x) => ({outputs}) {{
            a = DQ(x, s, u)  w = DQ<axis = {axis}>(wq, ws)  p = MatMul(a, w)  {rest}
        }}""",
        wq=codes(16, 16),
        ws=scales(16),
        b=normal(16),
        low=np.array(-0.3, np.float32),
        high=np.array(0.8, np.float32),
    )


def test_the_float_properties_are_registered_again():
    stages = resolve("cpu_quantize")
    assert {type(stage) for stage in resolve("cpu")} <= {type(stage) for stage in stages}
    assert any(isinstance(stage, gw.AdjustProperty) and stage.name == "align_scales" for stage in stages)


def test_a_convolution_takes_its_8_bit_residual():
    assert check(conv("m = Add(a, c)  r = Relu(m)  y = Q(r, t, zero)"), IMAGE, 1) == ["conv:1[DQ DQ Conv Add Relu Q]"]


def test_a_group_goes_on_through_rounding():
    (group,) = check(conv("q = Q(c, t, u)  d = DQ(q, t, u)  m = Add(d, a)  y = Q(m, t, zero)"), IMAGE, 1)
    assert group.endswith("Conv Q DQ DQ Add Q]")


def test_a_result_that_is_also_needed_as_floats_is_quantized_apart():
    model = conv("y = Q(c, t, u)", "uint8[2, 8, 6, 6] y, float[2, 8, 6, 6] c")
    assert check(model, IMAGE, 1) == ["conv:1[DQ DQ Conv]", "Q"]


def test_a_dense_layer_takes_a_clip_with_any_bounds():
    model = dense("m = Add(p, b)  c = Clip(m, low, high)  y = Q(c, t, u)")
    assert check(model, ROWS, 1) == ["dense:1[DQ DQ MatMul Add Clip Q]"]


def test_a_dense_layer_feeds_an_int8_one_and_a_float_softmax():
    model = dense("q = Q(p, t, u)  d = DQ(q, t, u)  y = MatMul(d, w)  z = Softmax(p)", "float[7, 16] y, float[7, 16] z")
    assert sorted(check(model, ROWS, 0.02)) == ["Q", *["dense:1[DQ DQ MatMul]"] * 2, "rows:1[Softmax]"]


def test_scales_along_the_summed_axis_run_in_float():
    assert check(dense("y = Q(p, t, u)", axis=0), ROWS, 1) == ["DQ", "dense:1[MatMul Q]"]


def test_products_of_the_largest_codes_do_not_saturate():
    model = build(
        "g (uint8[4, 64] x) => (float[4, 16] y) { a = DQ(x, s, zero)  w = DQ(wq, t)  y = MatMul(a, w) }",
        wq=np.tile(np.array([127, -128], np.int8), (64, 8)),
    )
    assert check(model, {"x": np.full((4, 64), 255, np.uint8)}) == ["dense:1[DQ DQ MatMul]"]


@pytest.mark.parametrize("operator", ["Add", "Mul"])
def test_sums_and_products_of_mixed_signs(operator):
    model = build(
        f"""g (uint8[7, 16] x, int8[16] z) => (int8[7, 16] y) {{
            a = DQ(x, s, u)  b = DQ(z, t, i)  c = {operator}(a, b)  y = Q(c, t, i)
        }}"""
    )
    assert check(model, ROWS | {"z": codes(16)}, 1) == [f"elementwise:1[DQ DQ {operator} Q]"]


def test_an_average_pool():
    model = build(
        """g (uint8[2, 8, 6, 6] x) => (uint8[2, 8, 2, 2] y) {
            a = DQ(x, s, u)  p = AveragePool<kernel_shape = [3, 3], strides = [3, 3]>(a)  y = Q(p, t, u)
        }"""
    )
    assert check(model, IMAGE, 1) == ["pool:1[DQ AveragePool Q]"]


def test_weights_that_are_transposed_after_dequantizing():
    model = build(
        """g (uint8[7, 16] x) => (float[7, 5] y) {
            a = DQ(x, s, u)  stored = DQ<axis = 0>(wq, ws)  w = Transpose(stored)  y = MatMul(a, w)
        }""",
        wq=codes(5, 16),
        ws=scales(5),
    )
    assert check(model, ROWS) == ["dense:1[DQ DQ MatMul]"]


def test_weights_that_are_stored_as_floats_and_rounded_in_the_model():
    model = build(
        """g (uint8[7, 16] x) => (float[7, 5] y) {
            a = DQ(x, s, u)  q = Q(stored, t, i)  w = DQ(q, t, i)  y = MatMul(a, w)
        }""",
        stored=normal(16, 5),
    )
    assert check(model, ROWS) == ["dense:1[DQ DQ MatMul]"]


def test_quantized_weights_with_a_float_input_become_floats_once():
    model = build("g (float[7, 16] x) => (float[7, 5] y) { w = DQ(wq, s, i)  y = MatMul(x, w) }", wq=codes(16, 5))
    assert check(model, {"x": normal(7, 16)}) == ["dense:1[MatMul]"]


def test_a_residual_net_stays_in_8_bits():
    (feeds,) = samples(residual_net, 1)
    steps = check(gw.quantize(residual_net(), [feeds], smoothing=False), feeds, 0.02)
    assert steps[:3] == ["Q", "conv:1[DQ DQ Conv Relu Q]", "MaxPool"]
    assert {"conv:1[DQ DQ Conv Q]", "conv:1[DQ DQ DQ Conv Add Relu Q]"} < set(steps) and "DQ" not in steps


def test_a_transformer_has_one_projection_and_no_lone_conversion():
    (feeds,) = samples(transformer, 1)
    steps = check(gw.quantize(transformer(), [feeds]), feeds, 0.05)
    assert [step for step in steps if step not in ("Reshape", "Split", "Transpose")] == [
        "rows:1[LayerNormalization Mul Q]",
        "dense:1[DQ DQ MatMul Add]",
        "attention:1[MatMul Mul Softmax MatMul Mul Q]",
        "dense:1[DQ DQ MatMul Add Add Div]",
    ]


def test_attention_with_rounding_inside_is_one_group():
    (feeds,) = samples(transformer, 1)
    steps = check(gw.quantize(transformer(), [feeds], mode="full"), feeds, 0.1)
    assert "attention:1[DQ DQ DQ MatMul Mul Softmax Q DQ MatMul Mul Q]" in steps
