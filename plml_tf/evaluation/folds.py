"""Selects what is held out of training: folds of each class's images, and whole classes."""

import math
from collections.abc import Sequence

import numpy as np

from plml_tf.constants import RandomPurpose
from plml_tf.data.datasets import LabeledDataset
from plml_tf.utils import randomness

NUM_FOLDS = 5
_MIN_CLASSES = 12
_MIN_HELD_OUT_CLASSES, _HELD_OUT_FRACTION = 5, 0.2
# A class can be held out if it has the median size, or enough images for the default episodes.
_SUFFICIENT_CLASS_SIZE = 110
_MAX_ELIGIBLE_IMAGES = 100_000


def mask_first_of_groups(groups: np.ndarray) -> np.ndarray:
    """Returns whether each entry of `groups` `[n]` is the first occurrence of its value."""
    is_first = np.zeros(len(groups), bool)
    is_first[np.unique(groups, return_index=True)[1]] = True
    return is_first


class GroupKFoldSplitter:
    """Stratified folds that keep each group of near-duplicates together, and score it once.

    Args:
        unscored: The indices of images whose groups are never held out.

    Attributes:
        distinct: The first image of each group.
        num_scorable: How many of those can be held out, because their class has another.
    """

    def __init__(
        self, labeled: LabeledDataset, groups: np.ndarray, seed: int, unscored: Sequence[int] = ()
    ) -> None:
        self._labeled, self._seed = labeled, seed
        self._is_first = mask_first_of_groups(groups)
        self.distinct = labeled.filter_by_mask(self._is_first)
        self.num_scorable = 0
        rng = randomness.create_rng(seed, RandomPurpose.FOLDS)
        distinct_groups, fold_by_group = groups[self._is_first], np.full(groups.max() + 1, -1)
        is_scorable = ~np.isin(distinct_groups, groups[list(unscored)])
        for class_indices in self.distinct.get_class_indices():
            indices = class_indices[is_scorable[class_indices]]
            if len(indices) > 1:
                folds = (self.num_scorable + np.arange(len(indices))) % NUM_FOLDS
                fold_by_group[rng.permutation(distinct_groups[indices])] = folds
                self.num_scorable += len(indices)
        self._folds = fold_by_group[groups]

    def split_folds(self, min_held_out: int) -> list[tuple[LabeledDataset, LabeledDataset]]:
        """Returns (training, held-out) pairs, until `min_held_out` images have been held out."""
        num_folds = min(math.ceil(NUM_FOLDS * min_held_out / self.num_scorable), NUM_FOLDS)
        return [
            (
                self._labeled.filter_by_mask(self._folds != fold),
                self._labeled.filter_by_mask(self._is_first & (self._folds == fold)),
            )
            for fold in range(num_folds)
        ]

    def split_classes(self) -> tuple[LabeledDataset, LabeledDataset] | None:
        """Returns (training classes, held-out classes), or None if there are too few classes."""
        balanced, _ = self.distinct.sample_balanced_subset(
            2, _SUFFICIENT_CLASS_SIZE, _MAX_ELIGIBLE_IMAGES
        )
        eligible_names = np.array(balanced.class_names)
        count = max(round(_HELD_OUT_FRACTION * len(eligible_names)), _MIN_HELD_OUT_CLASSES)
        if len(self._labeled.class_names) < _MIN_CLASSES or len(eligible_names) < count:
            return None
        rng = randomness.create_rng(self._seed, RandomPurpose.CLASSES)
        held_out_names = eligible_names[rng.permutation(len(eligible_names))[:count]]
        is_held_out = np.isin(self._labeled.class_names, held_out_names)
        return (
            self._labeled.select_classes(np.flatnonzero(~is_held_out)),
            self.distinct.select_classes(np.flatnonzero(is_held_out)),
        )
