"""Each output must be as accurate as an ordinary product's: relative to its own terms, not to its row and column."""

import numpy as np
import pytest

import graphweld as gw
from graphweld.kernels.machine import current_machine
from tests.kernels.emulation import pretend
from tests.kernels.support import build, kernels_of

DEPTH, COLUMNS = 192, 96


@pytest.fixture(autouse=True)
def zen(monkeypatch):
    if not current_machine().has_spare_adders:
        pretend(monkeypatch, "znver4")


@pytest.fixture
def operands():
    random = np.random.default_rng(0)
    return random.standard_normal((20, DEPTH), np.float32), random.standard_normal((DEPTH, COLUMNS), np.float32)


def product(x, w, **settings):
    session = gw.compile(build("y = MatMul(x, w)", {"x": x}, {"w": w}), threads=1, **settings)
    return session.run({"x": x})["y"], kernels_of(session)[0]


def check(x, w):
    y, kernel = product(x, w)
    with np.errstate(all="ignore"):
        right, bound = x.astype(float) @ w, np.abs(x).astype(float) @ np.abs(w)
    finite = np.isfinite(right)
    np.testing.assert_array_equal(y[~finite], right[~finite])
    assert np.all(np.abs(y[finite] - right[finite]) <= 1e-5 * bound[finite])
    return kernel


@pytest.mark.parametrize("floor", [-np.inf, 0])
def test_ordinary_and_rectified_rows_are_paired(operands, floor):
    x, w = np.maximum(operands[0], floor), operands[1]
    assert "paired" in check(x, w)
    assert not np.array_equal(product(x, w)[0], product(x, w, disable=["paired_products"])[0])


def test_the_scale_of_rows_features_and_columns_does_not_matter(operands):
    scales = np.float32(10) ** np.random.default_rng(1).integers(-6, 1, 20 + DEPTH + COLUMNS).astype(np.float32)
    rows, features, columns = np.split(scales, [20, 20 + DEPTH])
    x, w = operands[0] * rows[:, None] / features, operands[1] * features[:, None] * columns
    x[3], w[:, 5], w[8] = 0, 0, 0
    assert "paired" in check(x, w)


@pytest.mark.parametrize("outlier", [-9999, 1e9, 1e30, -3e38, np.inf, np.nan])
@pytest.mark.parametrize("weight", [0, 1e-9])
def test_an_outlier_that_meets_a_small_weight(operands, outlier, weight):
    x, w = operands[0], operands[1] / 8
    x[7, 11], w[11, ::3], x[9, 40], w[40] = outlier, weight, outlier, weight
    assert "paired" in check(x, w)


@pytest.mark.parametrize("outlier", [-9999, 1e9, np.inf, np.nan])
def test_an_outlying_weight_that_meets_a_zero(operands, outlier):
    x, w = operands
    x[:, 11], w[11, 5] = 0, outlier
    check(x, w)


def test_large_inputs_that_all_meet_small_weights(operands):
    x, w = operands
    x[:, :60] *= 1e5
    w[:60, 5] *= 1e-6
    check(x, w)


@pytest.mark.parametrize("scale", [1e-25, 1e20])
def test_an_extreme_row_or_column(operands, scale):
    x, w = operands
    check(x * np.where(np.arange(20) == 9, np.float32(scale), 1)[:, None], w)
    check(x, w * np.where(np.arange(COLUMNS) == 9, np.float32(scale), 1))


def test_a_selection_matrix_copies_exactly(operands):
    x = operands[0] * np.geomspace(1e-6, 1e6, DEPTH, dtype=np.float32)
    y, kernel = product(x, np.eye(DEPTH, dtype=np.float32))
    assert "paired" not in kernel
    np.testing.assert_array_equal(y, x)


def test_an_outlier_leaves_the_other_tiles_paired(operands):
    x, w = operands
    before = product(x, w)[0]
    x[1, 11] = 1e9
    np.testing.assert_array_equal(product(x, w)[0][6:], before[6:])


def test_outliers_in_the_first_and_last_tiles_of_16_bit_weights():
    random = np.random.default_rng(0)
    x, w = random.standard_normal((30, 700), np.float32), random.integers(-128, 128, (700, 96)).astype(np.float32) / 256
    x[0, 5], x[29, 650], w[5, ::2], w[650, ::2] = 1e9, -9999, 0, 0
    assert check(x, w) == "dense f32 paired x bf16"
    check(x[:1], w)
