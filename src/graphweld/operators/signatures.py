"""What graphweld honours of one of ONNX Runtime's own operators.

They gain inputs and attributes without a new version number, so whatever a signature does not list is refused.
"""

from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, field

from graphweld.operators.op import Op
from graphweld.operators.registry import lookup

MICROSOFT = "com.microsoft"
FLAG_VALUES = (0, 1)


@dataclass(frozen=True)
class Signature:
    """The first `inputs` inputs (None for any number) and `outputs` outputs are honoured.

    The attributes in `free` may have any value, and those in `limited` only the values given.
    `later_inputs` and `later_outputs` name those that follow, for messages.
    """

    inputs: int | None
    free: str = ""
    limited: Mapping[str, Container[object]] = field(default_factory=dict)
    outputs: int = 1
    later_inputs: str = ""
    later_outputs: str = ""
    refused_inputs: Mapping[int, str] = field(default_factory=dict)  # among the first, with their names

    def objection(self, op: Op, given: Sequence[bool], read: Sequence[bool]) -> str | None:
        """Why a node with these inputs given and these outputs read cannot be honoured, if it cannot."""
        for name, value in op.attributes.items():
            if name in self.limited and value not in self.limited[name]:
                return f"the attribute {name}={value!r} is not supported"
            if name not in self.limited and name not in self.free.split():
                return f"the attribute {name!r} is not supported"
        for index, name in self.refused_inputs.items():
            if index < len(given) and given[index]:
                return f"input {index} ({name}) is not supported"
        sides = ("input", given, self.inputs, self.later_inputs), ("output", read, self.outputs, self.later_outputs)
        for side, used, count, later in sides:
            names = dict(enumerate(later.split(), count or 0))
            for index in range(len(used) if count is None else count, len(used)):
                if used[index]:
                    return f"{side} {index}{f' ({names[index]})' if index in names else ''} is not supported"
        return None


def signature_of(op_type: str, domain: str) -> Signature | None:
    operator = lookup(op_type, domain)
    return None if operator is None else operator.signature
