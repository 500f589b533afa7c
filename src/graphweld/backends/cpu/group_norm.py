"""Group and instance normalization, whole, so that a convolution's channels-last result need not be transposed."""

import onnx_ir as ir

from graphweld.backends.cpu.common.epilogues import keeps_shape
from graphweld.backends.cpu.common.operands import Verdict, is_elementwise, is_float
from graphweld.backends.cpu.common.rules import Fusion, QuietChain
from graphweld.backends.cpu.common.sizes import same_size, same_sizes
from graphweld.rules import Chain, Grow, Step, sizes_of

CHANNEL_NORMS = ("GroupNormalization", "InstanceNormalization")


class GroupNorm(Fusion):
    """Groups a group or instance norm with the element-wise nodes after it."""

    name = "group_norm"
    kind = "group_norm:1"

    def create_selector(self) -> Chain:
        return QuietChain(
            Step("Reshape", name="split", optional=True),
            Step(*CHANNEL_NORMS, name="norm", at=0, where=is_float),
            Step("Reshape", name="merge", at=0, optional=True),
            Grow(is_elementwise),
            where=_fits,
        )


def _fits(chain: Chain) -> Verdict:
    split, norm, merge = chain["split"], chain["norm"], chain["merge"]
    sizes = sizes_of(chain.nodes[0].inputs[0])
    if sizes is None or len(sizes) < 3 or (split is None) != (merge is None):
        return False
    if split is not None and not _forms_groups(split, norm, merge):
        return False
    return keeps_shape(merge or norm, chain.nodes[-1])


def _forms_groups(split: ir.Node, norm: ir.Node, merge: ir.Node) -> bool:
    """PyTorch exports a group norm as an instance norm of [images, groups, the rest]."""
    sizes, grouped, scales = (sizes_of(value) for value in (split.inputs[0], split.outputs[0], norm.inputs[1]))
    if norm.op_type != "InstanceNormalization" or sizes is None or grouped is None or len(grouped) < 3:
        return False
    channels, groups = sizes[1], grouped[1]
    if not (isinstance(channels, int) and isinstance(groups, int) and groups > 0 and channels % groups == 0):
        return False
    return scales == (groups,) and same_size(sizes[0], grouped[0]) and same_sizes(sizes, sizes_of(merge.outputs[0]))
