"""The held-out predictions of candidate classifiers, and the selection among them."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from plml_tf.evaluation.calibration import (
    compute_brier_scores,
    compute_calibration_error,
    compute_confidences,
    compute_log_loss,
    fit_logit_scale,
)
from plml_tf.evaluation.comparison import is_significant_gain
from plml_tf.evaluation.intervals import compute_wilson_interval
from plml_tf.evaluation.metrics import ScoredImages
from plml_tf.evaluation.out_of_distribution import compute_threshold


@dataclasses.dataclass(frozen=True)
class CrossValidationResult:
    """A candidate's predictions on `n` held-out images. Each field's first axis is `n`."""

    store_indices: np.ndarray
    labels: np.ndarray
    predictions: np.ndarray
    logit_margins: np.ndarray
    max_similarities: np.ndarray

    @functools.cached_property
    def scale(self) -> float:
        """The factor that calibrates the candidate's logits."""
        return fit_logit_scale(self.logit_margins)

    @property
    def ood_threshold(self) -> float:
        return compute_threshold(self.max_similarities)

    @property
    def num_correct(self) -> int:
        return int((self.predictions == self.labels).sum())

    def to_scored_images(
        self, class_names: Sequence[str], scale: float, ood_threshold: float
    ) -> ScoredImages:
        """Returns the outputs of an export with this logit `scale` and `ood_threshold`."""
        confidences = compute_confidences(self.logit_margins, scale)
        in_distribution = self.max_similarities >= ood_threshold
        return ScoredImages(
            class_names,
            self.labels,
            self.predictions,
            confidences,
            self.store_indices,
            in_distribution,
        )

    def to_dict(self, scale: float) -> dict[str, Any]:
        """Returns its entry in results.json, for logits that are multiplied by `scale`."""
        interval = compute_wilson_interval(self.num_correct, len(self.labels))
        return {
            "accuracy": round(100 * self.num_correct / len(self.labels), 2),
            "interval": [round(bound, 2) for bound in interval],
            "calibration_error": round(compute_calibration_error(self.logit_margins, scale), 2),
        }


def concatenate_folds(
    folds: Sequence[Mapping[str, CrossValidationResult]],
) -> dict[str, CrossValidationResult]:
    """Returns each candidate's result over all `folds`."""
    results = {}
    for name in folds[0]:
        columns = zip(*(dataclasses.astuple(fold[name]) for fold in folds), strict=True)
        results[name] = CrossValidationResult(*map(np.concatenate, columns))
    return results


def select_candidate(results: Mapping[str, CrossValidationResult]) -> str:
    """Returns the first candidate in `results` that no other beats.

    To beat a candidate, another must be more accurate and have significantly lower Brier scores.
    With few images those detect a real gain far more often than a test of accuracy would.
    """
    losses = {
        name: compute_brier_scores(result.logit_margins, result.scale)
        for name, result in results.items()
    }

    def is_beaten(name: str) -> bool:
        return any(
            result.num_correct > results[name].num_correct
            and is_significant_gain(losses[name] - losses[other_name])
            for other_name, result in results.items()
        )

    return next(name for name in results if not is_beaten(name))


def select_legacy_candidate(results: Mapping[str, CrossValidationResult]) -> str:
    """Returns the choice of work directory format 2: by accuracy, and then by log loss."""

    def get_sort_key(name: str) -> tuple[int, float]:
        result = results[name]
        return result.num_correct, -round(compute_log_loss(result.logit_margins, result.scale), 2)

    return max(results, key=get_sort_key)
