"""The operators that generated kernels can apply lane by lane. Properties group by these sets."""

# Values inside a kernel are float32 or bool. A Cast may also read int32 and int64.
ELEMENTWISE = frozenset(
    """
    Abs Add And Cast Ceil Celu Clip Cos Div Elu Equal Erf Exp Floor Gelu Greater GreaterOrEqual HardSigmoid HardSwish
    Identity IsInf IsNaN LeakyRelu Less LessOrEqual Log Max Mean Min Mish Mul Neg Not Or Pow PRelu Reciprocal Relu
    Round Selu Sigmoid Sign Sin Softplus Softsign Sqrt Sub Sum Swish Tanh ThresholdedRelu Where Xor
    """.split()  # noqa: SIM905
)

# These apply along the last axis, which reductions must keep.
ROW_WISE = frozenset(
    """
    LayerNormalization LogSoftmax RMSNormalization ReduceL2 ReduceMax ReduceMean ReduceMin ReduceSum ReduceSumSquare
    Softmax
    """.split()  # noqa: SIM905
)
