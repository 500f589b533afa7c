"""Conv and ConvTranspose with run-time weights or bias. Each run brings the weights into the order that it reads."""

import dataclasses
import math
from collections.abc import Mapping, Sequence

import numpy as np

from graphweld.kernels.computed.depthwise import ComputedFilter
from graphweld.kernels.computed.winograd import ComputedWinograd
from graphweld.kernels.formulas.builder import FLOAT, FormulaBuilder
from graphweld.kernels.formulas.expression import Expression
from graphweld.kernels.kernel import Declined, Kernel, NotApplicable, Planner, Word, input_at, require_float32, required
from graphweld.kernels.nodes import Node, Value
from graphweld.kernels.products.convolution import window_axes
from graphweld.kernels.products.dense import as_rows
from graphweld.kernels.products.gemm import batch_table
from graphweld.kernels.products.multiplier import Multiplier
from graphweld.kernels.products.rows import Taps
from graphweld.kernels.products.tiles import WORD
from graphweld.kernels.products.winograd import fills_vectors
from graphweld.kernels.spatial.pools import require_modest
from graphweld.kernels.spatial.sampling import SUM, Sampler, with_dense_channels
from graphweld.kernels.spatial.transposed import TapProducts, landings
from graphweld.kernels.store import Store
from graphweld.kernels.tensors import Tensor, channels_last, dense_strides
from graphweld.operators.windows import Window, resolve_transposed_window, resolve_window


def _epilogue(has_bias: bool) -> Expression:
    builder, output = FormulaBuilder(), Value("result")
    result = builder.add("source")
    builder.define(output, builder.add("Add", result, builder.read(Value("", FLOAT))) if has_bias else result)
    return builder.finish([output]).expression


class _Computed(Kernel):
    def __init__(self, node: Node, store: Store) -> None:
        self._data, self._weights = required(input_at(node, 0)), required(input_at(node, 1))
        self._bias, self._output, self._attributes = input_at(node, 2), required(node.outputs[0]), node.op.attributes
        if all(value is None or value.constant is not None for value in node.inputs[1:]):
            raise NotApplicable("its weights and bias are constants")
        require_float32(*node.inputs)
        self._groups, self._epilogue = self._attributes.get("group", 1), _epilogue(self._bias is not None)
        first, *sizes = self._weights.shape or (None,)
        self._first = first if isinstance(first, int) else 0
        self._sizes = tuple(size for size in sizes if isinstance(size, int) and size > 0)
        if self._sizes != tuple(sizes) or not 2 <= len(sizes) <= 4 or self._groups < 1:
            raise Declined(f"the shape of {self._weights.name} is not fixed, or has too many axes")
        self._order = channels_last(len(sizes) + 1)
        # Each group has as many filters as channels, and a vector holds whole groups.
        is_square = self._groups > 1 and self._first == self._groups * self._sizes[0]
        self._is_narrow = is_square and store.machine.lanes % self._sizes[0] == 0

    def _filter(self, store: Store) -> ComputedFilter:
        return ComputedFilter(store, (self._first, *self._sizes), self._attributes, self._epilogue)

    def _is_unit(self, attribute: str) -> bool:
        return set(self._attributes.get(attribute, ())) <= {1}

    def _operands(self, planner: Planner) -> tuple[Tensor, Tensor]:
        data, weights = planner.tensor(self._data), planner.tensor(self._weights)
        count = weights.shape[0] if weights.shape[1:] == self._sizes else 0
        if not count or count % self._groups or self._first not in (0, count) or len(data.shape) != len(self._order):
            raise ValueError("the weights do not fit the input or the groups")
        return data, weights

    def _result(self, planner: Planner, images: int, filters: int, window: Window) -> tuple[list[Word], Tensor]:
        """The epilogue's table, and the output."""
        require_modest(window)
        bias = self._bias and planner.tensor(self._bias)
        if bias and bias.shape != (filters,):
            raise ValueError("the bias does not fit the filters")
        output = planner.allocate((images, filters, *window.output_shape), FLOAT, self._order)
        return [*((planner.arranged(bias), 0, WORD) if bias else ()), output, filters * WORD, WORD], output


class _Convolver:
    """`filters` is 0 if it is not known. `is_plain` means one group, and no strides or dilations."""

    def __init__(
        self, store: Store, filters: int, channels: int, kernel: Sequence[int], is_plain: bool, epilogue: Expression
    ) -> None:
        self._multiplier = Multiplier(store, None, FLOAT, epilogue, Taps((1, 1, *kernel)[-3:], 1, channels))
        suits = is_plain and tuple(kernel) == (3, 3) and fills_vectors(store, channels, filters)
        is_allowed = "winograd" not in store.disabled
        self._winograd = ComputedWinograd(store, channels, filters, epilogue) if suits and is_allowed else None

    def plan(
        self,
        planner: Planner,
        data: Tensor,
        window: Window,
        weights: Tensor,
        table: Sequence[Word],
        output: Tensor,
        is_mirrored: bool = False,
    ) -> None:
        """The axes of `weights` are the filters, the channels and the taps, which `is_mirrored` reverses."""
        rank, (filters, channels) = len(data.shape), weights.shape[:2]
        data, filters_last = with_dense_channels(planner, data, channels_last(rank)), (*range(2, rank), 1, 0)
        winograd = self._winograd if ComputedWinograd.pays(data.shape[0], window) else None
        if is_mirrored:
            ordered = planner.allocate(weights.shape, FLOAT, filters_last)
            planner.copy(weights, _mirrored(ordered))
        else:
            ordered = planner.arranged(weights, filters_last if winograd else channels_last(rank))
        if winograd:
            return winograd.plan(planner, data, window, ordered, table, output)
        group, depth = np.arange(data.shape[1] // channels), weights.size // filters
        columns, strides = filters // len(group), (filters * WORD, WORD) if is_mirrored else (WORD, depth * WORD)
        batches = batch_table(
            left=group * channels * WORD, right=group * columns * strides[1], first_column=group * columns
        )
        call = self._multiplier.call(
            data,
            data.strides[0],
            output.size // filters,
            table,
            output,
            windows=window_axes(data, window),
            right=ordered.view((depth, columns), strides),
            batches=planner.constant(batches),
        )
        planner.call(call)


def _mirrored(weights: Tensor) -> Tensor:
    last = sum((size - 1) * stride for size, stride in zip(weights.shape[2:], weights.strides[2:], strict=True))
    return weights.view(weights.shape, (*weights.strides[:2], *(-stride for stride in weights.strides[2:])), last)


class ComputedConvolution(_Computed):
    name = "convolution f32, run-time weights"

    def __init__(self, node: Node, store: Store) -> None:
        super().__init__(node, store)
        is_plain = self._groups == 1 and self._is_unit("strides") and self._is_unit("dilations")
        self._convolver = (
            self._filter(store)
            if self._is_narrow
            else _Convolver(store, self._first, self._sizes[0], self._sizes[1:], is_plain, self._epilogue)
        )

    def plan(self, planner: Planner) -> Mapping[Value, Tensor]:
        data, weights = self._operands(planner)
        if data.shape[1] != self._groups * self._sizes[0]:
            raise ValueError("the input does not fit the weights")
        window = resolve_window(self._attributes, data.shape[2:], self._sizes[1:])
        table, output = self._result(planner, data.shape[0], weights.shape[0], window)
        self._convolver.plan(planner, data, window, weights, table, output)
        return {self._output: output}


class ComputedTransposed(_Computed):
    """Without strides, and with one group or narrow ones, it is a convolution by the mirrored weights.

    Else each pixel meets every tap.
    """

    name = "transposed convolution f32, run-time weights"

    def __init__(self, node: Node, store: Store) -> None:
        super().__init__(node, store)
        self._convolver: _Convolver | ComputedFilter | None = None
        filters, *kernel = self._sizes
        if self._is_narrow and self._is_unit("strides"):
            self._convolver = self._filter(store)
        elif self._first and self._groups == 1 and self._is_unit("strides"):
            self._convolver = _Convolver(
                store, filters, self._first, kernel, self._is_unit("dilations"), self._epilogue
            )
        else:
            plain, is_depthwise = _epilogue(has_bias=False), self._is_narrow and filters == 1
            self._multiplier = TapProducts(store) if is_depthwise else Multiplier(store, None, FLOAT, plain)
            self._sampler = Sampler(store, SUM, FLOAT, self._epilogue)

    def plan(self, planner: Planner) -> Mapping[Value, Tensor]:
        data, weights = self._operands(planner)
        if data.shape[1] != weights.shape[0]:
            raise ValueError("the input does not fit the weights")
        window = resolve_transposed_window(self._attributes, data.shape[2:], self._sizes[1:])
        table, output = self._result(planner, data.shape[0], self._sizes[0] * self._groups, window)
        if self._convolver is None:
            products = self._multiply(planner, data, weights)
            self._sampler.plan(planner, products, landings(window, products), output, output.shape[1], table)
        else:
            axes = zip(window.kernel, window.dilations, window.pads_begin, strict=True)
            window = dataclasses.replace(window, pads_begin=tuple((taps - 1) * gap - pad for taps, gap, pad in axes))
            if isinstance(self._convolver, ComputedFilter):
                mirrored = planner.allocate(weights.shape, FLOAT)
                planner.copy(weights, _mirrored(mirrored))
                self._convolver.plan(planner, data, window, mirrored, table, output, is_transposed=True)
            else:
                swapped = weights.transposed((1, 0, *range(2, len(weights.shape))))
                self._convolver.plan(planner, data, window, swapped, table, output, is_mirrored=True)
        return {self._output: output}

    def _multiply(self, planner: Planner, data: Tensor, weights: Tensor) -> Tensor:
        """Gives [image, *pixel, *tap, filter]. With groups, there is a product for each tap of each."""
        (channels, filters, *kernel), groups = weights.shape, self._groups
        taps, depth = math.prod(kernel), channels // groups
        rows, shape = as_rows(planner, data.transposed(self._order)), (data.shape[0], *data.shape[2:], *kernel)
        if isinstance(self._multiplier, TapProducts):
            by_tap = planner.arranged(weights, (*self._order[1:], 0)).view((taps, channels), (channels * WORD, WORD))
            planner.call(call := self._multiplier.multiply(planner, by_tap, *rows, data.size // channels))
            return call.writes[0].view((*shape, channels), dense_strides((*shape, channels), WORD))
        weights, products = planner.arranged(weights, self._order), planner.allocate((*shape, groups * filters), FLOAT)
        group, tap = divmod(np.arange(groups * taps if groups > 1 else 1), taps)
        batches = batch_table(
            left=group * depth * WORD,
            right=(group * depth * taps + tap) * filters * WORD,
            first_column=(tap * groups + group) * filters,
        )
        call = self._multiplier.call(
            *rows,
            data.size // channels,
            [products, taps * groups * filters * WORD, WORD],
            products,
            right=weights.view((depth, filters if groups > 1 else taps * filters), (taps * filters * WORD, WORD)),
            batches=planner.constant(batches),
        )
        planner.call(call)
        return products
