"""Weak and strong views of whole batches, each a pure function of the images and a key.

Images are uint8 `[n, size, size, 3]` and keys int32 `[2]`. XLA compiles every function here. In a
replica context the images are the replica's shard, and get the same views as in the whole batch.
"""

import dataclasses
import math

import tensorflow as tf

from plml_tf.data import color
from plml_tf.data.random_draws import draw_fractions, draw_integers, split_key
from plml_tf.utils.hardware import is_compiling

_CROP_PADDING = 4
_FEATURE_DROPOUT = 0.3
_CUTOUT_COLOR = (125, 123, 114)
# RandAugment's fourteen operations are indexed: color, then these, then the identity.
_ROTATE, _SHEAR_X, _SHEAR_Y, _TRANSLATE_X, _TRANSLATE_Y, _IDENTITY = (
    len(color.OPERATIONS) + offset for offset in range(6)
)


@dataclasses.dataclass(frozen=True)
class Augmenter:
    """Creates views. Its methods are named after the values of the setting `view`.

    Attributes:
        flip: Whether images may be mirrored.
        operations: The number of RandAugment operations per image.
        images_per_row: The number of consecutive images that stay on one replica, as an episode's.
    """

    flip: bool = True
    operations: int = 3
    images_per_row: int = 1

    def none(self, images: tf.Tensor, key: tf.Tensor) -> tf.Tensor:
        return images

    def plain(self, images: tf.Tensor, key: tf.Tensor) -> tf.Tensor:
        """Applies the random flip only."""
        return self._crop_and_flip(images, key, 0)

    def weak(self, images: tf.Tensor, key: tf.Tensor) -> tf.Tensor:
        """Applies a random crop of the reflect-padded image, and the random flip."""
        return self._crop_and_flip(images, key, _CROP_PADDING)

    def strong(self, images: tf.Tensor, key: tf.Tensor) -> tf.Tensor:
        """Applies RandAugment, the weak view, then Cutout."""
        choice_key, magnitude_key, weak_key, cutout_key = split_key(key, 4)
        shape = [images.shape[0], self.operations]
        choices = draw_integers(choice_key, shape, 0, _IDENTITY + 1, self.images_per_row)
        magnitudes = draw_fractions(magnitude_key, shape, self.images_per_row)
        views = self.weak(rand_augment(images, choices, magnitudes), weak_key)
        return apply_cutout(views, draw_fractions(cutout_key, [shape[0], 3], self.images_per_row))

    def _crop_and_flip(self, images: tf.Tensor, key: tf.Tensor, padding: int) -> tf.Tensor:
        count, size = images.shape[:2]
        shift_key, flip_key = split_key(key, 2)
        shifts = draw_integers(
            shift_key, [2, count, 1], -padding, padding + 1, self.images_per_row, image_axis=1
        )
        last_index = size - 1
        reflected = last_index - tf.abs(last_index - tf.abs(tf.range(size) + shifts))
        rows, columns = tf.unstack(reflected)
        if self.flip:
            is_mirrored = draw_fractions(flip_key, [count, 1], self.images_per_row) < 0.5
            columns = tf.where(is_mirrored, columns[:, ::-1], columns)
        rows += size * tf.range(count)[:, None]
        return tf.gather(tf.reshape(images, [-1, 3]), size * rows[:, :, None] + columns[:, None, :])


class FeatureAugmenter(Augmenter):
    """Applies dropout to a frozen backbone's features, which cannot be cropped or flipped."""

    plain = weak = Augmenter.none

    def strong(self, images: tf.Tensor, key: tf.Tensor) -> tf.Tensor:
        is_kept = draw_fractions(key, images.shape, self.images_per_row) >= _FEATURE_DROPOUT
        return tf.where(is_kept, images / (1 - _FEATURE_DROPOUT), 0.0)


def rand_augment(images: tf.Tensor, choices: tf.Tensor, magnitudes: tf.Tensor) -> tf.Tensor:
    """Applies the operations numbered in `choices` `[n, draws]`, at `magnitudes` on 0..1.

    Color operations run in the sampled order. The geometric ones follow as a single transform,
    so an image is resampled once.
    """
    count, size = images.shape[:2]
    recolored = tf.cast(images, tf.float32)
    transform = tf.eye(3, batch_shape=[count])
    for choice, magnitude in zip(
        tf.unstack(choices, axis=1), tf.unstack(magnitudes, axis=1), strict=True
    ):
        recolored = _recolor(recolored, choice, magnitude[:, None, None, None])
        transform = transform @ _build_inverse_transform(choice, 2 * magnitude - 1, size)
    return _warp(tf.cast(recolored + 0.5, tf.uint8), transform)


def apply_cutout(images: tf.Tensor, fractions: tf.Tensor) -> tf.Tensor:
    """Fills a square of up to half the side with gray, clipped to the image.

    Args:
        fractions: `[n, 3]` on 0..1: the center's row and column, and the square's side.
    """
    size = images.shape[1]
    draws = fractions[:, :, None] * size
    is_inside = tf.abs(tf.range(size, dtype=tf.float32) + 0.5 - draws[:, :2]) < draws[:, 2:] / 4
    # Whole rows of values are several times as fast to broadcast as three channels.
    is_covered = is_inside[:, 0, :, None] & tf.repeat(is_inside[:, 1], 3, axis=1)[:, None]
    gray = tf.broadcast_to(tf.constant(_CUTOUT_COLOR * size, tf.uint8), is_covered.shape)
    return tf.reshape(
        tf.where(is_covered, gray, tf.reshape(images, is_covered.shape)), images.shape
    )


def _recolor(images: tf.Tensor, choice: tf.Tensor, magnitude: tf.Tensor) -> tf.Tensor:
    """Applies to each image the color operation numbered in `choice` `[n]`, if it is one."""
    if is_compiling():
        # XLA needs static shapes, and fuses the operations with the selection.
        selected = images
        for index, operation in enumerate(color.OPERATIONS):
            is_selected = (choice == index)[:, None, None, None]
            selected = tf.where(is_selected, operation(images, magnitude), selected)
        return selected
    # Each operation runs on only the images that selected it; the last group has none.
    num_groups = len(color.OPERATIONS) + 1
    group = tf.minimum(choice, num_groups - 1)
    indices, partitions, magnitudes = (
        tf.dynamic_partition(values, group, num_groups)
        for values in (tf.range(images.shape[0]), images, magnitude)
    )
    for index, operation in enumerate(color.OPERATIONS):
        partitions[index] = operation(partitions[index], magnitudes[index])
    return tf.ensure_shape(tf.dynamic_stitch(indices, partitions), images.shape)


def _warp(images: tf.Tensor, transform: tf.Tensor) -> tf.Tensor:
    """Samples the nearest pixel at `transform` `[n, 3, 3]` of each coordinate; black outside."""
    count, size = images.shape[:2]
    coordinates = tf.range(size, dtype=tf.float32)

    def compute_source(axis: int) -> tf.Tensor:
        per_x, per_y, offset = tf.unstack(transform[:, axis, :, None], axis=1)
        source = (per_x * coordinates)[:, None] + (per_y * coordinates + offset + 0.5)[:, :, None]
        # Every coordinate outside the image maps to the one-pixel black border.
        return tf.cast(tf.clip_by_value(source + 1, 0, size + 1), tf.int32)

    side = size + 2
    padded = tf.pad(tf.reshape(images, [count, size, 3 * size]), [[0, 0], [1, 1], [3, 3]])
    rows = compute_source(1) + side * tf.range(count)[:, None, None]
    return tf.gather(tf.reshape(padded, [-1, 3]), side * rows + compute_source(0))


def _build_inverse_transform(
    choice: tf.Tensor, signed_magnitude: tf.Tensor, size: int
) -> tf.Tensor:
    """Returns affine maps `[n, 3, 3]` from output to input (x, y, 1), about the image center."""

    def select_amount(operation: int, limit: float) -> tf.Tensor:
        return tf.where(choice == operation, signed_magnitude * limit, 0.0)

    angle = select_amount(_ROTATE, math.radians(30))
    cos = tf.cos(angle)
    xy = select_amount(_SHEAR_X, 0.3) - tf.sin(angle)
    yx = select_amount(_SHEAR_Y, 0.3) + tf.sin(angle)
    center = (size - 1) / 2
    x_offset = center * (1 - cos - xy) + select_amount(_TRANSLATE_X, 0.3 * size)
    y_offset = center * (1 - cos - yx) + select_amount(_TRANSLATE_Y, 0.3 * size)
    zero = tf.zeros_like(cos)
    entries = [cos, xy, x_offset, yx, cos, y_offset, zero, zero, zero + 1]
    return tf.reshape(tf.stack(entries, axis=1), [-1, 3, 3])
