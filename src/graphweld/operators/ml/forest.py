"""A tree ensemble as flat arrays, read and checked from either of ONNX's two encodings."""

from dataclasses import dataclass

import numpy as np

from graphweld.operators.ml.tables import check_lengths, check_range, integers, reals
from graphweld.operators.op import Op
from graphweld.operators.registry import required

# How a feature may stand to a branch's threshold or set. Each branch has a mask of the outcomes that count as true.
LESS, EQUAL, GREATER, MISSING, MEMBER = 1, 2, 4, 8, 16
# In the order of the numbers that TreeEnsemble gives them.
_MODES = {
    "BRANCH_LEQ": LESS | EQUAL,
    "BRANCH_LT": LESS,
    "BRANCH_GTE": GREATER | EQUAL,
    "BRANCH_GT": GREATER,
    "BRANCH_EQ": EQUAL,
    "BRANCH_NEQ": LESS | GREATER | MISSING,
    "BRANCH_MEMBER": MEMBER,
}
_MOST_FEATURES = 2**31


@dataclass(frozen=True, eq=False)
class Forest:
    """The nodes of all trees are numbered together: first the branches, then the leaves.

    Every index is in range, and every path ends in a leaf. Branches may share children.
    """

    roots: np.ndarray  # [trees]
    features: np.ndarray  # [branches]
    thresholds: np.ndarray  # [branches], float32 or float64
    outcomes: np.ndarray  # [branches], uint8 masks
    children: np.ndarray  # [branches, 2], for false and for true
    member_branches: np.ndarray  # [members], in rising order: the branch whose set has each of `member_values`
    member_values: np.ndarray  # [members]
    targets: np.ndarray  # [leaves, the most weights of any leaf], padded with `target_count`
    weights: np.ndarray  # like `targets`, in float64 and padded with zeros
    target_count: int

    def __post_init__(self) -> None:
        check_range("nodes_featureids", self.features, _MOST_FEATURES)
        _refuse_cycles(self.children)

    @property
    def feature_count(self) -> int:
        """The fewest columns that an input may have."""
        return int(self.features.max(initial=-1)) + 1


def read_node_lists(op: Op, stem: str, target_count: int) -> Forest:
    """Read TreeEnsembleClassifier (`stem` is "class") or TreeEnsembleRegressor ("target")."""
    names = ("treeids", "nodeids", "featureids", "truenodeids", "falsenodeids")
    lists = {f"nodes_{name}": integers(op, f"nodes_{name}") for name in names}
    trees, ids, features, if_true, if_false = lists.values()
    masks = {**_MODES, "LEAF": 0, "BRANCH_MEMBER": -1}
    modes = op.attributes.get("nodes_modes", ())
    if unknown := [mode for mode in set(modes) if masks.get(mode, -1) < 0]:
        raise ValueError(f"nodes_modes has the unknown mode {unknown[0]!r}")
    outcomes, thresholds = np.fromiter(map(masks.get, modes), np.uint8), reals(op, "nodes_values")
    check_lengths(**lists, nodes_modes=outcomes, nodes_values=thresholds)
    is_branch = outcomes != 0
    branches = int(is_branch.sum())
    numbers = np.where(is_branch, is_branch.cumsum(), branches + (~is_branch).cumsum()) - 1
    index = _NodeIndex(trees, ids, numbers)
    children = np.stack([index.find(trees[is_branch], side[is_branch]) for side in (if_false, if_true)], axis=1)

    # A tree's root is its first node that is nobody's child. In a tree without one, `Forest` finds a cycle.
    orphans = np.bincount(children.ravel(), minlength=len(numbers))[numbers] == 0
    roots = numbers[orphans][np.unique(trees[orphans], return_index=True)[1]]

    lists = {f"{stem}_{name}": integers(op, f"{stem}_{name}") for name in ("treeids", "nodeids", "ids")}
    (weight_trees, weight_nodes, targets), weights = lists.values(), reals(op, f"{stem}_weights")
    check_lengths(**lists, **{f"{stem}_weights": weights})
    check_range(f"{stem}_ids", targets, target_count)
    leaves = index.find(weight_trees, weight_nodes) - branches
    kept = leaves >= 0  # old converters gave weights to branches too
    return Forest(
        roots,
        features[is_branch],
        thresholds[is_branch],
        _with_missing(op, outcomes)[is_branch],
        children,
        np.empty(0, np.int64),
        thresholds[:0],
        *_by_leaf(leaves[kept], targets[kept], weights[kept], len(numbers) - branches, target_count),
        target_count,
    )


def read_branches_and_leaves(op: Op) -> Forest:
    """Read TreeEnsemble."""
    names = ("featureids", "modes", "truenodeids", "trueleafs", "falsenodeids", "falseleafs")
    lists = {f"nodes_{name}": integers(op, f"nodes_{name}") for name in names}
    thresholds, weights = (np.ravel(required(op, name)) for name in ("nodes_splits", "leaf_weights"))
    targets, target_count, roots = integers(op, "leaf_targetids"), required(op, "n_targets"), integers(op, "tree_roots")
    check_lengths(**lists, nodes_splits=thresholds)
    check_lengths(leaf_targetids=targets, leaf_weights=weights)
    check_range("nodes_modes", lists["nodes_modes"], len(_MODES))
    check_range("leaf_targetids", targets, target_count)
    check_range("tree_roots", roots, len(thresholds))
    sides = []
    for side in ("false", "true"):
        ids, is_leaf = lists[f"nodes_{side}nodeids"], lists[f"nodes_{side}leafs"] != 0
        check_range(f"nodes_{side}nodeids", ids[is_leaf], len(weights))
        check_range(f"nodes_{side}nodeids", ids[~is_leaf], len(thresholds))
        sides.append(ids + is_leaf * len(thresholds))
    outcomes = np.array(list(_MODES.values()), np.uint8)[lists["nodes_modes"]]
    wide = np.promote_types(thresholds.dtype, np.float32)

    # A NaN ends each set.
    members, owners = (
        np.ravel(op.attributes.get("membership_values", ())).astype(wide),
        np.flatnonzero(outcomes == MEMBER),
    )
    ends = np.isnan(members)
    sets = ends.cumsum()[~ends]
    if (found := int(ends.sum()) + bool(members.size and not ends[-1])) != len(owners):
        raise ValueError(f"membership_values has {found} sets for {len(owners)} branches")
    return Forest(
        roots,
        lists["nodes_featureids"],
        thresholds.astype(wide),
        _with_missing(op, outcomes),
        np.stack(sides, axis=1),
        owners[sets],
        members[~ends],
        targets[:, None],
        weights.astype(np.float64)[:, None],
        target_count,
    )


class _NodeIndex:
    """Finds a node's number from its tree's id and its own."""

    def __init__(self, trees: np.ndarray, ids: np.ndarray, numbers: np.ndarray) -> None:
        keys = self._keys(trees, ids)
        order = np.argsort(keys, kind="stable")
        self._sorted, self._numbers = keys[order], numbers[order]
        if (repeats := order[1:][np.diff(self._sorted) == 0]).size:
            raise ValueError(f"tree {trees[repeats[0]]} has node {ids[repeats[0]]} twice")

    def find(self, trees: np.ndarray, ids: np.ndarray) -> np.ndarray:
        keys = self._keys(trees, ids)
        places = np.searchsorted(self._sorted, keys)
        if (absent := np.flatnonzero(np.append(self._sorted, -1)[places] != keys)).size:
            raise ValueError(f"tree {trees[absent[0]]} has no node {ids[absent[0]]}")
        return self._numbers[places]

    @staticmethod
    def _keys(trees: np.ndarray, ids: np.ndarray) -> np.ndarray:
        check_range("a list of tree ids", trees, 2**31)
        check_range("a list of node ids", ids, 2**32)
        return trees << 32 | ids


def _with_missing(op: Op, outcomes: np.ndarray) -> np.ndarray:
    tracks_true = integers(op, "nodes_missing_value_tracks_true")
    if not tracks_true.size:
        return outcomes
    check_lengths(nodes_missing_value_tracks_true=tracks_true, nodes_modes=outcomes)
    return np.where(tracks_true != 0, outcomes | MISSING, outcomes)


def _by_leaf(
    leaves: np.ndarray, targets: np.ndarray, weights: np.ndarray, leaf_count: int, target_count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Lay a list of weights out with a row for each leaf."""
    order, counts = np.argsort(leaves, kind="stable"), np.bincount(leaves, minlength=leaf_count)
    filled = np.arange(counts.max(initial=1)) < counts[:, None]
    target_rows, weight_rows = np.full(filled.shape, target_count), np.zeros(filled.shape)
    target_rows[filled], weight_rows[filled] = targets[order], weights[order]
    return target_rows, weight_rows


def _refuse_cycles(children: np.ndarray) -> None:
    """Peel off the branches that no remaining one leads to. Only a cycle leaves any behind."""
    count = len(children)
    parents = np.bincount(children[children < count], minlength=count)
    free = np.flatnonzero(parents == 0)
    while free.size:
        below = children[free]
        below, times = np.unique(below[below < count], return_counts=True)
        parents[below] -= times
        free = below[parents[below] == 0]
    if parents.any():
        raise ValueError("one of its trees has a cycle")
