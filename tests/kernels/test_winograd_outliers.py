"""Each output must be as accurate as its own window allows, whatever else its tile holds."""

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

import graphweld as gw
from graphweld.kernels.products import winograd
from tests.kernels.support import build, kernels_of
from tests.operators.oracle import normal

SHAPE = (2, 48, 13, 18)


@pytest.fixture(params=[2, 4])
def check(request, isa, monkeypatch):
    monkeypatch.setattr(winograd, "_best_side", lambda *_: request.param)

    def compare(images, weights, pad=1):
        model = build(f"y = Conv<pads={[pad] * 4}>(x, w)", {"x": images[0]}, {"w": weights})
        session, exact = gw.compile(model, threads=2), weights.reshape(len(weights), -1).astype(np.float64)
        assert "winograd" in kernels_of(session)[0]
        for x in images:
            windows = sliding_window_view(np.pad(x, [(0, 0), (0, 0), (pad, pad), (pad, pad)]), (3, 3), (2, 3))
            rows = windows.transpose(0, 2, 3, 1, 4, 5).reshape(-1, exact.shape[1]).astype(np.float64)
            with np.errstate(invalid="ignore"):
                right, size = np.einsum("pd,fd->pf", rows, exact), np.sqrt(rows**2 @ exact.T**2)
            got, finite = session.run({"x": x})["y"].transpose(0, 2, 3, 1).reshape(right.shape), np.isfinite(right)
            np.testing.assert_array_equal(got[~finite], right[~finite])
            assert (np.abs(got[finite] - right[finite]) <= 1e-4 * size[finite]).all()

    return compare


def with_outliers(value, channels):
    """At each place in a tile, in one tile or another."""
    x = normal(*SHAPE)
    x[0, channels, ::5, ::5] = value
    x[1, channels, 12, 17] = value
    return x


@pytest.mark.parametrize("channels", [slice(None), 7], ids=["all", "one"])
def test_outliers_stay_in_their_windows(check, channels):
    values = 30, 300, -9999, 1e9, 1e30, np.nan, np.inf, -np.inf
    weights = np.sign(normal(32, 48, 3, 3)) + normal(32, 48, 3, 3) / 3
    check([with_outliers(value, channels) for value in values], weights)


@pytest.mark.parametrize("pad", [0, 1, 2])
def test_regions_of_different_scales(check, pad):
    images = [normal(*SHAPE) for _ in range(4)]
    for x, scale in zip(images, (0, 1e-6, 1e-2, 1e5), strict=True):
        x[:, :, 3:10, 5:11] *= scale
    check(images, normal(48, 48, 3, 3), pad)


def test_a_channel_with_large_values_hides_no_outlier(check):
    x, weights = with_outliers(-9999, 7), np.sign(normal(32, 48, 3, 3))
    x[:, 0] *= 1e6
    weights[:, 0] /= 1e6
    check([x], weights)
