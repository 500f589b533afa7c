import numpy as np
import pytest

import graphweld as gw
from tests.kernels.support import build, check
from tests.operators.oracle import normal

POOL = "y = MaxRoiPool<pooled_shape=[3, 7], spatial_scale=0.5>(x, regions)"
ALIGN = "y = RoiAlign<output_height=3, output_width=2, spatial_scale=0.5{}>(x, regions, owners)"
SIZES = [(1, 1, 1, 1), (2, 5, 4, 1), (3, 37, 13, 19)]


def feeds_for(body, shape, upright=40):
    """The regions are of all sizes. Some are inverted or lie outside, and some corners round from a half."""
    random = np.random.default_rng(shape)
    corners = random.uniform(-6, 2 * np.array(shape[:1:-1] * 2) + 6, (60, 4)).astype(np.float32)
    corners[:upright] = np.sort(corners[:upright].reshape(-1, 2, 2), 1).reshape(-1, 4)
    corners[::3] = corners[::3].round()
    owners = random.integers(0, shape[0], len(corners))
    if body == POOL:
        return {"x": normal(*shape), "regions": np.column_stack([owners, corners]).astype(np.float32)}
    return {"x": normal(*shape), "regions": corners, "owners": owners}


def test_the_largest_of_each_bin(isa):
    check(POOL, [feeds_for(POOL, shape) for shape in SIZES], kernel="region pool")


@pytest.mark.parametrize("mode", ["half_pixel", "output_half_pixel"])
@pytest.mark.parametrize("samples", [0, 2])
def test_the_mean_of_each_bin(isa, mode, samples):
    body = ALIGN.format(f', sampling_ratio={samples}, coordinate_transformation_mode="{mode}"')
    upright = 60 if (mode, samples) == ("half_pixel", 0) else 40  # ONNX Runtime refuses a negative number of samples
    check(body, [feeds_for(body, shape, upright) for shape in SIZES], kernel="region pool")


def test_a_nan_wins_and_a_vast_region_reads_nothing_outside():
    x = np.float32([[1, np.nan, 2], [-3, -1, -2]]).reshape(1, 2, 1, 3)
    feeds = {"x": x, "regions": np.float32([[0, -1e30, -1e30, 1e30, 1e30]])}
    result = gw.compile(build("y = MaxRoiPool<pooled_shape=[1, 1]>(x, regions)", feeds)).run(feeds)["y"]
    np.testing.assert_array_equal(result.ravel(), [np.nan, -1])


@pytest.mark.parametrize(
    ("body", "name", "place", "value", "message"),
    [
        *((POOL, "regions", (7, 0), value, "batch index") for value in (-1, 2, np.nan)),
        *((ALIGN.format(""), "owners", 7, value, "batch index") for value in (-1, 2)),
        *((body, "regions", (7, 2), np.nan, "not finite") for body in (POOL, ALIGN.format(""))),
        (ALIGN.format(""), "regions", (7, 2), 1e30, "too large"),
    ],
)
def test_bad_regions_are_refused(body, name, place, value, message):
    feeds = feeds_for(body, SIZES[1])
    feeds[name][place] = value
    with pytest.raises(gw.GraphweldError, match=message):
        gw.compile(build(body, feeds)).run(feeds)
