import re

import numpy as np
import onnx_ir as ir
import pytest

from graphweld.graph.shapes import infer_shapes
from tests.graph.support import parse
from tests.peer import run_peer
from tests.small_models import normal

CONSTANTS = {
    "zero": [0],
    "one": [1],
    "two": [2],
    "back": [-1],
    "end": [2**63 - 1],
    "start": [-(2**63)],
    "first": 0,
    "second": 1,
    "pads": [0, 1, 2, 0, 0, 3, -1, 0],
    "scales": np.array([1, 1, 2, 1.5], np.float32),
    "w": normal(4, 4, 3, 3),
}


def inferred(text, opset=20, **constants):
    model = parse(text, opset, **CONSTANTS, **constants)
    infer_shapes(model)
    return model


def sizes(value):
    """The shape as text, with a question mark for a size that has only a made-up name."""
    return None if value.shape is None else re.sub(r"unknown_\d+", "?", ",".join(map(str, value.shape)))


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("y = Flatten<axis=2>(x)", "4*n,6*h"),
        ("y = Concat<axis=2>(x, x, x)", "n,4,3*h,6"),
        ("y = Pad(x, pads)", "n,8,h+1,6"),
        ("y = Slice(x, one, end, two)", "n,4,-1*min(h,1)+h,6"),
        ("y = Slice(x, back, start, one, back)", "n,4,h,6"),
        ("y = Conv<pads=[1,1,1,1], strides=[1,2]>(x, w)", "n,4,h,3"),
        ("y = Conv<strides=[2,1]>(x, w)", "n,4,((h-1)//(2)),4"),
        ('y = Conv<auto_pad="SAME_UPPER", strides=[2,2]>(x, w)', "n,4,((h+1)//(2)),3"),
        ("y = ConvTranspose<strides=[2,2]>(x, w)", "n,4,2*h+1,13"),
        ("y = MaxPool<kernel_shape=[2,3], strides=[2,2], ceil_mode=1>(x)", "n,4,?,3"),
        ("y = Resize(x, , scales)", "n,4,2*h,9"),
        ("y = ReduceSum<keepdims=0>(x, two)", "n,4,6"),
        ("a, y = Split<axis=1, num_outputs=2>(x)", "n,2,h,6"),
        ("y = DepthToSpace<blocksize=2>(x)", "n,1,2*h,12"),
        ('y = Einsum<equation="...ij,...kj">(x, x)', "n,4,h,h"),
        ("y = NonZero(x)", "4,?"),
        ("a, y = TopK(x, two)", "n,4,h,2"),
        ("y = EyeLike<dtype=7>(m)", "n,h"),
        ("s = SequenceConstruct(x, x)  y = SequenceAt(s, second)", "n,4,h,6"),
        ("s = Shape(m)  t = Concat<axis=0>(s, back)  y = Reshape(x, t)", "n,h,24"),
        ("s = Size(m)  y = Range(first, s, second)", "h*n"),
        ("s = Shape(m)  d = Mul(s, two)  y = ConstantOfShape(d)", "2*n,2*h"),
        ("s = Shape(m)  e = Equal(s, back)  t = Where(e, one, s)  y = Expand(first, t)", "n,h"),
    ],
)
def test_inferred_shapes_are_those_of_a_run(body, expected):
    text = f"(float[n,4,h,6] x, float[n,h] m) => (y) {{ {body} }}"
    (output,) = inferred(text).graph.outputs
    assert sizes(output) == expected
    for n, h in ((1, 3), (3, 8)):
        (result,) = run_peer(parse(text, **CONSTANTS), {"x": normal(n, 4, h, 6), "m": normal(n, h)})
        assert output.dtype.numpy() == result.dtype
        for dim, size in zip(output.shape, result.shape, strict=True):
            assert "unknown" in str(dim) or eval(str(dim), {"n": n, "h": h}) == size


def test_stale_annotations_are_replaced():
    model = inferred("(float[n,3] x) => (float[1,3] y) <int64[1,3] r> { r = Relu(x)  y = Neg(r) }")
    assert [(sizes(node.outputs[0]), node.outputs[0].dtype) for node in model.graph] == [("n,3", ir.DataType.FLOAT)] * 2


def test_axes_without_a_name_are_not_taken_for_equal():
    model = inferred("(float[?,3] a, float[?,3] b) => (y, z) { y = Relu(a)  z = Relu(b) }")
    first, second = model.graph.outputs
    assert first.shape[0] != second.shape[0]


def test_an_output_keeps_its_authors_name_unless_that_claims_too_much():
    model = inferred("(float[n] x) => (int64[1,found] y, int64[1,n] z) { y = NonZero(x)  r = Relu(x)  z = NonZero(r) }")
    assert [sizes(value) for value in model.graph.outputs] == ["1,found", "1,?"]


def test_an_unknown_operator_gives_its_declared_type_and_rank():
    model = inferred("(float[2] x) => (y) <float[2] u> { u = local.Mystery(x)  y = Relu(u) }")
    assert (model.graph.outputs[0].dtype, sizes(model.graph.outputs[0])) == (ir.DataType.FLOAT, "?")


def test_branches_agree_on_what_they_can():
    model = inferred(
        """(bool c, float[n,3] x) => (y) { y = If(c) <
            then_branch = t () => (p) { p = Relu(x) }, else_branch = e () => (q) { q = Concat<axis=0>(x, x) }> }"""
    )
    assert sizes(model.graph.outputs[0]) == "?,3"


def test_a_loop_keeps_the_sizes_that_its_body_keeps():
    model = inferred(
        """(int64 count, float[2,3] x) => (same, grown, stacked) {
            same, grown, stacked = Loop(count, , x, x) <body = b (i, go, a, float[2,3] g) => (again, p, q, r) {
                again = Identity(go)  p = Neg(a)  q = Concat<axis=0>(g, a)  r = Relu(a) }> }"""
    )
    assert [sizes(value) for value in model.graph.outputs] == ["2,3", "?,3", "?,2,3"]
    assert [sizes(value) for value in model.graph[0].attributes["body"].value.inputs] == ["", "", "2,3", "?,3"]


def test_a_loop_may_declare_its_counter_as_a_vector():
    model = inferred(
        """(int64 count) => (all) {
            all = Loop(count, ) <body = b (int64[1] i, bool[1] go) => (again, r) { again = Not(go)  r = Neg(i) }> }"""
    )
    assert sizes(model.graph.outputs[0]) == "?,1"


def test_a_scan_takes_one_axis_and_adds_another():
    model = inferred(
        """(float[3] total, float[3,n] x) => (last, all) {
            last, all = Scan<num_scan_inputs=1, scan_input_axes=[1], scan_output_axes=[-1],
                body = b (a, row) => (p, q) { p = Add(a, row)  q = Neg(p) }>(total, x) }"""
    )
    assert [sizes(value) for value in model.graph.outputs] == ["3", "3,n"]


def test_a_function_is_inferred_for_each_call():
    model = inferred(
        """(float[2,3] a, float[4,3] b) => (y, z) { y = local.Twice<along=0>(a)  z = local.Twice<along=1>(b) }
        <domain: "local", opset_import: ["" : 20]> Twice <along> (x) => (y) { y = Concat<axis: int = @along>(x, x) }"""
    )
    assert [sizes(value) for value in model.graph.outputs] == ["4,3", "4,6"]
    (function,) = model.functions.values()
    assert sizes(function.outputs[0]) == "4,None"


@pytest.mark.parametrize(
    "body", ["y = Transpose<perm=[5,0]>(x)", "y = Concat<axis=9>(x, x)", "y = MatMul(x)", "y = Conv(x, x)"]
)
def test_a_malformed_node_is_left_for_the_run_to_report(body):
    assert inferred(f"(float[2,3] x) => (y) {{ {body} }}").graph.outputs[0].shape is None
