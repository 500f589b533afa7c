import numpy as np
import pytest

import graphweld as gw
from graphweld.quantization.record import read_record
from tests.quantization.models import (
    dequantized,
    error_of,
    range_of,
    residual_net,
    samples,
    transformer,
    weights,
)
from tests.small_models import normal, parse


def test_tensors_between_convolutions_stay_in_8_bits():
    quantized = gw.quantize(residual_net(), samples(residual_net, 2))
    assert "BatchNormalization" not in {node.op_type for node in quantized.graph}
    assert range_of(quantized, "pooled") == range_of(quantized, "main")
    assert dequantized(quantized, "residual", 0) and not dequantized(quantized, "residual", 1)
    assert dequantized(quantized, "sum", 1) and not dequantized(quantized, "sum", 0)


def test_attention_and_its_residual_stay_in_float_unless_the_mode_is_full():
    smart, full = (gw.quantize(transformer(), samples(transformer, 2), mode=mode) for mode in ("smart", "full"))
    for name in ("scores", "mixed", "sum"):
        assert not dequantized(smart, name) and dequantized(full, name)


def test_the_full_mode_leaves_masks_alone():
    model = parse(
        "g (float[4, 8] x, float[4, 8] mask) => (float[4, 8] y) { p = MatMul(x, w)  s = Add(p, mask)  y = Softmax(s) }",
        w=weights(8, 8),
    )
    feeds = {"x": normal(4, 8), "mask": np.triu(np.full((4, 8), -np.inf, np.float32), 3)}
    assert error_of(gw.quantize(model, [feeds], mode="full"), model, feeds) < 0.03


def test_a_depthwise_convolution_pays_only_among_others():
    def precisions(rest):
        model = parse(
            f"g (float[1, 4, 6, 6] x) => (float[1, 4, 4, 4] y) {{ d = Conv<group = 4>(x, wd)  y = {rest} }}",
            wd=weights(4, 1, 3, 3),
            w=weights(4, 4, 1, 1),
        )
        return [layer.precision for layer in read_record(gw.quantize(model, [{"x": normal(1, 4, 6, 6)}])).layers]

    assert precisions("Conv(d, w)") == ["int8", "int8"]
    with pytest.warns(gw.GraphweldWarning, match="nothing was quantized"):
        assert precisions("Relu(d)") == ["f32"]


@pytest.mark.parametrize(
    ("exclude", "left"),
    [
        (["main_node"], {"main"}),
        ("Gemm", {"y"}),
        (["s*", "LSTM"], {"stem", "shortcut"}),
        (["normed_node"], {"stem"}),
        (["inner_node"], {"main"}),
    ],
)
def test_exclusion_by_name_operator_pattern_or_fused_node(exclude, left):
    quantized = gw.quantize(residual_net(), samples(residual_net, 1), exclude=exclude, method="minmax")
    layers = ["stem", "main", "wide", "shortcut", "again", "y"]
    assert {name for name in layers if not dequantized(quantized, name, 1)} == left
    assert not any(dequantized(quantized, name) for name in left)


@pytest.mark.parametrize("axis", [1, 2])
def test_the_inputs_of_a_concat_share_one_range(axis):
    model = parse(
        f"""g (float[1, 4, 5, 5] x) => (float[1, 4, ?, 5] y) {{
            a = Conv(x, w1)
            b0 = Conv(x, w2)
            b = Relu(b0)
            c = Conv(x, w3)
            inner = Concat<axis = {axis}>(a, b)
            outer = Concat<axis = {axis}>(inner, c)
            y = Conv(outer, w)
        }}""",
        **{f"w{index}": weights(4, 4, 1, 1) * index for index in (1, 2, 3)},
        w=weights(4, 12 if axis == 1 else 4, 1, 1),
    )
    feeds = {"x": normal(1, 4, 5, 5)}
    quantized = gw.quantize(model, [feeds])
    assert len({range_of(quantized, name, side) for name in ("inner", "outer") for side in (0, 1)}) == 1
    assert range_of(quantized, "y") == range_of(quantized, "inner")
    assert error_of(quantized, model, feeds) < 0.03
