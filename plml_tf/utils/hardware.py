"""The one hardware probe, and the process-wide options of the device and the compiler."""

import contextlib
import contextvars
import functools
import re
from collections.abc import Iterator
from pathlib import Path

import tensorflow as tf

from plml_tf.errors import UserError

_JIT_COMPILE = contextvars.ContextVar("jit_compile", default="auto")
_MIN_BFLOAT16_COMPUTE_CAPABILITY = (8, 0)


def has_gpu() -> bool:
    """Returns whether a GPU is visible. Every choice between CPU and GPU defaults calls this."""
    return count_gpus() > 0


def count_gpus() -> int:
    """Returns the number of visible GPUs, without initializing TensorFlow's runtime."""
    return len(_list_visible_gpus())


def list_gpu_names() -> tuple[str, ...]:
    """Returns the names of the logical GPUs. This initializes TensorFlow's runtime."""
    return tuple(gpu.name for gpu in tf.config.list_logical_devices("GPU"))


def supports_bfloat16() -> bool:
    """Returns whether every visible GPU, or without one the CPU, has bfloat16 instructions."""
    if not (gpus := _list_visible_gpus()):
        return "avx512_bf16" in read_cpu_flags()
    details = map(tf.config.experimental.get_device_details, gpus)
    return all(
        entry.get("compute_capability", ()) >= _MIN_BFLOAT16_COMPUTE_CAPABILITY for entry in details
    )


@functools.cache
def read_cpu_flags() -> frozenset[str]:
    """Returns Linux's names of the CPU's features, such as `avx2`. Elsewhere the set is empty."""
    path = Path("/proc/cpuinfo")
    return frozenset(path.read_text().split() if path.exists() else ())


def _list_visible_gpus() -> list[tf.config.PhysicalDevice]:
    return tf.config.get_visible_devices("GPU")


def should_compile() -> bool:
    """Returns whether to use XLA. On a CPU, oneDNN's kernels are faster than XLA's."""
    return has_gpu() if _JIT_COMPILE.get() == "auto" else _JIT_COMPILE.get() == "on"


@contextlib.contextmanager
def set_jit_compile(value: str) -> Iterator[None]:
    """Makes `should_compile` follow `value`: auto, on or off."""
    token = _JIT_COMPILE.set(value)
    try:
        yield
    finally:
        _JIT_COMPILE.reset(token)


def is_compiling() -> bool:
    """Returns whether the function that is being traced will be compiled by XLA."""
    return tf.__internal__.get_enclosing_xla_context() is not None


@contextlib.contextmanager
def disable_tensor_float() -> Iterator[None]:
    """Keeps a GPU from rounding float32 matrix products and convolutions to 10 mantissa bits."""
    was_enabled = tf.config.experimental.tensor_float_32_execution_enabled()
    tf.config.experimental.enable_tensor_float_32_execution(False)
    try:
        yield
    finally:
        tf.config.experimental.enable_tensor_float_32_execution(was_enabled)


@contextlib.contextmanager
def explain_out_of_memory(description: str) -> Iterator[None]:
    """Raises `UserError` for a failed allocation. `description` names the batch and the remedy."""
    try:
        yield
    except tf.errors.ResourceExhaustedError as error:
        # TensorFlow raises the same error for a full disk.
        if not re.search(r"OOM|[Oo]ut of memory", error.message):
            raise
        raise UserError(f"The device ran out of memory in {description}.") from error
