"""Subsets of a store's pixels. They hold no reference to its labels or file names."""

import dataclasses
from typing import Self

import numpy as np

from plml_tf.data.array_cache import IndexedArray

ImageArray = np.ndarray | IndexedArray


@dataclasses.dataclass(frozen=True)
class ImageDataset:
    """Unlabeled images: the `store_indices` `[n]` of `pixels` `[store size, size, size, 3]`.

    `pixels` may instead be a frozen backbone's features, float32 `[store size, 1, 1, width]`, or
    the embeddings that heads take, `[store size, width]`.
    """

    pixels: ImageArray
    store_indices: np.ndarray

    @staticmethod
    def from_array(pixels: ImageArray) -> ImageDataset:
        return ImageDataset(pixels, np.arange(len(pixels)))

    def __len__(self) -> int:
        return len(self.store_indices)

    @property
    def image_size(self) -> int:
        return self.pixels.shape[1]

    def with_array(self, pixels: ImageArray) -> Self:
        """Returns the same subset of `pixels`, another array with the store's indexing."""
        return dataclasses.replace(self, pixels=pixels)

    def take(self, indices: np.ndarray | slice) -> np.ndarray:
        """Returns the images `[*indices.shape, size, size, 3]`, or their features."""
        return np.asarray(self.pixels[self.store_indices[indices]])


@dataclasses.dataclass(frozen=True)
class LabeledDataset(ImageDataset):
    """Images with int32 `labels` `[n]`, which are indices into `class_names`."""

    labels: np.ndarray
    class_names: list[str]

    @classmethod
    def from_class_indices(
        cls, pixels: ImageArray, indices_by_class: dict[str, np.ndarray]
    ) -> LabeledDataset:
        class_sizes = [len(indices) for indices in indices_by_class.values()]
        store_indices = np.concatenate([np.zeros(0, np.int64), *indices_by_class.values()])
        labels = np.arange(len(class_sizes), dtype=np.int32).repeat(class_sizes)
        return cls(pixels, store_indices, labels, list(indices_by_class))

    def get_class_indices(self) -> list[np.ndarray]:
        """Returns, for each class, the indices of its images in this dataset."""
        return group_indices_by_class(self.labels, len(self.class_names))

    def filter_by_mask(self, mask: np.ndarray) -> LabeledDataset:
        """Returns the images where `mask` `[n]` is true. Classes that become empty are kept."""
        return dataclasses.replace(
            self, store_indices=self.store_indices[mask], labels=self.labels[mask]
        )

    def select_classes(
        self, class_labels: np.ndarray, max_per_class: int | None = None
    ) -> LabeledDataset:
        """Returns the first `max_per_class` images of each of `class_labels`, relabeled from 0."""
        class_indices = self.get_class_indices()
        indices_by_class = {
            self.class_names[label]: self.store_indices[class_indices[label][:max_per_class]]
            for label in class_labels
        }
        return self.from_class_indices(self.pixels, indices_by_class)

    def sample_balanced_subset(
        self, min_per_class: int, max_per_class: int, max_total: int
    ) -> tuple[LabeledDataset, int]:
        """Samples a class-balanced subset of at most about `max_total` images.

        Returns:
            `(subset, images_per_class)`. The latter is the lower median size of the classes that
            have at least `min_per_class` images, capped at `max_per_class`.
        """
        class_sizes = np.bincount(self.labels, minlength=len(self.class_names))
        eligible_sizes = np.sort(class_sizes[class_sizes >= min_per_class])
        images_per_class = max_per_class
        if len(eligible_sizes):
            median_size = int(eligible_sizes[(len(eligible_sizes) - 1) // 2])
            images_per_class = min(median_size, max_per_class)
        class_labels = np.flatnonzero(class_sizes >= images_per_class)
        stride = len(class_labels) * images_per_class // max_total + 1
        return self.select_classes(class_labels[::stride], images_per_class), images_per_class

    def concatenate(self, other: ImageDataset, labels: np.ndarray) -> LabeledDataset:
        """Returns this dataset followed by the images of `other`, labeled with `labels`."""
        return dataclasses.replace(
            self,
            store_indices=np.concatenate([self.store_indices, other.store_indices]),
            labels=np.concatenate([self.labels, labels]).astype(np.int32),
        )


def group_indices_by_class(labels: np.ndarray, num_classes: int) -> list[np.ndarray]:
    """Returns the indices of each class's images. Images with the label -1 are excluded."""
    ends = np.cumsum(np.bincount(labels + 1, minlength=num_classes + 1))
    return np.split(np.argsort(labels, kind="stable"), ends)[1:-1]
