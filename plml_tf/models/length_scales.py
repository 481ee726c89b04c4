"""TPN's graph construction module (Liu et al., 2019; GP-MAML, section 3.2)."""

from typing import Any

import tensorflow as tf

from plml_tf.models.layers import ConvBatchNorm, Mode, ModeLayer, build_dense, register_layer

_CHANNELS = 64
_HIDDEN_UNITS = 8
_MIN_SCALE = 1e-3


@register_layer
class LengthScales(ModeLayer):
    """Computes sigma_i = g(f(x_i)) `[n, 1]` from one episode's flattened feature maps.

    Args:
        map_shape: `(rows, columns, width)` of one feature map before flattening.
    """

    def __init__(self, map_shape: tuple[int, ...], **kwargs: Any) -> None:
        super().__init__(autocast=True, **kwargs)
        self.map_shape = map_shape
        rows, columns, width = map_shape
        self.blocks = [ConvBatchNorm(width, _CHANNELS), ConvBatchNorm(_CHANNELS, 1)]
        for _ in self.blocks:
            rows, columns = rows // 2 + 1, columns // 2 + 1
        self.hidden = build_dense(rows * columns, _HIDDEN_UNITS, activation="relu")
        self.projection = build_dense(_HIDDEN_UNITS, 1)

    def call(
        self, features: tf.Tensor, mode: Mode | None = None, training: bool | None = None
    ) -> tf.Tensor:
        mode = self.resolve_mode(mode, training)
        feature_maps = tf.reshape(features, [-1, *self.map_shape])
        for block in self.blocks:
            feature_maps = tf.nn.relu(block(feature_maps, mode=mode))
            padded = tf.pad(feature_maps, [[0, 0], [1, 1], [1, 1], [0, 0]])
            feature_maps = tf.nn.max_pool2d(padded, 2, 2, "VALID")
        flattened = tf.reshape(feature_maps, [-1, feature_maps.shape[1] * feature_maps.shape[2]])
        scales = self.projection(self.hidden(flattened))
        # The scales are unconstrained and the features are divided by them, so clamp |scale|.
        return tf.where(scales < 0, -1.0, 1.0) * tf.maximum(tf.abs(scales), _MIN_SCALE)
