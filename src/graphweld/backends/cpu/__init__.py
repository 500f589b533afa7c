"""The built-in CPU backend: expansions, then rewrites, then fusions, then static regions."""

from graphweld.backends.cpu.attention import Attention
from graphweld.backends.cpu.batched_matmul import BatchedMatMul
from graphweld.backends.cpu.batchnorm_relu import BatchNormRelu
from graphweld.backends.cpu.batchnorm_scale import BatchNormScale
from graphweld.backends.cpu.conv import Conv
from graphweld.backends.cpu.dense import Dense
from graphweld.backends.cpu.dense_reshape import DenseReshape
from graphweld.backends.cpu.dense_sum import DenseSum
from graphweld.backends.cpu.elementwise import Elementwise
from graphweld.backends.cpu.fold_batchnorm import FoldBatchNorm
from graphweld.backends.cpu.fold_pad import FoldPad
from graphweld.backends.cpu.gather_view import GatherView
from graphweld.backends.cpu.gelu import Gelu
from graphweld.backends.cpu.global_pool import GlobalPool
from graphweld.backends.cpu.group_norm import CHANNEL_NORMS, GroupNorm
from graphweld.backends.cpu.grouped_heads import GroupedHeads
from graphweld.backends.cpu.hoist_elementwise import HoistElementwise
from graphweld.backends.cpu.identity import RemoveIdentity
from graphweld.backends.cpu.inverted_block import InvertedBlock
from graphweld.backends.cpu.keep_axes import KeepAxes
from graphweld.backends.cpu.layer_norm import LayerNorm
from graphweld.backends.cpu.merge_block_projections import MergeBlockProjections
from graphweld.backends.cpu.merge_projections import MergeProjections
from graphweld.backends.cpu.narrow_masks import NarrowMasks
from graphweld.backends.cpu.norm_axes import NormAxes
from graphweld.backends.cpu.packed_weights import NarrowWeights, PackedDense, PackedGather, SeparateUnpacking
from graphweld.backends.cpu.power_multiply import PowerMultiply
from graphweld.backends.cpu.query_key import QueryKey
from graphweld.backends.cpu.remove_casts import RemoveCasts
from graphweld.backends.cpu.rms_norm import RmsNorm
from graphweld.backends.cpu.rotate_half import RotateHalf
from graphweld.backends.cpu.rows import Rows
from graphweld.backends.cpu.select_view import SelectView
from graphweld.backends.cpu.skip_padding import SkipPadding
from graphweld.backends.cpu.skip_unread_rows import SkipUnreadRows
from graphweld.backends.cpu.unflatten_heads import UnflattenHeads
from graphweld.backends.cpu.value_attention import ValueAttention
from graphweld.backends.cpu.whole_attention import WholeAttention, is_kept_whole
from graphweld.backends.static_shape import StaticShape
from graphweld.rules import ExpandOperators, Property, Stage, is_op


def properties() -> list[Stage]:
    return [*expansions(), *rewrites(), *fusions(), StaticShape(runs_last=True)]


def first_expansion() -> Stage:
    """It leaves the operators that have kernels of their own."""
    return ExpandOperators(keep=lambda node: is_kept_whole(node) or is_op(node, *CHANNEL_NORMS))


def expansions() -> list[Stage]:
    return [first_expansion(), WholeAttention(), GroupNorm(), ExpandOperators()]


def rewrites() -> list[Property]:
    """These run while the operators are still in plain sight."""
    return [
        RemoveCasts(),
        RemoveIdentity(),
        FoldPad(),
        FoldBatchNorm(),
        BatchNormScale(),
        KeepAxes(),
        NormAxes(),
        GlobalPool(),
        DenseReshape(),
        GatherView(),
        UnflattenHeads(),
        NarrowMasks(),
        HoistElementwise(),
        # In this order, since a selection cannot pass the Gather that unpacks the tokens.
        SkipUnreadRows(),
        SkipPadding(),
        # These add views, which the two rules above would have to see through.
        SelectView(),
        GroupedHeads(),
        RotateHalf(),
        # Late, because its Split hides the separate layers from the other rewrites.
        MergeProjections(),
        MergeBlockProjections(),
        NarrowWeights(),
        SeparateUnpacking(),
    ]


def fusions() -> list[Property]:
    """Products choose first, as their epilogues cost no pass. Within each family the general rule comes last."""
    return [
        Attention(),
        Conv(),
        InvertedBlock(),
        PackedDense(),
        PackedGather(),
        DenseSum(),
        Dense(),
        QueryKey(),
        ValueAttention(),
        BatchedMatMul(),
        LayerNorm(),
        RmsNorm(),
        Rows(),
        Gelu(),
        BatchNormRelu(),
        PowerMultiply(),
        Elementwise(),
    ]
