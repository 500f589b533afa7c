import numpy as np
import pytest

from tests.operators.oracle import assert_agrees, host, normal

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}


def inputs_of(op_type, directions, lengths=None):
    rows = 4 * GATES[op_type]
    given = [normal(5, 3, 2), normal(directions, rows, 2), normal(directions, rows, 4) / 2]
    given += [normal(directions, 2 * rows), lengths and np.array(lengths, np.int32), normal(directions, 3, 4)]
    return [*given, normal(directions, 3, 4, seed=1), normal(directions, 12)] if op_type == "LSTM" else given


@pytest.mark.parametrize("op_type", GATES)
@pytest.mark.parametrize("direction", ["forward", "reverse", "bidirectional"])
@pytest.mark.parametrize("lengths", [None, [5, 2, 0]])
def test_directions_and_lengths(op_type, direction, lengths):
    inputs = inputs_of(op_type, 1 + (direction == "bidirectional"), lengths)
    assert_agrees(op_type, *inputs, outputs=2 + (op_type == "LSTM"), hidden_size=4, direction=direction)


@pytest.mark.parametrize(
    ("op_type", "settings"),
    [
        ("GRU", {"linear_before_reset": 1}),
        ("GRU", {"clip": 0.5}),
        ("LSTM", {"input_forget": 1}),
        ("LSTM", {"clip": 0.7}),
        (
            "LSTM",
            {
                "activations": ["HardSigmoid", "Softsign", "LeakyRelu"],
                "activation_alpha": [0.3, 0.1],
                "activation_beta": [0.4],
            },
        ),
        ("RNN", {"activations": ["Relu"], "clip": 2.0}),
    ],
)
def test_variants(op_type, settings):
    assert_agrees(op_type, *inputs_of(op_type, 1), outputs=2, hidden_size=4, **settings)


def test_batch_first_layout_transposes():
    x, weights, recurrence, bias, _, hidden = inputs_of("GRU", 1)
    y, last = host("GRU", x, weights, recurrence, bias, None, hidden, outputs=2)
    turned = host("GRU", x.swapaxes(0, 1), weights, recurrence, bias, None, hidden.swapaxes(0, 1), outputs=2, layout=1)
    np.testing.assert_allclose(turned[0], y.transpose(2, 0, 1, 3), atol=1e-6)
    np.testing.assert_allclose(turned[1], last.swapaxes(0, 1), atol=1e-6)


def test_misfits_are_refused():
    with pytest.raises(ValueError, match="lengths"):
        host("GRU", *inputs_of("GRU", 1, [6, 1, 1]))
    with pytest.raises(ValueError, match="W has shape"):
        host("GRU", *inputs_of("GRU", 1), direction="bidirectional")
