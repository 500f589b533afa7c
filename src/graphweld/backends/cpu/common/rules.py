"""The two sorts of property in this backend."""

from collections.abc import Collection

import onnx_ir as ir

from graphweld.partitioner import Chain, Property


class Fusion(Property):
    """Groups nodes for one kernel. The nodes stay in the group's body, so it changes no result."""

    recursive = True


class Rewrite(Property):
    """Replaces nodes with other standard ones. Most bake in weights, which training needs to find as they were."""

    recursive = True
    inference_only = True


class QuietChain(Chain):
    """A pattern that reports no near misses, because most of its attempts are not near, or another's are the same."""

    def decline(self, reason: str, *nodes: ir.Node) -> bool:
        return False


def seeded_at(op_types: Collection[str], pattern: Chain) -> Chain:
    """Offer the pattern only these operators as seeds, where its first step does not name them."""
    pattern.seed_types = frozenset(op_types)
    return pattern
