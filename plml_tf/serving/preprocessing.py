"""The resizing of `data.geometry` in TensorFlow, so that a SavedModel takes images of any size."""

from collections.abc import Mapping
from typing import Any

import keras
import tensorflow as tf

from plml_tf.data import geometry
from plml_tf.data.geometry import ResizeSpec
from plml_tf.data.resampling import resize_images

IMAGES_SPEC = tf.TensorSpec([None, None, None, 3], tf.uint8, "images")

_VIEWS_SUFFIX = "_from_views"


def compute_views(images: tf.Tensor, resize_spec: ResizeSpec) -> tf.Tensor:
    """Returns the views, uint8 `[n, *resize_spec.shape]`, of `images` `[n, height, width, 3]`."""
    images = tf.convert_to_tensor(images)
    height, width = tf.shape(images)[1], tf.shape(images)[2]
    if resize_spec.views == geometry.CENTER_CROP:
        top, left, side = geometry.locate_central_square(height, width, tf.minimum)
        images = images[:, top : top + side, left : left + side]
    frames = resize_images(images, resize_spec.size, resize_spec.method)
    if resize_spec.views != geometry.FRAME_AND_CROP:
        return frames
    thumbnails = tf.cast(resize_images(frames, geometry.THUMBNAIL_SIZE, "bilinear"), tf.float32)
    lengths = tf.cast(height, tf.float32), tf.cast(width, tf.float32)
    square = geometry.locate_detail_square(thumbnails, *lengths, keras.ops)
    crops = resize_images(images, resize_spec.size, resize_spec.method, square)
    # A square image's views must be bitwise equal, or both would be embedded. LiteRT cannot
    # select among uint8 values.
    crops = tf.where(height == width, tf.cast(frames, tf.float32), tf.cast(crops, tf.float32))
    return tf.concat([frames, tf.cast(crops, tf.uint8)], -1)


def get_views_spec(resize_spec: ResizeSpec) -> tf.TensorSpec:
    return tf.TensorSpec([None, *resize_spec.shape], tf.uint8, "images")


def get_view_signature_name(name: str, resize_spec: ResizeSpec) -> str | None:
    """Returns the name of the signature that takes views in place of the images of `name`.

    There is none for a single view, which is an image that resize_spec does not change.
    """
    return name + _VIEWS_SUFFIX if resize_spec.views == geometry.FRAME_AND_CROP else None


def select_view_signatures(signatures: Mapping[str, Any]) -> dict[str, Any]:
    """Returns `signatures`, with each replaced by its variant that takes views, if it has one."""
    return {name: signatures.get(name + _VIEWS_SUFFIX, signatures[name]) for name in signatures}
