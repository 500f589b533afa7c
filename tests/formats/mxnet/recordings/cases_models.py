"""Region proposals, inner outputs, and inputs whose rank the graph leaves open."""

import mxnet as mx
import numpy as np
from cases_gluon import record, residual_network
from running import floats, normal, rng, run

s, c = mx.sym, mx.sym.contrib


def distinct_scores(*shape):
    """MXNet's sort leaves the order of equal scores open."""
    return rng.permutation(np.linspace(0, 1, np.prod(shape), dtype="float32")).reshape(shape)


def proposals():
    operands = s.var("scores"), s.var("offsets"), s.var("im_info")
    common = {"scales": (1, 2.5), "ratios": (0.5, 1, 3), "feature_stride": 8, "output_score": True}
    variants = [
        {"rpn_min_size": 1, "rpn_post_nms_top_n": 9},
        {"rpn_min_size": 6, "rpn_pre_nms_top_n": 20, "rpn_post_nms_top_n": 30, "threshold": 0.3},
        {"rpn_min_size": 2, "rpn_pre_nms_top_n": -1, "rpn_post_nms_top_n": 6, "iou_loss": True},
        {"rpn_min_size": 2, "rpn_post_nms_top_n": 5, "threshold": 1},
    ]
    for name, operator, images in (
        ("proposal", c.Proposal, floats([29, 37, 1.5])),
        ("multi_proposal", c.MultiProposal, floats([32, 40, 1], [25, 30, 0.5])),
    ):
        heads = [operator(*operands, **common, **variant) for variant in variants]
        scores, offsets = distinct_scores(len(images), 12, 4, 5), normal(len(images), 24, 4, 5) / 2
        yield name, run(heads, scores=scores, offsets=offsets, im_info=images)


def faster_rcnn():
    features = s.Activation(s.Convolution(s.var("data"), kernel=(8, 8), stride=(8, 8), num_filter=3), "relu")
    logits = s.reshape(s.Convolution(features - 0.3, kernel=(3, 3), pad=(1, 1), num_filter=24), (0, 2, -1, 0))
    scores = s.reshape(s.SoftmaxActivation(logits, "channel"), (0, 24, -1, 0))
    offsets = s.Convolution(features, kernel=(1, 1), num_filter=48) * 0.2
    regions = c.MultiProposal(scores, offsets, s.var("im_info"), rpn_post_nms_top_n=7, feature_stride=8)
    pooled = s.ROIPooling(features, regions, (2, 2), 1 / 8)
    heads = [regions, s.softmax(s.FullyConnected(pooled, num_hidden=3))]
    return run(heads, data=normal(1, 1, 40, 48), im_info=floats([40, 48, 1]))


def inner_outputs():
    """The model has one head. The outputs are those of all its nodes, named in `internals`."""
    parts = s.split(s.Dropout(residual_network()), 5)
    symbol = s.flatten(parts[0] + parts[3]).get_backend_symbol("MKLDNN")
    inner = s.Group([each for each in symbol.get_internals() if each.get_children() is not None])
    _, params, feeds, outputs = run(inner, data=normal(2, 3, 6, 6))
    return symbol.tojson(), params, {**feeds, "internals": np.array(inner.list_outputs())}, outputs


def running_sum(F, layers, x):
    return F.contrib.foreach(lambda item, total: (F.tanh(item + total), item + total), x, F.sum(x, axis=0))


def cases():
    yield from proposals()
    yield "faster_rcnn", faster_rcnn()
    yield "inner_outputs", inner_outputs()
    yield "foreach_rows", record(running_sum, [], normal(5, 8))
