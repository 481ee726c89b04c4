"""The content of a run's report. Images are given by their indices in the run's store."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from plml_tf.data.datasets import LabeledDataset
from plml_tf.data.store import Store
from plml_tf.evaluation.calibration import compute_confidences
from plml_tf.evaluation.few_shot import EvaluationResult
from plml_tf.evaluation.metrics import ScoredImages
from plml_tf.labeling.suspect_labels import LabelIssues

_NUM_SAMPLE_EPISODES = 3


@dataclasses.dataclass(frozen=True)
class HeldOutPredictions:
    """Predictions on the images that `description` names, which were not trained on."""

    description: str
    scored: ScoredImages


@dataclasses.dataclass(frozen=True)
class PseudoLabels:
    """Predictions `[n]` on unlabeled images. `in_distribution` is None without an OOD detector."""

    store_indices: np.ndarray
    labels: np.ndarray
    confidences: np.ndarray
    class_names: list[str]
    in_distribution: np.ndarray | None = None


@dataclasses.dataclass(frozen=True)
class SampleEpisode:
    """`support_indices` `[ways, shots]`, and queries whose classes are those of the episode."""

    support_indices: np.ndarray
    queries: ScoredImages


@dataclasses.dataclass
class ReportData:
    """`results` is the content of results.json, and `scalars` maps a title to values by step."""

    title: str
    store: Store
    results: dict[str, Any]
    notes: Sequence[str] = ()
    scalars: Mapping[str, Mapping[int, float]] = dataclasses.field(default_factory=dict)
    held_out: HeldOutPredictions | None = None
    label_issues: LabelIssues | None = None
    pseudo_labels: PseudoLabels | None = None
    episodes: Sequence[SampleEpisode] = ()


def summarize_episodes(
    images: LabeledDataset, scores: Sequence[EvaluationResult], inference: str
) -> tuple[HeldOutPredictions | None, list[SampleEpisode]]:
    """Returns the predictions on all queries, and the first episodes, of the head for `inference`.

    They are those of the balanced episodes with the most shots.
    """
    matches = [s for s in scores if s.head.inference == inference and s.variant is None]
    if not matches:
        return None, []
    score = max(matches, key=lambda s: (not s.shape.dirichlet, s.shape.shots))
    episodes, predictions, shape = score.episodes, score.metrics.predictions, score.shape
    support = episodes.support.reshape(-1, shape.ways, shape.shots)
    classes, query_indices = images.labels[support[:, :, 0]], images.store_indices[episodes.query]
    confidences = compute_confidences(score.metrics.logit_margins, 1.0).reshape(predictions.shape)
    samples = []
    for index in range(min(_NUM_SAMPLE_EPISODES, len(support))):
        names = [images.class_names[label] for label in classes[index]]
        columns = episodes.query_labels, predictions, confidences, query_indices
        queries = ScoredImages(names, *(column[index] for column in columns))
        samples.append(SampleEpisode(images.store_indices[support[index]], queries))
    all_queries = ScoredImages(
        images.class_names,
        images.labels[episodes.query].ravel(),
        np.take_along_axis(classes, predictions, axis=1).ravel(),
        confidences.ravel(),
        query_indices.ravel(),
    )
    description = (
        f"the queries of the {inference} {shape.ways}-way {shape.shots}-shot episodes. Episodes "
        "reuse images, so the intervals there are too narrow"
    )
    return HeldOutPredictions(description, all_queries), samples
