"""Soft k-means on the unit sphere, with estimated class priors."""

import dataclasses

import tensorflow as tf

from plml_tf.heads.head import (
    Head,
    LogitsFunction,
    Task,
    compute_class_means,
    compute_cosines,
    compute_mean_shots,
    l2_normalize,
    mask_absent_classes,
)
from plml_tf.heads.inference_mode import InferenceMode

# Tuned on CIFAR-FS's validation classes, with balanced, imbalanced and single-class queries.
CONCENTRATION = 25.0
_SUPPORT_WEIGHT = 3.0
_PRIOR_WEIGHT = 0.5
_NUM_ITERATIONS = 10


@dataclasses.dataclass(frozen=True)
class Mixture(Head):
    """Computes the logits concentration * cos(z, c_j) + prior_weight / shots * log(1 + n_j).

    The pool is the queries and any unlabeled images. c_j is the sum of class j's support images and
    of the pool weighted by its soft assignments to j, and n_j is the sum of those assignments.
    Inductive inference assigns nothing, which reduces the head to cosine prototypes.
    """

    inference: InferenceMode

    name = "mixture"

    def logits(self, task: Task) -> tf.Tensor:
        support = l2_normalize(task.support)
        support_sums = _SUPPORT_WEIGHT * tf.matmul(task.labels, support, transpose_a=True)
        # With more shots, the support set alone constrains the centers, so the prior matters less.
        prior_weight = _PRIOR_WEIGHT / compute_mean_shots(task.labels)
        pool_parts = [task.query] if task.unlabeled is None else [task.query, task.unlabeled]
        pool = l2_normalize(tf.concat(pool_parts, 1))
        logits = CONCENTRATION * tf.matmul(pool, l2_normalize(support_sums), transpose_b=True)
        num_iterations = 0 if self.inference == InferenceMode.INDUCTIVE else _NUM_ITERATIONS
        for _ in range(num_iterations):
            assignments = tf.nn.softmax(mask_absent_classes(logits, task.labels))
            centers = support_sums + tf.matmul(assignments, pool, transpose_a=True)
            # Leave-one-out centers keep an image's first assignment from reinforcing itself.
            products = tf.matmul(pool, centers, transpose_b=True) - assignments
            squared_norms = tf.reduce_sum(centers**2, -1)[:, None]
            squared_norms -= assignments * (2 * products + assignments)
            logits = CONCENTRATION * products * tf.math.rsqrt(tf.maximum(squared_norms, 1e-6))
            logits += prior_weight * tf.math.log1p(tf.reduce_sum(assignments, 1, keepdims=True))
        return logits[:, : tf.shape(task.query)[1]]

    def fit_support(self, support: tf.Tensor, labels: tf.Tensor) -> LogitsFunction:
        prototypes = compute_class_means(l2_normalize(support), labels)
        return lambda query: CONCENTRATION * compute_cosines(query, prototypes)
