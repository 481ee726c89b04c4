"""Measures the latency of common commands, once each, with the images and the model cached.

python -m benchmarks.speed.latency CIFAR100_DIRECTORY [PRESET]
"""

import subprocess
import sys
import tempfile
import time
import timeit
from pathlib import Path

import numpy as np
import tensorflow as tf

# plml_tf.main, patched to exit after its first step, or after printing the export's duration.
INSTRUMENTED_MAIN = """
import os, sys, time
from plml_tf import main
from plml_tf.experiment import outputs
from plml_tf.training.metric_logger import MetricLogger

export_learner = outputs.export_learner

def time_export(*arguments, **keywords):
    start_time = time.perf_counter()
    export_learner(*arguments, **keywords)
    print(time.perf_counter() - start_time, flush=True)
    os._exit(0)

MetricLogger.record_metrics = lambda *_: os._exit(0)
outputs.export_learner = time_export
main.main(sys.argv)
"""
MAIN = ("-m", "plml_tf.main")


def run_python(*arguments):
    """Runs Python in a new process, and returns its standard output."""
    command = [sys.executable, *arguments]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def print_row(title, seconds):
    formatted = f"{seconds:.2g}" if seconds < 10 else f"{seconds:.0f}"
    print(f"| {title} | {formatted} |", flush=True)


def time_python(title, *arguments):
    start_time = time.perf_counter()
    run_python(*arguments)
    print_row(title, time.perf_counter() - start_time)


def measure_training(cifar_directory, temp_directory):
    def create_flags(recipe):
        return [
            f"--config={recipe}:cifar_fs,quick",
            f"--config.data.path={cifar_directory}",
            f"--workdir={temp_directory}/{recipe}",
        ]

    time_python("Importing TensorFlow", "-c", "import os, tensorflow; os._exit(0)")
    time_python("`--help`", *MAIN, "--help")
    for recipe in ("plml", "best", "gp_maml"):
        title = f"`{recipe}`, from the start to the end of its first step"
        time_python(title, "-c", INSTRUMENTED_MAIN, *create_flags(recipe))
    flags = [*create_flags("labels_only"), "--config.eval.episodes=2"]
    flags += ["--config.pretrain.method=none", "--config.meta.method=none"]
    print_row("Exporting Conv4", float(run_python("-c", INSTRUMENTED_MAIN, *flags)))
    run_python(*MAIN, *flags)
    time_python("Repeating a finished run's command", *MAIN, *flags)

    model = tf.saved_model.load(f"{temp_directory}/labels_only/export")
    images = np.zeros((25, 32, 32, 3), np.uint8)
    inputs = {"support_images": images, "query_images": images[:1]}
    inputs["support_labels"] = np.arange(25, dtype=np.int32) % 5
    seconds = timeit.repeat(
        lambda: model.signatures["serving_default"](**inputs), number=1, repeat=21
    )
    print_row("One call of its SavedModel, with 25 support images and a query", np.median(seconds))


def measure_prediction(cifar_directory, temp_directory, preset):
    workdir = f"{temp_directory}/own_images"
    run_python(
        *MAIN, "--config=own_images", f"--config.backbone.name={preset}", f"--workdir={workdir}"
    )
    paths = sorted(cifar_directory.rglob("*.png"))
    for name, subset in (("support", paths[::600][:5]), ("1", paths[:1]), ("10,000", paths[::6])):
        for path in subset:
            link = Path(temp_directory, name, path.relative_to(cifar_directory))
            link.parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(path)
    for name in ("1", "10,000"):
        flags = [f"--model={workdir}/export", f"--support={temp_directory}/support"]
        flags += [f"--query={temp_directory}/{name}", f"--output={temp_directory}/labels.csv"]
        time_python(f"`predict` on {name} with `{preset}`", "-m", "plml_tf.predict", *flags)


def main(cifar_directory, preset="hf://facebook/dinov2-small"):
    print("| Command | Seconds |\n|---|---|")
    with tempfile.TemporaryDirectory() as temp_directory:
        measure_training(Path(cifar_directory).absolute(), temp_directory)
        measure_prediction(Path(cifar_directory).absolute(), temp_directory, preset)


if __name__ == "__main__":
    main(*sys.argv[1:])
