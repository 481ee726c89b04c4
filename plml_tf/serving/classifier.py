"""An export as a scikit-learn estimator."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin, TransformerMixin
from sklearn.exceptions import NotFittedError
from sklearn.utils import Tags, metadata_routing

from plml_tf.data.sources.reader_options import ReaderOptions
from plml_tf.data.sources.source import UNLABELED
from plml_tf.errors import UserError
from plml_tf.serving.few_shot_model import FewShotModel
from plml_tf.serving.inputs import is_path, list_images, read_support_set
from plml_tf.serving.label_encoding import encode_labels, match_classes
from plml_tf.serving.predictor import DEFAULT_MIN_CONFIDENCE, PredictionBatch
from plml_tf.utils.outputs import OverwritePolicy

type _Labels = Sequence[Any] | np.ndarray

# scikit-learn takes every argument that is not named X or y for routable metadata.
_NOT_METADATA = dict.fromkeys(["images", "labels"], metadata_routing.UNUSED)


class UnfittedClassifierError(UserError, NotFittedError):
    """A classifier without classes was asked for a prediction."""


class FewShotClassifier(ClassifierMixin, TransformerMixin, BaseEstimator):
    """A classifier and a transformer: `FewShotClassifier(path).fit(images, labels)`.

    Images are a directory, or a sequence of paths, Pillow images or uint8 arrays of any size.
    Within a process, instances with the same export share its graph and their embeddings.

    Args:
        model: The path of a run's export or of a saved classifier.
        head: The name of a head to use instead of the export's default. See docs/predict.md.
        layout, label_case, missing_labels: As the settings of those names under `data`.
    """

    __metadata_request__fit = __metadata_request__score = _NOT_METADATA
    __metadata_request__predict = __metadata_request__predict_proba = _NOT_METADATA
    __metadata_request__transform = _NOT_METADATA

    def __init__(
        self,
        model: str | os.PathLike[str],
        head: str | None = None,
        *,
        layout: str = "auto",
        label_case: str = "refuse",
        missing_labels: str = "refuse",
    ) -> None:
        self.model = model
        self.head = head
        self.layout = layout
        self.label_case = label_case
        self.missing_labels = missing_labels

    @classmethod
    def load(cls, path: str | os.PathLike[str], head: str | None = None, **options: str) -> Self:
        """As the constructor, but loads the model now. One that has classes needs no `fit`."""
        classifier = cls(Path(path).expanduser().absolute(), head, **options)
        classifier.get_reader_options()
        classifier._set_model(classifier._open_model())
        return classifier

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "model_") and self.model_.is_fitted

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.two_d_array = False
        tags.input_tags.one_d_array = tags.input_tags.string = True
        tags.transformer_tags.preserves_dtype = []
        return tags

    @property
    def classes_(self) -> np.ndarray:
        """The labels, in the order of `predict_proba`'s columns."""
        return self.get_fitted_model().classes

    @property
    def calibrated(self) -> bool:
        """Whether the probabilities were calibrated on validation images."""
        return self.get_fitted_model().is_calibrated

    def fit(
        self,
        images: Any,
        labels: _Labels | None = None,
        unlabeled: Any = None,
        failures: list[str] | None = None,
    ) -> Self:
        """Embeds the support set and any `unlabeled` images, and fits the head to them.

        Args:
            images: Without `labels`, a directory of class directories or a label table. Its test
                split is not used.
            labels: None, NaN, empty text and -1 mark unlabeled images.
            failures: Receives the unreadable images, which otherwise raise `UserError`.
        """
        support_set = read_support_set(images, labels, unlabeled, self.get_reader_options())
        model = self._open_model()
        model.fit_support_set(support_set, failures)
        self._set_model(model)
        return self

    def transform(self, images: Any) -> np.ndarray:
        """Returns the float32 embeddings `[images, width]`. It needs no `fit`."""
        return self._open_model().embed_images(list_images(images, "images"))

    def fit_transform(self, images: Any, labels: _Labels | None = None, **options: Any) -> Any:
        """Calls `fit` and `transform`. Without labels, as before clustering, it only transforms."""
        if labels is not None or is_path(images):
            self.fit(images, labels, **options)
        return self.transform(images)

    def predict_proba(self, images: Any, transductive: bool = False) -> np.ndarray:
        """Returns `[images, classes]`. If `transductive`, the head also learns from `images`."""
        no_rows = np.zeros((0, len(self.classes_)), np.float32)
        batches = self._predict_batches(images, transductive)
        return np.concatenate([no_rows, *(batch.probabilities for batch in batches)])

    def predict(
        self,
        images: Any,
        transductive: bool = False,
        reject: bool = False,
        least_confidence: float = DEFAULT_MIN_CONFIDENCE,
    ) -> np.ndarray:
        """Returns each image's label. With `reject`, that of a rejected image is None."""
        predictions = [self.classes_[:0]]
        for batch in self._predict_batches(images, transductive):
            labels = self.classes_[batch.probabilities.argmax(1)]
            if reject:
                labels = labels.astype(object)
                labels[batch.get_rejection_reasons(least_confidence) != ""] = None
            predictions.append(labels)
        return np.concatenate(predictions)

    def explain_rejections(
        self,
        images: Any,
        transductive: bool = False,
        least_confidence: float = DEFAULT_MIN_CONFIDENCE,
    ) -> np.ndarray:
        """Returns "out_of_distribution", "unconfident" or "" for each image."""
        batches = self._predict_batches(images, transductive)
        reasons = [batch.get_rejection_reasons(least_confidence) for batch in batches]
        return np.concatenate([np.zeros(0, str), *reasons])

    def score(self, images: Any, labels: _Labels, sample_weight: _Labels | None = None) -> float:
        """Returns the accuracy, from 0 to 1, on those of `images` that have a label."""
        queries, options = list_images(images, "query"), self.get_reader_options()
        classes, indices = encode_labels(labels, len(queries), options)
        if not len(classes):
            raise UserError("score needs at least one labeled image.")
        expected = np.take(match_classes(classes, self.classes_, options), indices)
        batches = self._predict_batches(queries, transductive=False)
        actual = np.concatenate([batch.probabilities.argmax(1) for batch in batches])
        weights = np.not_equal(indices, UNLABELED).astype(float)
        if sample_weight is not None:
            weights *= sample_weight
        return float(np.average(actual == expected, weights=weights))

    def save(
        self, path: str | os.PathLike[str], overwrite: bool = False, quantize: bool = False
    ) -> None:
        """Writes the fitted classifier as a SavedModel directory, or as a .tflite or .onnx file.

        Queries are independent there, so the refined head replaces one that is not inductive. This
        classifier then uses that head too, and agrees with the saved one.

        Args:
            overwrite: Replaces a saved classifier even if its files were added to or edited.
            quantize: Stores the weights of a .tflite or .onnx file as int8.
        """
        policy = OverwritePolicy.from_flag(overwrite)
        self.get_fitted_model().save(Path(path).expanduser(), policy, quantize)

    def get_fitted_model(self) -> FewShotModel:
        """Returns `model_`, or raises `UnfittedClassifierError`."""
        if not self.__sklearn_is_fitted__():
            raise UnfittedClassifierError(
                "This FewShotClassifier has no classes. Call fit with a support set or, for the "
                "classes that a model was trained on, create it with FewShotClassifier.load."
            )
        return self.model_

    def get_reader_options(self) -> ReaderOptions:
        """Validates and returns `layout`, `label_case` and `missing_labels`."""
        prefix = "FewShotClassifier's "
        return ReaderOptions(self.layout, self.label_case, self.missing_labels, prefix)

    def _open_model(self) -> FewShotModel:
        """Returns `model_`, unless `set_params` has changed the parameters that it is for."""
        if getattr(self, "_model_parameters", None) == (self.model, self.head):
            return self.model_
        return FewShotModel(Path(self.model).expanduser(), self.head)

    def _set_model(self, model: FewShotModel) -> None:
        self.model_, self._model_parameters = model, (self.model, self.head)

    def _predict_batches(self, images: Any, transductive: bool) -> Iterator[PredictionBatch]:
        return self.get_fitted_model().predict_batches(list_images(images, "query"), transductive)
