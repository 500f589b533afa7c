import numpy as np
import pytest

import graphweld as gw
from graphweld.kernels.machine import current_machine
from tests.kernels.support import build, check, kernels_of
from tests.operators.oracle import normal

needs_spare_adders = pytest.mark.skipif(
    not current_machine().has_spare_adders, reason="products are paired only on Zen"
)


@pytest.mark.parametrize(("depth", "columns"), [(1, 2), (7, 19), (50, 200), (1301, 83)])
def test_any_number_of_rows_with_an_epilogue(isa, depth, columns):
    feeds = [{"x": normal(rows, depth), "r": normal(rows, columns)} for rows in (1, 2, 3, 4, 5, 13, 300)]
    constants = {"w": normal(columns, depth), "b": normal(columns)}
    body = "g = Gemm<transB=1, alpha=0.5, beta=2.0>(x, w, b)  t = Relu(g)  y = Add(t, r)"
    assert len(kernels_of(check(body, feeds, constants, kernel="dense"))) == 1


@pytest.mark.parametrize("threads", [1, 3, 7])
def test_any_number_of_threads(threads):
    feeds = [{"x": normal(2, rows, 96)} for rows in (1, 40, 333)]
    check("y = MatMul(x, w)", feeds, {"w": normal(96, 1000)}, kernel="dense", threads=threads)


def test_side_operands_that_are_not_evenly_spaced_rows():
    feeds = [{"x": normal(3, 5, 8), "r": normal(*shape)} for shape in ((1, 5, 20), (3, 1, 20), (3, 5, 1), (1, 1, 1))]
    check("m = MatMul(x, w)  y = Add(m, r)", feeds, {"w": normal(8, 20)}, kernel="dense")


def test_computed_stacks_broadcast(isa):
    shapes = [((2, 3, 7, 5), (2, 3, 70, 5)), ((2, 1, 1, 700), (1, 4, 33, 700)), ((2, 2, 40, 32), (1, 1, 48, 32))]
    feeds = [{"a": normal(*a), "b": normal(*b)} for a, b in shapes]
    check("t = Transpose<perm=[0,1,3,2]>(b)  y = MatMul(a, t)", feeds, kernel="matmul")


def product(x, w):
    session = gw.compile(build("y = MatMul(x, w)", {"x": x}, {"w": w}))
    return session.run({"x": x})["y"], kernels_of(session)[0]


@needs_spare_adders
def test_paired_products_stay_accurate_whatever_the_scale_of_rows_features_and_columns():
    scales = np.random.default_rng(1).integers(-6, 7, 40 + 192 + 96)
    rows, features, columns = np.split(np.float32(10) ** scales.astype(np.float32), [40, 232])
    x, w = normal(40, 192) * rows[:, None] * features, normal(192, 96) / features[:, None] * columns
    x[3], w[:, 5] = 0, 0
    y, kernel = product(x, w)
    assert "paired" in kernel
    bound = np.abs(x).astype(float) @ np.abs(w)
    assert np.all(np.abs(y - x.astype(float) @ w) <= 2e-5 * bound)


@needs_spare_adders
@pytest.mark.parametrize("odd", [np.inf, np.nan, 1e30])
def test_paired_products_fall_back_on_a_row_that_cannot_be_balanced(odd):
    x, w = normal(20, 192), normal(192, 96)
    x[7, 11], x[9] = odd, x[9] * 1e-25
    y, kernel = product(x, w)
    assert "paired" in kernel
    np.testing.assert_allclose(y, x @ w, rtol=1e-4, atol=1e-4)
    np.testing.assert_allclose(y[9] * 1e25, (x @ w)[9] * 1e25, rtol=1e-4, atol=1e-4)


def test_a_selection_matrix_copies_exactly():
    x = normal(9, 192) * np.geomspace(1e-6, 1e6, 192, dtype=np.float32)
    y, kernel = product(x, np.eye(192, dtype=np.float32))
    assert "paired" not in kernel
    np.testing.assert_array_equal(y, x)


@pytest.mark.filterwarnings("ignore:.*bf16")
def test_bf16_is_close_but_not_f32():
    x, w = normal(33, 101), normal(101, 70)
    session = gw.compile(build("y = MatMul(x, w)", {"x": x}, {"w": w}), precision="bf16")
    error = np.abs(session.run({"x": x})["y"] - x @ w).max() / np.abs(x @ w).max()
    assert 1e-4 < error < 1e-2 if current_machine().has_bf16 else error < 1e-5


@pytest.mark.parametrize(
    ("data", "weights", "weight_zero"), [("uint8", "int8", 0), ("int8", "int8", 0), ("uint8", "uint8", 40)]
)
@pytest.mark.parametrize("depth", [64, 67])
def test_8_bit_products_do_not_saturate(isa, data, weights, weight_zero, depth):
    def extremes(dtype, *shape):
        return np.where(normal(*shape) > -1, np.iinfo(dtype).max, np.iinfo(dtype).min).astype(dtype)

    constants = {
        "s": np.float32(0.5),
        "z": np.array(9, data),
        "w": extremes(weights, depth, 37),
        "ws": np.linspace(1, 2, 37, dtype=np.float32),
        "wz": np.full(37, weight_zero, weights),
    }
    body = "d = DequantizeLinear(x, s, z)  f = DequantizeLinear(w, ws, wz)  y = MatMul(d, f)"
    kernel = "dense int8" if current_machine().has_int8 else "dense"
    assert len(kernels_of(check(body, {"x": extremes(data, 15, depth)}, constants, kernel=kernel))) == 1


@pytest.mark.parametrize(("data", "weights"), [("uint8", "uint8"), ("int8", "int8")])
@pytest.mark.parametrize(("rows", "depth", "columns"), [(1, 3, 5), (90, 132, 150), (13, 2501, 70)])
def test_weights_with_any_zero_points_are_multiplied_in_8_bits(data, weights, rows, depth, columns):
    random = np.random.default_rng(0)
    x, w = (
        random.integers(0, 256, (rows, depth)).astype(data),
        random.integers(0, 256, (depth, columns)).astype(weights),
    )
    zeros = random.integers(0, 256, columns).astype(weights)
    constants = {"s": np.float32(0.5), "z": np.array(9, data), "w": w, "ws": np.abs(normal(columns)), "wz": zeros}
    body = "d = DequantizeLinear(x, s, z)  f = DequantizeLinear(w, ws, wz)  y = MatMul(d, f)"
    check(body, {"x": x}, constants, kernel="dense int8" if current_machine().has_int8 else "dense")
