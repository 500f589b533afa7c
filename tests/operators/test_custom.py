"""Operators that users define."""

import json
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

import graphweld as gw
from graphweld.cli import main
from graphweld.operators import registry, standard_types
from tests.operators.oracle import normal

ROOT = Path(__file__).parents[2]
EXAMPLE = ROOT / "examples" / "custom_operator.py"
X, W = normal(4, 32), normal(32, 32) / 6


@pytest.fixture(autouse=True)
def no_lasting_definitions(monkeypatch):
    standard_types(bool)  # or the families would define themselves in the copy
    monkeypatch.setattr(registry, "_OPERATORS", dict(registry._OPERATORS))


def parse(text, **constants):
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : 21, "acme" : 1]> case {text}')
    model.graph.initializer.extend(onnx.numpy_helper.from_array(array, name) for name, array in constants.items())
    return model


def between_layers(operator="acme.Twice"):
    return parse(f"(float[n,32] x) => (float[n,32] y) {{ a = MatMul(x, w) b = {operator}(a) y = MatMul(b, w) }}", w=W)


def define(name="acme::Twice", **parts):
    gw.define(gw.Operator(name, **{"compute": lambda x: 2 * x, "elementwise": True, **parts}))


def run(model, **feeds):
    return list(gw.compile(model).run(feeds or {"x": X}).values())


def on_host(model):
    return [step.kernel for step in gw.compile(model).placement() if step.tier == "host"]


def assert_close(actual, expected, tolerance=1e-4):
    assert actual.shape == np.shape(expected)
    np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance)


def test_works_in_every_function():
    define(gradient=lambda grad, x: [grad * 2])
    model, right = between_layers(), 2 * X @ W @ W
    assert on_host(model) == ["Twice"]
    assert len(gw.partition(model).graph) == 1  # one static region
    assert_close(run(model)[0], right)
    assert_close(gw.InferenceSession(model.SerializeToString()).run(None, {"x": X})[0], right)
    assert_close(run(gw.quantize(model, [{"x": X}]))[0], right, 0.2)
    assert_close(run(gw.grad(model, "x"))[1], np.tile((2 * W @ W).sum(1), (4, 1)))


def test_a_formula_fuses_and_follows_its_definition():
    for factor in (2, 3):
        define(compute=lambda x: 1 / 0, formula=lambda x, factor=factor: factor * x * (x > 0) + abs(x))
        assert on_host(between_layers()) == []
        assert len(gw.compile(between_layers()).placement()) == 2
        hidden = X @ W
        assert_close(run(between_layers())[0], (factor * np.maximum(hidden, 0) + abs(hidden)) @ W)


def test_a_formula_applies_standard_operators():
    define(formula=lambda x: x.apply("HardSwish") + x.apply("Clip", -0.5, 1) + x.apply("LeakyRelu", alpha=0.3))
    expected = X * np.clip(X / 6 + 0.5, 0, 1) + np.clip(X, -0.5, 1) + np.where(X < 0, 0.3 * X, X)
    assert_close(run(parse("(float[4,32] x) => (float[4,32] y) { y = acme.Twice(x) }"))[0], expected)


def test_compute_takes_the_types_and_shapes_that_a_formula_cannot():
    define(formula=lambda x: 2 * x)
    assert run(parse("(int64[2] x) => (int64[2] y) { y = acme.Twice(x) }"), x=np.array([1, 2]))[0].tolist() == [2, 4]
    define(compute=lambda x, like: 2 * x + 0 * like, formula=lambda x, like: 2 * x)
    model = parse("(float[32] x, float[4,32] z) => (float[4,32] y) { y = acme.Twice(x, z) }")
    assert_close(run(model, x=X[0], z=X)[0], np.tile(2 * X[0], (4, 1)))


@pytest.mark.parametrize("name", ["Relu", "Shape", "Identity", "Concat", "Mul", "Cast", "SequenceAt"])
@pytest.mark.parametrize("formula", [None, lambda x: 2 * x])
def test_a_namesake_of_a_standard_operator_keeps_its_own_meaning(name, formula):
    define(f"acme::{name}", formula=formula)
    assert_close(run(between_layers(f"acme.{name}"))[0], 2 * X @ W @ W)
    model = parse(f"(float[4,32] x) => (float[4,32] y, float[4,32] z) {{ y = Relu(x) z = acme.{name}(x) }}")
    assert_close(run(model)[1], 2 * X)


def define_halves(**parts):
    def infer(x, *, axis):
        shape = (*x.shape[:axis], x.shape[axis] // 2, *x.shape[axis + 1 :])
        return [(x.dtype, shape), (x.dtype, shape)]

    define("acme::Halves", compute=lambda x, axis: np.split(x, 2, axis), elementwise=False, infer=infer, **parts)


@pytest.mark.parametrize("axis", [0, 1])
def test_several_outputs_with_attributes_and_free_sizes(axis):
    define_halves(gradient=lambda grads, x, axis: [grads[0].apply("Concat", grads[1], axis=axis)])
    model = parse(f"(float[n,32] x) => (float[?,?] y) {{ a, b = acme.Halves<axis={axis}>(x) y = Mul(b, b) }}")
    assert on_host(model) == ["Halves"]
    session = gw.compile(gw.grad(model, "x"))
    for x in (X, X[:2]):
        first, second = np.split(x, 2, axis)
        y, gradient = session.run({"x": x}).values()
        assert_close(y, second**2)
        assert_close(gradient, np.concatenate([0 * first, 2 * second], axis))


def test_infer_cannot_branch_on_a_free_size():
    def infer(x):
        return [(x.dtype, (7 if x.shape[0] == 1 else x.shape[0],))]

    define(compute=lambda x: np.resize(x, infer(x)[0][1]), elementwise=False, infer=infer)
    model = parse("(float[n] x) => (int64[1] y, float[?] z) { a = acme.Twice(x) y = Shape(a) z = Relu(a) }")
    assert "Relu" not in on_host(model)
    assert [run(model, x=X[0, :count])[0].item() for count in (1, 3)] == [7, 3]


def test_sizes_from_an_input_or_from_the_data():
    def infer(x, count):
        return [(x.dtype, (None if count.array is None else count.array.item(),))]

    define(compute=lambda x, count: x[: count.item()], elementwise=False, infer=infer, controls=(1,))
    session = gw.compile(parse("(float[32] x, int64 k) => (float[?] y) { a = Neg(x) b = acme.Twice(a, k) y = Neg(b) }"))
    for count in (3, 5):
        assert_close(session.run({"x": X[0], "k": np.array(count)})["y"], X[0, :count])
    define(compute=lambda x: x[x > 0], elementwise=False, infer=lambda x: [(x.dtype, (None,))], data_dependent=True)
    session = gw.compile(parse("(float[32] x) => (float[?] y) { a = Neg(x) b = acme.Twice(a) y = Neg(b) }"))
    for row in X:
        assert_close(session.run({"x": row})["y"], row[row < 0])


def test_compute_sees_only_real_data_and_may_reuse_its_buffer():
    seen, buffer = [], np.empty_like(X)
    define(compute=lambda x: seen.append(x.copy()) or np.multiply(x, 2, out=buffer))
    model = parse("(float[4,32] x) => (float[4,32] y) { a = acme.Twice(x) b = acme.Twice(a) y = Sub(b, a) }")
    assert_close(run(model)[0], 2 * X)
    assert_close(np.stack(seen), [X, 2 * X])


@pytest.mark.parametrize("random", [False, True])
def test_a_constant_input_is_folded_unless_the_operator_is_random(random):
    calls = []
    define(compute=lambda x: calls.append(x) or 2 * x, random=random)
    session = gw.compile(parse("(float[4,32] x) => (float[4,32] y) { v = acme.Twice(w) y = MatMul(x, v) }", w=W))
    for _ in range(3):
        assert_close(session.run({"x": X})["y"], 2 * X @ W)
    assert len(calls) == (3 if random else 1)


def test_an_element_wise_operator_gets_only_the_rows_that_are_read():
    shapes = []
    define(compute=lambda x: shapes.append(x.shape) or 2 * x)
    text = "(float[2,50,32] x) => (float[2,32] y) { a = MatMul(x, w) b = acme.Twice(a) y = Gather<axis=1>(b, i) }"
    x = normal(2, 50, 32)
    assert_close(run(parse(text, w=W, i=np.array(0)), x=x)[0], 2 * x[:, 0] @ W)
    assert [np.prod(shape) for shape in shapes] == [2 * 32]


def test_an_expansion_is_enough():
    gw.define(gw.Operator("acme::Twice", expansion=lambda x, by=2.0: [x * by]))
    model = between_layers("acme.Twice<by=3.0>")
    assert on_host(model) == []
    y, gradient = run(gw.grad(model, "x"))
    assert_close(y, 3 * X @ W @ W)
    assert_close(gradient, np.tile((3 * W @ W).sum(1), (4, 1)))


def test_an_index_stays_an_integer_beside_floats():
    def expansion(x):
        middle = x.apply("Slice", np.array([1]), np.array([9]), np.array([1]))
        return [middle.apply("CumSum", 1).apply("Gather", 3, axis=1) * np.array(2)]

    gw.define(gw.Operator("acme::Part", expansion=expansion))
    assert_close(run(parse("(float[n,32] x) => (float[n] y) { y = acme.Part(x) }"))[0], 2 * X[:, 1:5].sum(1))


def test_a_gradient_wins_over_that_of_the_expansion():
    gw.define(gw.Operator("acme::Step", expansion=lambda x: [x.apply("Round")], gradient=lambda grad, x: [grad]))
    y, gradient = run(gw.grad(parse("(float[4,32] x) => (float[4,32] y) { y = acme.Step(x) }"), "x"))
    assert_close(y, np.rint(X))
    assert_close(gradient, np.ones_like(X))


def test_a_gradient_is_summed_over_broadcast_axes_and_may_use_custom_operators():
    define("other::Times", compute=np.multiply)
    define(compute=lambda x, z: x * z * (x > 0), gradient=lambda g, x, z: [g * z * (x > 0), g.apply("other::Times", x)])
    model = gw.grad(parse("(float[n,32] x, float[32] z) => (float[n,32] y) { y = acme.Twice(x, z) }"), ["x", "z"])
    _, to_x, to_z = run(model, x=X, z=W[0])
    assert_close(to_x, W[0] * (X > 0))
    assert_close(to_z, X.sum(0))


def write_in_place(x):
    x *= 2
    return x


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        ({"compute": lambda x: x.astype(float)}, "gave float64 for output 0, which is of type float32"),
        ({"compute": lambda x: x[:1]}, r"gave shape \(1, 32\) for output 0, which has shape \(4, 32\)"),
        ({"compute": lambda x: None}, "must return arrays, not NoneType"),
        ({"compute": lambda x: []}, "gave 0 results for 1 outputs"),
        ({"compute": lambda x: 1 / 0}, "raised ZeroDivisionError"),
        ({"compute": write_in_place}, "read-only"),
        ({"compute": lambda x, y: x}, "missing 1 required"),
        ({"infer": lambda x: (x.dtype, x.shape)}, "must return a list with a"),
        ({"infer": lambda x: []}, "declares 0 outputs"),
        ({"infer": lambda x: [(x.dtype, (None, 32))]}, "data_dependent=True"),
        ({"expansion": lambda x: [2]}, "must return a list of terms"),
        ({"expansion": lambda x: [x.sum([1])]}, r"gave shape \(n, 1\)"),
        ({"formula": np.exp}, "raised TypeError"),
        ({"formula": lambda x: x > 0}, "gave bool"),
        ({"formula": lambda x: x.apply("MatMul", x)}, "MatMul is not an element-wise operator"),
        ({"formula": lambda x: max(x, 0)}, "Use `where`"),
    ],
)
def test_a_mistake_names_the_operator(parts, message):
    define(**parts)
    with pytest.raises(gw.GraphweldError, match=f"'acme::Twice'.*{message}"):
        run(between_layers())


@pytest.mark.parametrize(
    ("gradient", "message"),
    [
        (lambda grad, x: [grad, grad], "gave 2 terms for 1 inputs"),
        (lambda grad, x: [2.0], "must return a list of terms"),
        (lambda grad, x: [grad * np.exp(x)], "raised TypeError"),
        (lambda grad, x: [grad if x > 0 else -grad], "Use `where`"),
        (lambda grad, x: [grad * (x == 0)], "use `equals`"),
        (lambda grad, x: [grad.sum([1], keep=False)], "gave shape"),
    ],
)
def test_a_mistake_in_a_gradient_names_the_operator(gradient, message):
    define(gradient=gradient)
    with pytest.raises(gw.GraphweldError, match=f"'acme::Twice'.*{message}"):
        gw.grad(between_layers(), "x")


def test_an_attribute_that_compute_does_not_take_is_refused_at_compile_time():
    define()
    with pytest.raises(gw.GraphweldError, match=r"'acme::Twice'.*'by'"):
        gw.compile(between_layers("acme.Twice<by=3.0>"))


@pytest.mark.parametrize(
    ("name", "parts", "message"),
    [
        ("Twice", {}, "domain::Type"),
        ("com.microsoft::Gelu", {}, "is built in"),
        ("acme::Twice", {"elementwise": False}, "must declare its results"),
        ("acme::Twice", {"compute": None}, "needs compute or expansion"),
        ("acme::Twice", {"gradient": [2]}, "needs a function for gradient"),
        ("acme::Twice", {"elementwise": False, "infer": len, "formula": abs}, "needs elementwise=True"),
    ],
)
def test_a_bad_definition_is_refused(name, parts, message):
    with pytest.raises(gw.GraphweldError, match=f"'{name}'.*{message}"):
        define(name, **parts)


def test_a_compiled_file_needs_the_definition(tmp_path):
    path = tmp_path / "model.gweld"
    define(formula=lambda x: 2 * x)
    gw.compile(between_layers()).save(path)
    assert_close(run(path)[0], 2 * X @ W @ W)
    define()
    with pytest.warns(gw.GraphweldWarning, match="another definition of acme::Twice"):
        assert_close(run(path)[0], 2 * X @ W @ W)
    del registry._OPERATORS["acme::Twice"]
    with pytest.raises(gw.GraphweldError, match=r"needs the operator 'acme::Twice'\. Define it"):
        gw.compile(path)


def test_defining_and_loading_import_no_onnx(tmp_path):
    example = runpy.run_path(str(EXAMPLE))
    gw.compile(onnx.parser.parse_model(example["MODEL"])).save(tmp_path / "model.gweld")
    code = f"""import runpy, sys, graphweld
runpy.run_path({str(EXAMPLE)!r})
graphweld.compile({str(tmp_path / "model.gweld")!r}).run({{"x": [[0, 1, 2]]}})
sys.exit("onnx" in sys.modules or "onnx_ir" in sys.modules)"""
    subprocess.run([sys.executable, "-c", code], check=True)


def test_a_plug_in_for_an_undefined_operator_warns_if_its_type_is_unknown():
    class Twice(gw.Property):
        def create_selector(self):
            return lambda node: node.domain == "acme"

        def create_kernel(self, group):
            return lambda x: 2 * x

    with pytest.warns(gw.GraphweldWarning, match="'b' is not known.*define 'acme::Twice'"):
        assert_close(gw.compile(between_layers(), [Twice(), "cpu"]).run({"x": X})["y"], 2 * X @ W @ W)


def test_the_command_line_imports_definitions(tmp_path, capsys):
    path = str(tmp_path / "model.onnx")
    onnx.save(between_layers("acme.Snake"), path)
    assert main(["verify", path]) == 1
    assert "Define 'acme::Snake'" in capsys.readouterr().err
    assert main(["verify", path, "--import", "no_such_module"]) == 1
    assert "cannot import no_such_module" in capsys.readouterr().err
    for command in ("verify", "explain"):
        assert main([command, path, "--import", str(EXAMPLE)]) == 0
    capsys.readouterr()
    assert main(["bench", path, "--import", str(EXAMPLE), "--seconds", "0.05", "--json"]) == 0
    assert "host" not in json.loads(capsys.readouterr().out)["engines"]["graphweld"]["tiers"]


def test_verify_finds_a_formula_that_differs_from_compute(tmp_path):
    define(formula=lambda x: 3 * x)
    onnx.save(between_layers(), tmp_path / "model.onnx")
    assert main(["verify", str(tmp_path / "model.onnx")]) == 1


def test_the_example_runs_and_the_guide_quotes_it(capsys):
    runpy.run_path(str(EXAMPLE), run_name="__main__")
    assert capsys.readouterr().out.startswith("[1.41341")
    guide = (ROOT / "docs" / "operators.md").read_text()
    assert guide.partition("custom_operator.py):\n\n```python\n")[2].partition("```")[0] in EXAMPLE.read_text()
    assert "acme::Snake" in guide
