"""RandAugment's color operations, batched, with Pillow's semantics.

Each takes float32 images `[n, height, width, 3]` on 0..255 and magnitudes `[n, 1, 1, 1]` on 0..1.
"""

import tensorflow as tf


def apply_autocontrast(images: tf.Tensor, magnitudes: tf.Tensor) -> tf.Tensor:
    """Stretches each channel to the full range."""
    low = tf.reduce_min(images, [1, 2], keepdims=True)
    value_range = tf.reduce_max(images, [1, 2], keepdims=True) - low
    return tf.where(
        value_range > 0, (images - low) * tf.math.divide_no_nan(255.0, value_range), images
    )


def equalize_histogram(images: tf.Tensor, magnitudes: tf.Tensor) -> tf.Tensor:
    """Flattens each channel's histogram."""
    channel_count = 3 * tf.shape(images)[0]
    # Every channel of every image has its own 256 bins in one long histogram.
    bins = tf.cast(images + 0.5, tf.int32) + 256 * tf.reshape(
        tf.range(channel_count), [-1, 1, 1, 3]
    )
    counts = tf.math.unsorted_segment_sum(tf.ones_like(bins), bins, 256 * channel_count)
    counts = tf.reshape(counts, [-1, 256])
    darker_counts = tf.cumsum(counts, axis=1, exclusive=True)
    step = tf.reduce_max(darker_counts * tf.sign(counts), axis=1, keepdims=True) // 255
    lookup_table = tf.minimum((darker_counts + step // 2) // tf.maximum(step, 1), 255)
    lookup_table = tf.where(step > 0, lookup_table, tf.range(256))
    return tf.gather(tf.cast(tf.reshape(lookup_table, [-1]), tf.float32), bins)


def adjust_brightness(images: tf.Tensor, magnitudes: tf.Tensor) -> tf.Tensor:
    return _blend_images(images, 0.0, magnitudes)


def adjust_saturation(images: tf.Tensor, magnitudes: tf.Tensor) -> tf.Tensor:
    return _blend_images(images, _convert_to_gray(images), magnitudes)


def adjust_contrast(images: tf.Tensor, magnitudes: tf.Tensor) -> tf.Tensor:
    return _blend_images(
        images, tf.reduce_mean(_convert_to_gray(images), [1, 2], keepdims=True), magnitudes
    )


def adjust_sharpness(images: tf.Tensor, magnitudes: tf.Tensor) -> tf.Tensor:
    """Blends with a 3x3 blur of center weight 5/13. The border is unchanged."""
    columns = images[:, :-2] + images[:, 1:-1] + images[:, 2:]
    windows = columns[:, :, :-2] + columns[:, :, 1:-1] + columns[:, :, 2:]
    change = (windows - 9 * images[:, 1:-1, 1:-1]) / 13
    # Padding is several times as fast along whole rows as around three channels.
    rows = tf.reshape(change, [-1, change.shape[1], 3 * change.shape[2]])
    change = tf.reshape(tf.pad(rows, [[0, 0], [1, 1], [3, 3]]), tf.shape(images))
    return _blend_images(images, images + change, magnitudes)


def apply_posterize(images: tf.Tensor, magnitudes: tf.Tensor) -> tf.Tensor:
    """Keeps 4 to 7 bits."""
    level = 2.0 ** (4 - tf.floor(4 * magnitudes))
    return tf.floor(images / level) * level


def apply_solarize(images: tf.Tensor, magnitudes: tf.Tensor) -> tf.Tensor:
    """Inverts the values at or above a threshold of 0 to 256."""
    return tf.where(images < 256 * magnitudes, images, 255 - images)


def _convert_to_gray(images: tf.Tensor) -> tf.Tensor:
    return 0.299 * images[..., :1] + 0.587 * images[..., 1:2] + 0.114 * images[..., 2:]


def _blend_images(
    images: tf.Tensor, reference: tf.Tensor | float, magnitudes: tf.Tensor
) -> tf.Tensor:
    factor = 0.05 + 0.9 * magnitudes
    return factor * images + (1 - factor) * reference


OPERATIONS = (
    apply_autocontrast,
    equalize_histogram,
    adjust_brightness,
    adjust_saturation,
    adjust_contrast,
    adjust_sharpness,
    apply_posterize,
    apply_solarize,
)
