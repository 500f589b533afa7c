"""Builds small quantized models, and holds the backend's work on them to ONNX Runtime's answers."""

import numpy as np
import onnx

import graphweld as gw
from graphweld.graph.groups import find_group, operators_in
from tests.peer import as_proto, run_peer
from tests.small_models import parse

_SHORT = {"DequantizeLinear": "DQ", "QuantizeLinear": "Q", "DynamicQuantizeLinear": "DynamicQ"}


def codes(*shape, dtype=np.int8):
    limits = np.iinfo(dtype)
    return np.random.default_rng(shape).integers(limits.min, limits.max, shape, dtype, endpoint=True)


def scales(count):
    return np.linspace(0.001, 0.002, count, dtype=np.float32)


CONSTANTS = {
    "s": np.array(0.031, np.float32),
    "t": np.array(0.047, np.float32),
    "u": np.array(120, np.uint8),
    "i": np.array(-5, np.int8),
    "zero": np.array(0, np.uint8),
}


def build(graph, opset=18, **constants):
    """`Q(` and `DQ(` are short for the operators. Scales `s`, `t` and zero points `u`, `i`, `zero` are always there."""
    for long, short in _SHORT.items():
        graph = graph.replace(f"= {short}(", f"= {long}(").replace(f"= {short}<", f"= {long}<")
    model = parse(graph, **CONSTANTS | constants)
    model.opset_import[0].version, model.opset_import[1].domain = opset, "com.microsoft"
    return model


def check(model, feeds, step=0.0, **options):
    """Return what the backend makes of the model, a string for each node. Rare results may be off by one `step`."""
    expected = run_peer(model, feeds)
    parted = gw.partition(model, "cpu_quantize", disable=["static_shape"], **options)
    onnx.checker.check_model(as_proto(parted), full_check=True)
    for outputs in (run_peer(parted, feeds), gw.compile(model, options=options).run(feeds).values()):
        for wanted, got in zip(expected, outputs, strict=True):
            assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape)
            gaps, noise = np.abs(got.astype(float) - wanted), 1e-5 * np.abs(wanted.astype(float)).max()
            assert gaps.max() <= step + noise and np.mean(gaps > noise) < 0.05
    return [_describe(parted, node) for node in parted.graph]


def _describe(model, node):
    text = " ".join(_SHORT.get(inner.op_type, inner.op_type) for inner in operators_in(model, node))
    group = find_group(model, node)
    return text if group is None else f"{group.kind}[{text}]"
