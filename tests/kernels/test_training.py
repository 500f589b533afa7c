"""The kernels of a backward pass, against ONNX Runtime."""

import numpy as np
import pytest

import graphweld as gw
from tests.kernels.support import assert_close, build, kernels_of
from tests.operators.oracle import normal
from tests.peer import run_peer

pytestmark = pytest.mark.filterwarnings("error::graphweld.GraphweldWarning")


def check(body, kernel, constants=None, outputs=("y",), fixed_from=0, tolerance=1e-5, **feeds):
    model = build(body, feeds, constants, outputs, fixed_from=fixed_from)
    session = gw.compile(model, threads=2)
    assert any(name.startswith(kernel) for name in kernels_of(session)), session.placement()
    assert all(step.tier != "host" or step.kernel == "shape arithmetic" for step in session.placement())
    for got, right in zip(session.run(feeds).values(), run_peer(model, feeds), strict=True):
        assert_close(got, right, tolerance)


@pytest.mark.parametrize(
    ("attributes", "x", "w"),
    [
        ("pads=[1,0,2,1]", (2, 5, 6, 7), (5, 19, 3, 2)),
        ("pads=[4,0,0,3], dilations=[1,2]", (1, 3, 6, 5), (3, 4, 2, 3)),
        ("pads=[1,1,1,1]", (2, 32, 23, 26), (32, 48, 3, 3)),
        ("strides=[2,3], pads=[1,1,0,0], output_padding=[1,2]", (2, 9, 4, 3), (9, 11, 3, 3)),
        ("strides=[2], group=3", (2, 6, 5), (6, 5, 4)),
        ("group=4, pads=[1,1,1,1]", (2, 4, 5, 5), (4, 1, 3, 3)),
        ("group=19, pads=[4,0,1,5], dilations=[1,2]", (2, 19, 6, 22), (19, 1, 3, 2)),
        ("group=5, pads=[1,0,1,2]", (2, 20, 6, 9), (20, 4, 3, 3)),
        ("group=3, dilations=[2]", (2, 6, 9), (6, 2, 4)),
        ("group=21, strides=[2,3], pads=[1,0,0,1]", (2, 21, 4, 5), (21, 1, 3, 5)),
        ("pads=[0,1,0,1,0,0]", (1, 2, 3, 4, 3), (2, 3, 2, 2, 3)),
    ],
)
def test_a_transposed_convolution_with_run_time_weights(attributes, x, w):
    filters = w[1] * int(attributes.partition("group=")[2].partition(",")[0] or 1)
    body = f"y = ConvTranspose<{attributes}>(x, w, b)"
    check(body, "transposed convolution f32, run-time", x=normal(*x), w=normal(*w), b=normal(filters))


@pytest.mark.parametrize(
    ("attributes", "x", "kernel"),
    [
        ("pads=[1,1,1,1]", (2, 32, 9, 23), (3, 3)),
        ("strides=[2,2], pads=[2,0,1,2]", (3, 21, 11, 12), (5, 3)),
        ("dilations=[2]", (2, 3, 30), (4,)),
        ("strides=[1,1,2]", (2, 17, 4, 5, 9), (2, 2, 3)),
    ],
)
def test_a_depthwise_convolution_with_run_time_weights(attributes, x, kernel):
    body, channels = f"y = Conv<group={x[1]}, {attributes}>(x, w, b)", x[1]
    check(body, "convolution f32, run-time", x=normal(*x), w=normal(channels, 1, *kernel), b=normal(channels))


@pytest.mark.parametrize(("groups", "width"), [(3, 2), (5, 4), (4, 8), (2, 16), (3, 3)])
@pytest.mark.parametrize("kernel", [(3, 3), (1, 14)])
def test_narrow_groups_with_run_time_weights(groups, width, kernel):
    x, w = normal(2, groups * width, 7, 25), normal(groups * width, width, *kernel)
    check(f"y = Conv<group={groups}, pads=[1,1,0,2], strides=[1,2]>(x, w)", "convolution f32, run-time", x=x, w=w)


@pytest.mark.parametrize(
    ("attributes", "x", "window"),
    [
        ("dilations=[1,2,2]", (1, 37, 3, 15, 17), (3, 6, 7)),
        ("strides=[2,1]", (1, 3, 12, 9), (8, 8)),
        ("strides=[1]", (1, 64, 300), (297,)),
    ],
)
def test_a_depthwise_window_larger_than_the_result(attributes, x, window):
    body = f"y = Conv<group={x[1]}, {attributes}>(x, w)"
    check(body, "depthwise correlation", x=normal(*x), w=normal(x[1], 1, *window))


@pytest.mark.parametrize("op_type", ["SoftmaxCrossEntropyLoss", "NegativeLogLikelihoodLoss"])
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_a_loss(op_type, reduction):
    body, labels = f'y = {op_type}<reduction="{reduction}", ignore_index=-100>(x, at, w)', np.array([[0, -100], [4, 2]])
    check(body, "gather elements", x=normal(2, 5, 2), at=labels, w=np.abs(normal(5)))


@pytest.mark.parametrize("labels", [[[0, 1, 2]], [[0, 1]] * 3, [[0, 1, 5]] * 2])
def test_labels_that_do_not_fit_the_scores(labels):
    feeds = {"x": normal(2, 5, 3), "at": np.array(labels)}
    for fixed_from in (0, 99):
        with pytest.raises(gw.GraphweldError, match="'loss"):
            gw.compile(build("[loss] y = SoftmaxCrossEntropyLoss(x, at)", feeds, fixed_from=fixed_from)).run(feeds)


@pytest.mark.parametrize("outlier", [0, 1e6])
def test_winograd_with_run_time_weights(outlier):
    x, w = normal(3, 32, 19, 22), normal(80, 32, 3, 3)
    x[1, 3, 7, 9] += outlier
    model = build("y = Conv<pads=[1,0,1,2]>(x, w)", {"x": x, "w": w}, fixed_from=0)
    (right,) = run_peer(model, {"x": x, "w": w})
    tiled, direct = (gw.compile(model, disable=off).run({"x": x, "w": w})["y"] for off in ([], ["winograd"]))
    assert not np.array_equal(tiled, direct)
    for got in (tiled, direct):
        np.testing.assert_allclose(got, right, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("fixed_from", [0, 99])
@pytest.mark.parametrize(
    ("attributes", "x", "w"),
    [
        ("group=1", (19, 3, 16, 15), (13, 3, 14, 13)),
        ("dilations=[2,2]", (3, 2, 15, 15), (7, 2, 6, 6)),
        ("strides=[2,3]", (40, 2, 9, 9), (5, 2, 7, 6)),
        ("group=4", (1, 8, 30), (12, 2, 28)),
        ("group=2", (5, 2, 4, 4, 4), (2, 1, 3, 3, 4)),
    ],
)
def test_a_window_larger_than_the_result(attributes, x, w, fixed_from):
    check(f"y = Conv<{attributes}>(x, w)", "correlation", fixed_from=fixed_from, x=normal(*x), w=normal(*w))


@pytest.mark.parametrize(
    ("attributes", "shape"),
    [
        ("kernel_shape=[3,3], strides=[2,2], pads=[1,1,1,1]", (2, 19, 9, 8)),
        ("kernel_shape=[3], strides=[2], dilations=[2], ceil_mode=1", (2, 3, 12)),
        ("kernel_shape=[2,1,2]", (1, 1, 3, 2, 4)),
    ],
)
def test_a_max_pool_gives_the_first_of_its_peaks(attributes, shape):
    check(f"y, at = MaxPool<{attributes}>(x)", "pool with indices", outputs=("y", "at"), x=normal(*shape).round())


@pytest.mark.parametrize(("axis", "shape"), [(0, (7, 3, 2)), (1, (3, 9, 4)), (-1, (2, 2, 6))])
@pytest.mark.parametrize(("reduction", "index_type"), [("add", np.int64), ("none", np.int32)])
def test_scattered_elements(axis, shape, reduction, index_type):
    x = normal(3, 5, 4)
    at = np.random.default_rng(0).integers(-x.shape[axis], x.shape[axis], shape).astype(index_type)
    check(
        f'y = ScatterElements<axis={axis}, reduction="{reduction}">(x, at, u)', "scatter", x=x, at=at, u=normal(*shape)
    )


def test_a_scatter_waits_for_its_data():
    body = 'a = Softmax<axis=0>(x)  b = ScatterElements<reduction="add">(a, at, u)  y = ScatterElements(b, at, u)'
    check(body, "scatter", outputs=("y", "b"), x=normal(5, 4), at=np.array([[4, 0, 1, 1]]), u=normal(1, 4))


@pytest.mark.parametrize("index", [3, -4])
def test_an_index_out_of_range_is_not_scattered(index):
    feeds = {"x": normal(3), "at": np.array([0, index]), "u": normal(2)}
    with pytest.raises(gw.GraphweldError, match="out of range for an axis of size 3"):
        gw.compile(build("y = ScatterElements(x, at, u)", feeds)).run(feeds)


def test_a_pad_that_crops():
    check("y = Pad(x, pads)", "pad", {"pads": np.array([0, -2, 1, -1, 3, -4])}, x=normal(30, 40, 50))


@pytest.mark.parametrize("outputs", [("y",), ("y", "mean", "variance")])
def test_a_batch_norm_in_training_or_with_run_time_parameters(outputs):
    body = f"{', '.join(outputs)} = BatchNormalization<training_mode={int(len(outputs) > 1)}>(x, s, b, m, v)"
    vectors = dict(zip("sbmv", np.abs(normal(4, 5)), strict=True))
    check(body, "elementwise", outputs=outputs, x=normal(3, 5, 4, 6) + 20, **vectors)


@pytest.mark.parametrize("columns", [1, 16, 80, 83])
@pytest.mark.parametrize(("left", "right"), [(0, 0), (0, 1), (1, 0)])
def test_many_rows_by_a_run_time_matrix(columns, left, right):
    a, b = normal(*(300, 600)[:: 1 - 2 * left]), normal(*(600, columns)[:: 1 - 2 * right])
    check(f"y = Gemm<transA={left}, transB={right}>(a, b)", "matmul", a=a, b=b)


@pytest.mark.parametrize(("rows", "depth"), [(32, 256), (1, 1024), (11, 1030)])
@pytest.mark.parametrize("addend", [np.s_[0], np.s_[:, :1], np.s_[:]])
def test_few_rows_by_a_run_time_matrix(rows, depth, addend):
    feeds = {"a": normal(rows, depth), "b": normal(259, depth), "c": normal(rows, 259)[addend].copy()}
    check("p = Gemm<transB=1>(a, b, c)  q = Mul(p, k)  y = Relu(q)", "matmul", {"k": normal(259)}, **feeds)
