"""The kernel ridge head, on features whose classes are known."""

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st

from plml_tf.heads import kernel_ridge
from plml_tf.heads.kernel_ridge import fit_kernel_ridge
from plml_tf.heads.logistic import fit_logistic_regression
from plml_tf.heads.refined import fit_plain_prototypes
from tests.feature_clusters import create_clusters
from tests.reference import kernel_ridge as reference


def compute_accuracy(classifier, queries):
    """`queries` is `[classes, per_class, width]`. Returns percent."""
    predictions = np.argmax(classifier.compute_logits(np.vstack(queries)), 1)
    return 100 * np.mean(predictions == np.arange(len(queries)).repeat(queries.shape[1]))


@pytest.mark.parametrize("unlabeled_count", [0, 40, 300])
def test_fit_kernel_ridge_matches_dense_float64_reference(unlabeled_count, monkeypatch):
    monkeypatch.setattr(kernel_ridge, "_BATCH_SIZE", 128)
    features, labels = create_clusters(4, 90), np.int32([0, 0, 0, 1, 2, 2, 3])
    support, queries = features[labels, np.arange(7)], np.vstack(features[:, 7:10])
    unlabeled = np.vstack(features[:, 10:].swapaxes(0, 1))[:unlabeled_count]
    classifier = fit_kernel_ridge(support, labels, 4, unlabeled)
    expected = reference.compute_logits(support, labels, unlabeled, queries)
    np.testing.assert_allclose(classifier.compute_logits(queries), expected, atol=0.02)


@pytest.mark.parametrize(
    ("class_sizes", "min_gain"),
    [
        ([40] * 5, 5),
        ([100, 40, 15, 5, 2], 2),
        ([100], 0),
        ([30] * 15, 2),
        ([0] * 5 + [30] * 10, 0),
    ],
    ids=["balanced", "skewed", "one class", "mostly OOD", "only OOD"],
)
def test_fit_kernel_ridge_beats_prototypes_on_any_pool(class_sizes, min_gain):
    labels, gains = np.arange(5, dtype=np.int32).repeat(3), []
    for seed in range(10):
        features = create_clusters(15, 163, seed)
        support, queries = np.vstack(features[:5, :3]), features[:5, 103:]
        unlabeled = np.vstack([features[c, 3 : 3 + size] for c, size in enumerate(class_sizes)])
        gains.append(
            compute_accuracy(fit_kernel_ridge(support, labels, 5, unlabeled), queries)
            - compute_accuracy(fit_plain_prototypes(support, labels, 5), queries)
        )
    assert np.mean(gains) >= min_gain


def test_fit_kernel_ridge_with_few_landmarks_and_nodes_beats_logistic_regression(monkeypatch):
    monkeypatch.setattr(kernel_ridge, "MAX_LANDMARKS", 64)
    monkeypatch.setattr(kernel_ridge, "MAX_GRAPH_NODES", 500)
    features, labels = create_clusters(5, 403), np.arange(5).repeat(3)
    support, queries = np.vstack(features[:, :3]), features[:, 203:]
    classifier = fit_kernel_ridge(support, labels, 5, np.vstack(features[:, 3:203]))
    baseline = fit_logistic_regression(support, labels, 5)
    assert classifier.coefficients.shape == (64, 5)
    assert compute_accuracy(classifier, queries) > compute_accuracy(baseline, queries) + 5


def test_kernel_classifier_is_traceable_and_inductive():
    features = create_clusters(3, 30)
    classifier = fit_kernel_ridge(features[:, 0], np.arange(3), 3, np.vstack(features[:, 1:]))
    signature = [tf.TensorSpec([None, 24])]
    compute_logits = tf.function(classifier.compute_logits, input_signature=signature)
    queries = np.vstack(features)
    np.testing.assert_allclose(compute_logits(queries[:1]), compute_logits(queries)[:1], atol=1e-4)


@settings(max_examples=10)
@given(seed=st.integers(0, 99), unlabeled_count=st.integers(0, 30))
def test_fit_kernel_ridge_follows_class_permutation(seed, unlabeled_count):
    features, permutation = create_clusters(3, 12, seed), np.random.default_rng(seed).permutation(3)
    support, labels = np.vstack(features[:, :2]), np.arange(3).repeat(2)
    unlabeled = np.vstack(features[:, 2:])[:unlabeled_count]
    expected = fit_kernel_ridge(support, labels, 3, unlabeled).compute_logits(support)
    actual = fit_kernel_ridge(support, permutation[labels], 3, unlabeled).compute_logits(support)
    np.testing.assert_allclose(actual.numpy()[:, permutation], expected, atol=1e-3)


@pytest.mark.parametrize("value", [0.0, 1.0, 1e6])
def test_fit_kernel_ridge_identical_features_give_probabilities(value):
    features = np.full((12, 8), value, np.float32)
    classifier = fit_kernel_ridge(features[:2], np.array([0, 2]), 3, features)
    probabilities = tf.nn.softmax(classifier.compute_logits(features)).numpy()
    np.testing.assert_allclose(probabilities.sum(1), 1, atol=1e-5)
    assert not probabilities[:, 1].any()
