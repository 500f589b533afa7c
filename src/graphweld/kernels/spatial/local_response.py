"""LRN, which divides each channel by a power of its neighbours' squares."""

from collections.abc import Mapping

from graphweld.kernels.blocks import Walker
from graphweld.kernels.formulas.formula import float_word
from graphweld.kernels.kernel import Declined, Kernel, Planner, input_at, require_float32, required
from graphweld.kernels.language import F32, I64, Code, Pointer, maths
from graphweld.kernels.nodes import Node, Value
from graphweld.kernels.products.tiles import WORD
from graphweld.kernels.spatial.sampling import with_dense_channels
from graphweld.kernels.store import Store
from graphweld.kernels.tensors import Tensor, channels_last, merge_axes


def normalize_pixels(code: Code) -> None:
    """Has the parameters of `apply_formula`. The table's scalars are the size, the gain, the bias and the exponent."""
    table, _, _, first_row, rows, _, channels, scratch = code.parameters(8)
    words, lanes, padded = Pointer.at(table, I64), code.lanes, Pointer.at(scratch, F32)
    size, (gain, bias, exponent) = words[6], ((words + at).of(F32)[0] for at in (7, 8, 9))
    for at in code.range(0, channels + size + lanes, lanes):
        (padded + at).store(code.vector(0.0))
    for row in code.range(first_row, first_row + rows):
        source, target = (Pointer.at(words[at] + row * words[at + 1], F32) for at in (0, 3))
        for at, mask in code.vectors(channels):
            value = (source + at).load(lanes, mask)
            (padded + (at + ((size - 1) >> 1))).store(value * value)
        for at, mask in code.vectors(channels):
            total = code.variable(code.vector(0.0))
            for tap in code.range(at, at + size):
                total.set(total + (padded + tap).load(lanes))
            factor = maths.exp(code, maths.log(code, total.times_plus(gain, bias)) * exponent)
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
        self._scalars = [size, *map(float_word, (alpha / size, bias, -beta))]
        self._walker, self._lanes = Walker(store, store.routine(normalize_pixels)), store.machine.lanes

    def plan(self, planner: Planner) -> Mapping[Value, Tensor]:
        data = planner.tensor(self._data)
        if len(data.shape) < 2:
            raise ValueError("the input has no channels")
        order, channels, size = channels_last(len(data.shape)), data.shape[1], self._scalars[0]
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
