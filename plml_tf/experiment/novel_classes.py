"""The task `novel_classes`: trains on base classes, for few-shot episodes of other classes."""

import dataclasses
import functools
import logging

import numpy as np
from ml_collections import ConfigDict

from plml_tf.data.benchmarks import BENCHMARKS
from plml_tf.data.class_splits import split_classes
from plml_tf.data.datasets import ImageDataset, LabeledDataset
from plml_tf.data.episodes import EpisodeShape, require_enough_images
from plml_tf.data.sources.reader import open_source
from plml_tf.data.sources.reader_options import ReaderOptions
from plml_tf.data.sources.source import UNLABELED
from plml_tf.data.splits import Split, TrainingData, split_images
from plml_tf.data.store import Store
from plml_tf.distribute.inference import BatchedFunction
from plml_tf.errors import UserError
from plml_tf.evaluation.comparison import BackboneComparison
from plml_tf.evaluation.few_shot import EvaluationProtocol
from plml_tf.evaluation.scoring import Validator
from plml_tf.evaluation.temperatures import sample_calibration_subset
from plml_tf.experiment.context import RunContext
from plml_tf.experiment.cross_dataset import select_unseen_classes
from plml_tf.experiment.stage_settings import get_stage_methods
from plml_tf.experiment.task import ExperimentTask, FewShotHoldout, FittedModel
from plml_tf.heads.learner import Learner
from plml_tf.models.frozen import FeatureAdapter
from plml_tf.models.network import Network
from plml_tf.pretrain.labeled import Pretraining
from plml_tf.report.report_data import PseudoLabels
from plml_tf.settings.validation import check_episode_sizes
from plml_tf.training.method import Method

_log = logging.getLogger(__name__)


class NovelClassesTask(ExperimentTask):
    """Pretrains, pseudo-labels and meta-trains one network.

    Attributes:
        eval_images: The images that the episodes of `protocol` are sampled from.
    """

    @staticmethod
    def check_settings(config: ConfigDict) -> None:
        meta_method = get_stage_methods(config).get("meta", Method)
        if (config.eval.ablations or config.eval.max_picks) and not meta_method.supports_ablations:
            raise UserError(
                "eval.ablations and eval.max_picks require a method of the MAML family, but "
                f"meta.method={config.meta.method}."
            )

    def __init__(self, context: RunContext) -> None:
        super().__init__(context)
        config = self.config
        self.split = split_store(context.inputs.store, config.data)
        context.resolve_stages(self.split.training, {})
        shots = config.meta.get("shots", 1)
        config.validation.shots = config.validation.shots or shots
        config.eval.shots = config.eval.shots or (shots,)
        self._check_stage_settings()
        if config.meta.get("class_aware"):
            self.split = self.split.reveal_labels_to_class_aware_baselines()
        for stage, method_class in context.methods.items():
            method_class.check(config[stage], self.split.training)

        ways, shots, queries = (config.validation[name] for name in ("ways", "shots", "queries"))
        self._validation_shape = EpisodeShape(ways, shots, queries, config.meta.get("unlabeled", 0))
        self._has_validation = any(config[stage].validate_every for stage in context.methods)
        self.protocol = EvaluationProtocol.from_config(config.eval)
        self.eval_images = self._open_eval_images()
        self._require_episodes()
        if context.pretrained_workdir:
            context.pretrained_workdir.require_pretraining_for(context.record)

        # A run that is being tuned reports nothing that depends on hidden or test labels.
        self._is_tuning = config.eval.split != "novel"
        self._pseudo_labels: PseudoLabels | None = None
        self._is_correct: dict[str, np.ndarray] = {}
        self._pretrained_confidences = np.zeros(0)

    def fit_model(self) -> FittedModel:
        context, inputs, settings = self.context, self.context.inputs, self.config.eval
        context.add_note(self.split.format_summary())
        trained = self.train()
        method, comparison = self._select_method(trained)
        has_classifier = "pretrain" in context.methods or self.config.meta.get("base_weight")
        if has_classifier and method is trained and not self._is_tuning:
            self._is_correct["base"] = self._classify_base_test()[0]

        images, validation = self.eval_images, self._input_split.validation
        if inputs.is_frozen:
            features = inputs.compute_features(images.store_indices, context.eval_store)
            images = images.with_array(features)
        learner = method.learner()
        ablation_heads = method.create_ablation_heads(settings.ablations, settings.max_picks)
        reports_pseudo_labels = context.eval_digest is None and not self._is_tuning
        return FittedModel(
            learner=learner,
            preprocessor=inputs.trained_preprocessor,
            inputs=validation.pixels,
            training_data=self.split.training,
            holdout=FewShotHoldout(learner, validation, (images, self.protocol), ablation_heads),
            comparison=comparison,
            is_correct=self._is_correct,
            pseudo_labels=self._pseudo_labels if reports_pseudo_labels else None,
            pretrained_confidences=self._pretrained_confidences,
        )

    def train(self) -> Method:
        """Runs the stages in order, and returns the last one's method with its final weights."""
        context, data = self.context, self._input_split.training
        if context.pretrained_workdir:
            context.workdir.copy_weights("pretrain", context.pretrained_workdir)
        method: Method = Pretraining(self._network, data, None, self.config.seed)  # For no stage.
        for stage, method_class in context.methods.items():
            settings = self.config[stage]
            if settings.get("pseudo_labels"):
                data = self._add_pseudo_labels(data)
            if stage == "meta" and "pretrain" in context.methods and not self._is_tuning:
                is_correct, self._pretrained_confidences = self._classify_base_test()
                self._is_correct["pretrained_base"] = is_correct
            method = context.stages.run_stage(
                stage, method_class, self._network, data, settings, self._create_validator
            )
        return method

    @functools.cached_property
    def _input_split(self) -> Split:
        """`split` in the form that the network takes: pixels, or a frozen backbone's features."""
        split, inputs = self.split, self.context.inputs
        if not inputs.is_frozen:
            return split
        datasets: list[ImageDataset] = [sample_calibration_subset(split.validation)[0]]
        if self.context.methods:
            datasets += [split.training.labeled, split.training.unlabeled]
            datasets += [split.validation, split.base_test]
        store_indices = np.unique(np.concatenate([images.store_indices for images in datasets]))
        return split.with_array(inputs.compute_features(store_indices))

    @functools.cached_property
    def _network(self) -> Network:
        num_classes = len(self.split.training.labeled.class_names)
        return self.context.stages.create_network(self.context.inputs.create_backbone, num_classes)

    @functools.cached_property
    def _classify(self) -> BatchedFunction:
        return BatchedFunction(self._network.classify, self.context.worker_group)

    def _check_stage_settings(self) -> None:
        config = self.config
        if config.meta.get("pseudo_labels") and config.pretrain.method == "none":
            raise UserError(
                f"meta.method={config.meta.method} trains on pseudo-labels, which "
                "pretrain.method=none does not produce. Set a pretrain.method, or set meta.method "
                "to ep or proto."
            )
        if max_ways := self.context.methods.get("meta", Method).get_max_ways(config.meta):
            for section in ("eval", "validation") if config.meta.validate_every else ("eval",):
                if config[section].ways > max_ways:
                    raise UserError(
                        f"{section}.ways={config[section].ways} exceeds meta.ways={max_ways}, the "
                        f"number of outputs of meta.method={config.meta.method}. Make them equal."
                    )
        check_episode_sizes(config)

    def _open_eval_images(self) -> LabeledDataset:
        """Returns a part of `split`, or the classes of another dataset if `eval` names one."""
        context, settings = self.context, self.config.eval
        if not (settings.benchmark or settings.path):
            return getattr(self.split, settings.split)
        path = settings.path or BENCHMARKS[settings.benchmark].default_path
        options = ReaderOptions.from_config(self.config.data)
        source = open_source(path, "", settings.benchmark, "eval.path", options)
        context.eval_store = context.inputs.open_store(source)
        return select_unseen_classes(
            context.eval_store, settings.benchmark, context.inputs.store, self.split
        )

    def _require_episodes(self) -> None:
        if self._has_validation:
            shape = self._validation_shape
            remedy = "lower validation.ways, .shots or .queries, or set validate_every to 0"
            if shape.unlabeled:
                remedy += f" ({shape.unlabeled} of them are meta.unlabeled)"
            require_enough_images(self.split.validation, shape, "validation", remedy)
        remedy = (
            "lower eval.ways, eval.shots, eval.queries or eval.unlabeled (a skewed episode may "
            "take all its queries from one class; eval.dirichlet=0 disables those)"
        )
        shape = self.protocol.largest_shape
        require_enough_images(self.eval_images, shape, self.config.eval.split, remedy)

    def _create_validator(self, learner: Learner) -> Validator:
        images, num_episodes = self._input_split.validation, self.config.validation.episodes
        worker_group = self.context.worker_group
        return Validator(learner, images, self._validation_shape, num_episodes, worker_group)

    def _select_method(self, trained: Method) -> tuple[Method, BackboneComparison | None]:
        """Keeps a pretrained backbone unchanged unless training has improved it significantly."""
        preset = self.context.inputs.preset
        if not (preset and self._has_validation):
            return trained, None
        backbone = FeatureAdapter(preset.width) if self.context.inputs.is_frozen else preset
        frozen = Pretraining(Network(backbone, 1), trained.data, None, self.config.seed)
        learner = trained.learner()
        baseline = dataclasses.replace(frozen.learner(), trained_for=learner.trained_for)
        comparison = BackboneComparison(
            self._create_validator(baseline).score_classes(),
            self._create_validator(learner).score_classes(),
            self.context.is_legacy,
        )
        return trained if comparison.trained_wins else frozen, comparison

    def _add_pseudo_labels(self, data: TrainingData) -> TrainingData:
        """Labels every unlabeled image once, with the pretrained classifier (PLML, equation 3)."""
        workdir = self.context.workdir
        saved = workdir.load_arrays(workdir.pseudo_labels)
        if "confidences" not in saved:  # Format 1 saved only the labels.
            labels, confidences = self._classify(data.unlabeled, "pseudo-label")
            saved = {"labels": labels, "confidences": confidences} | saved
            workdir.save_arrays(workdir.pseudo_labels, saved)
        labels = saved["labels"]
        self._pseudo_labels = PseudoLabels(
            data.unlabeled.store_indices, labels, saved["confidences"], data.labeled.class_names
        )
        if not self._is_tuning:
            hidden_labels = self.split.hidden_labels_for_diagnostics
            self._is_correct["pseudo_label"] = (labels == hidden_labels)[hidden_labels != UNLABELED]
        return dataclasses.replace(data, labeled=data.labeled.concatenate(data.unlabeled, labels))

    def _classify_base_test(self) -> tuple[np.ndarray, np.ndarray]:
        """Returns whether each held-out base image is classified correctly, and the confidence."""
        images = self._input_split.base_test
        predictions, confidences = self._classify(images)
        return predictions == images.labels, confidences


def split_store(store: Store, settings: ConfigDict) -> Split:
    """Splits `store` by the `data` settings, and excludes copies of training images from scores."""
    seed = settings.split_seed
    classes = split_classes(store, settings.benchmark, seed)
    split = split_images(
        store.images, classes, settings.labels_per_class, settings.test_per_class, seed
    ).with_unlabeled(np.flatnonzero(store.labels == UNLABELED))
    if settings.benchmark:  # A benchmark's split stays as it was published.
        return split
    training_sets = split.training.labeled, split.training.unlabeled
    training_indices = np.concatenate([images.store_indices for images in training_sets])
    for name in ("validation", "base_test", "novel"):
        images = getattr(split, name)
        is_copy = store.find_duplicates(images.store_indices, training_indices)
        if is_copy.any():
            message = "Excluded %d images of the %s split that are copies of training images."
            _log.info(message, is_copy.sum(), name)
            split = dataclasses.replace(split, **{name: images.filter_by_mask(~is_copy)})
    return split
