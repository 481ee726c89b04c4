"""Writes training steps as StableHLO, for a GPU machine that has JAX but no TensorFlow.

    python -m benchmarks.gpu.lower jobs DIRECTORY MINI_IMAGENET_DIRECTORY [PATTERN]
    python -m benchmarks.gpu.lower run DIRECTORY --config=... [more flags of plml_tf.main]

`jobs` writes the steps that compare_peers.py times. `run` writes every stage of a run, for
train_lowered.py. The step is the GPU's default, from image indices to updated weights.
"""

import contextlib
import fnmatch
import itertools
import shutil
import sys
import tempfile
from pathlib import Path
from unittest import mock

from plml_tf import main  # First, since it sets variables that TensorFlow reads on import.

# isort: split
import numpy as np
import tensorflow as tf

from plml_tf.experiment.novel_classes import NovelClassesTask
from plml_tf.heads.head import Task
from plml_tf.training.checkpoints import add_prefix, assign_variables, read_variables
from plml_tf.training.device_input import DeviceInput
from plml_tf.training.trainer import Trainer

JOB_STEPS, VALIDATION_BATCH_SIZE = 25, 200
PERIOD, MAX_VERBATIM_SIZE, COMPARED_SIZE = 4093, 2**16, 1024
RECIPES = {
    "flexmatch": ["--config=plml:mini_imagenet", "--config.meta.method=none"],
    "plml_ep": [
        "--config=plml:mini_imagenet",
        "--config.pretrain.method=none",
        "--config.meta.pseudo_labels=False",
    ],
    "gp_boil": ["--config=gp_maml:mini_imagenet", "--config.meta.method=gp_boil"],
}
# The last is small enough for a CPU to compute the gradient that the GPU's is checked against.
VARIANTS = [("conv4", 84, "bfloat16"), ("resnet12", 84, "bfloat16"), ("conv4", 32, "float32")]


class AllStagesVisited(BaseException):
    """Ends a run before its evaluation."""


def visit_trainers(flags, visit, workdir):
    """Calls `visit` on each stage's trainer, in place of training it."""

    def run_trainer(trainer, log_directory):
        visit(trainer)
        return read_variables(trainer._method.get_named_weights())

    def fit_model(task):
        task.train()
        raise AllStagesVisited

    gpu_path = ["--config.jit_compile=on", "--config.input_pipeline=device"]
    with (
        mock.patch.object(Trainer, "run", run_trainer),
        mock.patch.object(NovelClassesTask, "fit_model", fit_model),
        contextlib.suppress(AllStagesVisited),
    ):
        sys.exit(main.main(["plml_tf.main", *flags, *gpu_path, f"--workdir={workdir}"]))


def lower_function(function, arguments, argument_names, variables):
    """Returns the module, and the names of its inputs and of its outputs, in order."""
    traced = function.get_concrete_function(*arguments)
    names = {id(variable.value.handle): name for name, variable in variables.items()}
    return {
        "module": function.experimental_get_compiler_ir(*arguments)(stage="stablehlo").encode(),
        "inputs": [*argument_names, *(names[id(handle)] for handle in traced.captured_inputs)],
        "outputs": sorted(traced.structured_outputs),
    }


def lower_step(trainer, pipeline, num_steps):
    """Returns the arrays of the step and of `num_steps` inputs, and the first step's arguments."""
    inputs = pipeline.sample_inputs(range(num_steps), num_steps)[0]
    series = add_prefix("batch", dict(sorted(inputs.batch.items()))) | {"keys": inputs.keys}
    first_inputs = tf.nest.map_structure(lambda values: tf.constant(values[0]), inputs)
    arguments = pipeline.resident_images, first_inputs, tf.constant(trainer._config.learning_rate)
    names = ["images", *series, "learning_rate"]
    function = lower_function(
        pipeline.step, arguments, names, trainer._train_step.get_checkpoint_variables()
    )
    arrays = add_prefix("step", function) | add_prefix("series", series)
    return arrays | add_prefix("config", vars(trainer._config)), arguments


def lower_validator(trainer):
    validator, embed = trainer._validate, trainer._method.learner().embed
    if validator._head.reads_pixels or validator._head.inference == "semi_supervised":
        sys.exit("This method's validation cannot be lowered. Add --config.validate_every=0.")
    episodes, images = validator._episodes, validator._images.take(slice(None))
    num_batches = -(-len(images) // VALIDATION_BATCH_SIZE)
    batches = np.resize(images, (num_batches, VALIDATION_BATCH_SIZE, *images.shape[1:]))

    @tf.function(jit_compile=True, autograph=False)
    def validate(batches):
        features = tf.map_fn(embed, batches, fn_output_signature=tf.float32)
        features = tf.reshape(features, [-1, features.shape[-1]])
        support, query = (tf.gather(features, part) for part in (episodes.support, episodes.query))
        task = Task(support, tf.one_hot(episodes.support_labels, validator._ways), query)
        is_correct = tf.argmax(validator._head.logits(task), -1) == episodes.query_labels
        return {"accuracy": 100 * tf.reduce_mean(tf.cast(is_correct, tf.float32))}

    variables = trainer._train_step.get_checkpoint_variables()
    function = lower_function(validate, [tf.constant(batches)], ["validation_images"], variables)
    return add_prefix("validator", function) | {"value/validation_images": batches}


def create_pipeline(trainer):
    return DeviceInput(trainer._method, trainer._stage, trainer._train_step, trainer._device_config)


def make_periodic(array):
    """Repeats a large array's start. A step on it costs the same, and it compresses well."""
    return np.resize(array.flat[:PERIOD], array.shape) if array.size > MAX_VERBATIM_SIZE else array


def write_job(trainer, path):
    variables, pipeline = trainer._train_step.get_checkpoint_variables(), create_pipeline(trainer)
    assign_variables(variables, tf.nest.map_structure(make_periodic, read_variables(variables)))
    images = pipeline.resident_images.numpy()
    # The file holds the first images only, and `train_lowered.load_values` repeats them.
    pipeline.resident_images = tf.constant(np.resize(images[:61], images.shape))
    arrays, arguments = lower_step(trainer, pipeline, JOB_STEPS)
    arrays |= add_prefix("value", read_variables(variables) | {"images": images[:61]})
    arrays["images_shape"] = images.shape
    if trainer._device_config.dtype == tf.float32:
        pipeline.step(*arguments)
        momenta = read_variables(
            {n: v for n, v in variables.items() if v.name.endswith("_momentum")}
        )
        arrays |= {f"on_cpu/{name}": array.flat[:COMPARED_SIZE] for name, array in momenta.items()}
    np.savez_compressed(path, **arrays)


def write_jobs(directory, data_path, pattern="*"):
    Path(directory).mkdir(parents=True, exist_ok=True)
    for (network, size, precision), (name, flags) in itertools.product(VARIANTS, RECIPES.items()):
        path = Path(directory, f"{network}-{size}-{name}-{precision}")
        settings = {"backbone.name": network, "data.image_size": size, "precision": precision}
        settings |= {"data.path": data_path, "validate_every": 0}
        if fnmatch.fnmatch(path.name, pattern):
            flags = [*flags, *(f"--config.{key}={value}" for key, value in settings.items())]
            with tempfile.TemporaryDirectory() as workdir:
                visit_trainers(flags, lambda trainer, path=path: write_job(trainer, path), workdir)


def write_run(directory, *flags):
    def write_stage(trainer):
        method = trainer._method
        if method.settings.get("pseudo_labels") or any(method.phase_starts()):
            sys.exit("Pseudo-labels and phases need TensorFlow, so this run cannot be lowered.")
        pipeline = create_pipeline(trainer)
        arrays, _ = lower_step(trainer, pipeline, trainer._config.steps)
        get_learning_rate = trainer._learning_rates.get_value
        arrays["learning_rates"] = [get_learning_rate(i) for i in range(trainer._config.steps)]
        values = read_variables(trainer._train_step.get_checkpoint_variables())
        values["images"] = pipeline.resident_images
        arrays |= add_prefix("value", values) | {"images_shape": pipeline.resident_images.shape}
        arrays |= lower_validator(trainer) if trainer._validate else {}
        np.savez(Path(directory, trainer._stage), **arrays)

    Path(directory, "workdir/checkpoints").mkdir(parents=True)
    with tempfile.TemporaryDirectory() as workdir:
        visit_trainers(flags, write_stage, workdir)
        shutil.copy(Path(workdir, "config.json"), Path(directory, "workdir"))


if __name__ == "__main__":
    {"jobs": write_jobs, "run": write_run}[sys.argv[1]](*sys.argv[2:])
