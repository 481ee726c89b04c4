"""The metrics of a classifier on labeled images. Percentages range from 0 to 100."""

import collections
import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
from sklearn import metrics

from plml_tf.evaluation.intervals import compute_wilson_interval

_NUM_CALIBRATION_BINS = 10
_CONFIDENCE_THRESHOLDS = (0.0, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.99)


@dataclasses.dataclass(frozen=True)
class ScoredImages:
    """A classifier's predictions for labeled images. Every array is `[n]`.

    Attributes:
        labels, predictions: Indices into `class_names`.
        confidences: The probability of each prediction.
        image_indices: Identify the images to the caller. An image may occur several times.
        in_distribution: The out-of-distribution detector's decisions, if there is one.
    """

    class_names: Sequence[str]
    labels: np.ndarray
    predictions: np.ndarray
    confidences: np.ndarray
    image_indices: np.ndarray
    in_distribution: np.ndarray | None = None

    @property
    def is_correct(self) -> np.ndarray:
        return self.predictions == self.labels


def compute_metrics(scored: ScoredImages) -> dict[str, Any]:
    """Returns the fields of metrics.json that depend only on `scored`. See docs/evaluate.md."""
    classes = _compute_class_metrics(scored)
    calibration_bins, calibration_error = _compute_calibration(scored)
    return {
        **summarize_accuracy(scored.is_correct),
        **_compute_balanced_accuracy(scored),
        "calibration_error": calibration_error,
        "classes": classes,
        "confusions": [
            {
                "label": scored.class_names[label],
                "prediction": scored.class_names[prediction],
                "images": len(indices),
            }
            for (label, prediction), indices in group_confusions(scored).items()
        ],
        "calibration": calibration_bins,
        "coverage": _compute_coverage(scored),
    }


def summarize_accuracy(is_correct: np.ndarray) -> dict[str, Any]:
    """Returns `images`, `accuracy` and `accuracy_interval`. Without images, the last are None."""
    count, num_correct = len(is_correct), int(is_correct.sum())
    return {
        "images": count,
        "accuracy": to_percent(num_correct / count) if count else None,
        "accuracy_interval": _compute_interval(num_correct, count) if count else None,
    }


def group_confusions(scored: ScoredImages) -> dict[tuple[int, int], list[int]]:
    """Returns indices into `scored` by (label, prediction), for the wrong predictions.

    The most frequent pair comes first, and within a pair the most confident prediction.
    """
    indices_by_pair = collections.defaultdict(list)
    errors = np.flatnonzero(~scored.is_correct)
    for index in errors[np.argsort(-scored.confidences[errors], stable=True)].tolist():
        indices_by_pair[int(scored.labels[index]), int(scored.predictions[index])].append(index)
    return dict(sorted(indices_by_pair.items(), key=lambda item: -len(item[1])))


def to_percent(fraction: float) -> float | None:
    """Rounds to two decimals. NaN, which JSON lacks, becomes None."""
    return None if np.isnan(fraction) else round(100 * float(fraction), 2)


def _compute_interval(num_correct: int, total: int) -> list[float]:
    return [round(end, 2) for end in compute_wilson_interval(num_correct, total)]


def _compute_balanced_accuracy(scored: ScoredImages) -> dict[str, Any]:
    """Returns the mean recall of the classes that have images, with a Wilson interval.

    The interval is for the effective sample size K^2 / sum(1 / n_k) of K classes with n_k images
    each, so a rare class widens it.
    """
    labels, class_sizes = np.unique(scored.labels, return_counts=True)
    recall = metrics.recall_score(scored.labels, scored.predictions, labels=labels, average="macro")
    effective_size = round(len(labels) ** 2 / np.sum(1 / class_sizes))
    low, high = _compute_interval(round(recall * effective_size), effective_size)
    percent = round(100 * float(recall), 2)
    # Rounding to whole images can move an end of the interval past the estimate.
    return {
        "balanced_accuracy": percent,
        "balanced_accuracy_interval": [min(low, percent), max(high, percent)],
    }


def _compute_class_metrics(scored: ScoredImages) -> list[dict[str, Any]]:
    """A class's precision is None if it was never predicted, and its recall if it has no image."""
    precisions, recalls, _, class_sizes = metrics.precision_recall_fscore_support(
        scored.labels,
        scored.predictions,
        labels=range(len(scored.class_names)),
        average=None,
        zero_division=np.nan,
    )
    rows = zip(scored.class_names, class_sizes, precisions, recalls, strict=True)
    return [
        {
            "name": name,
            "images": int(size),
            "precision": to_percent(precision),
            "recall": to_percent(recall),
        }
        for name, size, precision, recall in rows
    ]


def _compute_calibration(scored: ScoredImages) -> tuple[list[dict[str, Any]], float]:
    """Returns the nonempty confidence bins, and the expected calibration error in points."""
    bins = np.minimum(_NUM_CALIBRATION_BINS * scored.confidences, _NUM_CALIBRATION_BINS - 1)
    bins, is_correct = bins.astype(int), scored.is_correct
    rows: list[dict[str, Any]] = [
        {"confidence": to_percent(scored.confidences[mask].mean(dtype=float))}
        | summarize_accuracy(is_correct[mask])
        for mask in (bins == index for index in np.unique(bins))
    ]
    gaps = [abs(row["confidence"] - row["accuracy"]) for row in rows]
    return rows, round(float(np.average(gaps, weights=[row["images"] for row in rows])), 2)


def _compute_coverage(scored: ScoredImages) -> list[dict[str, Any]]:
    """Returns what `predict --reject` accepts at each --least_confidence, and its accuracy."""
    rows = []
    for threshold in _CONFIDENCE_THRESHOLDS:
        is_accepted = scored.confidences >= threshold
        if scored.in_distribution is not None:
            is_accepted &= scored.in_distribution
        rows.append(
            {"least_confidence": threshold, "coverage": to_percent(is_accepted.mean())}
            | summarize_accuracy(scored.is_correct[is_accepted])
        )
    return rows
