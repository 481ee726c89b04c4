"""GP-MAML, GP-ANIL and GP-BOIL (section 3.3): adaptation to pseudo-labeled queries."""

import dataclasses
from typing import Any

import tensorflow as tf

from plml_tf.data.splits import TrainingData
from plml_tf.heads.inner_loop import BATCH_STATISTICS
from plml_tf.heads.maml import GPMAMLHead, compute_graph_features
from plml_tf.heads.picking import pick_adaptively
from plml_tf.meta.maml import ANIL, BOIL, MAML
from plml_tf.meta.tpn import GRAPH_DEFAULTS, add_graph_head
from plml_tf.models.network import Network
from plml_tf.training.losses import compute_accuracy, compute_cross_entropy
from plml_tf.training.method import Batch, Metrics


class GPMAML(MAML):
    """L = CE(queries; theta adapted to the support set and the picks) + CE(F, labels)."""

    def __init__(self, network: Network, data: TrainingData, settings: Any, seed: int) -> None:
        super().__init__(network, data, settings, seed)
        self._graph_head = add_graph_head(self)

    @classmethod
    def defaults(cls, quick: bool, data: TrainingData) -> dict[str, Any]:
        return super().defaults(quick, data) | GRAPH_DEFAULTS | {"graph_trains_body": True}

    def create_picking_head(self) -> GPMAMLHead:
        return GPMAMLHead(self.settings.method, self.test_inner_loop, self._graph_head)

    create_transductive_head = create_picking_head

    def loss(self, batch: Batch, key: tf.Tensor, dtype: tf.DType) -> tuple[tf.Tensor, Metrics]:
        loss, metrics = super().loss(batch, key, dtype)
        # NaN if nothing was picked. The metric logger skips NaN values.
        metrics["picks/accuracy"] = 100 * metrics.pop("picks/correct") / metrics["picks/count"]
        return loss, metrics

    def episode_loss(
        self, images: tf.Tensor, base_labels: tf.Tensor, key: tf.Tensor, dtype: tf.DType
    ) -> tuple[tf.Tensor, Metrics]:
        images, labels = self.interleave_classes(images)
        support_size = self.support_size
        one_hot_labels = tf.one_hot(labels, self.settings.ways)
        support_labels, query_labels = tf.split(one_hot_labels, [support_size, -1])

        mode = dataclasses.replace(BATCH_STATISTICS, dtype=dtype, gradient_dtype=dtype)
        features = compute_graph_features(self.inner_loop, images, support_labels, mode)
        if not self.settings.graph_trains_body:
            features = tf.stop_gradient(features)
        scores = self._graph_head.compute_scores(features, support_labels)
        graph_loss = compute_cross_entropy(scores, labels)
        picks = tf.stop_gradient(pick_adaptively(scores[support_size:], support_labels))

        query_loss, metrics = self.compute_query_loss(images, labels, dtype, picks)
        return query_loss + graph_loss, metrics | {
            "loss/graph": graph_loss,
            "accuracy/graph": compute_accuracy(scores[support_size:], labels[support_size:]),
            "picks/count": tf.reduce_sum(picks),
            "picks/correct": tf.reduce_sum(picks * query_labels),
            "picks/none_share": 1 - tf.reduce_max(picks),
        }


class GPANIL(GPMAML, ANIL):
    """GP-MAML that adapts only the head, so the graph uses the unadapted backbone."""


class GPBOIL(GPMAML, BOIL):
    """GP-MAML that adapts only the backbone. It is the paper's most accurate variant."""
