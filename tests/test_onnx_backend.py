import fnmatch
import importlib.util
import tomllib
import warnings
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import helper
from onnx.backend.test.case.node import collect_testcases
from onnx.backend.test.runner import Runner

import graphweld as gw
from graphweld import onnx_backend

KNOWN_FAILURES = tomllib.loads(Path(__file__).with_name("onnx_known_failures.toml").read_text())


def as_value(item):
    if isinstance(item, onnx.TensorProto):
        return onnx.numpy_helper.to_array(item)
    return np.asarray(item) if isinstance(item, np.generic) else item


def run_case(case):
    """Return whether the case needed the reference tier."""
    prepared = onnx_backend.prepare(case.model, threads=1)
    for inputs, outputs in case.data_sets:
        results = prepared.run([as_value(item) for item in inputs])
        Runner.assert_similar_outputs([as_value(item) for item in outputs], results, case.rtol, case.atol)
    return any(step.tier == "reference" for step in prepared.session.placement())


@pytest.fixture(scope="module")
def node_tests():
    """The tests that pass, each with whether it needed the reference tier, and those that fail, with the error."""
    passed, failed = {}, {}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for case in collect_testcases(None):
            # The reference evaluator decodes images with Pillow.
            if "image_decoder" in case.name and importlib.util.find_spec("PIL") is None:
                continue
            try:
                passed[case.name] = run_case(case)
            except Exception as error:
                failed[case.name] = " ".join(str(error).split())[:300]
    return passed, failed


def is_known(name):
    return any(fnmatch.fnmatchcase(name, pattern) for pattern in KNOWN_FAILURES)


def test_every_node_test_that_fails_has_a_reason(node_tests):
    _, failed = node_tests
    assert {name: error for name, error in failed.items() if not is_known(name)} == {}


def test_no_known_failure_is_out_of_date(node_tests):
    passed, failed = node_tests
    assert [name for name in KNOWN_FAILURES if fnmatch.filter(passed, name) and not fnmatch.filter(failed, name)] == []


def test_98_percent_of_the_node_tests_pass(node_tests):
    passed, failed = node_tests
    count = len(passed) + len(failed)
    print(f"{len(passed)} of {count} node tests pass, {sum(passed.values())} of them on the reference tier")
    assert len(passed) >= 0.98 * count > 1000


def test_inputs_by_position_or_name_and_outputs_by_both():
    text = '<ir_version: 8, opset_import: ["": 17]> g (float w, float x) => (float y) <float w = {2}> { y = Sub(x, w) }'
    prepared = onnx_backend.prepare(onnx.parser.parse_model(text))
    assert prepared.run(np.float32(5))["y"] == 3
    assert prepared.run([np.float32(1), np.float32(5)])[0] == 4
    assert prepared.run({"x": np.float32(7)}).y == 5
    with pytest.raises(gw.GraphweldError, match="3 inputs were given for 'x'"):
        prepared.run([1, 2, 3])


def test_one_node_by_any_opset():
    node, x = helper.make_node("Softmax", ["x"], ["y"]), np.zeros((1, 2, 2), np.float32)
    assert onnx_backend.run_node(node, [x])[0].max() == 0.5
    assert onnx_backend.run_node(node, [x], opset_version=11)[0].max() == 0.25


def test_only_the_cpu_is_supported():
    assert onnx_backend.supports_device("CPU")
    with pytest.raises(gw.GraphweldError, match="'CUDA'"):
        onnx_backend.run_model(onnx.ModelProto(), [], "CUDA")
