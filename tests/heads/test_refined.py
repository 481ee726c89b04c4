"""Tests of the refined head, on synthetic features with known classes."""

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st

from plml_tf.heads import refined
from plml_tf.heads.inference_mode import InferenceMode
from plml_tf.heads.refined import RefinedPrototypes, fit_plain_prototypes, fit_refined_prototypes
from tests.heads.test_heads import assert_permutation_equivariant
from tests.reference.heads import compute_refined_logits
from tests.support import create_task


def generate_clusters(num_classes, images_per_class, seed=0, width=24):
    """Returns `[num_classes, images_per_class, width]`, with the same anisotropic noise in all."""
    rng = np.random.default_rng(seed)
    noise = rng.normal(size=(num_classes, images_per_class, width)) * np.geomspace(2.5, 0.25, width)
    return np.float32(2 + 0.6 * rng.normal(size=(num_classes, 1, width)) + noise)


@pytest.mark.parametrize("unlabeled_count", [12, 600])
def test_refined_prototypes_match_the_reference(unlabeled_count):
    features, labels = generate_clusters(4, 160), np.int32([0, 0, 0, 1, 2, 2, 3])
    support, query = features[labels, np.arange(7)], features[:, 7]
    unlabeled = features[:, 10:].swapaxes(0, 1).reshape(-1, 24)[:unlabeled_count]
    classifier = fit_refined_prototypes(
        tf.constant(support), tf.constant(labels), 4, tf.constant(unlabeled)
    )
    expected = compute_refined_logits(support, labels, query, unlabeled)
    np.testing.assert_allclose(classifier.compute_logits(query), expected, atol=1e-4)


@pytest.mark.parametrize(
    ("ways", "unlabeled_classes", "min_gain"),
    [
        pytest.param(5, slice(5), 2, id="balanced"),
        pytest.param(5, slice(1), 0, id="one class"),
        pytest.param(5, slice(15), 2, id="mostly out of distribution"),
        pytest.param(5, slice(5, 15), 0, id="all out of distribution"),
        pytest.param(100, slice(100), 2, id="100 classes"),
    ],
)
def test_refined_prototypes_are_as_accurate_as_plain_ones(ways, unlabeled_classes, min_gain):
    classes = np.arange(ways, dtype=np.int32)

    @tf.function
    def compute_gain(support, unlabeled, query):
        def compute_accuracy(classifier):
            predictions = tf.argmax(classifier.compute_logits(query), 1, tf.int32)
            return 100 * tf.reduce_mean(tf.cast(predictions == classes.repeat(30), tf.float32))

        arguments = support, tf.repeat(classes, 3), ways
        plain_accuracy = compute_accuracy(fit_plain_prototypes(*arguments))
        return compute_accuracy(fit_refined_prototypes(*arguments, unlabeled)) - plain_accuracy

    gains = []
    for seed in range(100 // ways):
        features = generate_clusters(max(ways, 15), 63, seed)
        subsets = features[:ways, :3], features[unlabeled_classes, 3:33], features[:ways, 33:]
        gains.append(compute_gain(*(tf.constant(np.vstack(subset)) for subset in subsets)))
    assert np.mean(gains) >= min_gain


@given(seed=st.integers(0, 99), query_count=st.integers(1, 20))
def test_refined_head_is_equivariant_to_query_and_class_order(seed, query_count):
    features, rng = generate_clusters(3, 22, seed), np.random.default_rng(seed)
    query = rng.permutation(np.vstack(features[:, 2:]))[:query_count]
    episode = np.vstack(features[:, :2]), np.arange(3).repeat(2), query
    head = RefinedPrototypes(InferenceMode.TRANSDUCTIVE)
    assert_permutation_equivariant(head, episode, rng, tolerance=2e-5)


@pytest.mark.parametrize("value", [0.0, 1.0, 1e6])
def test_refined_head_is_uniform_on_identical_features(value):
    features = np.full((12, 8), value)
    task = create_task(features[:3], [0, 0, 2], features, features)
    probabilities = RefinedPrototypes(InferenceMode.SEMI_SUPERVISED).compute_probabilities(task)
    np.testing.assert_allclose(probabilities[0], [[0.5, 0, 0.5]] * 12, atol=2e-5)


def test_refined_prototypes_subsample_unlabeled_images_above_the_limit(monkeypatch):
    monkeypatch.setattr(refined, "MAX_GRAPH_NODES", 30)
    features = generate_clusters(3, 31)
    arguments = tf.constant(features[:, 0]), tf.range(3), 3
    unlabeled = np.vstack(features[:, 1:])
    actual = fit_refined_prototypes(*arguments, tf.constant(unlabeled))
    expected = fit_refined_prototypes(*arguments, tf.constant(unlabeled[::3]))
    np.testing.assert_array_equal(actual.prototypes, expected.prototypes)
