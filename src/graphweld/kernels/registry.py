"""Finds the kernel for a group's kind or a lone operator's type."""

import functools
import importlib
from collections.abc import Callable, Sequence

from graphweld.kernels.dynamic_range import DynamicQuantize
from graphweld.kernels.elementwise import Elementwise, Rows
from graphweld.kernels.exact.arithmetic import EXACT_OPERATORS, ExactElementwise, OneHot
from graphweld.kernels.exact.reductions import EXACT_REDUCTIONS, ArgExtreme, CumulativeSum, ExactReduction
from graphweld.kernels.kernel import Declined, Kernel, NotApplicable
from graphweld.kernels.movement.elements import GatherElements, GatherNumbers
from graphweld.kernels.movement.gather import Gather
from graphweld.kernels.movement.pieces import Concat, Pad, Tile
from graphweld.kernels.nodes import Node
from graphweld.kernels.products.convolution import Convolution
from graphweld.kernels.products.dense import BLOCK_PRODUCTS, BatchedProduct, Dense, PackedDense
from graphweld.kernels.products.lookup import PackedGather
from graphweld.kernels.products.winograd import Winograd
from graphweld.kernels.selection import build_layer
from graphweld.kernels.spatial.depthwise import Depthwise
from graphweld.kernels.spatial.direct import Pointwise
from graphweld.kernels.spatial.pools import WindowPool
from graphweld.kernels.spatial.reductions import REDUCING, Reduction
from graphweld.kernels.spatial.stem import Stem
from graphweld.kernels.spatial.transposed import TransposedConvolution
from graphweld.kernels.store import Store
from graphweld.kernels.tuning import Race
from graphweld.operators import record_of

Build = Callable[[Node, Store], Kernel]


def _on_demand(path: str) -> Build:
    """A kernel that many models do without, and so should not have to import."""
    module, _, name = f"graphweld.kernels.{path}".rpartition(".")
    return lambda node, store: getattr(importlib.import_module(module), name)(node, store)


_CONVOLUTIONS = Depthwise, Pointwise, Stem, Winograd, Convolution
# These find each pixel of their output by the epilogue's table alone, so it may lie within a wider tensor.
WRITES_SPACED_PIXELS = Convolution, Pointwise, Stem, TransposedConvolution, Winograd
# The first that does not decline gets the node.
_KERNELS: dict[str, tuple[Build, ...]] = {
    **dict.fromkeys(("dense:1", "Gemm", "MatMul"), (Dense, BatchedProduct)),
    **dict.fromkeys(REDUCING, (Rows, Reduction)),
    **dict.fromkeys(("ArgMax", "ArgMin"), (ArgExtreme,)),
    **dict.fromkeys(("Resize", "Upsample"), (_on_demand("spatial.resize.Resize"),)),
    **dict.fromkeys(("GRU", "LSTM", "RNN"), (_on_demand("products.recurrent.Recurrent"),)),
    **dict.fromkeys(("MaxRoiPool", "RoiAlign"), (_on_demand("spatial.regions.RegionPool"),)),
    **dict.fromkeys(("packed_dense:1", *BLOCK_PRODUCTS), (PackedDense,)),
    **dict.fromkeys(("packed_gather:1", "com.microsoft::GatherBlockQuantized"), (PackedGather,)),
    **{
        f"ai.onnx.ml::TreeEnsemble{role}": (_on_demand("trees.kernel.Trees"),)
        for role in ("", "Classifier", "Regressor")
    },
    **dict.fromkeys(("com.microsoft::MoE", "com.microsoft::QMoE"), (_on_demand("experts.mixture.MixtureOfExperts"),)),
    "DynamicQuantizeLinear": (DynamicQuantize,),
    "AveragePool": (WindowPool,),
    "Concat": (Concat,),
    "Conv": (
        *_CONVOLUTIONS,
        _on_demand("computed.depthwise.DepthwiseCorrelation"),
        _on_demand("computed.correlation.Correlation"),
        _on_demand("computed.convolution.ComputedConvolution"),
    ),
    "ConvTranspose": (TransposedConvolution, _on_demand("computed.convolution.ComputedTransposed")),
    "CumSum": (CumulativeSum,),
    "Gather": (GatherNumbers, PackedGather, Gather),
    "GatherElements": (GatherElements,),
    "GridSample": (_on_demand("movement.grid_sample.GridSample"),),
    "LRN": (_on_demand("spatial.local_response.LocalResponse"),),
    "MaxPool": (WindowPool, _on_demand("spatial.peaks.MaxPoolWithIndices")),
    "OneHot": (OneHot,),
    "Pad": (Pad,),
    "ScatterElements": (_on_demand("movement.scatter.ScatterElements"),),
    "TensorScatter": (_on_demand("attention.scatter.TensorScatter"),),
    "Tile": (Tile,),
    "attention:1": (_on_demand("attention.general.Attention"),),
    "conv:1": (*_CONVOLUTIONS, TransposedConvolution),
    "elementwise:1": (Elementwise, Rows),
    "group_norm:1": (_on_demand("spatial.group_norm.GroupNorm"),),
    "inverted_block:1": (_on_demand("spatial.inverted_block.InvertedBlock"),),
    "pool:1": (WindowPool, Reduction),
    "rows:1": (Rows, Elementwise),
    "whole_attention:1": (
        _on_demand("attention.grouped.GroupQueryAttention"),
        _on_demand("attention.standard.StandardAttention"),
        _on_demand("attention.rotary.RotaryEmbedding"),
    ),
}
# For the types that the kernels above, and formulas, leave.
_EXACT: dict[str, tuple[Build, ...]] = {
    **dict.fromkeys(EXACT_OPERATORS, (ExactElementwise,)),
    **dict.fromkeys(EXACT_REDUCTIONS, (ExactReduction,)),
}
# These may also go to oneDNN, and are what tuning measures.
_LAYERS = ("Conv", "ConvTranspose", "Gemm", "MatMul", "conv:1", "dense:1")


def build_kernel(node: Node, store: Store, race: Race | None = None) -> Kernel:
    """Raises `Declined` with the reason of the last kernel that is meant for such a node."""
    if node.body is None:
        key = node.op.name
        reason = f"{node.op.type} has no native kernel"
    else:
        key, reason = node.kind or "", f"no kernel runs the kind {node.kind!r}" if node.kind else ""
    by_formula = (Elementwise, Rows) if node.body is None and record_of(node.op).translate else ()
    kernels = *_KERNELS.get(key, by_formula), *_EXACT.get(key, ())
    generate = functools.partial(_first_to_accept, kernels, node, reason)
    return build_layer(node, store, generate, race) if key in _LAYERS else generate(store)


def _first_to_accept(kernels: Sequence[Build], node: Node, reason: str, store: Store) -> Kernel:
    telling = ""
    for kernel in kernels:
        try:
            return kernel(node, store)
        except NotApplicable as refusal:
            reason = str(refusal)
        except (Declined, ValueError) as refusal:
            telling = str(refusal)
    raise Declined(telling or reason)
