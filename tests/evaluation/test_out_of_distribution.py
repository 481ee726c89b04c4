import numpy as np
import pytest

from plml_tf.data.near_duplicates import normalize_rows
from plml_tf.evaluation.out_of_distribution import (
    FALSE_REJECTION_RATE,
    OODDetector,
    compute_threshold,
)

WIDTH = 24


def sample_classes(images_per_class, seed, noise_scale=None):
    """Returns features and labels of 8 classes. By default 3 dimensions have most of the noise."""
    means = np.random.default_rng(0).normal(1, 0.25, (8, 1, WIDTH))
    scales = noise_scale or np.where(np.arange(WIDTH) < 3, 1, 0.1)
    noise = scales * np.random.default_rng(seed).normal(size=(8, images_per_class, WIDTH))
    return np.float32(means + noise).reshape(-1, WIDTH), np.arange(8).repeat(images_per_class)


def compute_detection_rate(scores):
    """The first half of `scores` is of known classes, and the second of unknown ones."""
    known, unknown = np.split(np.asarray(scores), 2)
    return np.mean(unknown < np.quantile(known, FALSE_REJECTION_RATE))


def test_detector_score_matches_a_float64_reference():
    support, labels = sample_classes(20, seed=1)
    queries = sample_classes(2, seed=2)[0]
    unit_support, unit_queries = (normalize_rows(np.float64(x)) for x in (support, queries))
    means = unit_support.reshape(8, 20, WIDTH).mean(1)
    covariance = np.cov((unit_support - means[labels]).T)
    weight = 0.9 * 152 / (152 + 800)
    precision = np.linalg.inv(
        weight * covariance / np.diag(covariance).mean() + (1 - weight) * np.eye(WIDTH)
    )

    def compute_distance(x, y):
        cosine = x @ precision @ y / np.sqrt((x @ precision @ x) * (y @ precision @ y))
        return (x - y) @ precision @ (x - y) * (1 - cosine)

    logs = np.log([[compute_distance(query, mean) for mean in means] for query in unit_queries])
    actual = OODDetector.from_support(support, labels).compute_max_similarity(queries)
    np.testing.assert_allclose(actual, 0.25 * logs.mean(1) - logs.min(1), atol=1e-3)


@pytest.mark.parametrize("copy_count", [1, 3])
def test_detector_keeps_its_false_rejection_rate_with_duplicated_support(copy_count):
    support, labels = (array.repeat(copy_count, 0) for array in sample_classes(10, seed=1))
    detector = OODDetector.from_support(support, labels)
    is_accepted = detector.is_in_distribution(sample_classes(200, seed=2)[0])
    assert 1 - np.mean(is_accepted) == pytest.approx(FALSE_REJECTION_RATE, abs=0.045)


def test_compute_threshold_is_unbiased_for_few_scores():
    # The threshold of uniform scores is also the fraction that it rejects.
    thresholds = list(map(compute_threshold, np.random.default_rng(0).random((2000, 20))))
    assert np.mean(thresholds) == pytest.approx(FALSE_REJECTION_RATE, abs=0.005)


def test_detector_finds_more_near_classes_than_the_cosine_to_class_means():
    support, labels = (array[: 4 * 200] for array in sample_classes(200, seed=1))
    queries = sample_classes(200, seed=2)[0]
    means = normalize_rows(normalize_rows(support).reshape(4, 200, WIDTH).mean(1))

    baseline = compute_detection_rate((normalize_rows(queries) @ means.T).max(1))
    scores = OODDetector.from_support(support, labels).compute_max_similarity(queries)
    assert compute_detection_rate(scores) > baseline + 0.2


@pytest.mark.parametrize("unlabeled_class_count", [4, 8])
def test_detector_gains_from_unlabeled_images_even_of_unknown_classes(unlabeled_class_count):
    support, labels = (array[: 4 * 3] for array in sample_classes(3, seed=1, noise_scale=0.27))
    unlabeled = sample_classes(40, seed=3, noise_scale=0.27)[0][: 40 * unlabeled_class_count]
    queries = sample_classes(200, seed=2, noise_scale=0.27)[0]
    baseline, actual = (
        compute_detection_rate(
            OODDetector.from_support(support, labels, pool).compute_max_similarity(queries)
        )
        for pool in (None, unlabeled)
    )
    assert actual > baseline + 0.05


@pytest.mark.parametrize("shots", [1, 20])
def test_detector_accepts_the_support_classes_and_rejects_shifted_features(shots):
    detector = OODDetector.from_support(*sample_classes(shots, seed=1))
    queries = sample_classes(50, seed=2)[0]
    assert np.mean(detector.is_in_distribution(queries)) > 0.85
    assert not np.any(detector.is_in_distribution(queries - 1.25))


@pytest.mark.parametrize("labels", [[0], [0, 1], [0, 0, 0, 2, 2, 2]])
def test_detector_accepts_its_support_set_of_identical_images_per_class(labels):
    support = sample_classes(1, seed=1)[0][labels]
    assert np.all(OODDetector.from_support(support, np.array(labels)).is_in_distribution(support))
