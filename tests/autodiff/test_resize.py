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
