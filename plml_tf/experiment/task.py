"""What a task gives the pipeline: a split of the data, and a model fitted to it."""

import abc
import dataclasses
from collections.abc import Mapping

import numpy as np
from ml_collections import ConfigDict

from plml_tf.data.datasets import ImageArray, LabeledDataset
from plml_tf.data.splits import TrainingData
from plml_tf.evaluation.comparison import BackboneComparison
from plml_tf.evaluation.few_shot import EvaluationProtocol
from plml_tf.experiment.candidates import SelectedClassifier
from plml_tf.experiment.context import RunContext
from plml_tf.heads.head import Head
from plml_tf.heads.learner import Learner
from plml_tf.report.report_data import PseudoLabels
from plml_tf.serving.export import Preprocessor


@dataclasses.dataclass(frozen=True)
class FewShotHoldout:
    """A learner, and images of classes that it has not trained on, in the form that it embeds.

    Attributes:
        calibration_images: The temperatures of the heads are fitted on these.
        episodes: The images to score and the protocol of their episodes, if there are any.
        ablation_heads: Heads that are scored, but neither calibrated nor exported.
    """

    learner: Learner
    calibration_images: LabeledDataset
    episodes: tuple[LabeledDataset, EvaluationProtocol] | None = None
    ablation_heads: Mapping[str, Head] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass(frozen=True)
class FittedModel:
    """The uncalibrated result of training.

    Attributes:
        learner: The few-shot classifier to export, which follows `preprocessor`.
        inputs: The store's images or features, as `learner.embed` takes them.
        training_data: The images that training has read.
        holdout: None if no class is held out. Its learner differs from `learner` if the latter
            was trained again on all classes.
        comparison: Of the initial backbone with the trained one, if both were candidates.
        classifier: The classifier of the training classes, if the export has one.
        is_correct: Boolean `[n]` for each per-image accuracy of results.json that is known.
        pseudo_labels: Those of the pretrained classifier, to be written to pseudo_labels.csv.
        pretrained_confidences: That classifier's, on the images of `is_correct["pretrained_base"]`.
    """

    learner: Learner
    preprocessor: Preprocessor
    inputs: ImageArray
    training_data: TrainingData
    holdout: FewShotHoldout | None
    comparison: BackboneComparison | None
    classifier: SelectedClassifier | None = None
    is_correct: Mapping[str, np.ndarray] = dataclasses.field(default_factory=dict)
    pseudo_labels: PseudoLabels | None = None
    pretrained_confidences: np.ndarray = dataclasses.field(default_factory=lambda: np.zeros(0))


class ExperimentTask(abc.ABC):
    """A subclass's constructor splits the store and resolves the stages, or raises `UserError`."""

    def __init__(self, context: RunContext) -> None:
        self.context, self.config = context, context.config

    @staticmethod
    @abc.abstractmethod
    def check_settings(config: ConfigDict) -> None:
        """Raises `UserError` for settings that no data can satisfy, before any image is read."""

    @abc.abstractmethod
    def fit_model(self) -> FittedModel:
        """Trains, or loads the stages that have finished, and selects the model to export."""
