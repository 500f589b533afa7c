"""LRN, which divides each channel by a power of its neighbours' squares."""

from collections.abc import Mapping

from graphweld.kernels.arguments import Arguments, Integer, Real
from graphweld.kernels.blocks import Block, Walker, read_table
from graphweld.kernels.kernel import Declined, Kernel, Planner, input_at, require_float32, required
from graphweld.kernels.language import F32, Code, maths
from graphweld.kernels.nodes import Node, Value
from graphweld.kernels.products.tiles import WORD
from graphweld.kernels.spatial.sampling import with_dense_channels
from graphweld.kernels.store import Store
from graphweld.kernels.tensors import Tensor, channels_last, merge_axes


class _Response(Arguments):
    size: Integer
    gain: Real
    bias: Real
    exponent: Real


def normalize_pixels(code: Code) -> None:
    block = Block.parameters(code)
    operands, job = read_table(code, block, 2, _Response)
    lanes, channels, padded, size = code.lanes, block.columns, block.scratch, job.size
    for at in code.range(0, channels + size + lanes, lanes):
        (padded + at).store(code.vector(0.0))
    for row in code.range(block.first_row, block.first_row + block.rows):
        source, target = (operand.at(row).of(F32) for operand in operands)
        for at, mask in code.vectors(channels):
            value = (source + at).load(lanes, mask)
            (padded + (at + ((size - 1) >> 1))).store(value * value)
        for at, mask in code.vectors(channels):
            total = code.variable(code.vector(0.0))
            for tap in code.range(at, at + size):
                total.set(total + (padded + tap).load(lanes))
            factor = maths.exp(code, maths.log(code, total.times_plus(job.gain, job.bias)) * job.exponent)
            (target + at).store((source + at).load(lanes, mask) * factor, mask)


class LocalResponse(Kernel):
    name = "local response"

    def __init__(self, node: Node, store: Store) -> None:
        self._data, self._output = required(input_at(node, 0)), required(node.outputs[0])
        require_float32(self._data)
        defaults = {"size": 0, "alpha": 1e-4, "bias": 1.0, "beta": 0.75}
        size, alpha, bias, beta = (node.op.attributes.get(name, default) for name, default in defaults.items())
        if not 1 <= size < 1 << 16 or alpha < 0 or bias < 0 or beta == 0:
            raise Declined(f"{node.name} has an unusual size, alpha, bias or beta")
        self._size = size
        self._scalars = _Response(size=size, gain=alpha / size, bias=bias, exponent=-beta).words()
        self._walker, self._lanes = Walker(store, store.routine(normalize_pixels)), store.machine.lanes

    def plan(self, planner: Planner) -> Mapping[Value, Tensor]:
        data = planner.tensor(self._data)
        if len(data.shape) < 2:
            raise ValueError("the input has no channels")
        order, channels, size = channels_last(len(data.shape)), data.shape[1], self._size
        tensors = with_dense_channels(planner, data, order), planner.allocate(data.shape, data.dtype, order)
        pixels = [tensor.transposed(order[:-1]) for tensor in tensors]
        planner.call(
            self._walker.call(
                tensors,
                [*merge_axes(pixels[0].shape, [tensor.strides for tensor in pixels]), (channels, (WORD, WORD))],
                scalars=self._scalars,
                cycles_per_element=(40 + 2 * size) / self._lanes,
                whole_rows=True,
                scratch=(channels + size + 2 * self._lanes) * WORD,
            )
        )
        return {self._output: tensors[1]}
