"""Kernels from outside graphweld that run in a static region's table."""

import ctypes
import runpy
from pathlib import Path

import numpy as np
import onnx.parser
import pytest

import graphweld as gw
from graphweld.kernels import Arguments, Declined, Floats, Input, Integer, Kernel, Output, Shared, native
from graphweld.runtime.regions.table import NativeTable
from graphweld.testing import check_kernels
from tests.partitioner.support import rule

AddNorm = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "add_norm.py"))["AddNorm"]
X = np.linspace(-2, 2, 37, dtype=np.float32)


def parse(text, **constants):
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : 20]> case {text}')
    model.graph.initializer.extend(onnx.numpy_helper.from_array(array, name) for name, array in constants.items())
    return model


def around_a_negation():
    return parse("(float[n] x) => (float[n] y) { a = Exp(x)  b = Neg(a)  y = Tanh(b) }")


def plugged(kernel):
    return rule(lambda: gw.Chain("Neg"), create_kernel=lambda self, group: kernel)


def scaling(factor):
    def scale(code, x: Floats, y: Output[np.float32], count: Integer):
        for at in code.vectors(count):
            y[at] = x[at] * factor

    class Scale(Kernel):
        def plan(self, planner):
            x = planner.dense(self.node.inputs[0])
            y = planner.allocate(x.shape, x.dtype)
            planner.launch(scale, cycles=x.size, x=x, y=y, count=x.size)
            return {self.node.outputs[0]: y}

    return Scale


@pytest.fixture
def table_runs(monkeypatch):
    runs, run = [], NativeTable.run
    monkeypatch.setattr(NativeTable, "run", lambda *arguments: runs.append(1) or run(*arguments))
    return runs


def test_a_kernel_in_the_language_shares_one_native_call_with_its_neighbours(table_runs):
    session = gw.compile(around_a_negation(), [plugged(scaling(-2.0)), "cpu"])
    np.testing.assert_allclose(session.run({"x": X})["y"], np.tanh(-2 * np.exp(X)), atol=1e-6)
    assert [step.tier for step in session.placement()] == ["generated", "plugin", "generated"]
    assert len(table_runs) == 1


def test_cached_code_follows_whatever_the_routine_emits():
    model = parse("(float[n] x) => (float[n] y) { y = Neg(x) }")
    for factor in 2.0, 3.0:
        assert np.array_equal(gw.compile(model, plugged(scaling(factor))).run({"x": X})["y"], X * factor)


def test_the_example_matches_its_body_on_large_and_broadcast_inputs():
    random = np.random.default_rng(0)
    gain, bias = random.standard_normal((2, 77), np.float32)
    text = "(float[b,n,77] x, float[c,n,77] r) => (float[b,n,77] y) { s = Add(x, r)  y = LayerNormalization(s, g, h) }"
    shapes = ((3, 301, 77), (3, 301, 77)), ((2, 1, 77), (1, 1, 77))
    feeds = [
        {"x": random.standard_normal(x, np.float32), "r": random.standard_normal(r, np.float32)} for x, r in shapes
    ]
    check_kernels(parse(text, g=gain, h=bias), AddNorm(), *feeds)


class Refusing(Kernel):
    def __init__(self, node, store):
        raise Declined("not today")


class RefusingShapes(Kernel):
    def plan(self, planner):
        raise Declined("not this size")


@pytest.mark.parametrize(
    ("backend", "message"),
    [
        (plugged(scaling(-1.001)), "'b' of 'Rule_group.*differs"),
        (plugged(Refusing), "not today"),
        (plugged(RefusingShapes), "not this size"),
        ("cpu", "no group"),
    ],
)
def test_the_harness_fails_unless_a_kernel_ran_and_was_right(backend, message):
    with pytest.raises(AssertionError, match=message):
        check_kernels(around_a_negation(), backend)


def test_the_body_runs_where_a_kernel_declines():
    session = gw.compile(around_a_negation(), [plugged(Refusing), "cpu"])
    np.testing.assert_allclose(session.run({"x": X})["y"], np.tanh(-np.exp(X)), atol=1e-6)
    assert "not today" in [step.reason for step in session.placement()]


@pytest.mark.parametrize(
    ("plan", "message"),
    [
        (lambda self, planner: 1 / 0, "ZeroDivisionError"),
        (lambda self, planner: {}, "no tensor for 'b'"),
        (lambda self, planner: {self.node.outputs[0]: planner.allocate((37,), np.dtype("i4"))}, "int32"),
    ],
)
def test_a_faulty_plan_is_named(plan, message):
    session = gw.compile(around_a_negation(), [plugged(type("Faulty", (Kernel,), {"plan": plan})), "cpu"])
    with pytest.raises(gw.GraphweldError, match=f"property 'Rule'.*{message}"):
        session.run({"x": X})


def test_create_kernel_learns_the_settings():
    seen = []

    def create_kernel(self, group):
        seen.append((group.threads, group.precision, group.options["level"]))

    mine = rule(lambda: gw.Chain("Neg"), create_kernel=create_kernel)
    gw.compile(around_a_negation(), [mine, "cpu"], threads=3, options={"level": 2})
    assert seen == [(3, "f32", 2)]


def test_arguments_are_checked_by_name_and_type():
    class Job(Arguments):
        x: Input[np.float32]
        rows: Shared

    floats, doubles = (gw.kernels.Tensor.of_constant(np.zeros(1, dtype)) for dtype in ("f4", "f8"))
    assert Job(x=floats, rows=9).call(1, cycles=1e6, threads=2).tasks == 8
    with pytest.raises(TypeError, match="lacks some: rows"):
        Job(x=floats)
    with pytest.raises(ValueError, match="takes float32, not float64"):
        Job(x=doubles, rows=1).words()


def floats_of(tensor):
    return np.ctypeslib.as_array(ctypes.cast(tensor.data, ctypes.POINTER(ctypes.c_float)), (tensor.shape[0],))


@native._Signature
def keep_first(inputs, input_count, outputs, output_count, context):
    if inputs[0].shape[0] == 5:
        return -7
    if outputs[0].shape[0]:
        floats_of(outputs[0])[:] = floats_of(inputs[0])[: outputs[0].shape[0]]
    return 0


def test_a_native_kernel_is_a_call_of_the_table(table_runs):
    session = gw.compile(around_a_negation(), [plugged(gw.NativeKernel(keep_first)), "cpu"])
    np.testing.assert_allclose(session.run({"x": X})["y"], np.tanh(np.exp(X)), atol=1e-6)
    assert len(table_runs) == 1
    assert session.run({"x": X[:0]})["y"].shape == (0,)
    with pytest.raises(gw.GraphweldError, match=r"Rule_group.*status -7"):
        session.run({"x": X[:5]})


def test_a_native_kernel_whose_shapes_depend_on_data_sees_the_data():
    kernel = gw.NativeKernel(keep_first, lambda x: [((int((x < 1).sum()),), x.dtype)])
    session = gw.compile(parse("(float[n] x) => (float[m] y) { y = Neg(x) }"), [plugged(kernel), "cpu"])
    for x in X, X + 1:
        assert np.array_equal(session.run({"x": x})["y"], x[x < 1])
