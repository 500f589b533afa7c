"""Small models for the tests of files, reports and commands."""

import numpy as np
import onnx
from onnx import numpy_helper


def parse(graph, functions="", **weights):
    """A model from ONNX's text syntax. A node without a name is named after its output."""
    model = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["" : 18, "local" : 1]> {graph} {functions}')
    model.graph.initializer.extend(numpy_helper.from_array(array, name) for name, array in weights.items())
    for node in model.graph.node:
        node.name = node.name or f"{node.output[0]}_node"
    return model


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def dense(width=8):
    return parse(
        f"""dense (float[batch, {width}] x) => (float[batch, {width}] y) {{
            product = MatMul(x, w)
            biased = Add(product, b)
            y = Relu(biased)
        }}""",
        w=normal(width, width),
        b=normal(width),
    )


def dense_answer(x):
    width = x.shape[-1]
    return np.maximum(x @ normal(width, width) + normal(width), 0)
