import os
import shutil
import subprocess
import sys
import threading
import warnings

import numpy as np
import onnx
import pytest

import graphweld as gw
from graphweld.formats.onnx.constants import merge_constants
from graphweld.operators import registry as operators
from graphweld.partitioner import registry as backends
from graphweld.runtime.cached import keys
from graphweld.runtime.recipe import Recipe
from tests.runtime.models import assert_agrees, convolutional, encoder, encoder_feeds, floats, parse

FEEDS = encoder_feeds(2, 5)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("GRAPHWELD_CACHE", str(tmp_path / "cache"))
    monkeypatch.delenv("GRAPHWELD_CACHE_PROGRAMS")
    yield tmp_path / "cache"
    finish_writing()


@pytest.fixture
def path(tmp_path):
    onnx.save(encoder(), tmp_path / "model.onnx")
    return tmp_path / "model.onnx"


@pytest.fixture
def compiles(monkeypatch):
    """Returns a function that says whether opening a session has to compile."""
    builds, build = [], Recipe.build
    monkeypatch.setattr(Recipe, "build", lambda *arguments: builds.append(None) or build(*arguments))

    def compiles(*arguments, opener=gw.compile, **settings):
        builds.clear()
        opener(*arguments, **settings)
        finish_writing()
        return bool(builds)

    return compiles


def finish_writing():
    for thread in threading.enumerate():
        if thread.name == "graphweld cache":
            thread.join()


def programs(folder):
    return list(folder.glob("*.gw-program"))


def recalled(path, **settings):
    gw.compile(path, **settings).close()
    session = gw.compile(path, **settings)
    assert session._open.compile_again is not None
    return session


def dense(weights):
    rows, columns = weights.shape
    return parse(f"g (float[n, {rows}] x) => (float[n, {columns}] y) {{ y = MatMul(x, w) }}", w=weights)


def test_a_later_start_needs_no_onnx_and_generates_no_code(path, folder):
    script = f"""
import sys, graphweld as gw
session = gw.InferenceSession({str(path)!r})
print(session.run(None, {{"ids": [[1, 2, 3]], "mask": [[0.0, 0.0, 0.0]]}})[0].tobytes().hex(), "onnx" in sys.modules)
"""
    first = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    for kernel in folder.glob("*.o"):
        kernel.unlink()
    assert subprocess.check_output([sys.executable, "-c", script], text=True).split() == [first[0], "False"]
    assert first[1] == "True"
    assert not list(folder.glob("*.o"))


def test_a_recalled_session_is_like_a_new_one(tmp_path):
    for model, feeds in (encoder(), FEEDS), (convolutional(), {"image": floats(1, 3, 8, 8)}):
        onnx.save(model, path := tmp_path / "model.onnx")
        new, old = gw.compile(path, cache=False), recalled(path)
        assert (old.inputs, old.outputs, old.placement()) == (new.inputs, new.outputs, new.placement())
        np.testing.assert_equal(old.run(feeds), new.run(feeds))
        old.save(tmp_path / "model.gweld")
        np.testing.assert_equal(gw.compile(tmp_path / "model.gweld").run(feeds), new.run(feeds))


def test_a_recalled_session_compiles_variants_from_the_bytes_that_it_opened(path):
    text = "g (float[n] a, float[n] b, float c) => (float[m] y) { d = Mul(b, c)  y = Concat<axis=0>(a, d) }"
    onnx.save(model := parse(text, c=np.float32(2)), path)
    session = recalled(path)
    path.write_bytes(b"something else")
    for extra in {}, {"c": np.array(3, "f4")}:
        assert_agrees(session, model, {"a": floats(2), "b": floats(3), **extra})


def test_contents_count_and_names_and_times_do_not(tmp_path, compiles):
    weights, feeds, path = floats(64, 64), {"x": floats(3, 64)}, tmp_path / "model.onnx"
    onnx.save(dense(weights), path, save_as_external_data=True, location="weights")
    assert compiles(path)
    status = (tmp_path / "weights").stat()
    weights[-1, -1] += 1
    (tmp_path / "weights").write_bytes(weights.tobytes())
    os.utime(tmp_path / "weights", ns=(status.st_atime_ns, status.st_mtime_ns))
    assert_agrees(gw.compile(path), dense(weights), feeds)
    finish_writing()
    assert not compiles(shutil.copy(path, tmp_path / "copy.onnx"))
    onnx.save(dense(-weights), path)
    assert_agrees(gw.compile(path), dense(-weights), feeds)
    (tmp_path / "weights").unlink()
    with pytest.raises(gw.GraphweldError, match="external data weights: no such file"):
        gw.compile(tmp_path / "copy.onnx")


def test_weights_that_are_not_packed_stay_in_the_models_file(path, folder):
    table = floats(70_000, 64)
    onnx.save(parse("g (int64[n] x) => (float[n, 64] y) { y = Gather(table, x) }", table=table), path)
    session = recalled(path)
    assert programs(folder)[0].stat().st_size < table.nbytes / 100
    path.write_bytes(b"something else")
    np.testing.assert_array_equal(session.run({"x": [69_999, 3]})["y"], table[[69_999, 3]])


@pytest.mark.filterwarnings("ignore::graphweld.GraphweldWarning")
def test_every_setting_counts(path, compiles, monkeypatch):
    assert compiles(path, threads=1)
    for settings in (
        {"backend": "static_shape"},
        {"precision": "bf16"},
        {"threads": 3},
        {"shapes": {"ids": (1, 4)}},
        {"shapes": {"ids": (1, 5)}},
        {"outputs": ["q"]},
        {"disable": ["attention"]},
        {"tune": True},
        {"options": {"a": 1}},
        {"options": {"a": True}},
    ):
        assert [compiles(path, **{"threads": 1, **settings}) for _ in range(2)] == [True, False], settings
    for change in (
        lambda patch: patch.setenv("GRAPHWELD_DISABLE", "attention"),
        lambda patch: patch.setattr(keys, "current_machine", lambda: "another CPU"),
        lambda patch: patch.setattr(keys, "source_digest", lambda: "another build"),
        lambda patch: patch.setattr(gw, "__version__", "99"),
    ):
        with monkeypatch.context() as patch:
            change(patch)
            assert compiles(path, threads=1)
    assert not compiles(path, threads=1)


def test_session_options_count(path, compiles):
    import onnxruntime

    assert compiles(path, opener=gw.InferenceSession)
    assert not compiles(path, onnxruntime.SessionOptions(), opener=gw.InferenceSession)
    for library in gw, onnxruntime:
        options = library.SessionOptions()
        options.add_free_dimension_override_by_name("length", 7)
        assert gw.InferenceSession(path, options).get_inputs()[0].shape == ["batch", 7]
        options, zeros = library.SessionOptions(), np.zeros(32, "f4")
        options.add_initializer("gain", value := onnxruntime.OrtValue.ortvalue_from_numpy(zeros))
        (hidden,) = gw.InferenceSession(path, options).run(None, FEEDS)
        np.testing.assert_allclose(hidden, np.broadcast_to(floats(32, seed=4), hidden.shape))
        del options, value


def test_plug_ins_always_run(path, tmp_path, compiles, monkeypatch):
    assert compiles(path)
    for _ in range(2):
        assert compiles(path, ["cpu", lambda model: False])
        with warnings.catch_warnings(action="ignore"):
            assert compiles(path, options={"anything": object()})
    with monkeypatch.context() as patch:
        patch.setattr(backends, "_registered", {})
        gw.register("cpu", lambda model: False)
        assert compiles(path) and compiles(path)
    assert not compiles(path)

    (package := tmp_path / "site" / "acme-1.dist-info").mkdir(parents=True)
    (package / "METADATA").write_text("Name: acme\nVersion: 1\n")
    (package / "entry_points.txt").write_text("[graphweld.backends]\ncpu = builtins:list\n")
    before = keys.key_of()
    monkeypatch.syspath_prepend(package.parent)
    assert keys.key_of() != before
    assert compiles(path) and compiles(path)


def test_a_custom_operator_may_change(path, monkeypatch):
    operators.standard_types(bool)
    monkeypatch.setattr(operators, "_OPERATORS", dict(operators._OPERATORS))
    onnx.save(parse("g (float[2] x) => (float[2] y) { y = custom.Scale(x) }"), path)
    for factor in 2, 3:
        gw.define(gw.Operator("custom::Scale", expansion=lambda x, factor=factor: [x * factor]))
        with gw.compile(path) as session:
            assert session.run({"x": [1, 2]})["y"].tolist() == [factor, 2 * factor]


def test_warnings_are_given_on_every_start(path, compiles):
    with warnings.catch_warnings(action="ignore"):
        assert compiles(path, options={"typo": 1})
    with pytest.warns(gw.GraphweldWarning, match="read the option 'typo'") as given:
        assert not compiles(path, options={"typo": 1})
    assert [warning.filename for warning in given] == [__file__]


def test_a_model_from_memory_is_never_written(path, folder):
    sources = [path.read_bytes(), onnx.load(path), gw.load(path)]
    if hasattr(os, "memfd_create"):
        os.write(descriptor := os.memfd_create("model"), path.read_bytes())
        sources.append(f"/proc/self/fd/{descriptor}")
    for source in sources:
        gw.compile(source).close()
    gw.InferenceSession(path.read_bytes()).run(None, FEEDS)
    finish_writing()
    assert {file.suffix for file in folder.glob("*")} <= {".o"}


def test_it_can_be_switched_off(path, folder, compiles, monkeypatch):
    assert compiles(path, cache=False)
    for name in "GRAPHWELD_CACHE_PROGRAMS", "GRAPHWELD_CACHE_SIZE":
        with monkeypatch.context() as patch:
            patch.setenv(name, "0")
            assert compiles(path)
    assert not list(folder.glob("*.gw-*"))
    assert compiles(path) and compiles(path, cache=False)


@pytest.mark.parametrize("suffix", ["gw-program", "gw-outline"])
def test_damage_is_only_a_miss(path, folder, suffix):
    running = recalled(path)
    (entry,) = folder.glob(f"*.{suffix}")
    intact = entry.read_bytes()
    flipped = [intact[:at] + bytes([intact[at] ^ 64]) + intact[at + 1 :] for at in (9, 27, 150, len(intact) - 1)]
    for damaged in b"", intact[:-1], *flipped:
        entry.write_bytes(damaged)
        with gw.compile(path) as session:
            assert_agrees(session, encoder(), FEEDS)
        assert entry.read_bytes() != damaged
    shutil.rmtree(folder)
    assert_agrees(running, encoder(), FEEDS)


def test_an_entry_under_another_name_is_a_miss(path, folder, compiles):
    compiles(path)
    (first,) = programs(folder)
    compiles(path, outputs=["q"])
    (second,) = set(programs(folder)) - {first}
    second.replace(first)
    assert compiles(path)


def test_without_room_it_is_only_a_miss(path, folder, compiles, monkeypatch):
    monkeypatch.setenv("GRAPHWELD_CACHE_SIZE", "10k")
    assert compiles(path) and compiles(path)
    assert sum(file.stat().st_size for file in folder.iterdir()) <= 10240
    monkeypatch.delenv("GRAPHWELD_CACHE_SIZE")
    monkeypatch.setenv("GRAPHWELD_CACHE", str(path / "cache"))
    assert compiles(path) and compiles(path)


def test_processes_that_start_together_agree(path, folder, compiles):
    script = f"import graphweld; print(graphweld.compile({str(path)!r}).run({{'ids': [[1]], 'mask': [[0.0]]}}))"
    children = [subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE) for _ in range(3)]
    assert len({child.communicate()[0] for child in children}) == 1
    assert [child.returncode for child in children] == [0, 0, 0]
    assert len(programs(folder)) == 1
    assert not list(folder.glob(".*"))


def test_repeated_constants_are_merged_unless_their_names_matter(path):
    text = """g (float[2] x, bool c) => (float[2] y, float third) {
        first = Constant<value = float {2}>()
        second = Constant<value = float {2}>()
        third = Constant<value = float {2}>()
        captured = Constant<value = float {2}>()
        other = Constant<value = float {3}>()
        a = Sum(x, first, second, other)
        y = If(c) <then_branch = t () => (float[2] p) { p = Mul(a, captured) },
                   else_branch = e () => (float[2] q) { q = Neg(a) }>
    }"""
    onnx.save(model := parse(text), path)
    assert merge_constants(parse(text).graph) == ["second"]
    feeds = {"x": floats(2), "c": np.array(True)}
    assert_agrees(gw.compile(path), model, feeds)
    assert gw.compile(path, outputs=["second"]).run({}) == {"second": 2}
    options = gw.SessionOptions()
    options.add_initializer("second", np.array(5, "f4"))
    np.testing.assert_allclose(gw.InferenceSession(path, options).run(["y"], feeds)[0], 2 * (feeds["x"] + 10), 1e-6)


def test_an_attribute_that_is_a_type(path):
    model = parse("g (float[2] x) => (bool y) { nothing = Optional()  y = OptionalHasElement(nothing) }")
    kind = onnx.helper.make_tensor_type_proto(onnx.TensorProto.FLOAT, [2])
    model.graph.node[0].attribute.append(onnx.helper.make_attribute("type", kind))
    onnx.save(model, path)
    assert not recalled(path, backend=[]).run({"x": floats(2)})["y"]
