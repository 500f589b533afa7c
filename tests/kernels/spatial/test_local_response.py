import pytest

from tests.kernels.spatial.support import Net, normal
from tests.operators.oracle import host


@pytest.mark.parametrize(
    ("shape", "attributes"),
    [
        ((2, 37, 5, 6), {"size": 5}),
        ((1, 96, 9, 9), {"size": 4, "alpha": 0.3, "beta": 0.6, "bias": 2.0}),
        ((3, 2, 7), {"size": 41, "alpha": 5.0}),
    ],
)
def test_matches_the_host(shape, attributes):
    net, x = Net(), normal(*shape) * 10
    net.add("LRN", net.input(x), **attributes)
    net.check("local response", host("LRN", x, **attributes)[0])
