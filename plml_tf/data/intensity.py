"""The rules that turn deep samples and transparency into opaque 8-bit levels.

A 16-bit file does not say how many bits its camera used. Scaling each file by its own values would
erase differences in brightness, so one range is fitted to a whole dataset and stored in the export.
"""

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

SAMPLE_TYPES = ("uint16", "int32", "float32")
# This fraction of an image's samples at either end may be dead or hot pixels.
OUTLIER_FRACTION = 1e-4

# Data that spans less of a nominal range is stretched. A sample type's own range, which is what a
# viewer shows, needs less evidence than a guessed bit depth.
MIN_FRACTION_OF_TYPE_RANGE, _MIN_FRACTION_OF_GUESSED_RANGE = 0.25, 0.5
# (black, white, minimum fraction). The first that contains the data applies.
_NOMINAL_RANGES = (
    (0, 1, MIN_FRACTION_OF_TYPE_RANGE),
    *((0, 2**bits - 1, _MIN_FRACTION_OF_GUESSED_RANGE) for bits in (8, 10, 12, 14)),
    (0, 2**16 - 1, MIN_FRACTION_OF_TYPE_RANGE),
    (-(2**15), 2**15 - 1, MIN_FRACTION_OF_TYPE_RANGE),
)
# Other data keeps a fitted range if this much of its span is inside, and covers this much of it.
_MIN_OVERLAP, _MIN_COVERAGE = 0.5, 0.125
# An image that spans less of its range is reported as flattened.
_MIN_CONTRAST = 16 / 255

_WHITE, _GRAY = 255.0, 128.0
_MIN_LEVEL_OF_WHITE_CONTENT = 224


class IntensityRange(NamedTuple):
    """Samples of `sample_type` are black at `low` and white at `high`.

    Attributes:
        is_fixed: It is from `data.intensity_range`, and is never refitted.
    """

    sample_type: str
    low: float
    high: float
    is_fixed: bool = False


def find_range(ranges: Iterable[IntensityRange], sample_type: str) -> IntensityRange | None:
    return next((entry for entry in ranges if entry.sample_type == sample_type), None)


def measure_extent(samples: np.ndarray) -> IntensityRange:
    """Returns the minimum and maximum finite value of an image's `samples`, without outliers."""
    values = samples[np.isfinite(samples)]
    if not values.size:
        raise ValueError("it has no finite sample")
    rank = min(math.ceil(OUTLIER_FRACTION * values.size), (values.size - 1) // 2)
    ranks = [rank, values.size - 1 - rank]
    low, high = np.partition(values, ranks)[ranks].tolist()
    return IntensityRange(samples.dtype.name, low, high)


def fit_ranges(
    extents: Sequence[IntensityRange], previous: Sequence[IntensityRange] = ()
) -> tuple[IntensityRange, ...]:
    """Returns a range for each sample type of `extents` or `previous`.

    Args:
        extents: The `measure_extent` of each image of a dataset that has deep samples.
        previous: The ranges of a trained model. They stay unless the images are of another scale.
    """
    ranges = []
    for sample_type in SAMPLE_TYPES:
        fitted = find_range(previous, sample_type)
        if matching := [extent for extent in extents if extent.sample_type == sample_type]:
            low, high = (
                min(extent.low for extent in matching),
                max(extent.high for extent in matching),
            )
            if not (fitted and _is_suitable(fitted, low, high)):
                fitted = IntensityRange(sample_type, *_choose_limits(low, high))
        if fitted:
            ranges.append(fitted)
    return tuple(ranges)


def count_flattened(extents: Iterable[IntensityRange], ranges: Sequence[IntensityRange]) -> int:
    """Counts the non-constant images that have almost no contrast when scaled by `ranges`."""
    min_spans = {entry.sample_type: _MIN_CONTRAST * (entry.high - entry.low) for entry in ranges}
    return sum(0 < extent.high - extent.low < min_spans[extent.sample_type] for extent in extents)


def _is_suitable(fitted: IntensityRange, low: float, high: float) -> bool:
    overlap = min(high, fitted.high) - max(low, fitted.low)
    min_overlap = max(_MIN_OVERLAP * (high - low), _MIN_COVERAGE * (fitted.high - fitted.low))
    return fitted.is_fixed or overlap >= min_overlap


def _choose_limits(low: float, high: float) -> tuple[float, float]:
    for black, white, min_fraction in _NOMINAL_RANGES:
        if black <= low and high <= white:
            if high - low >= min_fraction * (white - black) or low == high:
                return float(black), float(white)
            break
    return low, high if high > low else low + max(abs(low), 1)


def scale_to_8_bits(samples: Any, limits: IntensityRange, ops: Any) -> Any:
    """Maps float32 `samples` to whole levels from 0 to 255. `ops` is `numpy` or `keras.ops`."""
    return ops.round(ops.clip((samples - limits.low) * (255 / (limits.high - limits.low)), 0, 255))


def choose_background(min_channel: Any, alpha: Any, ops: Any) -> Any:
    """Returns the level behind transparent pixels: white, or gray if the content is white itself.

    Args:
        min_channel: float32 `[height, width]`, the level of each pixel's darkest channel.
        alpha: `[height, width]`, on any scale.
        ops: `numpy` or `keras.ops`.
    """
    is_white = ops.sum(alpha * (min_channel - _MIN_LEVEL_OF_WHITE_CONTENT)) > 0
    return ops.where(is_white, _GRAY, _WHITE)
