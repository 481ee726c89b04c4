"""The accuracy estimate, on a simulated model whose confidences are miscalibrated."""

import numpy as np
import pytest
from scipy import special

from plml_tf.evaluation.accuracy_estimate import estimate_accuracy
from plml_tf.evaluation.intervals import compute_wilson_interval


def simulate_predictions(seed, count=4000):
    """Returns `(confidences, is_correct)` of an overconfident model that is about 78% accurate."""
    rng = np.random.default_rng(seed)
    log_odds = rng.normal(2, 2, count)
    return special.expit(2 * log_odds), rng.random(count) < special.expit(log_odds)


@pytest.mark.parametrize(
    ("selection", "min_naive_error"), [("random", 0), ("unconfident", 10), ("confident", 5)]
)
def test_estimate_accuracy_interval_covers_pool_accuracy(selection, min_naive_error):
    errors, naive_errors, is_covered = [], [], []
    for seed in range(6):
        confidences, is_correct = simulate_predictions(seed)
        noise = np.random.default_rng(seed + 100).random(len(confidences))
        sign = {"random": 0, "unconfident": 1, "confident": -1}[selection]
        labeled = np.argsort(noise + sign * 0.15 * confidences)[:300]
        estimate = estimate_accuracy(confidences[labeled], is_correct[labeled], confidences[:1000])
        expected = 100 * is_correct.mean()
        errors.append(estimate.accuracy - expected)
        naive_errors.append(100 * is_correct[labeled].mean() - expected)
        is_covered.append(estimate.low <= expected <= estimate.high)
    assert abs(np.mean(naive_errors)) >= min_naive_error
    assert sum(is_covered) >= 5
    if selection != "confident":  # There only the interval is corrected.
        assert abs(np.mean(errors)) < 2.5


def test_estimate_accuracy_without_pool_is_cross_validated_accuracy():
    is_correct = np.arange(30) < 27
    estimate = estimate_accuracy(np.full(30, 0.9), is_correct, np.zeros(0))
    assert estimate == pytest.approx((90, *compute_wilson_interval(27, 30)))


@pytest.mark.parametrize("is_correct", [True, False])
def test_estimate_accuracy_constant_outcomes_give_interval_with_width(is_correct):
    estimate = estimate_accuracy(np.ones(20), np.full(20, is_correct), np.ones(5))
    assert estimate.accuracy == pytest.approx(100 * is_correct)
    assert estimate.high - estimate.low > 15
