"""Runs plml_tf.main with one of three convolution algorithms for wide layers, on any CPU.

    python -m benchmarks.accuracy.winograd KIND --config=... --config.precision=float32 ...

KIND is `direct`, `winograd`, or `rounded`: Winograd with bfloat16 gradients for layers of at least
256 channels, as on a CPU that supports bfloat16.
"""

import sys

import tensorflow as tf

from plml_tf import main
from plml_tf.models.ops import convolution, winograd

convolve_exactly = winograd.convolve


def convolve_in_bfloat16(*operands):
    return tf.cast(
        convolve_exactly(*(tf.cast(operand, tf.bfloat16) for operand in operands)), tf.float32
    )


def convolve_with_rounded_gradients(inputs, kernel):
    is_wide = kernel.shape[3] >= 256
    return (
        convolution._override_gradient(convolve_in_bfloat16, convolve_exactly)
        if is_wide
        else convolve_exactly
    )(inputs, kernel)


if __name__ == "__main__":
    kinds = {
        "direct": lambda inputs, kernel: tf.nn.conv2d(inputs, kernel, 1, "SAME"),
        "winograd": convolve_exactly,
        "rounded": convolve_with_rounded_gradients,
    }
    winograd.convolve = kinds[sys.argv.pop(1)]
    sys.exit(main.main(sys.argv))
