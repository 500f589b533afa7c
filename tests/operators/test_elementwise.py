import math

import numpy as np
import pytest

from graphweld.operators.special import erf
from tests.operators.oracle import assert_agrees, floats, host, ints, normal

ACTIVATIONS = ["Celu", "Elu", "Erf", "Gelu", "HardSigmoid", "HardSwish", "Mish", "Selu", "Sigmoid", "Softplus"]


@pytest.mark.parametrize("op_type", ACTIVATIONS)
def test_activations_hold_at_extremes_and_on_scalars(op_type):
    assert_agrees(op_type, floats(-1e4, -90, -3, -1e-3, 0, 0.5, 20, 90, 1e4))
    assert_agrees(op_type, np.float32(0.3))


def test_erf_has_double_precision():
    x = np.linspace(-7, 7, 4001)
    np.testing.assert_allclose(erf(x), [math.erf(number) for number in x], rtol=1e-14, atol=1e-16)


@pytest.mark.parametrize(("op_type", "settings"), [("Div", {}), ("Mod", {}), ("Mod", {"fmod": 1})])
def test_integer_division_follows_onnx(op_type, settings):
    assert_agrees(op_type, ints(7, -7, 7, -7), ints(2, 2, -2, -2), **settings)
    with pytest.raises(ValueError, match="divided by zero"):
        host(op_type, ints(1), ints(0), **settings)


def test_power_has_the_type_of_its_base():
    assert_agrees("Pow", normal(3), ints(2, 3, -1))
    assert_agrees("Pow", normal(3), np.float32(3))
    assert_agrees("Pow", ints(2, 9), floats(3, 0.5))


def test_clip_follows_its_opset():
    assert_agrees("Clip", normal(9), opset=7, min=-0.5)
    assert_agrees("Clip", normal(9), None, np.float32(0.2))
    assert_agrees("Clip", normal(9), np.float32(1), np.float32(-1))
