import numpy as np
import onnx.parser
import onnx_ir as ir
import pytest

import graphweld as gw
from graphweld.graph import prepare as preparing
from graphweld.partitioner.expanding import ExpandOperators
from tests.graph.support import parse
from tests.partitioner.support import rule
from tests.peer import run_peer
from tests.small_models import normal

MODEL = onnx.parser.parse_model("""
    <ir_version: 10, opset_import: ["" : 20, "com.microsoft" : 1]>
    case (float[4] x) => (float[4] y) { a = Neg(x)  b = com.microsoft.Gelu(a)  y = Add(b, x) }""")
FEEDS = {"x": np.float32([-2, -0.5, 0.5, 2])}


class Ones(gw.ByOpName):
    def create_kernel(self, group):
        return np.ones_like


class Everything(gw.Property):
    def create_selector(self):
        return lambda node: True


def test_nested_groups_without_a_kernel_run_their_contributed_operators():
    parted = gw.partition(MODEL, [gw.ByOpName(["Gelu"]), Everything()])
    assert len(parted.graph) == 1
    np.testing.assert_allclose(gw.compile(parted).run(FEEDS)["y"], run_peer(MODEL, FEEDS)[0], atol=1e-6)
    assert len(parted.graph) == 1


@pytest.mark.parametrize("backend", ["cpu", [Ones(["Gelu"]), "cpu"]])
def test_a_saved_group_runs_its_nodes_only_if_its_kernel_is_missing(backend, tmp_path):
    gw.save(gw.partition(MODEL, [Ones(["Gelu"])]), tmp_path / "parted.onnx")
    expected = run_peer(MODEL, FEEDS)[0] if backend == "cpu" else FEEDS["x"] + 1
    np.testing.assert_allclose(gw.compile(tmp_path / "parted.onnx", backend).run(FEEDS)["y"], expected, atol=1e-6)


WHOLE = {
    "Einsum": 'a = Einsum<equation="bij,bkj->bik">(x, x)',
    "Attention": "a = Attention<q_num_heads=2, kv_num_heads=2>(x, x, x)",
    "InstanceNormalization": "a = InstanceNormalization(x, gain, gain)",
    "com.microsoft::SkipLayerNormalization": "a = com.microsoft.SkipLayerNormalization(x, x, gain)",
    "com.microsoft::MultiHeadAttention": "a = com.microsoft.MultiHeadAttention<num_heads=2>(x, x, x)",
}
BATCH = {"x": normal(3, 4, 4)}


def around(operator):
    body = f"{WHOLE[operator]}  y = Neg(a)"
    return parse(f"(float[n,4,4] x) => (y) {{ {body} }}", opset=23, gain=normal(4))


def taking(operator, **members):
    return rule(lambda: gw.Chain(operator), name="mine", **members)


@pytest.mark.parametrize("operator", WHOLE)
def test_a_property_sees_an_operator_whole_and_with_its_shape(operator):
    shapes = []

    def create_kernel(self, group):
        shapes.append((group.node.outputs[0].dtype.name, *map(str, group.node.outputs[0].shape)))
        return lambda x, *rest: x

    session = gw.compile(around(operator), [taking(operator, create_kernel=create_kernel), "cpu"])
    np.testing.assert_array_equal(session.run(BATCH)["y"], -BATCH["x"])
    assert shapes == [("FLOAT", "n", "4", "4")]


@pytest.mark.parametrize("operator", WHOLE)
def test_it_runs_whether_or_not_a_property_takes_it(operator):
    model = around(operator)
    (expected,) = run_peer(model, BATCH)
    kept = [ExpandOperators(keep=operator), taking(operator), "cpu"]
    for backend in [], "static_shape", [taking("Cos"), "cpu"], [taking(operator), "cpu"], kept:
        session = gw.compile(model, backend)
        np.testing.assert_allclose(session.run(BATCH)["y"], expected, atol=1e-4)
        assert "reference" not in {step.tier for step in session.placement()}
    assert "mine" in {step.property for step in session.placement()}


@pytest.mark.parametrize(
    ("backend", "expected"),
    [("cpu", 1), ([ExpandOperators(keep="Attention"), taking("Attention"), "cpu"], 1), ([taking("Cos"), "cpu"], 2)],
)
def test_the_graph_is_swept_again_only_for_what_is_left_to_expand(backend, expected, monkeypatch):
    model, sweeps, annotate = around("Attention"), [], preparing.annotate
    monkeypatch.setattr(preparing, "annotate", lambda inference: sweeps.append(annotate(inference)))
    assert gw.partition(model, backend).opset_imports[""] == 23
    assert len(sweeps) == expected


def test_an_earlier_property_does_not_change_where_float16_is_rounded():
    model = parse(
        "(float16[2,4,8] x) => (y) { a = Sin(x)  b = Attention<q_num_heads=2, kv_num_heads=2>(a, a, a)  y = Exp(b) }",
        opset=23,
    )
    feeds = {"x": normal(2, 4, 8).astype(np.float16)}
    np.testing.assert_array_equal(*(gw.compile(model, b).run(feeds)["y"] for b in ("cpu", [taking("Cos"), "cpu"])))


def test_a_model_with_a_plug_in_for_a_contributed_operator_passes_the_full_check():
    onnx.checker.check_model(ir.to_proto(gw.partition(MODEL, [Ones(["Gelu"]), "cpu"])), full_check=True)
