"""Fits a softmax temperature to each head of a learner, on validation episodes."""

from collections.abc import Sequence

from plml_tf.data.datasets import ImageDataset, LabeledDataset
from plml_tf.data.episodes import EpisodeShape, sample_episodes
from plml_tf.distribute.inference import BatchedFunction
from plml_tf.distribute.worker_group import LOCAL_GROUP, WorkerGroup
from plml_tf.evaluation.calibration import fit_logit_scale
from plml_tf.evaluation.scoring import VALIDATION_SEED, EpisodeScorer
from plml_tf.heads.calibrated import Temperature, get_temperature_key
from plml_tf.heads.head import Head
from plml_tf.heads.inference_mode import InferenceMode
from plml_tf.heads.learner import Learner
from plml_tf.heads.refined import RefinedPrototypes

_NUM_EPISODES = 60
_SHOTS, _QUERIES, _UNLABELED = 5, 15, 100
_MAX_IMAGES = 2500


def sample_calibration_subset(images: LabeledDataset) -> tuple[LabeledDataset, int]:
    """Samples the images that `fit_temperatures` reads. Returns `(subset, images_per_class)`."""
    return images.sample_balanced_subset(
        min_per_class=2, max_per_class=_SHOTS + _QUERIES + _UNLABELED, max_total=_MAX_IMAGES
    )


def fit_temperatures(
    learner: Learner,
    images: LabeledDataset,
    ways: int,
    extra_heads: Sequence[Head] = (),
    worker_group: WorkerGroup = LOCAL_GROUP,
) -> dict[str, Temperature]:
    """Returns the temperatures by `get_temperature_key`, or none if there are under 2 classes.

    Args:
        images: Held-out images, which the learner has not trained on.
    """
    images, images_per_class = sample_calibration_subset(images)
    ways = min(ways, len(images.class_names), learner.main_head.max_classes or ways)
    if ways < 2:
        return {}
    heads = [*extra_heads, *learner.heads]  # Of two with one key, the later one is calibrated.
    if not learner.main_head.reads_pixels:
        # `FewShotClassifier` falls back on this head for unlabeled images, whatever the method.
        heads.append(RefinedPrototypes(InferenceMode.SEMI_SUPERVISED))
    embeddings: ImageDataset = images
    if not all(head.reads_pixels for head in heads):
        embeddings = ImageDataset.from_array(BatchedFunction(learner.embed, worker_group)(images))

    max_shots = min(_SHOTS, images_per_class - 1)
    num_queries = min(_QUERIES, max((images_per_class - max_shots) // 2, 1))

    def fit_temperature(head: Head) -> Temperature:
        inputs = images if head.reads_pixels else embeddings
        scorer = EpisodeScorer(head, ways, inputs, worker_group)
        num_unlabeled = 0
        if head.inference == InferenceMode.SEMI_SUPERVISED:
            num_unlabeled = images_per_class - max_shots - num_queries

        def fit_for_shots(shots: int) -> float:
            shape = EpisodeShape(ways, shots, num_queries, num_unlabeled)
            episodes = sample_episodes(images, shape, _NUM_EPISODES, VALIDATION_SEED)
            return 1 / fit_logit_scale(scorer(inputs, episodes).logit_margins)

        return Temperature.from_two_points(fit_for_shots(1), fit_for_shots(max_shots), max_shots)

    head_by_key = {get_temperature_key(head): head for head in heads}
    return {key: fit_temperature(head) for key, head in head_by_key.items()}
