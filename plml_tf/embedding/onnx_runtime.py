"""Runs ONNX models on the CPU, without TensorFlow."""

import importlib.util
from typing import Any


def is_onnx_installed() -> bool:
    """Returns whether the packages of the extra `onnx` are installed, without importing them."""
    return all(map(importlib.util.find_spec, ("onnx", "onnxruntime", "tf2onnx")))


def create_onnx_session(model: bytes, num_threads: int = 0) -> Any:
    """Returns an `onnxruntime.InferenceSession`. With `num_threads=0` it uses every core."""
    import onnxruntime  # It is an extra.

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = num_threads
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
