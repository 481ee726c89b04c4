"""FixMatch (Sohn et al., 2020): a confident prediction on a weak view labels a strong view."""

import dataclasses
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from plml_tf.constants import RandomPurpose
from plml_tf.data.batches import sample_batch_indices
from plml_tf.data.random_draws import split_key
from plml_tf.data.splits import TrainingData
from plml_tf.models.layers import Mode
from plml_tf.pretrain.labeled import Pretraining, create_training_mode, require_unlabeled
from plml_tf.training.losses import compute_accuracy, compute_cross_entropy
from plml_tf.training.method import Batch, Metrics

_VIEW_NAMES = ("labeled_images", "strong_views", "weak_views")


class PseudoLabels(NamedTuple):
    """The predicted class `[n]` of each unlabeled image, and its loss weight `[n]`."""

    classes: tf.Tensor
    weights: tf.Tensor


class FixMatch(Pretraining):
    """L = CE(labeled) + mean over unlabeled images of w CE(strong view, weak view's argmax)."""

    reads_unlabeled = True
    image_fields = ("labeled_images", "unlabeled")

    @classmethod
    def defaults(cls, quick: bool, data: TrainingData) -> dict[str, Any]:
        paper_defaults = super().defaults(quick, data) | {
            "steps": 2**20,
            "learning_rate": 0.03,
            "schedule": "partial_cosine",
            "weight_decay": 1e-3,
            "average_decay": 0.999,
            "keep_best": False,
            "validate_every": 5000,
            "unlabeled_ratio": 7,
            "threshold": 0.95,
            "weak_view_apart": False,
            "supervised_share": 0.0,
            "decay_norms": False,
        }
        quick_defaults = {
            "steps": 7000,
            "learning_rate": 0.1,
            "schedule": "cosine",
            "weight_decay": 3e-3,
            "average_decay": 0.99,
            "validate_every": 1000,
            "view": "strong",
            "operations": 2,
            "unlabeled_ratio": 1,
            "threshold": 0.7,
            "weak_view_apart": True,
            "supervised_share": 0.8,
            "decay_norms": True,
        }
        return paper_defaults | quick_defaults if quick else paper_defaults

    @classmethod
    def check(cls, settings: Any, data: TrainingData) -> None:
        require_unlabeled(settings.method, data)

    def decays(self, variable: keras.Variable) -> bool:
        return self.settings.decay_norms or len(variable.shape) > 1

    def phase_starts(self) -> list[int]:
        return [int(self.settings.supervised_share * self.settings.steps)]

    def sample_indices(self, step: int) -> dict[str, np.ndarray]:
        # An untrained network minimizes the consistency loss by collapsing to one class, and a
        # short run never recovers from that.
        if step < self.phase_starts()[0]:
            return super().sample_indices(step)
        unlabeled = self.data.unlabeled
        batch_size = self.settings.unlabeled_ratio * self.settings.batch_size
        indices = sample_batch_indices(
            len(unlabeled), batch_size, self.seed, RandomPurpose.UNLABELED_BATCH, step
        )
        return super().sample_indices(step) | {
            "unlabeled": unlabeled.store_indices[indices],
            "positions": indices.astype(np.int32),  # A GPU cannot all-gather int64.
        }

    def create_views(self, batch: Batch, key: tf.Tensor) -> Batch:
        if "unlabeled" not in batch:
            return super().create_views(batch, key)
        labeled_key, weak_key, strong_key = split_key(key, 3)
        return super().create_views(batch, labeled_key) | {
            "weak_views": self.augmenter.weak(batch["unlabeled"], weak_key),
            "strong_views": self.augmenter.strong(batch["unlabeled"], strong_key),
            "positions": batch["positions"],
        }

    def accept(
        self, confidence: tf.Tensor, predictions: tf.Tensor, indices: tf.Tensor
    ) -> tf.Tensor:
        """Returns the loss weight w `[n]` of each pseudo-label.

        Args:
            confidence: `[n]`, the top probability on each weak view.
            predictions: `[n]`, the class that has that probability.
            indices: `[n]`, the images' indices in `data.unlabeled`.
        """
        return tf.cast(confidence >= self.settings.threshold, tf.float32)

    def loss(self, batch: Batch, key: tf.Tensor, dtype: tf.DType) -> tuple[tf.Tensor, Metrics]:
        views = {name: batch[name] for name in _VIEW_NAMES if name in batch}
        features, pseudo_labels = {}, None
        if self.settings.weak_view_apart and "weak_views" in views:
            # With their own batch statistics, the weak views need no backward pass.
            mode = create_training_mode(tf.random.fold_in(key, 1), dtype)
            mode = dataclasses.replace(mode, update_statistics=False, gradient_dtype=None)
            features = self._embed_views({"weak_views": views.pop("weak_views")}, mode)
        features |= self._embed_views(views, create_training_mode(key, dtype))
        if "weak_views" in features:
            logits = tf.stop_gradient(self.network.classifier(features["weak_views"]))
            predictions = tf.argmax(logits, -1, tf.int32)
            confidence = tf.reduce_max(tf.nn.softmax(logits), -1)
            weights = self.accept(confidence, predictions, batch["positions"])
            pseudo_labels = PseudoLabels(predictions, weights)
        return self.compute_feature_loss(features, batch["labels"], pseudo_labels)

    def compute_feature_loss(
        self, features: Batch, labels: tf.Tensor, pseudo_labels: PseudoLabels | None
    ) -> tuple[tf.Tensor, Metrics]:
        """Returns the loss and metrics from the `features` `[n, width]` of each view.

        `pseudo_labels` is None during the supervised phase.
        """
        logits = self.network.classifier(features["labeled_images"])
        loss = compute_cross_entropy(logits, labels)
        metrics = {"loss/labeled": loss, "accuracy/labeled": compute_accuracy(logits, labels)}
        if pseudo_labels is not None:
            logits = self.network.classifier(features["strong_views"])
            metrics["loss/unlabeled"] = compute_cross_entropy(logits, *pseudo_labels)
            metrics["pseudo_labels/accepted_share"] = tf.reduce_mean(pseudo_labels.weights)
            loss += metrics["loss/unlabeled"]
        return loss, metrics

    def _embed_views(self, views: Batch, mode: Mode) -> Batch:
        """Embeds all `views` in one forward pass, with shared batch statistics."""
        features = self.network.backbone.embed(tf.concat(list(views.values()), axis=0), mode)
        sizes = [images.shape[0] for images in views.values()]
        return dict(zip(views, tf.split(features, sizes), strict=True))
