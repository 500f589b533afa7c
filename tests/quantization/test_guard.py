import numpy as np
import pytest

import graphweld as gw
from graphweld.quantization.guard import cosine_loss
from graphweld.quantization.record import read_record
from tests.quantization.models import dequantized, error_of, mlp, samples, transformer, weights
from tests.small_models import parse


def fragile():
    """The middle layer's input rides on a large offset, which leaves few codes for the signal."""
    middle = weights(16, 16)
    return parse(
        """g (float[n, 16] x) => (float[n, 12] y) {
            first = MatMul(x, w1)
            lifted = Add(first, offset)
            middle = MatMul(lifted, w2)
            y = MatMul(middle, w3)
        }""",
        w1=weights(16, 16).T.copy(),
        offset=np.full(16, 300, np.float32),
        w2=middle - middle.mean(axis=0),
        w3=weights(16, 12),
    )


def test_the_most_sensitive_layer_stays_in_float_and_is_named():
    (other,) = samples(mlp, 1, seed=1)
    assert error_of(gw.quantize(fragile(), samples(mlp)), fragile(), other) > 0.1
    with pytest.warns(gw.GraphweldWarning, match="stay in float32: middle_node$"):
        quantized = gw.quantize(fragile(), samples(mlp), max_error=1e-3)
    assert error_of(quantized, fragile(), other) ** 2 / 2 < 1e-3
    record = read_record(quantized)
    assert [layer.precision for layer in record.layers] == ["int8", "f32", "int8"]
    assert 0 < record.held_out_error <= 1e-3
    assert max(record.layers, key=lambda layer: layer.error).node == "middle_node"


def test_held_out_samples_are_not_calibrated_on():
    feeds = samples(mlp)
    feeds[1]["x"] *= 50  # so it is clipped, unless calibration saw it
    with pytest.warns(gw.GraphweldWarning, match="stay in float32"):
        assert read_record(gw.quantize(mlp(), feeds, max_error=0.01)).samples == 6
    record = read_record(gw.quantize(mlp(), feeds, max_error=0.01, validation=feeds[1:2]))
    assert record.samples == 8 and all(layer.precision == "int8" for layer in record.layers)


def test_a_bound_that_nothing_meets_gives_the_float_model():
    with pytest.warns(gw.GraphweldWarning, match="stay in float32"):
        quantized = gw.quantize(mlp(), samples(mlp, 2), max_error=0)
    assert error_of(quantized, mlp(), samples(mlp)[0]) == 0


def test_a_users_metric():
    def changed_classes(expected, actual):
        return np.mean(expected["y"].argmax(axis=1) != actual["y"].argmax(axis=1))

    with pytest.warns(gw.GraphweldWarning, match="stay in float32: middle_node$"):
        gw.quantize(fragile(), samples(mlp, 16), max_error=0.07, metric=changed_classes)
    with pytest.raises(gw.GraphweldError, match="cannot hold: the metric gives 1 in f32"):
        gw.quantize(mlp(), samples(mlp, 2), max_error=0.5, metric=lambda expected, actual: 1)


def test_the_full_mode_first_gives_up_what_does_not_pay():
    with pytest.warns(gw.GraphweldWarning, match="scores_node"):
        quantized = gw.quantize(transformer(), samples(transformer), max_error=5e-4, mode="full")
    assert dequantized(quantized, "projected") and not dequantized(quantized, "mixed")


def test_ranges_at_run_time_can_be_guarded():
    with pytest.warns(gw.GraphweldWarning, match="stay in float32: middle_node$"):
        gw.quantize(fragile(), max_error=1e-3, validation=samples(mlp, 2))


def test_one_sample_is_too_few():
    with pytest.raises(gw.GraphweldError, match="at least two samples"):
        gw.quantize(mlp(), samples(mlp, 1), max_error=0.1)


@pytest.mark.parametrize(
    ("expected", "actual", "loss"),
    [
        ([1.0, 0.0], [1.0, 1.0], 1 - 0.5**0.5),
        ([0.0, 0.0], [0.0, 0.0], 0),
        ([1.0, 2.0], [np.nan, 2.0], 1),
        ([1.0, 2.0, -np.inf], [1.0, 2.0, -np.inf], 0),
        ([1.0, 2.0], [1.0], 1),
        ([10.0], [11.0], 0.005),
        ([1, 2, 3, 4], [1, 2, 3, 0], 0.25),
    ],
)
def test_the_default_loss(expected, actual, loss):
    assert cosine_loss({"y": np.array(expected)}, {"y": np.array(actual)}) == pytest.approx(loss)
