"""Selects the user's images that are excluded from training and from support sets."""

import logging
from collections.abc import Sequence

import numpy as np

from plml_tf.data.sources.source import ImageSplit
from plml_tf.errors import format_truncated_list

_log = logging.getLogger(__name__)


def select_test_images(
    class_names: Sequence[str], labels: np.ndarray, splits: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Holds out the test split or, in data without one, the validation split.

    Args:
        labels: `[n]`, indices into `class_names`.
        splits: `[n]`, the `ImageSplit` of each image.

    Returns:
        The mask `[n]` of the held-out images, and the indices of the classes that remain. A class
        that has only held-out images cannot be predicted, and does not remain.
    """
    is_test = (splits != ImageSplit.TRAIN) & (splits == splits.max(initial=ImageSplit.TRAIN))
    test_only = np.setdiff1d(labels[is_test], labels[~is_test])
    if len(test_only):
        _log.warning(
            "Skipped %d test images of classes without training images: %s.",
            np.isin(labels, test_only).sum(),
            format_truncated_list([class_names[label] for label in test_only]),
        )
    return is_test, np.setdiff1d(np.arange(len(class_names)), test_only)
