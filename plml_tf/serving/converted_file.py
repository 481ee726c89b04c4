"""Writes a fitted classifier as a LiteRT or ONNX file, after testing the file in its runtime."""

import logging
from collections.abc import Callable
from pathlib import Path

import numpy as np
import tensorflow as tf

from plml_tf.data.geometry import ResizeSpec
from plml_tf.embedding.graph_freezing import GraphFunction
from plml_tf.embedding.onnx_conversion import convert_to_onnx
from plml_tf.embedding.onnx_runtime import create_onnx_session
from plml_tf.errors import UserError
from plml_tf.serving.fitted_signatures import ClassifierGraph
from plml_tf.serving.litert_conversion import SIGNATURE_NAME, convert_to_litert
from plml_tf.serving.preprocessing import IMAGES_SPEC, compute_views
from plml_tf.serving.save_path import check_labels_file, format_labels, get_labels_path
from plml_tf.utils.hardware import disable_tensor_float
from plml_tf.utils.outputs import OverwritePolicy, write_output

# Limits on the mean total variation distance between the file's probabilities and TensorFlow's.
_MAX_FLOAT32_DISTANCE, _MAX_INT8_DISTANCE = 0.01, 0.15
_TEST_BATCH_SIZE = 4
_CONVERTERS = {".tflite": convert_to_litert, ".onnx": convert_to_onnx}
# A converter's message may contain the whole graph.
_MAX_ERROR_LENGTH = 1000

# Maps uint8 images `[n, height, width, 3]` to probabilities `[n, classes]`.
type _Runner = Callable[[np.ndarray], np.ndarray]

_log = logging.getLogger(__name__)


def write_converted_file(
    graph: ClassifierGraph,
    resize_spec: ResizeSpec,
    class_names: list[str],
    path: Path,
    policy: OverwritePolicy,
    quantize: bool,
) -> None:
    """Writes `path`, in the format of its suffix, and its labels file. An error changes neither."""

    def classify(images: tf.Tensor) -> dict[str, tf.Tensor]:
        return {"probabilities": graph.classify_views(compute_views(images, resize_spec))[0]}

    check_labels_file(path, class_names, policy)
    suffix = path.suffix.lower()
    _log.info("Converting the classifier to %s.", path)
    try:
        content = _CONVERTERS[suffix](classify, IMAGES_SPEC, quantize)
        distance = _measure_distance(load_runner(suffix, content), classify, resize_spec.size)
    except Exception as error:  # Converters and runtimes have no common exception type.
        cause = str(error).strip()[:_MAX_ERROR_LENGTH]
        raise UserError(f"Cannot convert this model to {path}: {cause}") from error
    max_distance = _MAX_INT8_DISTANCE if quantize else _MAX_FLOAT32_DISTANCE
    if not distance <= max_distance:  # It may be NaN.
        remedy = "without --quantize" if quantize else "as a SavedModel"
        raise UserError(
            f"{path} was not written: on test images, its probabilities differ from the model's by "
            f"{distance:.3f}, above the limit of {max_distance}. Save it {remedy}."
        )
    with (
        write_output(get_labels_path(path), policy) as temp_labels_path,
        write_output(path, policy) as temp_path,
    ):
        temp_labels_path.write_bytes(format_labels(class_names))
        temp_path.write_bytes(content)
    _log.info("Wrote %s (%.1f MB) and %s.", path, len(content) / 1e6, get_labels_path(path))


def load_runner(suffix: str, content: bytes) -> _Runner:
    """Loads the `content` of a .tflite or .onnx file into its runtime."""
    if suffix == ".onnx":
        session = create_onnx_session(content)
        return lambda images: session.run(["probabilities"], {"images": images})[0]
    from ai_edge_litert.interpreter import Interpreter

    signature = Interpreter(model_content=content).get_signature_runner(SIGNATURE_NAME)
    return lambda images: signature(images=images)["probabilities"]


@disable_tensor_float()
def _measure_distance(run: _Runner, classify: GraphFunction, size: int) -> float:
    """Returns the mean total variation distance on smooth random images, square and not."""
    rng, distances = np.random.default_rng(0), []
    for shape in ([size, size], [2 * size, 3 * size]):
        colors = rng.uniform(0, 255, (_TEST_BATCH_SIZE, 4, 4, 3))
        images = tf.cast(tf.image.resize(colors, shape), tf.uint8).numpy()
        errors = run(images) - classify(images)["probabilities"].numpy()
        distances.append(np.abs(errors).sum(1) / 2)
    return float(np.mean(distances))
