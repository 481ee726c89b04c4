"""Converts between variables, named arrays and checkpoint files."""

from collections.abc import Mapping
from pathlib import Path

import keras
import numpy as np

from plml_tf.distribute.worker_group import WorkerGroup
from plml_tf.utils import files

Arrays = dict[str, np.ndarray]


def save_checkpoint(path: Path, arrays: Arrays, worker_group: WorkerGroup) -> None:
    """Writes `arrays` to `path` atomically, on the chief."""
    worker_group.run_on_chief(lambda: files.write_arrays(path, arrays))


def load_checkpoint(path: Path, worker_group: WorkerGroup) -> Arrays:
    """Returns the arrays in the chief's `path`, or an empty dict if it does not exist."""
    return worker_group.run_on_chief(lambda: files.read_arrays(path) if path.exists() else {})


def read_variables(variables: Mapping[str, keras.Variable]) -> Arrays:
    return {name: variable.numpy() for name, variable in variables.items()}


def assign_variables(
    variables: Mapping[str, keras.Variable], arrays: Mapping[str, np.ndarray]
) -> None:
    for name, variable in variables.items():
        variable.assign(arrays[name])


def add_prefix(prefix: str, values: Mapping[str, object]) -> dict:
    return {f"{prefix}/{name}": value for name, value in values.items()}


def select_by_prefix(prefix: str, arrays: Arrays) -> Arrays:
    """Returns the arrays whose names start with `prefix`, with the prefix removed."""
    start = f"{prefix}/"
    return {
        name.removeprefix(start): array for name, array in arrays.items() if name.startswith(start)
    }
