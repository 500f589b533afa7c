"""Plans a repeated layer by copying the calls of the first, so that a new shape costs about one layer's planning.

Repeats have the same operators, attributes and small constants. They differ in their weights, and which weight stands
for which is learned the first time that both are planned in full.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

from graphweld.kernels.kernel import Call, operators_of
from graphweld.kernels.nodes import Node, Value
from graphweld.kernels.tensors import Buffer, Tensor

# Constants that decide shapes are no larger than this.
SMALL = 16
# From the address of one repeat's constant to the other's buffer.
Weights = dict[int, Buffer]


def structure_of(node: Node) -> Hashable:
    numbers: dict[Value | None, int] = {}

    def describe(value: Value | None) -> Hashable:
        array = None if value is None else value.constant
        if array is None:
            return numbers.setdefault(value, len(numbers)), value and value.dtype
        return array.shape, array.strides, array.dtype, array.tobytes() if array.size <= SMALL else None

    ends = tuple(describe(value) for value in (*node.inputs, *node.outputs) if value is None or value.constant is None)
    return ends, *(
        (item.op.domain, item.op.type, repr(item.op.attributes), *map(describe, (*item.inputs, *item.outputs)))
        for item in operators_of(node)
    )


@dataclass(slots=True)
class Recording:
    """What planning one node added. `inputs` are the buffers that it was given, and `fresh` those that it allocated."""

    inputs: Sequence[Buffer]
    fresh: Sequence[Buffer]
    calls: Sequence[Call]
    outputs: Sequence[Tensor | None]

    def match(self, repeat: "Recording") -> Weights | None:
        """Which of the repeat's weights stands for which, if that is all in which the two differ."""
        weights: Weights = {}
        if [(call.function, call.tasks, call.failure, call.places) for call in self.calls] != [
            (call.function, call.tasks, call.failure, call.places) for call in repeat.calls
        ]:
            return None
        for call, other in zip(self.calls, repeat.calls, strict=True):
            if len(call.words) != len(other.words):
                return None
            for word, counterpart in zip(call.words, other.words, strict=True):
                if not isinstance(word, Tensor) or not isinstance(counterpart, Tensor):
                    same = word == counterpart
                elif word.buffer.constant is None or word.buffer in self.inputs:
                    same = word.offset == counterpart.offset
                else:
                    buffer = weights.setdefault(word.buffer.offset, counterpart.buffer)
                    same = (word.offset, buffer.offset) == (counterpart.offset, counterpart.buffer.offset)
                if not same:
                    return None
        return weights

    def replay(self, inputs: Sequence[Buffer], weights: Weights) -> tuple[list[Call], list[Tensor | None]]:
        """Raises KeyError if the calls use a buffer that has no counterpart."""
        buffers = dict(zip(self.inputs, inputs, strict=True))
        for buffer in self.fresh:
            buffers[buffer] = Buffer(buffer.size)

        def moved(tensor: Any) -> Tensor:
            buffer = (
                buffers.get(tensor.buffer)
                or weights[tensor.buffer.offset if tensor.buffer.constant is not None else -1]
            )
            return Tensor(buffer, tensor.dtype, tensor.shape, tensor.strides, tensor.offset)

        calls = []
        for call in self.calls:
            words = list(call.words)
            for place in call.places:
                words[place] = moved(words[place])
            writes = [moved(tensor) for tensor in call.writes]
            rest = call.tasks, call.cycles, call.scratch, call.failure, call.owns_threads, call.places, call.flushes_if
            calls.append(Call(call.function, words, writes, *rest))
        return calls, [tensor and moved(tensor) for tensor in self.outputs]
