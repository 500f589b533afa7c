import json
import random

import numpy as np
import onnx_ir as ir
import pytest

import graphweld as gw
from graphweld.formats.mxnet.attributes import Attributes
from tests.formats.mxnet.recorded import cases, run_in_onnxruntime, unpack
from tests.formats.mxnet.writing import DENSE, DENSE_WEIGHTS, graph, normal, write


@pytest.mark.parametrize("text", ["(3, 1)", "[3,1]", "(3L, 1L)", " (3,1,) ", "(3.0, 1)", "(np.int64(3), np.int64(1))"])
def test_spellings_of_a_tuple(text):
    assert Attributes({"kernel": text}).integers("kernel") == (3, 1)


def test_spellings_of_other_values():
    a = Attributes(
        {"one": "3", "none": "None", "empty": "( )", "yes": "TRUE", "no": "0", "ends": "(None, -1)", "t": "6"}
    )
    assert (a.integers("one"), a.integer("none", 7), a.integers("empty", (1,))) == ((3,), 7, (1,))
    assert (a.flag("yes"), a.flag("no", True), a.bounds("ends"), a.dtype("t")) == (True, False, (None, -1), np.int64)


@pytest.mark.parametrize("text", ["two", "2.5", "(1, 2)", "inf", "1e30"])
def test_a_bad_attribute_names_its_node(tmp_path, text):
    path = write(tmp_path, graph(("widen", "expand_dims", "x", {"axis": text})))
    with pytest.raises(gw.GraphweldError, match=r"m-symbol\.json: node widen \(expand_dims\).*axis"):
        gw.load(path)


@pytest.mark.parametrize(
    "rewrite",
    [
        lambda text: b"\xef\xbb\xbf" + text.encode(),
        lambda text: text.encode("utf-16"),
        lambda text: json.dumps(json.loads(text), indent=4, sort_keys=True).replace("\n", "\r\n").encode(),
        lambda text: text.replace('"2"', "2").encode(),
    ],
)
def test_the_look_of_the_json_changes_nothing(tmp_path, rewrite):
    path = write(tmp_path, DENSE, DENSE_WEIGHTS)
    before = ir.to_proto(gw.load(path))
    path.write_bytes(rewrite(path.read_text()))
    assert ir.to_proto(gw.load(path)) == before


@pytest.mark.parametrize(("version", "key"), [(None, "param"), (903, "attr")])
def test_old_files_leave_out_running_statistics_and_keep_labels(tmp_path, version, key):
    steps = [("bn", "BatchNorm", "data bn_gamma bn_beta", {"eps": "1"}), ("out", "Softmax", "bn out_label", {})]
    weights = {f"bn_{name}": normal(3) for name in ("gamma", "beta", "moving_mean")}
    weights["aux:bn_moving_var"] = np.full(3, 3, np.float32)
    model, x = gw.load(write(tmp_path, graph(*steps, version=version, key=key), weights)), normal(2, 3)
    raised = np.exp((x - weights["bn_moving_mean"]) / 2 + weights["bn_beta"])
    assert [value.name for value in model.graph.inputs] == ["data"]
    np.testing.assert_allclose(run_in_onnxruntime(model, {"data": x})[0], raised / raised.sum(1, keepdims=True), 1e-5)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "not valid JSON"),
        ("[" * 100_000, "not valid JSON"),
        ("[]", "not a JSON object"),
        ('{"model_type": "bert"}', "no valid 'nodes'"),
        ('{"nodes": [], "heads": []}', "no outputs"),
        ('{"nodes": [{"op": "relu", "name": "r", "inputs": [[0, 0]]}], "heads": [[0, 0]]}', r"node 0 \(r\) refers"),
        ('{"nodes": [{"op": "null", "name": "x"}], "heads": [[0, 1]]}', "x has no output 1"),
        ('{"nodes": [{"op": "relu", "name": "r"}], "heads": [[0, 0]]}', "node r .*0 inputs"),
    ],
    ids=lambda value: value[:20],
)
def test_other_json_is_refused(tmp_path, text, message):
    (tmp_path / "m-symbol.json").write_text(text)
    with pytest.raises(gw.GraphweldError, match=rf"m-symbol\.json.*{message}"):
        gw.load(tmp_path / "m-symbol.json")


ODD_VALUES = [
    None,
    True,
    -1,
    0,
    1,
    2**40,
    1.5,
    "",
    "x",
    "-1",
    "0",
    "7",
    "1e999",
    "(0, 0)",
    "(9, -9, 9)",
    str(2**62),
    [],
    {},
]


def damage(document, choices):
    """Change or remove one value, anywhere."""
    places, pending = [], [document]
    while pending:
        owner = pending.pop()
        for key in list(owner) if isinstance(owner, dict) else range(len(owner)):
            places.append((owner, key))
            pending += [owner[key]] if isinstance(owner[key], dict | list) else []
    owner, key = choices.choice(places)
    if choices.random() < 0.2:
        del owner[key]
    else:
        other, other_key = choices.choice([place for place in places if place[1] == key])
        owner[key] = json.loads(json.dumps(choices.choice([other[other_key], choices.choice(ODD_VALUES)])))


def test_random_damage_is_loaded_or_refused(tmp_path):
    choices, outcomes = random.Random(0), set()
    for number, case in enumerate(cases("layers", "gluon")):
        (tmp_path / str(number)).mkdir()
        recording = unpack(case, tmp_path / str(number))
        text = recording.symbol.read_text()
        for _ in range(3):
            document = json.loads(text)
            damage(document, choices)
            recording.symbol.write_text(json.dumps(document))
            try:
                outcomes.add(type(gw.load(recording.symbol, shapes=recording.ranks)))
            except gw.GraphweldError as error:
                assert "m-symbol.json" in str(error)
                outcomes.add(gw.GraphweldError)
    assert outcomes == {ir.Model, gw.GraphweldError}
