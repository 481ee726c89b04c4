"""The registry of learning-rate schedules, and their evaluation."""

import functools
import math
from collections.abc import Callable

import numpy as np
import tensorflow as tf
from keras.optimizers import schedules

# Maps a scalar step to its learning rate, as a Keras `LearningRateSchedule` does.
type Schedule = Callable[[tf.Tensor], tf.Tensor | float]

# The schedule of the PLML paper's supervised stages.
PLATEAU_DEFAULTS = {"schedule": "plateau", "validate_every": 100}

_BLOCK_SIZE = 1000


def _create_constant(learning_rate: float, num_steps: int) -> Schedule:
    return lambda step: learning_rate


def _create_partial_cosine(learning_rate: float, num_steps: int) -> Schedule:
    """Returns FixMatch's schedule, which ends at a fifth of `learning_rate`."""
    return lambda step: (
        tf.cos(7 * math.pi * tf.cast(step, tf.float64) / (16 * num_steps)) * learning_rate
    )


def _create_tenths(learning_rate: float, num_steps: int) -> Schedule:
    """Returns GP-MAML's schedule, which divides by 10 at steps 10,000 and 20,000."""
    values = [learning_rate * 0.1**drops for drops in range(3)]
    return schedules.PiecewiseConstantDecay([9_999, 19_999], values)


def _create_halves(learning_rate: float, num_steps: int, period: int) -> Schedule:
    return schedules.ExponentialDecay(learning_rate, period, 0.5, staircase=True)


# The values of the setting `schedule`: factories of (learning_rate, steps). A config file may add
# its own.
SCHEDULES: dict[str, Callable[[float, int], Schedule]] = {
    "constant": _create_constant,
    "cosine": schedules.CosineDecay,
    "partial_cosine": _create_partial_cosine,
    "plateau": _create_constant,  # `TrainState.get_plateau_factor` scales it.
    "tenths": _create_tenths,
    "halves": functools.partial(_create_halves, period=10_000),  # TPN's.
    "slow_halves": functools.partial(_create_halves, period=25_000),  # SPN's.
}


class LearningRates:
    """Evaluates a schedule in blocks of steps, since an eager call takes over 1 ms per step."""

    def __init__(self, name: str, learning_rate: float, num_steps: int) -> None:
        # In float32, a long cosine schedule would round to 0 before its last step.
        schedule = SCHEDULES[name](np.float64(learning_rate), num_steps)

        def evaluate_step(step: tf.Tensor) -> tf.Tensor:
            value = tf.convert_to_tensor(schedule(step), dtype_hint=tf.float64)
            return tf.cast(value, tf.float64)

        def evaluate_steps(steps: tf.Tensor) -> tf.Tensor:
            with tf.device("CPU"):
                return tf.map_fn(evaluate_step, steps, fn_output_signature=tf.float64)

        function = tf.function(evaluate_steps, autograph=False)
        self._evaluate_steps = function.get_concrete_function(tf.TensorSpec([None], tf.int64))
        self._num_steps = num_steps
        self._block_steps, self._block = range(0), np.empty(0)

    def get_value(self, step: int) -> float:
        """Returns the learning rate of `step`, which counts from 0 and is below `num_steps`."""
        if step not in self._block_steps:
            self._block_steps = range(step, min(step + _BLOCK_SIZE, self._num_steps))
            self._block = self._evaluate_steps(tf.constant(self._block_steps, tf.int64)).numpy()
        return float(self._block[step - self._block_steps.start])
