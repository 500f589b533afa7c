import numpy as np
import pytest

import graphweld as gw
from tests.autodiff.checking import assert_gradients, finite_differences, one_node_model, variable

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}


def operands(op_type, directions, layout=0):
    rows, state = GATES[op_type] * 2, (3, directions, 2) if layout else (directions, 3, 2)
    weights = [variable(directions, rows, 3), variable(directions, rows, 2), variable(directions, 2 * rows)]
    more = [variable(*state, seed=1), variable(directions, 6)] if op_type == "LSTM" else []
    return [variable(*((3, 4) if layout else (4, 3)), 3), *weights, np.int32([4, 2, 0]), variable(*state), *more]


@pytest.mark.parametrize(
    ("op_type", "attributes"),
    [
        ("RNN", {"direction": "reverse"}),
        ("GRU", {"direction": "bidirectional"}),
        ("GRU", {"linear_before_reset": 1, "clip": 1.5}),
        ("LSTM", {"direction": "bidirectional"}),
        ("LSTM", {"input_forget": 1, "activations": ["HardSigmoid", "ScaledTanh", "Affine"], "activation_beta": [0.4]}),
    ],
)
def test_every_operand(op_type, attributes):
    inputs = operands(op_type, 1 + (attributes.get("direction") == "bidirectional"))
    assert_gradients(op_type, *inputs, outputs=2 + (op_type == "LSTM"), hidden_size=2, **attributes)


def test_batch_first_with_only_the_operands_that_are_required():
    inputs = operands("LSTM", 1, layout=1)[:3]
    model, feeds, everything, loss = one_node_model("LSTM", inputs, False, 14, 3, {"layout": 1})
    results = gw.compile(gw.grad(model, list(feeds))).run(everything)
    for name in feeds:
        np.testing.assert_allclose(results[f"{name}_grad"], finite_differences(loss, feeds, name), atol=1e-4)
