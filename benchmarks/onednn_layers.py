"""Races oneDNN against the generated kernels, one layer at a time.

python benchmarks/onednn_layers.py [--disable paired_products] [parts of the layers' names]
GRAPHWELD_ISA=avx2 ONEDNN_MAX_CPU_ISA=AVX2 python benchmarks/onednn_layers.py
"""

import argparse
import os
import time
from typing import NamedTuple
from unittest import mock

import numpy as np
import onnx
from onnx import helper, numpy_helper

import graphweld as gw


class Layer(NamedTuple):
    channels: int
    filters: int
    sizes: tuple[int, ...]
    kernel: int = 1
    stride: int = 1
    groups: int = 1
    operator: str = "Conv"
    adds: bool = False


LAYERS = {
    "stem 7x7/2, 3 to 64, 224²": Layer(3, 64, (224, 224), 7, 2),
    "stem 3x3, 3 to 64, 224²": Layer(3, 64, (224, 224), 3),
    "stem 3x3/2, 3 to 32, 224²": Layer(3, 32, (224, 224), 3, 2),
    "1x1, 64 to 64, 56²": Layer(64, 64, (56, 56)),
    "1x1, 64 to 256, 56², sum": Layer(64, 256, (56, 56), adds=True),
    "1x1, 256 to 64, 56²": Layer(256, 64, (56, 56)),
    "1x1, 512 to 128, 28²": Layer(512, 128, (28, 28)),
    "1x1, 1024 to 256, 14²": Layer(1024, 256, (14, 14)),
    "1x1, 512 to 2048, 7², sum": Layer(512, 2048, (7, 7), adds=True),
    "1x1/2, 256 to 512, 56²": Layer(256, 512, (56, 56), 1, 2),
    "3x3, 64 to 64, 56²": Layer(64, 64, (56, 56), 3),
    "3x3, 512 to 512, 7²": Layer(512, 512, (7, 7), 3),
    "3x3/2, 64 to 128, 56²": Layer(64, 128, (56, 56), 3, 2),
    "3x3/2, 128 to 128, 56²": Layer(128, 128, (56, 56), 3, 2),
    "3x3/2, 256 to 256, 28²": Layer(256, 256, (28, 28), 3, 2),
    "narrow 3x3, 16 to 16, 112²": Layer(16, 16, (112, 112), 3),
    "narrow 3x3/2, 16 to 32, 112²": Layer(16, 32, (112, 112), 3, 2),
    "narrow 3x3/2, 32 to 64, 112²": Layer(32, 64, (112, 112), 3, 2),
    "narrow 3x3, 24 to 24, 56²": Layer(24, 24, (56, 56), 3),
    "narrow 3x3, 64 to 3, 112²": Layer(64, 3, (112, 112), 3),
    "narrow 3x3, 40 to 40, 56²": Layer(40, 40, (56, 56), 3),
    "narrow 5x5, 32 to 32, 56²": Layer(32, 32, (56, 56), 5),
    "narrow 5x5, 48 to 64, 35²": Layer(48, 64, (35, 35), 5),
    "depthwise 3x3, 144, 56²": Layer(144, 144, (56, 56), 3, groups=144),
    "grouped 3x3, 32 of 4, 56²": Layer(128, 128, (56, 56), 3, groups=32),
    "grouped 3x3, 32 of 16, 14²": Layer(512, 512, (14, 14), 3, groups=32),
    "grouped 3x3, 8 of 32, 28²": Layer(256, 256, (28, 28), 3, groups=8),
    "grouped 3x3, 2 of 128, 14²": Layer(256, 256, (14, 14), 3, groups=2),
    "1-D 3, 384 to 384, 1500": Layer(384, 384, (1500,), 3),
    "1-D 7, 32 to 32, 8000": Layer(32, 32, (8000,), 7),
    "3-D 3³, 16 to 16, 24³": Layer(16, 16, (24, 24, 24), 3),
    "3-D 3³, 32 to 32, 16³": Layer(32, 32, (16, 16, 16), 3),
    "3-D 3³, 128 to 128, 8³": Layer(128, 128, (8, 8, 8), 3),
    "transposed 2x2/2, 128 to 64, 56²": Layer(128, 64, (56, 56), 2, 2, operator="ConvTranspose"),
    "transposed 4x4/2, 256 to 128, 16²": Layer(256, 128, (16, 16), 4, 2, operator="ConvTranspose"),
    "transposed 4x4/2, 32 to 16, 64²": Layer(32, 16, (64, 64), 4, 2, operator="ConvTranspose"),
    "transposed 4x4/2, 64 to 3, 64²": Layer(64, 3, (64, 64), 4, 2, operator="ConvTranspose"),
    "transposed 3x3, 64 to 64, 56²": Layer(64, 64, (56, 56), 3, operator="ConvTranspose"),
    "dense, 384 to 1536, 16 rows": Layer(384, 1536, (16,), operator="MatMul"),
    "dense, 768 to 3072, 128 rows": Layer(768, 3072, (128,), operator="MatMul"),
    "dense, 3072 to 768, 384 rows, sum": Layer(3072, 768, (384,), operator="MatMul", adds=True),
    "dense, 2048 to 1000, 1 row": Layer(2048, 1000, (1,), operator="MatMul"),
}


def build(layer: Layer, activation: str) -> tuple[onnx.ModelProto, dict[str, np.ndarray]]:
    """Activations enter and leave channels-last, as between the layers of a model. An image enters in planes."""
    random, rank, node = np.random.default_rng(0), len(layer.sizes), helper.make_node
    first, last, taps = [0, rank + 1, *range(1, rank + 1)], [0, *range(2, rank + 2), 1], [layer.kernel] * rank
    shapes = {"x": (1, *layer.sizes, layer.channels)}
    if layer.operator == "MatMul":
        weights = layer.channels, layer.filters
        first = last = [0, 1, 2]
        nodes = [node("MatMul", ["x", "w"], ["product"]), node("Add", ["product", "b"], ["sums"])]
    else:
        outer, inner = (layer.filters, layer.channels) if layer.operator == "Conv" else (layer.channels, layer.filters)
        weights = outer, inner // layer.groups, *taps
        window = {"strides": [layer.stride] * rank, "pads": [(layer.kernel - 1) // 2] * 2 * rank, "group": layer.groups}
        nodes = [node(layer.operator, ["image", "w", "b"], ["sums"], **window)]
        if layer.channels > 4:
            nodes.insert(0, node("Transpose", ["x"], ["image"], perm=first))
        else:
            shapes = {"image": (1, layer.channels, *layer.sizes)}
    if layer.adds:
        shapes["other"] = 1, *layer.sizes, layer.filters
        nodes += [node("Transpose", ["other"], ["addend"], perm=first), node("Add", ["sums", "addend"], ["total"])]
    nodes += [node(activation, nodes[-1].output, ["active"]), node("Transpose", ["active"], ["y"], perm=last)]
    constants = {"w": random.standard_normal(weights, "f"), "b": random.standard_normal(layer.filters, "f")}
    graph = helper.make_graph(
        nodes,
        "layer",
        [helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, shape) for name, shape in shapes.items()],
        [onnx.ValueInfoProto(name="y")],
        [numpy_helper.from_array(array, name) for name, array in constants.items()],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)], ir_version=10)
    return model, {name: aligned(random.standard_normal(shape, "f")) for name, shape in shapes.items()}


def aligned(array: np.ndarray) -> np.ndarray:
    """On a cache line, like the tensors between layers."""
    block = np.empty(array.size + 16, np.float32)
    copy = block[-block.ctypes.data % 64 // 4 :][: array.size].reshape(array.shape)
    copy[...] = array
    return copy


def race(sessions: list[gw.Session], feeds: dict[str, np.ndarray], seconds: float) -> np.ndarray:
    rounds, end = [], time.perf_counter() + seconds
    while len(rounds) < 5 or time.perf_counter() < end:
        rounds.append([])
        for session in sessions:
            began = time.perf_counter()
            session.run(feeds)
            rounds[-1].append(time.perf_counter() - began)
    return np.array(rounds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--disable", action="append", default=[])
    parser.add_argument("--activation", default="Relu", help="an operator that follows each layer, or Identity")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--seconds", type=float, default=0.3, help="for each layer")
    arguments = parser.parse_args()
    print(f"{'layer':36}generated µs  oneDNN µs  its speed  difference  kernels")
    for name, layer in LAYERS.items():
        if arguments.names and not any(part in name for part in arguments.names):
            continue
        model, feeds = build(layer, arguments.activation)
        sessions = [gw.compile(model, threads=arguments.threads, disable=[*arguments.disable, "onednn"])]
        with mock.patch.dict(os.environ, GRAPHWELD_PREFER="onednn"):
            sessions.append(gw.compile(model, threads=arguments.threads, disable=arguments.disable))
        generated, onednn = (session.run(feeds)["y"] for session in sessions)
        difference = np.abs(onednn - generated).max() / np.abs(generated).max()
        times = race(sessions, feeds, arguments.seconds)
        (first, second), speed = np.median(times, 0) * 1e6, np.median(times[:, 0] / times[:, 1])
        kernels = [step.kernel for session in sessions for step in session.placement() if step.kernel != "views"]
        print(f"{name:36}{first:12.0f}{second:11.0f}{speed:10.2f}x{difference:12.0e}  {'; '.join(kernels)}")


if __name__ == "__main__":
    main()
