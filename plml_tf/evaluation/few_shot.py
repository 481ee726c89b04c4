"""Evaluates each head at each shot count and query distribution."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from plml_tf.data.datasets import ImageDataset, LabeledDataset
from plml_tf.data.episodes import Episodes, EpisodeShape, compute_usage_mask, sample_episodes
from plml_tf.distribute.inference import BatchedFunction
from plml_tf.distribute.worker_group import LOCAL_GROUP, WorkerGroup
from plml_tf.evaluation.calibration import compute_calibration_error
from plml_tf.evaluation.scoring import EpisodeMetrics, EpisodeScorer, compute_confidence_interval
from plml_tf.heads.head import Head
from plml_tf.heads.inference_mode import InferenceMode
from plml_tf.heads.learner import Learner
from plml_tf.utils.progress import create_progress_bar


@dataclasses.dataclass(frozen=True)
class EvaluationProtocol:
    """The evaluation episodes. docs/settings.md describes each field, under `eval`."""

    ways: int
    shots: Sequence[int]
    queries: int
    unlabeled: int
    dirichlet: float
    episodes: int
    seed: int

    @classmethod
    def from_config(cls, settings: Mapping[str, Any]) -> EvaluationProtocol:
        """Reads the fields from `config.eval`."""
        return cls(**{field.name: settings[field.name] for field in dataclasses.fields(cls)})

    def get_episode_shapes(self, inference: InferenceMode) -> list[EpisodeShape]:
        """Returns the shapes on which a head of the mode `inference` is evaluated."""
        is_semi_supervised = inference == InferenceMode.SEMI_SUPERVISED
        if is_semi_supervised and not self.unlabeled:
            return []
        num_unlabeled = self.unlabeled if is_semi_supervised else 0
        return [
            EpisodeShape(self.ways, shots, self.queries, num_unlabeled, concentration)
            for concentration in sorted({0.0, self.dirichlet})
            for shots in self.shots
        ]

    @property
    def largest_shape(self) -> EpisodeShape:
        return EpisodeShape(
            self.ways, max(self.shots), self.queries, self.unlabeled, self.dirichlet
        )


@dataclasses.dataclass(frozen=True)
class EvaluationResult:
    """One head's metrics on one episode shape. Only ablations and extra heads have a `variant`."""

    head: Head
    variant: str | None
    shape: EpisodeShape
    episodes: Episodes
    metrics: EpisodeMetrics

    def to_dict(self) -> dict[str, Any]:
        """Returns a row of `few_shot` in results.json."""
        accuracies, num_picked = self.metrics.accuracies, self.metrics.num_picked
        row: dict[str, Any] = {
            "inference": self.head.inference,
            "head": self.head.name,
            "queries": "dirichlet" if self.shape.dirichlet else "balanced",
            "ways": self.shape.ways,
            "shots": self.shape.shots,
            "episodes": len(accuracies),
            "accuracy": round(float(accuracies.mean()), 2),
            "ci95": round(compute_confidence_interval(accuracies), 2),
            "calibration_error": round(compute_calibration_error(self.metrics.logit_margins), 2),
        }
        if num_picked is not None and self.metrics.num_picked_correctly is not None:
            num_correct, total = int(self.metrics.num_picked_correctly.sum()), int(num_picked.sum())
            row["picks"] = {
                "count": round(float(num_picked.mean()), 2),
                "accuracy": round(100 * num_correct / total, 2) if total else None,
                "none_share": round(float((num_picked == 0).mean()), 4),
            }
        if self.head.assumes_balance:
            row["assumes_balance"] = True
        if self.variant:
            row["variant"] = self.variant
        return row


def evaluate_heads(
    learner: Learner,
    images: LabeledDataset,
    protocol: EvaluationProtocol,
    extra_heads: Mapping[str, Head],
    worker_group: WorkerGroup = LOCAL_GROUP,
) -> list[EvaluationResult]:
    """Embeds each image once, then evaluates the learner's heads followed by `extra_heads`."""
    heads = [*((None, head) for head in learner.heads), *extra_heads.items()]
    shapes = [shape for _, head in heads for shape in protocol.get_episode_shapes(head.inference)]
    episodes = {
        shape: sample_episodes(images, shape, protocol.episodes, protocol.seed)
        for shape in set(shapes)
    }
    embeddings: ImageDataset = images
    if not all(head.reads_pixels for _, head in heads):
        usage_mask = compute_usage_mask(episodes.values(), len(images))
        embed = BatchedFunction(learner.embed, worker_group)
        embeddings = embed.apply_masked(images, usage_mask, "embed")
    results = []
    with create_progress_bar("evaluate", protocol.episodes * len(shapes), "episode") as bar:
        for variant, head in heads:
            inputs = images if head.reads_pixels else embeddings
            scorer = EpisodeScorer(head, protocol.ways, inputs, worker_group)
            for shape in protocol.get_episode_shapes(head.inference):
                metrics = scorer(inputs, episodes[shape], bar.update)
                results.append(EvaluationResult(head, variant, shape, episodes[shape], metrics))
    return results
