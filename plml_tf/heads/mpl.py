"""M-PL's inner loop, in which each step also trains on the most confident unlabeled images."""

import dataclasses
import math

import tensorflow as tf

from plml_tf.heads.inference_mode import InferenceMode
from plml_tf.heads.inner_loop import BATCH_STATISTICS, Weights
from plml_tf.heads.maml import MAMLHead


def compute_ramp_weight(progress: float) -> float:
    """Returns the pseudo-label weight exp(-5 (1 - progress)^2), which is 1 from `progress` 1 on."""
    return math.exp(-5 * (1 - min(progress, 1)) ** 2)


@dataclasses.dataclass(frozen=True)
class MPLHead(MAMLHead):
    """Step t of T minimizes CE(support) + compute_ramp_weight(t / T) CE(picked images).

    Attributes:
        picks_per_class: The number of unlabeled images that each step picks per class.
    """

    picks_per_class: int

    inference = InferenceMode.SEMI_SUPERVISED

    def classify_episode(
        self, support: tf.Tensor, labels: tf.Tensor, query: tf.Tensor, *unlabeled: tf.Tensor
    ) -> list[tf.Tensor]:
        def classify_with_picks() -> list[tf.Tensor]:
            weights, _ = self.adapt(support, labels, *unlabeled)
            # With the support set in the batch, a single query is not normalized by itself.
            features = self.inner_loop.compute_features(weights, tf.concat([support, query], 0))
            logits = self.inner_loop.compute_logits(weights, features, labels)
            query_logits = logits[tf.shape(support)[0] :]
            return [query_logits, tf.zeros_like(query_logits)]

        return tf.cond(
            tf.shape(unlabeled[0])[0] >= self.picks_per_class * tf.shape(labels)[1],
            classify_with_picks,
            lambda: MAMLHead.classify_episode(self, support, labels, query),
        )

    def adapt(
        self,
        support: tf.Tensor,
        labels: tf.Tensor,
        unlabeled: tf.Tensor,
        update_statistics: bool = False,
    ) -> tuple[Weights, tf.Tensor]:
        """Returns the adapted weights, and a mask `[n]` of the images that any step picked."""
        weights = self.inner_loop.get_initial_weights()
        unlabeled_count = tf.shape(unlabeled)[0]
        is_picked = tf.zeros([unlabeled_count], tf.bool)
        for step in range(self.inner_loop.steps):
            indices, picks = self.select_top_images(
                weights, labels, unlabeled, self.picks_per_class
            )
            is_picked |= tf.reduce_any(tf.range(unlabeled_count)[:, None] == indices, 1)
            ramp_weight = compute_ramp_weight(step / self.inner_loop.steps)
            targets = [labels / tf.reduce_sum(labels), ramp_weight * picks / tf.reduce_sum(picks)]
            images = tf.concat([support, tf.gather(unlabeled, indices)], 0)
            mode = dataclasses.replace(
                BATCH_STATISTICS, update_statistics=update_statistics and step == 0
            )
            weights = self.inner_loop.take_step(weights, images, tf.concat(targets, 0), mode)
        return weights, is_picked

    def select_top_images(
        self,
        weights: Weights,
        labels: tf.Tensor,
        unlabeled: tf.Tensor,
        images_per_class: int,
        excluded: tf.Tensor | bool = False,
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """Selects each class's most probable unlabeled images. Classes may select the same image.

        Args:
            excluded: A mask `[n]` of the unlabeled images to skip.

        Returns:
            Indices `[classes * images_per_class]` ordered by class, and their one-hot labels. A
            label is all zeros if the class has no support images, or only excluded images remain.
        """
        features = self.inner_loop.compute_features(weights, unlabeled)
        logits = self.inner_loop.compute_logits(weights, features, labels)
        scores = tf.transpose(tf.nn.log_softmax(tf.stop_gradient(logits)))
        scores = tf.where(excluded, tf.float32.min, scores)
        top_scores, indices = tf.math.top_k(scores, images_per_class)
        is_valid = tf.cast(tf.reshape(top_scores > tf.float32.min, [-1, 1]), tf.float32)
        num_classes = tf.shape(labels)[1]
        pseudo_labels = tf.range(num_classes * images_per_class) // images_per_class
        return tf.reshape(indices, [-1]), is_valid * tf.one_hot(pseudo_labels, num_classes)
