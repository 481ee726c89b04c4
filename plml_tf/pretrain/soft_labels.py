"""Rebalances a teacher's predictions, and selects the confident images for self-training."""

import math
from typing import NamedTuple

import numpy as np

from plml_tf.data.datasets import group_indices_by_class

_SINKHORN_ITERATIONS = 30


class SoftLabels(NamedTuple):
    """Each image's top k `classes` and their `probabilities`, both `[n, k]`, likeliest first."""

    classes: np.ndarray
    probabilities: np.ndarray


def normalize_sinkhorn(predictions: SoftLabels, num_classes: int, evenness: float) -> SoftLabels:
    """Applies Sinkhorn scaling with a relaxed class marginal (Chizat et al., 2018).

    Each class has one factor s, with s = (uniform mass / its unscaled mass) ** `evenness` at the
    fixed point. So 1 enforces equal class sizes, and 0 keeps the teacher's proportions.
    """
    classes, weights = predictions.classes, predictions.probabilities.astype(np.float64)
    class_scales = np.ones(num_classes)
    for _ in range(_SINKHORN_ITERATIONS):
        probabilities = weights * class_scales[classes]
        probabilities /= probabilities.sum(1, keepdims=True)
        # Add-one smoothing bounds the factor of an absent class.
        class_mass = 1 + np.bincount(classes.ravel(), probabilities.ravel(), num_classes)
        class_scales = (class_scales * class_mass.mean() / class_mass) ** evenness
    order = np.argsort(-probabilities, 1, kind="stable")
    return SoftLabels(
        np.take_along_axis(classes, order, 1), np.take_along_axis(probabilities, order, 1)
    )


def select_confident_per_class(
    labels: SoftLabels, num_classes: int, fraction: float
) -> list[np.ndarray]:
    """Returns the indices of the most confident `fraction` of each nonempty class."""
    order = np.argsort(-labels.probabilities[:, 0], kind="stable")
    ranks_by_class = group_indices_by_class(labels.classes[order, 0], num_classes)
    return [
        order[ranks[: math.ceil(fraction * len(ranks))]] for ranks in ranks_by_class if len(ranks)
    ]
