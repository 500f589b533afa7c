import ml_dtypes
import numpy as np
import pytest

import graphweld as gw
from graphweld.kernels.machine import current_machine
from tests.kernels.emulation import CPUS, pretend
from tests.kernels.support import assert_close, build, check, kernels_of
from tests.operators.oracle import normal


@pytest.mark.parametrize(("depth", "columns"), [(1, 2), (7, 19), (50, 200), (1301, 83)])
def test_any_number_of_rows_with_an_epilogue(isa, depth, columns):
    feeds = [{"x": normal(rows, depth), "r": normal(rows, columns)} for rows in (1, 2, 3, 4, 5, 13, 300)]
    constants = {"w": normal(columns, depth), "b": normal(columns)}
    body = "g = Gemm<transB=1, alpha=0.5, beta=2.0>(x, w, b)  t = Relu(g)  y = Add(t, r)"
    assert len(kernels_of(check(body, feeds, constants, kernel="dense"))) == 1


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("columns", [104, 1003])
def test_a_lone_row_meets_every_panel_once(isa, columns, threads):
    feeds = {"x": normal(1, 700), "r": normal(1, columns)}
    check("m = MatMul(x, w)  y = Add(m, r)", feeds, {"w": normal(700, columns)}, kernel="dense", threads=threads)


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


@pytest.fixture(params=["host", "avx2", "sse", "skylake-avx512", "znver4"])
def cpu(request, monkeypatch):
    """The last two are emulated."""
    if request.param in CPUS:
        pretend(monkeypatch, request.param)
    elif request.param != "host":
        monkeypatch.setenv("GRAPHWELD_ISA", request.param)
    return current_machine()


@pytest.mark.parametrize(("dtype", "name"), [(ml_dtypes.bfloat16, "x bf16"), (np.float16, "x f16")])
def test_weights_that_16_bits_hold_are_stored_so(cpu, dtype, name):
    w = normal(701, 100).astype(dtype).astype(np.float32)
    w[5, :4] = 0, -0.0, 2.0**-24, -3 * 2.0**-20
    feeds = [{"x": normal(rows, 701)} for rows in (1, 7, 40)]
    session = check("y = MatMul(x, w)", feeds, {"w": w}, kernel=name)
    picked = session.run({"x": np.eye(701, dtype=np.float32)[5:6]})["y"]
    np.testing.assert_array_equal(picked, w[5:6])
    w[700, 99] = 1 + 2.0**-20
    assert " x " not in kernels_of(check("y = MatMul(x, w)", feeds, {"w": w}, kernel="dense f32"))[0]


def check_8_bits(cpu, x, w, zeros):
    """The sums are exact integers, so their one rounding is all the error. Summing in float32 would have more."""
    has_bytes = cpu.is_arm or cpu.has("avx512vnni" if cpu.lanes == 16 else "avxvnni")
    kernel = "dense int8" if has_bytes else "dense int8 as int16"
    scales = np.exp2(np.arange(len(zeros)) % 3, dtype=np.float32)
    constants = {"s": np.float32(0.5), "z": np.array(9, x.dtype), "w": w, "ws": scales, "wz": zeros}
    body = "d = DequantizeLinear(x, s, z)  f = DequantizeLinear(w, ws, wz)  y = MatMul(d, f)"
    session = gw.compile(build(body, {"x": x}, constants), threads=2)
    assert [name.partition(" x ")[0] for name in kernels_of(session)] == [kernel]
    right = ((x.astype(int) - 9) @ (w.astype(int) - zeros)).astype(np.float32) * scales / 2
    assert_close(session.run({"x": x})["y"], right, 0)


@pytest.mark.filterwarnings("ignore:.*bf16")
def test_bf16_is_close_but_not_f32(cpu):
    x, w = normal(33, 101), normal(101, 70)
    session = gw.compile(build("y = MatMul(x, w)", {"x": x}, {"w": w}), precision="bf16")
    error = np.abs(session.run({"x": x})["y"] - x @ w).max() / np.abs(x @ w).max()
    assert 1e-4 < error < 1e-2 if cpu.has("avx512bf16") or cpu.has("bf16") else error < 1e-5


@pytest.mark.parametrize(
    ("data", "weights", "weight_zero"), [("uint8", "int8", 0), ("int8", "int8", 0), ("uint8", "uint8", 40)]
)
@pytest.mark.parametrize("depth", [2000, 67])
def test_8_bit_products_do_not_saturate(cpu, data, weights, weight_zero, depth):
    def extremes(dtype, *shape):
        return np.where(normal(*shape) > -1, np.iinfo(dtype).max, np.iinfo(dtype).min).astype(dtype)

    check_8_bits(cpu, extremes(data, 15, depth), extremes(weights, depth, 37), np.full(37, weight_zero, weights))


@pytest.mark.parametrize(("data", "weights"), [("uint8", "uint8"), ("int8", "int8")])
@pytest.mark.parametrize(("rows", "depth", "columns"), [(1, 3, 5), (90, 132, 150), (13, 2501, 70)])
def test_weights_with_any_zero_points_are_multiplied_in_8_bits(cpu, data, weights, rows, depth, columns):
    random = np.random.default_rng(0)
    x, w = (
        random.integers(0, 256, (rows, depth)).astype(data),
        random.integers(0, 256, (depth, columns)).astype(weights),
    )
    check_8_bits(cpu, x, w, random.integers(0, 256, columns).astype(weights))
