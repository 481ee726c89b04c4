"""TensorFlow's fused batch normalization, with a faster second derivative for MAML."""

from collections.abc import Callable

import tensorflow as tf

EPSILON = 1e-5

_TensorTriple = tuple[tf.Tensor, tf.Tensor, tf.Tensor]
_WithGradient = tuple[_TensorTriple, Callable[..., tuple[tf.Tensor, ...]]]


def batch_normalize(inputs: tf.Tensor, scale: tf.Tensor, shift: tf.Tensor) -> _TensorTriple:
    """Normalizes `[n, height, width, channels]`. Returns `(outputs, mean, unbiased_variance)`."""
    return _run_fused_kernel(inputs, scale, shift)[:3]


@tf.custom_gradient
def batch_normalize_for_second_order(
    inputs: tf.Tensor, scale: tf.Tensor, shift: tf.Tensor
) -> _WithGradient:
    """Computes `batch_normalize`, with a second derivative in fewer passes than TensorFlow's.

    The returned statistics have no gradient. A SavedModel cannot serialize this function.

    With r = 1 / std and z = r (inputs - mean), the input gradient for an upstream gradient g is
    scale * P(g), where P(g) = r (g - mean(g) - z mean(g z)) is a symmetric linear map. The locals
    follow these symbols, and u is the upstream gradient of the input gradient.
    """
    outputs, mean, unbiased_variance, *reserve_spaces = _run_fused_kernel(inputs, scale, shift)
    value_count = tf.cast(tf.reduce_prod(tf.shape(inputs)[:3]), tf.float32)
    r = tf.math.rsqrt(unbiased_variance * (value_count - 1) / value_count + EPSILON)

    def project(g: tf.Tensor, factor: tf.Tensor) -> _TensorTriple:
        """Returns factor * P(g), sum(g z) and sum(g)."""
        spaces = {f"reserve_space_{i}": space for i, space in enumerate(reserve_spaces, 1)}
        return tf.raw_ops.FusedBatchNormGradV3(
            y_backprop=g, x=inputs, scale=factor, epsilon=EPSILON, **spaces
        )[:3]

    def add_affine_in_z(terms: list[tf.Tensor], slope: tf.Tensor, offset: tf.Tensor) -> tf.Tensor:
        """Returns sum(terms) + slope * z + offset."""
        return tf.nn.bias_add(tf.add_n([*terms, inputs * (slope * r)]), offset - slope * r * mean)

    @tf.custom_gradient
    def backward(g: tf.Tensor, inputs: tf.Tensor, scale: tf.Tensor) -> _WithGradient:
        input_gradient, gz_sum, g_sum = project(g, scale)

        def double_backward(
            u: tf.Tensor, scale_upstream: tf.Tensor, shift_upstream: tf.Tensor
        ) -> _TensorTriple:
            pu, uz_sum, u_sum = project(u, scale)
            ug_sum = tf.reduce_sum(u * g, [0, 1, 2])
            upg_sum = r * (ug_sum - (u_sum * g_sum + uz_sum * gz_sum) / value_count)
            pg = project(g, scale_upstream - scale * r * uz_sum / value_count)[0]
            g_gradient = add_affine_in_z([pu], scale_upstream, shift_upstream)
            input_terms = [pg, pu * (-r * gz_sum / value_count)]
            input_slope = -r * scale * upg_sum / value_count
            return g_gradient, add_affine_in_z(input_terms, input_slope, 0.0), upg_sum

        return (input_gradient, gz_sum, g_sum), double_backward

    return (outputs, mean, unbiased_variance), lambda g, *_: backward(g, inputs, scale)


def _run_fused_kernel(
    inputs: tf.Tensor, scale: tf.Tensor, shift: tf.Tensor
) -> tuple[tf.Tensor, ...]:
    empty = tf.zeros([0])
    return tf.raw_ops.FusedBatchNormV3(
        x=inputs, scale=scale, offset=shift, mean=empty, variance=empty, epsilon=EPSILON
    )
