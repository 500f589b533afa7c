import gc
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import graphweld as gw
from graphweld.kernels.onednn import calls, kernel
from tests.kernels.support import assert_close, build, check
from tests.operators.oracle import normal
from tests.peer import run_peer

pytestmark = pytest.mark.usefixtures("preferred")

CONVOLUTION = "c = Conv<pads=[1,1,1,1]>(x, w, b)  y = Relu(c)"
WEIGHTS = {"w": normal(64, 16, 3, 3), "b": normal(64)}


@pytest.fixture
def no_substitute(monkeypatch):
    monkeypatch.setattr(kernel.OneDNN, "_substitute", property(lambda self: pytest.fail("oneDNN did not run it")))


@pytest.mark.usefixtures("no_substitute")
@pytest.mark.parametrize(
    ("call", "data", "weights", "filters"),
    [
        ("Conv<strides=[2,2], pads=[3,3,3,3]>", (1, 3, 30, 29), (20, 3, 7, 7), 20),
        ("Conv", (2, 24, 5, 7), (40, 24, 1, 1), 40),
        ("Conv<strides=[2,2]>", (1, 32, 9, 8), (16, 32, 1, 1), 16),
        ("Conv<dilations=[2,1], pads=[2,0,1,1]>", (1, 17, 9, 8), (19, 17, 3, 2), 19),
        ('Conv<auto_pad="SAME_LOWER", strides=[2]>', (3, 16, 31), (8, 16, 4), 8),
        ("Conv<pads=[1,1,1,1,1,1]>", (1, 16, 4, 5, 6), (16, 16, 3, 3, 3), 16),
        ("Conv<group=2>", (1, 32, 6, 7), (64, 16, 3, 3), 64),
        ("Conv<group=32, pads=[1,1,1,1]>", (1, 32, 6, 7), (32, 1, 3, 3), 32),
        ("ConvTranspose<strides=[2,2], pads=[1,1,1,1]>", (1, 256, 16, 16), (256, 32, 4, 4), 32),
        ("ConvTranspose<group=2>", (2, 32, 9), (32, 16, 3), 32),
    ],
)
def test_convolutions(call, data, weights, filters):
    constants = {"w": normal(*weights), "b": normal(filters)}
    session = check(f"c = {call}(x, w, b)  y = Relu(c)", {"x": normal(*data)}, constants, kernel="oneDNN")
    assert [step.tier for step in session.placement()] == ["onednn"]


@pytest.mark.usefixtures("no_substitute")
@pytest.mark.parametrize(
    ("body", "data", "weights"),
    [
        ("p = MatMul(x, w)  y = Add(b, p)", (2, 5, 33), (33, 20)),
        ("y = MatMul(x, w)", (33,), (33, 20)),
        ("y = Gemm<transB=1>(x, w, b)", (7, 33), (20, 33)),
        ("y = Gemm<alpha=0.5, beta=2.0>(x, w, b)", (7, 33), (33, 20)),
    ],
)
def test_dense_layers(body, data, weights):
    check(body, {"x": normal(*data)}, {"w": normal(*weights), "b": normal(20)}, kernel="oneDNN")


@pytest.mark.usefixtures("no_substitute")
@pytest.mark.parametrize("other", [(2, 64, 5, 6), (1, 64, 1, 1), (6,)])
@pytest.mark.parametrize(
    "tail",
    [
        "s = Add(z, c)  y = Relu(s)",
        "a = LeakyRelu<alpha=0.2>(c)  y = Add(a, z)",
        "s = Add(c, z)  g = Sigmoid(s)  y = Mul(s, g)",
        "a = Relu(c)  s = Add(a, z)  y = Add(s, c)",
        "y = Sub(z, c)",
    ],
)
def test_epilogues(tail, other):
    feeds = {"x": normal(2, 16, 5, 6), "z": normal(*other)}
    check(f"c = Conv<pads=[1,1,1,1]>(x, w, b)  {tail}", feeds, WEIGHTS, kernel="oneDNN")


@pytest.mark.parametrize("activation", ["Relu(c)", "LeakyRelu(c)", "Clip(c, low, high)", "Gelu(c)"])
def test_activations_treat_nan_and_infinity_as_the_generated_kernels_do(activation):
    feeds = {"x": normal(1, 16, 1, 3)}
    feeds["x"][0, 0, 0] = np.nan, np.inf, 1
    constants = {"w": normal(16, 16, 1, 1), "low": np.float32(0), "high": np.float32(6)}
    model = build(f"c = Conv(x, w)  y = {activation}", feeds, constants)
    got, right = (gw.compile(model, threads=1, disable=disable).run(feeds)["y"] for disable in ([], ["onednn"]))
    assert np.isnan(got[..., 0]).all()
    assert_close(got, right)


@pytest.mark.usefixtures("no_substitute")
def test_later_shapes_reuse_the_packed_weights(monkeypatch):
    packings, reorder = [], kernel.reorder
    monkeypatch.setattr(kernel, "reorder", lambda *arguments: packings.append(reorder(*arguments)))
    feeds = [{"x": normal(rows, 96)} for rows in (1, 7, 64, 300)]
    check("y = MatMul(x, w)", feeds, {"w": normal(96, 80)}, kernel="oneDNN")
    assert len(packings) == 1


def test_many_shapes_of_one_convolution():
    feeds = [{"x": normal(batch, 16, side, side + 1)} for batch, side in ((1, 1), (1, 2), (3, 9), (1, 40))]
    check(CONVOLUTION, feeds, WEIGHTS, kernel="oneDNN")


def test_a_shape_that_onednn_cannot_take_runs_on_the_generated_kernel():
    body = "y = Conv<dilations=[4,4], pads=[4,4,4,4]>(x, w, b)"
    check(body, [{"x": normal(1, 16, side, side)} for side in (12, 2)], WEIGHTS, kernel="oneDNN")


def test_a_misshapen_input_is_an_error():
    session = gw.compile(build(CONVOLUTION, {"x": normal(1, 16, 4, 4)}, WEIGHTS), threads=1)
    with pytest.raises(gw.GraphweldError, match="Conv"):
        session.run({"x": normal(1, 15, 4, 4)})


def test_runs_from_many_threads():
    every = [{"x": normal(1, 16, 12, 12, seed=seed)} for seed in range(4)]
    session = check(CONVOLUTION, every[0], WEIGHTS, kernel="oneDNN", threads=1)
    alone = [session.run(feeds)["y"] for feeds in every]
    with ThreadPoolExecutor(4) as pool:
        for number, results in enumerate(pool.map(session.run, every * 25)):
            np.testing.assert_array_equal(results["y"], alone[number % 4])


def test_the_callers_openmp_setting_is_kept(onednn):
    with onednn.using_threads(5):
        check(CONVOLUTION, {"x": normal(1, 16, 12, 12)}, WEIGHTS, kernel="oneDNN", threads=2)
        assert onednn.api.omp_get_max_threads() == 5


def test_a_session_of_one_thread_starts_no_other(onednn):
    def threads_started():
        before = set(os.listdir("/proc/self/task"))
        model = build(CONVOLUTION, feeds := {"x": normal(1, 16, 40, 40)}, WEIGHTS)
        with onednn.using_threads(4):
            gw.compile(model, threads=1).run(feeds)
        return set(os.listdir("/proc/self/task")) - before

    with ThreadPoolExecutor(1) as pool:  # a new thread has no team yet
        assert not pool.submit(threads_started).result()


@pytest.mark.parametrize("setting", [{"OMP_THREAD_LIMIT": "2"}, {"OMP_DYNAMIC": "true"}])
def test_openmp_may_not_withhold_threads_that_onednn_counts_on(tmp_path, setting):
    feeds = {"x": normal(2, 100, 107)}
    model = build("y = ConvTranspose<strides=[3], dilations=[3]>(x, w)", feeds, {"w": normal(100, 24, 1)})
    session = gw.compile(model, threads=1)
    session.save(tmp_path / "m.gweld")
    np.save(tmp_path / "x.npy", feeds["x"])
    script = """import numpy, graphweld
numpy.save("y.npy", graphweld.compile("m.gweld", threads=3).run({"x": numpy.load("x.npy")})["y"])"""
    environment = {**os.environ, **setting, "ONEDNN_MAX_CPU_ISA": "AVX2"}
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, env=environment, check=True)
    assert_close(np.load(tmp_path / "y.npy"), session.run(feeds)["y"])


def test_primitives_go_with_their_plans():
    gc.collect()
    before = len(calls._alive)
    session = check(CONVOLUTION, [{"x": normal(1, 16, 11, side)} for side in (13, 14)], WEIGHTS, kernel="oneDNN")
    gc.collect()
    assert len(calls._alive) == before + 2
    session.close()
    gc.collect()
    assert len(calls._alive) == before


@pytest.mark.parametrize("setting", ["1", "0"])
def test_a_compiled_file_runs_with_or_without_the_library(tmp_path, monkeypatch, setting):
    feeds = {"x": normal(1, 16, 6, 6)}
    body = "c = Conv(x, w, b)  r = Relu(c)  d = Conv<pads=[3,3,3,3]>(r, v)  y = Conv(d, u)"
    model = build(body, feeds, {**WEIGHTS, "v": normal(16, 64, 1, 1), "u": normal(32, 16, 3, 3)})
    gw.compile(model, threads=2).save(tmp_path / "m.gweld")
    monkeypatch.delenv("GRAPHWELD_PREFER")
    monkeypatch.setenv("GRAPHWELD_ONEDNN", setting if setting == "0" else os.environ.get("GRAPHWELD_ONEDNN", "1"))
    session = gw.compile(tmp_path / "m.gweld", threads=1)
    outer = "onednn" if setting == "1" else "generated"
    assert [step.tier for step in session.placement()] == [outer, "generated", outer]
    assert_close(session.run(feeds)["y"], run_peer(model, feeds)[0])
