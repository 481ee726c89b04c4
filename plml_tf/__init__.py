"""Few-shot image classifiers from a few labels and many unlabeled images."""

import importlib
import os
import sys
import warnings
from typing import Any

# These are imported on first access, because most of them load TensorFlow.
_MODULE_BY_NAME = {
    "FewShotClassifier": "plml_tf.serving.classifier",
    "evaluate_model": "plml_tf.evaluate",
    "suggest_images": "plml_tf.suggest",
}


def _warn_if_too_late_for_onednn() -> None:
    """TensorFlow reads TF_ENABLE_ONEDNN_OPTS once, on import, and cannot enable oneDNN later."""
    # TensorFlow's builds for macOS have no oneDNN.
    if "TF_ENABLE_ONEDNN_OPTS" in os.environ or sys.platform == "darwin":
        return
    port = sys.modules.get("tensorflow.python.util._pywrap_util_port")
    if port and not port.IsMklEnabled():
        warnings.warn(
            "TensorFlow was imported before plml_tf, and has disabled oneDNN: training on this CPU "
            "will take about twice as long. Import plml_tf before tensorflow and keras, or set "
            "the environment variable TF_ENABLE_ONEDNN_OPTS=1, and restart Python.",
            RuntimeWarning,
            skip_file_prefixes=(os.path.dirname(__file__),),
        )


_warn_if_too_late_for_onednn()
# By default TensorFlow disables oneDNN on CPUs without AVX-512.
os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")
# Otherwise oneDNN recreates the primitive of each convolution's gradient at every call.
os.environ.setdefault("TF_MKL_OPTIMIZE_PRIMITIVE_MEMUSE", "0")
# Otherwise the first operation reserves all of a GPU's memory.
os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")
os.environ.setdefault("KERAS_BACKEND", "tensorflow")


def __getattr__(name: str) -> Any:
    if name not in _MODULE_BY_NAME:
        raise AttributeError(f"module 'plml_tf' has no attribute {name!r}")
    return getattr(importlib.import_module(_MODULE_BY_NAME[name]), name)
