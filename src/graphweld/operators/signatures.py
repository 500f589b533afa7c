"""What graphweld honours of each of ONNX Runtime's own operators.

They gain inputs and attributes without a new version number, so whatever is not listed here is refused.
"""

from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, field

from graphweld.operators.op import Op

MICROSOFT = "com.microsoft"
_FLAG = (0, 1)


@dataclass(frozen=True)
class Signature:
    """The first `inputs` inputs (None for any number) and `outputs` outputs are honoured.

    The attributes in `free` may have any value, and those in `limited` only the values given.
    `later_inputs` and `later_outputs` name those that follow, for messages.
    """

    inputs: int | None
    free: str = ""
    limited: Mapping[str, Container[object]] = field(default_factory=dict)
    outputs: int = 1
    later_inputs: str = ""
    later_outputs: str = ""

    def objection(self, op: Op, given: Sequence[bool], read: Sequence[bool]) -> str | None:
        """Why a node with these inputs given and these outputs read cannot be honoured, if it cannot."""
        for name, value in op.attributes.items():
            if name in self.limited and value not in self.limited[name]:
                return f"the attribute {name}={value!r} is not supported"
            if name not in self.limited and name not in self.free.split():
                return f"the attribute {name!r} is not supported"
        sides = ("input", given, self.inputs, self.later_inputs), ("output", read, self.outputs, self.later_outputs)
        for side, used, count, later in sides:
            names = dict(enumerate(later.split(), count or 0))
            for index in range(len(used) if count is None else count, len(used)):
                if used[index]:
                    return f"{side} {index}{f' ({names[index]})' if index in names else ''} is not supported"
        return None


class _Windows:
    def __contains__(self, size: object) -> bool:
        return isinstance(size, int) and (size == -1 or size > 0)


_ACTIVATIONS = (
    *("", "Clip", "Elu", "HardSigmoid", "HardSwish", "LeakyRelu", "Relu", "Selu"),
    *("Sigmoid", "Softplus", "Softsign", "Tanh", "ThresholdedRelu"),
)
_SIMPLIFIED_NORM = Signature(2, "axis epsilon stash_type", outputs=2)
_SIGNATURES = {
    "Attention": Signature(
        6,
        "mask_filter_value num_heads qkv_hidden_sizes rotary_embedding_dim scale",
        {"do_rotary": [0], "past_present_share_buffer": [0], "unidirectional": _FLAG},
        outputs=2,
        later_inputs="past_sequence_length",
    ),
    "BiasAdd": Signature(3),
    "BiasGelu": Signature(2),
    "BiasSplitGelu": Signature(2),
    "DequantizeLinear": Signature(3, "axis"),
    "DynamicQuantizeMatMul": Signature(5),
    "EmbedLayerNormalization": Signature(9, "epsilon", {"mask_index_type": _FLAG}, outputs=3),
    "FastGelu": Signature(2),
    "FusedConv": Signature(
        4, "activation_params auto_pad dilations group kernel_shape pads strides", {"activation": _ACTIVATIONS}
    ),
    "FusedGemm": Signature(
        3, "activation_alpha activation_beta activation_gamma alpha beta transA transB", {"activation": _ACTIVATIONS}
    ),
    "FusedMatMul": Signature(2, "alpha transA transB transBatchA transBatchB"),
    "Gelu": Signature(1),
    "GemmFastGelu": Signature(3),
    "GroupQueryAttention": Signature(
        12,
        # The epsilons apply only to inputs that are refused, and `qk_output` only to an output that is.
        "k_norm_epsilon kv_num_heads num_heads q_norm_epsilon qk_norm_epsilon qk_output scale softcap",
        {
            **dict.fromkeys(("causal", "do_rotary", "rotary_interleaved"), _FLAG),
            **dict.fromkeys(("k_quant_type", "v_quant_type"), ("NONE",)),
            **dict.fromkeys(("kv_cache_bit_width", "sliding_window_cache"), (0,)),
            "local_window_size": _Windows(),
            "smooth_softmax": (-1, 0, 1),
        },
        outputs=3,
        later_inputs="k_scale v_scale q_norm_weight k_norm_weight query_seqlens",
        later_outputs="output_qk",
    ),
    "MatMulIntegerToFloat": Signature(7),
    "MultiHeadAttention": Signature(
        8,
        "mask_filter_value num_heads scale",
        {"unidirectional": _FLAG},
        outputs=4,
        later_inputs="past_sequence_length cache_indirection",
    ),
    "QGemm": Signature(9, "alpha transA transB"),
    "QLinearAdd": Signature(8),
    "QLinearAveragePool": Signature(5, "auto_pad ceil_mode channels_last count_include_pad kernel_shape pads strides"),
    "QLinearConcat": Signature(None, "axis"),
    "QLinearGlobalAveragePool": Signature(5, "channels_last"),
    "QLinearLeakyRelu": Signature(5, "alpha"),
    "QLinearMul": Signature(8),
    "QLinearSigmoid": Signature(5),
    "QLinearSoftmax": Signature(5, "axis opset"),
    "QLinearWhere": Signature(9),
    "QuantizeLinear": Signature(3, "axis"),
    "QuickGelu": Signature(1, "alpha"),
    "RotaryEmbedding": Signature(
        4, "num_heads rotary_embedding_dim", {"interleaved": _FLAG, "is_packed_batching": [0], "scale": [1]}
    ),
    "SimplifiedLayerNormalization": _SIMPLIFIED_NORM,
    "SkipLayerNormalization": Signature(5, "epsilon", outputs=4),
    "SkipSimplifiedLayerNormalization": Signature(4, "epsilon", outputs=4),
    "TransposeMatMul": Signature(2, "alpha transA transB"),
}


def signature_of(op_type: str, domain: str) -> Signature | None:
    if domain == MICROSOFT:
        return _SIGNATURES.get(op_type)
    # ONNX Runtime writes this one in the standard domain.
    return _SIMPLIFIED_NORM if (domain, op_type) == ("", "SimplifiedLayerNormalization") else None
