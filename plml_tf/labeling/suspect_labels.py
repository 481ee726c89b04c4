"""Finds labels that are probably wrong, and identical images with different labels.

Each labeled image is classified without its own label, by the mean of two leave-one-out
classifiers: cosine prototypes, and ridge regression, which also separates close classes. A label
is assumed to be wrong with a fitted probability ε, and then to be uniform over the other classes.
For K classes and a leave-one-out probability p of the given label, Bayes' rule gives

    odds that the label is wrong = ε (1 - p) / ((K - 1) (1 - ε) p).

Time is proportional to images x (classes + width) x width.
"""

import collections
import dataclasses
import itertools
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
from scipy import linalg, optimize, special

from plml_tf.data.near_duplicates import normalize_rows
from plml_tf.utils.outputs import OverwritePolicy
from plml_tf.utils.spreadsheets import write_csv

# These were chosen on CUB's species 1 to 20, CIFAR-100 and Omniglot.
_RIDGE_PENALTY, _INTERCEPT = 1.0, 0.3
_MIN_WEIGHT = 0.1
_NOISE_RATE_BOUNDS = (0.01, 0.3)

_MAX_CALIBRATION_IMAGES = 2000
_CHUNK_SIZE = 1024

# Maps indices `[m]` of images to their leave-one-out logits `[m, classes]`.
type _LogitsFunction = Callable[[np.ndarray], np.ndarray]


@dataclasses.dataclass(frozen=True)
class LabelIssues:
    """The checked labels. Every array is `[n]`.

    Attributes:
        image_indices: Identify the images to the caller.
        labels, suggested_labels: Indices into `class_names`. The suggestion is the most probable
            class other than the label.
        log_odds: Of each label being wrong. It is -inf for the only image of a class.
        conflicts: Groups of identical images with different labels, as indices into the arrays.
    """

    class_names: Sequence[str]
    image_indices: np.ndarray
    labels: np.ndarray
    suggested_labels: np.ndarray
    log_odds: np.ndarray
    conflicts: list[list[int]]

    @property
    def ranking(self) -> np.ndarray:
        """Indices into the arrays, most suspect first."""
        return np.argsort(-self.log_odds, stable=True)

    @property
    def scores(self) -> np.ndarray:
        """The probability that each label is wrong."""
        return special.expit(self.log_odds)

    @property
    def suspect_count(self) -> int:
        """The number of labels that are more probably wrong than correct."""
        return int(np.sum(self.log_odds > 0))

    def format_notes(self) -> list[str]:
        """Returns a sentence for each kind of issue that was found."""
        notes = []
        if self.suspect_count:
            notes.append(
                f"Suspect labels: {self.suspect_count} of {len(self.labels)}. "
                "suspect_labels.csv lists them first."
            )
        if self.conflicts:
            notes.append(
                f"Groups of identical images with different labels: {len(self.conflicts)}."
            )
        return notes


def find_label_issues(
    features: np.ndarray,
    labels: np.ndarray,
    content_hashes: Sequence[bytes],
    image_indices: np.ndarray,
    class_names: Sequence[str],
    groups: np.ndarray | None = None,
) -> LabelIssues:
    """Checks `labels` `[n]` against the other images' labels.

    Args:
        features: `[n, width]`, preferably of a backbone that was not trained on these labels.
        content_hashes: Equal for identical images.
        groups: `[n]`, from `group_near_duplicates`. A group counts as one image, so that a copy
            does not confirm its original's label.
    """
    if groups is None:
        groups = np.arange(len(labels))
    _, first_indices, group_indices = np.unique(groups, return_index=True, return_inverse=True)
    log_odds, suggested_labels = score_labels(features[first_indices], labels[first_indices])
    return LabelIssues(
        class_names,
        image_indices,
        labels,
        suggested_labels[group_indices],
        log_odds[group_indices],
        find_conflicts(labels, content_hashes),
    )


def score_labels(features: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the log-odds `[n]` that each label is wrong, and the likeliest other class `[n]`."""
    classes, labels, class_sizes = np.unique(labels, return_inverse=True, return_counts=True)
    is_checkable = class_sizes[labels] > 1
    if len(classes) < 2 or not is_checkable.any():
        return np.full(len(labels), -np.inf), classes[labels]
    features = normalize_rows(np.asarray(features, np.float64))
    features = normalize_rows(features - features.mean(0))
    checkable = np.flatnonzero(is_checkable)
    sample = checkable[:: len(checkable) // _MAX_CALIBRATION_IMAGES + 1]

    def compute_log_odds(functions: list[_LogitsFunction]) -> tuple[np.ndarray, np.ndarray]:
        log_odds, suggested_labels = _apply_noise_model(functions, labels, sample)
        return np.where(is_checkable, log_odds, -np.inf), classes[suggested_labels]

    # A first pass lowers the weight of suspect labels, which would otherwise distort their class.
    log_odds, _ = compute_log_odds([_fit_prototypes(features, labels, np.ones(len(labels)))])
    weights = np.maximum(special.expit(-log_odds), _MIN_WEIGHT)
    return compute_log_odds(
        [fit(features, labels, weights) for fit in (_fit_prototypes, _fit_ridge)]
    )


def write_suspect_labels(
    path: Path, issues: LabelIssues, file_names: Sequence[str], policy: OverwritePolicy
) -> None:
    """Writes a CSV row per labeled image, most suspect first, named by `file_names`."""
    scores = issues.scores
    conflict_groups = {
        index: number for number, group in enumerate(issues.conflicts, 1) for index in group
    }
    rows = (
        [
            file_names[issues.image_indices[index]],
            issues.class_names[issues.labels[index]],
            issues.class_names[issues.suggested_labels[index]],
            round(float(scores[index]), 6),
            "yes" if issues.log_odds[index] > 0 else "no",
            conflict_groups.get(index, ""),
        ]
        for index in issues.ranking
    )
    header = ["path", "label", "suggested_label", "score", "is_suspect", "conflict_group"]
    write_csv(path, header, rows, policy)


def find_conflicts(labels: np.ndarray, content_hashes: Sequence[bytes]) -> list[list[int]]:
    indices_by_hash = collections.defaultdict(list)
    for index, content_hash in enumerate(content_hashes):
        indices_by_hash[content_hash].append(index)
    return [indices for indices in indices_by_hash.values() if len(set(labels[indices])) > 1]


def _sum_by_class(vectors: np.ndarray, labels: np.ndarray) -> np.ndarray:
    sums = np.zeros((labels.max() + 1, vectors.shape[1]))
    np.add.at(sums, labels, vectors)
    return sums


def _fit_prototypes(
    features: np.ndarray, labels: np.ndarray, weights: np.ndarray
) -> _LogitsFunction:
    """The logits are cosines to the weighted class sums, from which the image is subtracted."""
    sums = _sum_by_class(weights[:, None] * features, labels)
    prototypes = normalize_rows(sums)

    def compute_logits(indices: np.ndarray) -> np.ndarray:
        vectors, own_labels = features[indices], labels[indices]
        own_prototypes = normalize_rows(sums[own_labels] - weights[indices, None] * vectors)
        logits = vectors @ prototypes.T
        logits[np.arange(len(indices)), own_labels] = np.vecdot(vectors, own_prototypes)
        return logits

    return compute_logits


def _fit_ridge(features: np.ndarray, labels: np.ndarray, weights: np.ndarray) -> _LogitsFunction:
    """Regresses one-hot labels y. Without image i, the fit f becomes (f - h y) / (1 - h).

    The leverage is h = w x' (X' W X + λ I)^-1 x, for the image's weight w and inputs x.
    """
    inputs = np.pad(features, [(0, 0), (0, 1)], constant_values=_INTERCEPT)
    weighted_inputs = weights[:, None] * inputs
    inverse = linalg.inv(inputs.T @ weighted_inputs + _RIDGE_PENALTY * np.eye(inputs.shape[1]))
    coefficients = inverse @ _sum_by_class(weighted_inputs, labels).T

    def compute_logits(indices: np.ndarray) -> np.ndarray:
        leverages = np.vecdot(inputs[indices] @ inverse, weighted_inputs[indices])
        logits = inputs[indices] @ coefficients
        logits[np.arange(len(indices)), labels[indices]] -= leverages
        return logits / (1 - leverages[:, None])

    return compute_logits


def _apply_noise_model(
    functions: list[_LogitsFunction], labels: np.ndarray, sample: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Calibrates `functions` on the images `sample`, and scores all labels by their mean logits."""
    fits = [_fit_noise_model(function(sample), labels[sample]) for function in functions]
    scales, noise_rates = np.transpose(fits)
    log_odds, suggested_labels = np.empty(len(labels)), np.empty_like(labels)
    for chunk in itertools.batched(range(len(labels)), _CHUNK_SIZE, strict=False):
        indices = np.array(chunk)
        pairs = zip(scales, functions, strict=True)
        logits = np.mean([scale * function(indices) for scale, function in pairs], axis=0)
        label_cells = np.arange(len(indices)), labels[indices]
        label_logits = logits[label_cells]
        logits[label_cells] = -np.inf
        prior = special.logit(noise_rates.mean()) - np.log(logits.shape[1] - 1)
        log_odds[indices] = prior + special.logsumexp(logits, axis=1) - label_logits
        suggested_labels[indices] = logits.argmax(1)
    return log_odds, suggested_labels


def _fit_noise_model(logits: np.ndarray, labels: np.ndarray) -> tuple[float, float]:
    """Returns the scale of `logits` `[n, classes]` and the ε that maximize the likelihood."""
    spread = max(float(logits.std(axis=1).mean()), 1e-6)

    def compute_loss(parameters: np.ndarray) -> float:
        log_scale, noise_rate = parameters
        probabilities = special.softmax(np.exp(log_scale) / spread * logits, axis=1)
        label_probabilities = probabilities[np.arange(len(labels)), labels]
        noise = noise_rate * (1 - label_probabilities) / (logits.shape[1] - 1)
        return -float(np.log((1 - noise_rate) * label_probabilities + noise).mean())

    bounds = [(-3, 3), _NOISE_RATE_BOUNDS]
    log_scale, noise_rate = optimize.minimize(compute_loss, [0.5, 0.1], bounds=bounds).x
    return float(np.exp(log_scale) / spread), float(noise_rate)
