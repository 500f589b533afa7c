import sys

import numpy as np
import pytest

import graphweld as gw
from graphweld.backends import delegate
from tests.partitioner.support import assert_same, checked, feeds_for, groups_of, parse, reasons, rule, vectors
from tests.peer import run_peer

# graphweld has no Inverse, and no way to learn the type of its result.
INVERSE = """g (float[2,2] x) => (float[2,2] y) <float[2,2] w = {1, 2, 3, 5}> {
    a = MatMul(x, w) inverse = com.microsoft.Inverse(a) b = Relu(inverse) y = Neg(b) }"""


def inverse_model():
    return parse(INVERSE, imports=', "com.microsoft": 1')


def delegated(model, backend, feeds=None, **options):
    """Check the answers, and return the nodes of each delegated step."""
    session = gw.compile(model, backend=backend, options=options, threads=1)
    feeds = feeds or feeds_for(model)
    assert_same(session.run(feeds).values(), run_peer(model, feeds))
    return [list(step.nodes) for step in session.placement() if step.tier == "delegate"]


def test_it_takes_all_that_it_can():
    assert delegated(inverse_model(), "onnxruntime") == [["a", "inverse", "b", "y"]]
    assert groups_of(checked(inverse_model(), "onnxruntime")) == ["a b inverse y"]


def test_it_can_take_only_what_graphweld_lacks():
    assert delegated(inverse_model(), ["onnxruntime", "cpu"], onnxruntime_operators="missing") == [["inverse"]]


def test_it_takes_what_an_earlier_backend_left():
    assert delegated(inverse_model(), ["static_shape", "onnxruntime"]) == [["a", "inverse"]]


@pytest.mark.filterwarnings("ignore:the type of")
def test_input_types_that_inference_cannot_tell_are_learnt_from_the_first_run():
    inverse = rule(lambda: gw.Chain("com.microsoft::Inverse"), create_kernel=lambda self, group: np.linalg.inv)
    assert delegated(inverse_model(), [inverse, "onnxruntime"]) == [["a"], ["b", "y"]]


@pytest.mark.parametrize("backend", [["cpu", "onnxruntime"], ["onnxruntime", "cpu"]])
def test_results_of_its_own_operators_get_types_for_the_full_check(backend):
    parted = checked(inverse_model(), backend, onnxruntime_operators="missing")
    assert "inverse" in groups_of(parted)


def test_it_can_take_a_list_of_operators():
    model = vectors("a = Sin(x) b = Cos(a) y = Neg(b)")
    assert delegated(model, ["onnxruntime", "cpu"], onnxruntime_operators=["Sin", "Neg"]) == [["a"], ["y"]]


def test_weights_beyond_the_budget_are_fed(monkeypatch):
    monkeypatch.setattr(delegate, "_EMBEDDED_BYTES", 0)
    assert len(delegated(inverse_model(), "onnxruntime")) == 1


def test_control_flow_and_sequences_are_delegated_whole():
    model = parse("""g (float[4] x, bool flag) => (float[8] y) <float two = {2}> {
        a = Sin(x)
        b = If(flag) <
            then_branch = t () => (float[4] u) { u = Mul(a, two) }, else_branch = e () => (float[4] v) { v = Neg(x) }>
        list = SequenceConstruct(a, b) y = ConcatFromSequence<axis = 0>(list) }""")
    assert delegated(model, "onnxruntime") == [["a", "b", "list", "y"]]
    assert delegated(model, "onnxruntime", onnxruntime_operators="ConcatFromSequence") == [["y"]]


def test_what_it_cannot_run_is_left_with_a_reason():
    model = parse(
        "g (uint16[2] x) => (float[2] y) { a = Cast<to = 1>(x) y = nowhere.Thing(a) }", imports=', "nowhere": 1'
    )
    assert groups_of(gw.partition(model, "onnxruntime")) == ["a"]
    (reason,) = reasons(model, "onnxruntime")
    assert "Thing" in reason


def test_types_that_numpy_lacks_stay_with_graphweld():
    model = vectors("a = Sin(x) half = Cast<to = 16>(a) y = Cast<to = 1>(half)")
    assert delegated(model, "onnxruntime") == [["a"]]


def test_a_failure_at_run_time_names_the_node():
    model = parse("g (float[4] x, int64[1] i) => (float[1] y) { y = Gather(x, i) }")
    with pytest.raises(gw.GraphweldError, match="onnxruntime_group"):
        gw.compile(model, backend="onnxruntime").run({"x": np.ones(4, np.float32), "i": np.array([9])})


def test_without_the_extra_the_error_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    with pytest.raises(gw.GraphweldError, match="pip install onnxruntime"):
        gw.partition(vectors("y = Sin(x)"), "onnxruntime")
