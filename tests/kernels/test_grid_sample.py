import numpy as np
import pytest

import graphweld as gw
from tests.kernels.support import build, check
from tests.operators.oracle import normal


@pytest.mark.parametrize(("padding", "aligned"), [("zeros", 0), ("zeros", 1), ("border", 0), ("border", 1)])
def test_points_inside_and_outside_the_image(isa, padding, aligned):
    sizes = [(1, 1, 1, 1), (2, 5, 4, 1), (3, 37, 6, 9)]
    feeds = [{"x": normal(*shape), "grid": normal(shape[0], 30, 11, 2)} for shape in sizes]
    body = f'y = GridSample<padding_mode="{padding}", align_corners={aligned}>(x, grid)'
    check(body, feeds, kernel="grid sample")


def test_positions_that_are_not_finite_read_nothing_outside():
    grid = np.float32([[np.inf, 0], [0, -np.inf], [1e30, -1e30], [np.nan, 0]]).reshape(1, 1, 4, 2)
    feeds = {"x": normal(1, 1, 3, 3), "grid": grid}
    result = gw.compile(build("y = GridSample(x, grid)", feeds)).run(feeds)["y"]
    np.testing.assert_array_equal(result.ravel(), [0, 0, 0, np.nan])


@pytest.mark.parametrize("shape", [(2, 3, 3, 2), (1, 3, 3, 1)])
def test_a_grid_that_does_not_fit_is_refused(shape):
    feeds = {"x": normal(1, 1, 3, 3), "grid": normal(*shape)}
    with pytest.raises(gw.GraphweldError, match="does not fit"):
        gw.compile(build("y = GridSample(x, grid)", feeds)).run(feeds)
