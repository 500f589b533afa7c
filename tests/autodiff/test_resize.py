import pytest

from tests.autodiff.checking import assert_gradients, variable
from tests.operators.oracle import floats, ints

X = variable(1, 2, 3, 5)


@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
def test_modes(mode):
    assert_gradients("Resize", X, None, floats(1, 1, 1.7, 0.7), mode=mode)
    assert_gradients(
        "Resize", X, None, None, ints(1, 2, 5, 2), mode=mode, coordinate_transformation_mode="align_corners"
    )


def test_chosen_axes_and_old_operators():
    assert_gradients("Resize", X, None, floats(2), axes=[-2], mode="linear")
    assert_gradients("Upsample", X, floats(1, 1, 2, 2), opset=9)


@pytest.mark.parametrize("aligned", [0, 1])
@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
def test_grid_sample(padding, aligned):
    grid = variable(1, 4, 3, 2, low=-2, high=2)
    assert_gradients("GridSample", X, grid, padding_mode=padding, align_corners=aligned, opset=16)


def test_grid_sample_of_the_nearest_pixel_and_of_a_volume():
    assert_gradients("GridSample", X, variable(1, 4, 3, 2), mode="nearest")
    assert_gradients("GridSample", variable(2, 1, 2, 3, 2), variable(2, 1, 2, 2, 3, low=-1, high=1), opset=22)


@pytest.mark.parametrize("aligned", [0, 1])
def test_affine_grid(aligned):
    assert_gradients("AffineGrid", variable(2, 2, 3), ints(2, 1, 3, 4), align_corners=aligned)
