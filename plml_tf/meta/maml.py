"""MAML (Finn et al., 2017), ANIL (Raghu et al., 2020) and BOIL (Oh et al., 2021)."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from plml_tf.data.splits import TrainingData
from plml_tf.heads.head import Head
from plml_tf.heads.inference_mode import InferenceMode
from plml_tf.heads.inner_loop import BATCH_STATISTICS, InnerLoop
from plml_tf.heads.learner import Learner
from plml_tf.heads.maml import GPMAMLHead, MAMLHead, TransductiveMAMLHead, compute_query_logits
from plml_tf.heads.picking import pick_adaptively, pick_all
from plml_tf.meta.tpn import AdamEpisodic
from plml_tf.models.layers import build_dense
from plml_tf.models.network import Network
from plml_tf.training.losses import compute_accuracy, compute_cross_entropy
from plml_tf.training.method import Metrics


class MAML(AdamEpisodic):
    """L = CE(queries; theta - inner_rate grad CE(support; theta)) (GP-MAML, equations 1 and 2)."""

    supports_ablations = True
    adapts_backbone = True
    adapts_head = True

    def __init__(self, network: Network, data: TrainingData, settings: Any, seed: int) -> None:
        super().__init__(network, data, settings, seed)
        width = math.prod(network.backbone.compute_map_shape(data.labeled.image_size))
        self.layers["head"] = build_dense(width, settings.ways)
        self.inner_loop = InnerLoop(
            network.backbone,
            self.layers["head"],
            backbone_learning_rate=settings.inner_rate if self.adapts_backbone else 0.0,
            head_learning_rate=settings.inner_rate if self.adapts_head else 0.0,
            steps=settings.inner_steps,
            first_order=settings.first_order,
        )
        # First order gives the same adapted weights, and inference does not differentiate them.
        self.test_inner_loop = dataclasses.replace(self.inner_loop, first_order=True)

    @classmethod
    def defaults(cls, quick: bool, data: TrainingData) -> dict[str, Any]:
        return super().defaults(quick, data) | {
            "steps": 2000 if quick else 30_000,
            "schedule": "tenths",
            "keep_best": False,
            "validate_every": 1000,
            "episodes_per_step": 4,
            "inner_rate": 0.5,
            "inner_steps": 1,
            "first_order": False,
        }

    @classmethod
    def defaults_beside(cls, backbone: str, pretrained_on_unlabeled: bool) -> dict[str, Any]:
        overrides = {"inner_rate": 0.3, "learning_rate": 6e-4} if backbone == "resnet12" else {}
        return super().defaults_beside(backbone, pretrained_on_unlabeled) | overrides

    @classmethod
    def get_max_ways(cls, settings: Any) -> int | None:
        return settings.ways

    def learner(self) -> Learner:
        heads: list[Head] = [
            MAMLHead(self.settings.method, self.test_inner_loop),
            self.create_transductive_head(),
        ]
        return Learner(self.network.backbone.embed_flattened, heads, InferenceMode.TRANSDUCTIVE)

    def create_transductive_head(self) -> TransductiveMAMLHead:
        return TransductiveMAMLHead(self.settings.method, self.test_inner_loop)

    def create_picking_head(self) -> GPMAMLHead:
        return GPMAMLHead(self.settings.method, self.test_inner_loop)

    def create_ablation_heads(
        self, names: Sequence[str], max_picks: Sequence[int]
    ) -> dict[str, Head]:
        """Returns the heads of the paper's Tables 1 and 2 (`names`) and Figure 2 (`max_picks`)."""
        pick_functions = {"w_qry": pick_all, "w_ap": pick_adaptively}
        heads: dict[str, Head] = {
            name: GPMAMLHead(self.settings.method, self.test_inner_loop, pick=pick_functions[name])
            for name in names
        }
        for limit in max_picks:
            pick = functools.partial(pick_adaptively, max_per_class=limit)
            heads[f"max_picks_{limit}"] = dataclasses.replace(self.create_picking_head(), pick=pick)
        return heads

    def episode_loss(
        self, images: tf.Tensor, base_labels: tf.Tensor, key: tf.Tensor, dtype: tf.DType
    ) -> tuple[tf.Tensor, Metrics]:
        return self.compute_query_loss(*self.interleave_classes(images), dtype)

    def compute_query_loss(
        self,
        images: tf.Tensor,
        labels: tf.Tensor,
        dtype: tf.DType,
        picks: tf.Tensor | None = None,
    ) -> tuple[tf.Tensor, Metrics]:
        """Adapts to the support set and any `picks`, and returns the query loss and metrics.

        Args:
            images: `[n, size, size, 3]`, support set first.
            labels: `[n]`.
            picks: One-hot pseudo-labels `[queries, ways]`, with zero rows for unpicked queries.
        """
        support_labels = tf.one_hot(labels[: self.support_size], self.settings.ways)
        query_labels = labels[self.support_size :]
        mode = dataclasses.replace(BATCH_STATISTICS, dtype=dtype, gradient_dtype=dtype)
        # Only the export's `embed` signature reads the running statistics.
        logits = compute_query_logits(
            self.inner_loop, images, support_labels, picks, mode, update_statistics=True
        )
        loss = compute_cross_entropy(logits, query_labels)
        accuracy = compute_accuracy(logits, query_labels)
        return loss, {"loss/few_shot": loss, "accuracy/queries": accuracy}


class ANIL(MAML):
    """MAML that adapts only the head (equation 3)."""

    adapts_backbone = False


class BOIL(MAML):
    """MAML that adapts only the backbone (equation 4)."""

    adapts_head = False
