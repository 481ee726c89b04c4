"""Selects the images to label next, by uncertainty herding (Bae et al., 2025).

With a Gaussian kernel k on whitened features, the coverage c(n) of image n is its largest kernel
value with a labeled or selected image. Each step selects the image x that maximizes

    sum_n u(n) max(k(n, x) - c(n), 0),

where u is the head's uncertainty. A class without a label is a region of low coverage.
"""

from typing import NamedTuple

import numpy as np
from scipy import special

from plml_tf.data.near_duplicates import normalize_rows
from plml_tf.heads.kernel_ridge import fit_kernel_ridge
from plml_tf.heads.whitening import fit_unlabeled_whitening
from plml_tf.utils import randomness

# The kernel matrix is quadratic in the candidates, so a larger pool is sampled anew in each round.
MAX_CANDIDATES = 6000

# Tuned on `TUNING_DATASETS` of benchmarks/accuracy/labeling_datasets.py.
_INITIAL_BANDWIDTH = 1.0
_BANDWIDTH = 0.7
_LOGIT_SCALE = 0.6
# The head may be confident about a class that it has never seen, so every image keeps some weight.
_MIN_WEIGHT = 0.3
# A fraction of the median squared distance between two candidates.
_NEAR_DUPLICATE_RATIO = 0.1

_MEDIAN_SAMPLE_SIZE = 256
_BATCH_SIZE = 1024


class Selection(NamedTuple):
    """The selected images, most useful first.

    Attributes:
        indices: `[count]`, into the pool.
        logits: `[count, classes]`. The head has trained on these images, so they are uncalibrated.
        nodes: `[count, width]`, the whitened, L2-normalized features.
    """

    indices: np.ndarray
    logits: np.ndarray
    nodes: np.ndarray


def select_images(
    pool: np.ndarray,
    count: int,
    support: np.ndarray,
    labels: np.ndarray,
    skipped: np.ndarray | None = None,
    held_out: np.ndarray | None = None,
) -> Selection:
    """Selects at most `count` rows of the unlabeled features `pool` `[m, width]`.

    A copy of another image is never selected, and a near-duplicate only if nothing else is left.

    Args:
        support, labels: The labeled features `[n, width]` and their labels `[n]`. n may be 0.
        skipped: Features of images that the user did not label. They cover as labeled ones do.
        held_out: Features of test images, which only exclude their duplicates.
    """
    covering = np.vstack([support, support[:0] if skipped is None else skipped])
    excluded = np.vstack([covering, support[:0] if held_out is None else held_out])
    indices = _sample_candidates(pool, excluded)
    candidates, num_classes = normalize_rows(pool[indices]), int(labels.max(initial=-1)) + 1
    logits = np.zeros((len(indices), num_classes), np.float32)
    if len(labels) and len(indices):
        classifier = fit_kernel_ridge(support, labels, num_classes, candidates)
        whitening, logits = classifier.whitening, classifier.compute_logits(candidates).numpy()
    if len(indices) < 2:
        return Selection(indices, logits, candidates)
    if not len(labels):
        whitening = fit_unlabeled_whitening(candidates)
    weights, bandwidth = np.ones(len(indices), np.float32), _INITIAL_BANDWIDTH
    if len(np.unique(labels)) > 1:
        weights, bandwidth = _MIN_WEIGHT + _compute_uncertainties(logits), _BANDWIDTH

    min_cosine = _compute_near_duplicate_cosine(candidates)
    is_near_duplicate = _compute_cosine_mask(candidates, min_cosine)
    # A burst of shots counts as one image.
    weights /= is_near_duplicate.sum(1)
    is_redundant = _compute_max_cosines(candidates, normalize_rows(excluded)) >= min_cosine
    nodes = whitening.project_features(candidates).numpy()
    max_cosines = _compute_max_cosines(nodes, whitening.project_features(covering).numpy())
    coverage = _apply_kernel(max_cosines, bandwidth)
    kernel = _build_kernel_matrix(nodes, bandwidth)
    selected = _run_herding(kernel, coverage, weights, count, is_near_duplicate, is_redundant)
    return Selection(indices[selected], logits[selected], nodes[selected])


def _sample_candidates(pool: np.ndarray, excluded: np.ndarray) -> np.ndarray:
    """Returns at most `MAX_CANDIDATES` sorted indices of distinct rows that `excluded` lacks."""
    seen_rows = {row.tobytes() for row in excluded}
    indices = []
    for index in randomness.create_rng(0, "candidates", len(excluded)).permutation(len(pool)):
        if (row := pool[index].tobytes()) not in seen_rows:
            seen_rows.add(row)
            indices.append(index)
        if len(indices) == MAX_CANDIDATES:
            break
    return np.sort(np.array(indices, np.int64))


def _compute_uncertainties(logits: np.ndarray) -> np.ndarray:
    """Returns 1 minus the margin between each row's two largest probabilities."""
    second, first = np.partition(special.softmax(_LOGIT_SCALE * logits, axis=1), -2).T[-2:]
    return 1 - (first - second)


def _compute_near_duplicate_cosine(candidates: np.ndarray) -> float:
    """Returns the cosine from which two of the L2-normalized `candidates` are near-duplicates."""
    sample = candidates[:: len(candidates) // _MEDIAN_SAMPLE_SIZE + 1]
    median_cosine = np.median((sample @ sample.T)[np.triu_indices(len(sample), 1)])
    return float(1 - _NEAR_DUPLICATE_RATIO * (1 - median_cosine))


def _compute_cosine_mask(vectors: np.ndarray, min_cosine: float) -> np.ndarray:
    """Returns bool `[n, n]`: whether two rows have at least `min_cosine`. The diagonal is True."""
    mask = np.vstack([batch @ vectors.T >= min_cosine for batch in _split_batches(vectors)])
    np.fill_diagonal(mask, True)
    return mask


def _compute_max_cosines(vectors: np.ndarray, references: np.ndarray) -> np.ndarray:
    """Returns each vector's largest cosine `[n]` with `references`, or -inf if there are none."""
    batches = _split_batches(references)
    return np.max([(vectors @ batch.T).max(1, initial=-np.inf) for batch in batches], axis=0)


def _apply_kernel(cosines: np.ndarray, bandwidth: float) -> np.ndarray:
    """Replaces the `cosines` of unit vectors with exp(-|a - b|^2 / bandwidth^2), in place."""
    cosines -= 1
    cosines *= 2 / bandwidth**2
    return np.exp(cosines, out=cosines)


def _build_kernel_matrix(nodes: np.ndarray, bandwidth: float) -> np.ndarray:
    """Returns the kernel `[n, n]`, with each node's largest other value on the diagonal.

    The aim is accuracy on new images. A diagonal of 1 would favor outliers that cover only
    themselves.
    """
    kernel = _apply_kernel(nodes @ nodes.T, bandwidth)
    np.fill_diagonal(kernel, 0)
    np.fill_diagonal(kernel, kernel.max(1))
    return kernel


def _run_herding(
    kernel: np.ndarray,
    coverage: np.ndarray,
    weights: np.ndarray,
    count: int,
    is_near_duplicate: np.ndarray,
    is_redundant: np.ndarray,
) -> list[int]:
    """Greedily selects at most `count` nodes. Updates `coverage` and `is_redundant` `[n]` in place.

    A step recomputes only the terms of the nodes whose coverage it raises.
    """

    def sum_terms(indices: np.ndarray) -> np.ndarray:
        """Returns what the nodes at `indices` contribute to every candidate's gain, `[n]`."""
        terms = [
            weights[batch] @ np.maximum(kernel[batch] - coverage[batch, None], 0)
            for batch in _split_batches(indices)
        ]
        return np.sum(terms, axis=0, dtype=np.float64)

    gains, selected = sum_terms(np.arange(len(kernel))), []
    for _ in range(min(count, len(kernel))):
        index = int(np.argmax(gains if is_redundant.all() else np.where(is_redundant, -1, gains)))
        selected.append(index)
        raised_indices = np.flatnonzero(kernel[index] > coverage)
        gains -= sum_terms(raised_indices)
        coverage[raised_indices] = kernel[index, raised_indices]
        gains += sum_terms(raised_indices)
        gains[index] = -np.inf
        is_redundant |= is_near_duplicate[index]
    return selected


def _split_batches(array: np.ndarray) -> list[np.ndarray]:
    return np.array_split(array, len(array) // _BATCH_SIZE + 1)
