"""Computes per-episode metrics of a head, for evaluation and validation."""

import dataclasses
import math
from collections.abc import Callable

import numpy as np
import tensorflow as tf
from scipy import special

from plml_tf.data.datasets import ImageDataset, LabeledDataset
from plml_tf.data.episodes import Episodes, EpisodeShape, compute_usage_mask, sample_episodes
from plml_tf.distribute.inference import BatchedFunction
from plml_tf.distribute.worker_group import LOCAL_GROUP, PerDeviceFunction, WorkerGroup
from plml_tf.evaluation.calibration import compute_logit_margins
from plml_tf.heads.head import Head, Task
from plml_tf.heads.inference_mode import InferenceMode
from plml_tf.heads.learner import Learner

# These bound the memory of one call. A graph has an entry for each pair of images.
_MAX_PAIRS_PER_CALL = 2**20
_MAX_VALUES_PER_CALL = 2**22
VALIDATION_SEED = 1


@dataclasses.dataclass(frozen=True)
class EpisodeMetrics:
    """One head's results on a set of episodes.

    Attributes:
        accuracies: `[episodes]`, in percent.
        predictions: `[episodes, queries]`.
        logit_margins: `[episodes * queries, ways - 1]`, as defined in `calibration`.
        num_picked, num_picked_correctly: Query counts `[episodes]`, if the head picks queries.
    """

    accuracies: np.ndarray
    predictions: np.ndarray
    logit_margins: np.ndarray
    num_picked: np.ndarray | None = None
    num_picked_correctly: np.ndarray | None = None


class EpisodeScorer:
    """Evaluates one head on batches of episodes, with one trace for all episode shapes.

    Args:
        inputs: Gives the shape and dtype of later inputs: embeddings, or pixels if the head reads
            them.
    """

    def __init__(
        self, head: Head, ways: int, inputs: ImageDataset, worker_group: WorkerGroup = LOCAL_GROUP
    ) -> None:
        def compute_outputs(
            support: tf.Tensor, labels: tf.Tensor, query: tf.Tensor, unlabeled: tf.Tensor
        ) -> dict[str, tf.Tensor]:
            task = Task(support, tf.one_hot(labels, ways), query)
            if head.inference == InferenceMode.SEMI_SUPERVISED:
                task = task._replace(unlabeled=unlabeled)
            return head.compute_outputs(task)

        spec = tf.TensorSpec([None, None, *inputs.pixels.shape[1:]], inputs.pixels.dtype)
        self._signature = [spec, tf.TensorSpec([None, None], tf.int32), spec, spec]
        self._function = PerDeviceFunction(compute_outputs, worker_group)

    def __call__(
        self,
        inputs: ImageDataset,
        episodes: Episodes,
        on_progress: Callable[[int], object] | None = None,
    ) -> EpisodeMetrics:
        """Returns the metrics of `episodes`, and calls `on_progress` with each batch's size."""

        def gather_arguments(batch: Episodes) -> list[np.ndarray]:
            support, query = inputs.take(batch.support), inputs.take(batch.query)
            return [support, batch.support_labels, query, inputs.take(batch.unlabeled)]

        batches = _split_episodes(episodes, math.prod(inputs.pixels.shape[1:]))
        outputs = self._function.map(self._signature, gather_arguments, batches)
        batch_metrics = []
        for batch, batch_outputs in zip(batches, outputs, strict=True):
            batch_metrics.append(_compute_metrics(batch_outputs, batch.query_labels))
            if on_progress:
                on_progress(len(batch.query))
        return EpisodeMetrics(*map(np.concatenate, zip(*batch_metrics, strict=True)))


class Validator:
    """Evaluates a learner's current weights on a fixed set of validation episodes."""

    def __init__(
        self,
        learner: Learner,
        images: LabeledDataset,
        shape: EpisodeShape,
        num_episodes: int,
        worker_group: WorkerGroup = LOCAL_GROUP,
    ) -> None:
        self._images, self._worker_group = images, worker_group
        self._episodes = sample_episodes(images, shape, num_episodes, VALIDATION_SEED)
        self._usage_mask = compute_usage_mask([self._episodes], len(images))
        self._embed = BatchedFunction(learner.embed, worker_group)
        self._head, self._ways = learner.main_head, shape.ways
        self._scorer: EpisodeScorer | None = None

    def __call__(self) -> float:
        """Returns the mean accuracy, in percent."""
        return float(self._score_episodes().accuracies.mean())

    def score_classes(self) -> np.ndarray:
        """Returns the accuracy `[classes]`, in percent, on each class that has queries."""
        is_correct = self._score_episodes().predictions == self._episodes.query_labels
        labels = self._images.labels[self._episodes.query].ravel()
        _, class_indices = np.unique(labels, return_inverse=True)
        return 100 * np.bincount(class_indices, is_correct.ravel()) / np.bincount(class_indices)

    def _score_episodes(self) -> EpisodeMetrics:
        inputs: ImageDataset = self._images
        if not self._head.reads_pixels:
            inputs = self._embed.apply_masked(inputs, self._usage_mask)
        self._scorer = self._scorer or EpisodeScorer(
            self._head, self._ways, inputs, self._worker_group
        )
        return self._scorer(inputs, self._episodes)


def compute_confidence_interval(scores: np.ndarray) -> float:
    """Returns the half-width of the mean's 95% interval: t(0.975, n - 1) s / sqrt(n)."""
    count = len(scores)
    return float(special.stdtrit(count - 1, 0.975) * scores.std(ddof=1) / np.sqrt(count))


def _split_episodes(episodes: Episodes, values_per_image: int) -> list[Episodes]:
    """Splits `episodes` into batches that stay within the memory limits of one call."""
    image_count = episodes.support.shape[1] + episodes.query.shape[1] + episodes.unlabeled.shape[1]
    max_by_pairs = _MAX_PAIRS_PER_CALL // image_count**2
    max_by_values = _MAX_VALUES_PER_CALL // (image_count * values_per_image)
    batch_size = max(min(max_by_pairs, max_by_values), 1)
    return [
        Episodes(*(field[start : start + batch_size] for field in episodes))
        for start in range(0, len(episodes.query), batch_size)
    ]


def _compute_metrics(outputs: dict[str, np.ndarray], labels: np.ndarray) -> list[np.ndarray]:
    """Returns the fields of `EpisodeMetrics`, from a head's outputs `[episodes, queries, ways]`."""
    logits = outputs["logits"]
    predictions = logits.argmax(-1)
    logit_margins = compute_logit_margins(logits.reshape(labels.size, -1), labels.ravel())
    fields = [100 * (predictions == labels).mean(axis=1), predictions, logit_margins]
    if "picks" in outputs:
        correct_picks = np.take_along_axis(outputs["picks"], labels[..., None], axis=-1)
        fields += [outputs["picks"].sum((1, 2)), correct_picks.sum((1, 2))]
    return fields
