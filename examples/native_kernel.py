"""A kernel in C. Build and run it with:

cc -O2 -shared -fPIC native_kernel.c -o native_kernel.so && python native_kernel.py ./native_kernel.so
"""

import ctypes
import sys

import numpy as np
import onnx.parser

import graphweld as gw


class NativeLeakyRelu(gw.Property):
    name = "native_leaky_relu"

    def __init__(self, library):
        self.library = ctypes.CDLL(library)

    def create_selector(self):
        return gw.Chain("LeakyRelu")

    def create_node(self, subgraph):
        subgraph.attributes["slope"] = subgraph.nodes[0].attributes.get_float("alpha", 0.01)
        return super().create_node(subgraph)

    def create_kernel(self, group):
        return gw.NativeKernel(self.library.leaky_relu, context=np.array([group.attributes["slope"]], np.float32))


MODEL = """
<ir_version: 8, opset_import: ["": 18]>
example (float[N] x) => (float[N] y) { y = LeakyRelu<alpha = 0.25>(x) }
"""

if __name__ == "__main__":
    session = gw.compile(onnx.parser.parse_model(MODEL), backend=[NativeLeakyRelu(sys.argv[1]), "cpu"])
    print(session.run({"x": np.array([-2, 3], np.float32)}))
