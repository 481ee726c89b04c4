"""Prototypical networks (Snell et al., 2017)."""

import math

import tensorflow as tf

from plml_tf.heads.graph import compute_squared_distances
from plml_tf.heads.head import (
    Head,
    LogitsFunction,
    Task,
    compute_class_means,
    compute_prototypes,
    mask_absent_classes,
)
from plml_tf.heads.inference_mode import InferenceMode


class Prototypes(Head):
    """Computes the logits -|z - prototype|^2 / sqrt(width)."""

    name = "prototypes"
    inference = InferenceMode.INDUCTIVE

    def logits(self, task: Task) -> tf.Tensor:
        return self._score_queries(task.query, compute_prototypes(task.support, task.labels))

    def fit_support(self, support: tf.Tensor, labels: tf.Tensor) -> LogitsFunction:
        prototypes = compute_class_means(support, labels)
        return lambda query: self._score_queries(query[None], prototypes[None])[0]

    @staticmethod
    def _score_queries(query: tf.Tensor, prototypes: tf.Tensor) -> tf.Tensor:
        return -compute_squared_distances(query, prototypes) / math.sqrt(query.shape[-1])


class SoftKMeans(Head):
    """Refines the prototypes by one soft k-means step on the unlabeled images (Ren et al., 2018).

    The assignments are softmax(-|z - prototype|^2).
    """

    name = "soft_k_means"
    inference = InferenceMode.SEMI_SUPERVISED

    def logits(self, task: Task) -> tf.Tensor:
        prototypes = compute_prototypes(task.support, task.labels)
        unlabeled_logits = -compute_squared_distances(task.unlabeled, prototypes)
        assignments = tf.nn.softmax(mask_absent_classes(unlabeled_logits, task.labels))
        features = tf.concat([task.support, task.unlabeled], 1)
        prototypes = compute_prototypes(features, tf.concat([task.labels, assignments], 1))
        return -compute_squared_distances(task.query, prototypes)
