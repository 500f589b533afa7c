import json
from pathlib import Path

import onnx
import pytest

import graphweld as gw
from tests.small_models import dense, normal, parse


@pytest.mark.parametrize("model", ["m.onnx", "m.gweld"])
def test_steps_match_the_placement(graphweld, model):
    session = gw.compile("m.onnx")
    session.save("m.gweld")
    report = json.loads(graphweld(f"explain {model} --shape x=5x8 --json"))
    steps = report["steps"]
    assert [(tuple(step["nodes"]), step["kernel"], step["tier"]) for step in steps] == [
        (step.nodes, step.kernel, step.tier) for step in session.placement()
    ]
    assert sum(step["share"] for step in steps) == pytest.approx(1)
    assert sum(step["flops"] for step in steps) == 2 * 5 * 8 * 8
    assert [node["reads"] for node in report["graph"]] == [[], *([at] for at in range(len(report["graph"]) - 1))]


def test_the_story_of_one_node(graphweld):
    assert graphweld("explain m.onnx --node biased --runs 0").startswith(
        "biased_node (Add)\n    runs in step product_node"
    )
    assert "no node" in graphweld("explain m.onnx --node absent --runs 0", status=1)


def test_a_near_miss_has_its_reason(graphweld):
    model = parse(
        "g (float[1, 2, 4, 4] x) => (float[1, 2, 4, 4] y, float[1, 2, 4, 4] c) { c = Conv(x, w) y = Relu(c) }",
        w=normal(2, 2, 1, 1),
    )
    onnx.save(model, "m.onnx")
    assert "not fused: c is also a graph output" in graphweld("explain m.onnx --html")
    assert "is also a graph output" in Path("explain.html").read_text()


def test_many_near_misses_are_condensed(graphweld):
    class Fussy(gw.ByOpName):
        def create_node(self, subgraph):
            return self.decline(f"{subgraph.nodes[0].name} is too plain")

    layers = " ".join(f"a{at} = Abs(x{at}) x{at + 1} = Sin(a{at})" for at in range(12))
    onnx.save(parse(f"g (float[4] x0) => (float[4] x12) {{ {layers} }}"), "m.onnx")
    gw.register("mine", Fussy(["Abs"]))
    text = graphweld("explain m.onnx --backend mine --runs 0")
    assert (text.count("too plain"), "and 11 more like it" in text) == (1, True)
    assert graphweld("explain m.onnx --backend mine --runs 0 --all").count("too plain") == 12


def test_what_each_property_took(graphweld):
    gw.register("mine", gw.ByOpName(["Add", "Relu"], name="tail"), gw.ByOpName(["MatMul"], name="head"))
    report = json.loads(graphweld("explain m.onnx --backend mine --disable head --runs 0 --json"))
    assert [(item["name"], item["taken"], item["note"]) for item in report["properties"]] == [
        ("tail", [["biased_node", "y_node"]], ""),
        ("head", [], "disabled"),
    ]
    assert [node["subgraph"] for node in report["graph"]] == [None, None, 0, 0, None]
    assert report["time_ms"] is None


def test_control_flow_bodies_are_drawn(graphweld):
    model = parse(
        """g (float[4] x, bool flag) => (float[4] y) {
            y = If (flag) <then_branch = t () => (float[4] p) { p = Relu(x) },
                           else_branch = e () => (float[4] q) { q = Neg(x) }>
        }"""
    )
    onnx.save(model, "m.onnx")
    graph = json.loads(graphweld("explain m.onnx --json"))["graph"]
    (choice,) = (node for node in graph if node["operator"] == "If")
    assert {graph[at]["operator"] for at in choice["reads"]} == {"input", "Relu", "Neg"}


def test_the_error_of_each_quantized_layer(graphweld):
    gw.save(gw.quantize(dense(64), [{"x": normal(16, 64)}]), "m.onnx")
    report = json.loads(graphweld("explain m.onnx --json"))
    (layer,) = report["quantization"]
    step = report["steps"][layer["step"]]
    assert (step["name"], step["quantization_error"]) == (layer["node"], layer["error"])
    assert layer["node"] == "product_node"
    assert 0 < layer["error"] < 0.1
    assert f"{layer['error']:.2e}" in graphweld("explain m.onnx")
