"""The trainable part of PLML's smoothing module (section 4.2)."""

import math
from typing import Any

import keras
import tensorflow as tf

from plml_tf.models.layers import ModeLayer, build_dense, create_uniform_initializer, register_layer

ATTENTION_HEADS = 8


@register_layer
class TransformerEncoderLayer(ModeLayer):
    """A post-norm Transformer encoder layer over an episode's images, without position encoding.

    H = LN(Z + MHA(Z)) and Z_t = LN(H + W2 ReLU(W1 H + b1) + b2), on `[episodes, images, width]`.
    """

    def __init__(self, width: int, dropout: float, **kwargs: Any) -> None:
        super().__init__(autocast=True, **kwargs)
        input_shape = (None, None, width)
        attention = keras.layers.MultiHeadAttention(
            ATTENTION_HEADS, width // ATTENTION_HEADS, dropout=dropout, dtype="float32"
        )
        attention.build(input_shape, input_shape)
        self.attention = attention  # After `build`, so that `trainable` reaches its sublayers.
        # Keras takes one initializer for all four kernels, and the paper's code uses two.
        input_limit = math.sqrt(6 / (4 * width))
        for projection, limit in (
            (self.attention.query_dense, input_limit),
            (self.attention.key_dense, input_limit),
            (self.attention.value_dense, input_limit),
            (self.attention.output_dense, 1 / math.sqrt(width)),
        ):
            projection.kernel.assign(create_uniform_initializer(limit)(projection.kernel.shape))
        self.hidden = build_dense(width, width, activation="relu")
        self.projection = build_dense(width, width)
        self.norms = [
            keras.layers.LayerNormalization(epsilon=1e-5, dtype="float32") for _ in range(2)
        ]
        for norm in self.norms:
            norm.build(input_shape)
        self.dropout = keras.layers.Dropout(dropout, dtype="float32")

    def call(self, features: tf.Tensor, training: bool = False) -> tf.Tensor:
        attended = self.attention(features, features, training=training)
        features = self.norms[0](features + self.dropout(attended, training=training))
        residual = self.projection(self.dropout(self.hidden(features), training=training))
        return self.norms[1](features + self.dropout(residual, training=training))

    def call_with_dropout(self, features: tf.Tensor, key: tf.Tensor) -> tf.Tensor:
        """Runs a training pass whose dropout masks depend only on `key`."""
        # The only non-trainable variables are the states of Keras's seed generators.
        seeds = [tf.random.fold_in(key, i) for i in range(len(self.non_trainable_variables))]
        return self.stateless_call(self.trainable_variables, seeds, features, training=True)[0]
