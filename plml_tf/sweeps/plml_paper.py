"""The tables and figures of the PLML paper, with its published accuracies."""

import functools
import itertools

from plml_tf.heads.inference_mode import InferenceMode
from plml_tf.sweeps.grid import Cell, Grid, System, create_plml_system, parse_accuracies

_MINI, _TIERED = "mini_imagenet", "tiered_imagenet"
_LABEL_COUNTS = {_MINI: (20, 50, 100), _TIERED: (20, 100, 200)}
_PRETRAIN_TITLES = {"base": "Base", "semco": "SemCo", "flexmatch": "FlexMatch"}
_HEAD_TITLES = {
    InferenceMode.INDUCTIVE: "Proto",
    InferenceMode.TRANSDUCTIVE: "EP",
    InferenceMode.SEMI_SUPERVISED: "EP",
}

# One row per backbone, inference mode and pretraining; one column per shot and label count.
_TABLE_1 = """
    38.58 43.37 44.89 49.77 54.29 59.62 62.36 68.58
    45.24 45.13 47.57 - 64.94 66.16 68.32 -
    42.55 43.75 46.63 - 62.83 63.62 67.01 -
    42.31 46.78 49.01 54.99 54.79 61.07 63.60 68.92
    52.59 54.03 56.23 - 66.30 67.92 70.05 -
    50.59 52.22 55.14 - 64.47 65.29 68.78 -
    45.06 51.91 55.33 60.33 55.64 64.08 66.27 72.45
    57.33 58.78 62.67 - 69.19 70.24 73.45 -
    56.46 56.04 59.81 - 68.36 68.14 70.77 -
    34.97 41.13 43.43 54.20 54.71 62.95 66.32 76.21
    49.74 49.21 51.15 - 76.35 76.25 76.50 -
    47.03 47.54 48.09 - 72.46 73.20 75.03 -
    44.77 50.63 54.93 65.75 58.13 65.72 69.72 79.16
    64.45 64.78 64.40 - 77.67 78.00 78.84 -
    63.01 64.39 64.52 - 76.96 78.29 78.65 -
    49.29 58.05 62.63 73.15 62.44 70.23 74.13 82.39
    71.61 72.84 72.97 - 81.51 82.92 83.70 -
    70.72 72.18 72.18 - 81.53 81.71 81.72 -
"""
_TABLE_3 = """
    62.43 68.48 70.12 71.50
    72.27 72.43 72.64 -
    64.80 70.54 71.32 -
    62.71 68.67 70.01 71.44
    74.08 73.90 74.29 -
    68.43 72.71 73.54 -
    65.03 70.87 71.98 74.14
    76.84 75.74 76.66 -
    71.38 74.85 75.28 -
    68.91 78.27 80.90 83.66
    74.79 80.48 82.17 -
    75.97 79.66 81.61 -
    71.19 80.79 80.96 84.59
    81.08 83.09 84.75 -
    79.29 82.53 83.66 -
    75.60 83.10 83.54 86.61
    82.42 85.07 86.69 -
    81.55 84.16 85.88 -
"""
# Rows: SPN, SPN-N, M-PL and M-PL-N. One column per benchmark, shot count and label count.
_TABLE_4 = """
    29.18 42.60 48.61 40.54 53.77 60.49 50.39 54.77 54.03 61.06 64.72 64.74
    28.03 34.24 40.44 38.37 47.94 54.78 43.60 51.02 52.22 57.68 61.62 62.50
    40.76 44.72 45.85 54.93 58.51 61.37 42.26 43.92 44.06 57.29 57.11 58.17
    39.73 43.49 45.56 53.78 57.21 59.10 42.13 43.63 43.68 56.59 56.18 57.48
"""


def _build_main_table(benchmark: str, shot_counts: tuple[int, ...], published: str) -> list[Cell]:
    rows = itertools.product(("conv4", "resnet12"), _HEAD_TITLES.items(), _PRETRAIN_TITLES.items())
    cells = []
    for (backbone, (mode, head_title), (pretrain_method, pretrain_title)), accuracies in zip(
        rows, parse_accuracies(published), strict=True
    ):
        meta_title = head_title if pretrain_method == "base" else f"PLML-{head_title}"
        system = create_plml_system(pretrain_method, meta_title.lower().replace("-", "_"))
        row = f"{pretrain_title} + {meta_title}, {mode.replace('_', '-')}"
        create_cell = functools.partial(Cell, row, system, mode, benchmark, panel=mode)
        columns = itertools.product(shot_counts, (*_LABEL_COUNTS[benchmark], 0))
        cells += [
            create_cell(shots, labels, backbone, paper_accuracy=accuracy)
            for (shots, labels), accuracy in zip(columns, accuracies, strict=True)
            if accuracy
        ]
    return cells


def _build_table_2() -> list[Cell]:
    create_ablation = functools.partial(create_plml_system, "semco", "plml_ep", noise_dropout=False)
    rows = {
        "Base + EP": (create_plml_system("base", "ep"), 42.31, 54.70),
        "SemCo alone": (create_plml_system("semco", "none"), 47.56, 61.39),
        "+ Transformer": (create_ablation("-transformer", embedding_alpha=0.0), 50.48, 64.51),
        "+ propagation": (create_ablation("-propagation", transformer=False), 49.85, 64.57),
        "+ both": (create_ablation("-both"), 51.86, 65.59),
        "+ both and noise dropout": (create_plml_system("semco", "plml_ep"), 52.59, 66.30),
    }
    return [
        Cell(
            row,
            system,
            InferenceMode.TRANSDUCTIVE,
            _MINI,
            shots,
            labels=20,
            paper_accuracy=accuracy,
        )
        for row, (system, *accuracies) in rows.items()
        for shots, accuracy in zip((1, 5), accuracies, strict=True)
    ]


def _build_table_4() -> list[Cell]:
    rows = itertools.product((("spn", "SPN"), ("mpl", "M-PL")), ("aware", "blind"))
    columns = [
        (benchmark, shots, labels)
        for benchmark, label_counts in _LABEL_COUNTS.items()
        for shots, labels in itertools.product((1, 5), label_counts)
    ]
    create_cell = functools.partial(Cell, panel="meta-training based")
    cells = []
    for ((method, title), sampling), accuracies in zip(
        rows, parse_accuracies(_TABLE_4), strict=True
    ):
        row = f"{title}, class-{sampling}"
        for (benchmark, shots, labels), accuracy in zip(columns, accuracies, strict=True):
            settings = {"meta.method": method, "meta.shots": shots}
            settings["meta.class_aware"] = sampling == "aware"
            system = System(f"{method}-{sampling}-{shots}shot", "spn", settings)
            cells.append(
                create_cell(
                    row,
                    system,
                    InferenceMode.SEMI_SUPERVISED,
                    benchmark,
                    shots,
                    labels,
                    paper_accuracy=accuracy,
                )
            )
    return cells


def _build_figure_3() -> list[Cell]:
    row_suffixes = {"none": "", "plml_proto": " + PLML-Proto", "plml_ep": " + PLML-EP"}
    return [
        Cell(
            _PRETRAIN_TITLES[pretrain_method] + suffix,
            create_plml_system(pretrain_method, meta_method),
            "base",
            benchmark,
            labels=labels,
            backbone=backbone,
        )
        for benchmark, label_counts in _LABEL_COUNTS.items()
        for backbone in ("conv4", "resnet12")
        for pretrain_method in ("semco", "flexmatch")
        for meta_method, suffix in row_suffixes.items()
        for labels in label_counts
    ]


_TABLE_1_CELLS = _build_main_table(_MINI, (1, 5), _TABLE_1)
_TABLE_3_CELLS = _build_main_table(_TIERED, (5,), _TABLE_3)
_FIGURE_1_CELLS = _TABLE_1_CELLS + [cell for cell in _build_table_4() if cell.benchmark == _MINI]

GRIDS = {
    "plml_table_1": Grid("PLML, Table 1: every system", _TABLE_1_CELLS),
    "plml_table_2": Grid("PLML, Table 2: the ablation, transductive", _build_table_2()),
    "plml_table_3": Grid("PLML, Table 3: every system", _TABLE_3_CELLS),
    "plml_table_4": Grid("PLML, Table 4: SPN and M-PL, semi-supervised", _build_table_4()),
    "plml_figure_1": Grid("PLML, Figure 1: accuracy against labels", _FIGURE_1_CELLS, "labels"),
    "plml_figure_3": Grid("PLML, Figure 3: base-class accuracy", _build_figure_3(), "labels"),
}
