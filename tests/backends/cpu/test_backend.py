import onnx
import onnx_ir as ir
import pytest

import graphweld as gw
from graphweld.backends import cpu
from graphweld.graph.queries import bodies_of
from graphweld.partitioner import apply_backend
from tests.backends.cpu.cases import NORM, assert_same, build, declare_outputs, fuse, steps_of
from tests.peer import run_peer

INPUTS = f"float[B,8,4,4] x, float[8,8,3,3] kw, float[8,8] k1, float[8,8] k2, {NORM}"
BODY = """a = Pad(x, #[0,0,1,1,0,0,1,1])  c = Conv(a, kw)  n = BatchNormalization(c, kg, kb, km, kpv)  r = Relu(n)
    f = Reshape(r, #[0,8,16])  t = Transpose<perm=[0,2,1]>(f)  l = LayerNormalization(t, kg, kb)
    q = MatMul(l, k1)  e = MatMul(l, k2)  u = Transpose<perm=[0,2,1]>(e)  m = MatMul(q, u)  s = Mul(m, #0.05)
    p = Softmax(s)  o = MatMul(p, l)  i = Identity(o)  d = MatMul(i, k1)  y = Add(d, l)"""
NAMES = [stage.name for stage in cpu.properties()]


@pytest.fixture(scope="module")
def case():
    model, feeds = build(INPUTS, BODY)
    expected = run_peer(model, feeds)
    declare_outputs(model, expected)
    return model, feeds, expected


def assert_runs(model, feeds, expected):
    proto = ir.to_proto(model)
    onnx.checker.check_model(proto, full_check=True)
    assert_same(run_peer(proto, feeds), expected)


def test_a_small_network_leaves_no_pass_over():
    assert fuse(INPUTS, BODY).steps == [
        "conv: Conv Relu",
        "layer_norm: LayerNormalization",
        "dense: MatMul",
        "attention: MatMul Mul Softmax MatMul",
        "dense_sum: MatMul Add",
    ]


@pytest.mark.parametrize("name", NAMES)
def test_each_property_can_be_switched_off(case, name):
    parted = gw.partition(case[0], "cpu", disable=[name])
    assert name not in {function.metadata_props["graphweld.property"] for function in parted.functions.values()}
    assert_runs(parted, *case[1:])


def test_names_are_distinct():
    names = [name for name in NAMES if name != "expand_operators"]  # it runs before and after whole_attention
    assert len(set(names)) == len(names)


@pytest.mark.parametrize("alias", ["onednn", "ONEDNN", "MKLDNN"])
def test_has_mxnets_names(case, alias):
    assert ir.to_proto(gw.partition(case[0], alias)) == ir.to_proto(gw.partition(case[0], "cpu"))


@pytest.mark.parametrize("first_without", [[], ["static_shape"], ["static_shape", "dense_sum", "fold_pad"]])
def test_partitions_a_partitioned_model(case, first_without):
    twice = gw.partition(ir.to_proto(gw.partition(case[0], "cpu", disable=first_without)), "cpu")
    assert_runs(twice, *case[1:])
    assert_same(gw.compile(twice).run(case[1]).values(), case[2])


def test_is_right_on_a_model_without_types_and_shapes(case):
    model = ir.from_proto(case[0])
    apply_backend(model, "cpu")
    assert_runs(model, *case[1:])


def test_training_keeps_every_weight(case):
    parted = gw.partition(case[0], "cpu", training=True)
    for tensor in case[0].graph.initializer:
        if tensor.name.startswith("k"):
            assert parted.graph.initializers[tensor.name].const_value.tobytes() == tensor.raw_data


def test_enters_control_flow():
    branch = """{0} () => (float[B,8,4,4] {0}) {{
        c{0} = Conv(x, kw)  n{0} = BatchNormalization(c{0}, kg, kb, km, kpv)  {0} = {1}(n{0}) }}"""
    body = f"y = If(go) <then_branch = {branch.format('t', 'Relu')}, else_branch = {branch.format('e', 'Tanh')}>"
    outcome = fuse(f"float[B,8,4,4] x, bool go, float[8,8,1,1] kw, {NORM}", body)
    bodies = [steps_of(outcome.model, graph) for graph in bodies_of(outcome.nodes("If")[0])]
    assert sorted(bodies) == [["conv: Conv Relu"], ["conv: Conv Tanh"]]


def test_a_captured_value_stops_a_fusion():
    branches = (
        "then_branch = t () => (float[B,8] p) { p = Neg(m) }, else_branch = e () => (float[B,8] q) { q = Neg(x) }"
    )
    outcome = fuse(
        "float[B,8] x, bool go, float[8,8] kw", f"m = MatMul(x, kw)  r = Relu(m)  y = If(go) <{branches}>", "r, y"
    )
    assert outcome.steps == ["dense: MatMul", "Relu", "If"]
    assert outcome.declined("in a control-flow body")
