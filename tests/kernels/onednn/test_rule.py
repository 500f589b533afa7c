import pytest

import graphweld as gw
from tests.kernels.support import assert_close, build
from tests.operators.oracle import normal
from tests.peer import run_peer

pytestmark = pytest.mark.usefixtures("onednn")


@pytest.mark.parametrize(
    ("call", "data", "weights", "tier"),
    [
        ("Conv", (1, 16, 50, 50), (16, 16, 3, 3), "onednn"),
        ("Conv", (1, 16, 9, 9, 9), (32, 16, 3, 3, 3), "onednn"),
        ("ConvTranspose<strides=[2,2]>", (1, 32, 24, 24), (32, 16, 4, 4), "onednn"),
        ("Conv<strides=[2,2]>", (1, 128, 17, 17), (64, 128, 3, 3), "generated"),
        ("Conv", (1, 16, 8, 8), (16, 16, 3, 3), "generated"),  # little work
        ("Conv", (1, 16, 50, 50), (48, 16, 3, 3), "generated"),  # many filters
        ("Conv", (1, 128, 12, 12), (64, 128, 3, 3), "generated"),  # Winograd
        ("Conv", (1, 128, 50, 50), (16, 128, 1, 1), "generated"),  # no window
        ("Conv", (1, 3, 120, 120), (16, 3, 3, 3), "generated"),  # an image
    ],
)
def test_the_default_tier(call, data, weights, tier):
    feeds = {"x": normal(*data)}
    model = build(f"y = {call}(x, w)", feeds, {"w": normal(*weights)})
    session = gw.compile(model, threads=2, shapes={"x": data}, disable=["paired_products"])
    assert [step.tier for step in session.placement()] == [tier]
    assert_close(session.run(feeds)["y"], run_peer(model, feeds)[0])


def test_an_image_of_open_size_stays_with_the_generated_kernels():
    model = build("y = Conv(x, w)", {"x": normal(1, 16, 50, 50)}, {"w": normal(16, 16, 3, 3)})
    assert [step.tier for step in gw.compile(model).placement()] == ["generated"]
