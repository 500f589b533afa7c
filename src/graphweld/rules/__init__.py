"""What rewrites and fusions are written with, the built-in ones included. docs/rules.md describes each name."""

from graphweld.errors import GraphweldError
from graphweld.graph.annotations import sizes_of, typed_like
from graphweld.graph.building import Builder
from graphweld.graph.cleanup import remove_dead_nodes
from graphweld.graph.dependence import is_pure, shape_derived
from graphweld.graph.editing import Editor
from graphweld.graph.groups import Group, is_group, is_row_wise_group, kind_of
from graphweld.graph.names import take_over
from graphweld.graph.opsets import update_opset
from graphweld.graph.plain import allows, opset_of, to_op
from graphweld.graph.queries import (
    bodies_of,
    constant_of,
    describe,
    gradient_factor,
    graphs_within,
    has_formula,
    input_at,
    integers_at,
    is_constant,
    is_op,
    is_read,
    producer_of,
    rank_of,
    values_read,
)
from graphweld.graph.refusals import note_refusal, objection_to
from graphweld.graph.widening import stored_in_16_bits
from graphweld.operators import Numerics, View
from graphweld.operators.kinds import ELEMENTWISE, REDUCTIONS, RESHAPES, ROW_WISE, SHAPE_READERS, views
from graphweld.operators.sizes import Dim, UnknownError, exact_quotient
from graphweld.operators.versions import Feature
from graphweld.partitioner.edges import why_visible
from graphweld.partitioner.expanding import ExpandOperators
from graphweld.partitioner.options import read_switch
from graphweld.partitioner.patterns import Chain
from graphweld.partitioner.plugins import has_plugin
from graphweld.partitioner.properties import AdjustProperty, ByOpName, Property, Replacement
from graphweld.partitioner.registry import Stage
from graphweld.partitioner.selectors import Predicate, Selector
from graphweld.partitioner.steps import Grow, OneOf, Operand, Step
from graphweld.partitioner.subgraph import Subgraph
from graphweld.rules.editing import refresh, simplify
from graphweld.rules.groups import open_group
from graphweld.rules.layer_norm import LayerNorm
from graphweld.rules.queries import can_run, implementation_of, only_reader, traits_of
from graphweld.system.pages import release

# fmt: off
__all__ = [  # noqa: RUF022
    # Properties
    "AdjustProperty", "ByOpName", "ExpandOperators", "GraphweldError", "Group", "Property", "Replacement", "Stage",
    "Subgraph", "read_switch",
    # Selectors
    "Chain", "Grow", "LayerNorm", "OneOf", "Operand", "Predicate", "Selector", "Step",
    # Values
    "Dim", "constant_of", "exact_quotient", "is_constant", "is_read", "only_reader", "producer_of", "rank_of",
    "release", "shape_derived", "sizes_of", "stored_in_16_bits", "why_visible",
    # Nodes
    "Feature", "allows", "bodies_of", "describe", "graphs_within", "input_at", "integers_at", "is_op", "opset_of",
    "gradient_factor", "to_op", "values_read",
    # Operators
    "ELEMENTWISE", "REDUCTIONS", "RESHAPES", "ROW_WISE", "SHAPE_READERS", "View", "implementation_of", "is_pure",
    "Numerics", "can_run", "has_formula", "note_refusal", "objection_to", "traits_of", "views",
    # Groups
    "has_plugin", "is_group", "is_row_wise_group", "kind_of", "open_group",
    # Editing
    "Builder", "Editor", "UnknownError", "refresh", "remove_dead_nodes", "simplify", "take_over", "typed_like",
    "update_opset",
]
# fmt: on
