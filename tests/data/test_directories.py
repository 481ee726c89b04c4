"""The classes and splits of directory trees as users and dataset tools lay them out."""

import collections
import logging

import numpy as np
import pytest

from plml_tf.data.class_splits import split_classes, split_train_test
from plml_tf.data.sources.reader import open_source
from plml_tf.data.sources.reader_options import ReaderOptions
from plml_tf.data.sources.source import ImageSplit
from plml_tf.data.store import Store
from plml_tf.errors import UserError
from tests.file_trees import create_files

TRAIN, VALIDATION, TEST = ImageSplit


def create_tree(root, patterns):
    """Creates one image in each directory. `*` stands for both cat and dog."""
    names = {pattern.replace("*", name) for pattern in patterns.split() for name in ("cat", "dog")}
    create_files(root, [f"{name}/0.jpg" for name in names])


def count_images(root, unlabeled_path="", **options):
    source = open_source(str(root), str(unlabeled_path), options=ReaderOptions(**options))
    names = [*source.class_names, None]
    return collections.Counter((names[image.label], image.split) for image in source.read_images())


def build_store(root):
    source = open_source(str(root))
    names, labels, _, _, splits = zip(*source.read_images(), strict=True)
    return Store(None, np.array(labels), source.class_names, names, [], "", splits=np.int8(splits))


@pytest.mark.parametrize(
    ("patterns", "splits"),
    [
        ("train/* valid/* test/*", [TRAIN, VALIDATION, TEST]),
        ("Training/* Testing/*", [TRAIN, TEST]),
        ("pets/train/* pets/test/*", [TRAIN, TEST]),
        ("seg_train/seg_train/* seg_test/seg_test/* seg_pred/seg_pred", [TRAIN, TEST]),
        ("Train_Pets/* Test_Data/*", [TRAIN, TEST]),
        ("*/train */test", [TRAIN, TEST]),
        ("train/* test/* train_masks/* samples .", [TRAIN, TEST]),
        ("train/* test", [TRAIN]),
        ("train/*/images val/images", [TRAIN]),
        ("test/*", [TRAIN]),
        ("download/pets/*", [TRAIN]),
        ("* cat/@eaDir/0.jpg #recycle/cat", [TRAIN]),
        ("CUB/images/* CUB/segmentations/*", [TRAIN]),
    ],
)
def test_layout_gives_the_real_classes(tmp_path, patterns, splits):
    create_tree(tmp_path, patterns)
    assert count_images(tmp_path) == {(name, s): 1 for name in ("cat", "dog") for s in splits}


@pytest.mark.parametrize(
    "patterns",
    [
        "Greek/character01 Latin/character01",
        "images_background/Greek/character01 images_evaluation/Tengwar/character01",
        "car test train",
        "test_tube train_station/platform",
        "car/sedan train/steam",
        "mask no_mask NA",
    ],
)
def test_class_names_that_resemble_splits_stay_classes(tmp_path, patterns):
    create_tree(tmp_path, patterns)
    assert count_images(tmp_path) == {(name, TRAIN): 1 for name in patterns.split()}


@pytest.mark.parametrize(
    ("patterns", "message"),
    [
        ("* cat/more", "cat/more is inside another class.*data.layout=top_level"),
        ("images/* depth/*", "images/cat is named like"),
        ("* test/*", "test/cat is in a split directory"),
        ("pets/train/* pets/test/* docs", "docs is in no split"),
        ("train/cat test/Cat", "differ only in letter case"),
        ("* unlabeled", "'unlabeled' .*data.missing_labels"),
        ("images annotations/trimaps", "images holds images outside any class directory"),
    ],
)
def test_ambiguous_layout_is_refused_by_directory(tmp_path, patterns, message):
    create_tree(tmp_path, patterns)
    with pytest.raises(UserError, match=message):
        count_images(tmp_path)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"layout": "top_level"}, {"cat": 2, "dog": 1}),
        ({"layout": "nested"}, {"cat": 1, "cat/more": 1, "dog": 1}),
        ({"is_legacy": True}, {"cat": 1, "cat/more": 1, "dog": 1, "dog/@eaDir": 1}),
    ],
)
def test_layout_option_decides_nested_directories(tmp_path, options, expected):
    create_tree(tmp_path, "* cat/more dog/@eaDir")
    assert count_images(tmp_path, **options) == {(name, TRAIN): n for name, n in expected.items()}


def test_unlabeled_directory_inside_the_classes_is_no_class(tmp_path):
    create_tree(tmp_path, "* extra")
    expected = {("cat", TRAIN): 1, ("dog", TRAIN): 1, (None, TRAIN): 1}
    assert count_images(tmp_path, tmp_path / "extra") == expected


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("metadata.csv", "file_name,label\na.jpg,cat\nb.jpg,dog"),
        (
            "metadata.jsonl",
            '{"file_name": "a.jpg", "pet": "cat"}\n{"file_name": "b.jpg", "pet": "dog"}',
        ),
        ("_classes.csv", "filename, cat, dog\na.jpg, 1, 0\nb.jpg, 0, 1"),
    ],
)
def test_metadata_table_labels_its_directory(tmp_path, caplog, name, content):
    for split in ("train", "test"):
        create_files(tmp_path / split, ["a.jpg", "b.jpg", "unlisted.jpg"])
        (tmp_path / split / name).write_text(content)
    assert count_images(tmp_path) == {(n, s): 1 for n in ("cat", "dog") for s in (TRAIN, TEST)}
    assert count_images(tmp_path / "train") == {("cat", TRAIN): 1, ("dog", TRAIN): 1}
    assert "train/unlisted.jpg" in caplog.text


@pytest.mark.parametrize("content", ["file_name,prompt\ncat/0.jpg,asleep", "id,label\n0,cat"])
def test_metadata_table_without_image_labels_is_ignored(tmp_path, content):
    create_tree(tmp_path, "*")
    (tmp_path / "metadata.csv").write_text(content)
    assert count_images(tmp_path) == {("cat", TRAIN): 1, ("dog", TRAIN): 1}


def test_reader_logs_classes_counts_and_skipped_images(tmp_path, caplog):
    create_tree(tmp_path, "train/* val/cat test")
    with caplog.at_level(logging.INFO, "plml_tf"):
        count_images(tmp_path)
    assert "2 classes and 2 labeled images in its train split: cat (1), dog (1)." in caplog.text
    assert "in its validation split: cat (1)." in caplog.text
    assert "Skipped 1 test or validation images" in caplog.text


@pytest.mark.parametrize(
    ("patterns", "train_splits", "test_splits"),
    [
        ("train/* val/* test/* test/fox", ["train", "val"], ["test"]),
        ("train/* val/* test", ["train"], ["val"]),
        ("*", ["cat"], []),
    ],
)
def test_split_train_test_holds_out_the_last_labeled_split(
    tmp_path, patterns, train_splits, test_splits
):
    create_tree(tmp_path, patterns)
    store = build_store(tmp_path)
    for classes, expected in zip(split_train_test(store), (train_splits, test_splits), strict=True):
        assert list(classes) == ["cat", "dog"]
        assert [store.file_names[index].split("/")[0] for index in classes["cat"]] == expected


def test_split_classes_follows_split_directories_and_refuses_shared_classes(tmp_path):
    create_tree(tmp_path, "Training/* Validation/fox Testing/owl")
    actual = [list(classes) for classes in split_classes(build_store(tmp_path), "", seed=0)]
    assert actual == [["train/cat", "train/dog"], ["validation/fox"], ["test/owl"]]
    create_tree(tmp_path, "Testing/cat")
    with pytest.raises(UserError, match=r"share classes \(cat\)"):
        split_classes(build_store(tmp_path), "", seed=0)
