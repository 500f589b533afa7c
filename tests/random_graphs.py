"""Seeded random graphs, made of the layers that fuse and of everything that gets in their way.

Sizes are odd, operands broadcast, values are shared, views come anywhere, and inner values are also outputs.
"""

import math

import numpy as np
import onnx

from graphweld.operators import Op, bind

OPSET = 20
SIZES = (1, 2, 3, 4, 5, 7, 8, 13, 16, 17, 32, 35, 67)
UNARY = "Abs Elu Erf Gelu HardSigmoid HardSwish Identity LeakyRelu Mish Neg Relu Sigmoid Sin Softplus Softsign Tanh"
# Rounding errors grow with the values, and a test's tolerance must not.
LARGEST_VALUE = 40


class Unsuitable(Exception):
    """The layer does not fit the value that was drawn, so another is tried."""


class RandomGraph:
    sizes = SIZES
    most_elements = 40_000

    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)
        self.nodes, self.constants, self.feeds, self.arrays, self.results = [], [], {}, {}, []
        self.latest = self.first_input()
        for _ in range(self.pick((1, 2, 4, 8, 12))):
            while not self.add_layer():
                pass

    def first_input(self):
        return self.feed([self.pick(SIZES[:4]), *(self.pick(SIZES) for _ in range(self.pick((1, 2, 2, 3, 3))))])

    def model(self):
        symbolic = self.chance(0.5)
        inputs = []
        for name, array in self.feeds.items():
            sizes = [f"size{size}" if symbolic and self.chance(0.4) else size for size in array.shape]
            inputs.append(self.describe(name, sizes))
        read = {name for node in self.nodes for name in node.input}
        wanted = [name for name in self.results if name not in read or self.chance(0.06)]
        outputs = [self.describe(name, [None] * self.arrays[name].ndim) for name in wanted]
        graph = onnx.helper.make_graph(self.nodes, "random", inputs, outputs, self.constants)
        return onnx.helper.make_model(graph, ir_version=10, opset_imports=[onnx.helper.make_opsetid("", OPSET)])

    def describe(self, name, sizes):
        kind = onnx.helper.np_dtype_to_tensor_dtype(self.arrays[name].dtype)
        return onnx.helper.make_tensor_value_info(name, kind, sizes)

    def add_layer(self):
        layers = (
            self.unary,
            self.binary,
            self.binary,
            self.choice,
            self.conv,
            self.conv,
            self.block,
            self.dense,
            self.dense,
        )
        layers += (self.batch_norm, self.norm, self.reduce, self.attention, self.view, self.view, self.pool, self.move)
        source = self.latest if self.chance(0.8) else self.pick(self.floats())
        kept = len(self.nodes), len(self.results), len(self.constants), dict(self.feeds)
        try:
            self.latest = self.pick(layers)(source)
        except Unsuitable:
            del self.nodes[kept[0] :], self.results[kept[1] :], self.constants[kept[2] :]
            self.feeds = kept[3]
            return False
        return True

    def pick(self, items):
        return items[self.rng.integers(len(items))]

    def chance(self, share):
        return self.rng.random() < share

    def need(self, condition):
        if not condition:
            raise Unsuitable

    def floats(self):
        names = (*self.feeds, *self.results)
        return [name for name in names if self.arrays[name].dtype == np.float32 and self.shape(name)]

    def shape(self, name):
        return list(self.arrays[name].shape)

    def remember(self, array):
        name = f"v{len(self.arrays)}"
        self.arrays[name] = array
        return name

    def noise(self, shape, scale=1.0):
        return np.asarray(self.rng.standard_normal(shape) * scale, np.float32)

    def feed(self, shape):
        name = self.remember(self.noise(shape))
        self.feeds[name] = self.arrays[name]
        return name

    def constant(self, data):
        array = np.asarray(data, np.float32 if isinstance(data, float) else None)
        name = self.remember(array)
        self.constants.append(onnx.numpy_helper.from_array(array, name))
        return name

    def op(self, op_type, *inputs, count=1, **attributes):
        """Add a node. The host operators tell the shapes; the expected values come from elsewhere."""
        names = [name if isinstance(name, str) else self.constant(name) for name in inputs]
        plain = {key: tuple(value) if isinstance(value, list) else value for key, value in attributes.items()}
        with np.errstate(all="ignore"):
            arrays = bind(Op(op_type, OPSET, plain, count))(*(self.arrays.get(name) for name in names))
        self.need(all(0 < array.size <= self.most_elements and array.ndim for array in arrays))
        self.need(all(array.dtype.kind != "f" or np.abs(array).max() <= LARGEST_VALUE for array in arrays))
        outputs = [self.remember(array) for array in arrays]
        self.nodes.append(onnx.helper.make_node(op_type, names, outputs, **attributes))
        self.results += outputs
        return outputs[0] if count == 1 else outputs

    def partner(self, shape):
        """An earlier value, a new input or a constant that broadcasts with this shape."""
        fitting = [name for name in self.floats() if self.shape(name) == shape]
        if fitting and self.chance(0.45):
            return self.pick(fitting)
        sizes = [self.pick((1, size, size)) if size > 1 else self.pick((1, 1, 1, 3)) for size in shape]
        sizes = sizes[self.pick((0, self.rng.integers(len(sizes) + 1))) :]
        return self.feed(sizes) if self.chance(0.4) else self.constant(self.noise(sizes))

    def unary(self, x):
        if self.chance(0.15):
            return self.op("Clip", x, self.pick(("", -0.3, 0.0)), 0.8)
        if self.chance(0.1):
            return self.op("Mul", self.op("Pow", x, self.pick((2.0, 3.0))), 0.1)
        if self.chance(0.1):
            gate = self.op("Add", self.op("Erf", self.op("Div", x, math.sqrt(2))), 1.0)
            return self.op("Mul", self.op("Mul", x, gate), 0.5)
        return self.op(self.pick(UNARY.split()), x)

    def binary(self, x):
        other = self.partner(self.shape(x))
        if self.chance(0.1):
            return self.op("Div", x, self.op("Add", self.op("Abs", other), 1.0))
        return self.op(
            self.pick(("Add", "Add", "Add", "Sub", "Mul", "Max", "Min")), *self.pick(((x, other), (other, x)))
        )

    def choice(self, x):
        # The condition reads an input, as rounding could tip a computed value either way.
        condition = self.op("Greater", self.feed(self.shape(x)[self.pick((0, -1)) :]), 0.0)
        return self.op("Where", condition, x, self.partner(self.shape(x)))

    def finish(self, x):
        for layer in (self.batch_norm, self.binary, self.unary):
            x = layer(x) if self.chance(0.35) else x
        return x

    def conv(self, x):
        self.need(3 <= len(self.shape(x)) <= 5)
        _, channels, *image = self.shape(x)
        groups = self.pick([1, 1, 1, channels, *(count for count in (2, 4) if channels % count == 0)])
        each = self.pick((1, 1, 2)) if groups == channels > 1 else self.pick(self.sizes)
        if self.chance(0.3):
            window = {"kernel_shape": [3] * len(image), "pads": [1] * 2 * len(image)}
        else:
            kernel = [min(size, self.pick((1, 1, 2, 3, 5))) for size in image]
            window = {
                "kernel_shape": kernel,
                "strides": [self.pick((1, 1, 2, 3)) for _ in image],
                "dilations": [
                    self.pick((1, 1, 2)) if size >= 2 * width else 1 for size, width in zip(image, kernel, strict=True)
                ],
                "pads": [self.pick((0, width // 2)) for width in kernel * 2],
            }
        if self.chance(0.1):
            x = self.op("Pad", x, [0, 0, *[1] * len(image), 0, 0, *[2] * len(image)])
        transposed = self.chance(0.15)
        shape = [*((channels, each) if transposed else (each * groups, channels // groups)), *window["kernel_shape"]]
        weights = self.noise(shape, (channels // groups * math.prod(shape[2:])) ** -0.5)
        bias = [self.noise([each * groups])] if self.chance(0.6) else []
        return self.finish(
            self.op("ConvTranspose" if transposed else "Conv", x, weights, *bias, group=groups, **window)
        )

    def block(self, x):
        self.need(len(self.shape(x)) == 4)
        channels, wide, width, stride = (
            self.shape(x)[1],
            self.pick(self.sizes[1:]),
            self.pick((3, 5)),
            self.pick((1, 1, 2)),
        )
        y = self.unary(self.op("Conv", x, self.noise([wide, channels, 1, 1], channels**-0.5), self.noise([wide])))
        window = {"group": wide, "pads": [width // 2] * 4, "strides": [stride] * 2}
        y = self.unary(self.op("Conv", y, self.noise([wide, 1, width, width], 1 / width), **window))
        y = self.op("Conv", y, self.noise([channels, wide, 1, 1], wide**-0.5))
        return self.op("Add", y, x) if stride == 1 else y

    def linear(self, x, width):
        depth = self.shape(x)[-1]
        y = self.op("MatMul", x, self.noise([depth, width], depth**-0.5))
        return self.op("Add", y, self.noise([width])) if self.chance(0.7) else y

    def dense(self, x):
        *rows, depth = self.shape(x)
        width, sort = self.pick((*self.sizes, depth, depth, depth)), self.pick(("linear", "linear", "gemm", "batched"))
        if sort == "linear":
            return self.finish(self.linear(x, width))
        if sort == "batched":
            other = self.feed([*(self.pick((1, size)) for size in rows[:-1]), depth, width])
            return self.finish(self.op("Mul", self.op("MatMul", x, self.op("Mul", other, depth**-0.5)), 0.5))
        flip, weights = self.pick((0, 1)), self.noise([depth, width], depth**-0.5)
        scales = {"alpha": 0.5, "beta": 2.0} if self.chance(0.3) else {}
        bias = self.noise(self.pick(([width], [width], [1], [math.prod(rows), 1])))
        y = self.op(
            "Gemm", self.op("Reshape", x, [-1, depth]), weights.T if flip else weights, bias, transB=flip, **scales
        )
        return self.finish(self.op("Reshape", y, [*rows, width]))

    def batch_norm(self, x):
        self.need(len(self.shape(x)) > 1)
        scale, shift, mean, spread = (self.noise(self.shape(x)[1]) for _ in range(4))
        return self.op("BatchNormalization", x, scale, shift, mean, spread**2 + np.float32(1))

    def norm(self, x):
        shape, sort = self.shape(x), self.pick(("operator", "spelled", "rms", "softmax"))
        axis = self.pick((-1, -1, -1, self.rng.integers(len(shape)).item()))
        if sort == "softmax":
            return self.op(self.pick(("Softmax", "LogSoftmax")), x, axis=axis)
        if sort == "operator":
            return self.op(
                "LayerNormalization", x, self.noise(shape[axis:]), self.noise(shape[axis:]), axis=axis, epsilon=0.1
            )
        x = self.op("Sub", x, self.op("ReduceMean", x, [axis])) if sort == "spelled" else x
        spread = self.op("Sqrt", self.op("Add", self.op("ReduceMean", self.op("Pow", x, 2.0), [axis]), 0.1))
        return self.binary(self.op("Div", x, spread))

    def reduce(self, x):
        rank = len(self.shape(x))
        axes = self.pick(([-1], [-1], sorted(set(self.rng.integers(rank, size=2).tolist()))))
        keep = self.pick((0, 1, 1))
        y = self.op(
            self.pick(("ReduceMean", "ReduceMean", "ReduceMax", "ReduceSum", "ReduceL2")), x, axes, keepdims=keep
        )
        return self.op("Sub", x, y) if keep and self.chance(0.7) else y

    def attention(self, x):
        self.need(len(self.shape(x)) == 3)
        batch, length, channels = self.shape(x)
        groups, repeats, depth = self.pick((1, 2, 3)), self.pick((1, 1, 2)), self.pick(SIZES)
        memory = x if self.chance(0.7) else self.feed([batch, self.pick(SIZES), channels])
        count, heads = self.shape(memory)[1], groups * repeats

        def project(source, number):
            y = self.op("Reshape", self.linear(source, number * depth), [0, 0, number, depth])
            y = self.op("Transpose", y, perm=[0, 2, 1, 3])
            if number < heads:
                y = self.op("Expand", self.op("Unsqueeze", y, [2]), [1, 1, repeats, 1, 1])
                y = self.op("Reshape", y, [0, heads, -1, depth])
            return y

        queries, keys, values = project(x, heads), project(memory, groups), project(memory, groups)
        scores = self.op("MatMul", self.op("Mul", queries, depth**-0.5), self.op("Transpose", keys, perm=[0, 1, 3, 2]))
        if self.chance(0.4):
            scores = self.op("Add", scores, self.partner([batch, heads, length, count]))
            self.need(self.shape(scores)[-2:] == [length, count])
        if self.chance(0.5):
            keep = self.op("Greater", self.feed([batch, 1, self.pick((1, length)), count]), -0.5)
            keep = self.op("And", keep, np.tri(length, count, dtype=bool)) if self.chance(0.5) else keep
            scores = self.op("Add", scores, self.op("Where", self.op("Expand", keep, [1, 1, length, 1]), 0.0, -25.0))
        weights = self.op("Softmax", scores)
        weights = self.op("Where", self.op("IsNaN", weights), 0.0, weights) if self.chance(0.3) else weights
        y = self.op("Transpose", self.op("MatMul", weights, values), perm=[0, 2, 1, 3])
        return self.op("Reshape", y, [0, 0, -1])

    def view(self, x):
        shape = self.shape(x)
        axis = self.rng.integers(len(shape)).item()
        sort = self.pick(("transpose", "transpose", "join", "part", "slice", "split", "expand"))
        if sort == "transpose":
            return self.op("Transpose", x, perm=self.rng.permutation(len(shape)).tolist())
        if sort == "join":
            return self.op("Reshape", x, [*shape[:axis], -1, *shape[axis + 2 :]])
        if sort == "slice":
            start, end, step = self.pick(((1, 99, 1), (0, -1, 1), (0, 99, 2), (-1, -99, -1), (-1, 99, 1)))
            return self.op("Slice", x, [start], [end], [axis], [step])
        if sort == "split":
            self.need(shape[axis] > 2)
            return self.pick(self.op("Split", x, [2, shape[axis] - 2], axis=axis, count=2))
        self.need(len(shape) < 5)
        if sort == "part":
            factor = self.pick([count for count in (1, 2, 4, 5) if shape[axis] % count == 0])
            return self.op("Reshape", x, [*shape[:axis], factor, -1, *shape[axis + 1 :]])
        return self.op("Expand", self.op("Unsqueeze", x, [axis]), [3, *[1] * (len(shape) - axis)])

    def pool(self, x):
        self.need(3 <= len(self.shape(x)) <= 5)
        image = self.shape(x)[2:]
        if self.chance(0.3):
            return self.op(self.pick(("GlobalAveragePool", "GlobalMaxPool")), x)
        kernel = [min(size, self.pick((2, 3))) for size in image]
        pads, strides = [self.pick((0, width // 2)) for width in kernel * 2], [self.pick((1, 2)) for _ in image]
        if self.chance(0.5):
            return self.op("MaxPool", x, kernel_shape=kernel, pads=pads, strides=strides)
        return self.op(
            "AveragePool", x, kernel_shape=kernel, pads=pads, strides=strides, count_include_pad=self.pick((0, 1))
        )

    def move(self, x):
        shape, sort = self.shape(x), self.pick(("concat", "concat", "gather", "pad", "resize"))
        axis = self.rng.integers(len(shape)).item()
        if sort == "concat":
            other = self.pick([name for name in self.floats() if self.shape(name) == shape])
            return self.op("Concat", x, other, axis=axis)
        if sort == "gather":
            return self.op("Gather", x, self.rng.integers(-shape[axis], shape[axis], self.pick(((), (3,)))), axis=axis)
        if sort == "pad":
            return self.op("Pad", x, [1, 2], 0.5, [axis], mode=self.pick(("constant", "edge")))
        self.need(len(shape) == 4)
        return self.op("Resize", x, "", np.array([1, 1, 2, 2], np.float32), mode=self.pick(("nearest", "linear")))
