import gc
import pickle
import warnings
import weakref

import numpy as np
import onnx_ir as ir
import pytest

import graphweld as gw
from tests.runtime.models import assert_agrees, assert_close, convolutional, encoder, encoder_feeds, floats, parse


class Hook(gw.ByOpName):
    """Runs a Python function in place of an operator."""

    def __init__(self, op_type, function):
        super().__init__([op_type])
        self.function = function

    def create_kernel(self, group):
        return self.function


@pytest.mark.parametrize("backend", ["cpu", "static_shape", []])
def test_models_agree_with_a_peer_at_every_shape(backend):
    session = gw.compile(encoder(), backend)
    for batch, length in [(1, 1), (2, 7), (3, 40), (2, 7)]:
        assert_agrees(session, encoder(), encoder_feeds(batch, length))
    assert_agrees(gw.compile(convolutional(), backend), convolutional(), {"image": floats(2, 3, 9, 12)})


def test_ports():
    session = gw.compile(encoder())
    assert [(port.name, port.dtype, port.shape, port.optional) for port in (*session.inputs, *session.outputs)] == [
        ("ids", np.int64, ("batch", "length"), False),
        ("mask", np.float32, ("batch", "length"), False),
        ("hidden", np.float32, ("batch", "length", 32), False),
    ]


def test_compile_and_partition_leave_the_model_alone():
    model = gw.load(convolutional())
    before = ir.to_proto(model).SerializeToString()
    gw.compile(model, outputs=["b"], shapes={"image": (1, 3, 4, 4)})
    gw.compile(model)
    assert gw.partition(model, "cpu").functions
    assert ir.to_proto(model).SerializeToString() == before


@pytest.mark.parametrize("backend", ["cpu", []])
def test_the_caller_owns_the_outputs(backend):
    model = parse(
        """g (float[2, 3] x) => (float[2, 3] x, float[2, 3] same, float[6] flat, float[2, 3] w, float[3, 2] wt,
                                 float[2, 3] y, float[2, 3] again, float[6] view, float[2, 3] k) {
            same = Identity(x) flat = Reshape(x, six) wt = Transpose(w)
            y = Relu(x) again = Relu(x) view = Reshape(y, six)
            k = Constant<value = float[2, 3] {1, 2, 3, 4, 5, 6}>()
        }""",
        w=floats(2, 3),
        six=[6],
    )
    session, x = gw.compile(model, backend), floats(2, 3, seed=1)
    first = session.run({"x": x})
    assert list(first) == [output.name for output in model.graph.output]
    expected = {name: array.copy() for name, array in first.items()}
    arrays = [x, *first.values(), *session.run({"x": x}).values()]
    for index, array in enumerate(arrays):
        assert array.flags.writeable
        assert array.flags.c_contiguous
        assert not any(np.shares_memory(array, other) for other in arrays[:index])
    for array in arrays[1:]:
        array[...] = 99
    assert_close(session.run({"x": x}), expected)


def test_outputs_may_be_inner_values_and_prune_the_rest():
    model = parse(
        """g (float[n] x, float[n] z) => (float[n] y) {
            a = Relu(x) b = Neg(a) c = custom.Unknown(b) y = Add(c, z)
        }"""
    )
    session = gw.compile(model, outputs=["b", "a"])
    assert [port.name for port in session.inputs] == ["x"]
    expected = {"b": np.float32([0, -2]), "a": np.float32([0, 2])}
    assert_close(session.run({"x": [-1, 2]}), expected)
    assert_close(session.run({"x": [-1, 2], "z": [0, 0]}), expected)


def test_values_are_freed_after_their_last_use():
    seen = []

    def first(x):
        seen.append(weakref.ref(x.base))
        return np.abs(x)

    def last(x):
        seen.append(seen[0]() is None)
        return np.sign(x)

    model = parse("g (double[n] x) => (double[n] y) { a = Neg(x) b = Abs(a) c = Neg(b) y = Sign(c) }")
    gw.compile(model, [Hook("Abs", first), Hook("Sign", last)]).run({"x": [1, 2]})
    assert seen[1] is True


def test_a_plugin_shows_in_the_placement():
    model = parse("g (float[n] x) => (float[n] y) { [mine] a = Abs(x) y = Neg(a) }")
    session = gw.compile(model, [Hook("Abs", lambda x: x * 10), "cpu"])
    assert session.run({"x": [1]})["y"] == -10
    assert [step.nodes for step in session.placement() if step.tier == "plugin"] == [("mine",)]


def test_an_unknown_operator_is_refused_when_compiling():
    with pytest.raises(gw.GraphweldError, match=r"'odd'.*Unknown"):
        gw.compile(parse("g (float[n] x) => (float[n] y) { [odd] y = custom.Unknown(x) }"))


def test_the_reference_tier_is_reported_once(monkeypatch):
    monkeypatch.setattr("graphweld.runtime.host.bind", lambda op: None)
    model = parse("g (double[n] x) => (double[n] y) { [slow] a = Sinh(x) y = Cosh(a) }")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        session = gw.compile(model, [])
        assert_close(session.run({"x": [1]})["y"], np.cosh(np.sinh([1.0])))
    (warning,) = [warning for warning in caught if "reference" in str(warning.message)]
    assert warning.category is gw.GraphweldWarning
    assert warning.filename == __file__
    assert "Cosh, Sinh: node 'slow'" in str(warning.message)
    assert [step.tier for step in session.placement()] == ["reference"] * 2


@pytest.mark.parametrize("backend", ["cpu", []])
@pytest.mark.parametrize("index", [50, -51, 2**40, -(2**63)])
def test_an_index_out_of_range_names_the_node_and_the_session_goes_on(backend, index):
    session, feeds = gw.compile(encoder(), backend), encoder_feeds(2, 5)
    bad = feeds["ids"].copy()
    bad[1, 3] = index
    with pytest.raises(gw.GraphweldError, match="embed"):
        session.run(feeds | {"ids": bad})
    assert_agrees(session, encoder(), feeds)


def test_shapes_that_do_not_broadcast_name_the_node():
    session = gw.compile(parse("g (float[n] a, float[m] b) => (float[?] y) { [sum] c = Add(a, b) y = Relu(c) }"))
    with pytest.raises(gw.GraphweldError, match="sum"):
        session.run({"a": [1, 2], "b": [1, 2, 3]})
    assert session.run({"a": [1, 2], "b": [1]})["y"].tolist() == [2, 3]


def test_infinities_raise_no_warning():
    session = gw.compile(parse("g (double[n] x) => (double[n] y) { y = Log(x) }"))
    with np.errstate(all="raise"):
        assert session.run({"x": [0]})["y"] == -np.inf


def test_an_input_with_an_initializer_is_optional():
    model = parse(
        "g (float[n, 4] x, float[4, 4] w, float[4] b) => (float[n, 4] y) { p = MatMul(x, w) y = Add(p, b) }",
        w=floats(4, 4),
        b=floats(4),
    )
    session = gw.compile(model)
    assert [port.optional for port in session.inputs] == [False, True, True]
    x, w, b = floats(3, 4, seed=1), floats(4, 4, seed=2), floats(4, seed=3)
    for given in ({}, {"w": w}, {"w": 2 * w}, {"b": b}, {"w": w, "b": b}, {}):
        assert_agrees(session, model, {"x": x, **given})
    with pytest.raises(gw.GraphweldError, match="input 'w'"):
        session.run({"x": x, "w": b})


def test_before_ir_version_4_it_is_a_constant():
    model = parse("g (float[4] x, float[4] b) => (float[4] y) { y = Add(x, b) }", 8, ir_version=3, b=floats(4))
    session = gw.compile(model)
    assert_close(session.run({"x": floats(4)})["y"], 2 * floats(4))
    with pytest.raises(gw.GraphweldError, match="no input 'b'"):
        session.run({"x": floats(4), "b": floats(4)})


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"threads": 0}, "threads"),
        ({"threads": 1.5}, "threads"),
        ({"threads": 10**6}, "threads"),
        ({"precision": "f16"}, "precision"),
        ({"precision": "int8"}, "quantize"),
        ({"outputs": ["absent"]}, "absent"),
        ({"outputs": []}, "at least one"),
        ({"disable": ["absent"]}, "absent"),
        ({"disable": 3}, "disable"),
        ({"backend": "absent"}, "absent"),
        ({"shapes": {"absent": (1,)}}, "absent"),
        ({"options": "fast"}, "options"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(gw.GraphweldError, match=message):
        gw.compile(encoder(), **arguments)


def test_closing():
    with gw.compile(encoder()) as session:
        kept = session.run(encoder_feeds(1, 4))
        store = weakref.ref(session._open.engine.store)
    session.close()
    gc.collect()
    assert store() is None
    assert_close(kept, gw.compile(encoder()).run(encoder_feeds(1, 4)))
    for use in (lambda: session.run({}), session.placement, lambda: session.save("m.gweld")):
        with pytest.raises(gw.GraphweldError, match="closed"):
            use()


def test_a_run_that_has_begun_outlives_closing():
    def close(x):
        session.close()
        return x

    model = parse("g (float[n, 8] x) => (float[n, 8] y) { a = Abs(x) b = MatMul(a, w) y = Relu(b) }", w=floats(8, 8))
    session = gw.compile(model, [Hook("Abs", close), "cpu"])
    assert_close(session.run({"x": floats(2, 8)})["y"], np.maximum(floats(2, 8) @ floats(8, 8), 0))


def test_pickling_says_what_to_do_instead():
    with pytest.raises(TypeError, match="Save it"):
        pickle.dumps(gw.compile(encoder()))


def test_placement_names_the_nodes_that_a_rewrite_merged():
    model = convolutional()
    for node in model.graph.node:
        node.name = node.output[0]
    assert any({"a", "normal", "b"} <= set(step.nodes) for step in gw.compile(model).placement())
