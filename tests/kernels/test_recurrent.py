import numpy as np
import pytest

import graphweld as gw
from tests.kernels.support import build, check
from tests.operators.oracle import normal

CASES = [
    ("RNN", 'direction="reverse"', ""),
    ("GRU", 'direction="bidirectional"', ""),
    ("GRU", "linear_before_reset=1", ""),
    ("LSTM", 'direction="bidirectional"', ", c"),
    ("LSTM", "clip=0.7, input_forget=1", ", c, p"),
]


@pytest.mark.parametrize(("kind", "attributes", "more"), CASES)
def test_ragged_batches_from_given_states(isa, kind, attributes, more):
    size, directions, gates = 21, 1 + ("bidirectional" in attributes), {"RNN": 1, "GRU": 3, "LSTM": 4}[kind]
    shapes = {"w": (gates * size, 10), "r": (gates * size, size), "b": (2 * gates * size,), "p": (3 * size,)}
    constants = {name: normal(directions, *shape) * 0.3 for name, shape in shapes.items()}

    def feeds(steps, lengths):
        states = {name: normal(directions, len(lengths), size, seed=ord(name)) for name in "hc"}
        return {"x": normal(steps, len(lengths), 10), "n": np.array(lengths, np.int32), **states}

    body = f"y, z = {kind}<hidden_size={size}, {attributes}>(x, w, r, b, n, h{more})"
    every = [feeds(1, [1]), feeds(9, [9, 3, 1, 9, 5, 6, 7, 8, 2, 9, 9, 4, 3])]
    check(body, every, constants, kernel=kind.lower(), outputs=("y", "z"))


def test_a_length_past_the_end_is_an_error():
    feeds = {"x": normal(3, 1, 4), "n": np.array([4], np.int32)}
    model = build("y = RNN<hidden_size=2>(x, w, r, , n)", feeds, {"w": normal(1, 2, 4), "r": normal(1, 2, 2)})
    with pytest.raises(gw.GraphweldError, match="not between 0 and 3"):
        gw.compile(model).run(feeds)
