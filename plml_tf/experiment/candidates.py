"""The classifiers of a user's own classes that compete for export.

Each head of `HEADS` is fitted on the initial backbone: pretrained, or trained from scratch. The
candidate `plml` meta-trains that backbone on the default head's pseudo-labels, and fits that head
again.
"""

import copy
import dataclasses
import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

import numpy as np
import tensorflow as tf

from plml_tf.data.datasets import ImageArray, ImageDataset, LabeledDataset
from plml_tf.data.splits import TrainingData
from plml_tf.distribute.inference import BatchedFunction
from plml_tf.distribute.worker_group import WorkerGroup
from plml_tf.evaluation.calibration import compute_logit_margins
from plml_tf.evaluation.cross_validation import CrossValidationResult, concatenate_folds
from plml_tf.evaluation.folds import NUM_FOLDS
from plml_tf.evaluation.out_of_distribution import OODDetector
from plml_tf.experiment.context import RunContext
from plml_tf.experiment.own_settings import shrink_training_episodes
from plml_tf.heads.kernel_ridge import fit_kernel_ridge
from plml_tf.heads.logistic import fit_logistic_regression
from plml_tf.heads.neighbors import MAX_GRAPH_NODES
from plml_tf.heads.refined import (
    fit_plain_prototypes,
    fit_refined_prototypes,
)
from plml_tf.labeling.suspect_labels import LabelIssues
from plml_tf.models.network import Network
from plml_tf.serving.export import Preprocessor


class FeatureClassifier(Protocol):
    def compute_logits(self, features: tf.Tensor) -> tf.Tensor: ...


# Takes (support `[n, width]`, labels `[n]`, num_classes, unlabeled `[m, width]`).
type HeadFitter = Callable[[np.ndarray, np.ndarray, int, np.ndarray], FeatureClassifier]

DEFAULT_HEAD, TRAINED = "kernel_ridge", "plml"
# In order of preference.
HEADS: dict[str, HeadFitter] = {
    DEFAULT_HEAD: fit_kernel_ridge,
    "refined": fit_refined_prototypes,
    "logistic": lambda *arguments: fit_logistic_regression(*arguments[:3]),
}
# Meta-training excludes the pseudo-labeled images that are farthest from every class, since those
# include the out-of-distribution ones.
_PSEUDO_LABEL_FRACTION = 0.85
_MAX_POOL_SAMPLE_SIZE = 1000

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Embedder:
    """A function `embed` of `inputs`, which an export computes with `preprocessor`."""

    embed: Callable[[tf.Tensor], tf.Tensor]
    inputs: ImageArray
    preprocessor: Preprocessor
    worker_group: WorkerGroup

    def embed_dataset(
        self, images: ImageDataset, postprocess: Callable[[tf.Tensor], Any] = tf.identity
    ) -> Any:
        """Returns the arrays that `postprocess` computes from the embeddings of `images`."""
        function = BatchedFunction(lambda batch: postprocess(self.embed(batch)), self.worker_group)
        return function(images.with_array(self.inputs))


@dataclasses.dataclass(frozen=True)
class Candidate:
    """A classifier and an out-of-distribution detector of the embeddings of `embedder`."""

    embedder: Embedder
    classifier: FeatureClassifier
    ood_detector: OODDetector

    def score(self, images: LabeledDataset) -> CrossValidationResult:
        """Returns the predictions on held-out `images`."""

        def compute_scores(features: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
            logits = self.classifier.compute_logits(features)
            return logits, self.ood_detector.compute_max_similarity(features)

        logits, similarities = self.embedder.embed_dataset(images, compute_scores)
        margins = compute_logit_margins(logits, images.labels)
        return CrossValidationResult(
            images.store_indices, images.labels, logits.argmax(1), margins, similarities
        )


@dataclasses.dataclass(frozen=True)
class SelectedClassifier:
    """The candidate to export, fitted to all labeled images.

    Attributes:
        results: Each candidate's cross-validation result. Empty if there was no cross-validation.
        test_images: The images of the user's test split that are scored.
        num_excluded_test_images: How many others are near-duplicates, and are not scored.
        label_issues: The suspect and the conflicting labels.
        pool_confidences: From `CandidateFitter.compute_pool_confidences`; empty if unknown.
    """

    name: str
    candidate: Candidate
    results: dict[str, CrossValidationResult]
    test_images: LabeledDataset
    num_excluded_test_images: int
    label_issues: LabelIssues
    pool_confidences: np.ndarray


class CandidateFitter:
    """Fits the candidates to a subset of the labeled images, and to all unlabeled images.

    Attributes:
        frozen_embedder: The pretrained backbone without any training, if there is one.
        default_name: The candidate that is exported unless another beats it.
    """

    def __init__(self, context: RunContext, data: TrainingData, test: LabeledDataset) -> None:
        self._context, self._unlabeled, inputs = context, data.unlabeled, context.inputs
        self._inputs: ImageArray = inputs.store.images
        self.frozen_embedder: Embedder | None = None
        self._heads, self._teacher_name = HEADS, DEFAULT_HEAD
        if not context.has_current_rules:
            self._heads, self._teacher_name = _get_format_3_heads(context), "refined"
        self.default_name = next(iter(self._heads))
        if inputs.preset:
            datasets = data.labeled, data.unlabeled, test
            store_indices = np.hstack([images.store_indices for images in datasets])
            features = inputs.compute_features(store_indices)
            self.frozen_embedder = Embedder(
                lambda feature_maps: feature_maps[:, 0, 0],
                features,
                inputs.frozen_preprocessor,
                context.worker_group,
            )
            if inputs.is_frozen:
                self._inputs = features

    def fit(
        self, labeled: LabeledDataset, subset_name: str, train: bool = True
    ) -> dict[str, Candidate]:
        """Returns the candidates by name, in order of preference.

        Args:
            subset_name: Names the checkpoints of `labeled`; "" if that is all labeled images.
            train: Whether to fit the candidate `TRAINED`.
        """
        methods, embedder, network = self._context.methods, self.frozen_embedder, None
        if subset_name:
            self._context.workdir.remove_stale_checkpoints(subset_name, labeled.store_indices)
        if "pretrain" in methods and (train or embedder is None):
            network = self._train_stage("pretrain", subset_name, None, labeled)
        if embedder is None:
            assert network is not None
            embedder = self._create_embedder(network)
        candidates = self._fit_heads(embedder, labeled, self._heads)
        if train and "meta" in methods:
            pseudo_labeled = self._add_pseudo_labels(labeled, candidates[self._teacher_name])
            network = self._train_stage("meta", subset_name, network, pseudo_labeled)
        if train and network and ("meta" in methods or self.frozen_embedder):
            heads = {TRAINED: self._heads[self._teacher_name]}
            candidates |= self._fit_heads(self._create_embedder(network), labeled, heads)
        return candidates

    def cross_validate(
        self, folds: Sequence[tuple[LabeledDataset, LabeledDataset]]
    ) -> dict[str, CrossValidationResult]:
        """Returns each candidate's result on the (training, held-out) pairs `folds`."""
        fold_results = []
        for number, (training, held_out) in enumerate(folds, 1):
            candidates = self.fit(training, f"fold{number}")
            fold_results.append({name: c.score(held_out) for name, c in candidates.items()})
        return concatenate_folds(fold_results)

    def compute_pool_confidences(
        self, labeled: LabeledDataset, name: str, scale: float
    ) -> np.ndarray:
        """Returns the confidences of candidate `name` on a fifth of the unlabeled images.

        The candidate is fitted again without those images, because training on an image raises the
        confidence in it. Its logits are multiplied by `scale`.
        """
        pixels, store_indices = self._unlabeled.pixels, self._unlabeled.store_indices
        sample_size = min(len(store_indices) // NUM_FOLDS, _MAX_POOL_SAMPLE_SIZE)
        if not sample_size:
            return np.zeros(0)
        fitter, pretraining = copy.copy(self), self._context.methods.get("pretrain")
        fitter._unlabeled = ImageDataset(pixels, store_indices[sample_size:])
        # A backbone that has not trained on unlabeled images is shared with the final model.
        needs_training = name == TRAINED or (pretraining and pretraining.reads_unlabeled)
        candidate = fitter.fit(labeled, "pool" if needs_training else "", name == TRAINED)[name]

        def compute_confidences(features: tf.Tensor) -> tf.Tensor:
            logits = scale * candidate.classifier.compute_logits(features)
            return tf.reduce_max(tf.nn.softmax(logits), -1)

        sample = ImageDataset(pixels, store_indices[:sample_size])
        return candidate.embedder.embed_dataset(sample, compute_confidences)

    def _create_embedder(self, network: Network) -> Embedder:
        context = self._context
        preprocessor = context.inputs.trained_preprocessor
        return Embedder(network.backbone.embed, self._inputs, preprocessor, context.worker_group)

    def _fit_heads(
        self, embedder: Embedder, labeled: LabeledDataset, heads: Mapping[str, HeadFitter]
    ) -> dict[str, Candidate]:
        sample = self._unlabeled.store_indices[:MAX_GRAPH_NODES]
        images = ImageDataset(labeled.pixels, np.hstack([labeled.store_indices, sample]))
        support, unlabeled = np.split(embedder.embed_dataset(images), [len(labeled)])
        arguments = support, labeled.labels, len(labeled.class_names), unlabeled
        detector = OODDetector.from_support(support, labeled.labels, unlabeled)
        return {name: Candidate(embedder, fit(*arguments), detector) for name, fit in heads.items()}

    def _add_pseudo_labels(self, labeled: LabeledDataset, teacher: Candidate) -> LabeledDataset:
        if not (len(self._unlabeled) and self._context.config.meta.pseudo_labels):
            return labeled

        def predict(features: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
            logits = teacher.classifier.compute_logits(features)
            return tf.reduce_max(logits, -1), tf.argmax(logits, -1)

        max_logits, labels = teacher.embedder.embed_dataset(self._unlabeled, predict)
        is_kept = max_logits >= np.quantile(max_logits, 1 - _PSEUDO_LABEL_FRACTION)
        images = ImageDataset(labeled.pixels, self._unlabeled.store_indices[is_kept])
        return labeled.concatenate(images, labels[is_kept])

    def _train_stage(
        self, stage: str, subset_name: str, network: Network | None, labeled: LabeledDataset
    ) -> Network:
        """Trains `network`, or a new one if that is None, and returns it."""
        context = self._context
        if network is None:
            num_classes = len(labeled.class_names)
            network = context.stages.create_network(context.inputs.create_backbone, num_classes)
        settings = context.config[stage]
        if stage == "meta":
            settings = shrink_training_episodes(settings, labeled)
            if settings is None:
                return network
            if subset_name in ("", "fold1"):
                shape = settings.ways, settings.shots, settings.queries
                _log.info("Training episodes have %d ways, %d shots and %d queries.", *shape)
        unlabeled = self._unlabeled.with_array(self._inputs)
        data = TrainingData(labeled.with_array(self._inputs), unlabeled)
        name = f"{stage}-{subset_name}" if subset_name else stage
        context.stages.run_stage(name, context.methods[stage], network, data, settings)
        return network


def _get_format_3_heads(context: RunContext) -> dict[str, HeadFitter]:
    """Returns the heads of a run that began under format 2 or 3, which keeps its model."""
    name = "self_trained" if context.config.pretrain.method == "self_training" else "supervised"
    return {
        "frozen" if context.inputs.preset else name: lambda *args: fit_plain_prototypes(*args[:3]),
        "refined": fit_refined_prototypes,
    }
