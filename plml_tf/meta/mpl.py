"""M-PL: MAML with per-class pseudo-labels, the baseline of PLATINUM (Li et al., 2022)."""

import dataclasses
from typing import Any

import numpy as np
import tensorflow as tf

from plml_tf.data.splits import TrainingData
from plml_tf.errors import UserError
from plml_tf.heads.head import Head
from plml_tf.heads.inference_mode import InferenceMode
from plml_tf.heads.inner_loop import BATCH_STATISTICS
from plml_tf.heads.learner import Learner
from plml_tf.heads.maml import MAMLHead
from plml_tf.heads.mpl import MPLHead, compute_ramp_weight
from plml_tf.meta.maml import MAML
from plml_tf.meta.semi_supervised import SemiSupervisedEpisodic
from plml_tf.training.losses import compute_accuracy, compute_cross_entropy
from plml_tf.training.method import Batch, Metrics

# The first 100 of the reference implementation's 400 epochs.
_RAMP_UP_FRACTION = 0.25


class MPL(SemiSupervisedEpisodic, MAML):
    """L = CE(queries) + ramp(step) CE(outer-loop picks), both at the adapted weights."""

    @classmethod
    def defaults(cls, quick: bool, data: TrainingData) -> dict[str, Any]:
        paper_defaults = super().defaults(quick, data) | {
            "steps": 40_000,
            "learning_rate": 1e-4,
            "schedule": "constant",
            "keep_best": True,
            "episodes_per_step": 1,
            "inner_rate": 1e-3,
            "inner_steps": 5,
            "test_steps": 10,
            "unlabeled": 50,
            "inner_picks": 5,
            "outer_picks": 15,
        }
        quick_defaults = {
            "steps": 1500,
            "learning_rate": 1e-3,
            "schedule": "cosine",
            "validate_every": 500,
            "inner_rate": 0.05,
            "inner_steps": 2,
            "test_steps": 3,
            "unlabeled": 20,
            "outer_picks": 5,
        }
        return paper_defaults | quick_defaults if quick else paper_defaults

    @classmethod
    def check(cls, settings: Any, data: TrainingData) -> None:
        super().check(settings, data)
        if max(settings.inner_picks, settings.outer_picks) > settings.unlabeled:
            raise UserError(
                f"meta.inner_picks={settings.inner_picks} and "
                f"meta.outer_picks={settings.outer_picks} must not exceed "
                f"meta.unlabeled={settings.unlabeled}."
            )

    def learner(self) -> Learner:
        inner_loop = dataclasses.replace(self.test_inner_loop, steps=self.settings.test_steps)
        heads: list[Head] = [
            MAMLHead(self.settings.method, inner_loop),
            MPLHead(self.settings.method, inner_loop, self.settings.inner_picks),
        ]
        return Learner(self.network.backbone.embed_flattened, heads, InferenceMode.SEMI_SUPERVISED)

    def sample_indices(self, step: int) -> dict[str, np.ndarray]:
        ramp_weight = compute_ramp_weight(step / (_RAMP_UP_FRACTION * self.settings.steps))
        return super().sample_indices(step) | {
            "ramp": np.full(self.settings.episodes_per_step, ramp_weight, np.float32)
        }

    def loss(self, batch: Batch, key: tf.Tensor, dtype: tf.DType) -> tuple[tf.Tensor, Metrics]:
        loss, metrics = super().loss(batch, key, dtype)
        return loss + batch["ramp"][0] * metrics["loss/unlabeled"], metrics

    def episode_loss(
        self, images: tf.Tensor, base_labels: tf.Tensor, key: tf.Tensor, dtype: tf.DType
    ) -> tuple[tf.Tensor, Metrics]:
        support, query, labels, unlabeled = self.split_episode(images)
        settings = self.settings
        support_labels = tf.one_hot(labels[: self.support_size], settings.ways)
        query_labels = labels[self.support_size :]
        head = MPLHead(settings.method, self.inner_loop, settings.inner_picks)
        weights, is_used = head.adapt(support, support_labels, unlabeled, update_statistics=True)
        pick_indices, pick_labels = head.select_top_images(
            weights, support_labels, unlabeled, settings.outer_picks, is_used
        )

        outer_images = tf.concat([query, tf.gather(unlabeled, pick_indices)], 0)
        mode = dataclasses.replace(BATCH_STATISTICS, dtype=dtype, gradient_dtype=dtype)
        features = self.inner_loop.compute_features(weights, outer_images, mode)
        logits = self.inner_loop.compute_logits(weights, features, support_labels)
        query_logits, pick_logits = tf.split(logits, [query.shape[0], -1])
        loss = compute_cross_entropy(query_logits, query_labels)
        pick_loss = -tf.reduce_sum(pick_labels * tf.nn.log_softmax(pick_logits))
        return loss, {
            "loss/few_shot": loss,
            "loss/unlabeled": tf.math.divide_no_nan(pick_loss, tf.reduce_sum(pick_labels)),
            "accuracy/queries": compute_accuracy(query_logits, query_labels),
        }
