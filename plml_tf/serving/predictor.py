"""The values that pass between a loaded export and its callers. It imports no TensorFlow."""

import enum
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from plml_tf.serving.embedding import EncodeFunction, InputReader

if TYPE_CHECKING:
    from plml_tf.serving.fitted_signatures import ClassifierGraph

DEFAULT_MIN_CONFIDENCE = 0.5
EMBEDDINGS_PER_CALL = 1024

_MAX_MATRIX_ELEMENTS = 2**24

# Maps inputs or embeddings to probabilities `[n, classes]` and an in-distribution mask `[n]`.
type ClassifyFunction[Array] = Callable[[Array], tuple[Array, Array]]


class SupportFeatures(NamedTuple):
    """`support` and `unlabeled` are outputs of `LoadedExport.encode`. `labels` is int32."""

    support: np.ndarray
    labels: np.ndarray
    unlabeled: np.ndarray

    @property
    def num_classes(self) -> int:
        return int(self.labels.max()) + 1

    @property
    def max_matrix_rows(self) -> int:
        """The number of images at which an `[images, classes]` matrix counts as large."""
        return _MAX_MATRIX_ELEMENTS // self.num_classes

    def exceeds_matrix_limit(self, image_count: int) -> bool:
        """Returns whether an `[images, classes]` matrix is large, and exceeds the embeddings."""
        return image_count > self.max_matrix_rows and self.num_classes > self.support[0].size


class Predictor(NamedTuple):
    """A classifier with fixed classes, which computes `classify(encode(inputs))`.

    Attributes:
        graph: The same classifier in TensorFlow operations, unless only ONNX models are loaded.
        queries_per_call: The maximum batch size of `classify`. None if the queries affect each
            other, and so must all be in one call.
    """

    read_inputs: InputReader
    encode: EncodeFunction
    classify: ClassifyFunction[np.ndarray]
    graph: ClassifierGraph | None
    is_calibrated: bool
    queries_per_call: int | None


class RejectionReason(enum.StrEnum):
    OUT_OF_DISTRIBUTION = "out_of_distribution"
    UNCONFIDENT = "unconfident"


class PredictionBatch(NamedTuple):
    """The predictions for `n` images.

    Attributes:
        probabilities: `[n, classes]`.
        in_distribution: Boolean `[n]`.
        content_hashes: Comparable with a model's `TrainingHashes`.
    """

    names: list[str]
    probabilities: np.ndarray
    in_distribution: np.ndarray
    content_hashes: list[bytes]

    def get_rejection_reasons(self, min_confidence: float) -> np.ndarray:
        """Returns each image's `RejectionReason` as text `[n]`, or "" if it is accepted."""
        is_unconfident = self.probabilities.max(1) < min_confidence
        return np.select(
            [~self.in_distribution, is_unconfident],
            [RejectionReason.OUT_OF_DISTRIBUTION.value, RejectionReason.UNCONFIDENT.value],
            "",
        )
