"""Temperature scaling (Guo et al., 2017), Platt scaling and the expected calibration error.

Predictions are stored as logit margins `[n, classes - 1]`: each incorrect class's logit minus the
label's logit, in descending order. Only the largest `_MAX_MARGINS` are kept.
"""

import numpy as np
from scipy import optimize, special

MIN_HELD_OUT_IMAGES = 20

_MAX_MARGINS = 100
_NUM_BINS = 10
_MIN_SLOPE = 0.05
_MIN_LOGIT = -1e20


def compute_logit_margins(logits: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Returns the logit margins of `logits` `[n, classes]` with respect to `labels` `[n]`."""
    logits, indices = np.maximum(logits, _MIN_LOGIT), np.arange(len(labels))
    margins = logits - logits[indices, labels][:, None]
    margins[indices, labels] = -np.inf
    descending = np.sort(margins, axis=1)[:, :0:-1]  # This drops the label's own column.
    return descending[:, :_MAX_MARGINS].copy()


def compute_log_loss(logit_margins: np.ndarray, scale: float) -> float:
    """Returns the mean cross-entropy of the logits times `scale`.

    Targets are smoothed by one extra error, as in Platt's method. Otherwise a small held-out set
    without errors would drive `scale` to infinity.
    """
    smoothing = 1 / (len(logit_margins) + 2)
    logits = scale * _prepend_label_margin(logit_margins)
    return float(np.mean(special.logsumexp(logits, axis=1) - smoothing * logits[:, 1]))


def fit_logit_scale(logit_margins: np.ndarray) -> float:
    """Returns the `scale` that minimizes `compute_log_loss`: the inverse of the temperature."""
    median_margin = float(np.median(np.abs(logit_margins[:, 0]))) or 1.0
    result = optimize.minimize_scalar(
        lambda log_scale: compute_log_loss(logit_margins, np.exp(log_scale) / median_margin),
        bounds=(-6, 6),
        options={"xatol": 0.01},
    )
    return float(np.exp(result.x) / median_margin)


def compute_calibration_error(logit_margins: np.ndarray, scale: float = 1.0) -> float:
    """Returns the expected calibration error, in percentage points, over equal-width bins."""
    confidences = compute_confidences(logit_margins, scale)
    is_correct = logit_margins[:, 0] < 0
    bin_indices = np.minimum(_NUM_BINS * confidences, _NUM_BINS - 1).astype(int)
    bin_errors = np.bincount(bin_indices, confidences - is_correct)
    return float(100 * np.abs(bin_errors).sum() / len(logit_margins))


def compute_confidences(logit_margins: np.ndarray, scale: float) -> np.ndarray:
    """Returns the probability `[n]` of each predicted class."""
    return special.softmax(scale * _prepend_label_margin(logit_margins), axis=1).max(axis=1)


def compute_brier_scores(logit_margins: np.ndarray, scale: float) -> np.ndarray:
    """Returns the squared distance `[n]` between each image's probabilities and its label."""
    probabilities = special.softmax(scale * _prepend_label_margin(logit_margins), axis=1)
    return np.square(probabilities).sum(axis=1) - 2 * probabilities[:, 0] + 1


def cap_confidences(
    confidences: np.ndarray, held_out: np.ndarray, in_distribution: np.ndarray | None = None
) -> np.ndarray:
    """Removes the confidence that a model gains on unlabeled images by training on them.

    Training raises the confidence in a pseudo-label whether or not it is correct. So each one is
    capped at the same quantile of the confidences on held-out images, which preserves their order.

    Args:
        confidences: `[n]`, on the unlabeled training images.
        held_out: `[m]`, on images that the model has not trained on.
        in_distribution: Boolean `[n]`. Out-of-distribution images do not count toward quantiles.
    """
    if not len(confidences):
        return confidences
    has_mask = in_distribution is not None and in_distribution.any()
    population = np.sort(confidences[in_distribution] if has_mask else confidences)
    ranks = np.searchsorted(population, confidences) + population.searchsorted(confidences, "right")
    held_out_quantiles = (np.arange(len(held_out)) + 0.5) / len(held_out)
    caps = np.interp(ranks / (2 * len(population)), held_out_quantiles, np.sort(held_out))
    return np.minimum(confidences, caps)


def apply_platt_scaling(
    confidences: np.ndarray, held_out: np.ndarray, is_correct: np.ndarray
) -> np.ndarray:
    """Maps `confidences` `[n]` to probabilities of being correct, preserving their order.

    The map is a logistic regression of `is_correct` `[m]` on the log-odds of `held_out` `[m]`.
    """

    def compute_logits(parameters: np.ndarray, values: np.ndarray) -> np.ndarray:
        log_odds = special.logit(np.clip(values.astype(np.float64), 1e-7, 1 - 1e-7))
        return parameters[0] * log_odds + parameters[1]

    def compute_loss(parameters: np.ndarray) -> float:
        logits = compute_logits(parameters, held_out)
        return float(np.mean(np.logaddexp(0, logits) - targets * logits))

    # Smoothed targets keep the fit finite when every held-out prediction is correct.
    targets = (is_correct * len(is_correct) + 1) / (len(is_correct) + 2)
    fit = optimize.minimize(compute_loss, [1.0, 0.0], bounds=[(_MIN_SLOPE, None), (None, None)])
    return special.expit(compute_logits(fit.x, confidences))


def _prepend_label_margin(logit_margins: np.ndarray) -> np.ndarray:
    return np.pad(logit_margins.astype(np.float64), [(0, 0), (1, 0)])
