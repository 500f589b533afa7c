"""The two sorts of property in this backend."""

from collections.abc import Callable, Collection, Sequence

import onnx_ir as ir

from graphweld.rules import Chain, Grow, Property, Step


class Fusion(Property):
    """Groups nodes for one kernel. The nodes stay in the group's body, so it changes no result."""

    recursive = True


class Rewrite(Property):
    """Replaces nodes with other standard ones. Most bake in weights, which training needs to find as they were."""

    recursive = True
    inference_only = True


class QuietChain(Chain):
    """A pattern whose attempts are mostly no loss to the user. It reports only those that `reports` accepts."""

    def __init__(
        self,
        *steps: Step | Grow,
        where: Callable[[Chain], object] | None = None,
        reports: Callable[[Sequence[ir.Node]], bool] = lambda attempt: False,
    ) -> None:
        super().__init__(*steps, where=where)
        self._reports = reports

    def decline(self, reason: str, *nodes: ir.Node) -> bool:
        return self._reports(nodes) and super().decline(reason, *nodes)


def seeded_at(op_types: Collection[str], pattern: Chain) -> Chain:
    """Offer the pattern only these operators as seeds, where its first step does not name them."""
    pattern.seed_types = frozenset(op_types)
    return pattern
