"""An accelerator that supports a list of operators. NumPy plays the device."""

import numpy as np
import onnx.parser

import graphweld as gw

DEVICE_OPERATORS = {"MatMul": np.matmul, "Add": np.add, "Tanh": np.tanh}


class Accelerator(gw.ByOpName):
    def __init__(self):
        super().__init__(DEVICE_OPERATORS, name="accelerator")

    def create_node(self, subgraph):
        if not any(node.op_type == "MatMul" for node in subgraph.nodes):
            return self.decline("too little work to pay for the transfer")
        return super().create_node(subgraph)

    def create_kernel(self, group):
        body = group.function

        def run(*arrays):
            values = dict(zip(body.inputs, arrays, strict=True))
            for node in body:
                values[node.outputs[0]] = DEVICE_OPERATORS[node.op_type](*(values[value] for value in node.inputs))
            return [values[value] for value in body.outputs]

        return run


MODEL = """
<ir_version: 8, opset_import: ["": 18]>
example (float[N,2] x) => (float[N,2] y) <float[2,2] weights = {1, 2, 3, 4}, float[2] bias = {-5, 1}> {
    product = MatMul(x, weights)
    hidden = Add(product, bias)
    odds = Softmax(hidden)
    y = Tanh(odds)
}
"""

if __name__ == "__main__":
    gw.register("accelerator", Accelerator())
    session = gw.compile(onnx.parser.parse_model(MODEL), backend=["accelerator", "cpu"])
    print(session.run({"x": np.ones((1, 2), np.float32)}))
    for step in session.placement():
        print(step.tier, step.property, step.nodes)
