"""Pillow's antialiased resize as two matrix products.

`tf.image.resize(antialias=True)` has no kernel in XLA, LiteRT or ONNX. The operations here do.
"""

import tensorflow as tf


def _evaluate_triangle(distance: tf.Tensor) -> tf.Tensor:
    return tf.maximum(1 - distance, 0.0)


def _evaluate_keys_cubic(distance: tf.Tensor) -> tf.Tensor:
    inner = (1.5 * distance - 2.5) * distance * distance + 1
    outer = ((-0.5 * distance + 2.5) * distance - 4) * distance + 2
    return tf.where(distance < 1, inner, tf.where(distance < 2, outer, 0.0))


_KERNELS = {"bilinear": _evaluate_triangle, "bicubic": _evaluate_keys_cubic}


def resize_images(
    images: tf.Tensor,
    size: int,
    method: str,
    box: tuple[tf.Tensor, tf.Tensor, tf.Tensor] | None = None,
) -> tf.Tensor:
    """Resizes `images` `[n, height, width, 3]` to `[n, size, size, 3]`, of the same dtype.

    uint8 images are rounded and clipped after each product, as in Pillow.

    Args:
        method: `bilinear` or `bicubic`.
        box: The float32 top `[n]`, left `[n]` and side `[]` of the square to sample in each image.
            The default is the whole frame.
    """
    top, left, side = box or (tf.zeros([1]), tf.zeros([1]), None)
    pixels = tf.cast(tf.transpose(images, [0, 3, 1, 2]), tf.float32)
    for start in (left, top):
        count, row_count, length = (tf.shape(pixels)[axis] for axis in (0, 2, 3))
        extent = tf.cast(length, tf.float32) if side is None else side
        weights = _compute_weights(length, start, extent, size, method)
        if box is None:  # One large product is faster than one per image.
            product = tf.reshape(pixels, [count * 3 * row_count, length]) @ weights[0]
        else:
            product = tf.reshape(pixels, [count, 3 * row_count, length]) @ weights
        if images.dtype == tf.uint8:
            product = tf.clip_by_value(tf.floor(product + 0.5), 0, 255)
        pixels = tf.transpose(tf.reshape(product, [count, 3, row_count, size]), [0, 1, 3, 2])
    resized = tf.cast(tf.transpose(pixels, [0, 2, 3, 1]), images.dtype)
    resized.set_shape([images.shape[0], size, size, 3])
    return resized


def _compute_weights(
    length: tf.Tensor, start: tf.Tensor, extent: tf.Tensor, size: int, method: str
) -> tf.Tensor:
    """Returns weights `[n, length, size]` that sample `extent` pixels from each `start` `[n]`."""
    scale = extent / size
    output_centers = start[:, None, None] + (tf.range(size, dtype=tf.float32) + 0.5) * scale
    input_centers = tf.cast(tf.range(length), tf.float32)[:, None] + 0.5
    # Widening the kernel by the reduction factor is what antialiases.
    weights = _KERNELS[method](tf.abs(input_centers - output_centers) / tf.maximum(scale, 1.0))
    return weights / tf.reduce_sum(weights, 1, keepdims=True)
