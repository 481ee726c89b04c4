"""The task `own_classes`: selects and fits a classifier of the classes that a user has labeled."""

import dataclasses
import logging

import numpy as np
from ml_collections import ConfigDict

from plml_tf.constants import RandomPurpose, format_class_purpose
from plml_tf.data.class_splits import split_train_test
from plml_tf.data.datasets import ImageDataset, LabeledDataset
from plml_tf.data.episodes import EpisodeShape
from plml_tf.data.near_duplicates import compute_layouts, group_near_duplicates, normalize_rows
from plml_tf.data.rotated_copies import find_rotated_copies
from plml_tf.data.sources.source import UNLABELED
from plml_tf.data.splits import TrainingData
from plml_tf.data.store import Store
from plml_tf.errors import UserError, format_truncated_list
from plml_tf.evaluation.calibration import MIN_HELD_OUT_IMAGES
from plml_tf.evaluation.comparison import BackboneComparison
from plml_tf.evaluation.cross_validation import (
    CrossValidationResult,
    select_candidate,
    select_legacy_candidate,
)
from plml_tf.evaluation.few_shot import EvaluationProtocol, evaluate_heads
from plml_tf.evaluation.folds import NUM_FOLDS, GroupKFoldSplitter, mask_first_of_groups
from plml_tf.evaluation.scoring import Validator
from plml_tf.experiment.candidates import TRAINED, CandidateFitter, Embedder, SelectedClassifier
from plml_tf.experiment.context import RunContext
from plml_tf.experiment.own_settings import resolve_own_stages, shrink_protocol
from plml_tf.experiment.stage_settings import get_stage_method
from plml_tf.experiment.task import ExperimentTask, FewShotHoldout, FittedModel
from plml_tf.heads.head import Head
from plml_tf.heads.inference_mode import InferenceMode
from plml_tf.heads.learner import Learner
from plml_tf.heads.refined import RefinedPrototypes
from plml_tf.labeling.suspect_labels import LabelIssues, find_conflicts, find_label_issues
from plml_tf.models.backbones import BACKBONES
from plml_tf.utils import randomness

# These select a split or a head that this task does not have. The values are their defaults.
_UNSUPPORTED_EVAL_SETTINGS = {"split": "novel", "ablations": (), "max_picks": ()}
# Cross-validation stops after the fold that brings the held-out total to this many images. A fold
# that trains a whole backbone takes minutes.
_MIN_HELD_OUT_TOTAL = {"features": 1000, "pixels": 40}

_log = logging.getLogger(__name__)


class OwnClassesTask(ExperimentTask):
    """Cross-validates the candidates, and fits the selected one to all labeled images.

    Attributes:
        data: The training images, of every class.
        test: The user's test split, which may be empty.
    """

    @staticmethod
    def check_settings(config: ConfigDict) -> None:
        if config.pretrain.method != "auto":
            get_stage_method(config, "pretrain")
        meta_method = get_stage_method(config, "meta")
        if meta_method and not meta_method.supports_own_classes:
            raise UserError(
                f"meta.method={config.meta.method} is not supported for your own classes. It must "
                "be plml_proto, plml_ep, proto, ep or none."
            )
        for name, default in _UNSUPPORTED_EVAL_SETTINGS.items():
            if (config.eval[name] or default) != default:
                raise UserError(
                    f"eval.{name}={config.eval[name]!r} is not supported for your own classes, "
                    "which are scored by cross-validation and on the test split. Remove it."
                )
        if config.pretrained_from:
            raise UserError(
                "pretrained_from is not supported for your own classes: that run has trained on "
                "the images that this one would hold out."
            )
        can_pretrain = config.data.path and config.pretrain.method != "none"
        if config.backbone.name in BACKBONES and not can_pretrain:
            raise UserError(
                f"backbone.name={config.backbone.name} has no pretrained weights, so it requires "
                "data.path and a pretrain.method."
            )

    def __init__(self, context: RunContext) -> None:
        super().__init__(context)
        self.data, self.test = split_store(context.inputs.store, self.config.data)
        resolve_own_stages(context, self.data)
        if pretraining := context.methods.get("pretrain"):
            pretraining.check(self.config.pretrain, self.data)

    def fit_model(self) -> FittedModel:
        context, labeled = self.context, self.data.labeled
        context.add_note(
            f"{len(labeled.class_names)} classes, {len(labeled)} labeled and "
            f"{len(self.data.unlabeled)} unlabeled images; {self.config.backbone.name} at "
            f"{self.config.data.image_size} px."
        )
        fitter = CandidateFitter(context, self.data, self.test)
        embedder, holdout, comparison, classifier = fitter.frozen_embedder, None, None, None
        if len(labeled):
            groups = self._group_near_duplicates(fitter, labeled)
            splitter = self._create_splitter(groups)
            results = self._cross_validate(fitter, splitter)
            name, pool_confidences = fitter.default_name, np.zeros(0)
            if results:
                name = (select_legacy_candidate if context.is_legacy else select_candidate)(results)
                holdout, comparison = self._hold_out_classes(fitter, splitter)
            if results and context.has_current_rules:
                scale = results[name].scale
                pool_confidences = fitter.compute_pool_confidences(labeled, name, scale)
            trained_wins = comparison is not None and comparison.trained_wins
            candidates = fitter.fit(labeled, "", train=name == TRAINED or trained_wins)
            initial_embedder = candidates[fitter.default_name].embedder
            # New support sets get the trained backbone only if it won on held-out classes.
            embedder = candidates[TRAINED].embedder if trained_wins else initial_embedder
            test_images = self._select_test_images(fitter)
            classifier = SelectedClassifier(
                name=name,
                candidate=candidates[name],
                results=results,
                test_images=test_images,
                num_excluded_test_images=len(self.test) - len(test_images),
                # Further training may have memorized the wrong labels.
                label_issues=self._check_labels(initial_embedder, groups),
                pool_confidences=pool_confidences,
            )
        else:
            context.add_note("data.path is empty, so the export is the frozen backbone and a head.")
        assert embedder is not None
        return FittedModel(
            learner=_create_learner(embedder),
            preprocessor=embedder.preprocessor,
            inputs=embedder.inputs,
            training_data=self.data,
            holdout=holdout,
            comparison=comparison,
            classifier=classifier,
        )

    def _group_near_duplicates(self, fitter: CandidateFitter, images: LabeledDataset) -> np.ndarray:
        frozen, is_legacy = fitter.frozen_embedder, self.context.is_legacy
        features = [normalize_rows(frozen.embed_dataset(images))] if frozen else []
        aspect_ratios = self.context.inputs.store.aspect_ratios[images.store_indices]
        pairs = None if is_legacy else find_rotated_copies(images, aspect_ratios)
        layouts = compute_layouts(images)
        return group_near_duplicates(images.labels, features, layouts, pairs, is_legacy)

    def _get_labeled_hashes(self) -> list[bytes]:
        content_hashes = self.context.inputs.store.content_hashes
        return [content_hashes[index] for index in self.data.labeled.store_indices]

    def _check_labels(self, embedder: Embedder, groups: np.ndarray) -> LabelIssues:
        labeled, store = self.data.labeled, self.context.inputs.store
        features, indices = embedder.embed_dataset(labeled), labeled.store_indices
        issues = find_label_issues(
            features,
            labeled.labels,
            self._get_labeled_hashes(),
            indices,
            labeled.class_names,
            groups,
        )
        for note in issues.format_notes():
            self.context.add_note(note)
        if issues.conflicts:
            names = [store.file_names[indices[i]] for group in issues.conflicts for i in group]
            _log.warning(
                "Identical images have different labels: %s.", format_truncated_list(names)
            )
        return issues

    def _create_splitter(self, groups: np.ndarray) -> GroupKFoldSplitter:
        if num_copies := len(groups) - groups.max() - 1:
            self.context.add_note(
                f"{num_copies} labeled images are near-duplicates of another, and stay in its fold."
            )
        labeled, unscored = self.data.labeled, []
        if self.context.has_current_rules:
            # With its copy in training under another label, a held-out image is a confident error
            # that would dominate the fitted temperature.
            conflicts = find_conflicts(labeled.labels, self._get_labeled_hashes())
            unscored = [index for conflict in conflicts for index in conflict]
        return GroupKFoldSplitter(labeled, groups, self.config.data.split_seed, unscored)

    def _cross_validate(
        self, fitter: CandidateFitter, splitter: GroupKFoldSplitter
    ) -> dict[str, CrossValidationResult]:
        """Returns each candidate's result, or `{}` if validation is off or has too few images."""
        context = self.context
        if self.config.validate_every == 0:
            context.add_note("validate_every=0, so there is no cross-validation.")
            return {}
        if splitter.num_scorable < MIN_HELD_OUT_IMAGES:
            context.add_note(
                f"Only {splitter.num_scorable} distinct images can be held out, and "
                f"cross-validation requires {MIN_HELD_OUT_IMAGES}."
            )
            return {}
        input_type = "features" if context.inputs.is_frozen else "pixels"
        folds = splitter.split_folds(_MIN_HELD_OUT_TOTAL[input_type])
        context.add_note(
            f"Cross-validation runs {len(folds)} of {NUM_FOLDS} folds. The selected model is then "
            "fitted to all labeled images."
        )
        return fitter.cross_validate(folds)

    def _hold_out_classes(
        self, fitter: CandidateFitter, splitter: GroupKFoldSplitter
    ) -> tuple[FewShotHoldout | None, BackboneComparison | None]:
        """Trains without some classes, and selects the backbone for new support sets on those.

        `config.eval` affects neither the split nor, except in a legacy run, the selection.
        """
        embedder, comparison, episodes = fitter.frozen_embedder, None, None
        calibration_images = splitter.distinct
        if split := splitter.split_classes():
            training, held_out = split
            candidates = fitter.fit(training, "classes")
            embedder = candidates[fitter.default_name].embedder
            if TRAINED in candidates:
                trained = candidates[TRAINED].embedder
                comparison = BackboneComparison(
                    self._score_backbone(embedder, held_out),
                    self._score_backbone(trained, held_out),
                    self.context.is_legacy,
                )
                embedder = trained if comparison.trained_wins else embedder
            if embedder is not fitter.frozen_embedder:
                calibration_images = held_out
            images, protocol = episodes = self._fit_episodes(embedder, held_out)
            self.context.add_note(
                f"The few-shot scores come from {len(images.class_names)} held-out classes with "
                f"{len(images)} images, and {protocol.queries} queries per class."
            )
        if embedder is None:  # The backbone has trained on every class.
            return None, None
        calibration_images = calibration_images.with_array(embedder.inputs)
        return FewShotHoldout(_create_learner(embedder), calibration_images, episodes), comparison

    def _fit_episodes(
        self, embedder: Embedder, images: LabeledDataset
    ) -> tuple[LabeledDataset, EvaluationProtocol]:
        requested = EvaluationProtocol.from_config(self.config.eval)
        return shrink_protocol(images.with_array(embedder.inputs), requested)

    def _score_backbone(self, embedder: Embedder, images: LabeledDataset) -> np.ndarray:
        """Returns each class's inductive accuracy on the largest validation episodes that fit.

        A legacy run gets the accuracy at each of `eval.shots`, which format 2 selected by.
        """
        learner, worker_group = _create_learner(embedder), self.context.worker_group
        if self.context.is_legacy:
            images, protocol = self._fit_episodes(embedder, images)
            learner = dataclasses.replace(learner, heads=[learner.main_head])
            protocol = dataclasses.replace(protocol, dirichlet=0.0)
            scores = evaluate_heads(learner, images, protocol, {}, worker_group)
            return np.array([score.metrics.accuracies.mean() for score in scores])
        settings, class_size = self.config.validation, int(np.bincount(images.labels).min())
        shots = min(settings.shots or 1, class_size // 2)
        ways = min(settings.ways, len(images.class_names))
        shape = EpisodeShape(ways, shots, min(settings.queries, class_size - shots))
        images = images.with_array(embedder.inputs)
        return Validator(learner, images, shape, settings.episodes, worker_group).score_classes()

    def _select_test_images(self, fitter: CandidateFitter) -> LabeledDataset:
        """Returns the test images that are no near-duplicate of a labeled or an earlier one."""
        labeled, test, store = self.data.labeled, self.test, self.context.inputs.store
        if not len(test):
            return test
        groups = self._group_near_duplicates(fitter, labeled.concatenate(test, test.labels))
        is_copy = store.find_duplicates(test.store_indices, labeled.store_indices)
        images = test.filter_by_mask(mask_first_of_groups(groups)[len(labeled) :] & ~is_copy)
        self.context.add_note(
            f"The {len(test)} images of the test split are not trained on. {len(images)} are "
            f"scored; {len(test) - len(images)} are near-duplicates of a training image or of a "
            "scored one."
        )
        return images


def _create_learner(embedder: Embedder) -> Learner:
    heads: list[Head] = [RefinedPrototypes(mode) for mode in InferenceMode]
    return Learner(embedder.embed, heads, trained_for=InferenceMode.INDUCTIVE)


def split_store(store: Store, settings: ConfigDict) -> tuple[TrainingData, LabeledDataset]:
    """Returns the training data and the test split of `store`, by the `data` settings."""
    classes, test_classes = split_train_test(store)
    test = LabeledDataset.from_class_indices(store.images, test_classes)
    if empty := [name for name, indices in classes.items() if not len(indices)]:
        raise UserError(f"No image of these classes can be read: {format_truncated_list(empty)}.")
    if len(classes) == 1:
        name = format_truncated_list(list(classes))
        raise UserError(f"data.path has only the class {name}. Training requires at least two.")
    unlabeled_parts = [np.flatnonzero(store.labels == UNLABELED)]
    if settings.labels_per_class:
        for name, indices in classes.items():
            rng = randomness.create_rng(settings.split_seed, format_class_purpose(name))
            classes[name], hidden = np.split(rng.permutation(indices), [settings.labels_per_class])
            unlabeled_parts.append(hidden)
    labeled = LabeledDataset.from_class_indices(store.images, classes)

    unlabeled = np.concatenate(unlabeled_parts)
    for name, images in {"labeled": labeled, "test": test}.items():
        is_copy = store.find_duplicates(unlabeled, images.store_indices)
        if is_copy.any():
            message = "Excluded %d unlabeled images that are copies of %s images."
            _log.info(message, is_copy.sum(), name)
            unlabeled = unlabeled[~is_copy]
    # After shuffling, any prefix is a random sample.
    rng = randomness.create_rng(settings.split_seed, RandomPurpose.UNLABELED_ORDER)
    return TrainingData(labeled, ImageDataset(store.images, rng.permutation(unlabeled))), test
