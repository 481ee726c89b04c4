"""The runs that a grid's cells need: their work directories, flags and completion state."""

import dataclasses
import functools
import hashlib
import urllib.parse
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from plml_tf.data.benchmarks import BENCHMARKS
from plml_tf.errors import UserError
from plml_tf.settings.command_line import apply_overrides
from plml_tf.settings.recipes import load_config
from plml_tf.settings.validation import validate_config
from plml_tf.sweeps.grid import Accuracy, Cell, System
from plml_tf.utils import files


@dataclasses.dataclass(frozen=True)
class Run:
    """One invocation of `plml_tf.main`. `flags` have the form --config.NAME=VALUE."""

    workdir: Path
    recipe: str
    flags: tuple[str, ...]
    pretraining_run: Run | None

    def get_arguments(self) -> list[str]:
        return [f"--config={self.recipe}", f"--workdir={self.workdir}", *self.flags]

    def get_config(self) -> ConfigDict:
        return _load_config_with_flags(self.recipe, self.flags)

    def read_results(self) -> dict[str, Any] | None:
        """Returns results.json, or None if it is missing or has other `eval` settings."""
        path = self.workdir / "results.json"
        if not path.exists():
            return None
        results = files.read_json(path)
        for name, value in self.get_config().eval.items():
            # A tuple setting only adds rows to the results.
            if not isinstance(value, tuple) and results["eval"].get(name) != value:
                return None
        return results


@dataclasses.dataclass(frozen=True)
class Sweep:
    """Maps cells to runs.

    A work directory's name identifies its training, so tables with the same `root` share runs.

    Attributes:
        data_paths: `data.path` by benchmark, where the user has given one.
        overrides: Flags for every run.
        config_path: A config file that replaces the systems' recipes.
    """

    root: Path
    quick: bool
    seeds: list[int]
    data_paths: dict[str, str]
    overrides: list[str]
    config_path: Path | None = None

    def read_accuracies(self, cell: Cell) -> list[Accuracy]:
        """Returns the accuracy of `cell` for each seed that has finished."""
        accuracies = (_read_accuracy(cell, run) for run in self._list_runs(cell))
        return [accuracy for accuracy in accuracies if accuracy]

    def is_unsupported(self, cell: Cell) -> bool:
        """Returns whether a finished run lacks the accuracy of the optional `cell`."""
        runs = self._list_runs(cell)
        return any(not (_is_pending(cell, run) or _read_accuracy(cell, run)) for run in runs)

    def list_pending_runs(self, cells: list[Cell]) -> list[list[Run]]:
        """Returns the validated unfinished runs, in batches that depend only on earlier batches."""
        runs = [run for cell in cells for run in self._list_runs(cell) if _is_pending(cell, run)]
        pretraining_runs = [
            run.pretraining_run
            for run in runs
            if run.pretraining_run and not run.pretraining_run.read_results()
        ]
        independent = {
            run.workdir: run for run in pretraining_runs + runs if not run.pretraining_run
        }
        dependent = {run.workdir: run for run in runs if run.pretraining_run}
        for run in (independent | dependent).values():
            _validate_run(run)
        return [list(batch.values()) for batch in (independent, dependent) if batch]

    def _list_runs(self, cell: Cell) -> list[Run]:
        if cell.system is None:
            return []
        return [self._create_run(cell, cell.system, seed) for seed in self.seeds]

    def _create_run(self, cell: Cell, system: System, seed: int) -> Run:
        settings: dict[str, Any] = {"seed": seed, "data.split_seed": seed}
        settings |= {"data.labels_per_class": cell.labels, "backbone.name": cell.backbone}
        settings |= system.settings | system.eval_settings
        if cell.benchmark in self.data_paths:
            settings["data.path"] = self.data_paths[cell.benchmark]
        pretraining_run = None
        if pretraining_system := system.get_pretraining_system():
            pretraining_run = self._create_run(cell, pretraining_system, seed)
            settings["pretrained_from"] = pretraining_run.workdir
        flags = [f"--config.{name}={value}" for name, value in settings.items()]

        options = list_options(cell.benchmark, self.quick)
        recipe = f"{self.config_path or system.recipe}:{','.join(options)}"
        backbone_name = urllib.parse.quote(cell.backbone, safe="")  # A preset's has slashes.
        name = f"{backbone_name}-{cell.labels or 'all'}labels-{system.name}-seed{seed}"
        workdir = self.root / self._get_group_name(options) / name
        return Run(workdir, recipe, (*flags, *self.overrides), pretraining_run)

    def _get_group_name(self, options: list[str]) -> str:
        """Returns the parent directory's name, with a hash of the overrides and the config file."""
        hashed = sorted(flag for flag in self.overrides if not flag.startswith("--config.eval."))
        if self.config_path:
            options = [*options, self.config_path.stem]
            hashed.append(self.config_path.read_text(encoding="utf-8"))
        if "" in self.data_paths:  # Without a benchmark, only the path identifies the dataset.
            hashed.append(self.data_paths[""])
        if not hashed:
            return "-".join(options)
        return "-".join([*options, hashlib.sha256(ascii(hashed).encode()).hexdigest()[:8]])


def list_options(benchmark: str | None, quick: bool) -> list[str]:
    """Returns the options that follow the colon in `--config`."""
    options = [benchmark] if benchmark else []
    return [*options, "quick"] if quick else options


def _read_accuracy(cell: Cell, run: Run) -> Accuracy | None:
    results = run.read_results()
    return cell.read_accuracy(results) if results else None


def _is_pending(cell: Cell, run: Run) -> bool:
    if cell.is_optional:
        results, shot_counts = run.read_results(), run.get_config().eval.shots
        return results is None or not set(shot_counts) <= set(results["eval"]["shots"])
    return _read_accuracy(cell, run) is None


def _validate_run(run: Run) -> None:
    config = run.get_config()
    if (name := config.data.benchmark) and not config.data.path:
        raise UserError(f"Give --data={name}=DIR. {BENCHMARKS[name].format_instructions()}")
    validate_config(config)


@functools.cache  # Several cells read each run.
def _load_config_with_flags(recipe: str, flags: tuple[str, ...]) -> ConfigDict:
    config = load_config(recipe)
    apply_overrides(config, ["", *flags])
    return config
