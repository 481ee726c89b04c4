"""The convolution of the backbones, which selects an algorithm and a gradient precision."""

import functools
from collections.abc import Callable

import tensorflow as tf

from plml_tf.models.ops import winograd

_Convolution = Callable[[tf.Tensor, tf.Tensor], tf.Tensor]


def convolve(
    inputs: tf.Tensor,
    kernel: tf.Tensor,
    bias: tf.Tensor | None = None,
    gradient_dtype: tf.DType | None = None,
) -> tf.Tensor:
    """Convolves with stride 1 and "SAME" padding, in the dtype of `inputs`.

    Args:
        inputs: `[n, height, width, input_channels]`.
        kernel: `[size, size, input_channels, output_channels]`.
        bias: `[output_channels]`.
        gradient_dtype: The dtype that derivatives may use. None, except in training.
    """
    padding = "SAME"
    if inputs.shape[1] is not None and inputs.shape[1] < kernel.shape[0]:
        # With implicit padding of such a small input, oneDNN's kernel gradient is 50 times slower.
        margin = kernel.shape[0] // 2
        inputs = tf.pad(inputs, [[0, 0], [margin, margin], [margin, margin], [0, 0]])
        padding = "VALID"
    kernel = tf.cast(kernel, inputs.dtype)
    convolve_directly = functools.partial(tf.nn.conv2d, strides=1, padding=padding)

    def convolve_in_gradient_dtype(*operands: tf.Tensor) -> tf.Tensor:
        rounded = [tf.cast(operand, gradient_dtype) for operand in operands]
        return tf.cast(convolve_directly(*rounded), inputs.dtype)

    convolution: _Convolution = convolve_directly
    is_training = gradient_dtype is not None
    if padding == "SAME" and winograd.should_use_winograd(inputs, kernel, is_training):
        convolution = winograd.convolve
        if inputs.dtype != tf.float32:
            # In bfloat16 its error is 1.5%, which a gradient tolerates but would flip many ReLUs.
            convolution = _override_gradient(winograd.convolve, convolve_directly)
    elif gradient_dtype not in (None, inputs.dtype):
        convolution = _override_gradient(convolve_in_gradient_dtype, convolve_directly)
    outputs = convolution(inputs, tf.convert_to_tensor(kernel))
    return outputs if bias is None else tf.nn.bias_add(outputs, tf.cast(bias, inputs.dtype))


def _override_gradient(
    gradient_convolution: _Convolution, forward_convolution: _Convolution
) -> _Convolution:
    """Returns `forward_convolution` with the derivatives of `gradient_convolution`.

    A SavedModel cannot serialize the result.
    """

    @tf.custom_gradient
    def forward(*operands: tf.Tensor) -> tuple[tf.Tensor, Callable[..., object]]:
        def backward(upstream: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
            with tf.GradientTape() as tape:
                tape.watch(operands)
                outputs = gradient_convolution(*operands)  # A graph prunes this forward pass.
            return tape.gradient(outputs, operands, upstream)

        return forward_convolution(*operands), backward

    return forward
