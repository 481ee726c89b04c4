"""Writes a grid's results beside the published ones, as Markdown, CSV and a plot."""

import collections
import math
from pathlib import Path

import numpy as np

from plml_tf.data.benchmarks import BENCHMARKS
from plml_tf.sweeps.grid import Accuracy, Cell, Grid
from plml_tf.utils.outputs import OverwritePolicy, write_output
from plml_tf.utils.spreadsheets import write_csv

# Indexed by cell, then by finished seed.
Accuracies = list[list[Accuracy]]

_CSV_HEADER = (
    *("row", "benchmark", "backbone", "shots", "labels", "cap"),
    *("accuracy", "ci95", "seeds", "seed_sd", "paper", "paper_benchmark"),
)
_MAX_PLOT_COLUMNS = 4


def format_markdown(grid: Grid, accuracies: Accuracies) -> str:
    """Returns a Markdown table. Headings that all cells share go in its title."""
    cell_headings = [_format_headings(cell) for cell in grid.cells]
    common = {
        key: text
        for key, text in cell_headings[0].items()
        if all(headings[key] == text for headings in cell_headings)
    }
    rows: dict[str, dict[str, str]] = collections.defaultdict(dict)
    for cell, headings, per_seed in zip(grid.cells, cell_headings, accuracies, strict=True):
        varying = {key: text for key, text in headings.items() if key not in common}
        row_title = _join_nonempty(cell.row, varying.pop("backbone", ""))
        column_title = _join_nonempty(*varying.values()) or "accuracy"
        rows[row_title][column_title] = _format_entry(cell, per_seed)
    columns = list(dict.fromkeys(column for row in rows.values() for column in row))
    lines = [["", *columns], ["---"] * (1 + len(columns))]
    lines += [[name, *(row.get(column, "") for column in columns)] for name, row in rows.items()]

    title = _join_nonempty(grid.title, *common.values())
    note = "Percent, with 95% intervals."
    if reference := _describe_reference(grid):
        note += f" In brackets: {reference}."
    return "\n".join([title, "", *(f"| {' | '.join(line)} |" for line in lines), "", note, ""])


def write_table(path: Path, grid: Grid, accuracies: Accuracies, policy: OverwritePolicy) -> None:
    """Writes a CSV file with one row per cell."""
    rows = (
        [
            *(cell.row, cell.benchmark, cell.backbone, cell.shots, cell.labels, cell.max_picks),
            *(_average_seeds(per_seed) if per_seed else (None, None)),
            len(per_seed),
            _compute_seed_sd(per_seed),
            cell.paper_accuracy,
            (cell.paper_benchmark or cell.benchmark) if cell.paper_accuracy else None,
        ]
        for cell, per_seed in zip(grid.cells, accuracies, strict=True)
    )
    write_csv(path, _CSV_HEADER, rows, policy)


def write_plot(path: Path, grid: Grid, accuracies: Accuracies, policy: OverwritePolicy) -> None:
    """Writes a PNG file with measured accuracies as solid lines and published ones as dotted."""
    from matplotlib.figure import Figure  # It is slow to import, and only figures need it.

    ticks = sorted({getattr(cell, grid.x_axis) for cell in grid.cells})
    tick_labels, x_label = ticks, "maximum picks per class"
    if grid.x_axis == "labels":
        ticks.sort(key=lambda labels: labels or math.inf)
        tick_labels, x_label = [labels or "all" for labels in ticks], "labels per class"

    panels = _group_by_panel(grid, accuracies)
    column_count = min(len(panels), _MAX_PLOT_COLUMNS)
    row_count = math.ceil(len(panels) / column_count)
    figure = Figure((4.4 * column_count, 3.3 * row_count + 0.4), layout="constrained")
    reference = _describe_reference(grid)
    figure.suptitle(f"{grid.title} (dotted: {reference})" if reference else grid.title)
    for panel_number, (title, series) in enumerate(panels.items(), 1):
        axes = figure.add_subplot(row_count, column_count, panel_number)
        for color_index, (name, points) in enumerate(series.items()):
            x = [ticks.index(getattr(cell, grid.x_axis)) for cell, _ in points]
            means, half_widths = zip(*(accuracy for _, accuracy in points), strict=True)
            axes.errorbar(x, means, half_widths, fmt=f"o-C{color_index}", label=name)
            axes.plot(x, [cell.paper_accuracy or np.nan for cell, _ in points], f".:C{color_index}")
        axes.set_xticks(range(len(ticks)), tick_labels)
        axes.set(xlabel=x_label, ylabel="accuracy, %")
        axes.set_title(title, fontsize="medium")
        axes.legend(fontsize="small")
    with write_output(path, policy) as temp_path:
        figure.savefig(temp_path, format="png")


def _group_by_panel(
    grid: Grid, accuracies: Accuracies
) -> dict[str, dict[str, list[tuple[Cell, Accuracy]]]]:
    """Returns the points by panel title, then by series name. An unfinished point is NaN."""
    panels: dict[str, dict[str, list[tuple[Cell, Accuracy]]]] = {}
    for cell, per_seed in zip(grid.cells, accuracies, strict=True):
        panel, shots = cell.panel.replace("_", "-"), _format_headings(cell)["shots"]
        title = _join_nonempty(cell.dataset_title, cell.backbone, shots, panel)
        points = panels.setdefault(title, {}).setdefault(cell.row.removesuffix(f", {panel}"), [])
        points.append((cell, _average_seeds(per_seed) if per_seed else Accuracy(np.nan, 0)))
    return panels


def _format_headings(cell: Cell) -> dict[str, str]:
    return {
        "dataset": cell.dataset_title,
        "backbone": cell.backbone,
        "shots": f"{cell.shots}-shot" if cell.shots else "",
        "labels": f"{cell.labels or 'all'} labels",
        "max_picks": "" if cell.max_picks is None else f"up to {cell.max_picks} picks",
    }


def _join_nonempty(*parts: str) -> str:
    return ", ".join(filter(None, parts))


def _describe_reference(grid: Grid) -> str:
    """Returns the caption of the published accuracies, or "" if the grid has none."""
    if not any(cell.paper_accuracy for cell in grid.cells):
        return ""
    if benchmark := grid.cells[0].paper_benchmark:
        return f"the paper's figures, which are for {BENCHMARKS[benchmark].title}"
    return "the paper's figures"


def _format_entry(cell: Cell, per_seed: list[Accuracy]) -> str:
    entry = "not run" if cell.system else "quoted"
    if per_seed:
        entry = "{:.2f} ± {:.2f}".format(*_average_seeds(per_seed))
    if len(per_seed) > 1:
        entry += f", sd {_compute_seed_sd(per_seed):.2f} over {len(per_seed)} seeds"
    return f"{entry} ({cell.paper_accuracy:.2f})" if cell.paper_accuracy else entry


def _average_seeds(per_seed: list[Accuracy]) -> Accuracy:
    """Averages both fields. Seeds share their episodes, so they do not narrow the interval."""
    return Accuracy(*np.mean(per_seed, axis=0).round(2).tolist())


def _compute_seed_sd(per_seed: list[Accuracy]) -> float | None:
    """Returns the sample standard deviation of the means, or None for fewer than two seeds."""
    if len(per_seed) < 2:
        return None
    return round(float(np.std([accuracy.mean for accuracy in per_seed], ddof=1)), 2)
