"""Finds the kernel for a group's kind or a lone operator's type."""

import functools
from collections.abc import Sequence

from graphweld.kernels.attention.general import Attention
from graphweld.kernels.attention.grouped import GroupQueryAttention
from graphweld.kernels.attention.rotary import RotaryEmbedding
from graphweld.kernels.attention.scatter import TensorScatter
from graphweld.kernels.attention.standard import StandardAttention
from graphweld.kernels.dynamic_range import DynamicQuantize
from graphweld.kernels.elementwise import Elementwise, Rows
from graphweld.kernels.exact.arithmetic import EXACT_OPERATORS, ExactElementwise, OneHot
from graphweld.kernels.exact.reductions import EXACT_REDUCTIONS, ArgExtreme, CumulativeSum, ExactReduction
from graphweld.kernels.experts.mixture import MixtureOfExperts
from graphweld.kernels.kernel import Declined, Kernel, NotApplicable
from graphweld.kernels.movement.elements import GatherElements, GatherNumbers
from graphweld.kernels.movement.gather import Gather
from graphweld.kernels.movement.grid_sample import GridSample
from graphweld.kernels.movement.pieces import Concat, Pad, Tile
from graphweld.kernels.nodes import Node
from graphweld.kernels.products.convolution import Convolution
from graphweld.kernels.products.dense import BLOCK_PRODUCTS, BatchedProduct, Dense, PackedDense
from graphweld.kernels.products.lookup import PackedGather
from graphweld.kernels.products.recurrent import Recurrent
from graphweld.kernels.products.winograd import Winograd
from graphweld.kernels.selection import build_layer
from graphweld.kernels.spatial.computed_weights import ComputedWeights
from graphweld.kernels.spatial.depthwise import Depthwise
from graphweld.kernels.spatial.direct import Pointwise
from graphweld.kernels.spatial.group_norm import GroupNorm
from graphweld.kernels.spatial.inverted_block import InvertedBlock
from graphweld.kernels.spatial.local_response import LocalResponse
from graphweld.kernels.spatial.pools import WindowPool
from graphweld.kernels.spatial.reductions import REDUCING, Reduction
from graphweld.kernels.spatial.resize import Resize
from graphweld.kernels.spatial.stem import Stem
from graphweld.kernels.spatial.transposed import TransposedConvolution
from graphweld.kernels.store import Store
from graphweld.kernels.trees.kernel import Trees
from graphweld.kernels.tuning import Race
from graphweld.operators import record_of

_CONVOLUTIONS = Depthwise, Pointwise, Stem, Winograd, Convolution
# These find each pixel of their output by the epilogue's table alone, so it may lie within a wider tensor.
WRITES_SPACED_PIXELS = Convolution, Pointwise, Stem, TransposedConvolution, Winograd
# The first that does not decline gets the node.
_KERNELS: dict[str, tuple[type[Kernel], ...]] = {
    **dict.fromkeys(("dense:1", "Gemm", "MatMul"), (Dense, BatchedProduct)),
    **dict.fromkeys(REDUCING, (Rows, Reduction)),
    **dict.fromkeys(("ArgMax", "ArgMin"), (ArgExtreme,)),
    **dict.fromkeys(("AveragePool", "MaxPool"), (WindowPool,)),
    **dict.fromkeys(("Resize", "Upsample"), (Resize,)),
    **dict.fromkeys(("GRU", "LSTM", "RNN"), (Recurrent,)),
    **dict.fromkeys(("packed_dense:1", *BLOCK_PRODUCTS), (PackedDense,)),
    **dict.fromkeys(("packed_gather:1", "com.microsoft::GatherBlockQuantized"), (PackedGather,)),
    **{f"ai.onnx.ml::TreeEnsemble{role}": (Trees,) for role in ("", "Classifier", "Regressor")},
    **dict.fromkeys(("com.microsoft::MoE", "com.microsoft::QMoE"), (MixtureOfExperts,)),
    "DynamicQuantizeLinear": (DynamicQuantize,),
    "Concat": (Concat,),
    "Conv": (*_CONVOLUTIONS, ComputedWeights),
    "ConvTranspose": (TransposedConvolution,),
    "CumSum": (CumulativeSum,),
    "Gather": (GatherNumbers, PackedGather, Gather),
    "GatherElements": (GatherElements,),
    "GridSample": (GridSample,),
    "LRN": (LocalResponse,),
    "OneHot": (OneHot,),
    "Pad": (Pad,),
    "TensorScatter": (TensorScatter,),
    "Tile": (Tile,),
    "attention:1": (Attention,),
    "conv:1": (*_CONVOLUTIONS, TransposedConvolution),
    "elementwise:1": (Elementwise, Rows),
    "group_norm:1": (GroupNorm,),
    "inverted_block:1": (InvertedBlock,),
    "pool:1": (WindowPool, Reduction),
    "rows:1": (Rows, Elementwise),
    "whole_attention:1": (GroupQueryAttention, StandardAttention, RotaryEmbedding),
}
# For the types that the kernels above, and formulas, leave.
_EXACT: dict[str, tuple[type[Kernel], ...]] = {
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


def _first_to_accept(kernels: Sequence[type[Kernel]], node: Node, reason: str, store: Store) -> Kernel:
    telling = ""
    for kernel in kernels:
        try:
            return kernel(node, store)
        except NotApplicable as refusal:
            reason = str(refusal)
        except (Declined, ValueError) as refusal:
            telling = str(refusal)
    raise Declined(telling or reason)
