"""The grid of a user's config file: its own methods, over label counts, shots and backbones."""

import itertools
from collections.abc import Sequence

from ml_collections import ConfigDict

from plml_tf.heads.inference_mode import InferenceMode
from plml_tf.sweeps.grid import Cell, Grid, System


def build_config_grid(
    title: str,
    config: ConfigDict,
    label_counts: Sequence[int] = (),
    shot_counts: Sequence[int] = (),
    backbones: Sequence[str] = (),
) -> Grid:
    """Returns a table with one row per inference mode, and one for the base-class accuracy.

    An empty sequence takes its value from `config`. Every cell is optional, because the modes that
    a method supports are not known until it has run.
    """
    if not shot_counts:
        shot_counts = config.eval.shots or [config.meta.shots or 1]
    cells = []
    for backbone, labels, shots in itertools.product(
        backbones or [config.backbone.name],
        label_counts or [config.data.labels_per_class],
        shot_counts,
    ):
        if config.eval.shots:
            system, base_shots = System("config", "", {}, {"eval.shots": tuple(shot_counts)}), 0
        else:  # Evaluation follows meta.shots, so each shot count needs its own model.
            system, base_shots = System(f"config-{shots}shot", "", {"meta.shots": shots}), shots
        entries = [(mode.replace("_", "-"), mode.value, shots) for mode in InferenceMode]
        if base_shots or shots == shot_counts[-1]:
            entries.append(("base classes", "base", base_shots))
        cells += [
            Cell(row, system, metric, config.data.benchmark, k, labels, backbone, is_optional=True)
            for row, metric, k in entries
        ]
    return Grid(title, cells)
