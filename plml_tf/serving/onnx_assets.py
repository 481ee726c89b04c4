"""The ONNX models in an export, with which `predict` runs without TensorFlow.

`backbone` is a frozen backbone in int8. `classifier` maps its features to the export's classes.
"""

import shutil
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from plml_tf.data.array_cache import compute_hash
from plml_tf.embedding.encoders import create_onnx_encoder
from plml_tf.embedding.onnx_runtime import create_onnx_session, is_onnx_installed
from plml_tf.errors import UserError
from plml_tf.serving.embedding import FeatureReader
from plml_tf.serving.metadata import ExportMetadata
from plml_tf.serving.predictor import EMBEDDINGS_PER_CALL, Predictor

BACKBONE, CLASSIFIER = "backbone", "classifier"


def write_onnx_models(directory: Path, models: Mapping[str, bytes]) -> dict[str, str]:
    """Adds `models` to the export in `directory`, and returns `ExportMetadata.onnx_digests`."""
    for name, model in models.items():
        path = _get_model_path(directory, name)
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(model)
    return {name: compute_hash(model).hex() for name, model in models.items()}


def read_onnx_model(directory: Path, metadata: ExportMetadata, name: str) -> bytes | None:
    """Returns the model `name`, or None if the export was written without it."""
    if name not in metadata.onnx_digests:
        return None
    path = _get_model_path(directory, name)
    model = path.read_bytes() if path.exists() else b""
    if compute_hash(model).hex() != metadata.onnx_digests[name]:
        raise UserError(f"The model in {directory} is damaged: {path} is missing or was changed.")
    return model


def can_predict_without_tensorflow(metadata: ExportMetadata) -> bool:
    """With NVIDIA's driver there may be a GPU, which only TensorFlow can detect and use."""
    has_models = metadata.onnx_digests.keys() >= {BACKBONE, CLASSIFIER}
    return has_models and is_onnx_installed() and not shutil.which("nvidia-smi")


def load_onnx_predictor(directory: Path, metadata: ExportMetadata) -> Predictor:
    """Returns the predictor of the export's classes, if `can_predict_without_tensorflow`."""
    backbone, classifier = (read_onnx_model(directory, metadata, n) for n in (BACKBONE, CLASSIFIER))
    assert backbone is not None
    assert classifier is not None
    session = create_onnx_session(classifier, num_threads=1)

    def classify(features: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return tuple(session.run(["probabilities", "familiar"], {"features": features}))

    return Predictor(
        read_inputs=FeatureReader(create_onnx_encoder(backbone, metadata.feature_width)),
        encode=np.asarray,
        classify=classify,
        graph=None,
        is_calibrated=metadata.classes_calibrated,
        queries_per_call=EMBEDDINGS_PER_CALL,
    )


def _get_model_path(directory: Path, name: str) -> Path:
    return directory / "assets.extra" / f"{name}.onnx"
