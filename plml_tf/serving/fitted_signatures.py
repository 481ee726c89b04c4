"""The signatures of a classifier with fixed classes."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from plml_tf.data.geometry import ResizeSpec
from plml_tf.embedding.frozen_backbone import FrozenBackbone
from plml_tf.serving import preprocessing
from plml_tf.serving.image_bytes import FILES_SPEC, trace_decode_files
from plml_tf.serving.predictor import ClassifyFunction

FEATURES_SUFFIX = "_from_features"


class ClassifierGraph(NamedTuple):
    """A classifier in TensorFlow operations, for tracing into a file.

    Attributes:
        classify_inputs: It takes the features of `frozen_backbone` or, without one, uint8 views.
    """

    classify_inputs: ClassifyFunction[tf.Tensor]
    frozen_backbone: FrozenBackbone | None

    def classify_views(self, views: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        backbone = self.frozen_backbone
        return self.classify_inputs(backbone.embed_views(views) if backbone else views)

    def classify_features(self, features: tf.Tensor) -> dict[str, tf.Tensor]:
        probabilities, in_distribution = self.classify_inputs(features)
        return {"probabilities": probabilities, "familiar": in_distribution}


def add_classify_signatures(
    archive: keras.export.ExportArchive,
    graph: ClassifierGraph,
    class_names: Sequence[Any],
    resize_spec: ResizeSpec,
    as_default: bool = False,
) -> None:
    """Adds `classify` and `classify_bytes` to `archive` and, if `as_default`, `serving_default`.

    Each output has one row per image and images are independent, so a server may batch requests.
    """
    names = [str(name).encode(errors="surrogateescape") for name in class_names]

    views_spec = preprocessing.get_views_spec(resize_spec)

    @tf.function(input_signature=[views_spec], autograph=False)
    def classify(views: tf.Tensor) -> dict[str, tf.Tensor]:
        probabilities, in_distribution = graph.classify_views(views)
        return {
            "labels": tf.gather(names, tf.argmax(probabilities, -1)),
            "confidences": tf.reduce_max(probabilities, -1),
            "familiar": in_distribution,
            "probabilities": probabilities,
            "class_names": tf.tile([names], [tf.shape(views)[0], 1]),
        }

    for name in ["serving_default", "classify"] if as_default else ["classify"]:
        archive.add_endpoint(
            name,
            lambda images: classify(preprocessing.compute_views(images, resize_spec)),
            [preprocessing.IMAGES_SPEC],
        )
    if view_signature := preprocessing.get_view_signature_name("classify", resize_spec):
        archive.add_endpoint(view_signature, lambda images: classify(images), [views_spec])
    if backbone := graph.frozen_backbone:
        name = "classify" + FEATURES_SUFFIX
        archive.add_endpoint(name, graph.classify_features, [backbone.features_spec])
    decode_files = trace_decode_files(resize_spec)
    archive.add_endpoint(
        "classify_bytes", lambda image_bytes: classify(decode_files(image_bytes)), [FILES_SPEC]
    )
