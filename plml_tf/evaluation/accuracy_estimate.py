"""Estimates accuracy on the pool from labeled images that may be no random sample of it.

Images that were labeled because the model was unsure are harder than the pool, so their
cross-validated accuracy falls while the model improves. The relation between confidence and
correctness changes much less. It is fitted to the held-out labeled images, and averaged over the
confidences of unlabeled ones.
"""

from typing import NamedTuple

import numpy as np
from scipy import special

from plml_tf.evaluation.calibration import apply_platt_scaling
from plml_tf.evaluation.intervals import compute_wilson_interval
from plml_tf.utils import randomness

_NUM_RESAMPLES = 50


class AccuracyEstimate(NamedTuple):
    """An accuracy and the ends of its 95% interval, in percent."""

    accuracy: float
    low: float
    high: float


def estimate_accuracy(
    held_out_confidences: np.ndarray, is_correct: np.ndarray, pool_confidences: np.ndarray
) -> AccuracyEstimate:
    """Returns the larger of the cross-validated accuracy and its extrapolation to the pool.

    Both tend to be low: a fold trains on fewer labels than the final model, and a pool may hold
    out-of-distribution images. The interval spans the uncertainty of the extrapolation too.

    Args:
        held_out_confidences, is_correct: `[n]`, of the cross-validated predictions.
        pool_confidences: `[m]`, at the same temperature, from a model that was fitted to every
            label but not to these unlabeled images. m may be 0.
    """
    image_count, accuracy = len(is_correct), 100 * float(np.mean(is_correct))
    if not len(pool_confidences):
        return AccuracyEstimate(accuracy, *compute_wilson_interval(is_correct.sum(), image_count))

    def extrapolate_accuracy(indices: np.ndarray) -> float:
        held_out = held_out_confidences[indices]
        confidences = np.hstack([held_out, pool_confidences])
        probabilities = apply_platt_scaling(confidences, held_out, is_correct[indices])
        shift = probabilities[image_count:].mean() - probabilities[:image_count].mean()
        return 100 * float(np.clip(is_correct[indices].mean() + shift, 0, 1))

    extrapolated = extrapolate_accuracy(np.arange(image_count))
    rng = randomness.create_rng(0, "accuracy bootstrap")
    resamples = rng.randint(image_count, size=(_NUM_RESAMPLES, image_count))
    half_width = float(special.ndtri(0.975) * np.std(list(map(extrapolate_accuracy, resamples))))
    accuracy = max(accuracy, extrapolated)
    low, high = compute_wilson_interval(round(accuracy / 100 * image_count), image_count)
    return AccuracyEstimate(
        accuracy,
        max(min(low, extrapolated - half_width), 0.0),
        min(max(high, extrapolated + half_width), 100.0),
    )
