"""What a symbol's variables are for. The file does not say which are inputs and which are weights."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

import numpy as np

from graphweld.formats.mxnet.attributes import Attributes
from graphweld.formats.mxnet.symbol import Symbol, SymbolNode

_BATCH_NORMS = ("BatchNorm", "BatchNorm_v1", "_contrib_SyncBatchNorm", "_contrib_BatchNormWithReLU")
_LAYERS = ("Convolution", "Convolution_v1", "Deconvolution", "FullyConnected")
_WEIGHT_POSITIONS = {
    **dict.fromkeys(_BATCH_NORMS, (1, 2, 3, 4)),
    **dict.fromkeys((*_LAYERS, "LayerNorm", "InstanceNorm", "GroupNorm"), (1, 2)),
    **dict.fromkeys(("Embedding", "LeakyReLU", "RNN"), (1,)),
    "_contrib_DeformableConvolution": (2, 3),
    "_contrib_ModulatedDeformableConvolution": (3, 4),
}
_WEIGHT_NAME = re.compile(r".+_(weight|bias|gamma|beta|(moving|running)_(mean|var))(_quantize(_min|_max)?)?")
_DATA_NAME = re.compile(r"data[0-9]*")
_GLUON_PARAMETER_MARKS = ("__lr_mult__", "__wd_mult__", "__shape__")


@dataclass
class Variable:
    name: str
    attributes: Attributes
    indices: list[int] = field(default_factory=list)  # several nodes may share the name
    readers: list[tuple[SymbolNode, int, Symbol]] = field(default_factory=list)  # with position and graph

    def is_weight(self) -> bool:
        """Whether the params file ought to hold it."""
        if _DATA_NAME.fullmatch(self.name):
            return False
        if all(mark in self.attributes for mark in _GLUON_PARAMETER_MARKS):
            return True
        if any(position in _WEIGHT_POSITIONS.get(node.op, ()) for node, position, _ in self.readers):
            return True
        is_passed_on = any(node.subgraphs or "quantize" in node.op for node, _, _ in self.readers)
        return is_passed_on and _WEIGHT_NAME.fullmatch(self.name) is not None

    def hinted_rank(self) -> int:
        return len(self.attributes.bounds("__shape__"))

    def lowest_rank(self) -> int:
        """What its direct readers demand, which saves most of the search for ranks."""
        ranks = [1]
        for node, position, _ in self.readers:
            if node.op in _LAYERS and position == 1:
                ranks.append(2 + len(node.attributes.bounds("kernel")))
        return max(ranks)

    def dtype(self, weights: Mapping[str, np.ndarray]) -> np.dtype:
        """As declared, or else as MXNet would infer it from a reader."""
        return self.attributes.dtype("__dtype__", next(self._implied_dtypes(weights), np.dtype(np.float32)))

    def _implied_dtypes(self, weights: Mapping[str, np.ndarray]) -> Iterator[np.dtype]:
        for node, position, symbol in self.readers:
            if node.op in _LAYERS and position == 0 and len(node.inputs) > 1:
                weight = weights.get(symbol.nodes[node.inputs[1].node].name)
                if weight is not None and weight.dtype in (np.float16, np.float64):
                    yield weight.dtype
            elif position == 1 and node.op in ("softmax", "batch_take"):
                yield np.dtype(np.int32)
            elif position == 1 and node.op in ("masked_softmax", "masked_log_softmax"):
                yield np.dtype(np.bool_)


def find_variables(symbol: Symbol) -> list[Variable]:
    """Those that the outputs depend on, in the file's order, save that data0, data1... keep theirs."""
    by_name: dict[str, Variable] = {}
    for index, node in symbol.live().items():
        if node.is_variable:
            by_name.setdefault(node.name, Variable(node.name, node.attributes)).indices.append(index)
        for position, entry in enumerate(node.inputs):
            if symbol.nodes[entry.node].is_variable:
                by_name[symbol.nodes[entry.node].name].readers.append((node, position, symbol))
    numbered = iter(sorted(filter(_DATA_NAME.fullmatch, by_name), key=lambda name: (len(name), name)))
    return [by_name[next(numbered) if _DATA_NAME.fullmatch(name) else name] for name in by_name]
