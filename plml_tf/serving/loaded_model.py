"""An export in memory, and the fitting of each of its heads to a support set."""

import functools
import glob
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from plml_tf.distribute.inference import compute_batch_size
from plml_tf.embedding.frozen_backbone import FrozenBackbone
from plml_tf.embedding.onnx_runtime import is_onnx_installed
from plml_tf.errors import UserError
from plml_tf.evaluation.out_of_distribution import OODDetector
from plml_tf.heads.calibrated import Temperature, calibrate_head
from plml_tf.heads.head import LogitsFunction, Task
from plml_tf.heads.inference_mode import InferenceMode
from plml_tf.heads.neighbors import MAX_GRAPH_NODES
from plml_tf.heads.training_free import TRAINING_FREE_HEADS
from plml_tf.serving import onnx_assets
from plml_tf.serving.embedding import CachedEmbedder, FeatureReader, InputReader, read_views
from plml_tf.serving.export_directory import ExportDirectory
from plml_tf.serving.fitted_heads import PREFITTED_HEADS, PROTOTYPE_FITTERS
from plml_tf.serving.fitted_signatures import FEATURES_SUFFIX, ClassifierGraph
from plml_tf.serving.head_selection import HeadSelector, HeadSpec
from plml_tf.serving.metadata import ExportMetadata
from plml_tf.serving.predictor import (
    EMBEDDINGS_PER_CALL,
    ClassifyFunction,
    Predictor,
    SupportFeatures,
)
from plml_tf.serving.preprocessing import select_view_signatures
from plml_tf.serving.training_hashes import TrainingHashes
from plml_tf.utils.hardware import disable_tensor_float, has_gpu

# A grid search clones its estimator for every fold, and may alternate between a few exports.
_MAX_CACHED_EXPORTS = 4

# Maps query features `[n, ...]` to probabilities `[n, classes]`.
type _ProbabilitiesFunction = Callable[[tf.Tensor], tf.Tensor]


class _SharedExport:
    """The graph and the embedding caches of an export, which do not depend on the head.

    Its inputs are the features of `frozen_backbone` if there is one, and otherwise uint8 views.

    Attributes:
        signatures: Of each signature, the variant that takes those inputs.
        input_name: The name of those inputs in the signatures.
    """

    def __init__(self, directory: ExportDirectory) -> None:
        self.metadata = metadata = ExportMetadata.read(directory.path)
        self.training_hashes = TrainingHashes.read(directory.path)
        self._model = _load_saved_model(directory.path)  # It owns the signatures' variables.
        self.frozen_backbone = backbone = self._load_frozen_backbone(directory.path)
        self.read_inputs: InputReader
        self.signatures = select_view_signatures(self._model.signatures) | {
            name.removesuffix(FEATURES_SUFFIX): signature
            for name, signature in self._model.signatures.items()
            if name.endswith(FEATURES_SUFFIX)
        }
        if backbone:
            if has_gpu() or not is_onnx_installed():
                backbone = backbone._replace(onnx_model=None)
            self.read_inputs = FeatureReader(backbone.create_encoder())
            self.input_name, self.batch_size = "features", EMBEDDINGS_PER_CALL
        else:
            self.read_inputs = read_views
            self.input_name, self.batch_size = "images", compute_batch_size(metadata.image_size)
        self.embed = CachedEmbedder(self._embed_in_batches)

    def call_signature(self, name: str, inputs: tf.Tensor) -> dict[str, tf.Tensor]:
        return self.signatures[name](**{self.input_name: inputs})

    def embed_inputs(self, inputs: tf.Tensor) -> tf.Tensor:
        return self.call_signature("embed", inputs)["embeddings"]

    @disable_tensor_float()
    def _embed_in_batches(self, inputs: np.ndarray) -> np.ndarray:
        batches = np.split(inputs, range(self.batch_size, len(inputs), self.batch_size))
        return np.concatenate([self.embed_inputs(tf.constant(batch)) for batch in batches])

    def _load_frozen_backbone(self, directory: Path) -> FrozenBackbone | None:
        if self.metadata.backbone_digest is None:
            return None
        signature = self._model.signatures["backbone_features"]
        return FrozenBackbone(
            lambda views: signature(images=tf.cast(views, tf.float32))["features"],
            self.metadata.backbone_digest,
            self.metadata.feature_width,
            onnx_assets.read_onnx_model(directory, self.metadata, onnx_assets.BACKBONE),
        )


_open_shared_export = functools.lru_cache(_MAX_CACHED_EXPORTS)(_SharedExport)


class LoadedExport:
    """An export and its heads. Instances with an equal `directory` load it once.

    Args:
        head_name: The head to use instead of the export's default.

    Attributes:
        read_inputs: Yields the features of a frozen backbone, or else the views.
        embed: Maps those inputs to embeddings `[n, width]`.
    """

    def __init__(self, directory: ExportDirectory, head_name: str | None = None) -> None:
        self.directory, self.head_name = directory, head_name
        self._shared = shared = _open_shared_export(directory)
        self.metadata, self.training_hashes = shared.metadata, shared.training_hashes
        self.embed, self._signatures = shared.embed, shared.signatures
        self.read_inputs = shared.read_inputs
        self.heads = HeadSelector(self.metadata, self._signatures, head_name)

    def check_support(self, num_classes: int, has_unlabeled: bool) -> None:
        """Raises `UserError` for a support set that the model cannot take."""
        if self.metadata.inductive_head is None:
            raise UserError("This model's classes are fixed. For others, load a run's export.")
        max_classes = None if self.heads.has_embeddings else self.metadata.most_classes
        if max_classes and num_classes > max_classes:
            raise UserError(
                f"The support set has {num_classes} classes, and this model's head has "
                f"{max_classes} ways. Train with a larger meta.ways."
            )
        if has_unlabeled:
            self.heads.find_head(InferenceMode.SEMI_SUPERVISED)

    def get_embedding_width(self) -> int:
        if "embed" not in self._signatures:
            raise UserError("A saved classifier has no embeddings. Load a run's export.")
        return self._signatures["embed"].structured_outputs["embeddings"].shape[-1]

    def encode(self, inputs: np.ndarray) -> np.ndarray:
        """Returns what the heads take: embeddings or, for the MAML family, `inputs` unchanged."""
        return self.embed(inputs) if self.heads.has_embeddings else inputs

    @staticmethod
    def subsample_unlabeled[Item](unlabeled: list[Item]) -> list[Item]:
        """Returns as many evenly spaced items as a head uses, so that no more are embedded."""
        count = min(len(unlabeled), MAX_GRAPH_NODES)
        return [unlabeled[index * len(unlabeled) // count] for index in range(count)]

    def get_fitted_predictor(self) -> Predictor | None:
        """Returns the predictor of the classes that the export was trained on, if it has any."""

        def classify_inputs(inputs: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
            outputs = self._shared.call_signature("classify", inputs)
            return outputs["probabilities"], outputs["familiar"]

        if self.heads.named_head or "classify" not in self._signatures:
            return None
        return Predictor(
            read_inputs=self.read_inputs,
            encode=np.asarray,
            classify=_adapt_to_numpy(classify_inputs),
            graph=ClassifierGraph(classify_inputs, self._shared.frozen_backbone),
            is_calibrated=self.metadata.classes_calibrated,
            queries_per_call=self._shared.batch_size,
        )

    @disable_tensor_float()
    def fit(self, head: HeadSpec, features: SupportFeatures) -> Predictor:
        """Binds `head` to a support set and its unlabeled images."""
        compute_probabilities, has_embeddings = (
            self._fit_head(head, features),
            self.heads.has_embeddings,
        )
        detector = None
        if has_embeddings:
            detector = OODDetector.from_support(*features)

        def classify(query: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
            if detector is None:
                return compute_probabilities(query), tf.ones(tf.shape(query)[:1], tf.bool)
            return compute_probabilities(query), detector.is_in_distribution(query)

        def classify_inputs(inputs: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
            return classify(self._shared.embed_inputs(inputs) if has_embeddings else inputs)

        # The MAML family repeats its adaptation in each call, so it takes larger batches.
        batch_size = EMBEDDINGS_PER_CALL if has_embeddings else 4 * self._shared.batch_size
        return Predictor(
            read_inputs=self.read_inputs,
            encode=self.encode,
            classify=_adapt_to_numpy(classify),
            graph=ClassifierGraph(classify_inputs, self._shared.frozen_backbone),
            is_calibrated=head.temperature_key in self.metadata.temperatures,
            queries_per_call=batch_size if head.can_stream else None,
        )

    def _fit_head(self, head: HeadSpec, features: SupportFeatures) -> _ProbabilitiesFunction:
        support, labels, _ = features
        compute_logits: LogitsFunction
        if head.is_prefitted:
            compute_logits = PREFITTED_HEADS[head.name](features)
        elif (
            head.inference == InferenceMode.INDUCTIVE
            and head.name in PROTOTYPE_FITTERS
            and features.exceeds_matrix_limit(len(support))
        ):
            compute_logits = PROTOTYPE_FITTERS[head.name](tf.constant(support), tf.constant(labels))
        elif head.signature:
            return self._bind_signature(head.signature, head.inference, features)
        else:
            return self._bind_training_free_head(head.name, features)
        temperature = Temperature(*self.metadata.temperatures.get(head.temperature_key, ()))
        divisor = temperature.evaluate(len(labels) / features.num_classes)
        return lambda query: tf.nn.softmax(compute_logits(query) / divisor)

    def _bind_signature(
        self, signature: str, inference: InferenceMode, features: SupportFeatures
    ) -> _ProbabilitiesFunction:
        kind = "embeddings" if self.heads.has_embeddings else self._shared.input_name
        support, labels, unlabeled = features

        def compute_probabilities(query: tf.Tensor) -> tf.Tensor:
            inputs = {"support": support, "query": query}
            if inference == InferenceMode.SEMI_SUPERVISED:
                inputs["unlabeled"] = unlabeled if len(unlabeled) else query
            elif len(unlabeled):
                inputs["query"] = tf.concat([query, unlabeled], 0)
            arguments = {f"{role}_{kind}": value for role, value in inputs.items()}
            outputs = self._signatures[signature](support_labels=labels, **arguments)
            return outputs["probabilities"][: tf.shape(query)[0]]

        return compute_probabilities

    def _bind_training_free_head(
        self, name: str, features: SupportFeatures
    ) -> _ProbabilitiesFunction:
        head = calibrate_head(TRAINING_FREE_HEADS[name], self.metadata.temperatures)
        support, labels, _ = features

        @tf.function(input_signature=[tf.TensorSpec([None, support.shape[1]])], autograph=False)
        def compute_probabilities(query: tf.Tensor) -> tf.Tensor:
            one_hot = tf.one_hot(labels[None], features.num_classes)
            task = Task(tf.constant(support[None]), one_hot, query[None])
            return head.compute_probabilities(task)[0]

        return compute_probabilities


def _adapt_to_numpy(classify: ClassifyFunction[tf.Tensor]) -> ClassifyFunction[np.ndarray]:
    @disable_tensor_float()
    def classify_array(inputs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        probabilities, in_distribution = classify(tf.constant(inputs))
        return probabilities.numpy(), in_distribution.numpy()

    return classify_array


def _load_saved_model(directory: Path) -> Any:
    try:
        if glob.escape(str(directory)) == str(directory):
            return tf.saved_model.load(str(directory))
        # TensorFlow takes the path of the variables for a glob pattern.
        with tempfile.TemporaryDirectory() as temp_directory:
            link = Path(temp_directory, "model")
            link.symlink_to(directory.resolve(), target_is_directory=True)
            return tf.saved_model.load(str(link))
    except Exception as error:  # Each damaged file raises another type.
        raise UserError(f"The model in {directory} is damaged: {error}") from error
