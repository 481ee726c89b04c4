"""Writes a learner as a SavedModel that needs only TensorFlow."""

import dataclasses
import logging
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import keras
import tensorflow as tf
from tensorflow.core.protobuf import saved_model_pb2

from plml_tf.data.geometry import ResizeSpec
from plml_tf.embedding.frozen_backbone import FrozenBackbone
from plml_tf.embedding.graph_freezing import remove_xla_attributes
from plml_tf.embedding.onnx_conversion import convert_to_onnx
from plml_tf.embedding.onnx_runtime import create_onnx_session, is_onnx_installed
from plml_tf.heads.calibrated import Temperature, calibrate_head
from plml_tf.heads.head import Head, Task
from plml_tf.heads.inference_mode import InferenceMode
from plml_tf.heads.learner import Learner
from plml_tf.serving import onnx_assets, preprocessing
from plml_tf.serving.fitted_signatures import (
    FEATURES_SUFFIX,
    ClassifierGraph,
    add_classify_signatures,
)
from plml_tf.serving.metadata import ExportMetadata
from plml_tf.serving.predictor import ClassifyFunction
from plml_tf.serving.training_hashes import TrainingHashes
from plml_tf.utils.outputs import OverwritePolicy, write_output

_log = logging.getLogger(__name__)


class Preprocessor:
    """Maps views to a network's inputs: the first view, or a frozen backbone's features.

    The backbone is traced once, however many signatures call it.
    """

    def __init__(
        self, resize_spec: ResizeSpec, frozen_backbone: FrozenBackbone | None = None
    ) -> None:
        self.resize_spec, self.frozen_backbone = resize_spec, frozen_backbone
        if frozen_backbone:
            embed = _trace_once(frozen_backbone.embed, _get_float_view_spec(resize_spec))
            self.frozen_backbone = frozen_backbone._replace(embed=embed)

    def apply(self, views: tf.Tensor) -> tf.Tensor:
        if self.frozen_backbone:
            return self.frozen_backbone.embed_views(views)
        return tf.cast(views, tf.float32)[..., :3]


@dataclasses.dataclass(frozen=True)
class OwnClasses:
    """A classifier from the output of `preprocessor.apply` to the classes of its training."""

    preprocessor: Preprocessor
    classify: ClassifyFunction[tf.Tensor]
    class_names: list[str]
    is_calibrated: bool


def export_learner(
    learner: Learner,
    preprocessor: Preprocessor,
    directory: Path,
    temperatures: Mapping[str, Temperature],
    own_classes: OwnClasses | None = None,
    extra_heads: Sequence[Head] = (),
    policy: OverwritePolicy = OverwritePolicy.BACK_UP_UNRECORDED,
    training_hashes: TrainingHashes | None = None,
) -> None:
    """Writes the signatures that docs/export.md lists, including those of `extra_heads`."""
    views_spec = preprocessing.get_views_spec(preprocessor.resize_spec)
    resize = _trace_once(
        lambda images: preprocessing.compute_views(images, preprocessor.resize_spec),
        preprocessing.IMAGES_SPEC,
    )
    embed = _trace_once(lambda views: learner.embed(preprocessor.apply(views)), views_spec)

    archive = keras.export.ExportArchive()
    archive.add_endpoint(
        "embed", lambda images: {"embeddings": embed(resize(images))}, [preprocessing.IMAGES_SPEC]
    )
    if name := preprocessing.get_view_signature_name("embed", preprocessor.resize_spec):
        archive.add_endpoint(name, lambda images: {"embeddings": embed(images)}, [views_spec])
    backbone = preprocessor.frozen_backbone
    if own_classes and own_classes.preprocessor is not preprocessor:
        backbone = None  # One of the two was fine-tuned, so they cannot share cached features.
    if backbone:
        archive.add_endpoint(
            "embed" + FEATURES_SUFFIX,
            lambda features: {"embeddings": learner.embed(features)},
            [backbone.features_spec],
        )
    width = embed.get_concrete_function().structured_outputs.shape[-1]
    embeddings_spec = tf.TensorSpec([None, width], tf.float32, "embeddings")

    def add_head(head: Head, is_extra: bool) -> dict[str, Any]:
        """Adds the signatures of `head`, and returns its entry in `ExportMetadata.heads`."""
        head = calibrate_head(head, temperatures)
        prefix = head.name if is_extra else head.inference
        signature = "serving_default" if prefix == InferenceMode.INDUCTIVE else prefix
        encode = preprocessor.apply if head.reads_pixels else embed
        archive.add_endpoint(
            signature,
            *_create_endpoint(
                head, lambda images: encode(resize(images)), preprocessing.IMAGES_SPEC
            ),
        )
        if not head.reads_pixels:
            signature = f"{prefix}_from_embeddings"
            archive.add_endpoint(signature, *_create_endpoint(head, tf.identity, embeddings_spec))
        elif name := preprocessing.get_view_signature_name(signature, preprocessor.resize_spec):
            archive.add_endpoint(name, *_create_endpoint(head, encode, views_spec))
        if head.reads_pixels and backbone:
            endpoint = _create_endpoint(head, tf.identity, backbone.features_spec)
            archive.add_endpoint(signature + FEATURES_SUFFIX, *endpoint)
        return {
            "name": head.name,
            "inference": head.inference,
            "max_images": head.max_images,
            "is_extra": is_extra,
            "signature": signature,
        }

    heads = [add_head(head, is_extra=False) for head in learner.heads]
    heads += [add_head(head, is_extra=True) for head in extra_heads]
    inductive = next(
        (head.name for head in learner.heads if head.inference == InferenceMode.INDUCTIVE), None
    )
    metadata = ExportMetadata(
        *preprocessor.resize_spec,
        inductive,
        dict(temperatures),
        most_classes=learner.main_head.max_classes,
        heads=heads,
    )
    graph = None
    if own_classes:
        classify, preprocess = own_classes.classify, own_classes.preprocessor.apply
        graph = ClassifierGraph(
            classify if backbone else lambda views: classify(preprocess(views)), backbone
        )
        add_classify_signatures(archive, graph, own_classes.class_names, preprocessor.resize_spec)
        metadata = dataclasses.replace(
            metadata,
            class_names=own_classes.class_names,
            classes_calibrated=own_classes.is_calibrated,
        )
    metadata, onnx_models = _add_frozen_backbone(archive, metadata, backbone, graph)
    training_hashes = training_hashes or TrainingHashes()
    _write_saved_model(archive, metadata, onnx_models, training_hashes, directory, policy)


def export_classifier(
    graph: ClassifierGraph,
    metadata: ExportMetadata,
    training_hashes: TrainingHashes,
    directory: Path,
    policy: OverwritePolicy,
) -> None:
    """Writes a fitted classifier, whose classes are `metadata.class_names`."""
    archive = keras.export.ExportArchive()
    add_classify_signatures(
        archive,
        graph,
        metadata.class_names,
        metadata.resize_spec,
        as_default=True,
    )
    metadata, onnx_models = _add_frozen_backbone(archive, metadata, graph.frozen_backbone, graph)
    _write_saved_model(archive, metadata, onnx_models, training_hashes, directory, policy)


def _add_frozen_backbone(
    archive: keras.export.ExportArchive,
    metadata: ExportMetadata,
    backbone: FrozenBackbone | None,
    classifier: ClassifierGraph | None,
) -> tuple[ExportMetadata, dict[str, bytes]]:
    """Adds the signature of any `backbone`. Returns its metadata, and the export's ONNX models."""
    if backbone is None:
        return metadata, {}
    archive.add_endpoint(
        "backbone_features",
        lambda images: {"features": backbone.embed(images)},
        [_get_float_view_spec(metadata.resize_spec)],
    )
    metadata = dataclasses.replace(
        metadata, backbone_digest=backbone.digest, feature_width=backbone.width
    )
    onnx_models = {onnx_assets.BACKBONE: backbone.onnx_model} if backbone.onnx_model else {}
    if onnx_models and classifier and is_onnx_installed():
        try:
            model = convert_to_onnx(classifier.classify_features, backbone.features_spec)
            create_onnx_session(model, num_threads=1)
            onnx_models[onnx_assets.CLASSIFIER] = model
        except Exception as error:  # A plug-in head may use any operation.
            _log.info("The head has no ONNX equivalent, so predict will load TensorFlow: %s", error)
    return metadata, onnx_models


def _get_float_view_spec(resize_spec: ResizeSpec) -> tf.TensorSpec:
    return tf.TensorSpec([None, resize_spec.size, resize_spec.size, 3], tf.float32, "images")


def _write_saved_model(
    archive: keras.export.ExportArchive,
    metadata: ExportMetadata,
    onnx_models: Mapping[str, bytes],
    training_hashes: TrainingHashes,
    directory: Path,
    policy: OverwritePolicy,
) -> None:
    with write_output(directory, policy, is_directory=True) as temp_path:
        archive.write_out(str(temp_path), verbose=False)
        _remove_xla_requirement(temp_path / tf.saved_model.SAVED_MODEL_FILENAME_PB)
        onnx_digests = onnx_assets.write_onnx_models(temp_path, onnx_models)
        dataclasses.replace(metadata, onnx_digests=onnx_digests).write(temp_path)
        training_hashes.write(temp_path)


def _remove_xla_requirement(graph_path: Path) -> None:
    """TensorFlow Serving does not enable XLA on a CPU by default."""
    saved_model = saved_model_pb2.SavedModel.FromString(graph_path.read_bytes())
    if remove_xla_attributes(saved_model.meta_graphs[0].graph_def):
        graph_path.write_bytes(saved_model.SerializeToString())


def _trace_once(function: Callable[[tf.Tensor], tf.Tensor], spec: tf.TensorSpec) -> Any:
    return tf.function(function, input_signature=[spec], autograph=False)


def _create_endpoint(
    head: Head, embed: Callable[[tf.Tensor], tf.Tensor], spec: tf.TensorSpec
) -> tuple[Callable[..., dict[str, tf.Tensor]], list[tf.TensorSpec]]:
    """Returns a function from inputs like `spec` to probabilities, and its signature."""

    def classify(
        support: tf.Tensor, labels: tf.Tensor, query: tf.Tensor, unlabeled: tf.Tensor | None = None
    ) -> dict[str, tf.Tensor]:
        # The assertions run first, so that their message is the one that a caller sees.
        counts = [
            tf.shape(inputs)[0] for inputs in (support, query, unlabeled) if inputs is not None
        ]
        with tf.control_dependencies(_create_assertions(head, labels, counts)):
            task = Task(
                support=embed(support)[None],
                labels=tf.one_hot(labels, tf.reduce_max(labels) + 1)[None],
                query=embed(query)[None],
                unlabeled=None if unlabeled is None else embed(unlabeled)[None],
            )
        return {"probabilities": head.compute_probabilities(task)[0]}

    signature = [
        tf.TensorSpec.from_spec(spec, f"support_{spec.name}"),
        tf.TensorSpec([None], tf.int32, "support_labels"),
        tf.TensorSpec.from_spec(spec, f"query_{spec.name}"),
    ]
    if head.inference == InferenceMode.SEMI_SUPERVISED:
        signature.append(tf.TensorSpec.from_spec(spec, f"unlabeled_{spec.name}"))
    return classify, signature


def _create_assertions(
    head: Head, labels: tf.Tensor, counts: list[tf.Tensor]
) -> list[tf.Operation]:
    """Returns the input checks of `head`, given the support, query and any unlabeled `counts`."""
    support_count, max_classes = counts[0], head.max_classes
    is_valid = (tf.size(labels) == support_count) & (support_count > 0) & tf.reduce_all(labels >= 0)
    message = "support_labels needs one label of 0 or more for each of at least one support image."
    checks = [tf.debugging.Assert(is_valid, [message])]
    if max_classes:
        message = (
            f"This model's head has {max_classes} ways, so support_labels must be below "
            f"{max_classes}. For more classes, train with a larger meta.ways."
        )
        checks.append(tf.debugging.Assert(tf.reduce_all(labels < max_classes), [message]))
    if head.max_images:
        message = (
            f"This signature takes at most {head.max_images} images per call. Split the queries "
            "into batches, or use serving_default."
        )
        checks.append(tf.debugging.Assert(sum(counts) <= head.max_images, [message]))
    return checks
