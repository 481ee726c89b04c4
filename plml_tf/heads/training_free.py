"""Published heads that have no trained weights, and so apply to any checkpoint."""

import tensorflow as tf

from plml_tf.heads.graph import compute_squared_distances
from plml_tf.heads.head import (
    Head,
    LogitsFunction,
    Task,
    compute_class_means,
    compute_cosines,
    compute_mean_shots,
    compute_prototypes,
    l2_normalize,
    mask_absent_classes,
)
from plml_tf.heads.inference_mode import InferenceMode

COSINE_SCALE = 10.0


class CenteredPrototypes(Head):
    """SimpleShot (Wang et al., 2019), centered on the task's prototypes, not on the base mean."""

    name = "centered_prototypes"
    inference = InferenceMode.INDUCTIVE

    def logits(self, task: Task) -> tf.Tensor:
        support = l2_normalize(task.support)
        prototype_sum = tf.reduce_sum(compute_prototypes(support, task.labels), 1, keepdims=True)
        present_class_count = tf.reduce_sum(tf.reduce_max(task.labels, 1), -1)
        center = prototype_sum / present_class_count[:, None, None]
        prototypes = compute_prototypes(l2_normalize(support - center), task.labels)
        return COSINE_SCALE * compute_cosines(l2_normalize(task.query) - center, prototypes)

    def fit_support(self, support: tf.Tensor, labels: tf.Tensor) -> LogitsFunction:
        support = l2_normalize(support)
        center = tf.reduce_mean(compute_class_means(support, labels), 0)
        prototypes = compute_class_means(l2_normalize(support - center), labels)
        return lambda query: (
            COSINE_SCALE * compute_cosines(l2_normalize(query) - center, prototypes)
        )


class BDCSPN(Head):
    """Rectifies the prototypes with shifted, pseudo-labeled queries (Liu et al., 2020)."""

    name = "bd_cspn"
    inference = InferenceMode.TRANSDUCTIVE
    assumes_balance = True  # The shift equates the query mean with the support mean.

    def logits(self, task: Task) -> tf.Tensor:
        support, query = l2_normalize(task.support), l2_normalize(task.query)
        shifted_query = query + _average_over_images(support) - _average_over_images(query)
        prototypes = compute_prototypes(support, task.labels)
        cosines = mask_absent_classes(compute_cosines(shifted_query, prototypes), task.labels)
        pseudo_labels = tf.one_hot(tf.argmax(cosines, -1), tf.shape(task.labels)[-1])
        labels = tf.concat([task.labels, pseudo_labels], 1)
        features = tf.concat([support, shifted_query], 1)
        weights = labels * tf.exp(compute_cosines(features, prototypes))
        return COSINE_SCALE * compute_cosines(query, compute_prototypes(features, weights))


class AlphaTIM(Head):
    """Minimizes CE(support) - H(mean query p) + mean H(query p) by Adam (Veilleux et al., 2021).

    H(p) = (1 - sum p^a) / (a - 1), where a rises from 2 at one shot to 7 at five shots.
    """

    name = "alpha_tim"
    inference = InferenceMode.TRANSDUCTIVE

    def __init__(self, steps: int = 1000) -> None:
        self._steps = steps

    def logits(self, task: Task) -> tf.Tensor:
        support, query = l2_normalize(task.support), l2_normalize(task.query)
        support_size = tf.cast(tf.shape(support)[1], tf.float32)
        alpha = tf.minimum(0.75 + 1.25 * compute_mean_shots(task.labels), 7.0)

        def compute_logits(features: tf.Tensor, weights: tf.Tensor) -> tf.Tensor:
            """Returns -7.5 |z - w|^2, up to a term that is constant across the classes."""
            products = tf.matmul(features, weights, transpose_b=True)
            logits = 15 * products - 7.5 * tf.reduce_sum(weights**2, -1)[:, None]
            return mask_absent_classes(logits, task.labels)

        def compute_entropy(probabilities: tf.Tensor) -> tf.Tensor:
            return (1 - tf.reduce_sum(probabilities**alpha, -1, keepdims=True)) / (alpha - 1)

        def compute_loss(weights: tf.Tensor) -> tf.Tensor:
            log_probabilities = tf.nn.log_softmax(compute_logits(support, weights))
            log_likelihood = tf.reduce_sum(task.labels * log_probabilities)
            probabilities = tf.nn.softmax(compute_logits(query, weights))
            marginal_entropy = compute_entropy(_average_over_images(probabilities))
            conditional_entropy = _average_over_images(compute_entropy(probabilities))
            mutual_information = tf.reduce_sum(marginal_entropy - conditional_entropy)
            return -log_likelihood / support_size - mutual_information

        def take_adam_step(
            step: tf.Tensor, weights: tf.Tensor, momentum: tf.Tensor, velocity: tf.Tensor
        ) -> tuple[tf.Tensor, ...]:
            with tf.GradientTape() as tape:
                tape.watch(weights)
                loss = compute_loss(weights)
            gradient = tape.gradient(loss, weights)
            momentum = 0.9 * momentum + 0.1 * gradient
            velocity = 0.999 * velocity + 0.001 * gradient**2
            update = momentum / (1 - 0.9**step) / (tf.sqrt(velocity / (1 - 0.999**step)) + 1e-8)
            return step + 1, weights - 1e-4 * update, momentum, velocity

        prototypes = compute_prototypes(support, task.labels)
        state = 1.0, prototypes, tf.zeros_like(prototypes), tf.zeros_like(prototypes)
        _, weights, *_ = tf.while_loop(lambda step, *_: step <= self._steps, take_adam_step, state)
        return compute_logits(query, weights)


class PTMAP(Head):
    """Assigns equal query mass to each class by optimal transport (Hu et al., 2021)."""

    name = "pt_map"
    inference = InferenceMode.TRANSDUCTIVE
    assumes_balance = True

    def logits(self, task: Task) -> tf.Tensor:
        support, query = _apply_power_transform(task.support), _apply_power_transform(task.query)
        features = tf.concat([support, query], 1)

        def normalize_sinkhorn(log_plan: tf.Tensor) -> list[tf.Tensor]:
            log_plan -= tf.reduce_logsumexp(log_plan, 1, keepdims=True)
            return [tf.nn.log_softmax(mask_absent_classes(log_plan, task.labels))]

        def compute_log_plan(centers: tf.Tensor) -> tf.Tensor:
            logits = -10 * compute_squared_distances(query, centers)
            log_plan = tf.nn.log_softmax(mask_absent_classes(logits, task.labels))
            return tf.while_loop(
                lambda _: True, normalize_sinkhorn, [log_plan], maximum_iterations=30
            )[0]

        def update_centers(centers: tf.Tensor) -> list[tf.Tensor]:
            weights = tf.concat([task.labels, tf.exp(compute_log_plan(centers))], 1)
            return [centers + 0.2 * (compute_prototypes(features, weights) - centers)]

        centers = compute_prototypes(support, task.labels)
        centers = tf.while_loop(lambda _: True, update_centers, [centers], maximum_iterations=20)[0]
        return compute_log_plan(centers)


def _apply_power_transform(features: tf.Tensor) -> tf.Tensor:
    """Takes the signed square root of `[episodes, n, width]`, then centers and normalizes it."""
    # The paper omits the sign, because its features are non-negative.
    roots = l2_normalize(tf.sign(features) * tf.sqrt(tf.abs(features) + 1e-6))
    return l2_normalize(roots - _average_over_images(roots))


def _average_over_images(values: tf.Tensor) -> tf.Tensor:
    return tf.reduce_mean(values, 1, keepdims=True)


TRAINING_FREE_HEADS: dict[str, Head] = {
    head.name: head for head in (CenteredPrototypes(), BDCSPN(), AlphaTIM(), PTMAP())
}
