"""Runs a table or a figure of either paper, or your own config file, and prints the accuracies.

  launch/sweep.sh --table=plml_table_1 --data=mini_imagenet=DIR --workdir=runs
  launch/sweep.sh --table=plml_table_2 --benchmark=cifar_fs --quick --data=DIR --workdir=runs
  launch/sweep.sh --config=mine.py --labels=5,20 --seeds=0,1,2 --data=DIR --workdir=runs

--config.NAME=VALUE applies to every run. Repeating a command skips the finished runs.
"""

import dataclasses
import logging
import shlex
import subprocess
import sys
from pathlib import Path
from typing import Any

from absl import flags
from ml_collections import ConfigDict

from plml_tf.data.benchmarks import BENCHMARKS
from plml_tf.errors import UserError, require_choice
from plml_tf.settings import command_line
from plml_tf.settings.recipes import find_config_file, load_config
from plml_tf.settings.table import SETTINGS
from plml_tf.sweeps import gp_maml_paper, plml_paper, render
from plml_tf.sweeps.config_grid import build_config_grid
from plml_tf.sweeps.grid import Grid
from plml_tf.sweeps.runs import Run, Sweep, list_options
from plml_tf.utils.outputs import OverwritePolicy, check_output, write_output

GRIDS = plml_paper.GRIDS | gp_maml_paper.GRIDS
# A cell's headings determine these, so --config.NAME=VALUE may not override them.
_SWEPT_SETTINGS = {
    *("seed", "quick", "pretrained_from", "backbone.name"),
    *("data.path", "data.benchmark", "data.split_seed", "data.labels_per_class"),
    *("eval.benchmark", "eval.path", "eval.shots"),
}

_log = logging.getLogger("plml_tf")


def main(argv: list[str]) -> int:
    """Runs the command, and returns its exit status."""
    interrupt_message = "Stopped. The same command resumes the sweep."
    return command_line.run_command(lambda: _run_command(argv), interrupt_message)


def _define_flags() -> flags.FlagValues:
    values = flags.FlagValues()
    flags.DEFINE_string("table", None, f"One of: {', '.join(GRIDS)}.", values)
    flags.DEFINE_string("config", None, "A config file to sweep, or to run --table with.", values)
    flags.DEFINE_string("workdir", None, "The directory for the runs and tables.", values)
    flags.DEFINE_multi_string("data", [], "BENCHMARK=DIR, or DIR for a single dataset.", values)
    flags.DEFINE_string("benchmark", None, "Only this one, even if the table lacks it.", values)
    flags.DEFINE_list("seeds", "0", "Such as 0,1,2. Each selects other labeled images.", values)
    flags.DEFINE_list("labels", None, "Only these labels per class; 0 keeps every label.", values)
    flags.DEFINE_list("shots", None, "Only these shot counts.", values)
    flags.DEFINE_list("backbone", None, "Only these backbones.", values)
    flags.DEFINE_boolean("quick", False, "Use the short schedules.", values)
    flags.DEFINE_boolean("list", False, "Print the pending commands, and run none.", values)
    flags.DEFINE_boolean("run", True, "--norun prints the table of the finished runs.", values)
    flags.DEFINE_boolean("overwrite", False, "Replace tables that were edited.", values)
    return values


def _run_command(argv: list[str]) -> None:
    overrides = [argument for argument in argv if argument.startswith("--config.")]
    sweep_argv = [argument for argument in argv if argument not in overrides]
    arguments = command_line.parse_flags(_define_flags(), sweep_argv, __doc__)
    if arguments is None:
        return
    if not (arguments.workdir and (arguments.table or arguments.config)):
        raise UserError("--workdir is required, with --table, --config or both. See --help.")
    root = Path(arguments.workdir).expanduser().absolute()
    seeds = _parse_integers("--seeds", arguments.seeds)
    if arguments.benchmark:
        require_choice("--benchmark", arguments.benchmark, BENCHMARKS)
    config_path = _find_config_path(arguments.config) if arguments.config else None
    grid = _select_paper_grid(arguments) if arguments.table else _build_own_grid(arguments)
    _reject_swept_overrides(overrides, grid)
    data_paths = _parse_data_paths(arguments.data, grid)
    sweep = Sweep(root, arguments.quick, seeds, data_paths, overrides, config_path)
    batches = sweep.list_pending_runs(grid.cells) if arguments.run else []
    if arguments.list:
        _print_commands(batches)
        return

    name_parts = [arguments.table, config_path.stem if config_path else None]
    name_parts += list_options(arguments.benchmark, arguments.quick)
    stem = root / "-".join(filter(None, name_parts)).replace(".", "_")
    policy = OverwritePolicy.BACK_UP_UNRECORDED
    if arguments.overwrite:
        policy = OverwritePolicy.OVERWRITE
    for suffix in (".md", ".csv", ".png") if grid.x_axis else (".md", ".csv"):
        check_output(stem.with_suffix(suffix), policy)
    _execute_runs([run for batch in batches for run in batch])
    _write_tables(grid, sweep, stem, policy)


def _parse_integers(flag: str, texts: list[str]) -> list[int]:
    if not (texts and all(text.isdecimal() for text in texts)):
        raise UserError(f"{flag}={','.join(texts)} must be comma-separated non-negative integers.")
    return sorted(set(map(int, texts)))


def _find_config_path(name: str) -> Path:
    if ":" in name:
        raise UserError(f"--config={name} takes no options here. Use --benchmark and --quick.")
    return find_config_file(name).absolute()


def _load_own_config(arguments: Any, benchmark: str | None) -> ConfigDict:
    return load_config(f"{arguments.config}:{','.join(list_options(benchmark, arguments.quick))}")


def _build_own_grid(arguments: Any) -> Grid:
    label_counts, shot_counts = (
        _parse_integers(f"--{name}", arguments[name].value) if arguments[name].value else []
        for name in ("labels", "shots")
    )
    config, title = _load_own_config(arguments, arguments.benchmark), Path(arguments.config).stem
    return build_config_grid(title, config, label_counts, shot_counts, arguments.backbone or [])


def _select_paper_grid(arguments: Any) -> Grid:
    require_choice("--table", arguments.table, GRIDS)
    grid = GRIDS[arguments.table]
    if arguments.benchmark:
        grid = grid.select_benchmark(arguments.benchmark)
    if arguments.config:
        backbone = _load_own_config(arguments, grid.cells[0].benchmark).backbone.name
        if backbone != SETTINGS["backbone.name"].default:
            grid = grid.select_backbone(backbone)
    for field in ("labels", "shots", "backbone"):
        if requested_values := arguments[field].value:
            valid_values = sorted({str(getattr(cell, field)) for cell in grid.cells})
            for value in requested_values:
                require_choice(f"--{field}", value, valid_values)
            grid = grid.filter_cells(field, requested_values)
    return grid


def _reject_swept_overrides(overrides: list[str], grid: Grid) -> None:
    systems = [cell.system for cell in grid.cells if cell.system]
    swept = _SWEPT_SETTINGS.union(*(system.settings | system.eval_settings for system in systems))
    if any(system.recipe for system in systems):  # The rows of a paper's table name the methods.
        swept |= {"pretrain.method", "meta.method"}
    for override in overrides:
        flag = override.partition("=")[0]
        if flag.removeprefix("--config.") in swept:
            raise UserError(
                f"The sweep sets {flag} for each run. See --help for the sweep's flags."
            )


def _parse_data_paths(texts: list[str], grid: Grid) -> dict[str, str]:
    """Returns the absolute path or `tfds:NAME` of each --data flag, by benchmark name."""
    paths = {}
    for text in texts:
        name, _, path = text.partition("=")
        if name not in BENCHMARKS:
            name, path = grid.cells[0].benchmark, text
            if any(cell.benchmark != name for cell in grid.cells):
                raise UserError(f"--data={text} must be BENCHMARK=DIR: the table has several.")
        elif not any(cell.benchmark for cell in grid.cells):
            raise UserError(f"--data={text} needs --benchmark={name}.")
        if not path.startswith("tfds:"):
            path = str(Path(path).expanduser().absolute())
            if not Path(path).exists():
                instructions = f" {BENCHMARKS[name].format_instructions()}" if name else ""
                raise UserError(f"{path} does not exist.{instructions}")
        paths[name] = path
    return paths


def _build_command(run: Run) -> list[str]:
    return [sys.executable, "-m", "plml_tf.main", *run.get_arguments()]


def _print_commands(batches: list[list[Run]]) -> None:
    for number, batch in enumerate(batches, 1):
        print(f"# Batch {number}: run in any order, after the earlier batches have finished.")
        print("\n".join(shlex.join(_build_command(run)) for run in batch))


def _execute_runs(runs: list[Run]) -> None:
    for number, run in enumerate(runs, 1):
        _log.info("Run %d of %d: %s", number, len(runs), run.workdir)
        # One process per run, because TensorFlow releases neither traces nor GPU memory.
        if subprocess.run(_build_command(run), stdout=subprocess.DEVNULL, check=False).returncode:
            raise UserError(f"The run in {run.workdir} failed. The same command resumes it.")


def _write_tables(grid: Grid, sweep: Sweep, stem: Path, policy: OverwritePolicy) -> None:
    cells = [cell for cell in grid.cells if not sweep.is_unsupported(cell)]
    if not cells:
        raise UserError(f"The runs in {sweep.root} finished, but report no accuracy to tabulate.")
    grid = dataclasses.replace(grid, cells=cells)
    accuracies = [sweep.read_accuracies(cell) for cell in grid.cells]
    markdown = render.format_markdown(grid, accuracies)
    print(markdown)
    with write_output(stem.with_suffix(".md"), policy) as temp_path:
        temp_path.write_text(markdown, encoding="utf-8")
    render.write_table(stem.with_suffix(".csv"), grid, accuracies, policy)
    if grid.x_axis:
        render.write_plot(stem.with_suffix(".png"), grid, accuracies, policy)
    _log.info("Wrote %s.{md,csv%s}.", stem, ",png" if grid.x_axis else "")


if __name__ == "__main__":
    sys.exit(main(sys.argv))
