import json
from xml.etree import ElementTree

import numpy as np
import onnx
import onnxruntime
import pytest

import graphweld as gw
from tests.small_models import normal, parse


def classifier():
    return parse(
        "g (int64[b, s] ids, int64[b, s] mask) => (float[b, s, 4] y) { rows = Gather(table, ids) y = MatMul(rows, w) }",
        table=normal(50, 8),
        w=normal(8, 4),
    )


def test_the_suite_stores_resumes_and_draws(tmp_path, monkeypatch):
    import suite

    onnx.save(classifier(), tmp_path / "sst2.onnx")
    monkeypatch.chdir(tmp_path)
    words = ["sst2", "--models", ".", "--against", "onnxruntime", "--seconds", "0", "--json", "results.json"]
    suite.main(words)
    results = json.loads((tmp_path / "results.json").read_text())
    (result,) = results["workloads"].values()
    assert result["agrees"]
    assert result["gigaflops"] == pytest.approx(2 * 16 * 128 * 8 * 4 / 1e9)
    assert results["geometric_mean"] == pytest.approx(result["engines"]["onnxruntime"]["ratio"])

    (tmp_path / "sst2.onnx").write_text("must not be read again")
    suite.main([*words, "--resume", "--markdown", "table.md", "--chart", "chart.svg"])
    assert f"**{result['ratio']:.2f}x**" in (tmp_path / "table.md").read_text()
    assert "sst2-16x128" in ElementTree.parse(tmp_path / "chart.svg").getroot().itertext()


def test_beside_busy_processes_means_are_compared(tmp_path, monkeypatch):
    import suite

    onnx.save(classifier(), tmp_path / "sst2.onnx")
    monkeypatch.chdir(tmp_path)
    suite.main(["sst2", "--models", ".", "--against", "onnxruntime", "--seconds", "0", "--busy", "1", "--json", "out"])
    (result,) = json.loads((tmp_path / "out").read_text())["workloads"].values()
    ours, theirs = (engine["mean_ms"] for engine in result["engines"].values())
    assert result["ratio"] == pytest.approx(theirs / ours)


def test_padded_lengths_are_spread_evenly():
    from workloads import WORKLOADS

    feeds = WORKLOADS["sst2-16x128"].feeds(gw.load(classifier()))
    assert feeds["mask"].sum(1).tolist() == list(range(8, 129, 8))


@pytest.mark.parametrize(("name", "settings"), [("filtered_layers", {"depth": 2}), ("recommender", {"towers": 3})])
def test_the_generated_models_agree_with_onnxruntime(name, settings):
    import small_models

    model, feeds = getattr(small_models, name)(**settings)
    (expected,) = onnxruntime.InferenceSession(model.SerializeToString()).run(None, feeds)
    (actual,) = gw.compile(model).run(feeds).values()
    np.testing.assert_allclose(actual, expected, atol=1e-4)
