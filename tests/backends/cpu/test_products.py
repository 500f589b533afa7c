"""The properties for products of two computed tensors: query_key, value_attention and batched_matmul."""

from tests.backends.cpu.cases import fuse

INPUTS = "float[B,S,12] x, float[B,T,12] z"
QUERIES = "a = Reshape(x, #[0,0,3,4])  q = Transpose<perm=[0,2,1,3]>(a)  b = Reshape(z, #[0,0,3,4])"


def test_query_key_takes_scores_with_their_scale():
    body = f"{QUERIES}  t = Transpose<perm=[0,2,3,1]>(b)  m = MatMul(q, t)  y = Div(m, #2)"
    assert fuse(INPUTS, body).steps == ["query_key: MatMul Div"]
    assert fuse(INPUTS, body, disable=["query_key"]).steps == ["batched_matmul: MatMul Div"]


def test_value_attention_takes_weights_that_come_from_elsewhere():
    body = """b = Reshape(z, #[0,0,3,4])  v = Transpose<perm=[0,2,1,3]>(b)  m = MatMul(p, v)
        t = Transpose<perm=[0,2,1,3]>(m)  y = Reshape(t, #[0,0,-1])"""
    assert fuse("float[B,3,S,T] p, float[B,T,12] z", body).steps == ["value_attention: MatMul"]


def test_keys_that_are_not_transposed_make_a_plain_product():
    outcome = fuse("float[B,3,4,4] q, float[1,3,4,4] e", "m = MatMul(q, e)  y = Relu(m)")
    assert outcome.steps == ["batched_matmul: MatMul Relu"]
