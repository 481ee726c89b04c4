"""The int8 weight quantization that LiteRT and ONNX files share."""

import numpy as np

# Smaller tensors stay float32. They add little to a file, and rounding MobileNetV3's costs about 10
# points of accuracy.
MIN_QUANTIZED_ELEMENTS = 2**15


def quantize_per_channel(weights: np.ndarray, channel_axis: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns int8 values and float32 scales `[channels]` whose products approximate `weights`."""
    other_axes = tuple(axis for axis in range(weights.ndim) if axis != channel_axis)
    scales = np.abs(weights).max(other_axes, keepdims=True) / 127
    scales[scales == 0] = 1
    return np.round(weights / scales).astype(np.int8), scales.ravel()
