"""Trains the stages that `lower.py run` wrote, with JAX's XLA and no TensorFlow.

    python -m benchmarks.gpu.train_lowered DIRECTORY

It writes checkpoints, from which it also resumes. The run's own command with
--workdir=DIRECTORY/workdir then evaluates and exports.
"""

import dataclasses
import re
import sys
import time
import types
from pathlib import Path

import jax
import numpy as np
from jax.extend import backend

from plml_tf.training.train_state import TrainState

CHECKPOINT_EVERY = 1000

jax.config.update("jax_enable_x64", True)  # The optimizer counts in int64.


def get_section(prefix, arrays):
    start = f"{prefix}/"
    return {name.removeprefix(start): arrays[name] for name in arrays if name.startswith(start)}


def add_prefix(prefix, arrays):
    return {f"{prefix}/{name}": array for name, array in arrays.items()}


def load_values(archive):
    """Returns the images and the variables' initial values, on the device."""
    values = get_section("value", archive)
    values["images"] = np.resize(values["images"], archive["images_shape"])
    return jax.device_put(values)


class Program:
    """The compiled module of the section `name` of an archive."""

    def __init__(self, archive, name):
        module = archive[f"{name}/module"].item().decode()
        self._inputs, self._outputs = (
            archive[f"{name}/{n}"].tolist() for n in ("inputs", "outputs")
        )
        indices = re.findall(r"parameter_number = (\d+)", module)
        self._assigned = [self._inputs[int(index)] for index in indices]
        self._executable = backend.get_backend().compile_and_load(
            module, jax.devices()[:1], backend.get_compile_options(1, 1)
        )

    def __call__(self, values, **arguments):
        """Starts a call, updates the variables in `values`, and returns the pending outputs."""
        inputs = values | jax.device_put(arguments)
        results = self._executable.execute([inputs[name] for name in self._inputs])
        values.update(zip(self._assigned, results[len(self._outputs) :], strict=True))
        return dict(zip(self._outputs, results, strict=False))


def get_ema_weights(values):
    """Returns the weights, with the trainable ones replaced by their moving averages, if any."""
    return get_section("weights", values) | get_section("average", values)


def get_scalars(prefix, arrays):
    return {name: array.item() for name, array in get_section(prefix, arrays).items()}


def train_stage(archive, checkpoint_path, initial_weights):
    """Trains as `Trainer.run` does, and returns the initial weights of the next stage."""
    config = types.SimpleNamespace(**get_scalars("config", archive))
    step, series = Program(archive, "step"), get_section("series", archive)
    validate = Program(archive, "validator") if config.validate_every else None
    saved = dict(np.load(checkpoint_path)) if checkpoint_path.exists() else initial_weights
    values, learning_rates = load_values(archive), archive["learning_rates"]
    values |= jax.device_put({name: saved[name] for name in values if name in saved})
    state = TrainState(**get_scalars("progress", saved))
    best_weights, start_time = get_section("best", saved), time.perf_counter()

    def is_finished():
        return state.step == config.steps or not state.get_plateau_factor(config.schedule)

    while not is_finished():
        inputs = {name: array[state.step] for name, array in series.items()}
        learning_rate = learning_rates[state.step] * state.get_plateau_factor(config.schedule)
        metrics = step(values, learning_rate=np.float32(learning_rate), **inputs)
        state.step += 1
        if validate and (state.step % config.validate_every == 0 or state.step == config.steps):
            ema_weights = get_ema_weights(values)
            accuracy = validate(values | add_prefix("weights", ema_weights))["accuracy"]
            if state.record_validation(float(accuracy)):
                best_weights = jax.device_get(ema_weights)
        if state.step % CHECKPOINT_EVERY == 0 or is_finished():
            arrays = {name: value for name, value in values.items() if not name.endswith("images")}
            arrays |= add_prefix("progress", dataclasses.asdict(state))
            np.savez(checkpoint_path, **arrays, **add_prefix("best", best_weights))
            seconds, loss = time.perf_counter() - start_time, float(metrics["loss/total"])
            print(f"{checkpoint_path}: {seconds:.0f} s, loss {loss:.2f}, {state}", flush=True)
    if config.keep_best and best_weights:
        return add_prefix("weights", best_weights)
    return add_prefix("weights", get_ema_weights(values))


if __name__ == "__main__":
    directory, weights = Path(sys.argv[1]), {}
    for stage in ("pretrain", "meta"):
        if (path := directory / f"{stage}.npz").exists():
            checkpoint_path = directory / f"workdir/checkpoints/{stage}-latest.npz"
            weights = train_stage(np.load(path), checkpoint_path, weights)
