"""ONNX Runtime as the judge of answers."""

import onnx
import onnx_ir as ir
import onnxruntime


def as_proto(model):
    return model if isinstance(model, onnx.ModelProto) else ir.to_proto(model)


def peer_session(model, optimize=False):
    """By default it runs one operator at a time: its fused 8-bit kernels saturate on some CPUs."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    if not optimize:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(as_proto(model).SerializeToString(), options, ["CPUExecutionProvider"])


def run_peer(model, feeds, optimize=False):
    return peer_session(model, optimize).run(None, feeds)
