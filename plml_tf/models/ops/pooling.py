"""Max pooling with a fast and exact second derivative for MAML."""

import itertools
from collections.abc import Callable

import tensorflow as tf

from plml_tf.utils.hardware import is_compiling

_WINDOW = {"ksize": [1, 2, 2, 1], "strides": [1, 2, 2, 1], "padding": "VALID"}

_WithGradient = tuple[tf.Tensor, Callable[[tf.Tensor], tf.Tensor]]


def max_pool(inputs: tf.Tensor) -> tf.Tensor:
    """Applies 2x2 max pooling with stride 2 to `[n, height, width, channels]`."""
    return tf.raw_ops.MaxPool(input=inputs, **_WINDOW)


@tf.custom_gradient
def max_pool_for_second_order(inputs: tf.Tensor) -> _WithGradient:
    """Computes `max_pool`, with a custom second derivative.

    TensorFlow's is slow on a CPU, and compares at 16 bits under XLA. A SavedModel cannot serialize
    this function.
    """
    outputs = max_pool(inputs)

    def scatter_to_maxima(values: tf.Tensor) -> tf.Tensor:
        return tf.raw_ops.MaxPoolGrad(
            orig_input=inputs, orig_output=outputs, grad=values, **_WINDOW
        )

    @tf.custom_gradient
    def backward(upstream: tf.Tensor) -> _WithGradient:
        def gather_from_maxima(values: tf.Tensor) -> tf.Tensor:
            # The factor 4 turns the average over a window into a sum.
            mask = scatter_to_maxima(tf.fill(tf.shape(outputs), tf.cast(4, inputs.dtype)))
            return tf.nn.avg_pool2d(values * mask, 2, 2, "VALID")

        return scatter_to_maxima(upstream), gather_from_maxima

    return outputs, backward


def overlapping_max_pool(inputs: tf.Tensor, second_order: bool) -> tf.Tensor:
    """Applies 3x3 max pooling with stride 2 and PyTorch's padding, which differs from "SAME"."""
    padded = tf.pad(inputs, [[0, 0], [1, 1], [1, 1], [0, 0]], constant_values=inputs.dtype.min)
    if not second_order or not is_compiling():
        return tf.nn.max_pool2d(padded, 3, 2, "VALID")
    # XLA's second derivative compares at 16 bits, and so often selects the wrong pixel.
    height, width = inputs.shape[1:3]
    maxima, *candidates = (
        padded[:, top : top + height : 2, left : left + width : 2]
        for top, left in itertools.product(range(3), repeat=2)
    )
    for candidate in candidates:
        maxima = tf.where(candidate > maxima, candidate, maxima)
    return maxima
