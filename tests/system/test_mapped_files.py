"""Writes into the files that sessions use."""

import contextlib
import gc
import mmap
import os
import shutil
import signal
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import onnx
import pytest

import graphweld as gw
from graphweld.formats.onnx import reader, storage
from graphweld.runtime.engine import Engine
from graphweld.system import mapped_files
from tests.runtime.models import floats, parse

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux has leases")

FEEDS = {"i": np.array([1, 200])}


def model(seed):
    text = "g (int64[n] i, float[64] b) => (float[n, 64] y) { r = Gather(t, i) p = MatMul(r, w) y = Add(p, b) }"
    return parse(text, t=floats(256, 64, seed=seed), w=floats(64, 64, seed=seed), b=np.zeros(64, "f4"))


def assert_first_model(outputs, bias=0):
    expected = floats(256, 64, seed=1)[FEEDS["i"]] @ floats(64, 64, seed=1) + bias
    np.testing.assert_allclose(outputs["y"], expected, atol=1e-4)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(storage, "SMALLEST_MAPPED_FILE", 1)
    monkeypatch.setattr(reader, "SMALLEST_MAPPED_FILE", 1)
    monkeypatch.setattr(mapped_files, "_SECONDS_TO_FINISH", 0.05)


@pytest.fixture(params=["lease", "no lease"])
def leases(request, monkeypatch):
    class Refused:
        def __init__(self, *arguments):
            raise PermissionError

    if request.param == "no lease":
        monkeypatch.setattr(mapped_files, "Lease", Refused)


@pytest.fixture
def compiled():
    gw.compile(model(1)).save("m.gweld")
    return gw.compile("m.gweld")


def zero_the_end(path):
    """Keeps the size and the times."""
    before = os.stat(path)
    with open(path, "r+b") as file:
        file.seek(before.st_size // 3)
        file.write(bytes(before.st_size - before.st_size // 3))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def write_through_a_mapping(path):
    with open(path, "r+b") as file, mmap.mmap(file.fileno(), 0) as mapping:
        mapping[-4096:] = b"\1" * 4096


def cut(path):
    os.truncate(path, 0)


def copy_over_from_another_process(path):
    subprocess.run(["cp", __file__, path], check=True)


def rename_over(path):
    os.replace(shutil.copy(__file__, "other"), path)


WRITES = [zero_the_end, write_through_a_mapping, cut, copy_over_from_another_process]
HARMLESS = [os.unlink, rename_over, lambda path: os.chmod(path, 0o400), lambda path: os.link(path, "link")]


def during_the_next_run(monkeypatch, action):
    run, pending = Engine.run, [action]

    def interrupted(engine, feeds):
        if pending:
            pending.pop()()
        return run(engine, feeds)

    monkeypatch.setattr(Engine, "run", interrupted)


@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize("file", ["m.onnx", "weights"])
def test_a_write_into_an_onnx_file_changes_nothing(leases, write, file):
    onnx.save(model(1), "m.onnx", save_as_external_data=file == "weights", location="weights")
    session, loaded = gw.compile("m.onnx"), gw.load("m.onnx")
    write(file)
    assert_first_model(session.run(FEEDS))
    assert_first_model(session.run(FEEDS | {"b": np.ones(64, "f4")}), bias=1)
    session.save("m.gweld")
    assert_first_model(gw.compile("m.gweld").run(FEEDS))
    assert_first_model(gw.compile(loaded).run(FEEDS))


def test_a_large_onnx_file_is_mapped_and_let_go_of():
    onnx.save(model(1), "m.onnx")
    session = gw.compile("m.onnx")
    assert [file.path for file in session._open.files] == ["m.onnx"]
    session.close()
    gc.collect()
    os.close(os.open("m.onnx", os.O_WRONLY | os.O_NONBLOCK))  # a lease would refuse this


def test_a_lease_that_ran_out_stops_the_session():
    onnx.save(model(1), "m.onnx")
    session = gw.compile(loaded := gw.load("m.onnx"))
    session._open.files[0]._lease.release()  # as the system does to a process that is stopped for too long
    zero_the_end("m.onnx")
    for work in (lambda: session.run(FEEDS), lambda: gw.save(loaded, "new.onnx"), lambda: gw.partition(loaded)):
        with pytest.raises(gw.GraphweldError, match="written into"):
            work()


@pytest.mark.parametrize("write", WRITES)
def test_a_compiled_file_is_refused_until_it_has_its_bytes_again(leases, compiled, write):
    shutil.copy("m.gweld", "copy")
    write("m.gweld")
    for work in (lambda: compiled.run(FEEDS), lambda: compiled.save("new.gweld")):
        with pytest.raises(gw.GraphweldError, match=r"m\.gweld was written into"):
            work()
    assert not os.path.exists("new.gweld")
    shutil.copy("copy", "m.gweld")
    assert_first_model(compiled.run(FEEDS))


def test_a_write_during_a_run_is_noticed(leases, compiled, monkeypatch):
    during_the_next_run(monkeypatch, lambda: zero_the_end("m.gweld"))
    with pytest.raises(gw.GraphweldError, match="written into"):
        compiled.run(FEEDS)


CUT_DURING_A_RUN = """
import mmap, os, sys
import graphweld as gw
from graphweld.runtime.engine import Engine
from graphweld.system import mapped_files

class Refused:
    def __init__(self, *arguments):
        raise PermissionError

mapped_files._SECONDS_TO_FINISH = 0.05
if sys.argv[1] == "no lease":
    mapped_files.Lease = Refused
session, run = gw.compile("m.gweld"), Engine.run
Engine.run = lambda *arguments: os.truncate("m.gweld", 0) or run(*arguments)
try:
    session.run({"i": [1, 200]})
except gw.GraphweldError as error:
    print(error, flush=True)
with open("other", "w+b") as file:
    file.truncate(4096)
    other = mmap.mmap(file.fileno(), 0)
    file.truncate(0)
    other[0]
"""


@pytest.mark.parametrize("lease", ["lease", "no lease"])
def test_cutting_a_compiled_file_during_a_run_is_an_error_and_other_faults_stay_fatal(lease):
    gw.compile(model(1)).save("m.gweld")
    done = subprocess.run([sys.executable, "-c", CUT_DURING_A_RUN, lease], capture_output=True, text=True, timeout=120)
    assert "m.gweld was written into" in done.stdout, done.stderr
    assert done.returncode == -signal.SIGBUS


@pytest.mark.parametrize("action", HARMLESS)
def test_what_leaves_the_bytes_alone_is_harmless_even_during_a_run(leases, compiled, monkeypatch, action):
    during_the_next_run(monkeypatch, lambda: action("m.gweld"))
    assert_first_model(compiled.run(FEEDS))
    assert_first_model(compiled.run(FEEDS))


@pytest.mark.parametrize("name", ["m.onnx", "m.gweld"])
def test_a_writable_mapping_from_before_the_session(name):
    onnx.save(model(1), "m.onnx")
    gw.compile(model(1)).save("m.gweld")
    with open(name, "r+b") as file, mmap.mmap(file.fileno(), 0) as mapping:
        mapping[:] = mapping[:]  # its pages are now dirty, so later writes move no time
        session = gw.compile(name)
        mapping[:] = bytes(len(mapping))
        with contextlib.suppress(gw.GraphweldError) if name == "m.gweld" else contextlib.nullcontext():
            assert_first_model(session.run(FEEDS))


def test_threads_that_run_while_the_file_is_rewritten(compiled):
    content, answers, done = Path("m.gweld").read_bytes(), [], threading.Event()

    def serve():
        while not done.is_set():
            with contextlib.suppress(gw.GraphweldError):
                answers.append(compiled.run(FEEDS))

    threads = [threading.Thread(target=serve) for _ in range(2)]
    for thread in threads:
        thread.start()
    for _ in range(5):
        cut("m.gweld")
        Path("m.gweld").write_bytes(content)
    done.set()
    for thread in threads:
        thread.join()
    for outputs in [*answers, compiled.run(FEEDS)]:
        assert_first_model(outputs)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_keeps_its_own_weights():
    onnx.save(model(1), "m.onnx")
    session = gw.compile("m.onnx", threads=1)
    session.run(FEEDS)
    wait, go = os.pipe()
    if not (child := os.fork()):
        try:
            os.read(wait, 1)
            assert_first_model(session.run(FEEDS))
            os._exit(0)
        finally:
            os._exit(1)
    cut("m.onnx")
    os.write(go, b"!")
    assert os.waitpid(child, 0)[1] == 0
    assert_first_model(session.run(FEEDS))
