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
        add, norm = self.node.body
        shape = planner.common_shape(add.inputs)
        a, b = (planner.dense(value, shape) for value in add.inputs)
        gain, bias = (planner.dense(value, shape[-1:]) for value in norm.inputs[1:])
        y, eps, n = planner.allocate(shape, a.dtype), norm.op.attributes.get("epsilon", 1e-5), shape[-1]
        planner.launch(add_norm, cycles=y.size, a=a, b=b, gain=gain, bias=bias, y=y, eps=eps, n=n, rows=y.size // n)
        return {norm.outputs[0]: y}


def is_plain(norm):
    return norm.attributes.get_int("axis", -1) == -1 and (len(norm.inputs), len(norm.outputs)) == (3, 1)


class AddNorm(gw.Property):
    row_wise = True

    def create_selector(self):
        return gw.Chain("Add", gw.Step("LayerNormalization", at=0, where=is_plain))

    def create_kernel(self, group):
        return AddNormKernel
