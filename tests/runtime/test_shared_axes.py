import numpy as np
import pytest

import graphweld as gw
from graphweld.runtime.recipe import Recipe
from tests.runtime.models import assert_agrees, floats, parse

# Under the hint, both sizes are read from `a`, and the Expand does nothing.
SIZES = """sizes (float[n] a, float[n] b) => (float[m] joined, int64[1] size, float[k] spread) {
    joined = Concat<axis = 0>(a, b)
    negated = Neg(b)
    size = Shape(negated)
    first = Slice(a, zero, one)
    spread = Expand(first, size)
}"""


def sizes():
    return parse(SIZES, zero=[0], one=[1])


def feeds(a, b):
    return {"a": floats(a), "b": floats(b, seed=1)}


def merged(before=""):
    return parse(
        f"""merged (float[n, 4] hidden, float[n, 4] past, bool[1] use_cache_branch) => (float[m, 4] present) {{
            {before}
            present = If(use_cache_branch) <
                then_branch = cached () => (float[n, 4] y) {{ y = Relu(past) }},
                else_branch = first () => (float[n, 4] z) {{ z = MatMul(hidden, w) }}>
        }}""".replace(
            "(float[m, 4] present)", "(float[m, 4] present, int64[2] size)" if before else "(float[m, 4] present)"
        ),
        w=floats(4, 4),
    )


@pytest.fixture
def builds(monkeypatch):
    calls, build = [], Recipe.build
    monkeypatch.setattr(Recipe, "build", lambda *arguments: calls.append(None) or build(*arguments))
    return calls


def test_axes_of_one_name_may_differ_at_the_cost_of_one_compile(builds):
    session = gw.compile(sizes())
    for a, b in (2, 2), (2, 0), (3, 5), (4, 4), (5, 3):
        assert_agrees(session, sizes(), feeds(a, b))
    assert len(builds) == 2
    assert [port.shape for port in session.inputs] == [("n",), ("n",)]


def test_two_axes_of_one_input():
    model = parse("g (float[n, n] x) => (int64[2] y) { t = Transpose(x)  y = Shape(t) }")
    assert_agrees(gw.compile(model), model, {"x": floats(2, 3)})


def test_with_optional_inputs():
    model = parse(
        "g (float[n] a, float[n] b, float c) => (float[m] y) { d = Mul(b, c)  y = Concat<axis=0>(a, d) }",
        c=np.float32(2),
    )
    session = gw.compile(model)
    for extra in {}, {"c": np.array(3, "f4")}:
        assert_agrees(session, model, feeds(2, 3) | extra)


@pytest.mark.parametrize("arguments", [{}, {"tune": True}, {"outputs": ["size"]}, {"shapes": {"b": ("other",)}}])
def test_a_compiled_file_does_the_same(tmp_path, arguments):
    gw.compile(sizes()).save(tmp_path / "first.gweld")
    gw.compile(tmp_path / "first.gweld", **arguments).save(tmp_path / "second.gweld")
    for session in gw.compile(tmp_path / "first.gweld", **arguments), gw.compile(tmp_path / "second.gweld"):
        assert session.run(feeds(2, 5))["size"].tolist() == [5]


def test_a_write_into_the_source_does_not_reach_the_variant(tmp_path):
    path = tmp_path / "model.onnx"
    gw.save(sizes(), path)
    session = gw.compile(path)
    path.write_bytes(b"something else")
    assert_agrees(session, sizes(), feeds(2, 5))


def test_a_model_that_was_rewritten_under_the_hint_is_refused(tmp_path):
    for backend in "cpu", "static_shape":
        gw.save(gw.partition(sizes(), backend), tmp_path / "model.onnx")
        with pytest.raises(gw.GraphweldError, match=r"'n' is 5, but it is 2 in input 'a'.*use the original"):
            gw.compile(tmp_path / "model.onnx").run(feeds(2, 5))
        with pytest.raises(gw.GraphweldError, match="rename it in the original"):
            gw.compile(tmp_path / "model.onnx", shapes={"b": ["m"]})


def test_an_input_that_was_pruned_from_a_rewritten_model_must_still_agree(tmp_path):
    session = gw.compile(gw.partition(sizes(), "cpu", disable=["static_shape"]), outputs=["size"])
    assert [port.name for port in session.inputs] == ["a"]
    session.save(tmp_path / "model.gweld")
    for opened in session, gw.compile(tmp_path / "model.gweld"):
        assert opened.run(feeds(3, 3))["size"] == opened.run({"a": floats(3)})["size"] == [3]
        with pytest.raises(gw.GraphweldError, match=r"'n' is 5, but it is 2 in input 'a'"):
            opened.run(feeds(2, 5))
        with pytest.raises(gw.GraphweldError, match="input 'b'"):
            opened.run({"a": floats(2), "b": [[1], [2, 3]]})


def test_inputs_that_really_do_not_fit_are_named():
    session = gw.compile(parse("g (float[n] a, float[n] b) => (float[n] y) { [sum] y = Add(a, b) }"))
    with pytest.raises(gw.GraphweldError, match=r"input 'b' .* 'n' is 3, but it is 2 in input 'a'.*'sum'"):
        session.run(feeds(2, 3))
    assert session.run(feeds(1, 3))["y"].shape == (3,)


def test_a_placeholder_for_the_other_branch_needs_no_second_compile(builds, tmp_path):
    gw.compile(merged()).save(tmp_path / "model.gweld")
    for session in gw.compile(tmp_path / "model.gweld"), gw.compile(gw.partition(merged())):
        for flag in False, True:
            given = {"hidden": floats(5, 4), "past": floats(1, 4), "use_cache_branch": np.array([flag])}
            assert_agrees(session, merged(), given)
    assert len(builds) == 2


def test_an_input_whose_size_is_read_outside_its_branch_is_no_placeholder():
    model = merged("negated = Neg(past)  size = Shape(negated)")
    given = {"hidden": floats(5, 4), "past": floats(1, 4), "use_cache_branch": np.array([False])}
    assert_agrees(gw.compile(model), model, given)


def test_a_stream_checks_the_axes_of_its_state():
    model = parse(
        """g (float[1, n] x, float[1, n] past) => (float[1, m] present, int64[2] size) {
            present = Concat<axis = 1>(past, x)
            size = Shape(present)
        }"""
    )
    stream = gw.compile(model).stream()
    assert [stream.run({"x": floats(1, 2)})["size"][1] for _ in range(3)] == [2, 4, 6]
