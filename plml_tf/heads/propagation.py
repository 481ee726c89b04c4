"""Label propagation on smoothed features: the heads of EP and PLML-EP."""

import dataclasses
from collections.abc import Callable

import tensorflow as tf

from plml_tf.constants import MAX_GRAPH_IMAGES
from plml_tf.heads.graph import Propagator, compute_gaussian_affinity, propagate_embeddings
from plml_tf.heads.head import Head, Task, normalize_per_class
from plml_tf.heads.inference_mode import InferenceMode

_SCORE_EPSILON = 1e-6


@dataclasses.dataclass(frozen=True)
class LabelPropagation(Head):
    """Smooths the support and query features jointly, and propagates labels over their graph.

    Attributes:
        smoother: The trained Transformer layer, or None.
        embedding_alpha: The alpha of embedding propagation. 0 disables it.
        label_alpha: The alpha of label propagation.
    """

    smoother: Callable[[tf.Tensor], tf.Tensor] | None = None
    embedding_alpha: float = 0.5
    label_alpha: float = 0.2

    name = "label_propagation"
    inference = InferenceMode.TRANSDUCTIVE
    max_images = MAX_GRAPH_IMAGES

    def logits(self, task: Task) -> tf.Tensor:
        propagator = self._build_propagator([task.query, task.support])
        # Each class's seeds have the same sum, so that unequal shots favor no class. With equal
        # shots they are the paper's one-hot Y.
        max_shots = tf.reduce_max(tf.reduce_sum(task.labels, 1, keepdims=True), -1, keepdims=True)
        seeds = _prepend_zero_labels(normalize_per_class(task.labels) * max_shots, task.query)
        return _compute_query_logits(propagator.propagate_normalized(seeds), task)

    def _build_propagator(self, feature_sets: list[tf.Tensor]) -> Propagator:
        features = tf.concat(feature_sets, axis=1)
        if self.smoother is not None:
            features = self.smoother(features)
        if self.embedding_alpha:
            features = propagate_embeddings(features, self.embedding_alpha)
        return Propagator(compute_gaussian_affinity(features), self.label_alpha)


class SemiSupervisedPropagation(LabelPropagation):
    """Pseudo-labels the unlabeled images by propagation, then propagates from them as well."""

    inference = InferenceMode.SEMI_SUPERVISED

    def logits(self, task: Task) -> tf.Tensor:
        propagator = self._build_propagator([task.query, task.unlabeled, task.support])
        seeds = _prepend_zero_labels(_prepend_zero_labels(task.labels, task.unlabeled), task.query)
        scores = propagator.propagate_normalized(normalize_per_class(seeds))
        query_count = tf.shape(task.query)[1]
        unlabeled_scores = scores[:, query_count : query_count + tf.shape(task.unlabeled)[1]]
        pseudo_labels = tf.one_hot(tf.argmax(unlabeled_scores, -1), tf.shape(task.labels)[-1])
        seeds = _prepend_zero_labels(tf.concat([pseudo_labels, task.labels], axis=1), task.query)
        scores = propagator.propagate_normalized(normalize_per_class(seeds))
        return _compute_query_logits(scores, task)


def _prepend_zero_labels(labels: tf.Tensor, features: tf.Tensor) -> tf.Tensor:
    """Prepends one row of zeros to `labels` for each image of `features`."""
    return tf.pad(labels, [[0, 0], [tf.shape(features)[1], 0], [0, 0]])


def _compute_query_logits(scores: tf.Tensor, task: Task) -> tf.Tensor:
    return tf.math.log(scores[:, : tf.shape(task.query)[1]] + _SCORE_EPSILON)
