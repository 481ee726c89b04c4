"""Measures the host's CPU time per step on the device input path, without the compiled call.

    python -m benchmarks.speed.host_work MINI_IMAGENET_DIRECTORY

The real loop runs, with its sampling, uploads, schedule and logging. Only the call that trains is
replaced, by one that returns constant metrics.
"""

import sys
import tempfile
import time
from pathlib import Path

import tensorflow as tf

from benchmarks.commands import format_flags
from benchmarks.gpu.lower import RECIPES, visit_trainers
from plml_tf.training import device_input
from plml_tf.training.metric_logger import MetricLogger
from plml_tf.training.trainer import Trainer

FIRST_STEP, LAST_STEP = 500, 3000

run_trainer, record_metrics = Trainer.run, MetricLogger.record_metrics
run_group = device_input.DeviceInput._run_group


def run_group_without_training(pipeline, inputs, learning_rates):
    if isinstance(loop := pipeline._loop, tf.types.experimental.PolymorphicFunction):

        def replace_loop(*arguments):
            outputs = loop.get_concrete_function(*arguments).structured_outputs
            metrics = {name: tf.ones(len(learning_rates)) for name in outputs}
            pipeline._loop = lambda *_: metrics
            return metrics

        pipeline._loop = replace_loop
    return run_group(pipeline, inputs, learning_rates)


def measure_trainer(trainer):
    cpu_seconds = {}

    def record_time(metric_logger, *arguments):
        record_metrics(metric_logger, *arguments)
        cpu_seconds[trainer._state.step] = time.process_time()

    MetricLogger.record_metrics = record_time
    with tempfile.TemporaryDirectory() as log_directory:
        run_trainer(trainer, Path(log_directory))
    per_step = (cpu_seconds[LAST_STEP] - cpu_seconds[FIRST_STEP]) / (LAST_STEP - FIRST_STEP)
    print(f"{trainer._method.settings.method}: {1000 * per_step:.2f} core-milliseconds per step")


if __name__ == "__main__":
    device_input.DeviceInput._run_group = run_group_without_training
    for name, recipe in RECIPES.items():
        stage = "pretrain" if name == "flexmatch" else "meta"
        settings = {
            "data.path": sys.argv[1],
            "validate_every": 0,
            f"{stage}.steps": LAST_STEP + 100,
        }
        flags = [*recipe, *format_flags(settings)]
        with tempfile.TemporaryDirectory() as workdir:
            visit_trainers(flags, measure_trainer, workdir)
