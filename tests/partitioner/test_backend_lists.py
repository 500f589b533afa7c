import warnings

import numpy as np
import onnx_ir as ir
import pytest

import graphweld as gw
from tests.graph.support import parse
from tests.partitioner.support import checked, rule, vectors
from tests.small_models import normal

LAYERS = """(float[1,8,9,9] x) => (float[1,8,9,9] y) {
    a = Conv(x, w)  b = Relu(a)  c = Conv(b, w)  y = Transpose<perm=[0,1,3,2]>(c) }"""


@pytest.mark.parametrize("first", ["cpu", "cpu_quantize"])
def test_a_later_property_sees_the_groups_and_regions_come_last(first):
    mine = rule(lambda: gw.Chain(gw.Step(kind="conv:1")), name="mine")
    parted = checked(parse(LAYERS, w=normal(8, 8, 1, 1)), [first, mine])
    assert [node.metadata_props["graphweld.property"] for node in parted.graph] == ["static_shape"]
    assert [function.metadata_props["graphweld.property"] for function in parted.functions.values()].count("mine") == 2


def test_the_delegate_may_follow_the_cpu_backend():
    checked(parse(LAYERS, w=normal(8, 8, 1, 1)), ["cpu", "onnxruntime"])
    body = "a = Relu(x)  b = Neg(a)  n = NonZero(b)  c = Cast<to=1>(n)  d = Sin(c)  y = ReduceSum<keepdims=0>(d)"
    checked(parse(f"(float[n,4] x) => (float y) {{ {body} }}"), ["cpu", "onnxruntime"])


def test_an_adjust_pass_may_swap_a_constant():
    def adjust(self, subgraph):
        subgraph.nodes[0].replace_input_with(1, ir.Value(const_value=ir.tensor(np.float32(3))))

    model = parse("(float[1] x) => (y) { y = Mul(x, old) }", old=np.float32(2))
    parted = gw.partition(model, rule(lambda: gw.Chain("Mul"), base=gw.AdjustProperty, adjust=adjust))
    assert len(parted.graph.initializers) == 1
    assert gw.compile(parted).run({"x": [1]})["y"] == 3


def test_an_option_that_nothing_reads_gets_a_warning():
    with pytest.warns(gw.GraphweldWarning, match="the option 'static_aloc'; they looked for .*static_alloc"):
        gw.compile(vectors("y = Relu(x)"), options={"static_aloc": False})
    with pytest.warns(gw.GraphweldWarning, match="the option 'level'"):
        gw.partition(vectors("y = Relu(x)"), "static_shape", level=2, static_alloc=False)


@pytest.mark.parametrize(
    "reader",
    [
        {"pre_partition": lambda self, model, options: options["level"]},
        {"pre_partition": lambda self, model, options: dict(options)},
        {"create_node": lambda self, subgraph: subgraph.options.get("level") and None},
        {"create_kernel": lambda self, group: group.options.get("level") and None},
    ],
)
def test_an_option_may_be_read_in_any_hook(reader):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        gw.compile(vectors("y = Relu(x)"), [rule(lambda: gw.Chain("Relu"), **reader), "cpu"], options={"level": 2})
