"""A table or figure as a grid of cells, each of which reads one accuracy from a run's results."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

from plml_tf.data.benchmarks import BENCHMARKS


class Accuracy(NamedTuple):
    """A mean accuracy and the half-width of its 95% interval, in percent."""

    mean: float
    ci95: float


@dataclasses.dataclass(frozen=True)
class System:
    """A training configuration.

    Attributes:
        name: Part of the work directory's name, so it must identify `settings`.
        recipe: The built-in recipe, which a user's config file replaces.
        settings: Overrides that affect training.
        eval_settings: Overrides under `eval`, which can change after a run has finished.
    """

    name: str
    recipe: str
    settings: dict[str, Any]
    eval_settings: dict[str, Any] = dataclasses.field(default_factory=dict)

    def get_pretraining_system(self) -> System | None:
        """Returns the system whose pretrained weights this one reuses, if any."""
        method = self.settings.get("pretrain.method")
        if method is None or self.settings["meta.method"] == "none":
            return None
        return create_plml_system(method, "none")


def create_plml_system(
    pretrain_method: str, meta_method: str, suffix: str = "", **meta_settings: Any
) -> System:
    """Returns a system of the recipe `plml`. `suffix` identifies `meta_settings` in its name."""
    settings = {"pretrain.method": pretrain_method, "meta.method": meta_method}
    settings |= {f"meta.{name}": value for name, value in meta_settings.items()}
    return System(f"{pretrain_method}-{meta_method}{suffix}", "plml", settings)


@dataclasses.dataclass(frozen=True)
class Cell:
    """One entry of a table, or one point of a figure.

    Attributes:
        row: The title of the table's row, or of the figure's series.
        system: None for a result that the paper only quotes.
        metric: An inference mode, or `base` for the accuracy on base classes.
        labels: Labeled images per class; 0 keeps every label.
        variant: The `variant` of the row in results.json.
        max_picks: The maximum number of queries picked per class.
        paper_accuracy: The published accuracy, if there is one.
        paper_benchmark: The benchmark of `paper_accuracy`, if it differs from `benchmark`.
        panel: The title of the figure's subplot.
        is_optional: A finished run may lack this accuracy, and the table then omits the cell.
    """

    row: str
    system: System | None
    metric: str
    benchmark: str
    shots: int = 0
    labels: int = 0
    backbone: str = "conv4"
    variant: str | None = None
    max_picks: int | None = None
    paper_accuracy: float | None = None
    paper_benchmark: str = ""
    panel: str = ""
    is_optional: bool = False

    @property
    def dataset_title(self) -> str:
        return BENCHMARKS[self.benchmark].title if self.benchmark else ""

    def read_accuracy(self, results: dict[str, Any]) -> Accuracy | None:
        """Returns this cell's accuracy in the content of a results.json, or None if absent."""
        if self.metric == "base":
            if results["base_accuracy"] is None:
                return None
            return Accuracy(results["base_accuracy"], results["base_ci95"])
        key = (self.metric, self.shots, self.variant, "balanced")
        for row in results["few_shot"]:
            if (row["inference"], row["shots"], row.get("variant"), row["queries"]) == key:
                return Accuracy(row["accuracy"], row["ci95"])
        return None


@dataclasses.dataclass(frozen=True)
class Grid:
    """A table or a figure. A figure has an `x_axis`: the cell field `labels` or `max_picks`."""

    title: str
    cells: list[Cell]
    x_axis: str = ""

    def select_benchmark(self, benchmark: str) -> Grid:
        """Returns the cells of `benchmark` or, if it has none, the first benchmark's run on it."""
        return self._select_or_substitute(
            "benchmark", benchmark, paper_benchmark=self.cells[0].benchmark
        )

    def select_backbone(self, backbone: str) -> Grid:
        """Returns the cells of `backbone` or, if it has none, the first backbone's run with it."""
        return self._select_or_substitute("backbone", backbone, paper_accuracy=None)

    def filter_cells(self, field: str, values: Sequence[str]) -> Grid:
        """Returns the grid of those cells whose `field`, as a string, is in `values`."""
        cells = [cell for cell in self.cells if str(getattr(cell, field)) in values]
        return dataclasses.replace(self, cells=cells)

    def _select_or_substitute(self, field: str, value: str, **changes: Any) -> Grid:
        if (selected := self.filter_cells(field, [value])).cells:
            return selected
        templates = self.filter_cells(field, [getattr(self.cells[0], field)]).cells
        changes[field] = value
        cells = [dataclasses.replace(cell, **changes) for cell in templates]
        return dataclasses.replace(self, cells=cells)


def parse_accuracies(text: str) -> list[list[float | None]]:
    """Parses lines of space-separated numbers. A dash becomes None."""
    lines = text.strip().splitlines()
    return [[None if token == "-" else float(token) for token in line.split()] for line in lines]
