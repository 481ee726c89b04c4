"""Combines the features of an image's views into one vector."""

from collections.abc import Callable
from typing import Any

import numpy as np

from plml_tf.data.array_cache import compute_hash

# Chosen on every other class of the views benchmark, where 2 and 8 scored within a point of it.
AGREEMENT_EXPONENT = 4
_MIN_SQUARED_NORM = 1e-12


def average_views(frames: Any, crops: Any, ops: Any = np) -> Any:
    """Returns the weighted mean of two views' features `[..., width]`.

    A crop's weight is a power of its cosine similarity with the frame, so a crop that misses the
    subject has almost no weight.

    Args:
        ops: `numpy` or `keras.ops`.
    """

    def l2_normalize(features: Any) -> Any:
        squared_norms = ops.sum(features * features, axis=-1, keepdims=True)
        return features / ops.sqrt(ops.maximum(squared_norms, _MIN_SQUARED_NORM))

    cosines = ops.sum(l2_normalize(frames) * l2_normalize(crops), axis=-1, keepdims=True)
    weights = ops.maximum(cosines, 0.0) ** AGREEMENT_EXPONENT
    return frames + weights / (1 + weights) * (crops - frames)


def split_views(views: np.ndarray) -> list[np.ndarray]:
    """Splits `views` `[n, size, size, 3 or 6]` into contiguous frames and, if any, crops."""
    # NumPy copies whole channels five times as fast as it copies runs of three bytes.
    channels = np.unstack(views, axis=-1)
    return [np.stack(channels[start : start + 3], -1) for start in range(0, len(channels), 3)]


def hash_views(views: np.ndarray) -> list[bytes]:
    """Returns the `Store.content_hashes` of uint8 `views` `[n, size, size, 3 or 6]`."""
    return [compute_hash(image[..., :3].tobytes()) for image in views]


def embed_views(
    embed: Callable[[np.ndarray], np.ndarray], frames: np.ndarray, crops: np.ndarray | None = None
) -> np.ndarray:
    """Returns the features `[n, 1, 1, width]` of `frames` and `crops` `[n, size, size, 3]`.

    A crop that equals its frame is not passed to `embed`.
    """
    if crops is None:
        return embed(frames)[:, None, None]
    is_distinct = (frames != crops).any((1, 2, 3))
    features = embed(np.concatenate([frames, crops[is_distinct]]))
    means, crop_features = np.split(features, [len(frames)])
    means[is_distinct] = average_views(means[is_distinct], crop_features)
    return means[:, None, None]
