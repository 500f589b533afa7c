import json
import weakref
from pathlib import Path

import numpy as np
import onnx
import pytest

import graphweld as gw
from graphweld.quantization import ranges
from graphweld.quantization.statistics import ChannelStatistics, Histogram
from tests.peer import as_proto
from tests.quantization.models import error_of, mlp, range_of, residual_net, samples, transformer
from tests.small_models import normal


def histogram_of(values):
    histogram = Histogram(min(float(values.min()), 0.0), max(float(values.max()), 0.0))
    for part in np.array_split(values, 3):
        histogram.add(part)
    return histogram


def test_channel_statistics_add_up_over_shapes():
    parts, statistics = [normal(2, 5, 3), normal(0, 5, 3), normal(1, 5, 7) + 1], ChannelStatistics(axis=1)
    for part in parts:
        statistics.add(part)
    whole = np.concatenate([part.swapaxes(0, 1).reshape(5, -1) for part in parts], axis=1)
    got = [statistics.low, statistics.high, statistics.mean, statistics.variance]
    np.testing.assert_allclose(got, [whole.min(1), whole.max(1), whole.mean(1), whole.var(1)], atol=1e-6)


def test_percentiles_are_numpys():
    values = normal(100_000)
    np.testing.assert_allclose(ranges.percentile_range(histogram_of(values), 99), np.percentile(values, [1, 99]), 0.01)


def test_entropy_drops_an_outlier_and_keeps_a_flat_range():
    low, high = ranges.entropy_range(histogram_of(np.append(np.maximum(normal(100_000), 0), np.float32(40))))
    assert low == 0 and 2.5 < high < 10
    flat = np.linspace(-1, 1, 100_000, dtype=np.float32)
    assert ranges.entropy_range(histogram_of(flat)) == pytest.approx((-1, 1), abs=0.01)


def test_least_squares_beats_the_extremes_on_long_tails():
    values = np.random.default_rng(0).laplace(size=1_000_000).astype(np.float32)

    def squared_error(low, high):
        step = (high - low) / 255
        return np.mean((np.clip(np.rint(values / step) * step, low, high) - values) ** 2)

    assert squared_error(*ranges.least_squares_range(histogram_of(values))) < 0.9 * squared_error(-14, 14)


@pytest.mark.parametrize("method", ["minmax", "mse", "entropy", "percentile"])
def test_every_method_takes_samples_of_different_shapes(method):
    feeds = [{"x": normal(batch, 3, size, size)} for batch, size in [(1, 8), (3, 12), (2, 16)]]
    assert error_of(gw.quantize(residual_net(), feeds, method=method), residual_net(), feeds[1]) < 0.03


def test_minmax_covers_every_sample():
    feeds = [{"x": np.full((1, 16), number, np.float32)} for number in (1, -2.0, 8.0, 3)]
    quantized = gw.quantize(mlp(), feeds, method="minmax", smoothing=False)
    assert range_of(quantized, "first") == pytest.approx((-2, 8), abs=0.02)


def test_a_collector_is_told_the_tensors_and_chooses_their_ranges():
    class Fixed:
        def start(self, names):
            self.names, self.seen = names, set()

        def collect(self, name, operator, array):
            self.seen.add((name, operator, array.shape))

        def ranges(self):
            return dict.fromkeys(self.names, (-1.0, 4.1))

    collector = Fixed()
    assert range_of(gw.quantize(mlp(), samples(mlp), method=collector), "y") == pytest.approx((-1, 4.1))
    assert collector.seen == {("x", "Input", (16, 16)), ("hidden", "Relu", (16, 32))}
    collector.ranges = lambda: {"x": (0, 1), "hidden": (0, np.inf)}
    with pytest.raises(gw.GraphweldError, match="no usable range for tensor 'hidden'"):
        gw.quantize(mlp(), samples(mlp), method=collector)


def test_samples_are_streamed():
    class Fresh:
        def __init__(self):
            self.made, self.most_alive = [], 0

        def __iter__(self):
            for seed in range(30):
                self.most_alive = max(self.most_alive, sum(made() is not None for made in self.made))
                (feeds,) = samples(mlp, 1, seed)
                self.made.append(weakref.ref(feeds["x"]))
                yield feeds

    source, reports = Fresh(), []
    gw.quantize(mlp(), source, method="entropy", progress=lambda *report: reports.append(report))
    assert source.most_alive <= 3
    assert ("measuring channels", 1, None) in reports and ("choosing ranges", 30, 30) in reports


def test_a_generator_gives_what_a_list_does():
    from_list, from_generator = (
        gw.quantize(mlp(), feeds, method="mse") for feeds in (samples(mlp), iter(samples(mlp)))
    )
    assert as_proto(from_generator) == as_proto(from_list)


@pytest.mark.parametrize(
    ("feeds", "message"),
    [
        ([], "calibration data is empty"),
        (iter([]), "calibration data is empty"),
        ([{"x": normal(0, 16)}], "calibration data is empty"),
        ("data.npz", "must be dicts of input name to array"),
        ([normal(2, 16)], "sample 0 is a ndarray"),
        ([{"x": normal(2, 16)}, {"input": normal(2, 16)}], "sample 1.*'input'"),
        ([{"x": normal(2, 15)}], "sample 0.*'x'"),
        ([{"x": normal(2, 16) * np.nan}], "sample 0: input 'x' holds NaN"),
        ([{"x": normal(2, 16) * np.inf}], "sample 0: tensor 'x' holds NaN or infinity"),
    ],
)
def test_bad_data(feeds, message):
    with pytest.raises(gw.GraphweldError, match=message):
        gw.quantize(mlp(), feeds)


@pytest.mark.parametrize("make", [residual_net, transformer])
def test_a_saved_table_gives_the_same_model(make, tmp_path):
    first = gw.quantize(make(), samples(make, 2), save_calibration=tmp_path / "table.json")
    assert as_proto(gw.quantize(make(), calibration=tmp_path / "table.json")).graph == as_proto(first).graph


def test_tables_that_do_not_fit(tmp_path):
    path = tmp_path / "table.json"
    gw.quantize(mlp(), samples(mlp, 1), exclude=["Gemm"], save_calibration=path)
    good = json.loads(path.read_text())

    def refused(stored, message, model=None):
        path.write_text(stored if isinstance(stored, str) else json.dumps(stored))
        with pytest.raises(gw.GraphweldError, match=message):
            gw.quantize(model or mlp(), calibration=path)

    refused(good, "lacks tensor 'hidden'")
    refused(good, "table.json was calibrated for another model", mlp(w1=normal(16, 32)))
    refused(good | {"version": 3}, "version 3")
    refused(good | {"tensors": {"x": {"range": [1, 0]}}}, "damaged")
    refused(good | {"tensors": {"x": {"range": [0, 1], "divisors": [1, 2]}}}, "has 16 channels")
    refused(json.dumps(good)[:50], "not a calibration table")
    with pytest.raises(gw.GraphweldError, match=r"cannot read .*missing\.json"):
        gw.quantize(mlp(), calibration=tmp_path / "missing.json")


def change_one_weight(model):
    array = onnx.numpy_helper.to_array(model.graph.initializer[0]).copy()
    array[0, 1] *= 1.01
    model.graph.initializer[0].CopyFrom(onnx.numpy_helper.from_array(array, "w1"))


@pytest.mark.parametrize(
    "change",
    [
        change_one_weight,
        lambda model: model.CopyFrom(mlp(b1=normal(32) + 1)),
        lambda model: setattr(model.graph.node[2], "op_type", "Tanh"),
        lambda model: model.graph.node[3].attribute.append(onnx.helper.make_attribute("alpha", 2.0)),
        lambda model: model.graph.node[2].input.__setitem__(0, "first"),
    ],
    ids=["weight", "bias", "operator", "attribute", "wiring"],
)
def test_a_table_is_refused_when_anything_that_decides_the_activations_differs(tmp_path, change):
    gw.quantize(model := mlp(), samples(mlp, 1), save_calibration=tmp_path / "table.json")
    change(model)
    with pytest.raises(gw.GraphweldError, match="another model"):
        gw.quantize(model, calibration=tmp_path / "table.json")


def test_a_table_fits_its_model_however_that_is_stored_or_labelled(tmp_path):
    first = gw.quantize(model := mlp(), samples(mlp, 1), save_calibration=tmp_path / "table.json")
    model.doc_string, model.graph.node[0].name = "new", "renamed"
    onnx.save(model, tmp_path / "m.onnx", save_as_external_data=True, size_threshold=0)
    second = gw.quantize(gw.load(tmp_path / "m.onnx", shapes={"x": (2, 16)}), calibration=tmp_path / "table.json")
    feeds = {"x": normal(2, 16)}
    np.testing.assert_allclose(gw.compile(second).run(feeds)["y"], gw.compile(first).run(feeds)["y"], atol=1e-5)


def test_a_table_of_version_1_opens_and_is_not_passed_off_as_a_newer_one(tmp_path):
    """Never write this fixture again: users have such files."""
    path = Path(__file__).with_name("table-version-1.json")
    quantized = gw.quantize(mlp(), calibration=path, save_calibration=tmp_path / "again.json")
    assert error_of(mlp(), quantized, samples(mlp, 2)[0]) < 0.01
    assert json.loads((tmp_path / "again.json").read_text()) == json.loads(path.read_text())
    with pytest.raises(gw.GraphweldError, match="another model"):
        gw.quantize(mlp(w1=normal(16, 32)), calibration=path)
