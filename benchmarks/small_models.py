"""What static regions, operator-level parallelism and native loops gain, each on a generated model with small layers.

`static_regions` has dense layers on both sides of a Compress, whose output shape depends on the data.
`recommender` has many independent towers, each an embedding look-up and two dense layers.
`loop` is a recurrent layer that is spelled as a Loop of 100 trips.
"""

import argparse
import tempfile

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from graphweld.cli.options import amount, names, positive
from graphweld.report.race import Entrant, format_race, race


class Builder:
    def __init__(self) -> None:
        self.random = np.random.default_rng(0)
        self.nodes, self.weights = [], []

    def add(self, op_type: str, *inputs: str | np.ndarray, **attributes) -> str:
        operands = [self.constant(value) if isinstance(value, np.ndarray) else value for value in inputs]
        name = f"{op_type.lower()}_{len(self.nodes)}"
        self.nodes.append(helper.make_node(op_type, operands, [name], name, **attributes))
        return name

    def constant(self, array: np.ndarray) -> str:
        self.weights.append(numpy_helper.from_array(array, f"weight_{len(self.weights)}"))
        return self.weights[-1].name

    def normal(self, *shape: int) -> np.ndarray:
        return self.random.standard_normal(shape, np.float32)

    def dense(self, x: str, inputs: int, outputs: int, activation: str) -> str:
        product = self.add("MatMul", x, self.normal(inputs, outputs) / inputs**0.5)
        return self.add(activation, self.add("Add", product, self.normal(outputs) / 10))

    def finish(self, feeds: dict[str, np.ndarray], output: str) -> onnx.ModelProto:
        inputs = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), ["batch", *x.shape[1:]])
            for name, x in feeds.items()
        ]
        outputs = [helper.make_tensor_value_info(output, TensorProto.FLOAT, [None, None])]
        graph = helper.make_graph(self.nodes, "benchmark", inputs, outputs, self.weights)
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)


def filtered_layers(depth: int = 12, width: int = 32, batch: int = 16) -> tuple[onnx.ModelProto, dict]:
    builder = Builder()

    def layers(x: str) -> str:
        for _ in range(depth):
            x = builder.add("Add", x, builder.dense(x, width, width, "Relu"))
            x = builder.add("LayerNormalization", x, np.ones(width, np.float32))
        return x

    hidden = layers("x")
    keep = builder.add("Greater", builder.add("Gather", "x", np.array(0), axis=1), np.zeros((), np.float32))
    output = layers(builder.add("Compress", hidden, keep, axis=0))
    feeds = {"x": builder.normal(batch, width)}
    return builder.finish(feeds, output), feeds


def recommender(towers: int = 26, rows: int = 5000, width: int = 32, batch: int = 16) -> tuple[onnx.ModelProto, dict]:
    builder = Builder()
    features = []
    for tower in range(towers):
        ids = builder.add("Gather", "ids", np.array(tower), axis=1)
        embedded = builder.add("Gather", builder.normal(rows, width), ids)
        features.append(builder.dense(builder.dense(embedded, width, 2 * width, "Relu"), 2 * width, width, "Relu"))
    hidden = builder.dense(builder.add("Concat", *features, axis=1), towers * width, width, "Relu")
    feeds = {"ids": builder.random.integers(0, rows, (batch, towers))}
    return builder.finish(feeds, builder.dense(hidden, width, 1, "Sigmoid")), feeds


def recurrence(trips: int = 100, width: int = 32, batch: int = 16) -> tuple[onnx.ModelProto, dict]:
    builder, body = Builder(), Builder()
    state = body.add("Add", body.dense("state", width, width, "Tanh"), "x")
    going = body.add("Identity", "going")
    kinds = {"trip": TensorProto.INT64, "going": TensorProto.BOOL, going: TensorProto.BOOL}
    ports = [
        helper.make_tensor_value_info(
            name, kinds.get(name, TensorProto.FLOAT), [] if name in kinds else ["batch", width]
        )
        for name in ("trip", "going", "state", going, state)
    ]
    graph = helper.make_graph(body.nodes, "body", ports[:3], ports[3:], body.weights)
    builder.weights.append(numpy_helper.from_array(np.array(trips), "trips"))
    feeds = {"x": builder.normal(batch, width)}
    return builder.finish(feeds, builder.add("Loop", "trips", "", "x", body=graph)), feeds


# For each model, what graphweld races against.
BENCHMARKS = {
    "static_regions": (
        filtered_layers,
        {"fused, without regions": {"disable": ["static_shape"]}, "operator by operator": {"backend": []}},
    ),
    "recommender": (recommender, {"one node at a time": {"disable": ["parallel_nodes"]}}),
    "loop": (recurrence, {"trips in Python": {"disable": ["native_loops"]}}),
}


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", nargs="?", choices=list(BENCHMARKS), help="default: all")
    parser.add_argument("--against", type=names, default=[], metavar="A,B", help="also race onnxruntime or openvino")
    parser.add_argument("--batch", type=positive, default=16)
    parser.add_argument("--threads", type=positive, default=2)
    parser.add_argument("--seconds", type=amount, default=5.0)
    arguments = parser.parse_args(argv)
    settings = {"threads": arguments.threads}
    for name in [arguments.name] if arguments.name else BENCHMARKS:
        build, rivals = BENCHMARKS[name]
        model, feeds = build(batch=arguments.batch)
        with tempfile.TemporaryDirectory() as folder:
            onnx.save(model, path := f"{folder}/{name}.onnx")
            entrants = [Entrant("graphweld", "graphweld", path, settings)]
            entrants += [Entrant(rival, "graphweld", path, settings | changes) for rival, changes in rivals.items()]
            entrants += [Entrant(peer, peer, path, settings) for peer in arguments.against]
            print(f"{name}\n{format_race(race(entrants, [feeds], arguments.seconds))}\n")


if __name__ == "__main__":
    main()
