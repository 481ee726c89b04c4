"""Few-shot episodes as index arrays."""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from plml_tf.constants import RandomPurpose
from plml_tf.data.datasets import LabeledDataset
from plml_tf.errors import UserError
from plml_tf.utils import randomness


@dataclasses.dataclass(frozen=True)
class EpisodeShape:
    """The size of an episode. `shots`, `queries` and `unlabeled` count images per class.

    With `dirichlet` above 0, the `ways * queries` queries are distributed over the classes in
    proportions sampled from a Dirichlet distribution of that concentration (Veilleux et al., 2021).
    """

    ways: int
    shots: int
    queries: int
    unlabeled: int = 0
    dirichlet: float = 0.0

    @property
    def images_per_class(self) -> int:
        """The maximum number of images that an episode takes from one class."""
        queries = self.queries * (self.ways if self.dirichlet else 1)
        return self.shots + queries + self.unlabeled


class Episodes(NamedTuple):
    """Indices into a dataset, and labels below `ways`. Each field is `[episodes, images]`."""

    support: np.ndarray
    support_labels: np.ndarray
    query: np.ndarray
    query_labels: np.ndarray
    unlabeled: np.ndarray


def compute_usage_mask(episode_sets: Iterable[Episodes], image_count: int) -> np.ndarray:
    """Returns the mask `[image_count]` of the images that occur in any episode."""
    is_used = np.zeros(image_count, bool)
    for episodes in episode_sets:
        for indices in (episodes.support, episodes.query, episodes.unlabeled):
            is_used[indices] = True
    return is_used


def require_enough_images(
    images: LabeledDataset, shape: EpisodeShape, split: str, remedy: str
) -> None:
    """Raises `UserError` if `images` is too small for `shape`. `remedy` names the settings."""
    if len(images.class_names) < shape.ways:
        raise UserError(
            f"The {split} split has {len(images.class_names)} classes and {shape.ways}-way "
            f"episodes need {shape.ways}. Add classes, or {remedy}."
        )
    for name, indices in zip(images.class_names, images.get_class_indices(), strict=True):
        if len(indices) < shape.images_per_class:
            raise UserError(
                f"Class {name!r} of the {split} split has {len(indices)} images and episodes "
                f"need {shape.images_per_class}. Add images, or {remedy}."
            )


def sample_classes(
    class_indices: Sequence[np.ndarray],
    ways: int,
    images_per_class: int,
    rng: np.random.RandomState,
) -> np.ndarray:
    """Samples distinct images of distinct classes, in random order: `[ways, images_per_class]`."""
    labels = rng.permutation(len(class_indices))[:ways].tolist()
    return np.array([rng.permutation(class_indices[label])[:images_per_class] for label in labels])


def sample_episodes(
    images: LabeledDataset, shape: EpisodeShape, episode_count: int, seed: int
) -> Episodes:
    """Samples evaluation episodes. Episode i depends only on `images`, `shape`, `seed` and i."""
    class_indices, ways = images.get_class_indices(), shape.ways
    class_samples = np.empty((episode_count, ways, shape.images_per_class), np.int32)
    counts = np.empty((episode_count, ways), np.int32)
    query_order = np.empty((episode_count, ways * shape.queries), np.int32)
    unlabeled_order = np.empty((episode_count, ways * shape.unlabeled), np.int32)
    rngs = randomness.iterate_rngs(seed, RandomPurpose.SCORED_EPISODE, episode_count)
    for index, rng in enumerate(rngs):
        class_samples[index] = sample_classes(class_indices, ways, shape.images_per_class, rng)
        counts[index] = _sample_query_counts(shape, rng) if shape.dirichlet else shape.queries
        # In class order, ties would be broken in favor of the correct class.
        query_order[index] = rng.permutation(ways * shape.queries)
        if shape.unlabeled:
            unlabeled_order[index] = rng.permutation(ways * shape.unlabeled)

    def reorder(values: np.ndarray, order: np.ndarray) -> np.ndarray:
        return np.take_along_axis(values.reshape(order.shape), order, 1)

    support, candidates, unlabeled = np.split(
        class_samples, [shape.shots, shape.images_per_class - shape.unlabeled], axis=2
    )
    labels = np.tile(np.arange(ways, dtype=np.int32), (episode_count, 1))
    is_query = np.arange(candidates.shape[2]) < counts[..., None]
    return Episodes(
        support=support.reshape(episode_count, ways * shape.shots),
        support_labels=labels.repeat(shape.shots, axis=1),
        query=reorder(candidates[is_query], query_order),
        query_labels=reorder(labels.ravel().repeat(counts.ravel()), query_order),
        unlabeled=reorder(unlabeled, unlabeled_order),
    )


def _sample_query_counts(shape: EpisodeShape, rng: np.random.RandomState) -> np.ndarray:
    total = shape.ways * shape.queries
    exact_counts = total * rng.dirichlet(np.full(shape.ways, shape.dirichlet))
    counts = np.floor(exact_counts).astype(int)
    counts[np.argsort(counts - exact_counts)[: total - counts.sum()]] += 1  # Largest remainders.
    return counts
