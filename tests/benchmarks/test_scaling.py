import numpy as np
import onnx
import pytest

import graphweld as gw
from tests.benchmarks.test_suite import classifier
from tests.runtime.models import assert_close, encoder, encoder_feeds


@pytest.mark.parametrize(
    ("after", "afresh", "threads", "barrier", "expected"),
    [
        ([1, 2, 3], [9, 9, 9], 1, 5, 6),
        ([1] * 8, [1] * 8, 4, 0, 2),
        ([1] * 8, [3] * 8, 4, 0, 4),  # each thread fills its own scratch
        ([4, 1, 1, 1], [4, 1, 1, 1], 2, 0, 4),  # the worker takes the caller's second task
        ([1] * 4, [1] * 4, 4, 0.25, 1.75),
    ],
)
def test_replay(after, afresh, threads, barrier, expected):
    from simulation import TimedStage, replay

    assert replay(TimedStage("", threads, np.array(after), np.array(afresh)), barrier) == pytest.approx(expected)


def test_a_recorded_run_does_all_the_work():
    from simulation import record

    session, feeds, results = gw.compile(encoder(128), threads=16), encoder_feeds(3, 100), []
    stages = record(lambda: results.append(session.run(feeds)), 16).stages
    assert max(stage.threads for stage in stages) == 16
    assert_close(results[0], session.run(feeds))


def test_figures_are_labelled_as_simulated(tmp_path, capsys):
    import scaling

    onnx.save(classifier(), tmp_path / "sst2.onnx")
    scaling.main(["sst2-16x128", "--models", str(tmp_path), "--threads", "8", "--rounds", "1", "--kernels"])
    assert "| workload | 1 thread | 8, simulated |" in capsys.readouterr().out
