"""Sharing a process with another user of GNU OpenMP, such as PyTorch."""

import pytest

import graphweld as gw
from tests.runtime.models import encoder
from tests.runtime.test_serving import run_script

CHECK_ONEDNN = """
import os, signal
os.environ["GRAPHWELD_PREFER"] = "onednn"

def check():
    import graphweld as gw
    from tests.runtime.models import assert_close, floats, parse
    x, w = floats(300, 256), floats(256, 256)
    session = gw.compile(parse("g (float[n, 256] x) => (float[n, 256] y) { y = MatMul(x, w) }", w=w), threads=2)
    assert session.placement()[0].tier == "onednn"
    assert_close(session.run({"x": x})["y"] / 16, x @ w / 16)
    return gw

def use_openmp():
    import ctypes
    ctypes.CDLL("libgomp.so.1").GOMP_parallel(ctypes.CDLL(None).getpid, None, 2, 0)

def in_child(*steps):
    if not os.fork():
        signal.alarm(60)
        for step in steps:
            step()
        os._exit(0)
    assert os.wait()[1] == 0
"""


@pytest.mark.parametrize(
    "script",
    [
        "use_openmp(); in_child(check, lambda: in_child(check))",
        "check(); use_openmp(); in_child(check, use_openmp); check()",
    ],
    ids=["before the import", "after a run"],
)
def test_a_fork_after_openmp_has_started_threads(onednn, script):
    run_script(CHECK_ONEDNN + script, preamble="")


@pytest.mark.parametrize("first", ["", "use_openmp()"], ids=["loaded by graphweld", "loaded before"])
def test_openmp_binding_narrows_neither_sessions_nor_workers(onednn, monkeypatch, first):
    monkeypatch.setenv("OMP_PROC_BIND", "true")
    script = f"""
cpus = os.sched_getaffinity(0)
{first}
gw = check()
from tests.runtime.models import encoder, encoder_feeds
assert gw.compile(encoder()).threads == {gw.compile(encoder()).threads}
before = set(os.listdir("/proc/self/task"))
gw.compile(encoder(128), threads=5, disable=["onednn"]).run(encoder_feeds(2, 96))
workers = set(os.listdir("/proc/self/task")) - before
assert len(workers) >= 3 and all(os.sched_getaffinity(int(worker)) == cpus for worker in workers)
"""
    run_script(CHECK_ONEDNN + script, preamble="")
