import os
import subprocess
import sys
import warnings
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import onnx_ir as ir
import pytest

import graphweld as gw
from graphweld.runtime import compiled
from graphweld.runtime.compiled.arrays import ArrayWriter
from graphweld.runtime.compiled.container import Draft, Reader
from tests.runtime.models import assert_agrees, assert_close, convolutional, encoder, encoder_feeds, floats, parse
from tests.runtime.test_control_flow import NESTED
from tests.runtime.test_session import Hook

OPTIONAL = parse("g (float[n, 4] x, float[4, 4] w) => (float[n, 4] y) { y = MatMul(x, w) }", w=floats(4, 4))
CASES = {
    "encoder": (encoder(), encoder_feeds(2, 9)),
    "convolutional": (convolutional(), {"image": floats(1, 3, 8, 8)}),
    "control flow": (NESTED, {"trips": np.array(2), "flag": np.array(True), "x": floats(3, 8)}),
    "default": (OPTIONAL, {"x": floats(2, 4)}),
    "override": (OPTIONAL, {"x": floats(2, 4), "w": floats(4, 4, seed=1)}),
}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "modèle one.gweld"


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    path = tmp_path_factory.mktemp("saved") / "m.gweld"
    session = gw.compile(encoder())
    session.run(encoder_feeds(1, 4))
    session.save(path)
    return path


@pytest.mark.parametrize("case", CASES)
def test_round_trip_here_and_on_another_cpu(case, path, monkeypatch):
    model, feeds = CASES[case]
    original = gw.compile(model, threads=2)
    original.save(path)
    opened = gw.compile(path, threads=1)
    assert opened.placement() == original.placement()
    opened.save(path)  # over the file that it maps
    assert_agrees(opened, model, feeds)

    monkeypatch.setattr(compiled, "fingerprint", lambda: "another")
    with pytest.warns(gw.GraphweldWarning, match="another CPU"):
        recompiled = gw.compile(path)
    assert_agrees(recompiled, model, feeds)
    for session in (opened, recompiled):
        assert (session.inputs, session.outputs) == (original.inputs, original.outputs)
        assert [step.tier for step in session.placement()] == [step.tier for step in original.placement()]


@pytest.mark.filterwarnings("ignore::graphweld.GraphweldWarning")
def test_a_bf16_file_says_when_it_runs_in_f32(path, monkeypatch):
    gw.compile(convolutional(), precision="bf16").save(path)
    monkeypatch.setattr("graphweld.runtime.settings.microkernels_for", lambda *_: ())
    with pytest.warns(gw.GraphweldWarning, match="no bf16"):
        gw.compile(path)


def test_a_replaced_file_keeps_its_permissions(saved, path):
    path.touch(0o600)
    gw.compile(saved).save(path)
    assert path.stat().st_mode & 0o777 == 0o600


def test_a_later_release_recompiles(saved, monkeypatch):
    monkeypatch.setattr(gw, "__version__", "99")
    with pytest.warns(gw.GraphweldWarning, match="compiled by graphweld 0"):
        assert_agrees(gw.compile(saved), encoder(), encoder_feeds(1, 3))


def test_a_file_of_format_1_opens():
    """Never write this fixture again: users have such files. It computes relu(x @ w + 1), where w counts up."""
    path = Path(__file__).with_name("format-1.gweld")
    x, w = floats(2, 32), np.arange(1024, dtype=np.float32).reshape(32, 32) / 1024
    with pytest.warns(gw.GraphweldWarning, match="compiled again"):
        assert_close(gw.compile(path).run({"x": x}), {"y": np.maximum(x @ w + 1, 0)})


def test_damaged_weights_in_a_file_of_format_1_are_refused(path):
    data = Path(__file__).with_name("format-1.gweld").read_bytes()
    path.write_bytes(data[:-1] + bytes([data[-1] ^ 1]))
    with pytest.raises(gw.GraphweldError, match="checksum of its weights"):
        gw.compile(path)


def test_bytes_lost_by_the_disk_are_not_saved_again(saved, path, monkeypatch):
    session = gw.compile(saved)
    monkeypatch.setattr(os, "pread", lambda descriptor, size, offset: bytes(size))
    with pytest.raises(gw.GraphweldError, match="damaged"):
        session.save(path)
    assert not path.exists()


def test_opening_needs_no_pickle_and_no_slow_import(saved):
    script = f"""
import sys
sys.addaudithook(lambda event, _: event.startswith("pickle.") and print(event))
import graphweld
graphweld.compile({str(saved)!r}).run(dict(ids=[[1, 2]], mask=[[0, 0]]))
print(sorted(name for name in sys.modules if name.startswith(("onnx", "ml_dtypes"))))
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "[]\n"


def test_weights_are_mapped_and_stored_once(path):
    table = floats(4096, 64)
    gw.compile(parse("g (int64[n] i) => (float[n, 64] y) { y = Gather(t, i) }", t=table)).save(path)
    assert path.stat().st_size < 1.2 * table.nbytes
    gw.compile(encoder(64)).save(path)
    reader = Reader(str(path))
    session = gw.compile(path)
    session.run(encoder_feeds(1, 4))
    packed = session._open.engine.store.packed
    assert packed.keys() == reader.index["native"]["packed"].keys()
    assert not any(array.flags.writeable or array.ctypes.data % 64 for array in packed.values())


def test_arrays_of_every_kind(path):
    base = floats(6, 32, 8)
    arrays = [base, base.transpose(2, 0, 1), base[::2, ::-1], np.broadcast_to(base[0, 0], (3, 8)), base[:0]]
    arrays += [np.array(7), np.array([True]), np.array([["é\udc80", ""]], object)]
    arrays += [np.arange(3).astype(kind) for kind in (ml_dtypes.bfloat16, ml_dtypes.int4, np.complex64)]
    writer = ArrayWriter()
    numbers = [writer.add_array(array) for array in arrays]
    with path.open("wb") as file:
        Draft(writer, {}).write(file)
    reader = Reader(str(path))
    for number, array in zip(numbers, arrays, strict=True):
        np.testing.assert_array_equal(reader.array(number), array, strict=True)
    assert reader.array(0).ctypes.data == reader.array(1).ctypes.data


def test_the_portable_model_is_valid_onnx(saved):
    onnx.checker.check_model(ir.to_proto(compiled.portable_model(saved)))


def test_every_damaged_byte_is_noticed(saved, path):
    data = saved.read_bytes()
    weights = len(data) - len(Reader(str(saved))._sections["weights"])
    assert weights < len(data)
    for offset in [*range(110), *range(110, len(data), 1999), weights - 1, weights, len(data) - 1]:
        path.write_bytes(data[:offset] + bytes([data[offset] ^ 1]) + data[offset + 1 :])
        with pytest.raises(gw.GraphweldError, match=path.name):
            gw.compile(path)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda data: b"", "empty"),
        (lambda data: data[:5], "cut short"),
        (lambda data: data[:-1], "cut short"),
        (lambda data: data + b"\0", "damaged"),
        (lambda data: data[:8] + b"\3" + data[9:], "later graphweld"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
        (lambda data: encoder().SerializeToString(), "not a compiled"),
    ],
)
def test_other_files_are_refused(saved, path, change, message):
    path.write_bytes(change(saved.read_bytes()))
    with pytest.raises(gw.GraphweldError, match=f"{path.name}.*{message}"):
        gw.compile(path)


def test_a_failed_save_leaves_the_old_file(saved, path, monkeypatch):
    def fail(writer, section):
        if section == "weights":
            raise OSError(28, "No space left on device")
        return []

    path.write_bytes(b"old")
    monkeypatch.setattr(ArrayWriter, "chunks", fail)
    with pytest.raises(gw.GraphweldError, match="No space left"):
        gw.compile(saved).save(path)
    assert [file.read_bytes() for file in path.parent.iterdir()] == [b"old"]


def test_settings_that_can_still_change(saved):
    assert gw.compile(saved, shapes={"ids": (1, 4)}).inputs[0].shape == (1, 4)
    assert gw.compile(saved, precision="bf16")._open.engine.store.precision == "bf16"
    with pytest.raises(gw.GraphweldError, match="already partitioned"):
        gw.compile(saved, backend="static_shape")


def test_a_plugin_is_found_again_by_the_name_of_its_backend(path):
    model, hook = parse("g (float[n] x) => (float[n] y) { a = Abs(x) y = Neg(a) }"), Hook("Abs", lambda x: x * 10)
    with pytest.raises(gw.GraphweldError, match="register"):
        gw.compile(model, [hook, "cpu"]).save(path)
    assert not path.exists()
    gw.register("saved_plugin", hook)
    gw.compile(model, ["saved_plugin", "cpu"]).save(path)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*compiled again")
        assert gw.compile(path).run({"x": [1]})["y"] == -10


@pytest.mark.parametrize("precision", ["f32", "bf16"])
def test_the_shapes_seen_before_saving_do_not_matter(path, precision):
    images = [{"image": floats(1, 3, side, side)} for side in (64, 4, 17)]
    text = [encoder_feeds(1, length) for length in (200, 1, 17)]
    for model, samples in ((convolutional(), images), (encoder(), text)):
        original = gw.compile(model, precision=precision)
        expected = [original.run(feeds) for feeds in samples]
        original.save(path)
        opened = gw.compile(path)
        assert_close([opened.run(feeds) for feeds in reversed(samples)], expected[::-1])
