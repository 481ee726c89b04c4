"""Selects a run's devices, distribution strategy, precision and compiler."""

import contextlib
import dataclasses
import functools
import logging
from collections.abc import Iterator

import tensorflow as tf

from plml_tf.distribute import cluster, watchdog
from plml_tf.distribute.worker_group import WorkerGroup, get_worker_group
from plml_tf.errors import UserError
from plml_tf.utils import hardware

_CONNECTION_ERRORS = (
    tf.errors.AbortedError,
    tf.errors.CancelledError,
    tf.errors.DeadlineExceededError,
    tf.errors.UnavailableError,
)


@dataclasses.dataclass(frozen=True)
class DeviceConfig:
    """The devices that training runs on, and how it uses them.

    Attributes:
        dtype: The compute dtype of the convolutions.
        input_on_device: Whether the step gathers and augments its own images.
    """

    strategy: tf.distribute.Strategy
    dtype: tf.DType = tf.float32
    use_xla: bool = False
    input_on_device: bool = False

    def describe(self) -> str:
        """Returns a one-line summary for the log."""
        device_type = "GPU" if hardware.has_gpu() else "CPU"
        compiler = ", compiled by XLA" if self.use_xla else ""
        num_workers = self.worker_group.num_workers
        workers = f" in {num_workers} workers" if num_workers > 1 else ""
        return f"Devices: {self.num_replicas} {device_type}{workers}, {self.dtype.name}{compiler}."

    @property
    def worker_group(self) -> WorkerGroup:
        return get_worker_group(self.strategy)

    @property
    def num_replicas(self) -> int:
        return self.strategy.num_replicas_in_sync

    @property
    def compiles_step(self) -> bool:
        """Whether a whole step is one XLA program, which cannot span several replicas."""
        return self.use_xla and self.num_replicas == 1

    @property
    def compiles_replicas(self) -> bool:
        """Whether XLA compiles only the parts of a step without cross-replica communication."""
        return self.use_xla and self.num_replicas > 1


@contextlib.contextmanager
def configure_devices(
    strategy: tf.distribute.Strategy | None = None,
    *,
    distribute: str,
    worker_timeout: int,
    precision: str,
    jit_compile: str,
    input_pipeline: str,
    deterministic: bool,
) -> Iterator[DeviceConfig]:
    """Yields the devices of one run: those of `strategy`, or those that `distribute` selects.

    The keyword arguments are the settings of the same names.
    """
    if deterministic:
        tf.config.experimental.enable_op_determinism()
        # TensorFlow has no deterministic XLA kernel for the gradient of max pooling.
        jit_compile = "off"
    try:
        with (
            hardware.disable_tensor_float(),
            hardware.set_jit_compile(jit_compile),
            _enter_distribution_scope(distribute, worker_timeout, strategy) as strategy,
        ):
            yield create_device_config(precision, strategy, input_pipeline)
    except tf.errors.ResourceExhaustedError as error:
        cause = error.message.strip().splitlines()[-1]
        raise UserError(f"Out of memory or disk space: {cause}") from error


@contextlib.contextmanager
def _enter_distribution_scope(
    distribute: str, worker_timeout: int, strategy: tf.distribute.Strategy | None = None
) -> Iterator[tf.distribute.Strategy]:
    """Yields `strategy`, or the one that `distribute` selects, after joining any cluster."""
    resolver = cluster.select_cluster(distribute) if strategy is None else None
    with contextlib.ExitStack() as stack:
        try:
            if resolver:
                cluster.restrict_to_peers(resolver)
                stack.enter_context(cluster.start_watchdog(resolver, worker_timeout))
                strategy = _get_multi_worker_strategy()
            elif strategy is None:
                gpus = () if distribute == "off" else hardware.list_gpu_names()
                is_mirrored = len(gpus) > 1
                strategy = (
                    _get_mirrored_strategy(gpus) if is_mirrored else tf.distribute.get_strategy()
                )
            if get_worker_group(strategy).rank:  # Only the chief logs.
                logger = logging.getLogger("plml_tf")
                stack.callback(logger.setLevel, logger.level)
                logger.setLevel(logging.ERROR)
            yield strategy
        except _CONNECTION_ERRORS as error:
            if resolver is None:
                raise
            message = f"The connection to another worker was lost. {watchdog.RESUME_HINT}"
            raise UserError(message) from error


# The collective keys of two strategies in one process collide, so each is created once.
@functools.cache
def _get_mirrored_strategy(devices: tuple[str, ...]) -> tf.distribute.Strategy:
    return tf.distribute.MirroredStrategy(list(devices))


@functools.cache
def _get_multi_worker_strategy() -> tf.distribute.Strategy:
    return tf.distribute.MultiWorkerMirroredStrategy(cluster.find_cluster())


def create_device_config(
    precision: str, strategy: tf.distribute.Strategy | None = None, input_pipeline: str = "auto"
) -> DeviceConfig:
    """Resolves the `auto` settings. Without a `strategy`, uses the first GPU or else the CPU."""
    strategy = strategy or tf.distribute.get_strategy()
    if precision == "auto":
        needs_float32 = get_worker_group(strategy).reduce_any(not hardware.supports_bfloat16())
        precision = "float32" if needs_float32 else "bfloat16"
    use_xla = hardware.should_compile()
    # Without XLA, a GPU has no kernel that gathers uint8 images.
    prefers_device = hardware.has_gpu() and use_xla
    input_on_device = prefers_device if input_pipeline == "auto" else input_pipeline == "device"
    return DeviceConfig(strategy, tf.as_dtype(precision), use_xla, input_on_device)
