"""Groups near-duplicate images: bursts, crops and re-encoded copies."""

import itertools
from collections.abc import Iterator, Sequence

import numpy as np
from PIL import Image
from scipy import sparse
from scipy.sparse import csgraph

from plml_tf.constants import RandomPurpose
from plml_tf.data.datasets import ImageDataset, group_indices_by_class
from plml_tf.utils import randomness

# A pair is a near-duplicate if its squared distance is below this fraction of the median within a
# class. Layouts use the median between classes, which also works if a whole class is one burst.
_INTRA_CLASS_FRACTION, _INTER_CLASS_FRACTION = 0.2, 0.1
_MAX_RATIO_TO_OTHER_CLASS = 0.3
_THUMBNAIL_SIZE = 16
_SAMPLE_SIZE = 256
_BLOCK_SIZE, _NUM_TREES = 512, 6


def normalize_rows(vectors: np.ndarray) -> np.ndarray:
    """Scales each row of `vectors` `[n, width]` to unit length. Zero rows stay zero."""
    return vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12)


def compute_layouts(images: ImageDataset) -> np.ndarray:
    """Returns exposure-invariant gray thumbnails, as unit rows `[n, 256]`."""

    def create_thumbnail(index: int) -> Image.Image:
        image = Image.fromarray(images.pixels[index]).convert("L")
        return image.resize((_THUMBNAIL_SIZE, _THUMBNAIL_SIZE), Image.Resampling.BILINEAR)

    gray = np.array([create_thumbnail(index) for index in images.store_indices], np.float32)
    return normalize_rows((gray - gray.mean((1, 2), keepdims=True)).reshape(len(images), -1))


def group_near_duplicates(
    labels: np.ndarray,
    features: Sequence[np.ndarray] = (),
    layout: np.ndarray | None = None,
    known_pairs: np.ndarray | None = None,
    is_legacy: bool = False,
) -> np.ndarray:
    """Returns each image's group index `[n]`, shared by its near-duplicates in the same class.

    Args:
        features: Any number of feature arrays, each of unit rows `[n, width]`.
        layout: From `compute_layouts`. Unlike features, it varies as much within a class as
            between classes.
        known_pairs: Indices `[2, pairs]` of images that are known to be copies of each other.
        is_legacy: Uses the layout threshold of work directory format 2.
    """
    class_indices = group_indices_by_class(labels, labels.max() + 1)
    class_indices = [indices for indices in class_indices if len(indices) > 1]
    descriptors = []
    for vectors in features:
        threshold = _INTRA_CLASS_FRACTION * _compute_intra_class_distance(vectors, class_indices)
        descriptors.append((vectors, np.full(len(vectors), threshold)))
    if layout is not None:
        descriptors.append((layout, _compute_layout_thresholds(layout, labels, is_legacy)))
    pairs = [np.zeros((2, 0), int) if known_pairs is None else known_pairs]
    for indices, (vectors, thresholds) in itertools.product(class_indices, descriptors):
        for block in generate_neighbor_blocks(vectors, indices):
            distances = _compute_squared_distances(vectors[block], vectors[block])
            is_near = distances <= thresholds[block, None] + 1e-5
            if is_near.sum() > len(block):
                # One edge per image connects a component, however many pairs it has.
                components = _label_components(is_near)
                first_indices = np.unique(components, return_index=True)[1]
                pairs.append(np.stack([block, block[first_indices[components]]]))
    edges = np.hstack(pairs)
    edges = edges[:, labels[edges[0]] == labels[edges[1]]]
    graph = sparse.coo_array((np.ones(edges.shape[1]), edges), shape=[len(labels)] * 2)
    return _label_components(graph)


def generate_neighbor_blocks(vectors: np.ndarray, indices: np.ndarray) -> Iterator[np.ndarray]:
    """Yields bounded subsets of `indices` that very likely keep close `vectors` together.

    They are the leaves of random projection trees, so comparing all pairs within each takes time
    in proportion to `len(indices)`. Indices that fit one leaf are yielded whole, and once.
    """
    rng = randomness.create_rng(0, RandomPurpose.NEIGHBOR_BLOCKS)
    stack = [indices] * (_NUM_TREES if len(indices) > _BLOCK_SIZE else 1)
    while stack:
        node = stack.pop()
        if len(node) <= _BLOCK_SIZE:
            yield node
            continue
        first, second = vectors[rng.choice(node, 2, replace=False)]
        stack += np.array_split(node[np.argsort(vectors[node] @ (first - second))], 2)


def _compute_layout_thresholds(
    layout: np.ndarray, labels: np.ndarray, is_legacy: bool
) -> np.ndarray:
    """Returns the distance `[n]` below which another layout is a near-duplicate of each one."""
    sample = slice(None, None, len(layout) // _SAMPLE_SIZE + 1)
    distances = _compute_squared_distances(layout, layout[sample])
    thresholds = np.full(len(layout), _INTER_CLASS_FRACTION * np.median(distances[sample]))
    if is_legacy:
        return thresholds
    # What images of other classes have in common, such as the blank corners that a rotation
    # leaves, is no evidence of a copy.
    to_other_class = distances.min(1, where=labels[:, None] != labels[sample], initial=np.inf)
    return np.minimum(thresholds, _MAX_RATIO_TO_OTHER_CLASS * to_other_class)


def _label_components(graph: np.ndarray | sparse.coo_array) -> np.ndarray:
    return csgraph.connected_components(graph, directed=False)[1]


def _compute_intra_class_distance(vectors: np.ndarray, class_indices: list[np.ndarray]) -> float:
    """Returns the median squared distance within a class, from up to 32 images per class."""
    samples = [vectors[indices[:: len(indices) // 32 + 1]] for indices in class_indices]
    distances = [
        _compute_squared_distances(sample, sample)[np.triu_indices(len(sample), 1)]
        for sample in samples
    ]
    return float(np.median(np.concatenate(distances))) if distances else 0.0


def _compute_squared_distances(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Returns `[n, m]` for unit rows `[n, width]` and `[m, width]`."""
    return 2 - 2 * first @ second.T
