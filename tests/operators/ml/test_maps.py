import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

import graphweld as gw
from tests.operators.compiled import assert_same, check, node_model
from tests.operators.oracle import normal
from tests.peer import peer_session

STRING, INT64, FLOAT, DOUBLE = TensorProto.STRING, TensorProto.INT64, TensorProto.FLOAT, TensorProto.DOUBLE


def map_of(key, value):
    return helper.make_map_type_proto(key, helper.make_tensor_type_proto(value, None))


@pytest.mark.parametrize("labels", [{"classlabels_strings": ["b", "é", "a"]}, {"classlabels_int64s": [3, -1, 2]}])
@pytest.mark.parametrize("x", [normal(2, 3), normal(3)], ids=["table", "vector"])
def test_zip_map(labels, x):
    check("ZipMap", [x], **labels)


@pytest.mark.parametrize(
    ("key", "value", "given"),
    [
        (STRING, FLOAT, {"a": 0.1, "unknown": 2.0}),
        (STRING, DOUBLE, {"a": 0.1}),
        (STRING, INT64, {"b": 2**40}),
        (INT64, STRING, {5: "five"}),
        (INT64, FLOAT, {}),
    ],
)
def test_dict_vectorizer(key, value, given):
    vocabulary = {"string_vocabulary": ["b", "a", "c"]} if key == STRING else {"int64_vocabulary": [7, 5]}
    model, feeds = node_model("DictVectorizer", [(map_of(key, value), given)], **vocabulary)
    (keys,) = vocabulary.values()
    right = np.array(
        [[given.get(k, "" if value == STRING else 0) for k in keys]], helper.tensor_dtype_to_np_dtype(value)
    )
    np.testing.assert_array_equal(gw.compile(model).run(feeds)["y0"], right, strict=True)


@pytest.mark.parametrize("target", ["TO_FLOAT", "TO_INT64", "TO_STRING"])
@pytest.mark.parametrize("form", ["DENSE", "SPARSE"])
def test_cast_map(target, form):
    check("CastMap", [(map_of(INT64, FLOAT), {3: -1.5, 0: 2.25, 9: 1.0})], cast_to=target, map_form=form, max_map=5)


@pytest.fixture
def round_trip():
    """A map in, and a sequence of maps out."""
    model, _ = node_model("DictVectorizer", [(map_of(STRING, FLOAT), {})], string_vocabulary=["a", "b"])
    model.graph.node.append(helper.make_node("ZipMap", ["y0"], ["z"], domain="ai.onnx.ml", classlabels_int64s=[4, 2]))
    model.graph.output[0].CopyFrom(helper.make_value_info("z", helper.make_sequence_type_proto(map_of(INT64, FLOAT))))
    return model


def test_the_drop_in_session_describes_maps_as_onnx_runtime_does(round_trip):
    ours, theirs = gw.InferenceSession(round_trip.SerializeToString()), peer_session(round_trip)
    described = [[(arg.type, arg.shape) for arg in (*s.get_inputs(), *s.get_outputs())] for s in (ours, theirs)]
    assert described[0] == described[1]
    assert_same(*(session.run(None, {"x0": {"b": 0.1}}) for session in (ours, theirs)))


def test_maps_survive_compiled_and_saved_files(round_trip, tmp_path):
    before = round_trip.SerializeToString()
    session = gw.compile(round_trip)
    session.save(tmp_path / "m.gweld")
    opened = gw.compile(tmp_path / "m.gweld")
    assert (opened.inputs, opened.outputs) == (session.inputs, session.outputs)
    assert opened.run({"x0": {"b": 3}}) == {"z": [{2: 3, 4: 0}]}
    gw.save(gw.partition(round_trip, "cpu"), tmp_path / "m.onnx")
    saved = onnx.load(tmp_path / "m.onnx").graph
    assert (saved.input, saved.output) == (round_trip.graph.input, round_trip.graph.output)
    assert round_trip.SerializeToString() == before


@pytest.mark.parametrize(
    ("given", "message"),
    [([1.0], "takes a dict, not list"), ({1: 1.0}, "takes strings"), ({"a": "1"}, "takes float32")],
)
def test_a_wrong_map_is_refused(round_trip, given, message):
    with pytest.raises(gw.GraphweldError, match=f"input 'x0'.*{message}"):
        gw.compile(round_trip).run({"x0": given})
