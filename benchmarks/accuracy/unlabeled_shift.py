"""Runs a quick recipe on CIFAR-FS with unlabeled images whose distribution is shifted.

    python -m benchmarks.accuracy.unlabeled_shift CIFAR100_DIRECTORY OUTPUT_DIRECTORY SHIFT RECIPE

SHIFT is `long_tail` (the classes decrease from 480 unlabeled images to 48) or `out_of_distribution`
(300 per class, plus the 9,600 images of the validation classes). The labeled images are unchanged,
and so is the accuracy of `labels_only`. Additional flags go to plml_tf.main.
"""

import dataclasses
import sys
from pathlib import Path

import numpy as np

from plml_tf import main
from plml_tf.data.datasets import ImageDataset
from plml_tf.experiment import novel_classes

split_store = novel_classes.split_store


def shift_unlabeled(split, shift):
    """Returns `split` with its unlabeled images subsampled and extended as `shift` specifies."""
    hidden_labels, unlabeled = split.hidden_labels_for_diagnostics, split.training.unlabeled
    class_sizes = np.bincount(hidden_labels)
    if shift == "long_tail":
        sizes = np.geomspace(class_sizes.max(), class_sizes.max() / 10, len(class_sizes))
    else:
        sizes = np.full(len(class_sizes), 300)
    sizes = np.random.default_rng(0).permutation(sizes.round().astype(int))
    class_indices = [np.flatnonzero(hidden_labels == c)[:size] for c, size in enumerate(sizes)]
    indices = np.sort(np.hstack(class_indices))
    subset = ImageDataset(unlabeled.pixels, unlabeled.store_indices[indices])
    split = dataclasses.replace(
        split,
        training=dataclasses.replace(split.training, unlabeled=subset),
        hidden_labels_for_diagnostics=hidden_labels[indices],
    )
    return split if shift == "long_tail" else split.with_unlabeled(split.validation.store_indices)


if __name__ == "__main__":
    cifar_directory, output_directory, shift, recipe, *flags = sys.argv[1:]
    assert shift in ("long_tail", "out_of_distribution"), __doc__
    novel_classes.split_store = lambda *arguments: shift_unlabeled(split_store(*arguments), shift)
    flags += [f"--config={recipe}:cifar_fs,quick", f"--config.data.path={cifar_directory}"]
    sys.exit(main.main(["", *flags, f"--workdir={Path(output_directory, f'{shift}-{recipe}')}"]))
