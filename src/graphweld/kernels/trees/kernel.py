"""TreeEnsemble, TreeEnsembleClassifier and TreeEnsembleRegressor. A model is data, and all share the machine code."""

from collections.abc import Mapping

import numpy as np

from graphweld.kernels.exact.numbers import number_type
from graphweld.kernels.kernel import Declined, Kernel, Planner, input_at, required, task_count
from graphweld.kernels.lengths import roughly
from graphweld.kernels.memory import CACHE_LINE, divide_up, round_up
from graphweld.kernels.nodes import Node, Value
from graphweld.kernels.store import Arrays, Store
from graphweld.kernels.tensors import Tensor
from graphweld.kernels.trees.finishing import Finishing, finish_rows
from graphweld.kernels.trees.layout import WALKS, lay_out
from graphweld.kernels.trees.walking import Walk, row_bytes, walk_trees
from graphweld.operators.ml.scores import TRANSFORMS
from graphweld.operators.ml.trees import read_ensemble
from graphweld.operators.op import Op

_SINGLE, _DOUBLE, _INT64 = np.dtype(np.float32), np.dtype(np.float64), np.dtype(np.int64)
# The keys and scores of a block of rows should stay in the second-level cache, beside the tree.
_BLOCK_BYTES = 96 << 10
_CYCLES_PER_LEVEL = 4


def _pack_or_refuse(op: Op, given: np.dtype) -> Arrays:
    """A refusal is kept too, so that a compiled file's arrays keep their order."""
    try:
        return _pack(op, given)
    except (Declined, IndexError, KeyError, OverflowError, TypeError, ValueError) as error:
        return {"refusal": np.frombuffer(str(error).encode(errors="replace"), np.uint8)}


def _pack(op: Op, given: np.dtype) -> Arrays:
    ensemble = read_ensemble(op)
    forest, aggregate, labels = ensemble.forest, ensemble.aggregate, ensemble.labels
    if labels is not None and labels.dtype != _INT64:
        raise Declined("its labels are not integers")
    if not forest.roots.size or forest.target_count < 1:
        raise Declined("it has no trees, or no targets")
    is_wide = given == _DOUBLE or (given != _SINGLE and forest.thresholds.dtype == _DOUBLE)
    divisor = {"AVERAGE": len(forest.roots), "MAX": -1}.get(aggregate, 1)
    flags = aggregate in ("MIN", "MAX"), ensemble.is_margin, ensemble.is_paired
    return {
        **lay_out(forest, aggregate, _DOUBLE if is_wide else _SINGLE),
        "base": np.broadcast_to(ensemble.base, forest.target_count).astype(_DOUBLE),
        "classes": np.zeros(1, _INT64) if labels is None else labels,
        "settings": np.array([divisor, ensemble.decisive, list(TRANSFORMS).index(ensemble.transform), *flags], _INT64),
    }


class Trees(Kernel):
    name = "trees"

    def __init__(self, node: Node, store: Store) -> None:
        self.node, given = node, number_type(input_at(node, 0))
        if given.kind == "b" or (node.op.type == "TreeEnsemble" and given.kind != "f"):
            raise Declined(f"its input is {given}")
        self._arrays = arrays = store.keep((node, "trees"), lambda: _pack_or_refuse(node.op, given))
        if "refusal" in arrays:
            raise Declined(arrays["refusal"].tobytes().decode())
        self._tensors = {name: Tensor.of_constant(array) for name, array in arrays.items()}
        self._walk = store.routine(walk_trees, given.name, f"float{8 * arrays['nodes'].itemsize}")
        self._finish = store.routine(finish_rows)
        self._dtype = given if node.op.type == "TreeEnsemble" else _SINGLE

    def plan(self, planner: Planner) -> Mapping[Value, Tensor]:
        arrays, tensors, x = self._arrays, self._tensors, planner.tensor(required(self.node.inputs[0]))
        if len(x.shape) not in (1, 2) or x.shape[-1] <= int(arrays["columns"][-1]):
            raise ValueError("its input is not a table with the columns that it reads")
        x = x.broadcast((1, x.size)) if len(x.shape) == 1 else x
        (trees, branches), rows, targets = arrays["counts"].tolist(), x.shape[0], len(arrays["base"])
        is_classifier, nodes = self.node.op.type == "TreeEnsembleClassifier", tensors["nodes"]
        labels = planner.allocate((rows,), _INT64) if is_classifier else None
        results = planner.allocate((rows, targets), self._dtype)

        scratch = row_bytes(len(arrays["columns"]), nodes.dtype.itemsize, targets)
        cycles = roughly(rows) * (scratch + trees * _CYCLES_PER_LEVEL * ((branches // trees).bit_length() + 2))
        # Each task reads all the trees, so there are few.
        tasks = task_count(planner.threads, cycles, min(2 * planner.threads, divide_up(roughly(rows), WALKS)))
        block_rows = round_up(max(min(_BLOCK_BYTES // scratch, divide_up(roughly(rows), tasks)), 1), WALKS)
        divisor, decisive, transform, takes_least, is_margin, is_paired = arrays["settings"].tolist()
        finishing = Finishing(
            targets=targets,
            takes_least=takes_least,
            divisor=divisor,
            base=tensors["base"],
            classes=tensors["classes"],
            decisive=decisive,
            is_margin=is_margin,
            is_paired=is_paired,
            transform=transform,
            is_double=int(self._dtype == _DOUBLE),
        )
        job = Walk(
            x=x,
            row_stride=x.strides[0],
            column_stride=x.strides[1],
            rows=rows,
            task_rows=round_up(divide_up(rows, tasks), WALKS),
            block_rows=block_rows,
            columns=tensors["columns"],
            column_count=len(arrays["columns"]),
            first_leaf=nodes.narrowed(0, branches, 1),
            roots=tensors["roots"],
            trees=trees,
            entries=tensors["entries"],
            leaf_bytes=arrays["entries"][0].nbytes,
            targets=targets,
            takes_least=takes_least,
            labels=labels,
            results=results,
            finish=self._finish,
            finishing=finishing.words(),
        )
        planner.call(job.call(self._walk, cycles=cycles, tasks=tasks, scratch=CACHE_LINE + block_rows * scratch))
        written = [results] if labels is None else [labels, results]
        return {value: tensor for value, tensor in zip(self.node.outputs, written, strict=False) if value is not None}
