"""The device input pipeline: the host sends indices, and the step gathers and augments images."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from plml_tf.distribute.strategy import DeviceConfig
from plml_tf.training.host_input import StepGroup, derive_step_keys, iterate_batches
from plml_tf.training.method import Batch, Method, Metrics
from plml_tf.training.train_step import TrainStep, compute_shard_size

# Fits miniImageNet, and leaves most of an 8 GB GPU for the activations.
_MAX_RESIDENT_BYTES = 2**31
# Two groups of streamed pixels are in memory at once.
_MAX_STREAMED_STEPS = 5


class StepInputs(NamedTuple):
    """What the host sends to one replica. For a group, each array has a leading axis of steps.

    Attributes:
        batch: The replica's shard of `Method.sample_indices`. Its image fields hold indices of
            the resident images or, if there are none, the pixels.
        keys: int32 `[2, 2]`, for the views and the loss.
    """

    batch: dict[str, Any]
    keys: Any


class DeviceInput:
    """Runs many steps per call, with the training images resident on each device if they fit.

    Attributes:
        resident_images: Per replica, `[n, size, size, 3]`; None if the images are streamed.
        step: (resident images, `StepInputs` of one step, learning rate) -> metrics.
    """

    def __init__(
        self, method: Method, stage: str, train_step: TrainStep, device_config: DeviceConfig
    ) -> None:
        self._method, self._stage, self._train_step, self._device_config = (
            method,
            stage,
            train_step,
            device_config,
        )
        self._replica_devices = device_config.worker_group.replica_devices

        data, pixels = method.data, method.data.labeled.pixels
        other_indices = (
            data.unlabeled.store_indices if method.reads_unlabeled else data.labeled.store_indices
        )
        store_indices = np.union1d(data.labeled.store_indices, other_indices)
        image_bytes = math.prod(pixels.shape[1:]) * pixels.dtype.itemsize
        self.resident_images, self._resident_indices = None, None
        if len(store_indices) * image_bytes <= _MAX_RESIDENT_BYTES:
            self._resident_indices = np.full(len(pixels), -1, np.int32)
            self._resident_indices[store_indices] = np.arange(len(store_indices))
            images = np.asarray(pixels[store_indices])
            self.resident_images = self._distribute_arrays(lambda replica_id: images)

        self.step: Callable[..., Metrics] = self._run_step
        if device_config.compiles_step:
            self.step = tf.function(self._run_step, jit_compile=True, autograph=False)
        # As a partial, it does not count toward the retracing warning of other stages' loops.
        self._loop = tf.function(functools.partial(self._run_steps), autograph=False)

    def feed_steps(self, steps: range, periods: Sequence[int]) -> Iterator[StepGroup]:
        """Yields groups that end at each multiple of the nonzero `periods` and at each phase."""
        phase_starts = set(self._method.phase_starts())
        bounds = {steps.start, steps.stop, *(step for step in phase_starts if step in steps)}
        periods = [period for period in periods if period]
        if self.resident_images is None:
            periods.append(_MAX_STREAMED_STEPS)
        for period in periods:
            bounds.update(range(math.ceil(steps.start / period) * period, steps.stop, period))
        with ThreadPoolExecutor(1) as executor:
            sample = functools.partial(self.sample_inputs, length=min(periods))
            groups = list(itertools.starmap(range, itertools.pairwise(sorted(bounds))))
            prefetched: Future[dict[int, StepInputs]] | None = None
            for index, group in enumerate(groups):
                inputs = prefetched.result() if prefetched else sample(group)
                # A new phase samples from the state that `before_phase` has yet to set.
                can_prefetch = group.stop < steps.stop and group.stop not in phase_starts
                prefetched = executor.submit(sample, groups[index + 1]) if can_prefetch else None
                yield StepGroup(group, functools.partial(self._run_group, inputs), self._get_views)

    def sample_inputs(self, steps: range, length: int) -> dict[int, StepInputs]:
        """Returns the NumPy inputs of `steps` for each of this worker's replica IDs.

        They are repeated up to `length` steps, so that all groups of a phase share one trace.
        """
        method, num_replicas = self._method, self._device_config.num_replicas
        batches = [method.sample_indices(step) for step in steps]
        batches = list(itertools.islice(itertools.cycle(batches), length))
        keys = [derive_step_keys(method.seed, self._stage, step) for step in steps]
        inputs = {
            replica_id: StepInputs({}, np.resize(keys, (length, 2, 2)))
            for replica_id in self._replica_devices
        }
        for name in batches[0]:
            global_batch = np.stack([batch[name] for batch in batches])
            compute_shard_size(name, global_batch.shape[1], num_replicas)
            for replica_id, replica_inputs in inputs.items():
                shard = global_batch[:, replica_id::num_replicas]
                is_image = name in method.image_fields
                replica_inputs.batch[name] = self._encode_images(shard) if is_image else shard
        return inputs

    def _encode_images(self, store_indices: np.ndarray) -> np.ndarray:
        if self._resident_indices is None:
            return np.asarray(self._method.data.labeled.pixels[store_indices])
        indices = self._resident_indices[store_indices]
        if indices.min(initial=0) < 0:  # XLA would clamp the index and gather another image.
            raise IndexError("A method that samples data.unlabeled must set reads_unlabeled=True.")
        return indices

    def _distribute_arrays(self, get_arrays: Callable[[int], Any]) -> Any:
        """Copies `get_arrays(replica_id)` to the device of each local replica."""

        def upload_arrays(context: tf.distribute.experimental.ValueContext) -> Any:
            replica_id = context.replica_id_in_sync_group
            with tf.device(self._replica_devices[replica_id]):
                return tf.nest.map_structure(tf.identity, get_arrays(replica_id))

        return self._device_config.strategy.experimental_distribute_values_from_function(
            upload_arrays
        )

    def _get_views(self, step: int) -> Batch:
        return next(iterate_batches(self._method, self._stage, step, step + 1))[0]

    def _run_group(self, inputs: dict[int, StepInputs], learning_rates: Sequence[float]) -> Metrics:
        length = len(next(iter(inputs.values())).keys)
        return self._loop(
            self.resident_images,
            self._distribute_arrays(inputs.__getitem__),
            tf.constant(np.resize(learning_rates, length), tf.float32),
            tf.constant(len(learning_rates)),
        )

    def _run_steps(
        self, images: Any, inputs: StepInputs, learning_rates: tf.Tensor, num_steps: tf.Tensor
    ) -> Metrics:
        """Returns each metric as `[num_steps]`."""
        names: list[str] = []

        def run_step(index: tf.Tensor, table: tf.TensorArray) -> tuple[tf.Tensor, tf.TensorArray]:
            def select_step(inputs: StepInputs) -> StepInputs:
                return tf.nest.map_structure(lambda values: values[index], inputs)

            step_inputs = self._device_config.strategy.run(select_step, (inputs,))
            metrics = self.step(images, step_inputs, learning_rates[index])
            names[:] = metrics
            row = tf.stack([tf.cast(value, tf.float32) for value in metrics.values()])
            return index + 1, table.write(index, row)

        _, table = tf.while_loop(
            lambda index, _: index < num_steps,
            run_step,
            (0, tf.TensorArray(tf.float32, num_steps)),
            parallel_iterations=1,
        )
        return dict(zip(names, tf.unstack(table.stack(), len(names), axis=1), strict=True))

    def _run_step(self, images: Any, inputs: StepInputs, learning_rate: tf.Tensor) -> Metrics:
        def load_shard(images: tf.Tensor | None, inputs: StepInputs) -> tuple[Batch, tf.Tensor]:
            create_views = self._create_views
            if self._device_config.compiles_replicas:
                # Traced anew for each replica, whose ID selects the random draws.
                create_views = tf.function(create_views, jit_compile=True, autograph=False)
            return create_views(images, inputs), inputs.keys[1]

        return self._train_step.apply_update(load_shard, (images, inputs), learning_rate)

    def _create_views(self, images: tf.Tensor | None, inputs: StepInputs) -> Batch:
        fields = () if images is None else self._method.image_fields
        batch = {
            name: tf.gather(images, values) if name in fields else values
            for name, values in inputs.batch.items()
        }
        return self._method.create_views(batch, inputs.keys[0])
