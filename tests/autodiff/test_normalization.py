import numpy as np
import pytest

from tests.autodiff.checking import assert_gradients, variable

X = variable(2, 4, 3, 2)
SCALE, BIAS, MEAN, VARIANCE = (variable(4, low=0.5, high=2, seed=seed) for seed in range(4))
CASES = [
    ("Softmax", (), {"axis": 1}),
    ("Softmax", (), {"opset": 11}),
    ("LogSoftmax", (), {}),
    ("LayerNormalization", (variable(3, 2), variable(2)), {"axis": 2, "epsilon": 0.1}),
    ("RMSNormalization", (variable(2),), {"opset": 23}),
    ("BatchNormalization", (SCALE, BIAS, MEAN, VARIANCE), {"epsilon": 0.1, "opset": 9}),
    ("InstanceNormalization", (SCALE, BIAS), {}),
    ("GroupNormalization", (SCALE, BIAS), {"num_groups": 2}),
    ("MeanVarianceNormalization", (), {"axes": [0, 2]}),
    ("LpNormalization", (), {"axis": 1}),
    ("LpNormalization", (), {"p": 1}),
    ("LRN", (), {"size": 3, "alpha": 0.8, "bias": 0.5}),
]


@pytest.mark.parametrize(("op_type", "inputs", "attributes"), CASES, ids=[case[0] for case in CASES])
def test_normalizations(op_type, inputs, attributes):
    assert_gradients(op_type, X, *inputs, **attributes)


@pytest.mark.parametrize("op_type", ["SoftmaxCrossEntropyLoss", "NegativeLogLikelihoodLoss"])
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_losses(op_type, reduction):
    labels, weights = np.array([[0, -100, 3], [1, 1, 2]]), np.float32([1, 2, 3, 4])
    outputs = 1 + (op_type == "SoftmaxCrossEntropyLoss")
    assert_gradients(
        op_type, variable(2, 4, 3), labels, weights, reduction=reduction, ignore_index=-100, outputs=outputs
    )
