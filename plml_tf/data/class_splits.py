"""Splits the classes of a store into base, validation and novel classes."""

import collections
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from plml_tf.constants import RandomPurpose
from plml_tf.data.benchmarks import BENCHMARKS, Benchmark
from plml_tf.data.datasets import group_indices_by_class
from plml_tf.data.held_out import select_test_images
from plml_tf.data.sources.source import ImageSplit
from plml_tf.data.store import Store
from plml_tf.errors import UserError, format_truncated_list
from plml_tf.utils import randomness

# Store indices by class name.
IndicesByClass = dict[str, np.ndarray]

_SPLIT_BY_DIRECTORY = {
    "train": "base",
    "val": "validation",
    "valid": "validation",
    "validation": "validation",
    "test": "novel",
}
# The proportions of miniImageNet and CIFAR-FS.
_VALIDATION_FRACTION, _NOVEL_FRACTION = 0.16, 0.2


class ClassSplit(NamedTuple):
    base: IndicesByClass
    validation: IndicesByClass
    novel: IndicesByClass


def split_classes(store: Store, benchmark: str, seed: int) -> ClassSplit:
    """Splits by the `benchmark`, else by train, val and test directories, else by `seed`."""
    classes = {
        name: indices for name, indices in _group_by_split_and_class(store).items() if len(indices)
    }
    if benchmark:
        return _split_by_benchmark(classes, BENCHMARKS[benchmark])
    _require_disjoint_splits(classes)
    if _are_in_split_directories(classes):
        return _split_by_directory(classes)
    return _split_randomly(classes, seed)


def merge_split_classes(store: Store) -> IndicesByClass:
    """Returns every class, merging train/cat and test/cat into the class cat."""
    # Only packed sources and the legacy reader put the split into a class's name.
    has_split_prefix = _are_in_split_directories(store.class_names)
    merged = collections.defaultdict(list)
    for name, indices in _group_by_class(store).items():
        merged[name.partition("/")[2] if has_split_prefix else name].append(indices)
    return {name: np.concatenate(merged[name]) for name in sorted(merged)}


def split_train_test(store: Store) -> tuple[IndicesByClass, IndicesByClass]:
    """Returns each class's training images and its test images, under the same keys."""
    if not store.splits.any():
        classes = merge_split_classes(store)
        return classes, {name: indices[:0] for name, indices in classes.items()}
    is_test, labels = select_test_images(store.class_names, store.labels, store.splits)
    classes = _group_by_class(store)
    classes = {name: classes[name] for name in (store.class_names[label] for label in labels)}
    return (
        {name: indices[~is_test[indices]] for name, indices in classes.items()},
        {name: indices[is_test[indices]] for name, indices in classes.items()},
    )


def _group_by_class(store: Store) -> IndicesByClass:
    class_indices = group_indices_by_class(store.labels, len(store.class_names))
    return dict(zip(store.class_names, class_indices, strict=True))


def _group_by_split_and_class(store: Store) -> IndicesByClass:
    """Names the classes as `train/cat` if the images have splits."""
    classes = _group_by_class(store)
    if not store.splits.any():
        return classes
    return {
        f"{split.name.lower()}/{name}": indices[store.splits[indices] == split]
        for split in sorted(ImageSplit, key=lambda split: split.name)
        for name, indices in classes.items()
    }


def _are_in_split_directories(names: Iterable[str]) -> bool:
    return all("/" in name and _get_top_directory(name) in _SPLIT_BY_DIRECTORY for name in names)


def _get_top_directory(name: str) -> str:
    return name.partition("/")[0].lower()


def _split_by_benchmark(classes: IndicesByClass, benchmark: Benchmark) -> ClassSplit:
    required_names = benchmark.class_names
    if benchmark.name == "cub" and set(classes) == set(map(str, range(len(required_names)))):
        # tensorflow-datasets names CUB's classes by their zero-based index.
        classes = {required_names[int(number)]: indices for number, indices in classes.items()}
    # The benchmarks merge CIFAR-100's train/apple and test/apple into one class.
    subsets_by_name = collections.defaultdict(list)
    for path, indices in classes.items():
        subsets_by_name[path.rpartition("/")[2]].append(indices)
    merged = {name: np.concatenate(subsets) for name, subsets in subsets_by_name.items()}
    missing_names = [name for name in required_names if name not in merged]
    if not missing_names:
        splits = ({name: merged[name] for name in names} for names in benchmark.split_class_names)
        return ClassSplit(*splits)
    problem = (
        f"lacks {len(missing_names)} of the {len(required_names)} classes of {benchmark.name}: "
        f"{format_truncated_list(missing_names)}"
    )
    if missing_names == required_names and _are_in_split_directories(classes):
        # Some copies number the classes of each split, and then only the counts can be checked.
        split = _split_by_directory(classes)
        actual_counts = list(map(len, split))
        required_counts = list(map(len, benchmark.split_class_names))
        if actual_counts == required_counts:
            return split
        problem = (
            f"has {actual_counts} train, val and test classes, and {benchmark.name} has "
            f"{required_counts}"
        )
    raise UserError(f"The data {problem}. {benchmark.format_instructions()}")


def _require_disjoint_splits(classes: IndicesByClass) -> None:
    """Raises `UserError` for train/cat and test/cat, which would be both base and novel."""
    split_counts = collections.Counter(
        "/".join(
            directory
            for directory in name.split("/")
            if directory.lower() not in _SPLIT_BY_DIRECTORY
        )
        for name in classes
    )
    if shared_names := [name for name, count in split_counts.items() if name and count > 1]:
        raise UserError(
            "The train, val and test directories of data.path share classes "
            f"({format_truncated_list(shared_names)}), but few-shot accuracy is measured on "
            "classes that were not trained on. Put each class in one split, or set data.path to "
            "the train directory to split its classes at random."
        )


def _split_by_directory(classes: IndicesByClass) -> ClassSplit:
    split = ClassSplit({}, {}, {})
    for name, indices in classes.items():
        getattr(split, _SPLIT_BY_DIRECTORY[_get_top_directory(name)])[name] = indices
    return split


def _split_randomly(classes: IndicesByClass, seed: int) -> ClassSplit:
    names = list(classes)
    order = randomness.create_rng(seed, RandomPurpose.CLASSES).permutation(len(names))
    sizes = [round(fraction * len(names)) for fraction in (_NOVEL_FRACTION, _VALIDATION_FRACTION)]
    novel, validation, base = (
        {names[index]: classes[names[index]] for index in sorted(subset)}
        for subset in np.split(order, np.cumsum(sizes))
    )
    return ClassSplit(base, validation, novel)
