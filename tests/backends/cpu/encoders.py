"""Small transformer encoders, spelled in several ways, for the properties that skip rows."""

import re

import numpy as np

from graphweld.backends.cpu.skip_padding import SkipPadding
from graphweld.backends.cpu.skip_unread_rows import SkipUnreadRows
from graphweld.partitioner.expanding import ExpandOperators
from graphweld.runtime.compiler import optimize
from tests.graph.support import parse
from tests.small_models import normal

# Each turns `scores` into `masked`, given `flags` and `weights`, which are the mask as [batch, 1, 1, tokens].
MASKINGS = {
    "added": "gaps = Sub(one, weights)  bias = Mul(gaps, low)  masked = Add(scores, bias)",
    "lowest": "bias = Where(flags, zero, lowest)  masked = Add(bias, scores)",
    "infinite": "masked = Where(flags, scores, infinite)",
    "subtracted": "gaps = Sub(weights, one)  bias = Mul(gaps, low)  masked = Sub(scores, bias)",
    "causal": """s = Shape(scores)  ones = ConstantOfShape<value=bool[1] {1}>(s)  earlier = Trilu<upper=0>(ones)
        past = Where(earlier, scores, lowest)  bias = Where(flags, zero, lowest)  masked = Add(past, bias)""",
    "weak": "gaps = Sub(weights, one)  masked = Add(scores, gaps)",
    "multiplied": "masked = Mul(scores, weights)",
}


def encoder(head, masking="added", flat=False, axes="batch,tokens", outputs="y", **constants):
    """Two layers of width 8 that give `h2`, followed by `head`. With `flat`, the last dense layers are Gemm."""
    body = """h0 = Gather(table, ids)  wide = Unsqueeze(mask, middle)  flags = Cast<to=9>(wide)
        weights = Cast<to=1>(wide)  real = Cast<to=1>(mask)  column = Unsqueeze(real, last)"""
    for layer in range(2):
        body += _layer(layer, MASKINGS[masking], flat)
        constants |= {f"w{name}_{layer}": normal(5, 2, 8, 8)[index, layer] / 3 for index, name in enumerate("qkvof")}
    constants |= {"table": normal(20, 8), "shift": normal(8), "heads": [0, 0, 2, 4], "merged": [0, 0, 8]}
    constants |= {"rows": [-1, 8], "middle": [1, 2], "last": [-1], "first": 0, "along": [1]}
    numbers = {"one": 1, "zero": 0, "low": -10000, "lowest": np.finfo(np.float32).min, "infinite": -np.inf}
    constants |= {name: np.float32(number) for name, number in numbers.items()}
    return parse(f"(int64[{axes}] ids, int64[{axes}] mask) => ({outputs}) {{ {body} {head} }}", **constants)


def _layer(layer, masking, flat):
    dense = "f = MatMul(n, wf)"
    if flat:
        dense = "r = Reshape(n, rows)  g = Gemm<transB=1>(r, wf, shift)  size = Shape(n)  f = Reshape(g, size)"
    text = f"""
        q = MatMul(INPUT, wq)  qb = Add(q, shift)  qh = Reshape(qb, heads)  qt = Transpose<perm=[0,2,1,3]>(qh)
        k = MatMul(INPUT, wk)  kh = Reshape(k, heads)  kt = Transpose<perm=[0,2,3,1]>(kh)
        v = MatMul(INPUT, wv)  vh = Reshape(v, heads)  vt = Transpose<perm=[0,2,1,3]>(vh)
        scores = MatMul(qt, kt)  {masking}
        p = Softmax(masked)  bad = IsNaN(p)  good = Where(bad, zero, p)  c = MatMul(good, vt)
        ct = Transpose<perm=[0,2,1,3]>(c)  cm = Reshape(ct, merged)  o = MatMul(cm, wo)  sum = Add(o, INPUT)
        n = LayerNormalization(sum, shift)  {dense}  a = Tanh(f)  OUTPUT = Add(a, n)"""
    local = {*re.findall(r"(\w+) = ", text), "wq", "wk", "wv", "wo", "wf"}
    text = re.sub(r"\w+", lambda word: f"{word[0]}_{layer}" if word[0] in local - {"OUTPUT"} else word[0], text)
    return text.replace("INPUT", f"h{layer}").replace("OUTPUT", f"h{layer + 1}")


def feeds(*masks):
    mask = np.array([[int(flag) for flag in row] for row in masks], np.int64)
    return {"ids": np.random.default_rng(0).integers(0, 20, mask.shape), "mask": mask}


def skipped(model, unread=True, padding=True, **options):
    """The model after the chosen properties, and their decisions by name."""
    properties = [ExpandOperators(), *[SkipUnreadRows()] * unread, *[SkipPadding()] * padding]
    result, decisions = optimize(model, properties, options=options)
    return result, {decision.property: decision for decision in decisions}
