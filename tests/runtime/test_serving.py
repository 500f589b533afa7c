"""What a server does to a session. Tests that fork, signal or measure the process run in one of their own."""

import ctypes
import ctypes.util
import platform
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import graphweld as gw
from tests.peer import peer_session
from tests.runtime.models import assert_close, convolutional, encoder, encoder_feeds, floats

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="uses fork, signals or /proc")

PREAMBLE = """
import faulthandler, os, signal, threading, time
import numpy as np
import graphweld as gw
from tests.runtime.models import assert_close, encoder, encoder_feeds, floats, parse

def resident():
    return int(open("/proc/self/statm").read().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 2**20
"""


def run_script(script, preamble=PREAMBLE):
    command = [sys.executable, "-c", preamble + textwrap.dedent(script)]
    result = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stderr


@pytest.fixture
def eager_switching():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(interval)


def test_eight_threads_with_mixed_shapes_and_sessions(eager_switching):
    rng = np.random.default_rng(0)
    text = [encoder_feeds(*rng.integers(1, [4, 90]), seed) for seed in range(12)]
    images = [{"image": floats(1, 3, *rng.integers(4, 40, 2))} for _ in range(6)]
    jobs = []
    for model, samples in ((encoder(64), text), (convolutional(), images)):
        oracle = peer_session(model)
        for session in (gw.compile(model, threads=threads) for threads in (1, 2, 3)):
            jobs += [(session, feeds, oracle.run(None, feeds)) for feeds in samples]

    def check(index):
        session, feeds, expected = jobs[index]
        assert_close(list(session.run(feeds).values()), expected)

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(check, rng.permutation(np.arange(len(jobs)).repeat(4))))


def test_closing_under_load_gives_answers_or_a_refusal(eager_switching):
    session, feeds = gw.compile(encoder(64), threads=2), encoder_feeds(2, 64)
    expected = session.run(feeds)

    def serve(index):
        if index == 40:
            session.close()
        try:
            assert_close(session.run(feeds), expected)
        except gw.GraphweldError as error:
            return str(error)
        return "answered"

    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(serve, range(80))) == {"answered", "the session is closed"}


@linux_only
def test_a_forked_child_runs_and_compiles_while_the_parent_is_busy():
    run_script(
        """
        model = encoder(128)
        session, feeds = gw.compile(model, threads=2), encoder_feeds(2, 96)
        expected, stop = session.run(feeds), threading.Event()

        def serve():
            while not stop.is_set():
                session.run(encoder_feeds(1, np.random.randint(1, 200)))

        def build():
            while not stop.is_set():
                gw.compile(model, threads=2).run(feeds)

        def fork_and_check():
            child = os.fork()
            if child == 0:
                faulthandler.register(signal.SIGALRM, all_threads=False, chain=True)
                signal.alarm(60)
                assert_close(session.run(feeds), expected)
                half = session.run({name: array[:1] for name, array in feeds.items()})
                assert_close(half["hidden"], expected["hidden"][:1])
                assert_close(gw.compile(model, threads=2).run(feeds), expected)
                os._exit(0)
            assert os.waitpid(child, 0)[1] == 0
            assert_close(session.run(feeds), expected)

        fork_and_check()
        threads = [threading.Thread(target=work, daemon=True) for work in (serve, build)]
        [thread.start() for thread in threads]
        for _ in range(6):
            fork_and_check()
        stop.set()
        [thread.join() for thread in threads]
        """
    )


@linux_only
def test_ctrl_c_ends_an_endless_loop_and_a_stream_of_runs():
    run_script(
        """
        signal.signal(signal.SIGINT, signal.default_int_handler)
        loop = gw.compile(parse('''g (int64 trips, float[64, 64] x) => (float[64, 64] y) {
            y = Loop<body = step (int64 i, bool go, float[64, 64] h) => (bool on, float[64, 64] next) {
                on = Identity(go) p = MatMul(h, w) next = Tanh(p)
            }>(trips, "", x)
        }''', w=floats(64, 64)), threads=2)
        text = gw.compile(encoder(128), threads=2)

        def forever():
            while True:
                text.run(encoder_feeds(2, np.random.randint(1, 200)))

        cases = [(loop, {"trips": 2, "x": floats(64, 64)}, lambda: loop.run({"trips": 2**62, "x": floats(64, 64)}))]
        cases += [(text, encoder_feeds(2, 96), forever)] * 5
        for session, feeds, work in cases:
            expected = session.run(feeds)
            try:
                threading.Timer(0.05, os.kill, (os.getpid(), signal.SIGINT)).start()
                work()
                raise SystemExit("it was not interrupted")
            except KeyboardInterrupt:
                assert_close(session.run(feeds), expected)
        """
    )


@linux_only
def test_an_idle_session_uses_no_core_and_memory_is_bounded():
    run_script(
        """
        session = gw.compile(encoder(128), threads=2)
        session.run(encoder_feeds(4, 128))
        time.sleep(0.1)
        before = time.process_time()
        time.sleep(0.5)
        assert time.process_time() - before < 0.02 * 0.5

        before = resident()
        for length in range(1, 251):
            for batch in (1, 2):
                session.run(encoder_feeds(batch, length))
        assert resident() - before < 200

        wide = "g (float[n, 4096] x) => (float[n, 4096] y) { y = MatMul(x, w) }"
        session = gw.compile(parse(wide, w=np.full((4096, 4096), 0.1, np.float32)))
        session.run({"x": floats(1, 4096)})
        before = resident()
        session.close()
        assert before - resident() > 120, "the 64 MB of weights, or their packed copy, were kept"
        """
    )


def test_denormals_survive_in_the_caller():
    session = gw.compile(encoder(), threads=2)
    session.run(encoder_feeds(2, 64))
    with pytest.raises(gw.GraphweldError):
        session.run({"ids": [[99]], "mask": [[0]]})
    tiny = np.full(64, 1, np.int32).view(np.float32)
    assert ((tiny + tiny).view(np.int32) == 2).all()


@pytest.mark.skipif(sys.platform != "linux" or platform.machine() != "x86_64", reason="the constant is x86's")
def test_the_callers_rounding_mode_is_kept():
    maths, upward = ctypes.CDLL(ctypes.util.find_library("m")), 0x800
    session = gw.compile(encoder(), threads=2)
    session.run(encoder_feeds(2, 64))
    maths.fesetround(upward)
    try:
        session.run(encoder_feeds(2, 64))
        total = np.float32(1) + np.float32(1e-20)
    finally:
        maths.fesetround(0)
    assert total > 1


@pytest.mark.parametrize("cache", ["damaged", "not a folder"])
def test_a_bad_kernel_cache_is_only_a_miss(tmp_path, monkeypatch, cache):
    script = """
        x, w = floats(3, 8), floats(8, 8)
        session = gw.compile(parse("g (float[n, 8] x) => (float[n, 8] y) { p = MatMul(x, w) y = Tanh(p) }", w=w))
        assert_close(session.run({"x": x})["y"], np.tanh(x @ w))
    """
    monkeypatch.setenv("GRAPHWELD_CACHE", str(tmp_path / "cache"))
    if cache == "damaged":
        run_script(script)
        files = [path for path in tmp_path.rglob("*") if path.is_file()]
        assert files
        for number, path in enumerate(files):
            data = path.read_bytes()
            middle = len(data) // 2
            path.write_bytes(data[:middle] if number % 2 else data[:middle] + b"\xcc" * 64 + data[middle + 64 :])
    else:
        (tmp_path / "cache").touch()
    run_script(script)
