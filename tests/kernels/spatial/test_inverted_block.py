import pytest

from tests.kernels.spatial.support import Net, normal


def block(shape, wide, kernel=3, expands=True, residual=False, **attributes):
    net, narrow = Net(), shape[1]
    x = y = net.input(normal(*shape))
    if expands:
        y = net.add("Relu", net.add("Conv", y, normal(wide, narrow, 1, 1), normal(wide)))
    attributes.setdefault("pads", [kernel // 2] * 4)
    y = net.add("Conv", y, normal(wide, 1, kernel, kernel), normal(wide, seed=1), group=wide, **attributes)
    y = net.add("Conv", net.add("Relu", y), normal(narrow, wide, 1, 1), normal(narrow))
    if residual:
        net.add("Add", y, x)
    return net


@pytest.mark.parametrize(
    "settings",
    [
        {"shape": (1, 24, 57, 55), "wide": 148, "residual": True},
        {"shape": (3, 24, 41, 90), "wide": 148, "strides": [2, 2]},
        {"shape": (2, 24, 45, 120), "wide": 148, "dilations": [4, 1], "pads": [11, 0, 13, 2]},
        {"shape": (1, 24, 50, 400), "wide": 148, "strides": [5, 1]},
        {"shape": (2, 24, 30, 19), "wide": 24, "expands": False},
        {"shape": (2, 24, 30, 31), "wide": 192, "residual": True},  # its pixels are padded
        {"shape": (2, 64, 30, 19), "wide": 64, "expands": False},
        {"shape": (1, 3, 1, 2), "wide": 6, "kernel": 5},
    ],
)
@pytest.mark.parametrize("threads", [1, 3])
def test_bands_match_the_three_convolutions(settings, threads):
    block(**settings).check("inverted block in bands", threads=threads)


def test_large_weights_run_in_turn():
    block((1, 160, 4, 5), 480, residual=True).check("inverted block in turn")


def test_many_threads_on_few_lines():
    block((1, 24, 5, 300), 148, kernel=5).check("inverted block", threads=4)
