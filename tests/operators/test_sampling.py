import pytest

from tests.operators.oracle import assert_agrees, host, ints, normal


@pytest.mark.parametrize("mode", ["linear", "nearest", "cubic"])
@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
@pytest.mark.parametrize("aligned", [0, 1])
def test_grid_sample(mode, padding, aligned):
    settings = {"mode": mode, "padding_mode": padding, "align_corners": aligned, "tolerance": 1e-4}
    assert_agrees("GridSample", normal(2, 3, 5, 6), 2 * normal(2, 4, 7, 2), **settings)
    if mode != "cubic":
        assert_agrees("GridSample", normal(1, 2, 3, 5, 4), normal(1, 2, 3, 4, 3), **settings)


def test_grid_sample_of_opset_16_names_its_modes_differently():
    assert_agrees("GridSample", normal(1, 3, 5, 6), normal(1, 4, 7, 2), opset=16, mode="bilinear")


def test_a_grid_for_another_batch_is_refused():
    with pytest.raises(ValueError, match="does not fit"):
        host("GridSample", normal(1, 3, 5, 6), normal(2, 4, 7, 2))


@pytest.mark.parametrize("aligned", [0, 1])
def test_affine_grid(aligned):
    assert_agrees("AffineGrid", normal(2, 2, 3), ints(2, 3, 4, 5), align_corners=aligned)
    assert_agrees("AffineGrid", normal(2, 3, 4), ints(2, 3, 4, 5, 2), align_corners=aligned)


def test_deformable_convolution():
    inputs = normal(2, 4, 6, 7), normal(6, 2, 3, 2), normal(2, 24, 3, 6), normal(6), normal(2, 12, 3, 6)
    assert_agrees("DeformConv", *inputs, group=2, offset_group=2, strides=[2, 1], dilations=[1, 2], pads=[1, 0, 1, 1])
