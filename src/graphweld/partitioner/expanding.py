"""The stage at which whole operators give way to simpler ones."""

from collections.abc import Callable, Iterable

import onnx_ir as ir

from graphweld.graph.expansion.previews import would_expand
from graphweld.graph.prepare import prepare


class ExpandOperators:
    """Spells Attention, Einsum, the com.microsoft operators and their like with simpler ones.

    Properties before this stage see those operators whole. Those named in `keep`, as "Name" or "domain::Name", stay
    whole for the properties after it. `keep` may also be a test of a node, whose types may not be known yet. As the
    first stage it costs nothing, since it joins the sweep that simplifies.
    """

    name = "expand_operators"

    def __init__(self, keep: Iterable[str] | Callable[[ir.Node], bool] = ()) -> None:
        self._keep = keep if callable(keep) else frozenset([keep] if isinstance(keep, str) else keep)

    def expands(self, node: ir.Node) -> bool:
        if callable(self._keep):
            return not self._keep(node)
        return (f"{node.domain}::{node.op_type}" if node.domain else node.op_type) not in self._keep

    def __call__(self, model: ir.Model, training: bool = False) -> bool:
        """Take a simplified model, and return whether anything was expanded."""
        pending = any(self.expands(node) and would_expand(node) for node in model.graph.all_nodes())
        return pending and prepare(model, training, self.expands)
