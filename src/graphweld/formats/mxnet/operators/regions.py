"""Pooling over regions of interest. A region is a row of batch index, x1, y1, x2, y2."""

import numpy as np

from graphweld.formats.mxnet.attributes import Attributes
from graphweld.formats.mxnet.operators.table import translates
from graphweld.formats.mxnet.tensor import Tensor
from graphweld.formats.mxnet.translation import Translation


def _parts(attributes: Attributes, x: Tensor, regions: Tensor) -> tuple[Tensor, Tensor, int, int]:
    x.expect_rank(4)
    regions.expect_shape(None, 5)
    height, width = attributes.integers("pooled_size")
    return regions.take(1, 1), regions.take(1, 4, 1), height, width


def _without_padding_rows(image: Tensor, pooled: Tensor) -> Tensor:
    """Detectors pad their regions with a batch index of -1, and those give zeros."""
    return (image > -1).unsqueeze(2, 3).where(pooled, 0)


@translates("ROIPooling", "_npx_roi_pooling")
def roi_pooling(translation: Translation, attributes: Attributes, x: Tensor, regions: Tensor) -> Tensor:
    image, corners, height, width = _parts(attributes, x, regions)
    regions, shape = (
        translation.concat([image.apply("Max", 0), corners], 1),
        [regions.shape[0], x.shape[1], height, width],
    )
    scale = attributes.number("spatial_scale")
    pooled = x.apply("MaxRoiPool", regions, pooled_shape=(height, width), spatial_scale=scale, shape=shape)
    return _without_padding_rows(image, pooled)


@translates("_contrib_ROIAlign")
def roi_align(translation: Translation, attributes: Attributes, x: Tensor, regions: Tensor) -> Tensor:
    image, corners, height, width = _parts(attributes, x, regions)
    pooled = x.apply(
        "RoiAlign",
        corners,
        image.apply("Max", 0).cast(np.int64).squeeze(1),
        output_height=height,
        output_width=width,
        sampling_ratio=max(attributes.integer("sample_ratio", -1), 0),
        spatial_scale=attributes.number("spatial_scale"),
        coordinate_transformation_mode="half_pixel" if attributes.flag("aligned") else "output_half_pixel",
    )
    if attributes.flag("position_sensitive"):  # each bin has channels of its own
        count, bins = regions.shape[0], height * width
        channels = translation.quotient(x.shape[1], bins, x)
        pooled = pooled.reshape([count, channels, bins * bins]).slice(2, None, None, bins + 1)
        pooled = pooled.reshape([count, channels, height, width])
    return _without_padding_rows(image, pooled)
