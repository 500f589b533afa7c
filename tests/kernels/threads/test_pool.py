"""Each test that counts threads, forks or signals runs in a process of its own."""

import ctypes
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import graphweld as gw
from graphweld.kernels.kernel import Call
from graphweld.kernels.nodes import Node
from graphweld.kernels.store import Store
from graphweld.kernels.threads.cancelling import StopFlag
from graphweld.kernels.threads.pool import Pool
from graphweld.operators.op import Op
from graphweld.runtime.regions.members import Member, Role
from graphweld.runtime.regions.schedule import NativeStage
from graphweld.runtime.regions.table import NativeTable
from graphweld.runtime.regions.workspace import Workspace
from tests.runtime.models import assert_close, encoder, encoder_feeds
from tests.runtime.test_serving import run_script

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="uses fork, signals or /proc")
TASK = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.POINTER(ctypes.c_int64), ctypes.c_int64, ctypes.c_int64)
MEMBER = Member(Node("probe", Op("Probe", 1), (), ()), Role.NATIVE, None)


def run_stages(work, sizes, threads, cores=1):
    """`work(stage, task, scratch)` is the kernel, and each stage has one of `sizes` as its number of tasks."""
    function = TASK(lambda words, task, scratch: work(words[0], task, scratch) or 0)
    address = ctypes.cast(function, ctypes.c_void_p).value
    calls = [Call(address, [stage], [], tasks, 3e6, failure="got {status}") for stage, tasks in enumerate(sizes)]
    table = NativeTable([NativeStage([(call, MEMBER)], False) for call in calls], threads)
    workspace = Workspace(Pool(Store(threads), cores), threads)
    workspace.fit(table.needs._replace(slots=1))
    table.run(workspace)


@pytest.mark.parametrize("threads", [1, 3, 16, 64])
def test_each_task_runs_once_in_its_stage_with_scratch_of_its_own(threads):
    sizes, log = [1, 2, 100, 7, 1, 64, 65, 3] * 3, []

    def work(stage, task, scratch):
        log.append((stage, task, scratch, threading.get_ident()))
        time.sleep(1e-4)

    run_stages(work, sizes, threads)
    assert sorted(item[:2] for item in log) == [(at, task) for at, size in enumerate(sizes) for task in range(size)]
    assert [item[0] for item in log] == sorted(item[0] for item in log)
    assert len({(item[0], item[2]) for item in log}) == len({(item[0], *item[2:]) for item in log})


@pytest.mark.parametrize("threads", [3, 16, 64])
def test_all_threads_come(threads):
    meeting = threading.Barrier(threads, timeout=60)
    run_stages(lambda *_: None, [threads], threads)
    time.sleep(0.05)  # they are asleep now
    run_stages(lambda *_: meeting.wait() and 0, [threads], threads)
    assert not meeting.broken


@pytest.mark.parametrize("threads", [3, 16, 64])
def test_answers_do_not_depend_on_the_threads(threads):
    model, feeds = encoder(128), encoder_feeds(3, 100)
    session, expected = gw.compile(model, threads=threads), gw.compile(model, threads=1).run(feeds)
    for _ in range(10):
        assert_close(session.run(feeds), expected)


def test_callers_share_the_cores():
    """The first has all four cores until three more callers arrive."""
    arrived, stop, latest = threading.Barrier(4, timeout=60), threading.Event(), set()

    def first(stage, task, scratch):
        if (stage, task) == (0, 0):
            waiting.extend(callers.submit(run_stages, other, [8], 4) for _ in range(3))
            arrived.wait()
        elif stage:
            latest.add(threading.get_ident())
            time.sleep(1e-3)

    def other(stage, task, scratch):
        if not task:
            arrived.wait()
            stop.wait(60)

    with ThreadPoolExecutor(3) as callers:
        waiting = []
        run_stages(first, [8, 8, 8], 4)
        stop.set()
    assert [future.result() for future in waiting] == [None] * 3
    assert latest == {threading.get_ident()}


@pytest.mark.parametrize("threads", [1, 3])
def test_a_failure_or_the_flag_ends_a_run_after_its_stage(threads):
    flag, stages = StopFlag(), set()

    def work(stage, task, scratch):
        stages.add(stage)
        flag.raised = stage == 1

    with flag.watched(), pytest.raises(gw.GraphweldError, match="cancelled"):
        run_stages(work, [5] * 4, threads)
    assert stages == {0, 1}
    with pytest.raises(gw.GraphweldError, match=r"probe.*got 7"):
        run_stages(lambda stage, *_: stages.add(stage) or 7 * (stage == 2), [5] * 4, threads)
    assert stages == {0, 1, 2}


@linux_only
def test_a_run_finishes_without_its_workers():
    """A fork that bypasses Python's hooks leaves a pool whose workers never come."""
    run_script(
        """
        import ctypes
        session, feeds = gw.compile(encoder(128), threads=4), encoder_feeds(2, 96)
        expected = session.run(feeds)
        if not ctypes.PyDLL(None).fork():
            signal.alarm(240)
            threads = len(os.listdir("/proc/self/task"))  # an emulator has one of its own
            assert_close(session.run(feeds), expected)
            os._exit(len(os.listdir("/proc/self/task")) - threads)
        assert os.wait()[1] == 0
        """
    )


@linux_only
def test_ctrl_c_stops_one_long_region_and_exit_does_not_wait_for_a_daemon():
    run_script(
        """
        from graphweld.kernels.threads import pool
        from graphweld.runtime.regions import table
        table.BETWEEN_SIGNALS //= 64  # as the model is, so that an emulator can run it
        signal.signal(signal.SIGINT, signal.default_int_handler)
        layers = " ".join(f"p{n} = MatMul(x{n}, w) x{n + 1} = Tanh(p{n})" for n in range(40))
        text = f"g (float[n, 128] x0) => (float[n, 128] x40) {{ {layers} }}"
        session, feeds = gw.compile(parse(text, w=floats(128, 128) / 11), threads=2), {"x0": floats(128, 128)}
        expected = session.run(feeds)
        stretches, run = [], pool.Pool.run

        def counted(*arguments):
            stretches.append(arguments)
            if len(stretches) == 2:
                signal.raise_signal(signal.SIGINT)
            return run(*arguments)

        pool.Pool.run = counted
        try:
            session.run(feeds)
            raise SystemExit("it was not interrupted")
        except KeyboardInterrupt:
            assert stretches[1][4] < 30
        assert_close(session.run(feeds), expected)
        threading.Thread(target=lambda: [session.run(feeds) for _ in range(1000)], daemon=True).start()
        time.sleep(0.05)
        """
    )
