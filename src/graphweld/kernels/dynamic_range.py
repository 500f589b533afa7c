"""DynamicQuantizeLinear: find the range of a tensor, and then quantize it."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from graphweld.kernels.formulas.operations import OPERATIONS
from graphweld.kernels.kernel import Call, Declined, Kernel, Planner, input_at, require_float32, required, task_count
from graphweld.kernels.language import F32, I8, I32, Code, Pointer, Term
from graphweld.kernels.language.maths import round_to_even
from graphweld.kernels.memory import CACHE_LINE, divide_up, round_up
from graphweld.kernels.nodes import Node, Value
from graphweld.kernels.store import Store
from graphweld.kernels.tensors import Tensor

# Each task leaves its least and greatest value on a cache line of its own.
_RANGE = CACHE_LINE // 4


class _Job(NamedTuple):
    values: Any
    total: Any
    step: Any
    tasks: Any
    ranges: Any
    levels: Any = 0
    scale: Any = 0
    zero_point: Any = 0


def _share(job: _Job, task: Term) -> tuple[Pointer, Term]:
    return Pointer.at(job.values, F32) + task * job.step, (job.total - task * job.step).at_most(job.step)


def find_range(code: Code) -> None:
    job, task, _ = code.task(_Job)
    (values, count), low, high = _share(job, task), code.variable(code.vector(0.0)), code.variable(code.vector(0.0))
    for at, mask in code.vectors(count):
        value = (values + at).load(code.lanes, mask)
        low.set(low.at_most(value))
        high.set(high.at_least(value))
    own = Pointer.at(job.ranges, F32) + task * _RANGE
    own[0], own[1] = low.get().fold(Term.at_most).lane(0), high.get().fold(Term.at_least).lane(0)


def quantize_to_range(code: Code) -> None:
    job, task, _ = code.task(_Job)
    (values, count), low, high = _share(job, task), code.variable(code.vector(0.0)), code.variable(code.vector(0.0))
    for other in code.range(job.tasks):
        low.set(low.at_most(Pointer.at(job.ranges, F32)[other * _RANGE]))
        high.set(high.at_least(Pointer.at(job.ranges, F32)[other * _RANGE + 1]))

    def saturated(level: Term) -> Term:
        return OPERATIONS["Saturate"](code, level, 0, 255)

    scale = (high > low).select((high - low) / 255.0, 1.0)
    zero = round_to_even(code, saturated(-low.get() / scale))
    with code.when(task.equals(0)):
        Pointer.at(job.scale, F32)[0], Pointer.at(job.zero_point)[0] = scale.lane(0), zero.to(I32).to(I8).lane(0)
    for at, mask in code.vectors(count):
        level = saturated(round_to_even(code, (values + at).load(code.lanes, mask) / scale) + zero)
        (Pointer.at(job.levels) + (task * job.step + at)).store(level.to(I32).to(I8), mask)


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
        job = _Job(data, total, step, tasks, planner.allocate((tasks, _RANGE), data.dtype))
        planner.call(Call(self._find, job, [job.ranges], tasks, total / 4))
        results = [
            planner.allocate(data.shape, byte, order),
            planner.allocate((), data.dtype),
            planner.allocate((), byte),
        ]
        planner.call(Call(self._quantize, [*job[:5], *results], results, tasks, total / 2))
        return {value: tensor for value, tensor in zip(self._outputs, results, strict=True) if value is not None}
