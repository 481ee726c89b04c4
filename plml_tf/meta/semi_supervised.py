"""Episodes with unlabeled images, which SPN and M-PL train on (PLML, section 5.7)."""

from typing import Any

import numpy as np
import tensorflow as tf

from plml_tf.constants import RandomPurpose
from plml_tf.data.datasets import group_indices_by_class
from plml_tf.data.splits import TrainingData
from plml_tf.errors import UserError
from plml_tf.meta.tpn import AdamEpisodic
from plml_tf.models.network import Network
from plml_tf.utils import randomness


class SemiSupervisedEpisodic(AdamEpisodic):
    """Appends `settings.unlabeled` unlabeled images to each class's row of an episode.

    They are sampled from all unlabeled images, so few belong to the episode's classes. With
    `settings.class_aware` they belong to the row's class, which requires their hidden labels.
    """

    reads_unlabeled = True

    def __init__(self, network: Network, data: TrainingData, settings: Any, seed: int) -> None:
        super().__init__(network, data, settings, seed)
        self._unlabeled_pools = _create_unlabeled_pools(data, settings.class_aware)

    @classmethod
    def defaults(cls, quick: bool, data: TrainingData) -> dict[str, Any]:
        return super().defaults(quick, data) | {"unlabeled": 5, "class_aware": False}

    @classmethod
    def defaults_beside(cls, backbone: str, pretrained_on_unlabeled: bool) -> dict[str, Any]:
        return {}

    @classmethod
    def check(cls, settings: Any, data: TrainingData) -> None:
        super().check(settings, data)
        required_count = settings.unlabeled * (1 if settings.class_aware else settings.ways)
        pools = _create_unlabeled_pools(data, settings.class_aware)
        for class_name, pool in zip(data.labeled.class_names, pools, strict=False):
            if len(pool) < required_count:
                source = f"Base class {class_name!r}" if settings.class_aware else "The base split"
                raise UserError(
                    f"{source} has {len(pool)} unlabeled images and an episode needs "
                    f"{required_count}. Lower meta.unlabeled or data.labels_per_class."
                )

    def sample_indices(self, step: int) -> dict[str, np.ndarray]:
        batch, pools = super().sample_indices(step), self._unlabeled_pools
        images_per_class = self.settings.unlabeled
        indices: list[Any] = []
        for episode_index, labels in enumerate(batch["base_labels"][:, :, 0]):
            rng = randomness.create_rng(
                self.seed, RandomPurpose.EPISODE_UNLABELED, step, episode_index
            )
            if self.settings.class_aware:
                indices.append(
                    [rng.permutation(pools[label])[:images_per_class] for label in labels]
                )
            else:
                indices.append(rng.choice(pools[0], (len(labels), images_per_class), replace=False))
        unlabeled = self.data.unlabeled.store_indices[np.array(indices)]
        return batch | {"episodes": np.concatenate([batch["episodes"], unlabeled], axis=2)}

    def split_episode(self, images: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor, tf.Tensor]:
        """Returns the results of `split_support_query`, and the unlabeled images."""
        labeled, unlabeled = tf.split(images, [-1, self.settings.unlabeled], axis=1)
        return *self.split_support_query(labeled), tf.reshape(unlabeled, [-1, *images.shape[2:]])


def _create_unlabeled_pools(data: TrainingData, class_aware: bool) -> list[np.ndarray]:
    """Returns indices into `data.unlabeled`: one pool per class if `class_aware`, else one pool."""
    if not class_aware:
        return [np.arange(len(data.unlabeled))]
    hidden_labels = data.hidden_labels_for_class_aware_baselines
    assert hidden_labels is not None
    return group_indices_by_class(hidden_labels, len(data.labeled.class_names))
