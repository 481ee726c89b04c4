"""The `Backbone` interface, and the Conv4 and ResNet12 of the PLML paper."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import keras
import tensorflow as tf

from plml_tf.models.layers import (
    INFERENCE,
    BatchNorm,
    ConvBatchNorm,
    Mode,
    ModeLayer,
    create_uniform_initializer,
    register_layer,
)
from plml_tf.models.ops.convolution import convolve
from plml_tf.models.ops.pooling import overlapping_max_pool


class Backbone(ModeLayer):
    """Maps images to feature maps.

    A subclass sets `width`, creates its variables in `__init__`, and implements `feature_maps`.

    Attributes:
        width: The number of output channels.
    """

    width: int

    def feature_maps(self, images: tf.Tensor, mode: Mode) -> tf.Tensor:
        """Computes the feature maps `[n, rows, columns, width]`.

        Args:
            images: `[n, size, size, 3]` in [-1, 1], with dtype `mode.dtype`.
            mode: The options of this pass, to forward to the sublayers.
        """
        raise NotImplementedError

    def pool(self, feature_maps: tf.Tensor, mode: Mode) -> tf.Tensor:
        """Reduces float32 feature maps to embeddings `[n, width]`."""
        return tf.reduce_mean(feature_maps, [1, 2])

    def call(
        self,
        images: tf.Tensor,
        mode: Mode | None = None,
        training: bool | None = None,
        pooled: bool = False,
    ) -> tf.Tensor:
        """Maps images in [0, 255] to float32 feature maps or, if `pooled`, to embeddings."""
        mode = self.resolve_mode(mode, training)
        feature_maps = self.apply_to_inputs(images, mode)
        return self.pool(feature_maps, mode) if pooled else feature_maps

    def compute_output_spec(
        self, images: keras.KerasTensor, *args: Any, pooled: bool = False, **kwargs: Any
    ) -> keras.KerasTensor:
        if pooled:  # This shape needs no trace, and therefore no static image size.
            return keras.KerasTensor((images.shape[0], self.width))
        return super().compute_output_spec(images, *args, **kwargs)

    def apply_to_inputs(self, images: tf.Tensor, mode: Mode) -> tf.Tensor:
        """Computes float32 `feature_maps` from unscaled inputs: images in [0, 255]."""
        return _apply_to_pixels(lambda scaled: [self.feature_maps(scaled, mode)], images, mode)[0]

    def record_output_shapes(self, images: keras.KerasTensor) -> None:
        """Calls the sublayers on symbolic `images`, so that `summary` shows their shapes."""

    def compute_last_feature_maps(self, images: tf.Tensor) -> list[tf.Tensor]:
        """Returns the feature maps of the last layers, earliest first, in inference mode."""
        return [self(images)]

    def embed(
        self, images: tf.Tensor, mode: Mode | None = None, training: bool | None = None
    ) -> tf.Tensor:
        """Maps images in [0, 255] to pooled float32 embeddings `[n, width]`."""
        if training is None:  # An explicit None would hide the value in Keras's call context.
            return self(images, mode=mode, pooled=True)
        return self(images, mode=mode, training=training, pooled=True)

    def embed_flattened(self, images: tf.Tensor, mode: Mode | None = None) -> tf.Tensor:
        """Maps images in [0, 255] to flattened feature maps `[n, rows * columns * width]`."""
        feature_maps = self(images, mode=mode)
        return keras.ops.reshape(feature_maps, (-1, math.prod(feature_maps.shape[1:])))

    def compute_map_shape(self, image_size: int) -> tuple[int, ...]:
        """Returns `(rows, columns, width)` of the feature map of one square image."""
        return tuple(self(tf.zeros([2, image_size, image_size, 3])).shape[1:])


def _apply_to_pixels(
    function: Callable[[tf.Tensor], list[tf.Tensor]], images: tf.Tensor, mode: Mode
) -> list[tf.Tensor]:
    """Calls `function` on `images` scaled to [-1, 1], and casts its outputs to float32."""
    scaled = tf.cast(tf.cast(images, tf.float32) / 127.5 - 1, mode.dtype)
    if mode.batch_statistics:
        return [tf.cast(outputs, tf.float32) for outputs in function(scaled)]
    # oneDNN's convolution is hundreds of times slower for a batch of 1, and fails for a batch of
    # 0, so the batch is zero-padded to 2.
    batch_size = tf.shape(images)[0]
    padded = tf.pad(scaled, [[0, tf.maximum(2 - batch_size, 0)], [0, 0], [0, 0], [0, 0]])
    return [tf.cast(outputs, tf.float32)[:batch_size] for outputs in function(padded)]


class SequentialBackbone(Backbone):
    """Applies `blocks` in order, each followed by ReLU."""

    blocks: Sequence[ModeLayer]

    @property
    def layers(self) -> list[ModeLayer]:
        """The sublayers that `summary(expand_nested=True)` lists."""
        return list(self.blocks)

    def record_output_shapes(self, images: keras.KerasTensor) -> None:
        outputs = images
        for block in self.blocks:
            outputs = block(outputs)

    def feature_maps(self, images: tf.Tensor, mode: Mode) -> tf.Tensor:
        return self._compute_block_outputs(images, mode)[-1]

    def compute_last_feature_maps(self, images: tf.Tensor) -> list[tf.Tensor]:
        return _apply_to_pixels(
            lambda scaled: self._compute_block_outputs(scaled, INFERENCE)[-2:], images, INFERENCE
        )

    def _compute_block_outputs(self, images: tf.Tensor, mode: Mode) -> list[tf.Tensor]:
        """Returns `images`, followed by the output of each block."""
        outputs = [images]
        for block in self.blocks:
            # ReLU commutes with max pooling, and processes a quarter of the values after it.
            outputs.append(tf.nn.relu(block(outputs[-1], mode=mode)))
        return outputs


@register_layer
class Conv4(SequentialBackbone):
    """Four blocks of 3x3 convolution, batch normalization, ReLU and 2x2 max pooling."""

    width = 64

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.blocks = [
            ConvBatchNorm(input_channels, self.width, use_pooling=True)
            for input_channels in (3, self.width, self.width, self.width)
        ]


@register_layer
class ResidualBlock(ModeLayer):
    """Three `ConvBatchNorm` layers plus a 1x1 shortcut, then 3x3 max pooling with stride 2.

    Args:
        dropout: The rate of spatial dropout after the first two convolutions.
        dropout_seed: Their masks depend on `Mode.dropout_key`, and on `dropout_seed` and
            `dropout_seed + 1` respectively. No other block of a backbone may use those two values.
    """

    def __init__(
        self,
        input_channels: int,
        output_channels: int,
        dropout: float,
        dropout_seed: int,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.dropout = dropout
        self.dropout_seed = dropout_seed
        self.convolutions = [
            ConvBatchNorm(channels, output_channels)
            for channels in (input_channels, output_channels, output_channels)
        ]
        limit = 1 / math.sqrt(input_channels)
        self.shortcut_kernel = self.add_weight(
            name="shortcut_kernel",
            shape=(1, 1, input_channels, output_channels),
            initializer=create_uniform_initializer(limit),
        )
        self.shortcut_bias = self.add_weight(
            name="shortcut_bias",
            shape=(output_channels,),
            initializer=create_uniform_initializer(limit),
        )

    def call(
        self, inputs: tf.Tensor, mode: Mode | None = None, training: bool | None = None
    ) -> tf.Tensor:
        mode = self.resolve_mode(mode, training)
        branch = inputs
        for index, convolution in enumerate(self.convolutions[:2]):
            branch = self._drop_channels(tf.nn.relu(convolution(branch, mode=mode)), mode, index)
        outputs = self.convolutions[2](branch, mode=mode)
        outputs += convolve(inputs, self.shortcut_kernel, gradient_dtype=mode.gradient_dtype)
        pooled = overlapping_max_pool(outputs, mode.second_order)
        # The bias follows the pooling. Directly after the convolution, oneDNN would fuse their
        # gradients, which sometimes creates a cycle in a second-order graph.
        return tf.nn.bias_add(pooled, tf.cast(self.shortcut_bias, inputs.dtype))

    def _drop_channels(self, inputs: tf.Tensor, mode: Mode, index: int) -> tf.Tensor:
        """Applies spatial dropout to the outputs of the convolution at `index`."""
        if mode.dropout_key is None or not self.dropout:
            return inputs
        channels = inputs.shape[-1]
        key = tf.random.fold_in(mode.dropout_key, self.dropout_seed + index)
        keep_mask = mode.uniform(tf.shape(inputs)[0], [1, 1, channels], key) >= self.dropout
        return inputs * (tf.cast(keep_mask, inputs.dtype) / (1 - self.dropout))


@register_layer
class ResNet12(SequentialBackbone):
    """Four residual blocks. Batch normalization and ReLU follow the global average pooling."""

    def __init__(
        self, widths: tuple[int, ...] = (64, 128, 256, 512), dropout: float = 0.1, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.width = widths[-1]
        # A block's seed is its width, which saved runs depend on, unless the seeds would overlap.
        seeds = itertools.accumulate(widths, lambda previous, width: max(width, previous + 2))
        self.blocks = [
            ResidualBlock(input_channels, output_channels, dropout, seed)
            for input_channels, output_channels, seed in zip(
                (3, *widths[:-1]), widths, seeds, strict=True
            )
        ]
        self.output_norm = BatchNorm(self.width)

    def pool(self, feature_maps: tf.Tensor, mode: Mode) -> tf.Tensor:
        pooled = tf.reduce_mean(feature_maps, [1, 2], keepdims=True)
        return tf.nn.relu(self.output_norm(pooled, mode=mode))[:, 0, 0]


BACKBONES: dict[str, Callable[[], Backbone]] = {"conv4": Conv4, "resnet12": ResNet12}
