import numpy as np
import pytest

import graphweld as gw
from graphweld.generation.sampling import Sampler

ODDS = np.array([0.1, 0.5, 0.0, 0.25, 0.15])


@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p", "expected"),
    [
        (None, None, None, [0, 1, 0, 0, 0]),
        (1e-300, None, None, [0, 1, 0, 0, 0]),
        (1, None, None, ODDS),
        (0.5, None, None, ODDS**2),
        (None, 3, None, ODDS * (ODDS > 0.1)),
        (None, 99, 0.7, ODDS * (ODDS > 0.2)),
        (None, 2, 0.6, [0, 1, 0, 0, 0]),
    ],
)
def test_frequencies(temperature, top_k, top_p, expected):
    sampler, logits = Sampler(temperature, top_k, top_p, seed=0), np.log(ODDS, where=ODDS > 0, out=np.full(5, -np.inf))
    counts = np.bincount([sampler.choose(logits) for _ in range(2000)], minlength=5)
    np.testing.assert_allclose(counts / 2000, expected / np.sum(expected), atol=0.03)
    assert not counts[np.equal(expected, 0)].any()


@pytest.mark.parametrize("bad", [{"temperature": -1}, {"temperature": "1"}, {"top_k": 0}, {"top_p": 0}, {"seed": 0.5}])
def test_bad_settings(bad):
    with pytest.raises(gw.GraphweldError, match=f"{next(iter(bad))} must be"):
        Sampler(**dict.fromkeys(["temperature", "top_k", "top_p", "seed"]) | bad)


def test_nan_is_no_token():
    with pytest.raises(gw.GraphweldError, match="logits hold nan"):
        Sampler(0, None, None, None).choose(np.array([1, np.nan]))
