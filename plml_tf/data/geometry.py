"""The rule that turns an upright RGB image of any shape into square views.

The store applies it with Pillow (`data.decoding`) and the export with TensorFlow
(`serving.preprocessing`). Both resize with antialiasing, and stack the views on the channel axis.

    center_crop      The central square, as published benchmarks have it.
    full_frame       The whole image, stretched to a square.
    frame_and_crop   That frame, then an undistorted square that is centered on the image's detail.
                     A frozen backbone's embedding is a weighted mean of the two.

A square image has the same pixels in every view.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from plml_tf.data.intensity import IntensityRange

CENTER_CROP, FULL_FRAME, FRAME_AND_CROP = VIEWS = ("center_crop", "full_frame", "frame_and_crop")
# Detail is measured on a thumbnail of the frame, in which sensor noise has averaged out.
THUMBNAIL_SIZE = 32
# In squared gray levels. It keeps the crop of a featureless image at the center.
_MIN_DETAIL = 1.0


class ResizeSpec(NamedTuple):
    """Everything that determines the pixels of an image file.

    Attributes:
        size: The side of each view.
        method: `bilinear` or `bicubic`.
        views: One of `VIEWS`.
        legacy_decoding: Decode as formats 1 and 2 did.
        intensity_ranges: At most one for each sample type of more than 8 bits.
    """

    size: int
    method: str = "bilinear"
    views: str = CENTER_CROP
    legacy_decoding: bool = False
    intensity_ranges: tuple[IntensityRange, ...] = ()

    @property
    def shape(self) -> tuple[int, int, int]:
        """The shape of one image's stacked views."""
        return self.size, self.size, 6 if self.views == FRAME_AND_CROP else 3


def locate_central_square(
    height: Any, width: Any, minimum: Callable[[Any, Any], Any]
) -> tuple[Any, ...]:
    """Returns (top, left, side), for integers with `min` or for tensors with `tf.minimum`."""
    side = minimum(height, width)
    return (height - side) // 2, (width - side) // 2, side


def locate_detail_square(thumbnails: Any, height: Any, width: Any, ops: Any) -> tuple[Any, ...]:
    """Returns the fractional (top, left, side) of the crop of `frame_and_crop`.

    The square is centered on the centroid of the squared gradients, so it follows a subject to the
    edge of the frame. It moves continuously with the pixels, so rounding cannot make it jump.

    Args:
        thumbnails: float32 `[..., THUMBNAIL_SIZE, THUMBNAIL_SIZE, 3]`, of the whole frames.
        height, width: Of the original images, as floats.
        ops: `numpy` or `keras.ops`.
    """
    side = ops.minimum(height, width)
    positions = (ops.arange(THUMBNAIL_SIZE, dtype="float32") + 0.5) / THUMBNAIL_SIZE

    def locate_start(pixels: Any, length: Any) -> Any:
        # Only differences across the axis count, so the border of a plain margin has no weight.
        differences = pixels[..., 1:, :] - pixels[..., :-1, :]
        detail = ops.mean(differences * differences, axis=(-2, -1))
        weights = detail - ops.min(detail, axis=-1, keepdims=True) + _MIN_DETAIL
        centroid = ops.sum(weights * positions, axis=-1) / ops.sum(weights, axis=-1)
        return ops.minimum(ops.maximum(centroid * length - side / 2, 0.0), length - side)

    top = locate_start(thumbnails, height)
    return top, locate_start(ops.swapaxes(thumbnails, -3, -2), width), side
