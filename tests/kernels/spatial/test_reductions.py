import numpy as np
import pytest

from tests.kernels.spatial.support import Net, normal, whole


@pytest.mark.parametrize("shape", [(2, 70, 7, 7), (1, 19, 41, 33), (3, 5, 11), (1, 3, 4, 5, 6), (1, 600, 1, 1)])
@pytest.mark.parametrize("op_type", ["GlobalAveragePool", "GlobalMaxPool"])
@pytest.mark.parametrize("layout", ["input", "channels_last"])
def test_global_pools(op_type, shape, layout):
    net = Net()
    net.add(op_type, getattr(net, layout)(normal(*shape)))
    net.check("reduction")


@pytest.mark.parametrize("seed", range(24))
def test_any_axes_of_any_layout(seed):
    random, net = np.random.default_rng(seed), Net()
    rank = 2 + seed // 6
    shape = random.choice([1, 2, 5, 19, 37] if rank < 5 else [1, 3, 7], rank).tolist()
    x = net.add("Transpose", net.input(normal(*shape)), perm=random.permutation(rank).tolist())
    axes = random.permutation(rank)[: random.integers(1, rank + 1)] - rank * (seed % 2)
    op_type = ("ReduceMean", "ReduceSum", "ReduceMax", "ReduceMin", "ReduceL2", "ReduceSumSquare")[seed % 6]
    net.add(op_type, x, axes.astype(np.int64), keepdims=int(seed % 5 == 0))
    net.check("")


def test_a_long_mean_stays_precise():
    net, x = Net(), normal(1, 200_001, 5) + 100
    net.add("ReduceMean", net.input(x), np.array([1]), keepdims=0)
    net.check("reduction", x.mean(1, dtype=np.float64).astype(np.float32))


def test_a_slice_is_reduced_where_it_lies():
    net = Net()
    x = net.add("Slice", net.input(normal(3, 40, 31, 21)), *np.array([[1, 2], [39, 30], [1, 2], [1, 1]]))
    net.add("ReduceSum", x, np.array([1, 2]))
    net.check("reduction")


@pytest.mark.parametrize("layout", ["input", "channels_last"])
def test_conversions_join_a_global_pool(layout):
    net = Net()
    x = net.add("DequantizeLinear", getattr(net, layout)(whole(np.uint8, 2, 70, 7, 7)), np.float32(0.1), np.uint8(99))
    net.add("QuantizeLinear", net.add("GlobalAveragePool", x), np.float32(0.0371), np.uint8(3))
    net.check("reduction")


@pytest.mark.parametrize("shape", [(5, 49, 385), (3, 2048, 7, 7)])
def test_a_mean_of_rows_stores_one_byte_for_each(shape):
    net = Net()
    mean = net.add("GlobalAveragePool", net.input(np.ones(shape, np.float32)))
    net.add("QuantizeLinear", mean, np.float32(0.01), np.uint8(100))
    assert (net.run("reduction") == 200).all()
