"""Detects images that belong to none of a classifier's classes.

Unit features are whitened by the covariance within the classes, so that a difference counts less
along directions in which the classes' own images vary. With d_c the product of the squared
Euclidean and the cosine distance to the mean of class c, an image's score is

    max_c(-log d_c) + β mean_c(log d_c).

The second term lowers the score of an image that is similarly close to every class.

Unlabeled images may contain the very classes that must be detected, so they never enter the
covariance. Labels are propagated to them between mutual neighbors. Those that receive a label
refine its class mean, and those that receive none lower the score of similar images.
"""

import math
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from plml_tf.data.datasets import group_indices_by_class
from plml_tf.data.near_duplicates import group_near_duplicates, normalize_rows
from plml_tf.heads.head import l2_normalize
from plml_tf.heads.neighbors import subsample_evenly
from plml_tf.heads.refined import discount_ambiguous_scores, propagate_labels
from plml_tf.heads.whitening import compute_whitening, measure_class_density

# The fraction of in-distribution images that are below the threshold.
FALSE_REJECTION_RATE = 0.05

# These were chosen on CUB's species 1 to 20, CIFAR-100 and Omniglot.
_BACKGROUND_WEIGHT = 0.25
_PENALTY_WEIGHT, _MIN_LABEL_SCORE = 0.1, 0.05
_NEIGHBOR_SHARPNESS = 25.0

# The graph has at most this many unlabeled nodes, and about as many labeled ones.
_MAX_NODES = 2048
_NUM_FOLDS = 5
_MIN_HELD_OUT_IMAGES, _MAX_IMAGES_PER_FOLD = 4, 400
_MIN_DISTANCE = 1e-6


class OODDetector(NamedTuple):
    """Accepts an image whose score is at least `threshold`. The arrays are float32.

    Attributes:
        whitening: `[width, width]`.
        means: The whitened class means `[classes, width]`.
        nodes: The whitened unit features `[m, width]` of the graph, if there are unlabeled images.
        penalties: `[m, 1]`, about 0 for a node that has a label, and higher for one without.
    """

    whitening: np.ndarray
    means: np.ndarray
    nodes: np.ndarray | None = None
    penalties: np.ndarray | None = None
    threshold: float = -np.inf

    @staticmethod
    def from_support(
        support: np.ndarray, labels: np.ndarray, unlabeled: np.ndarray | None = None
    ) -> OODDetector:
        """Fits the detector to features `[n, width]`, and its threshold by cross-validation."""
        support = normalize_rows(np.asarray(support, np.float32))
        labels = np.unique(labels, return_inverse=True)[1].astype(np.int32)
        sample = support[:0]
        if unlabeled is not None and len(unlabeled):
            sample = normalize_rows(subsample_evenly(unlabeled, _MAX_NODES).numpy())
        detector, folds = _fit_detector(support, labels, sample), _assign_folds(support, labels)
        if np.sum(folds >= 0) < _MIN_HELD_OUT_IMAGES:
            return detector._replace(threshold=_estimate_one_shot_threshold(detector))
        scores = []
        for fold in np.unique(folds[folds >= 0]):
            is_held_out = folds == fold
            fold_detector = _fit_detector(support[~is_held_out], labels[~is_held_out], sample)
            held_out = subsample_evenly(support[is_held_out], _MAX_IMAGES_PER_FOLD)
            scores.append(fold_detector.compute_max_similarity(held_out))
        return detector._replace(threshold=compute_threshold(np.concatenate(scores)))

    def compute_max_similarity(self, features: tf.Tensor) -> tf.Tensor:
        """Returns the score `[n]` of `features` `[n, width]`."""
        whitened = tf.matmul(l2_normalize(features), self.whitening)
        log_distances = _compute_log_distances(whitened, self.means)
        background = _BACKGROUND_WEIGHT * tf.reduce_mean(log_distances, -1)
        scores = background - tf.reduce_min(log_distances, -1)
        if self.nodes is None:
            return scores
        cosines = tf.matmul(l2_normalize(whitened), self.nodes, transpose_b=True)
        return (
            scores - tf.matmul(tf.nn.softmax(_NEIGHBOR_SHARPNESS * cosines), self.penalties)[:, 0]
        )

    def is_in_distribution(self, features: tf.Tensor) -> tf.Tensor:
        return self.compute_max_similarity(features) >= self.threshold


def compute_threshold(held_out_scores: np.ndarray) -> float:
    """Returns the score that `FALSE_REJECTION_RATE` of new in-distribution images are below."""
    # A new score is below the k-th of n with probability k / (n + 1). NumPy's default method would
    # reject twice as many images at n = 15.
    return float(np.quantile(held_out_scores, FALSE_REJECTION_RATE, method="weibull"))


def _fit_detector(support: np.ndarray, labels: np.ndarray, unlabeled: np.ndarray) -> OODDetector:
    """Fits all but the threshold. The features are unit rows, and every class has an image."""
    class_sizes = np.bincount(labels).astype(np.float32)[:, None]
    sums = tf.math.unsorted_segment_sum(support, labels, len(class_sizes)).numpy()
    residuals = support - (sums / class_sizes)[labels]
    degrees_of_freedom = float(len(support) - len(class_sizes))
    whitening = compute_whitening(tf.constant(residuals.T @ residuals), degrees_of_freedom).numpy()
    class_indices = group_indices_by_class(labels, len(class_sizes))
    max_per_class = math.ceil(_MAX_NODES / len(class_sizes))
    seed_indices = np.sort(np.concatenate([indices[:max_per_class] for indices in class_indices]))
    nodes = np.vstack([support[seed_indices], unlabeled])
    use_unlabeled, max_neighbors = measure_class_density(nodes, labels, unlabeled)
    if not use_unlabeled:
        return OODDetector(whitening, sums / class_sizes @ whitening)

    nodes = normalize_rows(nodes @ whitening)
    seeds = tf.one_hot(labels[seed_indices], len(class_sizes))
    scores = propagate_labels(tf.constant(nodes), seeds, max_neighbors // 2)
    weights = discount_ambiguous_scores(scores).numpy()
    means = (sums + weights.T @ unlabeled) / (class_sizes + weights.sum(0)[:, None])
    label_scores = np.max(np.vstack([seeds, scores]), axis=1, keepdims=True)
    penalties = -_PENALTY_WEIGHT * np.log(label_scores + _MIN_LABEL_SCORE)
    return OODDetector(whitening, means @ whitening, nodes, penalties)


def _compute_log_distances(whitened: tf.Tensor, means: np.ndarray) -> tf.Tensor:
    """Returns log d `[n, classes]`."""
    products = tf.matmul(whitened, means, transpose_b=True)
    squared_norms = tf.reduce_sum(tf.square(whitened), -1, keepdims=True)
    squared_mean_norms = np.square(means).sum(-1)
    euclidean = squared_norms - 2 * products + squared_mean_norms
    cosine = 1 - products * tf.math.rsqrt(tf.maximum(squared_norms * squared_mean_norms, 1e-12))
    return tf.math.log(tf.maximum(euclidean, _MIN_DISTANCE) * tf.maximum(cosine, _MIN_DISTANCE))


def _assign_folds(support: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Returns each image's fold `[n]`, or -1 if its class has no other distinct image.

    Near-duplicates share a fold, and the other images of a class take the folds in turn.
    """
    groups = group_near_duplicates(labels, [support])
    group_labels = labels[np.unique(groups, return_index=True)[1]]
    ranks = np.argsort(np.argsort(group_labels, stable=True))
    has_other_group = np.bincount(group_labels)[group_labels] > 1
    return np.where(has_other_group, ranks % _NUM_FOLDS, -1)[groups]


def _estimate_one_shot_threshold(detector: OODDetector) -> float:
    """Returns the score of an image whose distance to every class is that between two classes."""
    means = subsample_evenly(detector.means, _MAX_IMAGES_PER_FOLD).numpy()
    if len(means) < 2:
        return float(np.finfo(np.float32).min)
    log_distances = _compute_log_distances(means, means).numpy()
    return float((_BACKGROUND_WEIGHT - 1) * log_distances[np.triu_indices(len(means), 1)].mean())
