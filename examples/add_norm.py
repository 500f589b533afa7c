"""Fuses Add and LayerNormalization with a kernel in the kernel language: `gw.compile(model, [AddNorm(), "cpu"])`."""

import graphweld as gw
from graphweld.kernels import F32, Floats, Integer, Kernel, Output, Real, Shared


def add_norm(code, a: Floats, b: Floats, gain: Floats, bias: Floats, y: Output, eps: Real, n: Integer, rows: Shared):
    for row in code.range(*rows):
        left, right, out = a + row * n, b + row * n, y.of(F32) + row * n
        mean = code.sum(left[at] + right[at] for at in code.vectors(n)) / n
        variance = code.sum((left[at] + right[at] - mean) ** 2 for at in code.vectors(n)) / n
        scale = 1 / (variance + eps).sqrt()
        for at in code.vectors(n):
            out[at] = (left[at] + right[at] - mean) * scale * gain[at] + bias[at]


class AddNormKernel(Kernel):
    def plan(self, planner):
        shape = planner.common_shape(self.node.inputs[:2])
        a, b = (planner.dense(value, shape) for value in self.node.inputs[:2])
        gain, bias = (planner.dense(value, shape[-1:]) for value in self.node.inputs[2:4])
        y, eps, n = planner.allocate(shape, a.dtype), self.node.op.attributes["epsilon"], shape[-1]
        planner.launch(add_norm, cycles=y.size, a=a, b=b, gain=gain, bias=bias, y=y, eps=eps, n=n, rows=y.size // n)
        return {self.node.outputs[0]: y}


class AddNorm(gw.Property):
    row_wise = True

    def create_selector(self):
        return gw.rules.LayerNorm(gw.Step("Add", inputs=[gw.Operand("a"), gw.Operand("b")]))

    def create_node(self, subgraph):
        subgraph.inputs[:0] = [subgraph.selector[name] for name in ("a", "b", "scale", "shift")]
        subgraph.attributes["epsilon"] = subgraph.selector.epsilon
        return super().create_node(subgraph)

    def create_kernel(self, group):
        return AddNormKernel
