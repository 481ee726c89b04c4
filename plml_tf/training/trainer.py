"""Trains a method from its last checkpoint to its last step."""

import contextlib
import dataclasses
import logging
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from plml_tf.distribute.strategy import DeviceConfig
from plml_tf.training.checkpoints import (
    Arrays,
    add_prefix,
    assign_variables,
    load_checkpoint,
    read_variables,
    save_checkpoint,
    select_by_prefix,
)
from plml_tf.training.device_input import DeviceInput
from plml_tf.training.host_input import StepGroup, feed_host_steps
from plml_tf.training.method import Method
from plml_tf.training.metric_logger import MetricLogger, create_divergence_error
from plml_tf.training.schedules import LearningRates
from plml_tf.training.signals import defer_signals
from plml_tf.training.train_state import TrainState
from plml_tf.training.train_step import TrainStep
from plml_tf.utils import hardware

_LOG_EVERY = 25
_BATCH_SETTINGS = ("batch_size", "unlabeled_ratio", "episodes_per_step", "ways", "shots", "queries")

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class TrainerConfig:
    """The settings of the training loop. docs/settings.md describes each field."""

    steps: int
    learning_rate: float
    optimizer: str = "sgd"
    schedule: str = "cosine"
    weight_decay: float = 0.0
    average_decay: float = 0.0
    keep_best: bool = False
    validate_every: int = 0
    checkpoint_every: int = 0


class Trainer:
    """Trains one stage.

    Args:
        stage: The stage's name, for messages and for deriving its random seeds.
        checkpoint_path: The checkpoint to write, and to resume from if it exists.
        validate: Returns the validation accuracy of the method's current weights.
    """

    def __init__(
        self,
        stage: str,
        method: Method,
        config: TrainerConfig,
        device_config: DeviceConfig,
        checkpoint_path: Path,
        validate: Callable[[], float] | None,
    ) -> None:
        self._stage = stage
        self._method = method
        self._config = config
        self._device_config = device_config
        self._worker_group = device_config.worker_group
        self._checkpoint_path = checkpoint_path
        self._validate = validate
        self._train_step = TrainStep(
            method, device_config, config.weight_decay, config.average_decay, config.optimizer
        )
        self._learning_rates = LearningRates(config.schedule, config.learning_rate, config.steps)
        self._phase_starts = set(method.phase_starts())
        self._state = TrainState()
        self._best_weights: Arrays = {}
        if checkpoint := load_checkpoint(checkpoint_path, self._worker_group):
            self._restore_checkpoint(checkpoint)

    def run(self, log_directory: Path) -> Arrays:
        """Trains, writes TensorBoard events to `log_directory`, and returns the final weights.

        Raises:
            KeyboardInterrupt: After saving a checkpoint, if any worker received SIGINT or SIGTERM.
        """
        config = self._config
        is_chief = self._worker_group.rank == 0
        metric_logger = MetricLogger(
            self._stage, log_directory if is_chief else None, self._state.step, config.steps
        )
        with (
            defer_signals() as signals,
            contextlib.closing(metric_logger),
            hardware.explain_out_of_memory(self._describe_batch()),
        ):
            is_interrupted = self._run_steps(metric_logger, signals)
        if is_interrupted:
            raise KeyboardInterrupt
        if config.keep_best and self._best_weights:
            return self._best_weights
        return self._train_step.read_ema_weights()

    def _run_steps(self, metric_logger: MetricLogger, signals: list[int]) -> bool:
        """Runs the remaining steps, and returns whether a signal interrupted them."""
        config, state = self._config, self._state
        image_log_steps = {0, *self._phase_starts, config.steps - 1}
        for group in self._create_step_groups():
            factor = state.get_plateau_factor(config.schedule)
            if not factor:
                break
            learning_rates = [factor * self._learning_rates.get_value(step) for step in group.steps]
            learning_rate = learning_rates[-1]
            for step in image_log_steps.intersection(group.steps):
                metric_logger.log_images(step, group.get_views(step))
            metric_logger.record_metrics(group.run(learning_rates), len(group.steps))
            state.step = group.steps.stop
            self._finish_step(metric_logger, learning_rate)
            is_interrupted = self._worker_group.reduce_any(bool(signals))
            if is_interrupted or self._is_due(config.checkpoint_every or config.steps):
                metric_logger.flush(state.step, learning_rate)
                self._save_checkpoint()
            if is_interrupted:
                _log.info("\nSaved %s at step %d.", self._stage, state.step)
                return True
        return False

    def _create_step_groups(self) -> Iterator[StepGroup]:
        config, method = self._config, self._method
        steps = range(self._state.step, config.steps)
        if self._device_config.input_on_device and method.supports_device_input:
            pipeline = DeviceInput(method, self._stage, self._train_step, self._device_config)
            periods = (_LOG_EVERY, config.validate_every, config.checkpoint_every)
            return pipeline.feed_steps(steps, periods)
        if self._device_config.input_on_device:
            message = "%s overrides sample, augment, view or augmenter, so it augments on the host."
            _log.info(message, type(method).__name__)
        return feed_host_steps(method, self._stage, self._train_step, steps)

    def _describe_batch(self) -> str:
        section, settings = self._stage.partition("-")[0], self._method.settings
        sizes = [
            f"{section}.{name}={settings[name]}" for name in _BATCH_SETTINGS if name in settings
        ]
        return f"a step with {', '.join(sizes)}. Lower one of these or data.image_size"

    def _is_due(self, period: int) -> bool:
        """Returns whether the step is the last or a multiple of `period`; False for period=0."""
        step = self._state.step
        return period > 0 and (step % period == 0 or step == self._config.steps)

    def _finish_step(self, metric_logger: MetricLogger, learning_rate: float) -> None:
        step, should_validate = self._state.step, self._is_due(self._config.validate_every)
        if self._is_due(_LOG_EVERY) or should_validate or step in self._phase_starts:
            metric_logger.flush(step, learning_rate)
        if self._validate and should_validate:
            metric_logger.log_validation(step, self._run_validation(self._validate))
        if step in self._phase_starts:
            with self._use_ema_weights():
                self._method.before_phase()

    @contextlib.contextmanager
    def _use_ema_weights(self) -> Iterator[Arrays]:
        """Temporarily assigns the EMA weights, and restores the training weights on exit."""
        variables = self._method.get_named_weights()
        training_weights = read_variables(variables)
        ema_weights = self._train_step.read_ema_weights()
        assign_variables(variables, ema_weights)
        yield ema_weights
        assign_variables(variables, training_weights)

    def _run_validation(self, validate: Callable[[], float]) -> float:
        with self._use_ema_weights() as ema_weights:
            accuracy = validate()
        if self._state.record_validation(accuracy):
            self._best_weights = ema_weights
        return accuracy

    def _save_checkpoint(self) -> None:
        arrays = read_variables(self._train_step.get_checkpoint_variables())
        # A finite loss does not imply that the update after it was finite.
        if not all(np.isfinite(array).all() for array in arrays.values()):
            raise create_divergence_error(self._stage, self._state.step)
        arrays |= add_prefix("best", self._best_weights)
        arrays |= add_prefix("progress", dataclasses.asdict(self._state))
        save_checkpoint(self._checkpoint_path, arrays, self._worker_group)

    def _restore_checkpoint(self, arrays: Arrays) -> None:
        assign_variables(self._train_step.get_checkpoint_variables(), arrays)
        self._best_weights = select_by_prefix("best", arrays)
        fields = select_by_prefix("progress", arrays)
        self._state = TrainState(**{name: value.item() for name, value in fields.items()})
        _log.info("Resuming %s after step %d.", self._stage, self._state.step)
