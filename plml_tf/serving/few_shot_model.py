"""Fits an export to a support set and predicts with it, for the commands and the estimator."""

import dataclasses
import functools
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from plml_tf.data.geometry import ResizeSpec
from plml_tf.data.reading import fit_resize_spec
from plml_tf.data.sources.source import EncodedImage
from plml_tf.errors import UserError, format_truncated_list
from plml_tf.serving.embedding import EncodedBatch, encode_all
from plml_tf.serving.export_directory import ExportDirectory
from plml_tf.serving.inputs import SupportSet
from plml_tf.serving.metadata import ExportMetadata
from plml_tf.serving.onnx_assets import load_onnx_predictor
from plml_tf.serving.predictor import PredictionBatch, Predictor, SupportFeatures
from plml_tf.serving.save_path import check_save_path, is_converted_file
from plml_tf.serving.training_hashes import TrainingHashes
from plml_tf.utils.outputs import OverwritePolicy

if TYPE_CHECKING:
    from plml_tf.serving.head_selection import HeadSpec
    from plml_tf.serving.loaded_model import LoadedExport

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class _FittedState:
    """What determines a model's predictions, besides its export.

    Attributes:
        features, head: None if the classes are those that the export was trained on.
    """

    classes: np.ndarray
    resize_spec: ResizeSpec
    training_hashes: TrainingHashes
    features: SupportFeatures | None = None
    head: HeadSpec | None = None


class FewShotModel:
    """An export or a saved classifier, with the classes of its training or of a support set.

    Args:
        head: The name of a head to use instead of the export's default.
        onnx_only: Loads only what `predict_batches` needs for the export's own classes. It
            requires `can_predict_without_tensorflow`.
    """

    _state: _FittedState
    _predictor: Predictor | None

    def __init__(self, path: Path, head: str | None = None, onnx_only: bool = False) -> None:
        self._directory, self._head_name = ExportDirectory.from_path(path), head
        metadata = ExportMetadata.read(path)
        classes = np.array(metadata.class_names)
        state = _FittedState(classes, metadata.resize_spec, TrainingHashes.read(path))
        if onnx_only:
            self._state, self._predictor = state, load_onnx_predictor(path, metadata)
        else:
            self._set_state(state)

    def __getstate__(self) -> tuple[Any, ...]:
        return self._directory, self._head_name, self._state

    def __setstate__(self, values: tuple[Any, ...]) -> None:
        self._directory, self._head_name, state = values
        self._set_state(state)

    @functools.cached_property
    def _export(self) -> LoadedExport:
        from plml_tf.serving.loaded_model import LoadedExport  # It imports TensorFlow.

        return LoadedExport(self._directory, self._head_name)

    @property
    def is_fitted(self) -> bool:
        return self._predictor is not None

    @property
    def is_calibrated(self) -> bool:
        return self._get_predictor().is_calibrated

    @property
    def classes(self) -> np.ndarray:
        return self._state.classes

    @property
    def resize_spec(self) -> ResizeSpec:
        """The export's, with intensity ranges that suit the support set."""
        return self._state.resize_spec

    @property
    def training_hashes(self) -> TrainingHashes:
        """The export's, with those of the support set and its unlabeled images."""
        return self._state.training_hashes

    def fit_support_set(self, support_set: SupportSet, failures: list[str] | None = None) -> None:
        """Embeds `support_set` and fits a head to it. After an error the previous fit remains.

        Args:
            failures: Receives the unreadable images, which otherwise raise `UserError`.
        """
        export, classes = self._export, support_set.classes
        export.check_support(len(classes), bool(support_set.unlabeled))
        unlabeled_images = export.subsample_unlabeled(support_set.unlabeled)
        resize_spec = fit_resize_spec(
            export.metadata.resize_spec, support_set.labeled + unlabeled_images
        )
        support = self._encode_all(support_set.labeled, resize_spec, failures, "support")
        labels = np.array([image.label for image in support.images], np.int32)
        if empty_classes := list(map(str, np.delete(classes, labels))):
            names = format_truncated_list(empty_classes)
            raise UserError(f"No support image of {names} can be read.")
        unlabeled = self._encode_all(unlabeled_images, resize_spec, failures, "unlabeled")
        unlabeled_features = unlabeled.features if unlabeled.images else support.features[:0]
        features = SupportFeatures(support.features, labels, unlabeled_features)
        hashes = export.training_hashes.union(support.content_hashes, unlabeled.content_hashes)
        head = export.heads.select_head(features)
        self._set_state(_FittedState(classes, resize_spec, hashes, features, head))

    def embed_images(self, images: list[EncodedImage]) -> np.ndarray:
        """Returns the embeddings `[n, width]` of the export's `embed` signature."""
        no_rows = np.zeros((0, self._export.get_embedding_width()), np.float32)
        batches = self._export.read_inputs(images, self.resize_spec, None, "embed")
        return np.concatenate([no_rows, *(self._export.embed(batch.features) for batch in batches)])

    def predict_batches(
        self,
        images: list[EncodedImage],
        transductive: bool = False,
        failures: list[str] | None = None,
    ) -> Iterator[PredictionBatch]:
        """Yields predictions in bounded memory, unless the queries affect each other.

        Args:
            transductive: The head also learns from `images`.
            failures: As for `fit_support_set`.
        """
        predictor, features = self._get_predictor(), self._state.features
        if not transductive and predictor.queries_per_call:
            _log_head(self._state.head)
            for batch in predictor.read_inputs(images, self.resize_spec, failures, "predict"):
                yield from _classify_batch(predictor, batch.encode(predictor.encode))
            return
        if features is None:
            raise UserError("Transductive prediction needs a support set.")
        head = self._export.heads.select_head(features, len(images), transductive)
        _log_head(head)
        queries = self._encode_all(images, self.resize_spec, failures, "predict")
        if not queries.images:
            return
        if transductive and head.is_prefitted:
            unlabeled = np.concatenate([features.unlabeled, queries.features])
            features = features._replace(unlabeled=unlabeled)
        if transductive or head != self._state.head:
            predictor = self._export.fit(head, features)
        yield from _classify_batch(predictor, queries)

    def save(self, path: Path, policy: OverwritePolicy, quantize: bool = False) -> None:
        """Implements `FewShotClassifier.save`."""
        # These import Keras and the converters, which prediction does not need.
        from plml_tf.serving.converted_file import write_converted_file
        from plml_tf.serving.export import export_classifier

        predictor, state = self._get_predictor(), self._state
        check_save_path(path, policy, quantize)
        if is_converted_file(path) and state.features and not self._export.heads.has_embeddings:
            raise UserError(
                f"Cannot convert this model to {path}: its head adapts the backbone by gradient "
                "descent in every call. Save it as a SavedModel."
            )
        if state.features and not predictor.queries_per_call:
            head = self._export.heads.select_saved_head()
            _log.warning("A saved classifier is inductive, so the head is now %s.", head.name)
            predictor = self._export.fit(head, state.features)
            state = dataclasses.replace(state, head=head)
        assert predictor.graph is not None
        if is_converted_file(path):
            names = list(map(str, state.classes))
            write_converted_file(predictor.graph, state.resize_spec, names, path, policy, quantize)
        else:
            metadata = dataclasses.replace(
                ExportMetadata(*state.resize_spec),
                inductive_head=None,
                class_names=state.classes.tolist(),
                classes_calibrated=predictor.is_calibrated,
            )
            export_classifier(predictor.graph, metadata, state.training_hashes, path, policy)
        self._predictor, self._state = predictor, state

    def _set_state(self, state: _FittedState) -> None:
        if state.head and state.features:
            self._predictor = self._export.fit(state.head, state.features)
        else:
            self._predictor = self._export.get_fitted_predictor()
        self._state = state

    def _get_predictor(self) -> Predictor:
        if self._predictor is None:
            raise UserError("This model has no classes. Fit it to a support set first.")
        return self._predictor

    def _encode_all(
        self,
        images: list[EncodedImage],
        resize_spec: ResizeSpec,
        failures: list[str] | None,
        title: str,
    ) -> EncodedBatch:
        return encode_all(
            self._export.read_inputs(images, resize_spec, failures, title), self._export.encode
        )


def _log_head(head: HeadSpec | None) -> None:
    if head:
        _log.info("Classifying with the head %s (%s).", head.name, head.inference)


def _classify_batch(predictor: Predictor, batch: EncodedBatch) -> Iterator[PredictionBatch]:
    batch_size = predictor.queries_per_call or len(batch.images)
    for start in range(0, len(batch.images), batch_size):
        images, content_hashes, features = batch.select(slice(start, start + batch_size))
        names = [image.name for image in images]
        yield PredictionBatch(names, *predictor.classify(features), content_hashes)
