"""The pipeline of every run: check the settings, split, fit, and write the outputs."""

import copy
import logging
from pathlib import Path
from typing import Any

import tensorflow as tf
from ml_collections import ConfigDict

from plml_tf.distribute.strategy import DeviceConfig, configure_devices
from plml_tf.evaluation.extra_heads import get_extra_heads
from plml_tf.experiment.context import RunContext
from plml_tf.experiment.novel_classes import NovelClassesTask
from plml_tf.experiment.outputs import check_outputs, load_cached_results, write_outputs
from plml_tf.experiment.own_classes import OwnClassesTask
from plml_tf.experiment.task import ExperimentTask
from plml_tf.experiment.workdir import Workdir
from plml_tf.settings.validation import validate_config

TASKS: dict[str, type[ExperimentTask]] = {
    "novel_classes": NovelClassesTask,
    "own_classes": OwnClassesTask,
}

_DEVICE_SETTINGS = (
    *("distribute", "worker_timeout", "precision"),
    *("jit_compile", "input_pipeline", "deterministic"),
)

_log = logging.getLogger(__name__)


def run(
    config: ConfigDict,
    workdir: str | Path,
    strategy: tf.distribute.Strategy | None = None,
    overwrite: bool = False,
) -> dict[str, Any]:
    """Trains, evaluates and exports, or resumes doing so. Returns the content of results.json.

    Args:
        strategy: Replaces the strategy that `config.distribute` selects.
        overwrite: Whether to replace outputs in `workdir` that the user has edited.

    Raises:
        UserError: If the settings or the data are invalid, or the disk or the memory is full.
    """
    validate_config(config)
    device_settings = {name: config[name] for name in _DEVICE_SETTINGS}
    with configure_devices(strategy, **device_settings) as devices:
        task = prepare_task(config, Path(workdir), devices, overwrite)
        context = task.context
        cached_results = load_cached_results(context)
        if not cached_results:
            context.require_divisible_batches()
        with context.workdir.acquire_lock(context.record):
            if cached_results:
                return cached_results
            check_outputs(context)
            _log.info("%s", devices.describe())
            return write_outputs(context, task.fit_model())


def prepare_task(
    config: ConfigDict, directory: Path, devices: DeviceConfig, overwrite: bool = False
) -> ExperimentTask:
    """Opens and splits the data, and resolves a copy of `config`. Writes nothing in `directory`.

    Raises:
        UserError: If the settings do not fit each other or the data.
    """
    workdir = Workdir(directory, overwrite, devices.worker_group)
    config = workdir.inherit_settings(copy.deepcopy(config))
    task_class = TASKS[config.task]
    task_class.check_settings(config)
    get_extra_heads(config.eval.extra_heads)
    return task_class(RunContext(config, workdir, devices))
