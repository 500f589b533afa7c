"""Small graphs of the kinds that optimizers and inference engines have got wrong in public.

An input whose name starts with `k` becomes a seeded constant, and with `kp` a positive one. The right values are those
of onnx's reference evaluator.
"""

# ruff: noqa: E501

import numpy as np
import onnx
import onnx.parser
import onnx_ir as ir
import pytest
from onnx.reference import ReferenceEvaluator

import graphweld as gw
from tests.backends.cpu.cases import assert_same
from tests.peer import run_peer

BN = "float[8] kg, float[8] kb, float[8] km, float[8] kpv"
NORM = """ax = Constant<value=int64[1] {-1}>()  two = Constant<value=float {2}>()  eps = Constant<value=float {0.00001}>()
        m = ReduceMean(x, ax)  d = Sub(x, m)  p = Pow(d, two)  v = ReduceMean(p, ax)  e = Add(v, eps)  s = Sqrt(e)  n = Div(d, s)"""

CASES = {
    # Someone else can see a value inside the match.
    "inner_value_is_an_output": """(float[1,4,6,6] x, float[8,4,3,3] kw) => (float[1,8,4,4] c, float[1,8,4,4] y) {
        c = Conv(x, kw)  y = Relu(c) }""",
    "dense_has_two_consumers": """(float[3,16] x, float[16,8] kw) => (float[3,8] a, float[3,8] b) {
        m = MatMul(x, kw)  a = Relu(m)  b = Sigmoid(m) }""",
    "consumer_claimed_by_an_earlier_match": """(float[1,8,5,5] x, float[8,8,1,1] k1, float[8,8,1,1] k2) => (float[1,8,5,5] s, float[1,8,5,5] t) {
        a = Conv(x, k1)  b = Conv(x, k2)  s = Add(a, b)  t = Relu(b) }""",
    "batchnorm_fold_with_shared_weight": f"""(float[1,8,4,4] x, float[8,8,1,1] kw, {BN}) => (float[1,8,4,4] y, float[1,8,4,4] u) {{
        c = Conv(x, kw)  y = BatchNormalization(c, kg, kb, km, kpv)  n = Neg(x)  u = Conv(n, kw) }}""",
    "input_and_constant_are_outputs": """(float[4] x, float[4] kc) => (float[4] y, float[4] x, float[4] kc) {
        y = Min(x, kc) }""",
    "value_captured_by_a_branch": """(float[2,8] x, float[8,8] kw) => (float[2,8] r, float[2,8] y) {
        m = MatMul(x, kw)  r = Relu(m)  s = ReduceSum<keepdims=0>(x)  z = Constant<value=float {0}>()  c = Greater(s, z)
        y = If(c) <then_branch = t () => (float[2,8] p) { p = Neg(m) }, else_branch = e () => (float[2,8] q) { q = Exp(m) }> }""",
    "two_removals_meet": """(float[4] x) => (float[4] y) {
        one = Constant<value=float {1}>()  m = Identity(x)  d = Div(one, one)  y = Mul(m, d) }""",
    # The match must read every attribute, type and shape.
    "lossy_cast_chain": """(float[64] x) => (float[1,64] y, bool[64] b) {
        ax = Constant<value=int64[1] {0}>()  e = Unsqueeze(x, ax)  i = Cast<to=6>(e)  y = Cast<to=1>(i)
        j = Cast<to=6>(x)  b = Cast<to=9>(j) }""",
    "duplicate_casts": """(float[64] x) => (int32[1,64] y) {
        ax = Constant<value=int64[1] {0}>()  a = Cast<to=6>(x)  e = Unsqueeze(a, ax)  b = Cast<to=6>(e)  y = Cast<to=6>(b) }""",
    "clip_with_any_bounds": """(float[5,16] x, float[16,8] kw) => (float[5,8] y, float[5,8] z) {
        lo = Constant<value=float {-0.25}>()  hi = Constant<value=float {0.6}>()
        m = MatMul(x, kw)  y = Clip(m, lo, hi)  n = Neg(x)  o = MatMul(n, kw)  z = Clip(o, lo) }""",
    "float64_relu_clip": """(double[9] x) => (double[9] y) {
        lo = Constant<value=double {-1}>()  hi = Constant<value=double {1}>()  r = Relu(x)  y = Clip(r, lo, hi) }""",
    "zero_pad_before_maxpool": """(float[1,3,2,2] x) => (float[1,3,2,2] y) {
        pads = Constant<value=int64[8] {0,0,1,1,0,0,1,1}>()  p = Pad(x, pads)
        y = MaxPool<kernel_shape=[2,2], strides=[2,2]>(p) }""",
    "transpose_that_does_nothing": """(float[4,4] x, float[4,4] kw, float[4] kb) => (float[4,4] y) {
        t = Transpose<perm=[0,1]>(x)  m = MatMul(t, kw)  y = Add(m, kb) }""",
    "gemm_alpha_beta_then_batchnorm": f"""(float[3,8] x, float[8,8] kw, float[8] kc, {BN}) => (float[3,8] y) {{
        g = Gemm<alpha=0.5, beta=2.0, transB=1>(x, kw, kc)  y = BatchNormalization(g, kg, kb, km, kpv) }}""",
    "layernorm_lookalike": """(float[8,8] x, float[8] kg, float[8] kb) => (float[8,8] y) {
        ax = Constant<value=int64[1] {-1}>()  two = Constant<value=float {2}>()  eps = Constant<value=float {0.00001}>()
        m = ReduceMean<keepdims=0>(x, ax)  d = Sub(x, m)  p = Pow(d, two)  v = ReduceMean<keepdims=0>(p, ax)
        e = Add(v, eps)  s = Sqrt(e)  n = Div(d, s)  g = Mul(n, kg)  y = Add(g, kb) }""",
    "zero_in_merged_reshapes": """(float[2,3,4] x) => (float[4,6,1] y) {
        a = Constant<value=int64[3] {4,3,2}>()  b = Constant<value=int64[3] {0,6,-1}>()  r = Reshape(x, a)  y = Reshape(r, b) }""",
    "batched_constant_weight": """(float[3,5,2] x, float[3,2,7] kw) => (float[3,5,7] y) { y = MatMul(x, kw) }""",
    "column_is_not_a_bias": """(float[8,8] x, float[8,8] kw, float[8,1] kc) => (float[8,8] y) {
        m = MatMul(x, kw)  y = Add(m, kc) }""",
    "attention_keys_not_transposed": """(float[1,2,8,8] q, float[1,2,8,8] e, float[1,2,8,8] v) => (float[1,2,8,8] y) {
        s = MatMul(q, e)  p = Softmax<axis=-1>(s)  y = MatMul(p, v) }""",
    "attention_row_fully_masked": """(float[1,2,3,8] q, float[1,2,3,8] e, float[1,2,3,8] v) => (float[1,2,3,8] y) {
        keep = Constant<value=bool[3,3] {1,1,0,0,0,0,1,1,1}>()  zero = Constant<value=float {0}>()  low = Log(zero)
        mask = Where(keep, zero, low)  t = Transpose<perm=[0,1,3,2]>(e)  s = MatMul(q, t)  a = Add(s, mask)
        p = Softmax<axis=-1>(a)  bad = IsNaN(p)  w = Where(bad, zero, p)  y = MatMul(w, v) }""",
    "norm_scale_widens_the_result": f"""(float[1,8] x, float[3,8] kg, float[8] kb) => (float[3,8] y) {{
        {NORM}  g = Mul(kg, n)  y = Add(g, kb) }}""",
    "reshape_feeds_a_shape_input": """(float[2,6] x, float[3,4] z) => (float[3,4] y) {
        a = Constant<value=int64[2] {1,2}>()  b = Constant<value=int64[1] {2}>()
        s = Shape(z)  t = Reshape(s, a)  u = Reshape(t, b)  y = Reshape(x, u) }""",
    "transposes_that_do_not_commute": """(float[3,3,3] x) => (float[3,3,3] y) {
        t = Transpose<perm=[1,0,2]>(x)  y = Transpose<perm=[0,2,1]>(t) }""",
    "resize_between_transposes": """(float[1,4,5,3] x) => (float[1,8,15,3] y) {
        s = Constant<value=float[4] {1,1,2,3}>()  t = Transpose<perm=[0,3,1,2]>(x)
        r = Resize<mode="linear">(t, , s)  y = Transpose<perm=[0,2,3,1]>(r) }""",
    "transposed_conv_then_batchnorm": f"""(float[1,8,4,4] x, float[8,8,3,3] kw, {BN}) => (float[1,8,6,6] y) {{
        c = ConvTranspose(x, kw)  y = BatchNormalization(c, kg, kb, km, kpv) }}""",
    "loop_body_output_is_foldable": """(float[4] x) => (float[4] y) {
        n = Constant<value=int64 {3}>()  go = Constant<value=bool {1}>()
        y = Loop(n, go, x) <body = b (int64 i, bool c, float[4] a) => (bool o, float[4] r) { o = Identity(go)  r = Add(a, x) }> }""",
    "int64_keeps_its_digits": """(float[4] x) => (int64[4] y) {
        big = Constant<value=int64[4] {1099511627776,2147483647,2147483648,777777777}>()  k = Constant<value=int64 {11}>()
        i = Cast<to=7>(x)  a = Add(i, big)  d = Div(a, k)  m = Mul(d, k)  y = Sub(a, m) }""",
    "quantized_bias_with_its_own_scale": """(float[1,2,4,4] x) => (float[1,2,4,4] y) {
        s = Constant<value=float {0.05}>()  z = Constant<value=uint8 {128}>()  zw = Constant<value=int8 {0}>()
        w = Constant<value=int8[2,2,1,1] {20,-20,40,20}>()  b = Constant<value=int32[2] {4,-3}>()  sb = Constant<value=float {0.25}>()
        q = QuantizeLinear(x, s, z)  d = DequantizeLinear(q, s, z)  wf = DequantizeLinear(w, s, zw)  bf = DequantizeLinear(b, sb)
        c = Conv(d, wf, bf)  o = QuantizeLinear(c, s, z)  y = DequantizeLinear(o, s, z) }""",
    # Buffers and sizes.
    "residual_larger_than_the_conv": """(float[1,8,1,1] x, float[1,8,4,4] r, float[8,8,1,1] kw) => (float[1,8,4,4] y) {
        c = Conv(x, kw)  y = Add(c, r) }""",
    "residual_is_the_conv_input": """(float[1,8,8,8] x, float[8,8,3,3] kw) => (float[1,8,8,8] y, float[1,8,8,8] z) {
        a = Tanh(x)  c = Conv<pads=[1,1,1,1]>(a, kw)  y = Add(c, a)  z = Mul(y, a) }""",
    "three_channels_leaky_then_add": """(float[4,3,9,9] x, float[3,3,3,3] kw) => (float[4,3,9,9] y) {
        c = Conv<pads=[1,1,1,1]>(x, kw)  l = LeakyRelu<alpha=0.25>(c)  y = Add(l, x) }""",
    "empty_batch": """(float[0,16] x, float[16,8] kw) => (float[0,8] y) {
        m = MatMul(x, kw)  r = Relu(m)  y = Softmax(r) }""",
}


def build(text):
    """Return the model, its feeds and the right outputs."""
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : 20]> case {text}')
    rng = np.random.default_rng(7)
    feeds = {}
    for value in list(model.graph.input):
        kind = value.type.tensor_type
        data = rng.standard_normal([d.dim_value for d in kind.shape.dim])
        if value.name.startswith("kp"):
            data = np.abs(data) + 0.5
        data = np.asarray(data).astype(onnx.helper.tensor_dtype_to_np_dtype(kind.elem_type))
        if value.name.startswith("k"):
            model.graph.input.remove(value)
            model.graph.initializer.append(onnx.numpy_helper.from_array(data, value.name))
        else:
            feeds[value.name] = data
    with np.errstate(all="ignore"):
        values = ReferenceEvaluator(model).run(None, feeds)
    return model, feeds, dict(zip((o.name for o in model.graph.output), values, strict=True))


@pytest.mark.parametrize("name", CASES)
def test_compiled(name):
    """The first results must survive a second run, and the feeds both."""
    model, feeds, expected = build(CASES[name])
    session = gw.compile(model)
    given = {key: data.copy() for key, data in feeds.items()}
    got = session.run(given)
    session.run({key: np.asarray(-data) for key, data in feeds.items()})
    for key, data in feeds.items():
        np.testing.assert_array_equal(given[key], data, err_msg=f"input {key} was written to")
    for key, right in expected.items():
        assert (got[key].shape, got[key].dtype) == (right.shape, right.dtype), key
        np.testing.assert_allclose(got[key], right, rtol=1e-4, atol=1e-4, err_msg=key)


@pytest.mark.parametrize("name", CASES)
def test_partitioned(name):
    model, feeds, expected = build(CASES[name])
    parted = ir.to_proto(gw.partition(model, "cpu"))
    onnx.checker.check_model(parted)
    assert_same(run_peer(parted, feeds), expected.values())
