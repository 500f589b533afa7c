"""Every family of kernels can keep many threads busy, and gives the same answer on any number."""

import pytest

import graphweld as gw
from graphweld.kernels.kernel import threads_worth_using
from graphweld.runtime.regions import plan
from tests.kernels.attention.support import check
from tests.kernels.attention.test_grouped import KERNEL, grouped
from tests.kernels.support import assert_close, build, kernels_of
from tests.operators.oracle import normal
from tests.peer import run_peer

PADDED = "pads=[1,1,1,1]"
ATTENTION = "t = Transpose<perm=[0,1,3,2]>(x)  s = MatMul(x, t)  p = Softmax(s)  y = MatMul(p, x)"
BLOCK = f"a = Conv(x, w)  r = Relu(a)  d = Conv<group=192, {PADDED}>(r, v)  e = Relu(d)  y = Conv(e, u)"
CASES = {
    "dense": ("y = MatMul(x, w)", (128, 512), {"w": (512, 1024)}),
    "convolution": (f"y = Conv<strides=[2,2], {PADDED}>(x, w)", (1, 64, 56, 56), {"w": (128, 64, 3, 3)}),
    "winograd": (f"y = Conv<{PADDED}>(x, w)", (1, 64, 56, 56), {"w": (64, 64, 3, 3)}),
    "pointwise": ("y = Conv(x, w)", (1, 64, 28, 28), {"w": (128, 64, 1, 1)}),
    "direct": (f"y = Conv<{PADDED}>(x, w)", (1, 3, 160, 160), {"w": (64, 3, 3, 3)}),
    "depthwise": ("y = Conv<group=512, pads=[3,3,3,3]>(x, w)", (1, 512, 40, 40), {"w": (512, 1, 7, 7)}),
    "inverted": (BLOCK, (1, 32, 56, 56), {"w": (192, 32, 1, 1), "v": (192, 1, 3, 3), "u": (32, 192, 1, 1)}),
    "pool": (f"y = MaxPool<kernel_shape=[3,3], {PADDED}>(x)", (1, 128, 112, 112), {}),
    "rows": ("y = Softmax(x)", (1024, 1024), {}),
    "attention": (ATTENTION, (1, 2, 768, 32), {}),
}


@pytest.mark.parametrize("name", CASES)
def test_many_threads(name, monkeypatch):
    body, shape, weights = CASES[name]
    feeds, stages, schedule = {"x": normal(*shape) / 4}, [], plan.schedule
    model = build(body, feeds, {key: normal(*sizes) for key, sizes in weights.items()})
    (expected,) = run_peer(model, feeds)
    monkeypatch.setattr(plan, "schedule", lambda *given: stages.append(schedule(*given)) or stages[-1])
    for threads in (1, 3, 16, 64):
        session = gw.compile(model, threads=threads, shapes={"x": shape}, disable=["onednn"])
        assert_close(session.run(feeds)["y"], expected, 1e-4)
        assert any(name in kernel for kernel in kernels_of(session))
        largest = max((call for stage in stages[-1][0] for call, _ in stage.calls), key=lambda call: call.cycles)
        assert largest.tasks >= 0.75 * threads_worth_using(threads, largest.cycles) >= 0.75 * min(threads, 24)


@pytest.mark.parametrize("step", [(1, 3000, [3001]), (400, 0, [400])], ids=["token", "prompt"])
def test_a_decoders_attention(step):
    check(*grouped(step), KERNEL, threads=(1, 3, 16, 64))


def test_a_step_gets_the_threads_that_its_size_pays_for():
    assert [threads_worth_using(64, cycles) for cycles in (0, 1e3, 2e3, 128e3, 1e9)] == [1, 1, 2, 16, 64]
