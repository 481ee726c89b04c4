"""Whitens features with their within-class noise, which unlabeled images help to estimate.

Nearest neighbors mostly share a class, so their differences estimate that noise. The total
covariance is unsuitable: with few classes, its principal directions are the discriminative ones.

The fitting functions take L2-normalized features `[n, width]` and int32 labels `[n]`.
"""

from typing import NamedTuple

import tensorflow as tf

from plml_tf.heads.head import l2_normalize
from plml_tf.heads.neighbors import MAX_GRAPH_NODES, find_nearest_neighbors, subsample_evenly

# Tuned on CIFAR-FS's validation and base classes, and on two Omniglot alphabets.
_CENTERING_WEIGHT = 0.8
_NOISE_NEIGHBORS = 3
_MIN_UNLABELED_PER_CLASS = 3
_PRIOR_IMAGES = 800
_MIN_SHRINKAGE = 0.1


class Whitening(NamedTuple):
    """An affine map of L2-normalized features: `center` `[width]`, `matrix` `[width, width]`."""

    center: tf.Tensor
    matrix: tf.Tensor

    def project_features(self, features: tf.Tensor) -> tf.Tensor:
        """Returns `features` `[n, width]` normalized, centered, whitened and normalized again."""
        return l2_normalize((l2_normalize(features) - self.center) @ self.matrix)


def fit_whitening(
    support: tf.Tensor, labels: tf.Tensor, num_classes: int | tf.Tensor, unlabeled: tf.Tensor
) -> Whitening:
    """Fits to the within-class scatter of `support`, and to `unlabeled` if it has enough rows."""
    means = tf.math.unsorted_segment_mean(support, labels, num_classes)
    present_class_count = _count_rows(tf.unique(labels).y)
    center = _CENTERING_WEIGHT * tf.reduce_sum(means, 0) / present_class_count
    nodes = tf.concat([subsample_evenly(support, MAX_GRAPH_NODES), unlabeled], 0) - center
    use_unlabeled, max_neighbors = measure_class_density(nodes, labels, unlabeled)

    residuals = support - tf.gather(means, labels)
    support_scatter = tf.matmul(residuals, residuals, transpose_a=True)
    degrees_of_freedom = _count_rows(support) - present_class_count
    scatter, sample_count = tf.cond(
        use_unlabeled,
        lambda: (
            support_scatter + _compute_neighbor_scatter(nodes, max_neighbors),
            degrees_of_freedom + _count_rows(nodes),
        ),
        lambda: (support_scatter, degrees_of_freedom),
    )
    return Whitening(center, compute_whitening(scatter, sample_count))


def fit_unlabeled_whitening(unlabeled: tf.Tensor) -> Whitening:
    """Fits to the neighbor differences of at least two `unlabeled` rows, without any label."""
    center = _CENTERING_WEIGHT * tf.reduce_mean(unlabeled, 0)
    scatter = _compute_neighbor_scatter(unlabeled - center, tf.shape(unlabeled)[0] - 1)
    return Whitening(center, compute_whitening(scatter, _count_rows(unlabeled)))


def measure_class_density(
    nodes: tf.Tensor, labels: tf.Tensor, unlabeled: tf.Tensor
) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns `(use_unlabeled, max_neighbors)` for a graph of `nodes`, which include `unlabeled`.

    `use_unlabeled` is False if the unlabeled images are so few that most neighbors belong to other
    classes. `max_neighbors` is an upper bound on the mean number of other nodes in a node's class.
    """
    present_class_count = _count_rows(tf.unique(labels).y)
    use_unlabeled = _count_rows(unlabeled) >= _MIN_UNLABELED_PER_CLASS * present_class_count
    max_neighbors = tf.maximum(tf.cast(_count_rows(nodes) / present_class_count, tf.int32) - 1, 1)
    return use_unlabeled, max_neighbors


def compute_whitening(scatter: tf.Tensor, sample_count: tf.Tensor) -> tf.Tensor:
    """Returns W with W' C W = I, where C is `scatter` shrunk toward I, more for fewer samples."""
    identity = tf.eye(scatter.shape[-1])
    weight = (1 - _MIN_SHRINKAGE) * sample_count / (sample_count + _PRIOR_IMAGES)
    # The lower bound avoids amplifying the rounding error between identical images.
    variance = tf.maximum(tf.linalg.trace(scatter), 1e-8) / scatter.shape[-1]
    factor = tf.linalg.cholesky(weight * scatter / variance + (1 - weight) * identity)
    return tf.linalg.triangular_solve(factor, identity, adjoint=True)


def _compute_neighbor_scatter(nodes: tf.Tensor, max_neighbors: tf.Tensor) -> tf.Tensor:
    """Returns the scatter `[width, width]` of the differences between nearest neighbors."""
    degree = tf.clip_by_value(max_neighbors // 2, 1, _NOISE_NEIGHBORS)
    neighbors = find_nearest_neighbors(l2_normalize(nodes), degree)
    differences = tf.reshape(nodes[:, None] - tf.gather(nodes, neighbors), [-1, nodes.shape[-1]])
    return tf.matmul(differences, differences, transpose_a=True) / tf.cast(2 * degree, tf.float32)


def _count_rows(values: tf.Tensor) -> tf.Tensor:
    return tf.cast(tf.shape(values)[0], tf.float32)
