import numpy as np
import onnx
import onnx_ir as ir
import pytest

import graphweld as gw
from tests.autodiff.checking import run_in_onnxruntime
from tests.operators.oracle import normal


def parse(graph, opset=18, ir_version=10, functions=""):
    header = f'<ir_version: {ir_version}, opset_import: ["": {opset}, "local": 1]>'
    return onnx.parser.parse_model(f"{header} g {graph} {functions}")


def run(model, **feeds):
    """The gradients, on which both runtimes must agree."""
    ours, theirs = gw.compile(model).run(feeds), run_in_onnxruntime(model, feeds)
    for name, value in ours.items():
        np.testing.assert_allclose(value, theirs[name], rtol=1e-5, atol=1e-5)
    return ours


TWO_OUTPUTS = """(float[2] x, float[2] unused, int64 k) => (float[2] y, float[2] z, bool[2] b) <float[2] w = {3, 4}> {
    y = Mul(x, w)  z = Mul(x, x)  b = Less(y, z) }"""
FEEDS = {"x": np.float32([1, 2]), "unused": np.float32([0, 0]), "k": np.array(0)}


def test_the_float_outputs_are_summed_unless_one_is_named():
    results = run(gw.grad(parse(TWO_OUTPUTS), wrt=["w", "x", "unused", "w"]), **FEEDS)
    assert list(results) == ["y", "z", "b", "w_grad", "x_grad", "unused_grad"]
    assert [value.tolist() for value in results.values()][3:] == [[1, 2], [5, 8], [0, 0]]
    assert run(gw.grad(parse(TWO_OUTPUTS), wrt="x", output="z"), **FEEDS)["x_grad"].tolist() == [2, 4]


def test_the_given_model_is_left_alone():
    model = gw.load(parse(TWO_OUTPUTS, opset=11))
    before = ir.to_proto(model)
    gw.grad(model, ["x"])
    assert ir.to_proto(model) == before


def test_weights_that_look_foldable_or_equal_keep_their_own_gradients():
    model = parse("""(float[1,2] x) => (float[1,2] y)
        <float[2,2] w = {1,2,3,4}, float[2] a = {0,0}, float[2] b = {0,0}> {
        t = Transpose(w)  shifted = Add(x, a)  p = MatMul(shifted, t)  y = Add(p, b) }""")
    for source in (model, gw.partition(model, "cpu", training=True)):
        results = run(gw.grad(source, ["w", "a", "b"]), x=np.float32([[5, 6]]))
        assert [results[f"{name}_grad"].tolist() for name in "wab"] == [[[5, 6], [5, 6]], [4, 6], [1, 1]]


def test_a_weight_that_was_rewritten_for_inference_is_refused(tmp_path):
    model = parse("""(float[1,2] x) => (float[1,2] y)
        <float[2,2] tied = {1,2,3,4}, float[2] a = {1,2}, float[2] b = {1,2}, float[2] alone = {3,4}> {
        t = Transpose(tied)  p = MatMul(x, tied)  q = Mul(p, a)  r = MatMul(q, t)  s = Mul(r, b)
        y = Add(s, alone) }""")
    gw.save(gw.partition(gw.partition(model, "cpu"), "static_shape"), tmp_path / "parted.onnx")
    for name in ("tied", "a", "b"):
        with pytest.raises(gw.GraphweldError, match=f"'{name}'.*training=True"):
            gw.grad(tmp_path / "parted.onnx", [name])
    assert run(gw.grad(tmp_path / "parted.onnx", ["alone"]), x=np.float32([[5, 6]]))["alone_grad"].tolist() == [1, 1]


def test_an_optional_input_is_differentiated_at_the_value_given():
    derived = gw.grad(parse("(float[1] w) => (float[1] y) <float[1] w = {3}> { y = Mul(w, w) }"), ["w"])
    assert run(derived)["w_grad"] == 6
    assert run(derived, w=np.float32([5]))["w_grad"] == 10


def test_old_files_list_their_weights_as_inputs():
    model = parse("(float[1] x, float[1] w) => (float[1] y) <float[1] w = {3}> { y = Mul(x, w) }", 7, ir_version=3)
    assert run(gw.grad(model, ["w"]), x=np.float32([2]))["w_grad"] == 2


@pytest.mark.parametrize("rows", [1, 3])
def test_a_free_axis_may_turn_out_to_broadcast(rows):
    derived = gw.grad(parse("(float[n,2] a, float[m,2] b) => (float[k,2] y) { y = Add(a, b) }"), ["a", "b"])
    results = run(derived, a=normal(rows, 2), b=normal(3, 2))
    np.testing.assert_array_equal(results["a_grad"], np.full((rows, 2), 3 / rows))


@pytest.mark.parametrize("backend", [[], "static_shape", "cpu"])
@pytest.mark.parametrize("keep", [[True, False, True, True], [False] * 4])
def test_gradients_cross_a_data_dependent_shape_between_regions(backend, keep):
    model = parse("""(float[n,3] x, bool[n] keep) => (float[2,k,3] y) <int64[1] first = {0}> {
        e = Exp(x)  t = Transpose(e)  c = Compress<axis=1>(t, keep)  back = Transpose(c)  s = Sin(back)
        u = Unsqueeze(s, first)  v = Unsqueeze(back, first)  y = Concat<axis=0>(u, v) }""")
    parted, x, keep = gw.partition(model, backend, training=True), normal(4, 3), np.array(keep)
    assert bool(parted.functions) == bool(backend)
    expected = keep[:, None] * np.exp(x) * (np.cos(np.exp(x)) + 1)
    np.testing.assert_allclose(run(gw.grad(parted, ["x"]), x=x, keep=keep)["x_grad"], expected, atol=1e-5)


def test_local_functions_and_name_clashes():
    function = '<domain: "local", opset_import: ["": 18]> Cube (a) => (b) { s = Mul(a, a)  b = Mul(s, a) }'
    model = parse("(float[1] x) => (float[1] y) { x_grad = local.Cube(x)  y = Neg(x_grad) }", functions=function)
    assert run(gw.grad(model, ["x"]), x=np.float32([2]))["x_grad"] == -12


def test_half_precision_models_give_half_precision_gradients():
    derived = gw.grad(parse("(float16[2] x) => (float16[2] y) { y = Mul(x, x) }"), ["x"])
    gradient = run(derived, x=np.float16([1, 2]))["x_grad"]
    assert (gradient.dtype, gradient.tolist()) == (np.float16, [2, 4])


@pytest.mark.parametrize("test", ["IsNaN(p)", "Less(mask, zero)"])
def test_a_fully_masked_row_of_attention_has_no_gradient(test):
    model = parse(f"""(float[2,2] x, float[2,2] v) => (float[2,2] y)
        <float zero = {{0}}, float[2,1] mask = {{0, -inf}}> {{
        m = Add(x, mask)  p = Softmax(m)  bad = {test}  safe = Where(bad, zero, p)  y = Mul(safe, v) }}""")
    results = run(gw.grad(model, ["x"]), x=np.zeros((2, 2), np.float32), v=np.float32([[4, 0], [4, 0]]))
    assert results["x_grad"].tolist() == [[1, -1], [0, 0]]


def test_an_operator_without_a_rule_matters_only_on_the_path():
    model = parse("(float[2,2] x, float[2,2] m) => (float[2,2] y) { [volume] d = Det(m)  y = Mul(x, d) }")
    assert run(gw.grad(model, ["x"]), x=normal(2, 2), m=2 * np.eye(2, dtype=np.float32))["x_grad"][0, 0] == 4
    with pytest.raises(gw.GraphweldError, match=r"'volume' \(Det\)"):
        gw.grad(model, ["m"])


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("q = QuantizeLinear(x, s)  y = Cast<to=1>(q)", "QuantizeLinear"),
        ("o = Optional(x)  y = OptionalGetElement(o)", "OptionalGetElement"),
        (
            "y = If(c) <then_branch = a () => (float[2] p) { i = QuantizeLinear(x, s)  p = Cast<to=1>(i) },"
            " else_branch = b () => (float[2] q) { q = Exp(x) }>",
            "QuantizeLinear",
        ),
    ],
)
def test_a_gradient_is_never_silently_zero(body, message):
    with pytest.raises(gw.GraphweldError, match=f"{message} has no gradient rule"):
        gw.grad(parse(f"(float[2] x, float s, bool c) => (float[2] y) {{ {body} }}"), ["x"])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"wrt": ["nothing"]}, "'nothing', which is not an input or an initializer"),
        ({"wrt": ["k"]}, "'k', which is not a float"),
        ({"wrt": []}, "wrt must list"),
        ({"wrt": None}, "wrt must list"),
        ({"wrt": ["x"], "output": "w"}, "no output named 'w'"),
        ({"wrt": ["x"], "output": "b"}, "'b' is not a float"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises(gw.GraphweldError, match=message):
        gw.grad(parse(TWO_OUTPUTS), **arguments)


def test_a_gradient_can_be_differentiated_by_another_name_only():
    derived = gw.grad(parse(TWO_OUTPUTS), ["x"])
    assert run(gw.grad(derived, ["w"], output="x_grad"), **FEEDS)["w_grad"].tolist() == [1, 1]
    with pytest.raises(gw.GraphweldError, match=r"already has .* 'x_grad'"):
        gw.grad(derived, ["x"])
