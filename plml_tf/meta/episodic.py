"""The base class of meta-training methods: episodes of labeled or pseudo-labeled images."""

from typing import Any

import numpy as np
import tensorflow as tf

from plml_tf.constants import RandomPurpose
from plml_tf.data.episodes import EpisodeShape, require_enough_images, sample_classes
from plml_tf.data.splits import TrainingData
from plml_tf.errors import UserError
from plml_tf.models.network import Network
from plml_tf.training.method import Batch, Method, Metrics
from plml_tf.training.schedules import PLATEAU_DEFAULTS
from plml_tf.utils import randomness

_EPISODE_SIZE_HINT = "lower meta.ways, meta.shots or meta.queries"


class Episodic(Method):
    """Averages `episode_loss` over a step's episodes, each of which runs on one device.

    With `settings.pseudo_labels`, `data.labeled` includes the pseudo-labeled images.
    """

    independent_rows = True
    image_fields = ("episodes",)

    def __init__(self, network: Network, data: TrainingData, settings: Any, seed: int) -> None:
        super().__init__(network, data, settings, seed)
        self._images_per_class = settings.shots + settings.queries
        # Pseudo-labeling may leave a class too small for an episode.
        self._class_indices = [
            indices
            for indices in data.labeled.get_class_indices()
            if len(indices) >= self._images_per_class
        ]
        if len(self._class_indices) < settings.ways:
            raise UserError(
                f"After pseudo-labeling, {len(self._class_indices)} base classes have the "
                f"{self._images_per_class} images that an episode needs, fewer than "
                f"meta.ways={settings.ways}. Raise pretrain.steps, or {_EPISODE_SIZE_HINT}."
            )

    @classmethod
    def defaults(cls, quick: bool, data: TrainingData) -> dict[str, Any]:
        schedule = {} if quick else PLATEAU_DEFAULTS
        return super().defaults(quick, data) | {
            **schedule,
            "ways": 5,
            "shots": 5,
            "queries": 15,
            "episodes_per_step": 1,
            "pseudo_labels": False,
        }

    @classmethod
    def check(cls, settings: Any, data: TrainingData) -> None:
        shape = EpisodeShape(settings.ways, settings.shots, settings.queries)
        if settings.pseudo_labels and len(data.unlabeled):
            # The class sizes after pseudo-labeling are not known yet, only their total.
            image_count = len(data.labeled) + len(data.unlabeled)
            required_count = shape.ways * shape.images_per_class
            if image_count < required_count:
                raise UserError(
                    f"The base split has {image_count} images to train on and an episode needs "
                    f"{required_count}. Add images, or {_EPISODE_SIZE_HINT}."
                )
            shape = EpisodeShape(settings.ways, shots=0, queries=0)
        remedy = f"raise data.labels_per_class, or {_EPISODE_SIZE_HINT}"
        require_enough_images(data.labeled, shape, "labeled base", remedy)

    def sample_indices(self, step: int) -> dict[str, np.ndarray]:
        labeled, ways = self.data.labeled, self.settings.ways
        num_episodes = self.settings.episodes_per_step
        indices = np.stack(
            [
                sample_classes(self._class_indices, ways, self._images_per_class, rng)
                for rng in randomness.iterate_rngs(
                    self.seed, RandomPurpose.EPISODE, num_episodes, step
                )
            ]
        )
        keys = [
            randomness.derive_seed(self.seed, RandomPurpose.DROPOUT, step, episode_index)
            for episode_index in range(num_episodes)
        ]
        return {
            "episodes": labeled.store_indices[indices],
            "base_labels": labeled.labels[indices],
            "keys": np.stack(keys),
        }

    def create_views(self, batch: Batch, key: tf.Tensor) -> Batch:
        return batch | {"episodes": self.view(batch["episodes"], key)}

    def loss(self, batch: Batch, key: tf.Tensor, dtype: tf.DType) -> tuple[tf.Tensor, Metrics]:
        fields = (tf.unstack(batch[name]) for name in ("episodes", "base_labels", "keys"))
        results = [
            self.episode_loss(images, base_labels, episode_key, dtype)
            for images, base_labels, episode_key in zip(*fields, strict=True)
        ]
        return tf.nest.map_structure(lambda *values: tf.add_n(values) / len(values), *results)

    @property
    def support_size(self) -> int:
        return self.settings.ways * self.settings.shots

    def interleave_classes(self, images: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """Flattens an episode `[ways, k, ...]` to images `[k * ways, ...]` and their labels.

        The support set comes first. Classes are interleaved, so that breaking ties by index favors
        none of them.
        """
        batch = tf.reshape(tf.transpose(images, [1, 0, 2, 3, 4]), [-1, *images.shape[2:]])
        return batch, tf.tile(tf.range(self.settings.ways), images.shape[1:2])

    def split_support_query(self, images: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
        """Returns (support, query, the labels of both), ordered as by `interleave_classes`."""
        batch, labels = self.interleave_classes(images)
        return batch[: self.support_size], batch[self.support_size :], labels

    def episode_loss(
        self, images: tf.Tensor, base_labels: tf.Tensor, key: tf.Tensor, dtype: tf.DType
    ) -> tuple[tf.Tensor, Metrics]:
        """Returns the loss of one episode, and scalar metrics to log.

        Args:
            images: uint8 `[ways, shots + queries, size, size, 3]`, each class in random order.
            base_labels: `[ways, shots + queries]`.
            key: The seed of this episode's dropout.
            dtype: The compute dtype of the backbone's convolutions.
        """
        raise NotImplementedError
