"""The parts that patterns are made of.

Every test (`where`, `accepts`) returns true to accept. To refuse, it returns false, or a sentence for `explain`.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import KW_ONLY, dataclass

import onnx_ir as ir

from graphweld.graph.groups import kind_of


@dataclass(frozen=True)
class Operand:
    """A value that comes from outside the match. Operands of one name must be the same value."""

    name: str | None = None
    where: Callable[[ir.Value], object] | None = None

    def names(self) -> set[str | None]:
        return {self.name}


class Step:
    """One node: a standard operator of these types ("domain::Name" for others), or a group of this `kind`.

    With neither, any node will do. The other arguments:

    - `at`: the position at which it reads the step before it in a chain. By default, any.
    - `inputs`: patterns for its first inputs: None for anything, an `Operand`, or a `Step` or operator name, whose
      node joins the match. With `commutative`, the first two may be swapped.
    - `optional`: it may be absent. In `inputs`, its own first pattern then stands in its place.
    - `shared`: its results may also be read outside the match.
    """

    def __init__(
        self,
        *op_types: str,
        kind: str | Iterable[str] = (),
        name: str | None = None,
        where: Callable[[ir.Node], object] | None = None,
        at: int | None = None,
        inputs: Sequence["Step | Operand | str | None"] = (),
        commutative: bool = False,
        optional: bool = False,
        shared: bool = False,
    ) -> None:
        self.op_types = frozenset(op_types)
        self.kinds = frozenset([kind] if isinstance(kind, str) else kind)
        self.name = name
        self.where = where
        self.at = at
        self.inputs = tuple(Step(item) if isinstance(item, str) else item for item in inputs)
        self.commutative = commutative
        self.optional = optional
        self.shared = shared

    def fits(self, node: ir.Node) -> bool:
        """Whether the node is of the right type."""
        if not self.op_types and not self.kinds:
            return True
        if node.domain == "":
            return node.op_type in self.op_types
        return f"{node.domain}::{node.op_type}" in self.op_types or kind_of(node) in self.kinds

    def names(self) -> set[str | None]:
        return {self.name}.union(*(item.names() for item in self.inputs if item is not None))


class OneOf(Step):
    """A node that matches any of these steps, which are tried in order."""

    def __init__(self, *choices: Step | str) -> None:
        self.choices = tuple(Step(choice) if isinstance(choice, str) else choice for choice in choices)
        is_narrow = all(choice.op_types or choice.kinds for choice in self.choices)
        super().__init__(
            *(name for choice in self.choices if is_narrow for name in choice.op_types),
            kind=[kind for choice in self.choices if is_narrow for kind in choice.kinds],
        )

    def names(self) -> set[str | None]:
        return {self.name}.union(*(choice.names() for choice in self.choices))


@dataclass(frozen=True)
class Grow:
    """The largest DAG of accepted nodes after the step before it, perhaps none, that comes down to one result.

    At the start of a chain it begins with the seed. With `upstream` it also takes accepted producers that only the
    match reads. With `shared` it may have many results. It stops growing when the match has `limit` nodes.
    """

    accepts: Callable[[ir.Node], object]
    _: KW_ONLY
    name: str | None = None
    upstream: bool = False
    shared: bool = False
    limit: int = 64

    def names(self) -> set[str | None]:
        return {self.name}
