import contextlib
import os
import sys

import onnx
import pytest

import graphweld as gw
from graphweld.formats.arrays import write_arrays
from graphweld.report import race as racing
from graphweld.report.race import Entrant, race
from graphweld.report.race.process import Process
from tests.small_models import normal, parse


def entrant(folder, operator):
    onnx.save(parse(f"g (float[4] x) => (float[4] y) {{ y = {operator}(x) }}"), path := f"{folder}/{operator}.onnx")
    return Entrant(operator, "onnxruntime", path, {"threads": 2})


def test_the_ratio_is_the_median_over_rounds():
    """The machine slows down, and in one round only our turn is disturbed."""
    assert racing._ratio(theirs=[[2], [20], [2], [8]], ours=[[1], [10], [50], [4]])["ratio"] == 2


def test_differing_outputs_are_measured(tmp_path):
    results = race([entrant(tmp_path, "Identity"), entrant(tmp_path, "Neg")], [{"x": normal(4)}], 0, rounds=2)
    assert results["Neg"]["max_relative_difference"] == 2
    assert results["Neg"]["rounds"] == 2


def test_a_failure_names_the_entrant(tmp_path):
    with pytest.raises(gw.GraphweldError, match="Nonsense failed"):
        race([entrant(tmp_path, "Nonsense")], [{"x": normal(4)}], 0)


@pytest.mark.skipif(sys.platform == "win32", reason="has no signal that pauses a process")
def test_an_idle_engine_is_paused_and_its_death_is_reported(tmp_path):
    write_arrays(feeds := f"{tmp_path}/in.npz", {"x": normal(4)})
    model = entrant(tmp_path, "Neg").model
    with contextlib.closing(Process("peer", {})) as process:
        process.send(
            engine="onnxruntime", model=model, settings={"threads": 2}, feeds=[feeds], outputs=[feeds], imports=[]
        )
        process.receive()
        assert os.WIFSTOPPED(os.waitpid(process._child.pid, os.WUNTRACED)[1])
        process._child.kill()
        process.send(seconds=0)
        with pytest.raises(gw.GraphweldError, match="peer crashed"):
            process.receive()
