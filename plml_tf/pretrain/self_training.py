"""Self-training in rounds: the EMA network pseudo-labels images, and trains on confident ones."""

from typing import Any

import keras
import numpy as np
import tensorflow as tf

from plml_tf.constants import RandomPurpose
from plml_tf.data.splits import TrainingData
from plml_tf.distribute.inference import BatchedFunction
from plml_tf.models.network import Network
from plml_tf.pretrain.labeled import Pretraining, create_training_mode, require_unlabeled
from plml_tf.pretrain.soft_labels import SoftLabels, normalize_sinkhorn, select_confident_per_class
from plml_tf.training.losses import compute_accuracy
from plml_tf.training.method import Batch, Metrics
from plml_tf.utils import randomness

MUON_DEFAULTS = {"optimizer": "muon", "learning_rate": 0.005, "weight_decay": 0.2}
# Truncating the soft labels makes their memory independent of the number of classes.
_TOP_K = 10
# The checkpoint key and dtype of each field of `SoftLabels`.
_STATE_DTYPES = {"classes": "int64", "shares": "float32"}


class SelfTraining(Pretraining):
    """L = CE(labeled and selected unlabeled images, their true or soft labels).

    `state` holds the `SoftLabels` of the current round.
    """

    reads_unlabeled = True
    image_fields = ("images",)

    def __init__(self, network: Network, data: TrainingData, settings: Any, seed: int) -> None:
        super().__init__(network, data, settings, seed)
        self._num_classes = len(data.labeled.class_names)
        shape = (len(data.unlabeled), min(_TOP_K, self._num_classes))
        for name, dtype in _STATE_DTYPES.items():
            self.state[name] = keras.Variable("zeros", shape, dtype, trainable=False)
        self._predict_batched = BatchedFunction(self._predict_top_k, self.worker_group)
        self._round_cache: tuple[int, SoftLabels, list[np.ndarray]] | None = None

    @classmethod
    def defaults(cls, quick: bool, data: TrainingData) -> dict[str, Any]:
        return super().defaults(quick, data) | {
            "steps": 12_000 if quick else 120_000,
            "rounds": 12 if quick else 30,
            "supervised_share": 0.12 if quick else 0.03,
            **MUON_DEFAULTS,
            "schedule": "cosine",
            "average_decay": 0.99,
            "keep_best": False,
            "validate_every": 2500,
            "view": "strong",
            "operations": 1,
            "batch_size": 32,
            "unlabeled_ratio": 3,
            "first_share": 0.15,
            "temperature": 0.5,
            "evenness": 0.8,
        }

    @classmethod
    def check(cls, settings: Any, data: TrainingData) -> None:
        require_unlabeled(settings.method, data)

    def phase_starts(self) -> list[int]:
        num_steps = self.settings.steps
        first_start = max(int(self.settings.supervised_share * num_steps), 1)
        starts = np.linspace(first_start, num_steps, self.settings.rounds, endpoint=False)
        return sorted({int(start) for start in starts if start < num_steps})

    def before_phase(self) -> None:
        predictions = SoftLabels(*self._predict_batched(self.data.unlabeled))
        labels = normalize_sinkhorn(predictions, self._num_classes, self.settings.evenness)
        for name, values in zip(_STATE_DTYPES, labels, strict=True):
            self.state[name].assign(values)

    def _predict_top_k(self, images: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """Returns the top classes and sharpened probabilities `[n, k]`, averaged over flips."""
        views = [images, images[:, :, ::-1]] if self.settings.flip else [images]
        logits = [self.network.classifier(self.network.backbone.embed(view)) for view in views]
        log_probabilities = tf.reduce_logsumexp(tf.nn.log_softmax(logits), 0)
        top_k = tf.math.top_k(log_probabilities, self.state["classes"].shape[1])
        return top_k.indices, tf.nn.softmax(top_k.values / self.settings.temperature)

    def _get_round_labels(self, round_index: int) -> tuple[SoftLabels, list[np.ndarray]]:
        """Returns the current soft labels, and the indices of each class's selected images."""
        if self._round_cache is None or self._round_cache[0] != round_index:
            labels = SoftLabels(*(self.state[name].numpy() for name in _STATE_DTYPES))
            last_round = max(len(self.phase_starts()) - 1, 1)
            fraction = np.interp(round_index, [0, last_round], [self.settings.first_share, 1])
            class_indices = select_confident_per_class(labels, self._num_classes, float(fraction))
            self._round_cache = round_index, labels, class_indices
        return self._round_cache[1:]

    def sample_indices(self, step: int) -> dict[str, np.ndarray]:
        labeled = super().sample_indices(step)
        images = labeled["labeled_images"]
        targets = (labeled["labels"][:, None] == np.arange(self._num_classes)).astype(np.float32)
        started_rounds = sum(start <= step for start in self.phase_starts())
        if not started_rounds:
            return {"images": images, "targets": targets}
        labels, class_indices = self._get_round_labels(started_rounds - 1)
        rng = randomness.create_rng(self.seed, RandomPurpose.ADMITTED, step)
        # Classes are sampled uniformly, so that a large one does not grow from round to round.
        classes = rng.randint(len(class_indices), size=self.settings.unlabeled_ratio * len(images))
        pools = [class_indices[class_index] for class_index in classes]
        offsets = rng.randint([len(pool) for pool in pools])
        indices = np.array([pool[offset] for pool, offset in zip(pools, offsets, strict=True)])
        soft_targets = np.zeros((len(indices), self._num_classes), np.float32)
        np.put_along_axis(soft_targets, labels.classes[indices], labels.probabilities[indices], 1)
        return {
            "images": np.concatenate([images, self.data.unlabeled.store_indices[indices]]),
            "targets": np.concatenate([targets, soft_targets]),
        }

    def create_views(self, batch: Batch, key: tf.Tensor) -> Batch:
        return batch | {"images": self.view(batch["images"], key)}

    def loss(self, batch: Batch, key: tf.Tensor, dtype: tf.DType) -> tuple[tf.Tensor, Metrics]:
        features = self.network.backbone.embed(batch["images"], create_training_mode(key, dtype))
        logits, targets = self.network.classifier(features), batch["targets"]
        loss = tf.reduce_mean(tf.nn.softmax_cross_entropy_with_logits(targets, logits))
        accuracy = compute_accuracy(logits, tf.argmax(targets, -1, tf.int32))
        return loss, {"accuracy/targets": accuracy}
