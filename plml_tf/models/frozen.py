"""The layer that trains on a frozen backbone's features."""

from typing import Any

import tensorflow as tf

from plml_tf.models.backbones import Backbone
from plml_tf.models.layers import Mode, register_layer


@register_layer
class FeatureAdapter(Backbone):
    """A residual linear layer on frozen features `[n, 1, 1, width]`: (sqrt(width) z + z W) / |z|.

    W is initialized to 0, so training starts from the frozen backbone's embedding, and weight decay
    regularizes toward it.
    """

    def __init__(self, width: int, **kwargs: Any) -> None:
        super().__init__(autocast=True, **kwargs)
        self.width = width
        self.kernel = self.add_weight(name="kernel", shape=(width, width), initializer="zeros")

    def apply_to_inputs(self, images: tf.Tensor, mode: Mode) -> tf.Tensor:
        normalized = tf.nn.l2_normalize(tf.reshape(images, [-1, self.width]), -1)
        # The factor gives values of about 1, as in the other backbones, for any preset's scale.
        return (normalized * self.width**0.5 + normalized @ self.kernel)[:, None, None]

    def compute_map_shape(self, image_size: int) -> tuple[int, ...]:
        return 1, 1, self.width
