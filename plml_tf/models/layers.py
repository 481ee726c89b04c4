"""The layers of the backbones, initialized as in the papers' PyTorch code."""

import dataclasses
import functools
import math
from typing import Any, Self

import keras
import tensorflow as tf

from plml_tf.models.ops import normalization
from plml_tf.models.ops.convolution import convolve
from plml_tf.models.ops.pooling import max_pool, max_pool_for_second_order
from plml_tf.utils.sharding import draw_sharded

_MOMENTUM = 0.9

# The class decorator that lets `keras.saving.load_model` find a layer.
register_layer = keras.saving.register_keras_serializable(package="plml_tf")


@dataclasses.dataclass(frozen=True)
class Mode:
    """The options of one forward pass through a backbone. The default is inference in float32.

    Attributes:
        batch_statistics: Normalize with the batch's statistics instead of the running statistics.
        update_statistics: Update the running statistics from the batch's.
        across_replicas: The batch is sharded across the strategy's replicas.
        statistics_mask: Boolean `[n]`: the images that the batch statistics include. None
            includes all of them.
        dtype: The compute dtype of convolutions. Variables are always float32.
        gradient_dtype: The dtype that their derivatives may use. Set it only for a pass that
            training differentiates.
        dropout_key: The stateless random seed of dropout. None disables dropout.
        second_order: The gradient of this pass will be differentiated again.
    """

    batch_statistics: bool = False
    update_statistics: bool = False
    across_replicas: bool = False
    statistics_mask: tf.Tensor | None = None
    dtype: tf.DType = tf.float32
    gradient_dtype: tf.DType | None = None
    dropout_key: tf.Tensor | None = None
    second_order: bool = False

    @staticmethod
    def for_training(key: tf.Tensor, dtype: tf.DType) -> Mode:
        """Returns the mode of a first-order training pass, with dropout seeded by `key`."""
        return Mode(
            batch_statistics=True,
            update_statistics=True,
            dtype=dtype,
            gradient_dtype=dtype,
            dropout_key=key,
        )

    @property
    def is_distributed(self) -> bool:
        """Whether the batch is sharded across more than one replica."""
        return self.across_replicas and tf.distribute.get_strategy().num_replicas_in_sync > 1

    def uniform(self, batch_size: tf.Tensor, shape: list[int], key: tf.Tensor) -> tf.Tensor:
        """Draws uniform values `[batch_size, *shape]` for the images of this replica.

        An image's values do not depend on the number of replicas.
        """
        draw = functools.partial(tf.random.stateless_uniform, seed=key)
        if self.is_distributed:
            return draw_sharded(draw, [batch_size, *shape])
        return draw([batch_size, *shape])


INFERENCE = Mode()


def create_uniform_initializer(limit: float) -> keras.Initializer:
    """Returns an initializer that is uniform in [-limit, limit]."""
    return keras.initializers.RandomUniform(-limit, limit)


def build_dense(input_width: int, units: int, **options: Any) -> keras.layers.Dense:
    """Returns a built float32 dense layer with PyTorch's default initialization."""
    limit = 1 / math.sqrt(input_width)
    layer = keras.layers.Dense(
        units,
        kernel_initializer=create_uniform_initializer(limit),
        bias_initializer=create_uniform_initializer(limit),
        dtype="float32",
        **options,
    )
    layer.build((None, input_width))
    return layer


class ModeLayer(keras.layers.Layer):
    """A float32 layer that creates its variables in `__init__`.

    The training loop passes a `Mode` to `call`. Without one, Keras's `training` argument applies.
    Keras derives `get_config` from the constructor's arguments, if they are numbers, strings or
    sequences of those.

    Args:
        autocast: Cast floating-point inputs to float32. If False, their dtype is preserved.
        kwargs: The options of `keras.Layer`, such as `name` and `trainable`.
    """

    def __init__(self, autocast: bool = False, **kwargs: Any) -> None:
        kwargs.setdefault("dtype", "float32")
        super().__init__(autocast=autocast, **kwargs)
        if self.dtype_policy.name != "float32":
            raise ValueError(
                f"{type(self).__name__} supports only dtype='float32', and received "
                f"dtype={self.dtype_policy.name!r}. For bfloat16 convolutions, set `Mode.dtype`."
            )
        self.built = True

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        # Keras applies the constructor's `trainable=False` to a layer's own variables only.
        if not getattr(self, "trainable", True):
            for sublayer in keras.tree.flatten(value):
                if isinstance(sublayer, keras.Layer):
                    sublayer.trainable = False

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        """Creates the layer, also if its constructor does not take `keras.Layer`'s options."""
        arguments = {key: config[key] for key in config.keys() - {"dtype", "trainable"}}
        layer = cls(**arguments)
        if not config.get("trainable", True):
            layer.trainable = False
        return layer

    def resolve_mode(self, mode: Mode | None, training: bool | None) -> Mode:
        """Returns `mode` or, if it is None, the mode for Keras's `training` argument."""
        if mode is not None:
            return mode
        if not training:
            return INFERENCE
        # A `SeedGenerator` would add a variable, and shift the seeds of later initializers.
        key = tf.random.uniform([2], maxval=tf.int32.max, dtype=tf.int32)
        return Mode.for_training(key, tf.float32)


@register_layer
class BatchNorm(ModeLayer):
    """Batch normalization of `[n, height, width, channels]` with TensorFlow's fused kernel.

    Keras's layer is unfused, which makes a whole training step 1.6 times as slow on a CPU.
    """

    def __init__(self, channels: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        shape = (channels,)
        self.scale = self.add_weight(name="scale", shape=shape, initializer="ones")
        self.shift = self.add_weight(name="shift", shape=shape, initializer="zeros")
        statistic_options = {"shape": shape, "trainable": False, "aggregation": "mean"}
        self.mean = self.add_weight(name="mean", initializer="zeros", **statistic_options)
        self.variance = self.add_weight(name="variance", initializer="ones", **statistic_options)

    def compute_affine(self, mean: tf.Tensor, variance: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """Returns the factor and offset `[channels]` that normalize with `mean` and `variance`."""
        factor = self.scale * tf.math.rsqrt(variance + normalization.EPSILON)
        return factor, self.shift - mean * factor

    def resolve_mode(self, mode: Mode | None, training: bool | None) -> Mode:
        """Also selects the running statistics if `trainable` is False, as Keras's layer does."""
        mode = super().resolve_mode(mode, training)
        return mode if self.trainable else dataclasses.replace(mode, batch_statistics=False)

    def call(
        self, inputs: tf.Tensor, mode: Mode | None = None, training: bool | None = None
    ) -> tf.Tensor:
        mode = self.resolve_mode(mode, training)
        if not mode.batch_statistics:
            return self._normalize(inputs, self.mean, self.variance)
        if mode.is_distributed or mode.statistics_mask is not None:
            values = tf.cast(inputs, tf.float32)
            mean = _compute_batch_mean(tf.reduce_mean(values, [1, 2]), mode)
            variance = _compute_batch_mean(tf.reduce_mean(tf.square(values - mean), [1, 2]), mode)
            unbiased_variance = variance * _compute_bessel_correction(inputs, mode)
            self.update_running_statistics(mean, unbiased_variance, mode)
            return self._normalize(inputs, mean, variance)
        normalize = normalization.batch_normalize
        if mode.second_order:
            normalize = normalization.batch_normalize_for_second_order
        scale, shift = tf.convert_to_tensor(self.scale), tf.convert_to_tensor(self.shift)
        outputs, mean, unbiased_variance = normalize(inputs, scale, shift)
        self.update_running_statistics(mean, unbiased_variance, mode)
        return outputs

    def update_running_statistics(
        self, mean: tf.Tensor, unbiased_variance: tf.Tensor, mode: Mode
    ) -> None:
        """Updates the moving averages with a batch's statistics, if `mode.update_statistics`."""
        if mode.update_statistics:
            for variable, value in ((self.mean, mean), (self.variance, unbiased_variance)):
                variable.assign(_MOMENTUM * variable + (1 - _MOMENTUM) * value)

    def _normalize(self, inputs: tf.Tensor, mean: tf.Tensor, variance: tf.Tensor) -> tf.Tensor:
        factor, offset = self.compute_affine(mean, variance)
        return tf.cast(tf.cast(inputs, tf.float32) * factor + offset, inputs.dtype)


def _compute_batch_mean(per_image: tf.Tensor, mode: Mode) -> tf.Tensor:
    """Averages `[n, ...]` over the images in `mode.statistics_mask`, and across the replicas."""
    if mode.statistics_mask is None:
        mean = tf.reduce_mean(per_image, 0)
    else:
        weights = tf.cast(mode.statistics_mask, tf.float32)
        weights = tf.reshape(weights, [-1] + [1] * (per_image.shape.rank - 1))
        mean = tf.reduce_sum(weights * per_image, 0) / tf.reduce_sum(weights)
    if mode.is_distributed:
        return tf.distribute.get_replica_context().all_reduce("MEAN", mean)
    return mean


def _compute_bessel_correction(inputs: tf.Tensor, mode: Mode) -> tf.Tensor:
    """Returns n / (n - 1), where each channel's statistics are computed from n values."""
    shape = tf.cast(tf.shape(inputs), tf.float32)
    if mode.statistics_mask is None:
        image_count = shape[0]
    else:
        image_count = tf.reduce_sum(tf.cast(mode.statistics_mask, tf.float32))
    num_replicas = tf.distribute.get_strategy().num_replicas_in_sync if mode.is_distributed else 1
    value_count = num_replicas * image_count * shape[1] * shape[2]
    return value_count / tf.maximum(value_count - 1, 1)


@register_layer
class ConvBatchNorm(ModeLayer):
    """A 3x3 convolution without bias, batch normalization and optional 2x2 max pooling."""

    def __init__(
        self, input_channels: int, output_channels: int, use_pooling: bool = False, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.use_pooling = use_pooling
        self.kernel = self.add_weight(
            name="kernel",
            shape=(3, 3, input_channels, output_channels),
            initializer=create_uniform_initializer(1 / math.sqrt(9 * input_channels)),
        )
        self.norm = BatchNorm(output_channels)

    def call(
        self, inputs: tf.Tensor, mode: Mode | None = None, training: bool | None = None
    ) -> tf.Tensor:
        mode = self.norm.resolve_mode(mode, training)
        *_, input_channels, output_channels = self.kernel.shape
        pool = max_pool_for_second_order if mode.second_order else max_pool
        convolve_inputs = functools.partial(convolve, inputs, gradient_dtype=mode.gradient_dtype)
        if not mode.batch_statistics:
            mean, variance = self.norm.mean, self.norm.variance
        elif 9 * input_channels < output_channels:
            mean, variance = self._compute_moments_from_patches(inputs, mode)
            unbiased_variance = variance * _compute_bessel_correction(inputs, mode)
            self.norm.update_running_statistics(mean, unbiased_variance, mode)
        else:
            normalized = self.norm(convolve_inputs(self.kernel), mode=mode)
            return pool(normalized) if self.use_pooling else normalized
        # Statistics that are known before the convolution fold into its kernel and bias.
        factor, offset = self.norm.compute_affine(mean, variance)
        if not self.use_pooling:
            return convolve_inputs(self.kernel * factor, offset)
        pooled = pool(convolve_inputs(self.kernel * factor))
        return tf.nn.bias_add(pooled, tf.cast(offset, inputs.dtype))

    def _compute_moments_from_patches(
        self, inputs: tf.Tensor, mode: Mode
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """Returns the outputs' mean w'm and variance w'Cw, for patch mean m and covariance C.

        The first layer's patches are smaller than its outputs, which are the network's largest
        tensor, and they need no gradient.
        """
        products = _compute_batch_mean(_compute_patch_products(inputs), mode)
        patch_size = 9 * inputs.shape[-1]
        mean = products[patch_size, :patch_size]
        covariance = products[:patch_size, :patch_size] - mean[:, None] * mean
        # Explicit sums, because a GPU's matrix products round too coarsely for a variance.
        kernel = tf.reshape(self.kernel, [patch_size, -1])
        variance = tf.reduce_sum(kernel * tf.reduce_sum(covariance[..., None] * kernel, 1), 0)
        return tf.reduce_sum(mean[:, None] * kernel, 0), tf.nn.relu(variance)


def _compute_patch_products(inputs: tf.Tensor) -> tf.Tensor:
    """Returns each image's mean of p p', where p is a 3x3 patch, a one, and zero padding.

    Args:
        inputs: `[n, height, width, channels]`.

    Returns:
        `[n, size, size]`, where `size` is the smallest multiple of 8 above `9 * channels`.
    """
    _, height, width, channels = keras.ops.shape(inputs)
    patch_size = 9 * channels
    padded_size = 8 * (patch_size // 8 + 1)  # Fills whole vector registers.
    # A convolution copies patches ten times as fast as `tf.image.extract_patches`.
    copy_kernel = tf.reshape(tf.eye(patch_size, padded_size), [3, 3, channels, padded_size])
    bias = tf.one_hot(patch_size, padded_size)
    patches = convolve(tf.cast(inputs, tf.float32), copy_kernel, bias)
    patches = tf.reshape(patches, [-1, height * width, padded_size])
    return tf.matmul(patches, patches, transpose_a=True) / tf.cast(height * width, tf.float32)
