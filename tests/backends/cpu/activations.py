"""Every activation that a convolution or a dense layer takes, from `m` to `y`."""

ACTIVATIONS = {
    "relu": "y = Relu(m)",
    "sigmoid": "y = Sigmoid(m)",
    "tanh": "y = Tanh(m)",
    "softplus": "y = Softplus(m)",
    "log_sigmoid": "s = Sigmoid(m)  y = Log(s)",
    "mish": "y = Mish(m)",
    "mish_spelled": "s = Softplus(m)  t = Tanh(s)  y = Mul(m, t)",
    "leaky": "y = LeakyRelu<alpha=0.25>(m)",
    "elu": "y = Elu(m)",
    "gelu": "y = Gelu(m)",
    "gelu_spelled": "d = Div(m, #1.4142135)  e = Erf(d)  o = Add(e, #1)  p = Mul(m, o)  y = Mul(p, #0.5)",
    "swish": "s = Sigmoid(m)  y = Mul(s, m)",
    "square": "y = Mul(m, m)",
    "power": "y = Pow(m, #2)",
    "root_of_abs": "a = Abs(m)  y = Sqrt(a)",
    "exp": "y = Exp(m)",
    "clip": "y = Clip(m, #-0.25, #0.6)",
    "clip_above": "y = Clip(m, , #0.6)",
}


def operators_of(body):
    return " ".join(part.split()[0].split("(")[0].split("<")[0] for part in body.split(" = ")[1:])
