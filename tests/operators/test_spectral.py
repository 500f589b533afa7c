import numpy as np
import pytest

import graphweld as gw
from tests.kernels.support import build
from tests.operators.oracle import assert_agrees, host, normal


@pytest.mark.parametrize(("parts", "settings"), [(1, {"onesided": 1}), (2, {}), (2, {"inverse": 1})])
def test_dft_follows_its_opset(parts, settings):
    assert_agrees("DFT", normal(2, 8, 6, parts), opset=17, **settings)
    assert_agrees("DFT", normal(2, 8, 6, parts), np.int64(8), opset=20, **settings)


@pytest.mark.parametrize("signal", [normal(2, 50, 1), normal(2, 50)])
def test_stft(signal):
    assert_agrees("STFT", signal, np.int64(5), normal(16), tolerance=1e-4)


def test_a_signal_shorter_than_a_frame_is_refused():
    with pytest.raises(ValueError, match="do not fit 8 samples"):
        host("STFT", normal(1, 8, 1), np.int64(5), normal(16))


@pytest.mark.parametrize("op_type", ["BlackmanWindow", "HammingWindow", "HannWindow"])
def test_windows(op_type):
    assert_agrees(op_type, np.int64(9), periodic=0)


def test_mel_filters():
    assert_agrees("MelWeightMatrix", *map(np.int64, (40, 400, 16000)), np.float32(20), np.float32(7600))


@pytest.mark.parametrize("operands", ["x, step, window", "x, step, , length"])
@pytest.mark.parametrize("signal", [(2, 50), (2, 50, 1)])
def test_the_shape_of_an_stft_is_inferred(operands, signal):
    feeds, constants = {"x": np.ones(signal, "f4")}, {"step": 5, "window": np.ones(20, "f4"), "length": 20}
    session = gw.compile(build(f"y = STFT({operands})", feeds, constants, fixed_from=0))
    assert session.outputs[0].shape == session.run(feeds)["y"].shape == (2, 7, 11, 2)
