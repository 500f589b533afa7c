import numpy as np
import pytest

from tests.operators.oracle import assert_agrees, floats, host, normal

X = normal(2, 6, 3, 4)
CHANNELS = [normal(6, seed=seed) for seed in range(3)] + [np.abs(normal(6, seed=3))]


@pytest.mark.parametrize("op_type", ["Softmax", "LogSoftmax", "Hardmax"])
@pytest.mark.parametrize("opset", [7, 11, 13])
@pytest.mark.parametrize("axis", [{}, {"axis": 2}])
def test_softmax_follows_its_opset(op_type, opset, axis):
    assert_agrees(op_type, 30 * X.round(), opset=opset, **axis)


def test_log_softmax_keeps_small_log_probabilities():
    np.testing.assert_allclose(host("LogSoftmax", floats(0, -20))[0][0], -np.exp(-20), rtol=1e-5)


@pytest.mark.parametrize(
    ("op_type", "inputs", "settings"),
    [
        ("BatchNormalization", CHANNELS, {"epsilon": 0.1}),
        ("BatchNormalization", CHANNELS, {"training_mode": 1, "outputs": 3, "momentum": 0.7}),
        ("BatchNormalization", [np.abs(normal(6, 3, 4, seed=seed)) for seed in range(4)], {"opset": 7, "spatial": 0}),
        ("InstanceNormalization", CHANNELS[:2], {}),
        ("GroupNormalization", CHANNELS[:2], {"num_groups": 2}),
        ("LayerNormalization", [normal(3, 4), normal(3, 4, seed=1)], {"axis": 2, "outputs": 3}),
        ("RMSNormalization", [normal(4)], {"opset": 23}),
        ("MeanVarianceNormalization", [], {}),
        ("LpNormalization", [], {"p": 1, "axis": 1}),
        ("LRN", [], {"size": 3, "alpha": 0.5}),
    ],
)
def test_normalizations_agree(op_type, inputs, settings):
    assert_agrees(op_type, X, *inputs, **settings)


def test_a_large_mean_does_not_swamp_the_variance():
    (y,) = host("LayerNormalization", floats(-1, 1) + 10000, floats(1, 1))
    np.testing.assert_allclose(y, [-1, 1], atol=1e-4)


def test_parameters_for_other_channels_are_refused():
    with pytest.raises(ValueError, match="4 channels"):
        host("BatchNormalization", normal(2, 4, 3), *CHANNELS)
