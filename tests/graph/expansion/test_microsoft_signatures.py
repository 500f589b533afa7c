"""The rarer inputs and attributes of ONNX Runtime's operators, compiled and run against it."""

import numpy as np
import onnx
import pytest
from onnx import helper
from onnxruntime.capi._pybind_state import get_all_operator_schema

import graphweld as gw
from graphweld.operators.signatures import MICROSOFT, signature_of
from tests.graph.support import assert_close
from tests.peer import run_peer

GENERATOR = np.random.default_rng(0)
HEADS = {"num_heads": 4, "kv_num_heads": 2}


def normal(*shape):
    return GENERATOR.standard_normal(shape).astype(np.float32)


def one_node(op_type, inputs, outputs=1, free=(), version=20, **attributes):
    """The axes in `free` get a name of their own in each input."""
    names = ["" if array is None else f"x{index}" for index, array in enumerate(inputs)]
    feeds = {name: np.asarray(array) for name, array in zip(names, inputs, strict=True) if name}
    declared = []
    for name, array in feeds.items():
        shape = [f"{name}_{axis}" if (array.ndim, axis) in free else size for axis, size in enumerate(array.shape)]
        declared.append(helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), shape))
    node = helper.make_node(op_type, names, [f"y{index}" for index in range(outputs)], "it", domain=MICROSOFT)
    node.attribute.extend(helper.make_attribute(*item) for item in attributes.items())
    graph = helper.make_graph([node], "case", declared, [onnx.ValueInfoProto(name=name) for name in node.output])
    imports = [helper.make_opsetid("", version), helper.make_opsetid(MICROSOFT, 1)]
    return helper.make_model(graph, opset_imports=imports, ir_version=10), feeds


def check(*arguments, tolerance=2e-5, **options):
    model, feeds = one_node(*arguments, **options)
    assert_close(list(gw.compile(model).run(feeds).values()), run_peer(model, feeds), tolerance)


FREE = pytest.mark.parametrize("free", [(), {(1, 0), (2, 1), (3, 0), (3, 1), (4, 0), (4, 2)}], ids=["fixed", "free"])


@FREE
@pytest.mark.parametrize(("queries", "keys"), [(1, 4), (3, 5), (5, 3), (3, 3)])
def test_causal_attention_across_lengths(queries, keys, free):
    inputs = [normal(2, queries, 8), *normal(2, 2, keys, 8)]
    check("MultiHeadAttention", inputs, free=free, num_heads=2, unidirectional=1)


@FREE
@pytest.mark.parametrize(
    "mask", [[4, 2], [4, 3, 1, 0], [3, 2, 0, 4, 8, 0, 3, 5], [[0], [1]], [[0]], [[1, 0, 1, 1], [0, 1, 0, 0]]], ids=str
)
def test_masks(mask, free):
    check(
        "Attention",
        [normal(2, 4, 8), normal(8, 24) / 2, normal(24), np.int32(mask)],
        free=free and {(3, 0), (3, 1)},
        num_heads=2,
    )


@pytest.mark.parametrize("mask", [[4, 2], [3, 2, 0, 4, 8, 0, 3, 5]], ids=str)
def test_a_mask_whose_length_is_known_only_at_run_time(mask):
    check("MultiHeadAttention", [*normal(3, 2, 4, 8), None, np.int32(mask)], free={(1, 0), (3, 0)}, num_heads=2)


def grouped(new, room, lengths, keys=None):
    batch = len(lengths)
    projections = [normal(batch, new, 64), *normal(2, batch, new if keys is None else keys, 32)]
    return [*projections, *normal(2, batch, 2, room, 16), np.int32(lengths) - 1, np.int32(max(lengths))]


TABLES = list(normal(2, 12, 8))
GROUPED = {
    "not causal": (grouped(3, 0, [3, 2]), {"causal": 0}),
    "window past the padding": (grouped(5, 0, [5, 2]), {"local_window_size": 2}),
    "positions of a prompt": ([*grouped(3, 0, [3, 3]), *TABLES, np.array([[2, 7, 1], [5, 0, 3]])], {"do_rotary": 1}),
    "positions of a step": ([*grouped(1, 3, [4, 4]), *TABLES, np.array([[2], [5]])], {"do_rotary": 1}),
    "shared cache, step": ([*grouped(1, 4, [4, 2], 0), *TABLES], {"do_rotary": 1}),
    "shared cache, prompt": (grouped(4, 4, [4, 2], 0), {}),
    "sinks": ([*grouped(1, 8, [4, 2]), None, None, None, normal(2, 1, 1, 4), normal(4)], {}),
    "smooth": (grouped(3, 0, [3, 3]), {"smooth_softmax": 1}),
}


@pytest.mark.parametrize("free", [(), {(3, 0), (3, 1), (4, 0), (4, 2)}], ids=["fixed", "free"])
@pytest.mark.parametrize("case", GROUPED)
def test_group_query_attention(case, free):
    inputs, attributes = GROUPED[case]
    check("GroupQueryAttention", inputs, 3, free, **HEADS, **attributes)


@pytest.mark.parametrize("op_type", ["SkipLayerNormalization", "SkipSimplifiedLayerNormalization"])
def test_statistics_of_a_norm(op_type):
    check(op_type, [normal(2, 3, 8), normal(3, 8), normal(8), normal(8)], 4)


def test_only_ones_count_towards_a_length():
    ids, tables = np.int32([[1, 2, 0]]), [*normal(2, 4, 8), normal(3, 8), *normal(2, 8)]
    check("EmbedLayerNormalization", [ids, ids, *tables, ids], 3)


def codes(*shape):
    return [GENERATOR.integers(0, 255, shape, np.uint8), np.float32(0.03), np.uint8(3)]


@pytest.mark.parametrize("channels_last", [0, 1])
@pytest.mark.parametrize("pad", [0, 1])
def test_quantized_pool_counts_whole_windows(channels_last, pad):
    window = {"kernel_shape": [3, 3], "strides": [2, 2], "pads": [pad] * 4, "channels_last": channels_last}
    inputs = [*codes(1, 6, 6, 6), np.float32(0.0317), np.uint8(0)]
    check("QLinearAveragePool", inputs, ceil_mode=1, count_include_pad=1, **window)


@pytest.mark.parametrize(("meant", "version"), [(13, 12), (11, 13), (11, 11), (13, 13)])
def test_quantized_softmax_along_an_inner_axis(meant, version):
    inputs = [*codes(2, 3, 4), np.float32(1 / 256), np.uint8(0)]
    model, feeds = one_node("QLinearSoftmax", inputs, version=version, opset=meant, axis=1)
    np.testing.assert_allclose(gw.compile(model).run(feeds)["y0"].astype(int), run_peer(model, feeds)[0], atol=1)


@pytest.mark.parametrize(
    ("case", "message"),
    [
        (one_node("Gelu", [normal(2)], approximate="tanh"), "the attribute 'approximate' is not"),
        (one_node("Gelu", [normal(2), normal(2)]), "input 1 is not"),
        (one_node("GroupQueryAttention", grouped(1, 1, [2]), 4, **HEADS), r"output 3 \(output_qk\) is not"),
        (one_node("GroupQueryAttention", [*grouped(1, 1, [2]), *[None] * 5, normal(1)], **HEADS), "k_scale"),
        (one_node("GroupQueryAttention", grouped(1, 1, [2]), sliding_window_cache=1, **HEADS), "window_cache=1"),
        (one_node("FusedGemm", list(normal(2, 2, 2)), activation="ScaledTanh"), "activation='ScaledTanh'"),
        (one_node("QLinearSigmoid", [*codes(2), *codes(2)[1:]], steep=1), "the attribute 'steep'"),
        (
            one_node("MultiHeadAttention", [*normal(3, 1, 2, 4), None, np.ones((1, 1, 2, 2), "i4")], num_heads=1),
            "a mask of rank 4",
        ),
    ],
)
def test_what_is_not_honoured_is_named(case, message):
    with pytest.raises(gw.GraphweldError, match=f"node 'it'.*{message}"):
        gw.compile(case[0])


def test_signatures_name_only_what_onnx_runtime_has():
    schemas = [(s, signature_of(s.name, s.domain)) for s in get_all_operator_schema() if s.domain == MICROSOFT]
    schemas = [pair for pair in schemas if pair[1]]
    assert len(schemas) > 25
    for schema, signature in schemas:
        assert (signature.inputs or 0) <= len(schema.inputs), schema.name
        assert signature.outputs <= len(schema.outputs), schema.name
