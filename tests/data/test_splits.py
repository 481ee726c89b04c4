import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from plml_tf.data.batches import sample_batch_indices
from plml_tf.data.benchmarks import BENCHMARKS
from plml_tf.data.class_splits import split_classes
from plml_tf.data.episodes import EpisodeShape, sample_episodes
from plml_tf.data.splits import split_images
from plml_tf.data.store import Store
from plml_tf.errors import UserError
from tests.support import create_labeled_dataset

CIFAR_CLASSES = BENCHMARKS["cifar_fs"].class_names


def create_store(names, per_class=30):
    labels = np.arange(len(names)).repeat(per_class)
    return Store(np.zeros((len(labels), 1, 1, 3), np.uint8), labels, names, [], [], "")


def create_split(labels_per_class, test_per_class=5, seed=0):
    store = create_store([f"c{index}" for index in range(10)])
    classes = split_classes(store, "", seed)
    return store, split_images(store.images, classes, labels_per_class, test_per_class, seed)


@pytest.mark.parametrize(("name", "sizes"), [("cifar_fs", [64, 16, 20]), ("fc100", [60, 20, 20])])
def test_split_classes_partitions_cifar_100(name, sizes):
    split = split_classes(create_store(CIFAR_CLASSES), name, seed=0)
    assert [len(subset) for subset in split] == sizes
    assert sorted(name for subset in split for name in subset) == CIFAR_CLASSES


def test_split_classes_merges_a_benchmarks_train_and_test_directories():
    names = [f"{directory}/{name}" for directory in ("test", "train") for name in CIFAR_CLASSES]
    assert len(split_classes(create_store(names), "cifar_fs", seed=0).base["apple"]) == 60


def test_split_classes_reports_a_benchmarks_missing_classes():
    with pytest.raises(UserError, match=r"lacks 1 of the 100 classes of cifar_fs: apple\."):
        split_classes(create_store(CIFAR_CLASSES[1:]), "cifar_fs", seed=0)


def test_split_classes_follows_split_prefixes():
    split = split_classes(create_store(["Train/a", "Train/b", "val/c", "test/d"]), "", seed=0)
    assert [list(subset) for subset in split] == [["Train/a", "Train/b"], ["val/c"], ["test/d"]]


@pytest.mark.parametrize("names", [["train/a", "test/a"], ["set/train/a", "set/test/a", "set/b"]])
def test_split_classes_rejects_a_class_in_two_splits(names):
    with pytest.raises(UserError, match="share classes"):
        split_classes(create_store(names), "", seed=0)


@given(st.integers(0, 25), st.integers(0, 5), st.integers(0, 1000))
def test_split_images_partitions_the_store_and_preserves_labels(labels, tests, seed):
    store, split = create_split(labels, tests, seed)
    labeled, unlabeled = split.training.labeled, split.training.unlabeled
    revealed = labeled.concatenate(unlabeled, split.hidden_labels_for_diagnostics)
    sets = (revealed, split.base_test, split.validation, split.novel)
    assert sorted(np.concatenate([s.store_indices for s in sets])) == list(range(300))
    for images in sets:
        names = [images.class_names[label] for label in images.labels]
        assert names == [store.class_names[label] for label in store.labels[images.store_indices]]
    assert set(np.bincount(labeled.labels)) == {labels or 30 - tests}
    assert len(split.base_test) == tests * len(labeled.class_names)


def test_split_images_nests_labeled_sets_and_depends_on_the_seed():
    smaller, larger = (
        set(create_split(count)[1].training.labeled.store_indices) for count in (3, 10)
    )
    assert smaller < larger
    assert smaller != set(create_split(3, seed=1)[1].training.labeled.store_indices)


def test_split_images_leaks_no_label_into_the_unlabeled_set():
    _, split = create_split(3)
    assert set(vars(split.training.unlabeled)) == {"pixels", "store_indices"}
    assert (np.diff(split.hidden_labels_for_diagnostics) == 0).mean() < 0.4


@given(st.integers(1, 50), st.integers(1, 50), st.integers(0, 5))
def test_sample_batch_indices_repeats_images_only_in_an_oversized_batch(count, size, epoch):
    batches = max(count // size, 1)
    steps = range(epoch * batches, (epoch + 1) * batches)
    seen = np.concatenate([sample_batch_indices(count, size, 0, "test", step) for step in steps])
    assert len(seen) == batches * size
    assert len(set(seen)) == min(len(seen), count)


@pytest.mark.parametrize("dirichlet", [0.0, 2.0])
def test_sample_episodes_returns_disjoint_and_correctly_labeled_sets(dirichlet):
    images = create_labeled_dataset(np.zeros((8, 100, 1, 1, 3)))
    episodes = sample_episodes(images, EpisodeShape(5, 5, 15, 10, dirichlet), 1000, seed=0)
    all_indices = np.hstack([episodes.support, episodes.query, episodes.unlabeled])
    assert all_indices.shape == (1000, 25 + 75 + 50)
    assert np.diff(np.sort(all_indices), axis=1).all()

    classes = images.labels[episodes.support[:, ::5]]
    assert np.diff(np.sort(classes), axis=1).all()
    for indices, labels in (episodes[:2], episodes[2:4]):
        np.testing.assert_array_equal(
            images.labels[indices], np.take_along_axis(classes, labels, 1)
        )
    np.testing.assert_array_equal(
        np.sort(images.labels[episodes.unlabeled]), np.sort(classes).repeat(10, axis=1)
    )

    # A fraction under Dirichlet(2, 2, 2, 2, 2) is Beta(2, 8), whose variance is 16 / 1100.
    counts = (episodes.query_labels[:, :, None] == np.arange(5)).sum(1)
    assert counts.std() == pytest.approx(75 * np.sqrt(16 / 1100) if dirichlet else 0, rel=0.05)


def test_sample_episodes_keeps_the_first_episodes_for_a_larger_count():
    images = create_labeled_dataset(np.zeros((8, 30, 1, 1, 3)))
    smaller, larger = (
        sample_episodes(images, EpisodeShape(5, 1, 15), count, 0) for count in (5, 9)
    )
    np.testing.assert_array_equal(smaller.query, larger.query[:5])
