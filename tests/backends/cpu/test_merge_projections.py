import pytest

from tests.backends.cpu.cases import fuse

INPUTS = "float[B,S,8] x, float[8,8] k1, float[8,4] k2, float[8,4] k3, float[8] kb1, float[4] kb3"
LAYERS = """a = MatMul(x, k1)  b = Add(kb1, a)  q = Mul(b, #0.25)  k = MatMul(x, k2)  c = MatMul(x, k3)  v = Add(c, kb3)
    y = Reshape(q, #[0,0,4,2])  z = Reshape(k, #[0,0,2,2])"""
ALL = f"{LAYERS}  w = Reshape(v, #[0,0,2,2])"


@pytest.mark.parametrize("opset", [11, 13, 20])
def test_merges_layers_of_any_width_with_their_bias_and_scale(opset):
    outcome = fuse(INPUTS, ALL, "y, z, w", opset)
    assert outcome.steps == ["dense: MatMul Add"]
    assert len(outcome.nodes("Split")[0].outputs) == 3


def test_merges_gemms():
    body = "a = Gemm<transB=1, alpha=2.0>(x, k1, kb)  b = Gemm(x, k2)  t = Transpose(b)  y = MatMul(a, t)"
    outcome = fuse("float[S,6] x, float[4,6] k1, float[6,4] k2, float[4] kb", body)
    assert outcome.steps == ["dense: MatMul Add", "batched_matmul: MatMul"]


def test_leaves_out_a_layer_that_has_more_to_fuse():
    outcome = fuse(INPUTS, f"{LAYERS}  w = Relu(v)", "y, z, w")
    assert sorted(outcome.steps) == ["dense: MatMul Add", "dense: MatMul Add Relu"]


def test_layers_that_share_weights_share_the_merged_ones():
    body = """a = MatMul(x, k1)  b = MatMul(x, k2)  m = MatMul(a, b)
        c = MatMul(m, k1)  d = MatMul(m, k2)  y = MatMul(c, d)"""
    outcome = fuse("float[4,4] x, float[4,4] k1, float[4,4] k2", body)
    assert len(outcome.nodes("Split")) == 2
    assert sum(value.shape == [4, 8] for value in outcome.model.graph.initializers.values()) == 1


def test_keeps_the_weights_apart_for_training():
    assert {"k1", "k2", "k3"} <= set(fuse(INPUTS, ALL, "y, z, w", training=True).model.graph.initializers)
