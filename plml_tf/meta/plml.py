"""PLML fine-tuning (section 4.2), and the Proto and EP baselines that it extends."""

import dataclasses
import functools
from typing import Any

import tensorflow as tf

from plml_tf.data.splits import TrainingData
from plml_tf.heads.head import Head, Task
from plml_tf.heads.inference_mode import InferenceMode
from plml_tf.heads.learner import Learner, create_standard_heads
from plml_tf.heads.propagation import LabelPropagation
from plml_tf.heads.prototypes import Prototypes
from plml_tf.meta.episodic import Episodic
from plml_tf.meta.noise_dropout import count_kept_queries, sort_by_anchor_distance
from plml_tf.models.layers import Mode
from plml_tf.models.network import Network
from plml_tf.models.smoothing import TransformerEncoderLayer
from plml_tf.training.losses import compute_accuracy, compute_cross_entropy
from plml_tf.training.method import Metrics

_QUICK_PSEUDO_LABEL_DEFAULTS = {
    "steps": 3000,
    "validate_every": 500,
    "ways": 10,
    "shots": 3,
    "queries": 7,
    "base_weight": 1.0,
}


class Proto(Episodic):
    """A prototypical network. L = CE(queries) + base_weight CE(c_b(Z), base label) (eq. 5, 6)."""

    supports_own_classes = True

    @classmethod
    def defaults(cls, quick: bool, data: TrainingData) -> dict[str, Any]:
        paper_defaults = super().defaults(quick, data) | {
            "base_weight": 0.0,
            "noise_dropout": False,
            "drop_rate": 0.1,
            "softmax_over_queries": False,
        }
        quick_defaults = {"steps": 300, "view": "weak", "validate_every": 100}
        return paper_defaults | quick_defaults if quick else paper_defaults

    def training_head(self, key: tf.Tensor) -> Head:
        """Returns the head that classifies a training episode, with dropout seeded by `key`."""
        return Prototypes()

    def learner(self) -> Learner:
        heads = create_standard_heads(LabelPropagation())
        return Learner(self.network.backbone.embed, heads, InferenceMode.INDUCTIVE)

    def episode_loss(
        self, images: tf.Tensor, base_labels: tf.Tensor, key: tf.Tensor, dtype: tf.DType
    ) -> tuple[tf.Tensor, Metrics]:
        backbone_key, head_key = tf.unstack(tf.random.split(key))
        mode = Mode.for_training(backbone_key, dtype)
        features = self.network.backbone.embed(tf.reshape(images, [-1, *images.shape[2:]]), mode)
        base_logits = self.network.classifier(features)
        base_loss = compute_cross_entropy(base_logits, tf.reshape(base_labels, [-1]))

        logits = self._compute_query_logits(tf.reshape(features, [*images.shape[:2], -1]), head_key)
        labels = tf.broadcast_to(tf.range(logits.shape[0])[:, None], logits.shape[:2])
        # The authors' code normalizes each class's score over the queries of equal rank.
        loss_logits = tf.transpose(logits) if self.settings.softmax_over_queries else logits
        few_shot_loss = compute_cross_entropy(loss_logits, labels)
        return few_shot_loss + self.settings.base_weight * base_loss, {
            "loss/few_shot": few_shot_loss,
            "loss/base": base_loss,
            "accuracy/queries": compute_accuracy(logits, labels),
        }

    def _compute_query_logits(self, features: tf.Tensor, key: tf.Tensor) -> tf.Tensor:
        """Maps features `[ways, shots + queries, width]` to logits `[ways, kept queries, ways]`."""
        settings = self.settings
        ways, _, width = features.shape
        kept_count = settings.queries
        if settings.noise_dropout:
            features = sort_by_anchor_distance(features)
            kept_count = count_kept_queries(settings.queries, settings.drop_rate)
        task = Task(
            support=tf.reshape(features[:, : settings.shots], [1, -1, width]),
            labels=tf.repeat(tf.eye(ways), settings.shots, axis=0)[None],
            query=tf.reshape(features[:, settings.shots :], [1, -1, width]),
        )
        # Dropped queries are excluded from the loss, but not from the attention or the graphs.
        return tf.reshape(self.training_head(key).logits(task), [ways, -1, ways])[:, :kept_count]


class EP(Proto):
    """Embedding propagation (Rodríguez et al., 2020): label propagation instead of prototypes."""

    def __init__(self, network: Network, data: TrainingData, settings: Any, seed: int) -> None:
        super().__init__(network, data, settings, seed)
        self.transformer = None
        if settings.transformer:
            width = network.backbone.width
            self.transformer = TransformerEncoderLayer(width, settings.transformer_dropout)
            self.layers["smoother"] = self.transformer
        self._head = LabelPropagation(
            self.transformer, settings.embedding_alpha, settings.label_alpha
        )

    @classmethod
    def defaults(cls, quick: bool, data: TrainingData) -> dict[str, Any]:
        return super().defaults(quick, data) | {
            "base_weight": 0.1,
            "embedding_alpha": 0.5,
            "label_alpha": 0.2,
            "transformer": False,
            "transformer_dropout": 0.1,
        }

    def training_head(self, key: tf.Tensor) -> Head:
        if self.transformer is None:
            return self._head
        smoother = functools.partial(self.transformer.call_with_dropout, key=key)
        return dataclasses.replace(self._head, smoother=smoother)

    def learner(self) -> Learner:
        heads = create_standard_heads(self._head)
        return Learner(self.network.backbone.embed, heads, InferenceMode.TRANSDUCTIVE)


class PLMLProto(Proto):
    """Proto on pseudo-labels, with the base-class loss term."""

    @classmethod
    def defaults(cls, quick: bool, data: TrainingData) -> dict[str, Any]:
        paper_defaults = super().defaults(quick, data) | {"pseudo_labels": True, "base_weight": 0.1}
        return paper_defaults | _QUICK_PSEUDO_LABEL_DEFAULTS if quick else paper_defaults


class PLMLEP(EP):
    """EP on pseudo-labels, with a Transformer layer and noise dropout to resist label noise."""

    @classmethod
    def defaults(cls, quick: bool, data: TrainingData) -> dict[str, Any]:
        paper_defaults = super().defaults(quick, data) | {
            "pseudo_labels": True,
            "transformer": True,
            "noise_dropout": True,
        }
        return paper_defaults | _QUICK_PSEUDO_LABEL_DEFAULTS if quick else paper_defaults
