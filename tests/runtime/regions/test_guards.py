"""Plants faults in a kernel, for the guard mode to find."""

import multiprocessing
import resource
import signal

import numpy as np
import pytest

import graphweld as gw
from graphweld.kernels.arguments import Arguments, Input, Integer, Output
from graphweld.kernels.language import Pointer
from graphweld.kernels.spatial.local_response import LocalResponse
from graphweld.kernels.tensors import Tensor
from tests.kernels.support import build

BYTES = 44
SIZES = {"x": BYTES, "y": BYTES, "weights": BYTES, "scratch": BYTES, "arguments": 4 * 8}


class Job(Arguments):
    x: Input
    y: Output
    weights: Input
    offset: Integer


def touch_a_byte(code, place, writes):
    address, _, scratch = code.parameters(3)
    job = code.read(Job, address)
    others = {"scratch": Pointer.at(scratch), "arguments": Pointer.at(address)}
    pointer = others[place] if place in others else getattr(job, place)
    if writes:
        pointer[job.offset] = 7
    else:
        job.y[0] = pointer[job.offset]


def write_the_task(code):
    job, task, _ = code.task(Job)
    job.y[0] = task.to(job.y.element)


@pytest.fixture
def planted(monkeypatch, tmp_path):
    """Gives a function that runs a model whose only kernel is the routine."""
    monkeypatch.setenv("GRAPHWELD_GUARD", "1")
    monkeypatch.setenv("GRAPHWELD_CACHE", str(tmp_path))

    def prepare(*routine, offset=0, tasks=1, channels=BYTES // 4):
        def plan(self, planner):
            x, weights = planner.tensor(self._data), Tensor.of_constant(np.zeros(BYTES, np.uint8))
            y = planner.allocate(x.shape, x.dtype)
            job = Job(x=x, y=y.narrowed(1, 0, channels), weights=weights, offset=offset)
            planner.call(job.call(self.routine, cycles=1, tasks=tasks, scratch=BYTES))
            return {self._output: y}

        def initialize(self, node, store):
            self._data, self._output, self.routine = node.inputs[0], node.outputs[0], store.routine(*routine)

        monkeypatch.setattr(LocalResponse, "__init__", initialize)
        monkeypatch.setattr(LocalResponse, "plan", plan)
        feeds = {"x": np.ones((1, BYTES // 4, 1), np.float32)}
        session = gw.compile(build("y = LRN<size=1>(x)", feeds), threads=1)
        return lambda: session.run(feeds)

    return prepare


def exit_code(run):
    def quietly():
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        signal.signal(signal.SIGSEGV, signal.SIG_DFL)
        signal.signal(signal.SIGBUS, signal.SIG_DFL)
        run()

    child = multiprocessing.get_context("fork").Process(target=quietly)
    child.start()
    child.join()
    return child.exitcode


def crashes(run):
    return exit_code(run) in (-signal.SIGSEGV, -signal.SIGBUS)


@pytest.mark.parametrize(
    ("place", "writes"), [("x", False), ("weights", False), ("arguments", False), ("y", True), ("scratch", True)]
)
def test_one_byte_beyond_either_end_crashes(planted, place, writes):
    assert exit_code(planted(touch_a_byte, place, writes, offset=SIZES[place] - 1)) == 0
    assert crashes(planted(touch_a_byte, place, writes, offset=SIZES[place]))
    assert crashes(planted(touch_a_byte, place, writes, offset=-1))


def test_a_write_to_an_input_crashes(planted):
    assert crashes(planted(touch_a_byte, "x", True))


def test_a_write_beside_the_output_fails(planted, monkeypatch, capfd):
    def zeros(_, shape, dtype):
        array = np.zeros(shape, dtype)
        return array, array.ctypes.data

    monkeypatch.setattr("graphweld.runtime.regions.outputs.Outputs.take", zeros)
    with pytest.raises(gw.GraphweldError, match="its kernel failed"):
        planted(touch_a_byte, "y", True, offset=8, channels=2)()
    assert "byte 8 of a buffer was written" in capfd.readouterr().err


@pytest.mark.parametrize("routine", [(write_the_task,), (touch_a_byte, "scratch", False)])
def test_a_race_or_unset_scratch_fails(planted, capfd, routine):
    with pytest.raises(gw.GraphweldError, match="its kernel failed"):
        planted(*routine, offset=20, tasks=2)()
    assert "depends on the order of the tasks" in capfd.readouterr().err
