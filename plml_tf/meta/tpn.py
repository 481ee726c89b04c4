"""The Transductive Propagation Network (Liu et al., 2019; GP-MAML, section 3.2)."""

from typing import Any

import tensorflow as tf

from plml_tf.data.splits import TrainingData
from plml_tf.heads.inference_mode import InferenceMode
from plml_tf.heads.learner import Learner
from plml_tf.heads.prototypes import Prototypes
from plml_tf.heads.tpn import TPNHead
from plml_tf.meta.episodic import Episodic
from plml_tf.models.layers import Mode
from plml_tf.models.length_scales import LengthScales
from plml_tf.models.network import Network
from plml_tf.training.losses import compute_accuracy, compute_cross_entropy
from plml_tf.training.method import Method, Metrics

GRAPH_DEFAULTS = {"neighbors": 20, "label_alpha": 0.99}


def add_graph_head(method: Method) -> TPNHead:
    """Adds a trainable `LengthScales` layer to `method`, and returns the head that uses it."""
    map_shape = method.network.backbone.compute_map_shape(method.data.labeled.image_size)
    length_scales = LengthScales(map_shape)
    method.layers["length_scales"] = length_scales
    return TPNHead(length_scales, method.settings.neighbors, method.settings.label_alpha)


class AdamEpisodic(Episodic):
    """Episodic training with the defaults of the GP-MAML paper: Adam, on one-shot episodes."""

    @classmethod
    def defaults(cls, quick: bool, data: TrainingData) -> dict[str, Any]:
        return super().defaults(quick, data) | {
            "optimizer": "adam",
            "learning_rate": 1e-3,
            "weight_decay": 0.0,
            "shots": 1,
        }

    @classmethod
    def defaults_beside(cls, backbone: str, pretrained_on_unlabeled: bool) -> dict[str, Any]:
        return {"pseudo_labels": pretrained_on_unlabeled}


class TPN(AdamEpisodic):
    """L = CE(F, labels), for the propagated scores F of both the support set and the queries."""

    def __init__(self, network: Network, data: TrainingData, settings: Any, seed: int) -> None:
        super().__init__(network, data, settings, seed)
        self._graph_head = add_graph_head(self)

    @classmethod
    def defaults(cls, quick: bool, data: TrainingData) -> dict[str, Any]:
        overrides = {"steps": 8000 if quick else 60_000, "schedule": "halves"}
        return super().defaults(quick, data) | GRAPH_DEFAULTS | overrides

    def learner(self) -> Learner:
        heads = [Prototypes(), self._graph_head]
        return Learner(self.network.backbone.embed_flattened, heads, InferenceMode.TRANSDUCTIVE)

    def episode_loss(
        self, images: tf.Tensor, base_labels: tf.Tensor, key: tf.Tensor, dtype: tf.DType
    ) -> tuple[tf.Tensor, Metrics]:
        images, labels = self.interleave_classes(images)
        features = self.network.backbone.embed_flattened(images, Mode.for_training(key, dtype))
        support_size = self.support_size
        support_labels = tf.one_hot(labels[:support_size], self.settings.ways)
        scores = self._graph_head.compute_scores(features, support_labels)
        loss = compute_cross_entropy(scores, labels)
        return loss, {
            "loss/graph": loss,
            "accuracy/queries": compute_accuracy(scores[support_size:], labels[support_size:]),
        }
