import numpy as np
import pytest

from graphweld.backends.cpu.skip_unread_rows import SkipUnreadRows
from graphweld.partitioner.expanding import ExpandOperators
from graphweld.runtime.compiler import optimize
from tests.backends.cpu.encoders import encoder, feeds, skipped
from tests.graph.support import assert_close, parse
from tests.peer import run_peer
from tests.small_models import normal

FEEDS = feeds("1111100", "0111111", "1111111")


def narrowed_layers(model):
    """The weights whose layers no longer have a row for each token."""
    layers = [node for node in model.graph if node.op_type in ("Gemm", "MatMul") and node.inputs[1].is_initializer()]
    return {node.inputs[1].name for node in layers if node.inputs[0].shape[-2] not in ("tokens", "batch*tokens", 7, 21)}


@pytest.mark.parametrize("flat", [False, True])
@pytest.mark.parametrize("axes", ["batch,tokens", "3,7"])
@pytest.mark.parametrize(
    "head",
    [
        "y = Gather<axis=1>(h2, first)",
        "y = Gather<axis=-2>(h2, some)",
        "y = Slice(h2, last, far, along)",
        "y = Slice(h2, along, three, along)",
    ],
)
def test_the_last_layer_keeps_only_its_keys_and_values_whole(head, axes, flat):
    model = encoder(head, "causal", flat, axes, some=[-1, 2], far=[2**63 - 1], three=[3])
    result, decisions = skipped(model, padding=False)
    assert decisions["skip_unread_rows"].taken
    assert narrowed_layers(result) == {"wq_1", "wo_1", "wf_1"}
    assert_close(run_peer(result, FEEDS), run_peer(model, FEEDS))


@pytest.mark.parametrize(
    ("head", "outputs", "narrowed"),
    [
        ("y = Gather<axis=1>(h2, first)", "y, h2", set()),
        ("y = Gather<axis=1>(h2, first)", "y, n_1", {"wf_1"}),
        ("y = Gather<axis=1>(h2, first)", "y, p_1", {"wo_1", "wf_1"}),
        ("y = Gather<axis=2>(h2, first)", "y", set()),
        ("y = Slice(h2, along, far, along)", "y", set()),
        ("m = CumSum(h2, second)  y = Gather<axis=1>(m, second)", "y", set()),
        ("m = ReduceMean(h2, along)  d = Sub(h2, m)  y = Gather<axis=1>(d, first)", "y", set()),
    ],
)
def test_it_stops_where_the_other_rows_are_needed(head, outputs, narrowed):
    model = encoder(head, outputs=outputs, far=[2**63 - 1], second=1)
    result, _ = skipped(model, padding=False)
    assert narrowed_layers(result) == narrowed
    assert_close(run_peer(result, FEEDS), run_peer(model, FEEDS))


def test_a_value_used_along_two_axes_is_not_confused():
    model = parse(
        """(float[4,4] x) => (y) {
            m = MatMul(x, w)  t = Transpose(m)  s = Add(m, t)  p = MatMul(s, m)  y = Gather(p, second) }""",
        w=normal(4, 4),
        second=1,
    )
    result, (_, decision) = optimize(model, [ExpandOperators(), SkipUnreadRows()])
    assert decision.taken
    assert_close(run_peer(result, {"x": normal(4, 4)}), run_peer(model, {"x": normal(4, 4)}))


def test_rows_that_were_merged_with_other_axes():
    model = parse(
        "(float[30,4] x) => (y) { m = MatMul(x, w)  r = Reshape(m, shape)  y = Gather<axis=1>(r, some) }",
        w=normal(4, 4),
        shape=[2, 5, 3, 4],
        some=[4, 0],
    )
    result, _ = optimize(model, [ExpandOperators(), SkipUnreadRows()])
    assert [node.inputs[0].shape[0] for node in result.graph if node.op_type == "MatMul"] == [12]
    assert_close(run_peer(result, {"x": normal(30, 4)}), run_peer(model, {"x": normal(30, 4)}))


def test_a_quantized_layer_keeps_its_quantizers():
    model = parse(
        """(float[n,4] x) => (y) {
            q = QuantizeLinear(x, scale)  d = DequantizeLinear(q, scale)  f = DequantizeLinear(w, scale)
            m = MatMul(d, f)  y = Gather(m, first) }""",
        w=np.arange(16, dtype=np.int8).reshape(4, 4),
        scale=np.float32(0.1),
        first=0,
    )
    result, _ = optimize(model, [ExpandOperators(), SkipUnreadRows()])
    (layer,) = (node for node in result.graph if node.op_type == "MatMul")
    assert (layer.inputs[0].shape[0], layer.inputs[0].producer().op_type) == (1, "DequantizeLinear")
    assert_close(run_peer(result, {"x": normal(3, 4)}), run_peer(model, {"x": normal(3, 4)}))
