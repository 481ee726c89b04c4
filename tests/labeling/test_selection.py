"""Uncertainty herding, on features whose classes are known."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from plml_tf.labeling import selection
from plml_tf.labeling.selection import select_images
from tests.feature_clusters import create_clusters

NO_LABELS = np.zeros(0, np.int32)


def select_without_labels(pool, count, **subsets):
    return select_images(pool, count, pool[:0], NO_LABELS, **subsets).indices


@pytest.mark.parametrize("seed", range(3))
def test_run_herding_matches_direct_float64_maximization(seed):
    rng = np.random.default_rng(seed)
    points, weights, coverage = rng.normal(size=(60, 3)), rng.random(60), 0.3 * rng.random(60)
    kernel = np.exp(-np.square(points[:, None] - points).sum(-1))
    expected = []
    for _ in range(12):
        totals = [weights @ np.max([coverage, *kernel[[*expected, x]]], 0) for x in range(60)]
        expected.append(np.argmax(totals))
    inputs = map(np.float32, (kernel, coverage, weights))
    assert (
        selection._run_herding(*inputs, 12, np.eye(60, dtype=bool), np.zeros(60, bool)) == expected
    )


@pytest.mark.parametrize("max_candidates", [400, 200])
def test_select_images_without_labels_finds_every_class(max_candidates, monkeypatch):
    monkeypatch.setattr(selection, "MAX_CANDIDATES", max_candidates)
    # Ten random images would have all ten classes with probability 0.0004.
    pool = np.vstack(create_clusters(10, 40, separation=2))
    assert sorted(select_without_labels(pool, 10) // 40) == list(range(10))


def test_select_images_finds_rare_class_without_label():
    features = create_clusters(6, 105, separation=2)
    pool = np.vstack([*features[:5, 5:], features[5, :15]])
    result = select_images(pool, 5, np.vstack(features[:5, :5]), np.arange(5).repeat(5))
    assert (result.indices >= 500).any()


def test_select_images_prefers_uncertain_classes():
    features = create_clusters(4, 105, separation=2)
    features[1] += features[0].mean(0) - features[1].mean(0)  # Classes 0 and 1 coincide.
    pool, labels = np.vstack(features[:, 5:]), np.arange(4).repeat(5)
    result = select_images(pool, 20, np.vstack(features[:, :5]), labels)
    assert np.mean(result.indices < 200) >= 0.6
    assert (result.logits.argmax(1) == result.indices // 100)[result.indices >= 200].all()


def test_select_images_defers_near_duplicates_and_drops_copies():
    originals = np.vstack(create_clusters(3, 10, width=64))
    noise = np.random.default_rng(0).normal(size=originals.shape)
    pool = np.vstack([originals, np.float32(originals + 0.1 * noise), originals])
    indices = select_images(
        pool, 90, originals[:2], np.arange(2), skipped=originals[2:3], held_out=originals[3:4]
    ).indices
    assert sorted(indices[:26] % 30) == list(range(4, 30))
    assert len(indices) == 56


def test_select_images_avoids_region_of_skipped_images():
    features = create_clusters(4, 40, separation=2)
    indices = select_without_labels(np.vstack(features[:, 3:]), 3, skipped=features[0, :3])
    assert sorted(indices // 37) == [1, 2, 3]


@settings(max_examples=15)
@given(pool_size=st.integers(0, 6), count=st.integers(1, 8), label_count=st.integers(0, 3))
def test_select_images_returns_distinct_images_for_any_sizes(pool_size, count, label_count):
    features = create_clusters(2, 6)
    result = select_images(
        features[0, :pool_size], count, features[1, :label_count], np.arange(label_count)
    )
    assert len(set(result.indices)) == len(result.indices) == min(count, pool_size)
    assert result.logits.shape == (len(result.indices), label_count)
