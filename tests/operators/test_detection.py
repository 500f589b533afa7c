import numpy as np
import pytest

from tests.operators.oracle import assert_agrees, floats, host, ints, normal

BOXES = floats(1, 2, 14, 11, -6, -3, 9, 30, 5, 5, 5.2, 5.1, 12, 3, 40, 9).reshape(4, 4)


@pytest.mark.parametrize("centered", [0, 1])
@pytest.mark.parametrize("limits", [(ints(1000), floats(0.3)), (ints(7), floats(0.5), floats(1.5)), (ints(0),), ()])
def test_suppression_agrees_across_blocks_and_ties(centered, limits):
    boxes = normal(2, 400, 4)
    scores = normal(2, 3, 400).round(1)
    assert_agrees("NonMaxSuppression", np.abs(boxes) if centered else boxes, scores, *limits, center_point_box=centered)


def test_many_survivors():
    corners = 3 * normal(1, 2000, 2)
    boxes = np.concatenate([corners, corners + 1], 2)
    assert len(host("NonMaxSuppression", boxes, normal(1, 1, 2000), ints(9999), floats(0.6))[0]) > 600
    assert_agrees("NonMaxSuppression", boxes, normal(1, 1, 2000), ints(9999), floats(0.6))


def test_boxes_without_area_hide_nothing():
    assert_agrees("NonMaxSuppression", np.ones((1, 3, 4), np.float32), normal(1, 1, 3), ints(5), floats(0))


def test_no_boxes():
    assert host("NonMaxSuppression", normal(1, 0, 4), normal(1, 2, 0), ints(5))[0].shape == (0, 3)


@pytest.mark.parametrize("mode", ["avg", "max"])
@pytest.mark.parametrize("ratio", [0, 2])
@pytest.mark.parametrize("version", [{"opset": 10}, {}, {"coordinate_transformation_mode": "output_half_pixel"}])
def test_roi_align(mode, ratio, version):
    settings = {"output_height": 3, "output_width": 2, "spatial_scale": 0.5, "sampling_ratio": ratio, "mode": mode}
    assert_agrees("RoiAlign", normal(2, 3, 9, 12), BOXES, ints(0, 1, 1, 0), **settings, **version)


def test_max_roi_pool():
    regions = np.column_stack([floats(0, 1, 1, 0), BOXES])
    assert_agrees("MaxRoiPool", normal(2, 3, 9, 12), regions, pooled_shape=[3, 2], spatial_scale=0.5)


def test_bad_regions_are_refused():
    with pytest.raises(IndexError, match="batch index"):
        host("RoiAlign", normal(2, 3, 9, 12), BOXES, ints(0, 1, 2, 0))
    with pytest.raises(ValueError, match="too large"):
        host("RoiAlign", normal(2, 3, 9, 12), BOXES * 1e12, ints(0, 1, 1, 0))
