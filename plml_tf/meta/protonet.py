"""The prototypical network of Snell et al. (2017), trained from scratch on flattened features."""

from typing import Any

import tensorflow as tf

from plml_tf.data.splits import TrainingData
from plml_tf.heads.head import Head, Task
from plml_tf.heads.inference_mode import InferenceMode
from plml_tf.heads.learner import Learner
from plml_tf.heads.prototypes import Prototypes
from plml_tf.meta.tpn import AdamEpisodic
from plml_tf.models.layers import Mode
from plml_tf.training.losses import compute_accuracy, compute_cross_entropy
from plml_tf.training.method import Metrics


class ProtoNet(AdamEpisodic):
    """L = CE(queries), with logits from the distances of flattened feature maps to prototypes."""

    head: Head = Prototypes()

    @classmethod
    def defaults(cls, quick: bool, data: TrainingData) -> dict[str, Any]:
        overrides = {"steps": 8000 if quick else 60_000, "schedule": "halves"}
        return super().defaults(quick, data) | overrides

    def learner(self) -> Learner:
        return Learner(self.network.backbone.embed_flattened, [self.head], InferenceMode.INDUCTIVE)

    def episode_loss(
        self, images: tf.Tensor, base_labels: tf.Tensor, key: tf.Tensor, dtype: tf.DType
    ) -> tuple[tf.Tensor, Metrics]:
        support, query, labels, unlabeled = self.split_episode(images)
        batch = tf.concat([support, query, unlabeled], 0)
        features = self.network.backbone.embed_flattened(batch, Mode.for_training(key, dtype))
        sizes = [self.support_size, query.shape[0], -1]
        support, query, unlabeled = tf.split(features[None], sizes, axis=1)
        support_labels = tf.one_hot(labels[None, : self.support_size], self.settings.ways)
        query_labels = labels[self.support_size :]
        logits = self.head.logits(Task(support, support_labels, query, unlabeled))[0]
        loss = compute_cross_entropy(logits, query_labels)
        accuracy = compute_accuracy(logits, query_labels)
        return loss, {"loss/few_shot": loss, "accuracy/queries": accuracy}

    def split_episode(self, images: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor, tf.Tensor]:
        """Returns the results of `split_support_query`, and an empty batch of unlabeled images."""
        return *self.split_support_query(images), images[0, :0]
