"""Spellings of the norms, from `x` to `y`. AXES stands for the arguments after the reduced value."""

LAYER_NORMS = {
    "pytorch": """m = ReduceMean(x, AXES)  d = Sub(x, m)  p = Pow(d, #2)  v = ReduceMean(p, AXES)  e = Add(v, #1e-5)
        s = Sqrt(e)  n = Div(d, s)  g = Mul(n, kg)  y = Add(g, kb)""",
    "tensorflow": """m = ReduceMean(x, AXES)  d = Sub(x, m)  p = Mul(d, d)  v = ReduceMean(p, AXES)  e = Add(v, #1e-5)
        s = Sqrt(e)  r = Reciprocal(s)  g = Mul(r, kg)  a = Mul(x, g)  b = Mul(m, g)  c = Sub(kb, b)  y = Add(a, c)""",
    "flax": """p = Mul(x, x)  q = ReduceMean(p, AXES)  m = ReduceMean(x, AXES)  mm = Mul(m, m)  v = Sub(q, mm)
        e = Add(v, #1e-5)  r = Pow(e, #-0.5)  d = Sub(x, m)  n = Mul(d, r)  g = Mul(n, kg)  y = Add(g, kb)""",
    "sums": """t = ReduceSum(x, AXES)  m = Div(t, #9)  d = Sub(x, m)  v = ReduceSumSquare(d, AXES)  w = Div(v, #9)
        e = Add(w, #1e-5)  s = Sqrt(e)  y = Div(d, s)""",
}

RMS_NORMS = {
    "llama": """f = Cast<to=1>(x)  p = Pow(f, #2)  v = ReduceMean(p, AXES)  e = Add(v, #1e-6)  s = Sqrt(e)
        r = Div(#1, s)  n = Mul(f, r)  c = Cast<to=1>(n)  y = Mul(kg, c)""",
    "square": "p = Mul(x, x)  v = ReduceMean(p, AXES)  e = Add(v, #1e-6)  s = Sqrt(e)  y = Div(x, s)",
    "length": "l = ReduceL2(x, AXES)  s = Max(l, #1e-12)  n = Div(x, s)  y = Mul(n, kg)",
}
