"""A fusion with its own kernel: x * sigmoid(scale * x), in either order of operands."""

import numpy as np
import onnx.parser

import graphweld as gw


def is_scalar(value):
    constant = gw.constant_of(value)
    return True if constant is not None and constant.ndim == 0 else f"{value.name} is not a constant scalar"


class QuickGelu(gw.Property):
    name = "quick_gelu"

    def create_selector(self):
        scaled = gw.Step("Mul", inputs=[gw.Operand("x"), gw.Operand("scale", where=is_scalar)], commutative=True)
        gate = gw.Step("Sigmoid", inputs=[scaled])
        return gw.Chain(gw.Step("Mul", inputs=[gw.Operand("x"), gate], commutative=True))

    def create_node(self, subgraph):
        match = subgraph.selector
        subgraph.inputs = [match["x"], match["scale"]]
        return super().create_node(subgraph)

    def create_kernel(self, group):
        return lambda x, scale: x / (1 + np.exp(-scale * x))


MODEL = """
<ir_version: 8, opset_import: ["": 18]>
example (float[N] x) => (float[N] y) <float scale = {1.702}> {
    scaled = Mul(scale, x)
    gate = Sigmoid(scaled)
    gated = Mul(gate, x)
    y = Relu(gated)
}
"""

if __name__ == "__main__":
    session = gw.compile(onnx.parser.parse_model(MODEL), backend=[QuickGelu(), "cpu"])
    print(session.run({"x": np.array([-1, 0, 1], np.float32)}))
    for step in session.placement():
        print(step.tier, step.property, step.nodes)
