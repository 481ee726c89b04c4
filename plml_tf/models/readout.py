"""Multi-layer descriptors of a trained backbone, and their whitening."""

import math
from typing import Any

import numpy as np
import tensorflow as tf

from plml_tf.models.backbones import Backbone
from plml_tf.models.layers import ModeLayer, register_layer

_GRID_SIZE = 2


def compute_descriptors(backbone: Backbone, images: tf.Tensor, flip: bool) -> tf.Tensor:
    """Concatenates the backbone's last feature maps, each pooled to 2x2 and L2-normalized.

    The last map discards information that does not separate the base classes, and the map before
    it retains some.

    Args:
        images: `[n, size, size, 3]` in [0, 255].
        flip: Add the feature maps of each image's horizontal mirror to its own.

    Returns:
        `[n, width]`.
    """
    views = [images, images[:, :, ::-1]] if flip else [images]
    descriptors = []
    for maps_by_view in zip(*map(backbone.compute_last_feature_maps, views), strict=True):
        feature_maps = tf.add_n(maps_by_view)
        map_size = feature_maps.shape[1]
        if map_size > _GRID_SIZE:
            stride = map_size // _GRID_SIZE
            window_size = map_size - stride * (_GRID_SIZE - 1)
            feature_maps = tf.nn.avg_pool2d(feature_maps, window_size, stride, "VALID")
        flattened = tf.reshape(feature_maps, [-1, math.prod(feature_maps.shape[1:])])
        descriptors.append(tf.nn.l2_normalize(flattened, -1))
    return tf.concat(descriptors, -1)


@register_layer
class Whitening(ModeLayer):
    """Computes (z - center) W, which attenuates the directions of within-class variation."""

    def __init__(self, width: int, **kwargs: Any) -> None:
        super().__init__(autocast=True, **kwargs)
        # The spelling "centre" is part of a checkpoint key.
        self.center = self.add_weight(
            name="centre", shape=(width,), initializer="zeros", trainable=False
        )
        self.kernel = self.add_weight(
            name="kernel", shape=(width, width), initializer="identity", trainable=False
        )

    def call(self, features: tf.Tensor) -> tf.Tensor:
        return (features - self.center) @ self.kernel

    def fit(self, features: np.ndarray, labels: np.ndarray, shrinkage: float) -> None:
        """Solves W' (C + `shrinkage` I) W = I for the within-class covariance C.

        C is scaled to a mean eigenvalue of 1. `features` is `[n, width]`, and `labels` is `[n]`.
        """
        means = tf.math.unsorted_segment_mean(features, labels, labels.max() + 1).numpy()
        residuals = features - means[labels]
        scatter = (residuals.T @ residuals).astype(np.float64)
        # The lower bound avoids amplifying the rounding error between identical images.
        covariance = scatter * len(scatter) / max(scatter.trace(), 1e-6)
        variances, directions = np.linalg.eigh(covariance)
        self.center.assign(features.mean(0))
        self.kernel.assign(directions / np.sqrt(variances.clip(0) + shrinkage) @ directions.T)
