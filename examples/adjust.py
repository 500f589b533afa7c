"""An adjust pass: tags every node that leads to a Softmax with a precision that the caller chooses."""

import onnx.parser

import graphweld as gw


class UpToMatMul(gw.Selector):
    """Walks back from a Softmax as far as the nearest MatMul."""

    def select(self, node):
        return node.op_type == "Softmax"

    def select_input(self, node, producer):
        return node.op_type != "MatMul"


class TagPrecision(gw.AdjustProperty):
    name = "tag_precision"

    def create_selector(self):
        return UpToMatMul()

    def adjust(self, subgraph):
        for node in subgraph.nodes:
            node.metadata_props["precision"] = subgraph.options.get("softmax_precision", "f32")


MODEL = """
<ir_version: 10, opset_import: ["": 18]>
example (float[2,2] x) => (float[2,2] y) {
    hidden = Relu(x)
    scores = MatMul(hidden, x)
    negated = Neg(scores)
    y = Softmax(negated)
}
"""

if __name__ == "__main__":
    model = gw.partition(onnx.parser.parse_model(MODEL), [TagPrecision()], softmax_precision="f64")
    for node in model.graph:
        print(node.op_type, node.metadata_props.get("precision"))
