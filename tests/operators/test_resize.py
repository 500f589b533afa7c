import numpy as np
import pytest

from tests.operators.oracle import assert_agrees, floats, host, ints, normal, whole

X = normal(1, 2, 10, 7)
TRANSFORMATIONS = ["half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric"]
TARGETS = [
    (floats(1, 1, 2, 3), None),
    (floats(1, 1, 0.7, 1.6), None),
    (None, ints(1, 2, 4, 13)),
    (None, ints(1, 2, 15, 3)),
]
MODES = [{"nearest_mode": name} for name in ("round_prefer_floor", "round_prefer_ceil", "floor", "ceil")]
MODES += [{"mode": "linear"}, {"mode": "cubic"}, {"mode": "cubic", "exclude_outside": 1, "cubic_coeff_a": -0.5}]


@pytest.mark.parametrize("transformation", TRANSFORMATIONS)
@pytest.mark.parametrize("mode", MODES, ids=str)
def test_every_mode_agrees(transformation, mode):
    for target in TARGETS:
        assert_agrees("Resize", X, None, *target, coordinate_transformation_mode=transformation, **mode)


@pytest.mark.parametrize("mode", ["linear", "cubic"])
def test_antialiasing(mode):
    assert_agrees("Resize", X, None, None, ints(1, 2, 4, 3), mode=mode, antialias=1, exclude_outside=1)


@pytest.mark.parametrize("policy", ["not_larger", "not_smaller"])
def test_aspect_ratio(policy):
    assert_agrees("Resize", X, None, None, ints(6, 9), mode="linear", axes=[2, 3], keep_aspect_ratio_policy=policy)


def test_cropping_extrapolates():
    settings = {"coordinate_transformation_mode": "tf_crop_and_resize", "extrapolation_value": 9.0, "mode": "linear"}
    assert_agrees("Resize", X, floats(0, 0, -0.2, 0.3, 1, 1, 0.8, 1.4), None, ints(1, 2, 5, 6), **settings)


@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_old_opsets(mode):
    assert_agrees("Upsample", X, opset=7, mode=mode, scales=[1.0, 1.0, 2.0, 1.5])
    assert_agrees("Upsample", X, floats(1, 1, 2.5, 3), opset=9, mode=mode)
    assert_agrees("Resize", X, floats(1, 1, 0.6, 2), opset=10, mode=mode)
    assert_agrees("Resize", X, floats(), floats(), ints(1, 2, 5, 9), opset=11, mode=mode)


def test_a_tie_survives_rounding():
    settings = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "round_prefer_ceil"}
    assert host("Resize", np.arange(10), None, None, ints(12), **settings)[0][3] == 3


def test_nearest_keeps_the_type():
    assert_agrees("Resize", whole(np.uint8, 1, 2, 4, 4), None, floats(1, 1, 2, 2))


@pytest.mark.parametrize(
    ("controls", "message"),
    [
        ((), "either scales or sizes"),
        ((None, floats(2, 2)), "2 scales or sizes for 4 axes"),
        ((None, floats(1, 1, -1, 2)), "must be positive"),
        ((None, None, ints(1, 2, -3, 4)), "cannot be resized"),
    ],
)
def test_bad_targets_are_refused(controls, message):
    with pytest.raises(ValueError, match=message):
        host("Resize", X, *controls)
