"""The photos of the labeling benchmark: a pool to label, and separate test photos.

`root` holds `cifar100` and `omniglot` as class directories, and the datasets in the layouts that
docs/labeling.md names. Constants are chosen on `TUNING_DATASETS` only.
"""

import collections
import functools
from pathlib import Path
from typing import NamedTuple

import numpy as np

from plml_tf.serving.image_features import embed_images
from plml_tf.serving.inputs import list_images

CIFAR_SUPERCLASSES = {
    "aquatic mammals": "beaver dolphin otter seal whale",
    "containers": "bottle bowl can cup plate",
    "flowers": "orchid poppy rose sunflower tulip",
    "furniture": "bed chair couch table wardrobe",
    "insects": "bee beetle butterfly caterpillar cockroach",
    "outdoor scenes": "cloud forest mountain plain sea",
    "small mammals": "hamster mouse rabbit shrew squirrel",
    "trees": "maple_tree oak_tree palm_tree pine_tree willow_tree",
}


class Photo(NamedTuple):
    path: Path
    label: str


class PhotoSplit(NamedTuple):
    pool: list[Photo]
    test: list[Photo]


def list_photos(directories):
    """Returns the images of class `directories`, each labeled with its directory's name."""
    return [
        Photo(path, directory.name)
        for directory in sorted(directories)
        for path in sorted(directory.iterdir())
        if path.suffix in (".jpg", ".png")
    ]


def split_per_class(photos, pool_size, test_size):
    """Samples `pool_size` and `test_size` disjoint photos of each class."""
    photos_by_label, split = collections.defaultdict(list), PhotoSplit([], [])
    for index in np.random.default_rng(0).permutation(len(photos)):
        photos_by_label[photos[index].label].append(photos[index])
    for _, class_photos in sorted(photos_by_label.items()):
        split.pool.extend(class_photos[:pool_size])
        split.test.extend(class_photos[pool_size : pool_size + test_size])
    return split


def split_randomly(photos, pool_size, test_size):
    """Samples disjoint photos that keep the dataset's class frequencies."""
    shuffled = [photos[index] for index in np.random.default_rng(0).permutation(len(photos))]
    return PhotoSplit(shuffled[:pool_size], shuffled[pool_size : pool_size + test_size])


def select_cub(root, first_species, last_species):
    """Returns all training photos of these species, and 10 test photos of each."""
    train, test = (
        list_photos(sorted((root / "cub" / name).iterdir())[first_species - 1 : last_species])
        for name in ("train", "test")
    )
    return PhotoSplit(train, split_per_class(test, 0, 10).test)


def select_pets(root):
    paths = sorted((root / "pets/images").glob("*.jpg"))
    return split_per_class([Photo(path, path.stem.rpartition("_")[0]) for path in paths], 30, 14)


def select_trashnet(root):
    return split_randomly(list_photos((root / "trashnet/dataset-resized").glob("*/")), 800, 500)


def select_flowers(root):
    return split_randomly(list_photos((root / "flowers/flower_photos").glob("*/")), 800, 400)


def select_cifar(root, superclasses, pool_size, test_size):
    names = " ".join(CIFAR_SUPERCLASSES[name] for name in superclasses).split()
    photos = list_photos(root / "cifar100" / name for name in names)
    return split_per_class(photos, pool_size, test_size)


def select_omniglot(root):
    """Returns 4 characters of each of 8 alphabets."""
    photos = [
        photo._replace(label=f"{alphabet.name}/{photo.label}")
        for alphabet in sorted((root / "omniglot").glob("*/"))
        for photo in list_photos(sorted(alphabet.glob("*/"))[:4])
    ]
    return split_per_class(photos, 15, 5)


TUNING_DATASETS = {
    "cub_1_20": functools.partial(select_cub, first_species=1, last_species=20),
    "cifar_40": functools.partial(
        select_cifar, superclasses=CIFAR_SUPERCLASSES, pool_size=24, test_size=8
    ),
    "cifar_flowers": functools.partial(
        select_cifar, superclasses=["flowers"], pool_size=100, test_size=40
    ),
    "omniglot": select_omniglot,
}
BENCHMARK_DATASETS = {
    "CUB": functools.partial(select_cub, first_species=113, last_species=162),
    "Pets": select_pets,
    "TrashNet": select_trashnet,
    "Flowers": select_flowers,
}


def load_features(name, root):
    """Embeds a dataset as `own_images` does, through the feature cache.

    Returns:
        `(features [n, width], int32 labels [n], is_test [n])`.
    """
    split = (TUNING_DATASETS | BENCHMARK_DATASETS)[name](root)
    paths, label_names = zip(*split.pool, *split.test, strict=True)
    batch, _ = embed_images(list_images(paths, name), None, None)
    labels = np.unique(label_names, return_inverse=True)[1].astype(np.int32)
    return batch.features, labels, np.arange(len(paths)) >= len(split.pool)
