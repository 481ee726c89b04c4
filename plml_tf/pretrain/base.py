"""Base: supervised pretraining with rotation prediction (Rodríguez et al., 2020)."""

from typing import Any

import tensorflow as tf

from plml_tf.data.splits import TrainingData
from plml_tf.heads.graph import propagate_embeddings
from plml_tf.models.layers import build_dense
from plml_tf.models.network import Network
from plml_tf.pretrain.labeled import Pretraining, create_training_mode, gather_from_replicas
from plml_tf.training.losses import compute_accuracy, compute_cross_entropy
from plml_tf.training.method import Batch, Metrics

_NUM_ROTATIONS = 4
_PAPER_BATCH_SIZE, _PAPER_EPOCHS = 128, 200


class Base(Pretraining):
    """L = CE(c_b(EP(Z)), label) + CE(rotation head(Z), rotation), on labeled images only."""

    def __init__(self, network: Network, data: TrainingData, settings: Any, seed: int) -> None:
        super().__init__(network, data, settings, seed)
        if settings.rotations:
            self.layers["rotation_head"] = build_dense(network.backbone.width, _NUM_ROTATIONS)

    @classmethod
    def defaults(cls, quick: bool, data: TrainingData) -> dict[str, Any]:
        steps_per_epoch = max(len(data.labeled) // _PAPER_BATCH_SIZE, 1)
        paper_defaults = super().defaults(quick, data) | {
            "steps": _PAPER_EPOCHS * steps_per_epoch,
            "validate_every": steps_per_epoch,
            "learning_rate": 0.1,
            "batch_size": _PAPER_BATCH_SIZE,
            "view": "plain",
            "rotations": True,
            "embedding_alpha": 0.5,
        }
        quick_defaults = {
            "steps": 6000,
            "weight_decay": 3e-3,
            "validate_every": 1000,
            "batch_size": 64,
            "view": "strong",
            "operations": 2,
            "rotations": False,
        }
        return paper_defaults | quick_defaults if quick else paper_defaults

    def create_views(self, batch: Batch, key: tf.Tensor) -> Batch:
        batch = super().create_views(batch, key)
        if not self.settings.rotations:
            return batch
        images = batch["labeled_images"]
        batch_size, *image_shape = images.shape
        # Rotation-major order makes a shard's views equal the shard of the global batch's views.
        rotated = [tf.image.rot90(images, rotation) for rotation in range(_NUM_ROTATIONS)]
        return {
            "labeled_images": tf.reshape(rotated, [_NUM_ROTATIONS * batch_size, *image_shape]),
            "labels": tf.tile(batch["labels"], [_NUM_ROTATIONS]),
            "turns": tf.repeat(tf.range(_NUM_ROTATIONS), batch_size),
        }

    def loss(self, batch: Batch, key: tf.Tensor, dtype: tf.DType) -> tuple[tf.Tensor, Metrics]:
        mode = create_training_mode(key, dtype)
        features = self.network.backbone.embed(batch["labeled_images"], mode)
        # The graph spans the global batch, so every replica computes the whole classification term.
        embeddings, labels = gather_from_replicas(features), gather_from_replicas(batch["labels"])
        if self.settings.embedding_alpha:
            embeddings = propagate_embeddings(embeddings[None], self.settings.embedding_alpha)[0]
        logits = self.network.classifier(embeddings)
        losses = {"loss/labeled": compute_cross_entropy(logits, labels)}
        if self.settings.rotations:
            rotation_logits = self.layers["rotation_head"](features)
            losses["loss/rotation"] = compute_cross_entropy(rotation_logits, batch["turns"])
        return sum(losses.values()), losses | {"accuracy/labeled": compute_accuracy(logits, labels)}
