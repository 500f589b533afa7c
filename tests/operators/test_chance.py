import numpy as np
import pytest

from graphweld.operators import Op, bind, is_deterministic
from tests.operators.oracle import floats, host

MANY = np.ones(20000, np.float32)


def test_a_seed_fixes_the_series_and_runs_differ():
    op = Op("RandomNormal", 21, {"shape": (4,), "seed": 3.0})
    first, second = bind(op), bind(op)
    series = [first()[0].tolist() for _ in range(2)]
    assert series == [second()[0].tolist() for _ in range(2)]
    assert series[0] != series[1]
    assert not is_deterministic(op)


def test_without_a_seed_every_binding_differs():
    assert (host("RandomUniformLike", MANY)[0] != host("RandomUniformLike", MANY)[0]).any()


@pytest.mark.parametrize(
    ("op_type", "x", "settings", "mean", "deviation"),
    [
        ("RandomNormalLike", MANY, {"mean": 2.0, "scale": 0.5}, 2, 0.5),
        ("RandomUniformLike", MANY, {"low": 1.0, "high": 2.0}, 1.5, 12**-0.5),
        ("Bernoulli", MANY / 5, {}, 0.2, 0.4),
        ("Multinomial", np.log(floats(1, 4))[None], {"sample_size": 20000, "dtype": 1}, 0.8, 0.4),
    ],
)
def test_distributions(op_type, x, settings, mean, deviation):
    (y,) = host(op_type, x, seed=1.0, **settings)
    assert y.dtype == np.float32
    np.testing.assert_allclose([y.mean(), y.std()], [mean, deviation], atol=0.02)


def test_dropout_drops_only_in_training():
    y, kept = host("Dropout", MANY, np.float32(0.75), outputs=2)
    assert (y == 1).all() and kept.all()
    y, kept = host("Dropout", MANY, np.float32(0.75), np.True_, outputs=2, seed=0)
    np.testing.assert_array_equal(y, 4 * kept)
    assert abs(kept.mean() - 0.25) < 0.02
    odd = np.ones((101, 999), np.float32).T
    (y, kept), (_, again) = (host("Dropout", odd, np.float32(0.75), np.True_, outputs=2) for _ in range(2))
    np.testing.assert_array_equal(y, 4 * kept)
    assert abs(kept.mean() - 0.25) < 0.02 and abs((kept & again).mean() - 0.25**2) < 0.02
