"""Every node of the user's file is accounted for, whichever way a rule changes the graph."""

import onnx_ir as ir
import pytest

import graphweld as gw
from graphweld.report.explain.gather import explain
from graphweld.rules import Editor
from tests.small_models import dense, normal, parse


def explained(model, backend="cpu", feeds=None, outputs=None):
    model = gw.load(model)
    settings = {"backend": backend, "disable": (), "options": None, "outputs": outputs}
    with gw.compile(model, **settings) as session:
        return explain("m", model, session, settings, feeds or {}, 2 if feeds else 0)


def stories(report):
    return {node.name.removesuffix("_node"): node for node in report.nodes}


def test_merged_projections_share_one_step():
    model = parse(
        "g (float[8, 8] x) => (float[8, 8] y) { p = MatMul(x, a) q = Add(p, c) k = MatMul(x, b) y = MatMul(q, k) }",
        a=normal(8, 8),
        b=normal(8, 8) + 1,
        c=normal(8),
    )
    report = explained(model)
    told = stories(report)
    assert told["p"].steps[0] == told["k"].steps[0] == told["q"].steps[0]
    assert "merge_projections" in told["k"].story
    assert sorted(report.steps[told["k"].steps[0]].nodes) == ["k_node", "p_node", "q_node"]
    assert any({"k_node", "p_node", "q_node"} <= set(step.nodes) for step in gw.compile(model).placement())


def test_what_simplifying_did():
    model = parse(
        """g (float[4] x) => (float[4] y, float[4] other) {
            folded = Neg(w)
            first = Mul(x, folded)
            second = Mul(x, folded)
            same = Identity(second)
            dead = Sin(x)
            y = Add(first, same)
            other = Cos(x)
        }""",
        w=normal(4),
    )
    told = stories(explained(model, outputs=["y"]))
    assert {name: node.fate for name, node in told.items() if node.fate != "runs"} == {
        "folded": "folded",
        "same": "removed",
        "dead": "removed",
        "other": "removed",
    }
    assert told["second"].steps == told["first"].steps
    assert "merged with first_node" in told["second"].story
    assert "fold_constants" in told["folded"].story
    assert "(identity)" in told["same"].story
    assert "--outputs" in told["other"].story


def test_a_convolution_keeps_its_name_and_near_misses_name_no_group():
    model = parse(
        """g (float[1, 4, 6, 6] x) => (float[1, 4, 6, 6] y) <int64[8] p = {0, 0, 1, 1, 0, 0, 1, 1}> {
            padded = Pad(x, p)
            conv = Conv(padded, w)
            y = Relu(conv)
        }""",
        w=normal(4, 4, 3, 3),
    )

    class Fussy(gw.Property):
        def create_selector(self):
            return lambda node: node.domain != ""

        def create_node(self, subgraph):
            return self.decline(f"{subgraph.nodes[0].name} is too plain")

    stages = [stage for stage in gw.backends.cpu.properties() if stage.name != "static_shape"]
    report = explained(model, [*stages, Fussy()])
    assert [(step.name, step.nodes) for step in report.steps] == [("conv_node", ["conv_node", "padded_node", "y_node"])]
    assert [(miss.nodes, miss.reason) for miss in report.near_misses] == [
        (["conv_node", "y_node"], "conv_node is too plain")
    ]
    assert "is too plain" in stories(report)["conv"].story


def by_hand(model):
    (old,) = (node for node in model.graph if node.op_type == "Abs")
    new = ir.node("Relu", old.inputs, name="unrelated")
    model.graph.insert_after(old, new)
    old.outputs[0].replace_all_uses_with(new.outputs[0])
    model.graph.remove(old, safe=True)


def by_editor(model):
    (old,) = (node for node in model.graph if node.op_type == "Abs")
    build = Editor(model).after(old)
    build.finish([build.op("Relu", old.inputs[0])])


def in_a_copy(model):
    copy = model.clone()
    by_hand(copy)
    (new,) = (node for node in copy.graph if node.op_type == "Relu")
    new.outputs[0].name = "b"
    return copy


@pytest.mark.parametrize("rewrite", [by_hand, by_editor, in_a_copy])
def test_a_pass_need_not_know_of_stories(rewrite):
    report = explained(parse("g (float[4] x) => (float[4] y) { a = Exp(x) b = Abs(a) y = Sin(b) }"), [rewrite])
    assert [(step.name, step.operators) for step in report.steps] == [
        ("a_node", ["Exp"]),
        ("b_node", ["Relu"]),
        ("y_node", ["Sin"]),
    ]
    told = stories(report)
    assert f"rewritten as Relu ({rewrite.__name__})" in told["b"].story
    assert "rewritten" not in told["a"].story


def test_the_nodes_of_functions_and_expansions():
    model = parse(
        """g (float[4, 8] x) => (float[4, 4] y) { a = local.Twice(x) y = Einsum <equation = "ik,jk->ij"> (a, x) }
        <domain: "local", opset_import: ["" : 17]> Twice (v) => (w) { w = Add(v, v) }"""
    )
    model.opset_import.add(domain="local", version=1)
    report = explained(model)
    told = stories(report)
    assert told["a"].steps == told["a_node/Add"].steps != []
    assert "MatMul" in report.steps[told["y"].steps[0]].operators
    assert {name for step in report.steps for name in step.nodes} == {"a_node", "a_node/Add", "y_node"}


def test_shapes_that_depend_on_the_data_are_those_of_the_run():
    model = parse(
        """g (float[n, 64] x, bool[n] keep) => (float[?, 64] y) {
            kept = Compress <axis = 0> (x, keep)
            product = MatMul(kept, w)
            y = Relu(product)
        }""",
        w=normal(64, 64),
    )
    x = normal(20, 64)
    rows = int((x[:, 0] > 0).sum())
    report = explained(model, feeds={"x": x, "keep": x[:, 0] > 0})
    step = report.steps[stories(report)["product"].steps[0]]
    assert (step.shapes, step.flops) == (f"{rows}x64, 64x64 -> {rows}x64", 2 * rows * 64 * 64)
    assert step.bytes == 4 * 64 * (64 + 2 * rows)


def test_a_partitioned_file_keeps_its_names():
    report = explained(gw.partition(dense()))
    assert {node.fate for node in report.nodes} == {"runs"}
    assert {node.name for node in dense().graph.node} <= {name for step in report.steps for name in step.nodes}


def test_a_quantized_table_keeps_its_name():
    model = parse(
        "g (int64[n] ids) => (float[n, 64] y) { rows = Gather(table, ids) y = MatMul(rows, w) }",
        table=normal(4096, 64),
        w=normal(64, 64),
    )
    quantized = gw.quantize(model, mode="full")
    assert "rows_node" not in [node.name for node in quantized.graph]
    assert [node.operator for node in explained(quantized).nodes if "rows_node" in node.replaces] == ["Gather"]


def test_layers_that_a_selection_moves_past_keep_their_names():
    model = parse(
        """g (float[2, 16, 8] x) => (float[2, 8] y) <int64 zero = {0}> {
            first = MatMul(x, w)
            bent = Tanh(first)
            second = MatMul(bent, w)
            y = Gather <axis = 1> (second, zero)
        }""",
        w=normal(8, 8),
    )
    report = explained(model)
    told = stories(report)
    assert [step.name for step in report.steps if step.flops] == ["first_node", "second_node"]
    assert all(node.fate == "runs" and "skip_unread_rows" in node.story for node in told.values())
