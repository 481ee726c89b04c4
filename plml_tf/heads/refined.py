"""Cosine prototypes, refined with unlabeled images of an unknown class distribution.

Neither of the two refinements requires the classes to be balanced, or even present, in them:

1. The features are whitened with the noise between nearest neighbors (`heads.whitening`).
2. Labels propagate between mutual nearest neighbors, and each prototype adds the images that its
   label propagates to. An out-of-distribution image has closer neighbors outside the classes, so
   it receives no label.

The functions take one episode: features `[n, width]` and int32 labels `[n]`.
"""

import dataclasses
from typing import NamedTuple

import tensorflow as tf

from plml_tf.heads.head import Head, Task, l2_normalize, map_episodes
from plml_tf.heads.inference_mode import InferenceMode
from plml_tf.heads.neighbors import MAX_GRAPH_NODES, find_nearest_neighbors, subsample_evenly
from plml_tf.heads.whitening import Whitening, fit_whitening, measure_class_density

# Tuned on CIFAR-FS's validation and base classes, and on two Omniglot alphabets.
_GRAPH_NEIGHBORS = 20
_ALPHA = 0.9
_PROPAGATION_STEPS = 10
_LOGIT_SCALE = 20.0


class PrototypeClassifier(NamedTuple):
    """An inductive cosine classifier on centered, whitened features.

    Attributes:
        center: `[width]`.
        whitening: `[width, width]`.
        prototypes: L2-normalized `[classes, width]`.
    """

    center: tf.Tensor
    whitening: tf.Tensor
    prototypes: tf.Tensor

    def compute_logits(self, features: tf.Tensor) -> tf.Tensor:
        """Maps features `[n, width]` to logits `[n, classes]`."""
        projected = Whitening(self.center, self.whitening).project_features(features)
        return _LOGIT_SCALE * tf.matmul(projected, self.prototypes, transpose_b=True)


def fit_plain_prototypes(
    support: tf.Tensor, labels: tf.Tensor, num_classes: int
) -> PrototypeClassifier:
    """Fits cosine prototypes without centering, whitening or unlabeled images."""
    class_sums = tf.math.unsorted_segment_sum(l2_normalize(support), labels, num_classes)
    width = support.shape[-1]
    return PrototypeClassifier(tf.zeros(width), tf.eye(width), l2_normalize(class_sums))


def fit_refined_prototypes(
    support: tf.Tensor, labels: tf.Tensor, num_classes: int | tf.Tensor, unlabeled: tf.Tensor
) -> PrototypeClassifier:
    """Fits the center, the whitening and the prototypes.

    With too few `unlabeled` images, it only whitens with the support set's within-class scatter.
    """
    support, unlabeled = (
        l2_normalize(support),
        l2_normalize(subsample_evenly(unlabeled, MAX_GRAPH_NODES)),
    )
    center, whitening = fit_whitening(support, labels, num_classes, unlabeled)
    nodes = tf.concat([subsample_evenly(support, MAX_GRAPH_NODES), unlabeled], 0) - center
    use_unlabeled, max_neighbors = measure_class_density(nodes, labels, unlabeled)

    whitened_support = l2_normalize((support - center) @ whitening)
    support_sums = tf.math.unsorted_segment_sum(whitened_support, labels, num_classes)

    def add_unlabeled() -> tf.Tensor:
        seeds = tf.one_hot(subsample_evenly(labels, MAX_GRAPH_NODES), num_classes)
        whitened_nodes = l2_normalize(nodes @ whitening)
        weights = discount_ambiguous_scores(propagate_labels(whitened_nodes, seeds, max_neighbors))
        unlabeled_nodes = whitened_nodes[tf.shape(seeds)[0] :]
        return support_sums + tf.matmul(weights, unlabeled_nodes, transpose_a=True)

    class_sums = tf.cond(use_unlabeled, add_unlabeled, lambda: support_sums)
    return PrototypeClassifier(center, whitening, l2_normalize(class_sums))


@dataclasses.dataclass(frozen=True)
class RefinedPrototypes(Head):
    """Applies `fit_refined_prototypes`. Unless it is inductive, the queries count as unlabeled."""

    inference: InferenceMode

    name = "refined_prototypes"

    def logits(self, task: Task) -> tf.Tensor:
        def classify_episode(
            support: tf.Tensor, labels: tf.Tensor, query: tf.Tensor, *unlabeled: tf.Tensor
        ) -> list[tf.Tensor]:
            is_inductive = self.inference == InferenceMode.INDUCTIVE
            pool = query[:0] if is_inductive else tf.concat([query, *unlabeled], 0)
            sparse_labels = tf.argmax(labels, -1, tf.int32)
            classifier = fit_refined_prototypes(support, sparse_labels, tf.shape(labels)[1], pool)
            return [classifier.compute_logits(query)]

        return map_episodes(classify_episode, task)[0]


def propagate_labels(nodes: tf.Tensor, seeds: tf.Tensor, max_neighbors: tf.Tensor) -> tf.Tensor:
    """Spreads labels between mutual neighbors. Returns scores `[unlabeled nodes, classes]`.

    Args:
        nodes: L2-normalized `[n, width]`, the labeled nodes first.
        seeds: The labeled nodes' one-hot labels.
        max_neighbors: An upper bound on a node's degree.
    """
    node_count, labeled_count = tf.shape(nodes)[0], tf.shape(seeds)[0]
    unlabeled_count = node_count - labeled_count
    degree = tf.reduce_min([_GRAPH_NEIGHBORS, node_count // 3, max_neighbors])
    neighbors = find_nearest_neighbors(nodes, degree)
    unlabeled_neighbors = neighbors[labeled_count:]
    unlabeled_indices = tf.range(labeled_count, node_count)
    rank_weights = 1 - tf.cast(tf.range(degree) / degree, tf.float32)
    is_mutual = tf.gather(neighbors, unlabeled_neighbors) == unlabeled_indices[:, None, None]
    edge_weights = rank_weights * tf.reduce_sum(tf.where(is_mutual, rank_weights, 0.0), -1)
    # The lower bound gives a node with few mutual neighbors only a fraction of their label.
    min_total = 0.15 * tf.cast(degree, tf.float32)
    edge_weights *= _ALPHA / tf.maximum(tf.reduce_sum(edge_weights, -1, keepdims=True), min_total)
    edge_rows = tf.repeat(unlabeled_indices - labeled_count, degree)
    edges = tf.stack([edge_rows, tf.reshape(unlabeled_neighbors, [-1])], 1)
    graph = tf.SparseTensor(
        indices=tf.cast(edges, tf.int64),
        values=tf.reshape(edge_weights, [-1]),
        dense_shape=tf.cast([unlabeled_count, node_count], tf.int64),
    )

    scores = tf.zeros([unlabeled_count, tf.shape(seeds)[1]])
    for _ in range(_PROPAGATION_STEPS):
        scores = tf.sparse.sparse_dense_matmul(graph, tf.concat([seeds, scores], 0))
    return scores


def discount_ambiguous_scores(scores: tf.Tensor) -> tf.Tensor:
    """Downweights the rows of `scores` `[n, classes]` that have received several labels."""
    fractions = scores / tf.maximum(tf.reduce_sum(scores, -1, keepdims=True), 1e-9)
    return scores * fractions**2
