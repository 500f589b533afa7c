import numpy as np
import pytest

from graphweld.backends.cpu.skipping.bounds import Bounds, UnboundedError
from graphweld.graph.shapes import infer_shapes
from tests.graph.support import parse
from tests.peer import run_peer
from tests.small_models import normal

VARIANCE = (
    "m = ReduceMean(x, last)  d = Sub(x, m)  s = Mul(d, d)  v = ReduceMean(s, last)  e = Add(v, tiny)  r = Sqrt(e)"
)
NORMS = [
    "h = LayerNormalization(x, gain, shift)",
    VARIANCE + "  z = Div(d, r)  g = Mul(z, gain)  h = Add(g, shift)",
    VARIANCE + "  i = Reciprocal(r)  z = Mul(i, d)  h = Mul(gain, z)",
    VARIANCE + "  i = Reciprocal(r)  f = Mul(i, gain)  a = Mul(x, f)  b = Mul(m, f)  c = Sub(shift, b)  h = Add(a, c)",
]
HEADS = """qh = Reshape(q, heads)  qt = Transpose<perm=[1,0,2]>(qh)  kh = Reshape(k, heads)
    kt = Transpose<perm=[1,2,0]>(kh)  y = MatMul(qt, kt)"""
PROJECTIONS = [
    "q = MatMul(h, w)  k = Identity(q)",
    "q = Gemm<transB=1, alpha=2.0>(h, w, shift)  k = Neg(q)",
    "p = MatMul(h, w)  both = Concat<axis=1>(p, p)  q, k = Split<axis=1, num_outputs=2>(both)",
    "p = MatMul(h, w)  codes = QuantizeLinear(p, step)  q = DequantizeLinear(codes, step)  k = Relu(q)",
    "codes = QuantizeLinear(h, step)  r0 = DequantizeLinear(codes, step)  q = MatMul(r0, w)  k = Neg(q)",
    "p = MatMul(h, w)  gate = Sigmoid(p)  q = Mul(p, gate)  k = Add(q, h)",
]


def model_of(body):
    constants = {"w": normal(8, 8), "gain": normal(8) * 2, "shift": normal(8), "heads": [0, 2, 4], "last": [-1]}
    model = parse(f"(float[n,8] x) => (y) {{ {body} }}", tiny=np.float32(1e-5), step=np.float32(0.5), **constants)
    infer_shapes(model)
    return model


def bound_of(model):
    everything = {*model.graph.inputs, *(value for node in model.graph for value in node.outputs)}
    return Bounds(model, everything).peak(model.graph.outputs[0])(0)


@pytest.mark.parametrize(
    ("norm", "projection"),
    [*((norm, PROJECTIONS[0]) for norm in NORMS), *((NORMS[0], projection) for projection in PROJECTIONS[1:])],
)
def test_the_bound_on_scores_holds_and_is_close(norm, projection):
    model = model_of(f"{norm}  {projection}  {HEADS}")
    largest = np.abs(run_peer(model, {"x": normal(500, 8) * 100})[0]).max()
    assert largest <= bound_of(model) <= 8 * largest


@pytest.mark.parametrize(
    "body",
    [
        VARIANCE + "  y = Div(x, r)",
        VARIANCE.replace("Add(v, tiny)", "Sub(v, tiny)") + "  y = Div(d, r)",
        VARIANCE
        + "  i = Reciprocal(r)  f = Mul(i, gain)  a = Mul(d, f)  b = Mul(m, f)  c = Sub(shift, b)  y = Add(a, c)",
    ],
)
def test_lookalikes_of_a_norm_have_no_bound(body):
    with pytest.raises(UnboundedError):
        bound_of(model_of(body))
