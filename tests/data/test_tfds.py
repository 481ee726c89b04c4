"""Real tensorflow-datasets files on disk. No test here may reach the network."""

import numpy as np
import pytest
import tensorflow_datasets as tfds
from tensorflow_datasets.core import constants

from plml_tf.data.benchmarks import BENCHMARKS
from plml_tf.data.geometry import ResizeSpec
from plml_tf.data.sources.reader import open_source
from plml_tf.data.store import open_store
from plml_tf.errors import UserError
from plml_tf.settings.recipes import load_config
from tests.support import TINY_SETTINGS, generate_color_images, prepare_run


@pytest.fixture(autouse=True)
def disable_downloads(tmp_path, monkeypatch):
    def raise_connection_error(name):
        raise ConnectionError("offline")

    # TFDS_DATA_DIR is read once, on import.
    monkeypatch.setattr(constants, "DATA_DIR", str(tmp_path / "tfds"))
    monkeypatch.setattr(tfds, "builder", raise_connection_error)


def prepare_dataset(name, class_names, splits, label_key="label"):
    """`splits` maps a split's name to its (image, label) pairs."""
    features = {
        "image": tfds.features.Image(shape=(16, 16, 3)),
        label_key: tfds.features.ClassLabel(names=class_names),
    }
    examples = {
        split: [(i, {"image": image, label_key: label}) for i, (image, label) in enumerate(pairs)]
        for split, pairs in splits.items()
    }
    tfds.dataset_builders.store_as_tfds_dataset(
        name, "3.0.2", tfds.features.FeaturesDict(features), examples, data_dir=constants.DATA_DIR
    )


def create_examples(images):
    return [(image, label) for label, class_images in enumerate(images) for image in class_images]


def test_tfds_source_merges_splits_with_exact_pixels_and_labels(tmp_path):
    images = generate_color_images(2, 5)
    splits = {
        "train": create_examples(images[:, :3]),
        "test": [*create_examples(images[:, 3:]), (images[0, 0], -1)],
        "small": create_examples(images[:, :1]),
    }
    prepare_dataset("shapes", ["round", "square"], splits)
    store = open_store(open_source("tfds:shapes"), ResizeSpec(16), tmp_path / "cache")
    actual = [(i.tobytes(), label) for i, label in zip(store.images, store.labels, strict=True)]
    assert sorted(actual) == sorted((i.tobytes(), label) for i, label in create_examples(images))
    assert store.class_names == ["round", "square"]


def test_benchmark_without_a_path_reads_tensorflow_datasets():
    benchmark = BENCHMARKS["fc100"]
    prepare_dataset(
        "cifar100",
        benchmark.class_names,
        {"train": create_examples(generate_color_images(100, 18))},
    )
    config = load_config("plml:fc100,quick")
    config.update_from_flattened_dict(TINY_SETTINGS)
    novel = prepare_run(config).split.novel
    assert novel.class_names == benchmark.split_class_names[2]
    np.testing.assert_array_equal(np.bincount(novel.labels), 18)


def test_tfds_source_rejects_a_dataset_without_class_labels():
    prepare_dataset(
        "moods", ["a"], {"train": create_examples(generate_color_images(1, 1))}, label_key="mood"
    )
    with pytest.raises(UserError, match="no ClassLabel feature"):
        open_source("tfds:moods")


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("cifar1000", "Did you mean cifar100"),
        ("cifar100", "could not be downloaded"),
        ("no good!", "not the name of a dataset"),
    ],
)
def test_tfds_source_reports_an_unavailable_dataset(name, message):
    with pytest.raises(UserError, match=message):
        open_source(f"tfds:{name}")
