import numpy as np
import pytest

import graphweld as gw
from graphweld.kernels import store
from graphweld.kernels.kernel import Call
from graphweld.kernels.tensors import Buffer, Tensor
from graphweld.runtime.regions import segment
from graphweld.runtime.regions.schedule import schedule
from tests.kernels.support import assert_close, build, check
from tests.operators.oracle import normal
from tests.peer import run_peer


def layers(count):
    """Equal in structure, each with its own weights, and the last with its own scalar too."""
    body = " ".join(f"m{n} = MatMul(x{n}, w{n})  s{n} = Mul(m{n}, k{n})  x{n + 1} = Tanh(s{n})" for n in range(count))
    constants = {f"w{n}": normal(24, 24, seed=n) for n in range(count)}
    return f"{body}  y = Softmax(x{count})", constants | {
        f"k{n}": np.float32(0.2 + (n == count - 1)) for n in range(count)
    }


def test_repeated_layers_keep_their_own_weights_at_every_shape():
    body, constants = layers(5)
    check(body, [{"x0": normal(rows, 24)} for rows in (3, 50, 7, 900)], constants, kernel="dense")


def test_a_new_shape_compiles_and_packs_nothing(monkeypatch):
    body, constants = layers(2)
    session = gw.compile(build(body, {"x0": normal(1, 24)}, constants))
    monkeypatch.setattr(store, "compile_routine", None)
    monkeypatch.setattr(store.Store, "keep", None)
    assert [len(session.run({"x0": normal(rows, 24)})["y"]) for rows in (1, 17, 600)] == [1, 17, 600]


def test_the_plan_cache_is_bounded(monkeypatch):
    monkeypatch.setattr(segment, "PLAN_CACHE_BYTES", 50_000)
    before = set(segment._shared.values())
    session = gw.compile(build("y = Exp(x)", {"x": normal(1)}))
    for size in range(1, 100):
        session.run({"x": normal(size)})
    (shared,) = set(segment._shared.values()) - before
    assert 0 < sum(plan.size for plan in shared.plans.values()) <= 50_000


def test_host_operators_between_kernels_of_one_region():
    feeds = {"x": normal(6, 40)}
    model = build("e = Exp(x)  t = Transpose(e)  c = Hardmax(t)  y = Sqrt(c)", feeds)
    session = gw.compile(model)
    assert {"generated", "host"} == {step.tier for step in session.placement()}
    assert_close(session.run(feeds)["y"], *run_peer(model, feeds))


def test_an_input_that_decides_a_shape_gets_a_plan_for_each_value():
    x = normal(4, 6)
    feeds = [{"x": x, "shape": np.array(shape)} for shape in ([2, 12], [8, 3])]
    model = build("r = Reshape(x, shape)  e = Exp(r)  y = Softmax(e)", feeds[0])
    session = gw.compile(model)
    for one in feeds:
        assert_close(session.run(one)["y"], *run_peer(model, one))


def test_large_outputs_are_reused_only_once_the_caller_lets_go():
    x = normal(300, 1000)
    session = gw.compile(build("y = Neg(x)", {"x": x}))
    corner = session.run({"x": x})["y"][:2]
    others = [session.run({"x": x + step})["y"].ctypes.data for step in (1, 2, 3)]
    np.testing.assert_array_equal(corner, -x[:2])
    assert corner.ctypes.data not in others
    assert others[0] == others[2]


@pytest.mark.parametrize(("side_by_side", "stage_count"), [(True, 2), (False, 4)])
def test_small_independent_calls_share_a_stage_but_no_memory(side_by_side, stage_count):
    def tensor():
        return Tensor(Buffer(256), np.dtype(np.float32), (64,), (4,))

    def call(*tensors):
        return Call(0, tensors, tensors[-1:], tasks=1, cycles=100, places=range(len(tensors))), None

    a, b, c, d = tensors = [tensor() for _ in range(4)]
    stages, _ = schedule([call(a), call(a, b), call(c), call(c, d)], side_by_side)
    assert len(stages) == stage_count
    assert len({item.buffer.offset for item in tensors}) == (4 if side_by_side else 2)
