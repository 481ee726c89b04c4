"""Kernel ridge regression on labeled and pseudo-labeled images: the head for frozen features.

1. The features are whitened (`heads.whitening`).
2. Each unlabeled image gets soft pseudo-labels from the product of two models: label spreading on
   the nearest-neighbor graph (Zhou et al., 2004), and a regression on the labeled images alone.
3. Unbalanced Sinkhorn scaling moves the pseudo-labels part of the way to equal class sizes.
4. A regression on all images gives the inductive classifier. An unlabeled image's weight grows with
   its confidence, and with the fraction of the classes that occur among the unlabeled images.

The graph has a bounded number of nodes, and the regression a bounded number of Nyström landmarks,
so time and memory are linear in the number of images. Fitting is eager; the classifier is
traceable.
"""

from typing import NamedTuple

import numpy as np
import tensorflow as tf
from scipy import linalg, sparse, special

from plml_tf.constants import ABSENT_CLASS_LOGIT
from plml_tf.heads.head import l2_normalize
from plml_tf.heads.neighbors import MAX_GRAPH_NODES, find_nearest_neighbors, subsample_evenly
from plml_tf.heads.whitening import Whitening, fit_whitening, measure_class_density

MAX_LANDMARKS = 2048

# Tuned on `TUNING_DATASETS` of benchmarks/accuracy/labeling_datasets.py.
_MAX_DEGREE = 10
_DEGREE_PER_CLASS_SIZE = 0.4
_EDGE_EXPONENT = 3
_ALPHA = 0.8
_SPREADING_STEPS = 20
_SPREADING_EXPONENT = 2
_SINKHORN_EXPONENT = 0.7
_SINKHORN_STEPS = 20
_UNLABELED_WEIGHT = 0.3
_CONFIDENCE_EXPONENT = 4
_OVERLAP_EXPONENT = 8
_FULL_OVERLAP_RATIO = 0.7
_KERNEL_SCALE = 2.0
_RIDGE = 0.1
_LOGIT_SCALE = 10.0

# Keeps the normal equations positive definite when landmarks coincide.
_JITTER = 1e-3
_MIN_SPREADING_SCORE = 1e-9
_BATCH_SIZE = 1024


class KernelClassifier(NamedTuple):
    """An inductive classifier whose logits are linear in the kernel values at its landmarks.

    Attributes:
        landmarks: Whitened, L2-normalized `[landmarks, width]`.
        coefficients: `[landmarks, classes]`.
        bias: `[classes]`. It is 0 except for a class without a labeled image.
    """

    whitening: Whitening
    landmarks: np.ndarray
    coefficients: np.ndarray
    bias: np.ndarray

    def compute_logits(self, features: tf.Tensor) -> tf.Tensor:
        """Maps features `[n, width]` to logits `[n, classes]`."""
        kernel = _compute_kernel(self.whitening.project_features(features), self.landmarks)
        return tf.matmul(kernel, self.coefficients) + self.bias


def fit_kernel_ridge(
    support: np.ndarray, labels: np.ndarray, num_classes: int, unlabeled: np.ndarray
) -> KernelClassifier:
    """Fits the head to `support` `[n, width]`, `labels` `[n]` and `unlabeled` `[m, width]`.

    `unlabeled` may be empty, skewed, or partly out of distribution. A class without a support image
    is never predicted.
    """
    labels = np.asarray(labels, np.int32)
    support = l2_normalize(tf.cast(support, tf.float32))
    unlabeled = l2_normalize(tf.cast(subsample_evenly(unlabeled, MAX_GRAPH_NODES), tf.float32))
    whitening = fit_whitening(support, labels, num_classes, unlabeled)
    support_nodes = whitening.project_features(support).numpy()
    unlabeled_nodes = whitening.project_features(unlabeled).numpy()
    is_present = np.bincount(labels, minlength=num_classes) > 0
    bias = np.where(is_present, 0, ABSENT_CLASS_LOGIT).astype(np.float32)

    targets = sparse.eye_array(num_classes, format="csr")[labels]
    landmarks = _select_landmarks(support_nodes, unlabeled_nodes[:0])
    coefficients = _solve_ridge(support_nodes, targets, np.ones(len(labels)), landmarks)
    supervised = KernelClassifier(whitening, landmarks, coefficients, bias)

    graph_indices = subsample_evenly(np.arange(len(labels)), MAX_GRAPH_NODES).numpy()
    graph_nodes = np.vstack([support_nodes[graph_indices], unlabeled_nodes])
    use_unlabeled, class_size = measure_class_density(graph_nodes, labels, unlabeled)
    if not use_unlabeled:
        return supervised
    degree = int(np.clip(_DEGREE_PER_CLASS_SIZE * int(class_size), 1, _MAX_DEGREE))
    neighbors = find_nearest_neighbors(tf.constant(graph_nodes), degree).numpy()
    scores = _spread_labels(_build_graph(graph_nodes, neighbors), targets[graph_indices])
    logits = _SPREADING_EXPONENT * np.log(scores) + supervised.compute_logits(unlabeled).numpy()
    pseudo_labels = _balance_classes(special.softmax(logits, axis=1))

    overlap = _measure_overlap(neighbors, labels[graph_indices])
    max_weight = _UNLABELED_WEIGHT * overlap**_OVERLAP_EXPONENT
    unlabeled_weights = max_weight * pseudo_labels.max(1) ** _CONFIDENCE_EXPONENT
    landmarks = _select_landmarks(support_nodes, unlabeled_nodes)
    coefficients = _solve_ridge(
        np.vstack([support_nodes, unlabeled_nodes]),
        sparse.vstack([targets, sparse.csr_array(pseudo_labels)], format="csr"),
        np.hstack([np.ones(len(labels)), unlabeled_weights]),
        landmarks,
    )
    return KernelClassifier(whitening, landmarks, coefficients, bias)


def _compute_kernel(nodes: tf.Tensor, landmarks: tf.Tensor) -> tf.Tensor:
    """Returns exp(scale (cos - 1)), `[nodes, landmarks]`, for L2-normalized rows."""
    return tf.exp(_KERNEL_SCALE * (tf.matmul(nodes, landmarks, transpose_b=True) - 1))


def _build_graph(nodes: np.ndarray, neighbors: np.ndarray) -> sparse.csr_array:
    """Returns D^-1/2 A D^-1/2 `[n, n]`, where A symmetrizes the edges `neighbors` `[n, degree]`."""
    cosines = np.stack([np.vecdot(nodes, nodes[column]) for column in neighbors.T], axis=1)
    edges = np.repeat(np.arange(len(nodes)), neighbors.shape[1]), neighbors.ravel()
    weights = np.maximum(cosines.ravel(), 0) ** _EDGE_EXPONENT
    adjacency = sparse.csr_array((weights, edges), shape=(len(nodes), len(nodes)))
    adjacency = adjacency + adjacency.T
    scaling = sparse.diags_array(np.maximum(adjacency.sum(1), 1e-12) ** -0.5)
    return scaling @ adjacency @ scaling


def _spread_labels(graph: sparse.csr_array, one_hot_labels: sparse.csr_array) -> np.ndarray:
    """Iterates F = Y + alpha S F, and returns the unlabeled nodes' scores `[m, classes]`, all > 0.

    The first nodes of `graph` are the labeled ones. Each class's column of Y sums to 1.
    """
    labeled_count, num_classes = one_hot_labels.shape
    seeds = np.zeros((graph.shape[0], num_classes), np.float32)
    seeds[:labeled_count] = one_hot_labels.toarray() / np.maximum(one_hot_labels.sum(0), 1)
    scores = seeds
    for _ in range(_SPREADING_STEPS):
        scores = seeds + _ALPHA * (graph @ scores)
    return scores[labeled_count:] + _MIN_SPREADING_SCORE


def _measure_overlap(neighbors: np.ndarray, labels: np.ndarray) -> float:
    """Returns about the fraction of the classes that occur among the unlabeled nodes.

    If a class occurs there, its labeled nodes, which are the first of `neighbors` `[n, degree]`,
    are neighbors of unlabeled nodes as often as any node is. Pseudo-labels from a pool that lacks
    most classes are worse than none.
    """
    edge_targets = neighbors[len(labels) :].ravel()
    ratios = (
        np.bincount(edge_targets, minlength=len(neighbors)) * len(neighbors) / len(edge_targets)
    )
    class_indices = np.unique(labels, return_inverse=True)[1]
    class_ratios = np.bincount(class_indices, ratios[: len(labels)]) / np.bincount(class_indices)
    return float(np.minimum(class_ratios / _FULL_OVERLAP_RATIO, 1).mean())


def _balance_classes(probabilities: np.ndarray) -> np.ndarray:
    """Rescales the columns of `probabilities` `[m, classes]` toward equal sums; rows sum to 1.

    With an exponent below 1 this is unbalanced optimal transport (Chizat et al., 2018), so
    confident predictions outweigh the prior on a skewed pool.
    """
    probabilities = probabilities.astype(np.float64)
    class_size = len(probabilities) / probabilities.any(0).sum()
    class_factors = np.ones(probabilities.shape[1])
    for _ in range(_SINKHORN_STEPS):
        column_sums = (1 / (probabilities @ class_factors)) @ probabilities
        # The lower bound limits the factor of a class that the pool lacks.
        class_factors = (class_size / np.maximum(column_sums, 1e-3)) ** _SINKHORN_EXPONENT
    scaled = probabilities * class_factors
    return scaled / scaled.sum(1, keepdims=True)


def _select_landmarks(support_nodes: np.ndarray, unlabeled_nodes: np.ndarray) -> np.ndarray:
    """Returns at most `MAX_LANDMARKS` rows. Each kind may fill half, and what the other leaves."""
    max_support = max(MAX_LANDMARKS // 2, MAX_LANDMARKS - len(unlabeled_nodes))
    support_landmarks = subsample_evenly(support_nodes, max_support)
    max_unlabeled = MAX_LANDMARKS - len(support_landmarks)
    return np.vstack([support_landmarks, subsample_evenly(unlabeled_nodes, max_unlabeled)])


def _solve_ridge(
    nodes: np.ndarray, targets: sparse.csr_array, weights: np.ndarray, landmarks: np.ndarray
) -> np.ndarray:
    """Returns float32 logit coefficients `[landmarks, classes]` for `targets` `[n, classes]`.

    They solve (K' W K + ridge L) A = K' W targets, with the kernels K of the nodes and L of the
    landmarks. These normal equations square the condition number, so they need float64.
    """
    landmarks = landmarks.astype(np.float64)
    system = _RIDGE * (
        _compute_kernel(landmarks, landmarks).numpy() + _JITTER * np.eye(len(landmarks))
    )
    right_side = np.zeros((len(landmarks), targets.shape[1]))
    for start in range(0, len(nodes), _BATCH_SIZE):
        batch = slice(start, start + _BATCH_SIZE)
        root_weights = np.sqrt(weights[batch, None])
        kernel = root_weights * _compute_kernel(nodes[batch].astype(np.float64), landmarks).numpy()
        system += kernel.T @ kernel
        right_side += kernel.T @ (root_weights * targets[batch].toarray())
    coefficients = linalg.cho_solve(linalg.cho_factor(system), right_side)
    return (_LOGIT_SCALE * coefficients).astype(np.float32)
