"""Small datasets, configs and methods that the tests share."""

import csv
import functools
import os
import re
import subprocess
import sys
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf
from ml_collections import ConfigDict
from PIL import Image

from plml_tf import meta, pretrain
from plml_tf.data.datasets import ImageDataset, LabeledDataset
from plml_tf.data.splits import TrainingData
from plml_tf.distribute import strategy
from plml_tf.distribute.strategy import DeviceConfig, create_device_config
from plml_tf.experiment.pipeline import prepare_task
from plml_tf.heads.head import Head, Task, l2_normalize
from plml_tf.models.backbones import Conv4, ResNet12
from plml_tf.models.network import Network
from plml_tf.settings.recipes import load_config
from plml_tf.training.host_input import iterate_batches

ROOT = Path(__file__).parents[1]
WORD_VECTORS = ROOT / "tests/word_vectors.txt"
METHODS = pretrain.METHODS | meta.METHODS
SMALL_RESNET = functools.partial(ResNet12, widths=(8, 16, 24, 32))
# Tracing and compiling take time for each layer, and two blocks hold every kind of layer.
SHORT_RESNET = functools.partial(ResNet12, widths=(8, 16))

TINY_SETTINGS = {
    "precision": "float32",
    "data.image_size": 16,
    "data.labels_per_class": 6,
    "data.test_per_class": 4,
    "pretrain.steps": 6,
    "pretrain.batch_size": 8,
    "pretrain.view": "weak",
    "pretrain.operations": 1,
    "meta.steps": 4,
    **{f"{section}.ways": 3 for section in ("meta", "validation", "eval")},
    **{f"{section}.queries": 3 for section in ("meta", "validation", "eval")},
    "meta.shots": 2,
    "validation.episodes": 10,
    "eval.episodes": 20,
    "eval.unlabeled": 4,
}


class Conv2(Conv4):
    def __init__(self):
        super().__init__()
        self.blocks = list(self.blocks)[:2]


class CosineHead(Head):
    """A plug-in head, as in docs/extending.md."""

    name = "cosine"
    inference = "inductive"

    def __init__(self, scale):
        self.scale = scale

    def logits(self, task):
        prototypes = l2_normalize(tf.matmul(task.labels, task.support, transpose_a=True))
        return self.scale * tf.matmul(l2_normalize(task.query), prototypes, transpose_b=True)


def create_tiny_config(path, recipe="plml:quick", **changes):
    """Returns a config for a run of seconds. In the keys of `changes`, `__` stands for a dot."""
    config = load_config(recipe)
    config.update_from_flattened_dict(TINY_SETTINGS | {"data.path": str(path)})
    config.update_from_flattened_dict({k.replace("__", "."): v for k, v in changes.items()})
    return config


def create_own_images_config(preset, path="", **changes):
    config = load_config("own_images")
    settings = {"backbone.name": preset, "data.path": str(path), "data.image_size": 16}
    config.update_from_flattened_dict(settings | {"meta.steps": 10, "eval.episodes": 20})
    config.update_from_flattened_dict({k.replace("__", "."): v for k, v in changes.items()})
    return config


def prepare_run(config, workdir=Path(os.devnull, "workdir")):
    """Returns the task of `config` on one device, before training. It writes no work directory."""
    return prepare_task(config, workdir, create_device_config("float32"))


def write_images(directory, images):
    directory.mkdir(parents=True, exist_ok=True)
    paths = [directory / f"{index:02}.png" for index in range(len(images))]
    for image, path in zip(images, paths, strict=True):
        Image.fromarray(image).save(path)
    return paths


def read_csv(path):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def create_tiny_flags(path):
    settings = TINY_SETTINGS | {"data.path": path}
    return ["--config=plml:quick", *(f"--config.{k}={v}" for k, v in settings.items())]


def generate_color_images(num_classes, images_per_class, size=16, seed=0):
    """Returns uint8 `[num_classes, images_per_class, size, size, 3]`: a noisy color per class.

    An untrained network separates these classes, so tests of learning use `generate_textures`.
    """
    rng = np.random.default_rng(seed)
    colors = rng.uniform(30, 225, (num_classes, 1, 1, 1, 3))
    noise = rng.normal(0, 25, (num_classes, images_per_class, size, size, 3))
    return (colors + noise).clip(0, 255).astype(np.uint8)


def generate_textures(num_classes, images_per_class, size=16, seed=0):
    """Returns uint8 `[num_classes, images_per_class, size, size, 3]`, for up to 25 classes.

    A class is a pair of horizontal and vertical frequencies. Phase and background color are random
    per image and dominate an untrained network's features, so only training separates the classes.
    """
    rng, shape = np.random.default_rng(seed), (num_classes, images_per_class)
    frequencies = np.stack(np.divmod(7 * np.arange(1, num_classes + 1) % 25, 5))
    angles = 2 * np.pi * frequencies[:, :, None, None] * np.arange(size) / size
    rows, columns = np.cos(angles + rng.uniform(0, 2 * np.pi, (2, *shape, 1)))
    texture = 25 * (rows[..., :, None, None] + columns[..., None, :, None])
    colors = rng.uniform(60, 195, (*shape, 1, 1, 3))
    noise = rng.normal(0, 10, (*shape, size, size, 3))
    return (colors + texture + noise).clip(0, 255).astype(np.uint8)


def generate_scenes(count, size, seed=0):
    """Returns `count` smooth random Pillow images of `size` = (width, height)."""
    grids = np.random.default_rng(seed).integers(60, 256, (count, 9, 9, 3), np.uint8)
    return [Image.fromarray(grid).resize(size) for grid in grids]


def write_class_directories(
    root, names=None, images_per_class=20, generate_images=generate_color_images
):
    names = names or [f"class{index:02}" for index in range(20)]
    for name, images in zip(names, generate_images(len(names), images_per_class), strict=True):
        write_images(root / name, images)
    return root


def create_labeled_dataset(images):
    """Returns a dataset of `images` `[num_classes, images_per_class, ...]`."""
    indices = np.arange(images.shape[0] * images.shape[1]).reshape(images.shape[:2])
    pixels = images.reshape(-1, *images.shape[2:])
    return LabeledDataset.from_class_indices(
        pixels, {f"c{label}": class_indices for label, class_indices in enumerate(indices)}
    )


def create_method(name, backbone=Conv4, quick=True, **changes):
    """Returns a seeded method on 4 classes of 12 labeled images, plus 24 unlabeled images."""
    labeled = create_labeled_dataset(generate_color_images(4, 12))
    data = TrainingData(
        labeled, ImageDataset(labeled.pixels, np.arange(0, 48, 2)), labeled.labels[::2]
    )
    settings = METHODS[name].defaults(quick, data) | {"method": name}
    settings |= {"batch_size": 4, "unlabeled_ratio": 2, "ways": 3, "shots": 2, "queries": 10}
    settings |= {"view": "weak", "operations": 1, "supervised_share": 0.0}
    settings |= {"episodes_per_step": 1, "neighbors": 8, "class_vectors": str(WORD_VECTORS)}
    settings |= {"unlabeled": 4, "inner_picks": 2, "outer_picks": 2}
    keras.utils.set_random_seed(0)
    return METHODS[name](Network(backbone(), 4), data, ConfigDict(settings | changes), seed=0)


TWO_DEVICES = ("CPU:0", "CPU:1")


def create_two_devices():
    return DeviceConfig(strategy._get_mirrored_strategy(TWO_DEVICES))


def get_first_batch(method):
    return next(iterate_batches(method, "test", 0, 1))


def create_task(support, labels, query, unlabeled=None, num_classes=None):
    """Returns a `Task` of one episode, from arrays without the episode axis."""
    one_hot = np.eye(num_classes or max(labels) + 1)[labels]
    arrays = (support, one_hot, query, unlabeled)
    return Task(*(None if x is None else tf.cast(x, tf.float32)[None] for x in arrays))


def assert_same_arrays(actual, expected):
    assert actual.keys() == expected.keys()
    for name in actual:
        np.testing.assert_array_equal(actual[name], expected[name], err_msg=name)


def get_user_environment(python_path=ROOT):
    environment = {k: v for k, v in os.environ.items() if not re.match("TF_(?!NUM_)", k)}
    return environment | {"PYTHONPATH": str(python_path), "CUDA_VISIBLE_DEVICES": ""}


def run_python(*arguments, python_path=ROOT, cwd=None):
    return subprocess.run(
        [sys.executable, *map(str, arguments)],
        env=get_user_environment(python_path),
        cwd=cwd,
        capture_output=True,
        text=True,
        timeout=600,
    )
