"""Network layers, and the operators of detectors."""

import mxnet as mx
import numpy as np
from mxnet import sym as s
from running import array, floats, normal, rng, run, saved, uniform

x, y, z = s.var("x"), s.var("y"), s.var("z")
c = s.contrib


def convolutions():
    image = normal(2, 4, 5, 6)
    heads = [s.Convolution(x, kernel=(3, 2), num_filter=2), s.Convolution_v1(x, kernel=(1, 1), num_filter=1)]
    heads += [
        s.Convolution(
            x, kernel=(3, 3), stride=(2, 1), dilate=(1, 2), pad=(1, 2), num_filter=2, num_group=2, no_bias=True
        )
    ]
    heads += [s.Convolution(y, kernel=3, stride=2, num_filter=2), s.Convolution(z, kernel=(1, 2, 2), num_filter=2)]
    yield "convolution", run(heads, x=image, y=normal(1, 2, 7), z=normal(1, 2, 2, 3, 3))
    heads = [s.Deconvolution(x, kernel=(2, 2), num_filter=1), s.Deconvolution(y, kernel=3, stride=2, num_filter=2)]
    heads += [
        s.Deconvolution(
            x, kernel=(3, 3), stride=(2, 2), pad=(1, 0), adj=(1, 0), num_filter=2, num_group=2, no_bias=False
        )
    ]
    yield "deconvolution", run(heads, x=normal(1, 4, 3, 3), y=normal(1, 2, 4))
    targeted = s.Deconvolution(x, kernel=(3, 3), stride=(2, 2), target_shape=(6, 5), pad=(9, 9), num_filter=1)
    targeted = s.cast(targeted, "float32")
    name, weight, data = targeted.list_inputs()[1], array(normal(2, 1, 3, 3)), normal(1, 2, 3, 3)
    # oneDNN refuses a target shape, and is not asked about float64.
    text, _, _, outputs = run(targeted, {name: weight.astype("float64")}, x=data.astype("float64"))
    yield "deconvolution_to_target", (text, saved({name: weight}), {"x": data}, outputs)
    window = {
        "kernel": (3, 2),
        "pad": (1, 0),
        "stride": (2, 2),
        "num_filter": 4,
        "num_group": 2,
        "num_deformable_group": 2,
    }
    heads = [c.DeformableConvolution(x, y, **window), c.ModulatedDeformableConvolution(x, y, z, **window)]
    yield "deformable", run(heads, x=image, y=uniform(-2, 2, 2, 24, 3, 3), z=uniform(0, 1, 2, 12, 3, 3))
    heads = [s.FullyConnected(x, num_hidden=3), s.FullyConnected(x, num_hidden=2, flatten=False)]
    yield "dense", run([*heads, s.FullyConnected(x, num_hidden=1, flatten=False, no_bias=True)], x=normal(2, 3, 4))


def pooling():
    image = normal(1, 2, 6, 7)
    for kind in ("max", "avg", "sum", "lp"):
        common = {"pool_type": kind, **({"p_value": 2} if kind == "lp" else {})}
        heads = [
            s.Pooling(x, kernel=(2, 3), **common),
            s.Pooling(x, kernel=(2, 2), pad=(1, 1), global_pool=True, **common),
        ]
        for convention in ("valid", "full"):
            for kernel, stride, pad in ((3, 2, 0), (3, 2, 1), (2, 2, 1), (3, 3, 1)):
                window = {"kernel": (kernel,) * 2, "stride": (stride,) * 2, "pad": (pad,) * 2, **common}
                heads.append(s.Pooling(x, pooling_convention=convention, **window))
                if kind == "avg" and pad:
                    heads.append(s.Pooling(x, pooling_convention=convention, count_include_pad=False, **window))
        heads += [
            s.Pooling(y, kernel=2, stride=2, pooling_convention="full", **common),
            s.Pooling(z, kernel=(1, 2, 2), **common),
        ]
        heads += [s.Pooling(x, kernel=(2, 2), stride=(1, 2), layout="NHWC", **common)]
        yield f"pool_{kind}", run(heads, x=image, y=normal(1, 2, 5), z=normal(1, 1, 2, 3, 3))
    heads = [c.AdaptiveAvgPooling2D(x, size) for size in (1, 3, (4, 2), (7, 9))] + [c.AdaptiveAvgPooling2D(x)]
    yield "pool_adaptive", run([*heads, s.Pooling_v1(x, kernel=(3, 3), pad=(1, 1), pool_type="avg")], x=image)


def normalizations():
    image = normal(2, 4, 2, 3)
    heads = [s.BatchNorm(x), s.BatchNorm(x, fix_gamma=False, eps=0.1), s.BatchNorm(x, fix_gamma=False, axis=-1)]
    heads += [
        s.BatchNorm(x, axis=2),
        s.BatchNorm_v1(x),
        s.BatchNorm(s.flatten(x)),
        c.BatchNormWithReLU(x, fix_gamma=False),
    ]
    yield "batch_norm", run([*heads, c.SyncBatchNorm(x, key="k", fix_gamma=False)], x=image)
    heads = [
        s.LayerNorm(x),
        *s.LayerNorm(x, axis=1, eps=0.1, output_mean_var=True),
        s.InstanceNorm(x),
        s.LRN(x, nsize=3),
    ]
    heads += [s.GroupNorm(x, num_groups=2), s.LRN(x, 0.5, 0.6, 1, 5)]
    yield (
        "norms",
        run(heads + [s.L2Normalization(x, 0.1, mode) for mode in ("instance", "channel", "spatial")], x=image),
    )
    heads = [s.Activation(x, kind) for kind in ("relu", "sigmoid", "tanh", "softrelu", "softsign")]
    heads += [s.LeakyReLU(x, act_type=kind) for kind in ("leaky", "elu", "selu", "gelu", "prelu")]
    yield (
        "activations",
        run([*heads, s.LeakyReLU(x, slope=0.1), s.LeakyReLU(x, s.var("g", shape=(1,)), "prelu")], x=image),
    )
    heads = [s.softmax(x), s.softmax(x, axis=1, temperature=2), s.log_softmax(x, 0), s.softmin(x)]
    heads += [
        s.softmax(x, y, axis=1, use_length=True),
        s.SoftmaxActivation(x, "channel"),
        s.SoftmaxActivation(s.flatten(x)),
    ]
    yield "softmax", run(heads, x=normal(2, 3, 2), y=np.array([[0, 1], [3, 2]], "int32"))
    rows = s.flatten(x)
    heads = [s.SoftmaxOutput(rows), s.SoftmaxOutput(x, multi_output=True), s.SoftmaxOutput(x, preserve_shape=True)]
    heads += [s.LinearRegressionOutput(x), s.LogisticRegressionOutput(x), s.MAERegressionOutput(x), s.SVMOutput(rows)]
    yield (
        "loss_heads",
        run(
            [*heads, s.SoftmaxOutput(x), s.SoftmaxOutput(s.expand_dims(x, 1)), s.SoftmaxActivation(x), s.MakeLoss(x)],
            x=normal(2, 3, 2),
        ),
    )


def recurrent():
    for mode in ("lstm", "gru", "rnn_tanh", "rnn_relu"):
        states = {"state": y, **({"state_cell": y * 0.5} if mode == "lstm" else {})}
        deep = s.RNN(x, state_size=2, num_layers=2, bidirectional=True, mode=mode, state_outputs=True, **states)
        blanks = {name: s.zeros((1, 0, 3)) for name in states}
        yield (
            mode,
            run(
                [*deep, s.RNN(x, state_size=3, num_layers=1, mode=mode, **blanks)], x=normal(3, 2, 4), y=normal(4, 2, 2)
            ),
        )
    projected = s.RNN(
        x,
        state=y,
        state_cell=z,
        state_size=3,
        projection_size=2,
        num_layers=2,
        bidirectional=True,
        mode="lstm",
        state_outputs=True,
    )
    yield "lstm_projected", run(projected, x=normal(3, 2, 4), y=normal(4, 2, 2), z=normal(4, 2, 3))
    for name, cell in (("gru", mx.rnn.GRUCell(3)), ("lstm", mx.rnn.LSTMCell(3))):
        yield f"unrolled_{name}", run(cell.unroll(2, x, merge_outputs=True)[0], x=normal(2, 2, 4))


def resampling():
    feeds = {"x": normal(1, 2, 3, 4), "y": normal(1, 2, 6, 8)}
    heads = [s.UpSampling(x, scale=3, sample_type="nearest")]
    heads += [s.UpSampling(y, x, scale=1, sample_type="nearest", multi_input_mode=mode) for mode in ("concat", "sum")]
    heads += [
        s.UpSampling(x, s.var(f"w{n}"), scale=n, sample_type="bilinear", num_filter=2, num_args=2) for n in (2, 3)
    ]
    yield "upsampling", run(heads, **feeds)
    resize = c.BilinearResize2D
    heads = [resize(x, height=5, width=3), resize(x, height=5, width=3, align_corners=False), resize(x, y, mode="like")]
    heads += [resize(x, scale_height=1.5, scale_width=2.0), resize(x, height=1, width=1)]
    heads += [resize(x, scale_height=2.0, scale_width=1.7, mode="odd_scale")]
    heads += [resize(x, mode=f"to_{parity}_{way}") for parity in ("even", "odd") for way in ("up", "down")]
    yield "bilinear_resize", run(heads, **feeds)
    heads = [s.BilinearSampler(x, s.GridGenerator(y, "warp")), s.GridGenerator(z, "affine", (2, 3))]
    heads += [s.SpatialTransformer(x, z, (3, 2), "affine", "bilinear")]
    yield "warping", run(heads, x=normal(2, 2, 3, 4), y=normal(2, 2, 3, 4), z=normal(2, 6) / 2)
    feeds = {
        "x": normal(2, 4, 6, 7),
        "y": floats([0, 1, 2, 9, 8.4], [1, 0, 0, 13, 11], [1, 5, 5, 5.5, 20], [0, -3, 1, 4, 4]),
    }
    yield "roi_pooling", run(s.ROIPooling(x, y, (2, 3), 0.5), **feeds)
    heads = [
        c.ROIAlign(x, y, (2, 3), 0.5),
        c.ROIAlign(x, y, (2, 2), 0.5, 2, aligned=True),
        c.ROIAlign(x, y, (2, 2), 1, 1, True),
    ]
    yield "roi_align", run(heads, **feeds)


def boxes(*shape):
    corner = uniform(-0.05, 0.4, *shape, 2)
    return np.concatenate([corner, corner + uniform(0.3, 0.6, *shape, 2)], -1)


def detection():
    ids, scores = rng.integers(-1, 3, (2, 12, 1)), uniform(-0.1, 1, 2, 12, 1).round(1)  # rounding makes ties
    rows = np.concatenate([ids, scores, boxes(2, 12), normal(2, 12, 1)], -1).astype("float32")
    rows[0, 0, 2:6] = rows[0, 0, [4, 5, 2, 3]]
    heads = [c.box_nms(x), c.box_nms(x, 0.3, 0.2, id_index=0), c.box_nms(x, 0.3, topk=5, id_index=0, background_id=1)]
    heads += [
        c.box_nms(x, 0.4, id_index=0, force_suppress=True, topk=50),
        c.box_nms(x, valid_thresh=2),
        c.box_nms(x, 1),
    ]
    heads += [c.box_nms(x, in_format="center"), c.box_nms(x, out_format="center"), c.box_nms(x, score_index=6)]
    heads += [
        c.box_nms(s.reshape(x, (-3, 0)), 0.6),
        c.box_nms(s.reshape(x, (0, 2, -1, 7)), topk=4),
        c.box_nms(x, topk=0),
    ]
    yield "box_nms", run(heads, x=rows)
    heads = [c.box_iou(x, y), c.box_iou(x, y, "center"), c.box_decode(x, y, 0.1, 0.1, 0.2, 0.2)]
    yield "boxes", run([*heads, c.box_decode(x, y, clip=0.5, format="corner")], x=boxes(2, 3), y=boxes(1, 3))
    heads = [c.MultiBoxPrior(x), c.MultiBoxPrior(x, (0.5, 0.9), (2, 1, 0.5), True, (0.3, 0.2), (0.4, 0.6))]
    yield "multibox_prior", run(heads, x=normal(1, 1, 2, 3))
    variants = [{}, {"threshold": 0.4, "nms_threshold": 0.3}, {"nms_topk": 4, "threshold": 0.3}, {"nms_threshold": 0}]
    variants += [{"force_suppress": True, "clip": False, "variances": (0.2, 0.1, 0.3, 0.1)}]
    heads = [c.MultiBoxDetection(s.softmax(x, axis=1), y, z, **variant) for variant in variants]
    yield "multibox_detection", run(heads, x=normal(2, 3, 9), y=normal(2, 36), z=boxes(1, 9))


def cases():
    for family in (convolutions, pooling, normalizations, recurrent, resampling, detection):
        yield from family()
