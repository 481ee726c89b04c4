"""Tests of the grouped cross-validation folds."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from plml_tf.data.datasets import LabeledDataset
from plml_tf.evaluation.folds import GroupKFoldSplitter


@given(st.lists(st.lists(st.integers(1, 3), min_size=1, max_size=7), min_size=2, max_size=6))
def test_folds_split_no_group_and_train_on_every_class(group_sizes_by_class):
    group_sizes = np.hstack([[1, 1], *group_sizes_by_class])
    groups = np.arange(len(group_sizes)).repeat(group_sizes)
    class_sizes = [2, *map(sum, group_sizes_by_class)]
    labels = np.arange(len(class_sizes)).repeat(class_sizes)
    class_names = [str(label) for label in range(len(class_sizes))]
    dataset = LabeledDataset(groups, np.arange(len(groups)), labels, class_names)
    splitter = GroupKFoldSplitter(dataset, groups, 0)
    held_out_groups = []
    for training, held_out in splitter.split_folds(1000):
        assert not set(groups[training.store_indices]) & set(groups[held_out.store_indices])
        assert set(training.labels) == set(labels)
        held_out_groups += groups[held_out.store_indices].tolist()
    assert len(set(held_out_groups)) == len(held_out_groups) == splitter.num_scorable


def test_folds_never_hold_out_the_group_of_an_unscored_image():
    groups, labels = np.array([0, 0, 1, 2, 3, 4, 5]), np.array([0, 0, 0, 0, 1, 1, 1])
    dataset = LabeledDataset(groups, np.arange(7), labels, ["a", "b"])
    folds = GroupKFoldSplitter(dataset, groups, 0, unscored=[1, 4]).split_folds(1000)
    assert sorted(np.hstack([held_out.store_indices for _, held_out in folds])) == [2, 3, 5, 6]
    assert all({0, 1, 4} <= set(training.store_indices) for training, _ in folds)
