"""Each benchmark in each layout that it is distributed in, and cross-dataset evaluation."""

import collections
import os
import pickle
import shutil
import struct

import numpy as np
import pytest

from plml_tf import experiment
from plml_tf.data.benchmarks import BENCHMARKS
from plml_tf.data.class_splits import split_classes
from plml_tf.data.geometry import ResizeSpec
from plml_tf.data.sources.pickles import load_pickle
from plml_tf.data.sources.reader import open_source
from plml_tf.data.store import open_store
from plml_tf.errors import UserError
from plml_tf.experiment import stages
from plml_tf.report.result_tables import format_results
from plml_tf.settings.recipes import load_config
from plml_tf.settings.validation import validate_config
from tests.image_files import encode_image
from tests.support import create_tiny_config, generate_color_images, prepare_run, write_images

SPLITS = ("train", "val", "test")


def generate_splits(benchmark):
    """Returns two images per class, by split and class name."""
    images = iter(generate_color_images(len(BENCHMARKS[benchmark].class_names), 2))
    parts = zip(SPLITS, BENCHMARKS[benchmark].split_class_names, strict=True)
    return {split: {name: next(images) for name in names} for split, names in parts}


def write_class_layout(root, split, classes):
    for name, images in classes.items():
        write_images(root / "images" / name, images)


def write_split_layout(root, split, classes):
    for name, images in classes.items():
        write_images(root / split / name, images)


def write_table_layout(root, split, classes):
    (root / "images").mkdir(exist_ok=True)
    lines = ["filename,label"]
    for name, images in classes.items():
        for index, image in enumerate(images):
            (root / "images" / f"{name}{index}.jpg").write_bytes(encode_image(image))
            lines.append(f"{name}{index}.jpg,{name}")
    (root / f"{split}.csv").write_text("\n".join(lines))


def write_cache_pickles(root, split, classes):
    images = np.stack(list(classes.values()), 1).reshape(-1, 16, 16, 3)
    indices = {name: [c, c + len(classes)] for c, name in enumerate(classes)}
    path = root / f"mini-imagenet-cache-{split.replace('val', 'validation')}.pkl"
    path.write_bytes(pickle.dumps({"image_data": images, "class_dict": indices}, 2))


def write_array_archives(root, split, classes):
    features, targets = np.vstack(list(classes.values())), np.repeat(list(classes), 2)
    np.savez(root / f"mini-imagenet-{split}.npz", features=features, targets=targets)


def write_png_pickles(root, split, classes):
    files = [
        np.frombuffer(encode_image(image), np.uint8) for image in np.vstack(list(classes.values()))
    ]
    labels = {b"label_specific": np.arange(len(classes)).repeat(2)}
    (root / f"{split}_images_png.pkl").write_bytes(pickle.dumps(files, 2))
    (root / f"{split}_labels.pkl").write_bytes(pickle.dumps(labels, 2))


def write_dataset(root, layout, splits):
    root.mkdir()
    for split, classes in splits.items():
        layout(root, split, classes)
    return root


def load_splits(root, benchmark):
    store = open_store(
        open_source(str(root), benchmark=benchmark), ResizeSpec(16), root.parent / "cache"
    )
    split = split_classes(store, benchmark, 0)
    return [{name: store.images[indices] for name, indices in subset.items()} for subset in split]


@pytest.mark.parametrize(
    ("name", "sizes"),
    [("cub", [100, 50, 50]), ("mini_imagenet", [64, 16, 20]), ("tiered_imagenet", [351, 97, 160])],
)
def test_benchmark_splits_have_the_published_sizes_and_are_disjoint(name, sizes):
    assert [len(subset) for subset in BENCHMARKS[name].split_class_names] == sizes
    assert len(set(BENCHMARKS[name].class_names)) == sum(sizes)


@pytest.mark.parametrize(
    ("benchmark", "layout"),
    [
        ("cub", write_class_layout),
        ("tiered_imagenet", write_split_layout),
        ("tiered_imagenet", write_png_pickles),
        *(
            ("mini_imagenet", layout)
            for layout in (
                write_class_layout,
                write_table_layout,
                write_cache_pickles,
                write_array_archives,
            )
        ),
    ],
)
def test_open_source_reads_each_benchmark_layout(tmp_path, benchmark, layout):
    splits = generate_splits(benchmark)
    actual = load_splits(write_dataset(tmp_path / "whole", layout, splits), benchmark)
    for subset, (split, classes) in zip(actual, splits.items(), strict=True):
        assert len(subset) == len(classes)
        for number, (name, images) in enumerate(classes.items()):
            key = f"{split}/{number}" if layout is write_png_pickles else name
            np.testing.assert_array_equal(subset[key], images)

    splits["val"].popitem()
    with pytest.raises(UserError, match=r"(lacks 1 of|has \[351, 96, 160\]).*comes from"):
        load_splits(write_dataset(tmp_path / "short", layout, splits), benchmark)


def test_split_classes_maps_cub_indices_to_names(tmp_path):
    images = generate_color_images(200, 1)
    write_class_layout(tmp_path, "", {str(number): subset for number, subset in enumerate(images)})
    base = load_splits(tmp_path / "images", "cub")[0]
    np.testing.assert_array_equal(base["003.Sooty_Albatross"], images[2])


@pytest.mark.parametrize(
    ("layout", "file", "replacement", "message"),
    [
        (write_cache_pickles, "*-test.pkl", None, "lacks mini-imagenet-cache-test.pkl"),
        (write_cache_pickles, "*-test.pkl", b"<html>Sign in</html>", "failed download"),
        (
            write_cache_pickles,
            "*-test.pkl",
            pickle.dumps({"data": []}),
            "lacks the entry 'image_data'",
        ),
        (write_array_archives, "*-val.npz", b"<html>Sign in</html>", "not a NumPy archive"),
        (write_png_pickles, "val_images*", pickle.dumps([b"one"]), "has another format"),
        (write_png_pickles, "*_labels.pkl", None, "lacks train_labels.pkl"),
    ],
)
def test_open_source_reports_a_missing_or_invalid_archive(
    tmp_path, layout, file, replacement, message
):
    root = write_dataset(tmp_path / "data", layout, generate_splits("mini_imagenet"))
    for path in root.glob(file):
        path.write_bytes(replacement) if replacement else path.unlink()
    with pytest.raises(UserError, match=message):
        load_splits(root, "mini_imagenet")


def test_missing_data_error_names_the_origin_of_the_benchmark(tmp_path):
    with pytest.raises(UserError, match=r"--config\.data\.path.*image-net\.org.*_labels\.pkl"):
        validate_config(load_config("plml:tiered_imagenet"))
    with pytest.raises(UserError, match=r"does not exist.*caltech"):
        open_source(str(tmp_path / "birds"), benchmark="cub")


@pytest.mark.parametrize("protocol", range(pickle.HIGHEST_PROTOCOL + 1))
def test_load_pickle_reads_arrays_and_containers(tmp_path, protocol):
    array = np.asfortranarray(np.arange(6, dtype=">i2").reshape(2, 3))
    content = collections.defaultdict(list, a=array, b=[np.float32(1.5), b"\xff", ("é", None)])
    (tmp_path / "a.pkl").write_bytes(pickle.dumps(content, protocol))
    np.testing.assert_equal(dict(load_pickle(tmp_path / "a.pkl")), dict(content))


def test_load_pickle_returns_python_2_strings_as_bytes(tmp_path):
    image = encode_image(generate_color_images(1, 1)[0, 0])
    (tmp_path / "a.pkl").write_bytes(b"\x80\x02]T" + struct.pack("<i", len(image)) + image + b"a.")
    assert load_pickle(tmp_path / "a.pkl") == [image]


def test_load_pickle_rejects_code_and_object_arrays(tmp_path):
    class DirectoryCreator:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    for content, message in (
        (DirectoryCreator(), "names posix.mkdir"),
        (np.array([{}]), "of object"),
    ):
        (tmp_path / "a.pkl").write_bytes(pickle.dumps(content))
        with pytest.raises(UserError, match=message):
            load_pickle(tmp_path / "a.pkl")
    assert not (tmp_path / "made").exists()


def test_run_evaluates_on_another_benchmark_without_training(
    finished_run, image_directory, tmp_path, monkeypatch
):
    splits = generate_splits("mini_imagenet")
    splits["test"] = dict(zip(splits["test"], generate_color_images(20, 18, seed=5), strict=True))
    root = write_dataset(tmp_path / "mini", write_split_layout, splits)
    config = create_tiny_config(
        image_directory, eval__benchmark="mini_imagenet", eval__path=str(root)
    )
    monkeypatch.delattr(stages, "Trainer")
    results = experiment.run(config, shutil.copytree(finished_run, tmp_path / "run"))
    assert "novel classes of mini_imagenet" in format_results(results)
    assert min(row["accuracy"] for row in results["few_shot"]) > 60
    assert results["pretrained_base_accuracy"] is not None
    assert "n01930112" in (tmp_path / "run/report.html").read_text()


def test_cross_dataset_evaluation_excludes_training_classes_and_images(image_directory, tmp_path):
    split = prepare_run(create_tiny_config(image_directory)).split
    other_directory = shutil.copytree(image_directory, tmp_path / "other")
    trained_on = split.training.labeled.take(slice(0, 1))
    write_images(
        other_directory / "new", np.vstack([trained_on, generate_color_images(1, 18, seed=9)[0]])
    )
    scored = prepare_run(
        create_tiny_config(image_directory, eval__path=str(other_directory))
    ).eval_images
    assert scored.class_names == [*split.novel.class_names, "new"]
    assert np.bincount(scored.labels)[-1] == 18
