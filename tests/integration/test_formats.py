"""Work directories and exports of released formats, written by those releases' own code."""

import shutil
import tarfile
from pathlib import Path

import numpy as np
import pytest

from plml_tf import experiment
from plml_tf.errors import UserError
from plml_tf.experiment.migrations import FORMAT_VERSION
from plml_tf.experiment.workdir import Workdir
from plml_tf.models.backbones import BACKBONES
from plml_tf.serving.classifier import FewShotClassifier
from plml_tf.settings.recipes import load_config
from plml_tf.utils import files
from tests.fixtures.make_fixtures import build_narrow_conv4
from tests.support import ROOT

NOVEL_RUNS = [("format1", "novel"), ("format2", "novel"), ("format3", "novel")]
OWN_RUNS = [("format2", "own"), ("format3", "own")]


class ReleasedRun:
    """One run of an archive that is extracted into the current directory."""

    def __init__(self, name):
        self.workdir = Path(name)
        self.expected = files.read_json(Path("expected.json"))[name]
        self.queries = sorted(Path("queries").glob("*/*.png"))
        self.config = load_config(self.expected["recipe"])
        self.config.update_from_flattened_dict(self.expected["settings"])

    def assert_same_scores(self, results):
        expected = self.expected["results"]
        for name in ("base_accuracy", "pseudo_label_accuracy"):
            assert results[name] == expected[name]
        if summary := expected.get("own_classes"):
            assert {name: results["own_classes"][name] for name in summary} == summary
        for name in ("inference", "head", "shots", "accuracy"):
            actual_values = [row[name] for row in results["few_shot"]]
            assert actual_values == [row[name] for row in expected["few_shot"]]

    def assert_same_predictions(self):
        classifier = FewShotClassifier.load(self.workdir / "export")
        if "own_classes" in self.expected:
            actual = classifier.predict_proba(self.queries)
            np.testing.assert_allclose(actual, self.expected["own_classes"], atol=2e-5)
        actual = classifier.fit(self.queries[::3], [0, 1, 2]).predict_proba(self.queries)
        np.testing.assert_allclose(actual, self.expected["few_shot"], atol=2e-5)


@pytest.fixture
def run(request, tmp_path, monkeypatch):
    format_name, run_name = request.param
    with tarfile.open(ROOT / f"tests/fixtures/{format_name}.tar.xz") as archive:
        archive.extractall(tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(BACKBONES, "narrow_conv4", build_narrow_conv4)
    return ReleasedRun(run_name)


def parametrize_runs(*runs):
    return pytest.mark.parametrize("run", runs, indirect=True, ids="-".join)


@parametrize_runs(*NOVEL_RUNS, *OWN_RUNS)
def test_released_export_predicts_as_its_release_did(run):
    run.assert_same_predictions()


@parametrize_runs(*NOVEL_RUNS, *OWN_RUNS)
def test_released_workdir_rescores_and_exports_as_its_release_did(run):
    (run.workdir / "results.json").unlink()
    if run.config.task == "novel_classes":  # The other task replaces the export by itself.
        shutil.rmtree(run.workdir / "export")
    run.assert_same_scores(experiment.run(run.config, run.workdir))
    assert files.read_json(run.workdir / "config.json")["format_version"] == FORMAT_VERSION
    if "calibrated" in run.expected["results"]:  # Format 1 had no temperatures.
        run.assert_same_predictions()
    run.assert_same_scores(experiment.run(run.config, run.workdir))


@parametrize_runs(*NOVEL_RUNS)
@pytest.mark.usefixtures("no_export")
def test_released_checkpoint_resumes_to_the_same_weights(run):
    checkpoints = run.workdir / "checkpoints"
    expected = files.read_arrays(checkpoints / "meta-final.npz")
    (checkpoints / "meta-final.npz").unlink()
    (run.workdir / "results.json").unlink()
    shutil.copy("interrupted/meta-latest.npz", checkpoints)
    experiment.run(run.config, run.workdir)
    actual = files.read_arrays(checkpoints / "meta-final.npz")
    assert actual.keys() == expected.keys()
    for name in expected:
        np.testing.assert_allclose(actual[name], expected[name], atol=1e-4, err_msg=name)


@parametrize_runs(NOVEL_RUNS[0])
@pytest.mark.usefixtures("no_export")
def test_released_workdir_keeps_the_method_defaults_that_it_began_with(run):
    record = files.read_json(run.workdir / "config.json")
    record["meta"]["base_weight"] = 0.7
    files.write_json(run.workdir / "config.json", record)
    experiment.run(run.config, run.workdir)
    record = files.read_json(run.workdir / "config.json")
    assert (record["pretrain"]["decay_norms"], record["meta"]["base_weight"]) == (False, 0.7)


@parametrize_runs(NOVEL_RUNS[1])
def test_released_workdir_rejects_another_rules_version(run):
    run.config.data.rules_version = 3
    with pytest.raises(UserError, match=r"data\.rules_version"):
        experiment.run(run.config, run.workdir)


@parametrize_runs(NOVEL_RUNS[1])
def test_inherit_settings_follows_pretrained_from_in_a_new_workdir(run):
    run.config.pretrained_from = str(run.workdir)
    assert Workdir(Path("new")).inherit_settings(run.config).data.rules_version == 2
