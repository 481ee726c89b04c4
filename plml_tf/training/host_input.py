"""The host input pipeline: tf.data reads, augments and prefetches each step's batch."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from plml_tf.constants import format_step_purposes
from plml_tf.training.method import Batch, Method, Metrics
from plml_tf.training.train_step import TrainStep
from plml_tf.utils import randomness


class StepGroup(NamedTuple):
    """Consecutive steps that run in one call.

    Attributes:
        run: Takes a learning rate for each step, trains, and returns the metrics.
        get_views: Returns the augmented batch of one of the `steps`.
    """

    steps: range
    run: Callable[[Sequence[float]], Metrics]
    get_views: Callable[[int], Batch]


def feed_host_steps(
    method: Method, stage: str, train_step: TrainStep, steps: range
) -> Iterator[StepGroup]:
    """Yields a group of one step for each of `steps`."""

    def create_group(step: int, batch: Batch, key: tf.Tensor) -> StepGroup:
        return StepGroup(
            range(step, step + 1),
            lambda learning_rates: train_step.step(batch, key, tf.constant(learning_rates[0])),
            lambda _: batch,
        )

    batches = iterate_batches(method, stage, steps.start, steps.stop)
    for step, (batch, key) in enumerate(batches, steps.start):
        yield create_group(step, batch, key)


def iterate_batches(
    method: Method, stage: str, start: int, stop: int
) -> Iterator[tuple[Batch, tf.Tensor]]:
    """Yields (augmented batch, key for the loss) for each step in [`start`, `stop`)."""
    bounds = sorted({start, stop, *(step for step in method.phase_starts() if start < step < stop)})
    for phase_start, phase_stop in itertools.pairwise(bounds):
        yield from _create_phase_dataset(method, stage, phase_start, phase_stop)


def derive_step_keys(seed: int, stage: str, step: int) -> list[np.ndarray]:
    """Returns the keys of one step's views and of its loss."""
    return [randomness.derive_seed(seed, purpose, step) for purpose in format_step_purposes(stage)]


def _create_phase_dataset(method: Method, stage: str, start: int, stop: int) -> tf.data.Dataset:
    def read_inputs(step: int) -> tuple[dict[str, np.ndarray], list[np.ndarray]]:
        return dict(method.sample(int(step))), derive_step_keys(method.seed, stage, step)

    def read_flat_inputs(step: int) -> list[np.ndarray]:
        return tf.nest.flatten(read_inputs(step))

    # Names, shapes and dtypes are constant within a phase.
    template = read_inputs(start)

    def prepare_batch(step: tf.Tensor) -> tuple[Batch, tf.Tensor]:
        dtypes = [array.dtype for array in tf.nest.flatten(template)]
        flat_inputs = tf.numpy_function(read_flat_inputs, [step], dtypes, stateful=False)
        batch, (view_key, loss_key) = tf.nest.map_structure(
            lambda tensor, array: tf.ensure_shape(tensor, array.shape),
            tf.nest.pack_sequence_as(template, flat_inputs),
            template,
        )
        return method.augment(batch, view_key), loss_key

    return (
        tf.data.Dataset.range(start, stop)
        .map(tf.autograph.experimental.do_not_convert(prepare_batch), tf.data.AUTOTUNE)
        .prefetch(2)
    )
