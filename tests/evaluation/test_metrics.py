import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from plml_tf.evaluation.metrics import ScoredImages, compute_metrics


def compute_metrics_from_lists(labels, predictions, confidences, in_distribution=None):
    arrays = map(np.array, (labels, predictions, confidences, range(len(labels))))
    return compute_metrics(ScoredImages(list("abcd"), *arrays, in_distribution))


def test_compute_metrics_matches_a_worked_example():
    metrics = compute_metrics_from_lists(
        labels=[0, 0, 0, 0, 1, 2],
        predictions=[0, 0, 0, 3, 1, 0],
        confidences=[1.0, 0.9, 0.55, 0.55, 0.95, 0.35],
        in_distribution=np.array([True, False, True, True, True, True]),
    )
    assert (metrics["accuracy"], metrics["balanced_accuracy"]) == (66.67, 58.33)  # (3/4 + 1) / 3.
    actual = [(row["images"], row["precision"], row["recall"]) for row in metrics["classes"]]
    assert actual == [(4, 75, 75), (1, 100, 100), (1, None, 0), (0, 0, None)]
    assert [(row["label"], row["prediction"]) for row in metrics["confusions"]] == [
        ("a", "d"),
        ("c", "a"),
    ]
    # The bins' gaps are 35, 5 and 5 points, for 1, 2 and 3 images.
    assert metrics["calibration_error"] == 10
    coverage = {row["least_confidence"]: row for row in metrics["coverage"]}
    actual = [(coverage[value]["images"], coverage[value]["accuracy"]) for value in (0, 0.5, 0.9)]
    assert actual == [(5, 60), (4, 75), (2, 100)]


@given(st.lists(st.tuples(*[st.integers(0, 3)] * 2, st.floats(0.25, 1)), min_size=1, max_size=30))
def test_compute_metrics_returns_valid_json_with_intervals_around_the_estimates(rows):
    metrics = compute_metrics_from_lists(*zip(*rows, strict=True))
    json.dumps(metrics, allow_nan=False)
    for name in ("accuracy", "balanced_accuracy"):
        low, high = metrics[f"{name}_interval"]
        assert 0 <= low <= metrics[name] <= high <= 100
    assert sum(row["images"] for row in metrics["calibration"]) == len(rows)


def test_balanced_accuracy_interval_covers_the_true_value_with_a_rare_class():
    rng, labels = np.random.default_rng(0), np.repeat([0, 1, 2], [200, 40, 8])
    recalls, is_covered = np.array([0.95, 0.8, 0.5]), []
    for _ in range(60):
        predictions = np.where(rng.random(len(labels)) < recalls[labels], labels, 3)
        metrics = compute_metrics_from_lists(labels, predictions, np.zeros(len(labels)))
        low, high = metrics["balanced_accuracy_interval"]
        is_covered.append(low <= 100 * recalls.mean() <= high)
    assert np.mean(is_covered) == pytest.approx(0.95, abs=0.05)
