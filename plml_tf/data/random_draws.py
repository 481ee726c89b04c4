"""Stateless random numbers that are equal with and without XLA, and on any number of replicas."""

import functools
from collections.abc import Sequence

import tensorflow as tf

from plml_tf.utils.sharding import draw_sharded

# The default algorithm depends on the compiler and the device.
_ALGORITHM = "philox"
_MANTISSA_RANGE = 2**23


def split_key(key: tf.Tensor, count: int) -> list[tf.Tensor]:
    """Derives `count` independent int32 `[2]` keys from `key`."""
    return tf.unstack(tf.random.split(key, count, alg=_ALGORITHM))


def draw_integers(
    key: tf.Tensor,
    shape: Sequence[int],
    low: int,
    high: int,
    images_per_row: int = 1,
    image_axis: int = 0,
) -> tf.Tensor:
    """Draws int32 values in [`low`, `high`) for this replica's shard, as `draw_sharded` does."""
    draw = functools.partial(
        tf.random.stateless_uniform,
        seed=key,
        minval=low,
        maxval=high,
        dtype=tf.int32,
        alg=_ALGORITHM,
    )
    return draw_sharded(draw, shape, images_per_row, image_axis)


def draw_fractions(key: tf.Tensor, shape: Sequence[int], images_per_row: int = 1) -> tf.Tensor:
    """Draws float32 values in [0, 1), sharded as in `draw_integers`."""
    # XLA and TensorFlow's kernels build a float from different bits of the same random word.
    mantissas = draw_integers(key, shape, 0, _MANTISSA_RANGE, images_per_row)
    return tf.cast(mantissas, tf.float32) / _MANTISSA_RANGE
