"""The base class of pretraining methods: a batch of labeled images per step."""

import dataclasses
from typing import Any

import numpy as np
import tensorflow as tf

from plml_tf.constants import RandomPurpose
from plml_tf.data.batches import sample_batch_indices
from plml_tf.data.splits import TrainingData
from plml_tf.errors import UserError
from plml_tf.heads.inference_mode import InferenceMode
from plml_tf.heads.learner import Learner, create_standard_heads
from plml_tf.heads.propagation import LabelPropagation
from plml_tf.models.layers import Mode
from plml_tf.training.method import Batch, Method
from plml_tf.training.schedules import PLATEAU_DEFAULTS


class Pretraining(Method):
    """Supplies augmented `labeled_images` `[batch_size, size, size, 3]` and their `labels`."""

    image_fields: tuple[str, ...] = ("labeled_images",)

    @classmethod
    def defaults(cls, quick: bool, data: TrainingData) -> dict[str, Any]:
        schedule = {} if quick else PLATEAU_DEFAULTS
        return super().defaults(quick, data) | schedule | {"batch_size": 64, "view": "weak"}

    def learner(self) -> Learner:
        heads = create_standard_heads(LabelPropagation())
        return Learner(self.network.backbone.embed, heads, InferenceMode.TRANSDUCTIVE)

    def sample_indices(self, step: int) -> dict[str, np.ndarray]:
        labeled, batch_size = self.data.labeled, self.settings.batch_size
        indices = sample_batch_indices(
            len(labeled), batch_size, self.seed, RandomPurpose.LABELED_BATCH, step
        )
        return {"labeled_images": labeled.store_indices[indices], "labels": labeled.labels[indices]}

    def create_views(self, batch: Batch, key: tf.Tensor) -> Batch:
        images = self.view(batch["labeled_images"], key)
        return {"labeled_images": images, "labels": batch["labels"]}


def require_unlabeled(method_name: str, data: TrainingData) -> None:
    """Raises `UserError` if `data` has no unlabeled images."""
    if not len(data.unlabeled):
        raise UserError(
            f"pretrain.method={method_name} needs unlabeled images, and data.labels_per_class "
            "leaves none. Lower data.labels_per_class, or set pretrain.method=base."
        )


def create_training_mode(key: tf.Tensor, dtype: tf.DType) -> Mode:
    """Returns a training mode whose batch statistics span all replicas."""
    return dataclasses.replace(Mode.for_training(key, dtype), across_replicas=True)


def gather_from_replicas(shard: tf.Tensor) -> tf.Tensor:
    """Concatenates every replica's `shard` along the first axis, in replica order."""
    context = tf.distribute.get_replica_context()
    return context.all_gather(shard, axis=0) if context.num_replicas_in_sync > 1 else shard
