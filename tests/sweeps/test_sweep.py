"""The papers' grids, and the command that runs them."""

import logging
import shlex
import subprocess
from pathlib import Path

import pytest
from PIL import Image

from plml_tf import meta, pretrain, sweep
from plml_tf.data.benchmarks import BENCHMARKS
from plml_tf.sweeps import runs
from plml_tf.sweeps.runs import Sweep
from plml_tf.utils import files
from tests.support import ROOT, TINY_SETTINGS, read_csv, write_class_directories


@pytest.fixture
def run_sweep(tmp_path, monkeypatch, capsys):
    """A function from flags to (exit status, stdout, stderr)."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    for attribute in ("handlers", "propagate", "level"):  # The command sets them.
        log = logging.getLogger("plml_tf")
        monkeypatch.setattr(log, attribute, getattr(log, attribute))
    return lambda flags: (
        sweep.main(["sweep", "--workdir=runs", *flags.split()]),
        *capsys.readouterr(),
    )


@pytest.fixture
def executed_runs(monkeypatch):
    """Replaces training with a fake whose accuracy is the label count plus the seed."""
    commands = []

    def fake_run(command, **_):
        flag_values = dict(flag.removeprefix("--").split("=", 1) for flag in command[3:])
        assert Path(flag_values.get("config.pretrained_from", ".")).exists()
        score = int(flag_values["config.data.labels_per_class"]) + int(flag_values["config.seed"])
        config = sweep.Run(None, flag_values["config"], tuple(command[5:]), None).get_config()
        modes = ["inductive", "transductive"]
        if config.eval.unlabeled:
            modes.append("semi_supervised")
        rows = [
            {"inference": mode, "shots": k, "queries": "balanced", "accuracy": score, "ci95": 0.5}
            for mode in modes
            for k in config.eval.shots or [config.meta.shots]
        ]
        results = {"few_shot": rows, "eval": config.eval.to_dict(), "base_accuracy": None}
        files.write_json(Path(flag_values["workdir"], "results.json"), results)
        commands.append(flag_values)
        return subprocess.CompletedProcess(command, 0)

    monkeypatch.setattr(subprocess, "run", fake_run)
    return commands


def test_grids_have_valid_runs_with_distinct_workdirs(tmp_path):
    runner = Sweep(tmp_path, False, [0], dict.fromkeys(BENCHMARKS, "data"), [])
    flags_by_workdir = {}
    for grid in sweep.GRIDS.values():
        for run in (run for batch in runner.list_pending_runs(grid.cells) for run in batch):
            config = run.get_config()
            assert config.pretrain.method in ("none", *pretrain.METHODS)
            assert config.meta.method in ("none", *meta.METHODS)
            training_flags = [flag for flag in run.flags if not flag.startswith("--config.eval.")]
            assert flags_by_workdir.setdefault(run.workdir, training_flags) == training_flags


@pytest.mark.parametrize(
    ("table", "cell_count", "key", "expected"),
    [
        ("plml_table_1", 120, ("SemCo + PLML-EP, transductive", "mini_imagenet", 1, 20), 52.59),
        ("plml_table_3", 60, ("Base + Proto, inductive", "tiered_imagenet", 5, 0), 71.50),
        ("plml_table_4", 48, ("SPN, class-blind", "tiered_imagenet", 1, 100), 51.02),
        ("gp_maml_table_2", 36, ("ANIL w. AP", "fc100", 5, 0), 48.71),
        ("gp_maml_table_3", 74, ("GP-BOIL", "cifar_fs", 1, 0), 66.55),
    ],
)
def test_grids_have_the_published_accuracies(table, cell_count, key, expected):
    cells = sweep.GRIDS[table].cells
    assert len(cells) == cell_count
    conv4_cells = [cell for cell in cells if cell.backbone == "conv4"]
    by_key = {(cell.row, cell.benchmark, cell.shots, cell.labels): cell for cell in conv4_cells}
    assert by_key[key].paper_accuracy == expected


def test_sweep_shares_pretraining_and_skips_finished_runs(run_sweep, executed_runs):
    flags = "--benchmark=fc100 --data=. --backbone=conv4 --seeds=0,2"
    status, table, _ = run_sweep(f"--table=plml_table_1 --labels=20,50 {flags}")
    assert status == 0
    is_pretraining = [run["config.meta.method"] == "none" for run in executed_runs]
    assert is_pretraining == [True] * 12 + [False] * 24
    assert "| Base + EP, transductive | 21.00 ± 0.50, sd 1.41 over 2 seeds (42.31) |" in table
    assert "which are for miniImageNet" in table
    row = read_csv(Path("runs/plml_table_1-fc100.csv"))[1]
    assert (row["accuracy"], row["paper"], row["paper_benchmark"]) == (
        "51.0",
        "43.37",
        "mini_imagenet",
    )

    lines = run_sweep(f"--table=plml_table_2 --list {flags}")[1].splitlines()
    assert [shlex.split(line)[2] for line in lines[1:]] == ["plml_tf.main"] * 6
    assert run_sweep(f"--table=plml_figure_1 --labels=20,50 --shots=1 --norun {flags}")[0] == 0
    assert Image.open("runs/plml_figure_1-fc100.png").width > 1000
    assert len(executed_runs) == 36


def test_sweep_refuses_an_edited_table_before_any_run(run_sweep, executed_runs):
    flags = "--table=plml_table_4 --benchmark=cifar_fs --labels=20 --shots=1"
    assert run_sweep(f"{flags} --norun")[0] == 0
    table = Path("runs/plml_table_4-cifar_fs.md")
    table.write_text("my notes")
    status, _, errors = run_sweep(flags)
    assert (status, executed_runs, table.read_text()) == (1, [], "my notes")
    assert "--overwrite" in errors
    assert run_sweep(f"{flags} --overwrite")[:2] == (0, table.read_text() + "\n")


@pytest.mark.parametrize(
    ("flag", "directory_count"), [("eval.split=validation", 1), ("meta.steps=5", 2)]
)
def test_sweep_repeats_runs_whose_settings_differ(run_sweep, executed_runs, flag, directory_count):
    flags = "--table=plml_table_4 --benchmark=cifar_fs --labels=20 --shots=1"
    assert run_sweep(f"{flags} --config.{flag}")[0] == run_sweep(flags)[0] == 0
    assert len(executed_runs) == 8
    assert len(list(Path("runs").glob("cifar_fs*"))) == directory_count


def write_config(recipe, *statements):
    lines = [f'config = load_config(f"{recipe}:{{options}}")', *statements, "return config"]
    header = 'from plml_tf.settings.recipes import load_config\ndef get_config(options=""):\n'
    Path("mine.py").write_text(header + "".join(f"    {line}\n" for line in lines))
    runs._load_config_with_flags.cache_clear()  # A real command starts a new process.


def test_sweep_runs_a_config_file_over_labels_and_seeds(run_sweep, executed_runs):
    write_config("plml", "config.eval.unlabeled = 0")
    flags = "--config=mine.py --data=. --labels=5,20 --seeds=0,2"
    status, table, _ = run_sweep(f"{flags} --shots=1")
    assert (status, len(executed_runs)) == (0, 4)
    assert {run["config"] for run in executed_runs} == {f"{Path('mine.py').absolute()}:"}
    assert "| inductive | 6.00 ± 0.50, sd 1.41 over 2 seeds | 21.00 ± 0.50, sd 1.41" in table
    assert {row["row"] for row in read_csv(Path("runs/mine.csv"))} == {"inductive", "transductive"}
    assert run_sweep(f"{flags} --shots=1")[1] == table
    assert len(executed_runs) == 4

    assert "3-shot, 20 labels" in run_sweep(f"{flags} --shots=1,3")[1]
    assert len({run["workdir"] for run in executed_runs}) == 4
    write_config("plml", "config.meta.steps = 7")
    assert "semi-supervised" in run_sweep(f"{flags} --shots=1")[1]
    assert len({run["workdir"] for run in executed_runs}) == 8
    run_sweep(f"{flags} --shots=1 --data=runs")
    assert len({run["workdir"] for run in executed_runs}) == 12


def test_sweep_trains_one_model_per_shot_count_if_evaluation_follows_it(run_sweep, executed_runs):
    flags = "--config=gp_maml --benchmark=fc100 --shots=1,5 --config.meta.method=boil"
    assert run_sweep(flags)[0] == 0
    assert [run["config.meta.shots"] for run in executed_runs] == ["1", "5"]


def test_sweep_runs_a_table_with_the_backbone_of_a_config_file(run_sweep, executed_runs):
    write_config("plml", 'config.backbone.name = "hf://a/b"')
    status, table, _ = run_sweep("--table=plml_table_2 --config=mine.py --benchmark=fc100")
    assert status == 0
    assert {run["config.backbone.name"] for run in executed_runs} == {"hf://a/b"}
    assert {Path(run["workdir"]).parent.parent.name for run in executed_runs} == {"runs"}
    assert "| Base + EP | 20.00 ± 0.50 | 20.00 ± 0.50 |" in table


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--config=plml:quick", "Use --benchmark and --quick"),
        ("--config=plml", "data.path is ''"),
        ("--config=plml --data=cub=.", "needs --benchmark=cub"),
        ("--config=plml --data=. --labels=few", "--labels=few must be"),
        ("--table=plml_table_4 --data=.", "must be BENCHMARK=DIR"),
        ("--table=1", "must be one of: plml_table_1"),
        ("--table=plml_table_3", "Give --data=tiered_imagenet=DIR"),
        ("--table=plml_table_1 --data=mini_imagenet=nowhere", "does not exist"),
        ("--table=plml_table_1 --labels=30", "one of: 0, 100, 20, 50"),
        ("--table=plml_table_2 --config.meta.transformer=False", "sets --config.meta.transformer"),
        ("--table=plml_table_2 --benchmark=cub --config.meta.step=1", "mean --config.meta.steps"),
    ],
)
def test_sweep_rejects_invalid_flags_before_any_run(run_sweep, executed_runs, flags, message):
    status, _, errors = run_sweep(flags)
    assert (status, executed_runs) == (1, [])
    assert message in errors


def test_sweep_fills_cells_from_a_real_run(run_sweep, monkeypatch):
    write_class_directories(Path("data"), BENCHMARKS["fc100"].class_names, images_per_class=24)
    grid = sweep.GRIDS["plml_table_2"].filter_cells("row", ["Base + EP"])
    monkeypatch.setitem(sweep.GRIDS, "plml_table_2", grid)
    settings = TINY_SETTINGS | {"validate_every": 0, "eval.unlabeled": 0, "eval.dirichlet": 0}
    flags = " ".join(f"--config.{k}={v}" for k, v in settings.items() if "labels" not in k)
    assert run_sweep(f"--table=plml_table_2 --benchmark=fc100 --quick --data=data {flags}")[0] == 0
    rows = read_csv(Path("runs/plml_table_2-fc100-quick.csv"))
    assert [float(row["accuracy"]) > 60 for row in rows] == [True, True]
