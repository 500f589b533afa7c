"""MXNet's own partitioning tests, and the corners of ONNX that outlining has to respect."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx_ir as ir
import pytest

import graphweld as gw
from graphweld.graph.groups import find_group
from tests.partitioner.support import Named, assert_same, checked, feeds_for, groups_of, parse, rule, serialize, vectors
from tests.peer import run_peer

WEIGHT_FROM_SIN = """g (float[1,1,4,4] x, float[2,1,2,2] w) => (float[1,2,3,3] y) { s = Sin(w) y = Conv(x, s) }"""
NORMS = """g (float[2,2] x) => (float[2,2] y) <float[2] one = {1, 2}, float[2] zero = {0, 1}> {
    e = Exp(x) s = Sin(e) c = Cos(e) a = Add(s, c)
    n = BatchNormalization(a, one, zero, zero, one) y = BatchNormalization(n, one, zero, zero, one) }"""
DIAMOND = "e = Exp(x) s = Sin(e) c = Cos(e) y = Add(s, c)"
SIX_COSINES = "c0 = Sin(x) " + " ".join(f"c{index + 1} = Cos(c{index})" for index in range(6)) + " y = Add(c6, c0)"

SCENARIOS = {
    "a weight that is also data": (
        lambda: parse("""g (float[2,2,3,3] a, float[2,2,3,3] b) => (float[2,2,1,1] y, float[2,2,1,1] z) {
            y = Conv(a, b) z = Conv(b, a) }"""),
        "Conv",
        ["y", "z"],
    ),
    "the first branch is unsupported": (lambda: vectors(DIAMOND), "Exp Cos Add", ["c e", "y"]),
    "the second branch is unsupported": (lambda: vectors(DIAMOND), "Exp Sin Add", ["e s", "y"]),
    "both branches are supported": (lambda: vectors(DIAMOND), "Exp Sin Cos Add", ["c e s y"]),
    "norms after the branches": (lambda: parse(NORMS), "Exp Sin Add BatchNormalization", ["a n y", "e s"]),
    "only the norms": (lambda: parse(NORMS), "BatchNormalization", ["n y"]),
    "one value is output three times": (lambda: vectors("y = Exp(x)", outputs="y y y"), "Exp", ["y"]),
    "one value is read twice": (lambda: vectors("y = Add(x, x)"), "Add", ["y"]),
    "neither weight nor conv": (lambda: parse(WEIGHT_FROM_SIN), "", []),
    "the weight alone": (lambda: parse(WEIGHT_FROM_SIN), "Sin", ["s"]),
    "the conv alone": (lambda: parse(WEIGHT_FROM_SIN), "Conv", ["y"]),
    "weight and conv": (lambda: parse(WEIGHT_FROM_SIN), "Sin Conv", ["s y"]),
    "a long detour": (lambda: vectors(SIX_COSINES), "Sin Add", ["c0", "y"]),
    "shared inputs and outputs": (
        lambda: vectors("a = Sin(x) b = Cos(x) c = Add(a, b) u = Neg(c) v = Abs(c) y = Mul(u, v)"),
        "Sin Cos Add",
        ["a b c"],
    ),
    "the dense layers of a perceptron": (
        lambda: parse("""g (float[N,2] x) => (float[N,2] y) <float[2,2] w = {1, 2, 3, 4}, float[2] b = {1, -1}> {
            h = Gemm(x, w, b) r = Relu(h) o = Gemm(r, w, b) y = Softmax(o) }"""),
        "Gemm",
        ["h", "o"],
    ),
    "an inner value is a graph output": (lambda: vectors("a = Exp(x) y = Relu(a)", "y a"), "Exp Relu", ["a y"]),
    "outputs are read as u, v, u": (
        lambda: vectors("u = Sin(x) v = Cos(u) p = Neg(u) q = Abs(v) r = Exp(u)", "p q r"),
        "Sin Cos",
        ["u v"],
    ),
    "outputs are read as u, u, v": (lambda: vectors("u = Sin(x) v = Cos(u) y = Sum(u, u, v)"), "Sin Cos", ["u v"]),
    "an input is passed through": (lambda: vectors("y = Exp(x)", "x y"), "Exp", ["y"]),
    "nothing reads the group": (lambda: vectors("dead = Sin(x) y = Exp(x)"), "Sin", ["dead"]),
    "the group has no input": (
        lambda: vectors("c = Constant<value = float {2}>() y = Mul(x, c)"),
        "Constant",
        ["c"],
    ),
    "omitted inputs and unused outputs": (
        lambda: parse("""g (float[4] x) => (float[2] y) <float top = {0.5}> {
            c = Clip(x, , top) y, rest = Split<num_outputs = 2>(c) }"""),
        "Clip Split",
        ["c y"],
    ),
    "a shape is a constant outside the group": (
        lambda: parse("g (float[4] x) => (float[2,2] y) <int64[2] s = {2, 2}> { r = Reshape(x, s) y = Neg(r) }"),
        "Reshape Neg",
        ["r y"],
    ),
}


@pytest.mark.parametrize("stateful", [False, True])
@pytest.mark.parametrize("scenario", SCENARIOS)
def test_scenario(scenario, stateful, tmp_path):
    build, op_types, expected = SCENARIOS[scenario]
    model = build()
    names = [node.name for node in model.graph if node.op_type in op_types.split()]
    parted = checked(model, rule(lambda: Named(names)) if stateful else gw.ByOpName(op_types.split()))
    assert groups_of(parted) == expected
    for function in parted.functions.values():
        assert function.domain != ""
        assert len(set(function.outputs)) == len(function.outputs)

    gw.save(parted, tmp_path / "parted.onnx")
    loaded = gw.load(tmp_path / "parted.onnx")
    assert groups_of(loaded) == expected
    feeds = feeds_for(model)
    results = gw.compile(loaded, backend=[], threads=1).run(feeds)
    assert_same([results[value.name] for value in model.graph.outputs], run_peer(model, feeds))


def test_a_value_crosses_the_boundary_once():
    parted = checked(vectors("a = Add(x, x) b = Mul(a, x) y = Sub(b, b)"), gw.ByOpName(["Add", "Mul"]))
    call = parted.graph[0]
    assert ([value.name for value in call.inputs], [value.name for value in call.outputs]) == (["x"], ["b"])


def test_unconnected_nodes_can_share_a_group():
    model = vectors("a = Sin(x) b = Sin(z) c = Add(a, b) y = Sin(c)", inputs="x z")
    assert groups_of(checked(model, gw.ByOpName(["Sin"]))) == ["a", "b", "y"]
    assert groups_of(checked(model, gw.ByOpName(["Sin"], connected=False))) == ["a b", "y"]


def test_an_early_node_joins_its_late_reader():
    model = vectors("early = Sin(x) a = Sin(x) gap = Cos(a) y = Add(gap, early)")
    assert groups_of(checked(model, gw.ByOpName(["Sin", "Add"]))) == ["a", "early y"]


@pytest.mark.parametrize(("opset", "ir_version"), [(7, 3), (9, 4), (11, 6), (13, 7), (21, 10)])
def test_old_models_keep_their_meaning(opset, ir_version):
    model = parse(
        """g (float[2,3,2] x, float[2] w) => (float[2,3,2] y) { a = Mul(x, w) y = Softmax<axis = 1>(a) }""",
        opset,
        ir_version,
    )
    model.graph.inputs[1].const_value = ir.tensor(np.array([1, 2], np.float32))
    model.graph.register_initializer(model.graph.inputs[1])
    parted = checked(model, [gw.ByOpName(["Softmax"]), "static_shape"])
    assert parted.opset_imports[""] == opset
    # Before IR version 4, an input with an initializer is a constant, and it must stay one.
    assert [value.name for value in parted.graph.inputs] == (["x"] if ir_version < 4 else ["x", "w"])


NESTED_BODIES = """g (float[4] x) => (float[4] y) <int64 count = {3}, bool yes = {1}> {
    outer = Sin(x)
    y = Loop(count, yes, x) <body = b (int64 i, bool going, float[4] v) => (bool again, float[4] w) {
        again = Identity(going)
        p = Sin(v) q = Add(p, outer)
        w = If(going) <
            then_branch = t () => (float[4] s) { r = Add(q, outer) s = Sin(r) },
            else_branch = e () => (float[4] n) { n = Neg(q) }>
    }>
}"""


def test_only_recursive_properties_enter_bodies():
    model = parse(NESTED_BODIES)
    assert groups_of(checked(model, gw.ByOpName(["Sin", "Add"]))) == ["outer"]
    assert groups_of(checked(model, gw.ByOpName(["Sin", "Add"], recursive=True))) == ["outer", "p q", "r s"]


def test_a_scan_body_is_entered():
    model = parse("""g (float[2] start, float[3,2] x) => (float[2] y) {
        y = Scan(start, x) <num_scan_inputs = 1, body = b (float[2] s, float[2] row) => (float[2] t) {
            u = Sin(row) t = Add(s, u) }> }""")
    assert groups_of(checked(model, gw.ByOpName(["Sin", "Add"], recursive=True))) == ["t u"]


def test_control_flow_with_groups_inside_can_be_grouped_itself():
    model = parse(NESTED_BODIES)
    parted = checked(model, [gw.ByOpName(["Sin", "Add"], recursive=True), gw.ByOpName(["Loop"])])
    assert groups_of(parted) == ["outer", "y"]
    feeds = feeds_for(model)
    assert_same(gw.compile(parted, backend=[], threads=1).run(feeds).values(), run_peer(model, feeds))


def test_a_call_of_the_users_own_function_can_be_grouped():
    model = parse(
        """g (float[4] x) => (float[4] y) { a = local.Twice(x) y = Neg(a) }
        <domain: "local", opset_import: ["": 18]> Twice (v) => (w) { w = Add(v, v) }""",
        imports=', "local": 1',
    )
    assert groups_of(checked(model, gw.ByOpName(["local::Twice", "Neg"]))) == ["a y"]


def test_partitioning_twice_makes_no_clash_of_names():
    once = checked(vectors("a = Sin(x) b = Cos(a) y = Neg(b)"), gw.ByOpName(["Sin"]))
    assert groups_of(checked(once, gw.ByOpName(["Neg"]))) == ["a", "y"]


def test_metadata_is_kept():
    model = vectors("a = Sin(x) y = Cos(a)", ir_version=10)
    model.doc_string, model.producer_name = "about", "me"
    for holder in (model, model.graph, model.graph[0], model.graph.outputs[0]):
        holder.metadata_props["key"] = "value"
    parted = ir.from_proto(ir.to_proto(checked(model, gw.ByOpName(["Sin", "Cos"]))))
    inner = find_group(parted, parted.graph[0]).function[0]
    assert (parted.doc_string, parted.producer_name) == ("about", "me")
    for holder in (parted, parted.graph, inner, parted.graph.outputs[0]):
        assert holder.metadata_props["key"] == "value"


def test_a_model_without_matches_is_unchanged():
    model = vectors("y = Sin(x)")
    assert serialize(gw.partition(model, gw.ByOpName(["Cos"]))) == serialize(model)


def test_the_bytes_do_not_depend_on_the_process():
    from tests.partitioner.test_random_graphs import digest

    script = "from tests.partitioner.test_random_graphs import digest; print(digest())"
    other = subprocess.run(
        [sys.executable, "-c", script],
        env={**os.environ, "PYTHONHASHSEED": "12345"},
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
        check=True,
    )
    assert other.stdout.strip() == digest()
