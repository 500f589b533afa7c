"""Cuts a graph into groups. It knows no kernel, and finds backends by entry point.

The invariant: the graph with every group contracted to one node is acyclic.
"""

from graphweld.partitioner.decisions import Decision
from graphweld.partitioner.driver import apply_backend
from graphweld.partitioner.patterns import Chain, Grow, Operand, Step
from graphweld.partitioner.plugins import has_plugin
from graphweld.partitioner.properties import AdjustProperty, ByOpName, Property
from graphweld.partitioner.registry import Listing, list_backends, register
from graphweld.partitioner.selectors import Selector
from graphweld.partitioner.subgraph import Subgraph

__all__ = [
    "AdjustProperty",
    "ByOpName",
    "Chain",
    "Decision",
    "Grow",
    "Listing",
    "Operand",
    "Property",
    "Selector",
    "Step",
    "Subgraph",
    "apply_backend",
    "has_plugin",
    "list_backends",
    "register",
]
