"""Each stage of training adds accuracy, on classes that an untrained network cannot separate."""

import numpy as np
import pytest

from plml_tf import experiment
from plml_tf.experiment import outputs
from plml_tf.pretrain.self_training import MUON_DEFAULTS
from tests.support import create_tiny_config, generate_textures, read_csv, write_class_directories

CHANCE = 25
SETTINGS = {
    "validate_every": 0,
    "data.labels_per_class": 3,
    "data.test_per_class": 18,
    "pretrain.method": "base",
    "pretrain.steps": 150,
    "pretrain.batch_size": 16,
    **{f"pretrain.{name}": value for name, value in MUON_DEFAULTS.items()},
    "meta.method": "plml_proto",
    "meta.steps": 150,
    "meta.view": "none",
    "meta.ways": 10,
    "meta.shots": 1,
    "meta.queries": 2,
    "eval.ways": 4,
    "eval.shots": (1,),
    "eval.episodes": 300,
    "eval.dirichlet": 0.0,
    "eval.unlabeled": 0,
}


@pytest.fixture(scope="module")
def run_variant(tmp_path_factory):
    """Returns a function from changed settings to (results, work directory)."""
    directory = tmp_path_factory.mktemp("textures")
    write_class_directories(directory, images_per_class=60, generate_images=generate_textures)

    def run(**changes):
        workdir = tmp_path_factory.mktemp("variant")
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(outputs, "_export_model", lambda *_: {})
            return experiment.run(
                create_tiny_config(directory, **SETTINGS | changes), workdir
            ), workdir

    return run


@pytest.fixture(scope="module")
def plml_run(run_variant):
    return run_variant()


@pytest.fixture(scope="module")
def pretrained_accuracy(run_variant, plml_run):
    return get_accuracy(run_variant(pretrained_from=str(plml_run[1]), meta__method="none"))


def get_accuracy(run):
    """Returns the inductive one-shot accuracy on novel classes, whose interval is about ±1.6."""
    return run[0]["few_shot"][0]["accuracy"]


def test_pretraining_adds_accuracy_to_an_untrained_network(run_variant, pretrained_accuracy):
    untrained_accuracy = get_accuracy(run_variant(pretrain__method="none", meta__method="none"))
    assert untrained_accuracy < CHANCE + 10
    assert pretrained_accuracy > untrained_accuracy + 20


def test_meta_training_adds_accuracy_to_pretraining(plml_run, pretrained_accuracy):
    assert get_accuracy(plml_run) > pretrained_accuracy + 5


def test_pseudo_labels_add_accuracy_to_meta_training(run_variant, plml_run):
    labels_only = run_variant(pretrained_from=str(plml_run[1]), meta__pseudo_labels=False)
    assert get_accuracy(plml_run) > get_accuracy(labels_only) + 5


def test_pseudo_label_confidences_match_their_accuracy_after_self_training(run_variant):
    changes = {"pretrain.method": "self_training", "pretrain.rounds": 2, "meta.steps": 1}
    results, workdir = run_variant(**changes, pretrain__supervised_share=0.5)
    confidences = [float(row["confidence"]) for row in read_csv(workdir / "pseudo_labels.csv")]
    accuracy = results["pseudo_label_accuracy"]
    with np.load(workdir / "checkpoints/pseudo_labels.npz") as saved:
        assert 100 * saved["confidences"].mean() > accuracy + 15  # Before calibration.
    assert 100 * np.mean(confidences) == pytest.approx(accuracy, abs=7)
