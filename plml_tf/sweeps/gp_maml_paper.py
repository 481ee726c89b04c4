"""The tables and the figure of the GP-MAML paper, with its published accuracies."""

import itertools

from plml_tf.heads.inference_mode import InferenceMode
from plml_tf.sweeps.grid import Cell, Grid, System, parse_accuracies

_COLUMNS = list(itertools.product(("mini_imagenet", "cifar_fs", "fc100", "cub"), (1, 5)))
_PUBLISHED = {
    "MAML": "48.24 61.52 57.57 72.31 36.64 47.26 52.14 66.28",
    "ANIL": "49.61 64.90 58.34 72.34 36.38 47.16 54.12 65.18",
    "BOIL": "49.82 67.60 58.69 75.31 38.80 51.42 58.03 72.00",
    "MAML w. qry": "34.89 50.11 43.71 58.40 25.24 30.51",
    "ANIL w. qry": "37.49 48.41 46.23 59.52 25.68 30.97",
    "BOIL w. qry": "49.88 68.08 60.91 76.32 39.67 52.02",
    "MAML w. AP": "51.37 63.82 62.58 75.08 38.65 48.92",
    "ANIL w. AP": "53.00 67.86 63.44 75.12 38.37 48.71",
    "BOIL w. AP": "52.42 69.84 63.51 77.76 40.76 52.97",
    "Prototypical Net": "49.42 68.20 55.50 72.00 35.30 48.60",
    "TPN": "54.41 69.54 63.53 74.03 38.11 48.48",
    "GP-MAML": "52.71 68.06 64.03 75.60 38.57 48.50 56.28 68.76",
    "GP-ANIL": "55.92 70.73 65.66 75.08 38.95 51.16 57.54 69.48",
    "GP-BOIL": "55.55 71.36 66.55 78.50 41.80 53.17 61.55 75.18",
}
# Results that the paper quotes from other work, and that this package does not train.
_QUOTED = {
    "Reptile": "47.07 62.74",
    "Reptile + BN": "49.97 65.99",
    "Relation Net + BN": "50.44 65.32",
    "Meta-MinibatchProx": "48.51 64.15",
    "Meta-MinibatchProx + BN": "50.77 67.43",
    "MAML + BN": "48.70 63.11",
    "MAML++ + BN": "52.15 68.32",
}
_BASELINES = ("MAML", "ANIL", "BOIL")
_ABLATIONS = {"w. qry": "w_qry", "w. AP": "w_ap"}
_MAX_PICKS = (0, 1, 2, 4, 8, 15)


def _create_system(title: str, shots: int, max_picks: tuple[int, ...] = ()) -> System:
    method = "protonet" if title == "Prototypical Net" else title.lower().replace("-", "_")
    settings = {"meta.method": method, "meta.shots": shots}
    eval_settings: dict[str, object] = {"eval.dirichlet": 0.0}
    if title in _BASELINES:
        # Every table evaluates both ablations, so that none removes another's rows from a run.
        eval_settings |= {"eval.ablations": tuple(_ABLATIONS.values()), "eval.max_picks": max_picks}
    return System(f"{method}-{shots}shot", "gp_maml", settings, eval_settings)


def _build_table(rows: list[str], column_count: int) -> list[Cell]:
    cells = []
    for row in rows:
        title = row.partition(" w. ")[0]
        variant = _ABLATIONS.get(row.removeprefix(title).strip())
        mode = (
            InferenceMode.INDUCTIVE if title == "Prototypical Net" else InferenceMode.TRANSDUCTIVE
        )
        (accuracies,) = parse_accuracies((_PUBLISHED | _QUOTED)[row])
        for (benchmark, shots), accuracy in zip(_COLUMNS[:column_count], accuracies, strict=False):
            system = None if row in _QUOTED else _create_system(title, shots)
            cells.append(
                Cell(row, system, mode, benchmark, shots, variant=variant, paper_accuracy=accuracy)
            )
    return cells


def _build_ablation_table(ablation: str) -> list[Cell]:
    rows = [*_BASELINES, *(f"{title} {ablation}" for title in _BASELINES)]
    return _build_table(rows, column_count=6)


def _build_figure_2() -> list[Cell]:
    return [
        Cell(
            f"{title} w. AP",
            _create_system(title, shots, _MAX_PICKS),
            InferenceMode.TRANSDUCTIVE,
            benchmark,
            shots,
            variant=f"max_picks_{max_picks}",
            max_picks=max_picks,
        )
        for title in _BASELINES
        for benchmark, shots in _COLUMNS[:6]
        for max_picks in _MAX_PICKS
    ]


_TABLE_3_ROWS = [row for row in _PUBLISHED if " w. " not in row] + list(_QUOTED)

GRIDS = {
    "gp_maml_table_1": Grid(
        "GP-MAML, Table 1: adapting to every query", _build_ablation_table("w. qry")
    ),
    "gp_maml_table_2": Grid("GP-MAML, Table 2: adaptive picking", _build_ablation_table("w. AP")),
    "gp_maml_table_3": Grid(
        "GP-MAML, Table 3: every system", _build_table(_TABLE_3_ROWS, column_count=8)
    ),
    "gp_maml_figure_2": Grid(
        "GP-MAML, Figure 2: accuracy against picks", _build_figure_2(), "max_picks"
    ),
}
