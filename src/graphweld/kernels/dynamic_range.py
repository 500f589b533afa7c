"""DynamicQuantizeLinear: find the range of a tensor, and then quantize it."""

from collections.abc import Mapping

import numpy as np

from graphweld.kernels.arguments import Arguments, Input, Integer, Output
from graphweld.kernels.formulas.levels import level
from graphweld.kernels.kernel import Declined, Kernel, Planner, input_at, require_float32, required, task_count
from graphweld.kernels.language import I8, I32, Code, Pointer, Term
from graphweld.kernels.memory import CACHE_LINE, divide_up, round_up
from graphweld.kernels.nodes import Node, Value
from graphweld.kernels.store import Store
from graphweld.kernels.tensors import Tensor

# Each task leaves its least and greatest value on a cache line of its own.
_RANGE = CACHE_LINE // 4


class _Measuring(Arguments):
    values: Input[np.float32]
    count: Integer
    step: Integer
    ranges: Output[np.float32]


class _Quantizing(Arguments):
    values: Input[np.float32]
    count: Integer
    step: Integer
    ranges: Input[np.float32]
    tasks: Integer
    levels: Output[np.uint8]
    scale: Output[np.float32]
    zero_point: Output[np.uint8]


def _share(job: _Measuring | _Quantizing, task: Term) -> tuple[Pointer, Term]:
    return job.values + task * job.step, (job.count - task * job.step).at_most(job.step)


def find_range(code: Code) -> None:
    job, task, _ = code.task(_Measuring)
    (values, count), low, high = _share(job, task), code.variable(code.vector(0.0)), code.variable(code.vector(0.0))
    for at, mask in code.vectors(count):
        value = (values + at).load(code.lanes, mask)
        low.set(low.at_most(value))
        high.set(high.at_least(value))
    own = job.ranges + task * _RANGE
    own[0], own[1] = low.get().fold(Term.at_most).lane(0), high.get().fold(Term.at_least).lane(0)


def quantize_to_range(code: Code) -> None:
    job, task, _ = code.task(_Quantizing)
    (values, count), low, high = _share(job, task), code.variable(code.vector(0.0)), code.variable(code.vector(0.0))
    for other in code.range(job.tasks):
        low.set(low.at_most(job.ranges[other * _RANGE]))
        high.set(high.at_least(job.ranges[other * _RANGE + 1]))
    scale = (high > low).select((high - low) / 255.0, 1.0)
    zero = level(code, -low.get() / scale, code.vector(0.0), 0, 255)
    with code.when(task.equals(0)):
        job.scale[0], job.zero_point[0] = scale.lane(0), zero.to(I32).to(I8).lane(0)
    for at, mask in code.vectors(count):
        levels = level(code, (values + at).load(code.lanes, mask) / scale, zero, 0, 255)
        (job.levels + (task * job.step + at)).store(levels.to(I32).to(I8), mask)


class DynamicQuantize(Kernel):
    name = "dynamic quantize"

    def __init__(self, node: Node, store: Store) -> None:
        self._data, self._outputs = required(input_at(node, 0)), node.outputs
        require_float32(self._data)
        if len(node.outputs) != 3:
            raise Declined("it does not have three outputs")
        self._find, self._quantize = store.routine(find_range), store.routine(quantize_to_range)

    def plan(self, planner: Planner) -> Mapping[Value, Tensor]:
        data = planner.tensor(self._data)
        order, total = data.memory_order(), data.size
        data, byte = planner.arranged(data, order), np.dtype(np.uint8)
        step = round_up(divide_up(total, task_count(planner.threads, total / 2, total)), CACHE_LINE)
        tasks = divide_up(total, step)
        ranges = planner.allocate((tasks, _RANGE), data.dtype)
        measuring = _Measuring(values=data, count=total, step=step, ranges=ranges)
        planner.call(measuring.call(self._find, cycles=total / 4, tasks=tasks))
        levels = planner.allocate(data.shape, byte, order)
        scale, zero = planner.allocate((), data.dtype), planner.allocate((), byte)
        quantizing = _Quantizing(
            values=data, count=total, step=step, ranges=ranges, tasks=tasks, levels=levels, scale=scale, zero_point=zero
        )
        planner.call(quantizing.call(self._quantize, cycles=total / 2, tasks=tasks))
        results = levels, scale, zero
        return {value: tensor for value, tensor in zip(self._outputs, results, strict=True) if value is not None}
