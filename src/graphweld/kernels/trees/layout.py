"""Lays a forest out so that every branch, whatever its mode, is one comparison of integers.

A feature's key is an integer that sorts as the number does, and the lowest integer for a NaN. A branch holds if
`key - start`, read as unsigned, is below its `count`. So no threshold is ever rounded.
"""

import enum

import numpy as np

from graphweld.kernels.kernel import Declined
from graphweld.kernels.memory import round_up
from graphweld.operators.ml.forest import EQUAL, GREATER, LESS, MEMBER, MISSING, Forest

# This many walks advance together, which hides the time that each waits for its next node.
WALKS = 8
ENTRY_BYTES = 16


class Field(enum.IntEnum):
    """The words of a node, each as wide as a key. A leaf leads to itself, and its `START` locates its entries."""

    START = 0
    COUNT = 1
    FEATURE = 2  # how many bytes its keys lie beyond those of the first feature
    IF_FALSE = 3  # in bytes from the first leaf, so that only branches are negative
    IF_TRUE = 4


def lay_out(forest: Forest, aggregate: str, dtype: np.dtype) -> dict[str, np.ndarray]:
    """`dtype` is the float type in which features are compared. A maximum is the minimum of negated weights."""
    starts, counts, features, children = _branches(forest, dtype)
    columns, places = np.unique(features, return_inverse=True)
    entries = _entries(forest, aggregate)
    added, node_bytes = len(starts) - len(forest.features), len(Field) * dtype.itemsize
    nodes = np.zeros((len(starts) + len(entries), len(Field)), starts.dtype)
    if max(nodes.nbytes, entries.nbytes, len(columns) * WALKS * dtype.itemsize) > np.iinfo(nodes.dtype).max:
        raise Declined("its trees take more than 2 GiB")
    branches, leaves = nodes[: len(starts)], nodes[len(starts) :]
    branches[:, Field.START], branches[:, Field.COUNT] = starts, counts
    branches[:, Field.FEATURE] = places * (WALKS * dtype.itemsize)
    branches[:, Field.IF_FALSE :] = (children - len(forest.features)) * node_bytes
    leaves[:, Field.START] = np.arange(len(entries)) * (entries.shape[1] * ENTRY_BYTES)
    leaves[:, Field.IF_FALSE :] = np.arange(len(entries))[:, None] * node_bytes
    roots = np.full(round_up(len(forest.roots), WALKS), len(entries) - 1)
    roots[: len(forest.roots)] = forest.roots - len(forest.features)
    return {
        "nodes": nodes,
        "entries": entries,
        "roots": roots * node_bytes,
        "columns": columns if columns.size else np.zeros(1, np.int64),
        "counts": np.array([len(forest.roots), len(forest.features) + added]),
    }


def _bounds(numbers: np.ndarray, dtype: np.dtype) -> tuple[np.ndarray, np.ndarray]:
    """For each number, the first key that is not below it, and the first that is above it."""
    with np.errstate(over="ignore"):
        nearest = numbers.astype(dtype)
    bits = nearest.view(f"i{dtype.itemsize}")
    keys = np.where(bits < 0, -(bits & np.iinfo(bits.dtype).max), bits)
    return keys + (nearest < numbers), keys + (nearest <= numbers)


def _branches(forest: Forest, dtype: np.dtype) -> tuple[np.ndarray, ...]:
    """Starts, counts, features and children. Added branches come first, and have negative numbers."""
    equal, greater = _bounds(forest.thresholds, dtype)
    missing = equal.dtype.type(np.iinfo(equal.dtype).min)
    # A branch that takes NaNs is the opposite of one that does not.
    is_turned = (forest.outcomes & MISSING) != 0
    outcomes = np.where(is_turned, ~forest.outcomes, forest.outcomes)
    is_void = np.isnan(forest.thresholds)
    has_less, has_equal, has_greater = (
        np.where(is_void, is_turned, (outcomes & outcome) != 0) for outcome in (LESS, EQUAL, GREATER)
    )
    starts = np.select([has_less, has_equal], [missing + 1, equal], greater)
    counts = np.select([has_greater, has_equal, has_less], [missing, greater, equal], starts) - starts
    children = np.where(is_turned[:, None], forest.children[:, ::-1], forest.children)

    # What is no single range of keys becomes a chain. Its first link asks for a NaN, and each other for one number.
    is_chain = ((forest.outcomes & MEMBER) != 0) | (forest.outcomes == EQUAL | MISSING)
    lone = np.flatnonzero(forest.outcomes == EQUAL | MISSING)
    owners = np.concatenate([forest.member_branches, lone])
    firsts, ends = _bounds(np.concatenate([forest.member_values, forest.thresholds[lone]]), dtype)
    starts[is_chain], counts[is_chain], children[is_chain] = missing, is_turned[is_chain], forest.children[is_chain]
    links, numbers = forest.children[owners], np.arange(-len(owners), 0)
    follows = owners[1:] == owners[:-1]
    links[:-1, 0][follows] = numbers[1:][follows]
    heads, places = np.unique(owners, return_index=True)
    children[heads, 0] = numbers[places]
    parts = (firsts, starts), (ends - firsts, counts), (forest.features[owners], forest.features), (links, children)
    return tuple(np.concatenate(pair) for pair in parts)


def _entries(forest: Forest, aggregate: str) -> np.ndarray:
    """For each leaf, pairs of a weight's bits and its target. The last leaf, and all padding, has a spare target."""
    weights, targets = forest.weights, forest.targets
    is_sum = aggregate in ("SUM", "AVERAGE")
    if not is_sum and np.isnan(weights).any():
        raise Declined("a leaf's weight is NaN")
    # A grown tree's leaves are pure, so all classes but one have no weight.
    kept = weights != 0 if is_sum else targets < forest.target_count
    filled = np.arange(kept.sum(axis=1).max(initial=1)) < np.append(kept.sum(axis=1), 0)[:, None]
    entries = np.zeros((*filled.shape, 2), np.int64)
    entries[..., 1] = forest.target_count
    entries[..., 0][filled] = (-weights if aggregate == "MAX" else weights)[kept].view(np.int64)
    entries[..., 1][filled] = targets[kept]
    return entries
