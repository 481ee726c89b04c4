"""The semi-supervised protocol of PLML, section 3: base classes become D_l, D_u and D_t."""

import dataclasses

import numpy as np

from plml_tf.constants import RandomPurpose, format_class_purpose
from plml_tf.data.class_splits import ClassSplit
from plml_tf.data.datasets import ImageArray, ImageDataset, LabeledDataset
from plml_tf.data.sources.source import UNLABELED
from plml_tf.errors import UserError
from plml_tf.utils import randomness


@dataclasses.dataclass(frozen=True)
class TrainingData:
    """The data that a training method receives. Hidden labels need `meta.class_aware`."""

    labeled: LabeledDataset
    unlabeled: ImageDataset
    hidden_labels_for_class_aware_baselines: np.ndarray | None = None


@dataclasses.dataclass(frozen=True)
class Split:
    """The subsets of a run. `hidden_labels_for_diagnostics` are those of `training.unlabeled`."""

    training: TrainingData
    base_test: LabeledDataset
    validation: LabeledDataset
    novel: LabeledDataset
    hidden_labels_for_diagnostics: np.ndarray

    def reveal_labels_to_class_aware_baselines(self) -> Split:
        training = dataclasses.replace(
            self.training,
            hidden_labels_for_class_aware_baselines=self.hidden_labels_for_diagnostics,
        )
        return dataclasses.replace(self, training=training)

    def with_unlabeled(self, store_indices: np.ndarray) -> Split:
        """Returns the split with further unlabeled images, which have no hidden labels."""
        previous = self.training.unlabeled
        all_indices = np.concatenate([previous.store_indices, store_indices])
        new_labels = np.full(len(store_indices), UNLABELED, np.int32)
        hidden_labels = np.hstack([self.hidden_labels_for_diagnostics, new_labels])
        training = TrainingData(self.training.labeled, ImageDataset(previous.pixels, all_indices))
        return dataclasses.replace(
            self, training=training, hidden_labels_for_diagnostics=hidden_labels
        )

    def with_array(self, features: ImageArray) -> Split:
        """Returns the same split of a frozen backbone's `features`."""
        return Split(
            dataclasses.replace(
                self.training,
                labeled=self.training.labeled.with_array(features),
                unlabeled=self.training.unlabeled.with_array(features),
            ),
            self.base_test.with_array(features),
            self.validation.with_array(features),
            self.novel.with_array(features),
            hidden_labels_for_diagnostics=self.hidden_labels_for_diagnostics,
        )

    def format_summary(self) -> str:
        labeled = self.training.labeled
        return (
            f"{len(labeled.class_names)} base classes ({len(labeled)} labeled, "
            f"{len(self.training.unlabeled)} unlabeled and {len(self.base_test)} test images), "
            f"{len(self.validation.class_names)} validation classes and "
            f"{len(self.novel.class_names)} novel classes."
        )


def split_images(
    pixels: ImageArray, classes: ClassSplit, labels_per_class: int, test_per_class: int, seed: int
) -> Split:
    """Permutes each base class once, and takes its first images as labeled and its last as test.

    So the labeled set of a larger `labels_per_class` contains that of a smaller one. 0 keeps every
    label.
    """
    if not classes.base:
        raise UserError("data.path has no base classes: its train directory is missing.")
    labeled, unlabeled, test = {}, {}, {}
    required_count = max(labels_per_class, 1) + test_per_class
    for name, indices in classes.base.items():
        if len(indices) < required_count:
            raise UserError(
                f"Base class {name!r} has {len(indices)} images and needs {required_count}. Lower "
                f"data.labels_per_class ({labels_per_class}) or data.test_per_class "
                f"({test_per_class}), or add images."
            )
        permuted = randomness.create_rng(seed, format_class_purpose(name)).permutation(indices)
        test_start = len(indices) - test_per_class
        labeled[name], unlabeled[name], test[name] = np.split(
            permuted, [labels_per_class or test_start, test_start]
        )
    hidden = LabeledDataset.from_class_indices(pixels, unlabeled)
    # In class order, an image's index would reveal its label.
    order = randomness.create_rng(seed, RandomPurpose.UNLABELED_ORDER).permutation(len(hidden))
    return Split(
        training=TrainingData(
            LabeledDataset.from_class_indices(pixels, labeled),
            ImageDataset(pixels, hidden.store_indices[order]),
        ),
        base_test=LabeledDataset.from_class_indices(pixels, test),
        validation=LabeledDataset.from_class_indices(pixels, classes.validation),
        novel=LabeledDataset.from_class_indices(pixels, classes.novel),
        hidden_labels_for_diagnostics=hidden.labels[order],
    )
