import numpy as np
import onnx_ir as ir
import pytest

import graphweld as gw
from tests.graph.support import operators, parse, prepared
from tests.small_models import normal


def run(model, **feeds):
    return list(gw.compile(ir.to_proto(model)).run(feeds).values())


@pytest.mark.parametrize("operands", ["empty, x", "x, empty"])
@pytest.mark.parametrize("placeholder", [(1, 0, 1), (0,)])
@pytest.mark.parametrize("shape", [(2, 3, 8), (2, 0, 8), (0, 3, 8)])
def test_a_constant_placeholder_lends_no_sizes(operands, placeholder, shape):
    text = f"(float[b,n,d] x) => (int64[3] y, float[?,?,?] c) {{ c = Concat<axis=1>({operands})  y = Shape(c) }}"
    sizes, joined = run(parse(text, empty=normal(*placeholder)), x=normal(*shape))
    assert tuple(sizes) == joined.shape == shape


@pytest.mark.parametrize("declared", ["[1,p,1]", "[a,p,e]", "[]"])
@pytest.mark.parametrize(
    ("first", "second", "right"),
    [((1, 0, 1), (2, 3, 8), (2, 3, 8)), ((1, 2, 1), (2, 0, 8), (1, 2, 1)), ((1, 2, 1), (1, 3, 1), (1, 5, 1))],
)
def test_an_operand_that_is_empty_only_at_run_time(declared, first, second, right):
    model = parse(f"""(float{declared} past, float[b,n,d] x) => (int64[3] y, float[?,?,?] z) {{
        c = Concat<axis=1>(past, x)  y = Shape(c)  z = Neg(c) }}""")
    sizes, joined = run(model, past=normal(*first), x=normal(*second))
    assert tuple(sizes) == joined.shape == right


def test_an_empty_operand_with_a_length_must_fit():
    model = parse("(float[b,n,d] x) => (float[?,?,?] y) { y = Concat<axis=1>(empty, x) }", empty=normal(1, 1, 0))
    with pytest.raises(gw.GraphweldError, match="Concat"):
        run(model, x=normal(2, 3, 8))


LOOP = """(float[n,3] x, int64 k) => (float[?,?,3] y, float[?,?,3] z, int64[3] sizes) {
    s = Shape(x)
    y, z = Loop(k, "") <body = b (int64 i, bool c) => (bool o, float[?,3] q, float[?,3] r) {
        o = Identity(c)  q = ConstantOfShape(s)  r = Concat<axis=0>(q, q) }>
    sizes = Shape(z) }"""


@pytest.mark.parametrize("opset", [11, 20])
@pytest.mark.parametrize("trips", [0, 1, 3])
def test_a_loop_keeps_its_free_axes(opset, trips):
    y, z, sizes = run(parse(LOOP, opset), x=normal(2, 3), k=np.array(trips))
    assert (y.shape, z.shape, tuple(sizes)) == ((trips, 2, 3), (trips, 4, 3), (trips, 4, 3))


def test_preparing_twice_reshapes_once():
    assert operators(prepared(prepared(parse(LOOP))))["Reshape"] == 2


@pytest.mark.parametrize("trips", [0, 2])
def test_a_scan_keeps_its_free_axes(trips):
    model = parse("""(float[t,n,3] x) => (float[n,t,3] y) {
        y = Scan<num_scan_inputs=1, scan_output_axes=[1],
            body = b (float[n,3] a) => (float[n,3] q) { q = Neg(a) }>(x) }""")
    x = normal(trips, 4, 3)
    np.testing.assert_array_equal(run(model, x=x)[0], -x.swapaxes(0, 1), strict=True)


def test_a_batched_scan_with_an_item_of_no_trips():
    text = """(int64[2] lengths, float[2,2,n] x) => (float[2,2,n] y) {
        y = Scan<num_scan_inputs=1, body = b (float[n] a) => (float[n] q) { q = Neg(a) }>(lengths, x) }"""
    x = normal(2, 2, 3)
    np.testing.assert_array_equal(run(parse(text, 8), lengths=np.array([0, 2]), x=x)[0], [0 * x[0], -x[1]])
