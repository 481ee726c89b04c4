"""End-to-end runs, through the Python interface."""

import dataclasses
import logging
import os
import random
import re
import shutil

import keras
import numpy as np
import pytest
import tensorflow as tf
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from plml_tf import FewShotClassifier, experiment, main
from plml_tf.errors import UserError
from plml_tf.evaluation import few_shot
from plml_tf.evaluation.scoring import Validator
from plml_tf.experiment import novel_classes, outputs, stages
from plml_tf.experiment.workdir import Workdir
from plml_tf.heads.head import EXTRA_HEADS
from plml_tf.serving.metadata import ExportMetadata
from plml_tf.utils import files, hardware
from tests.support import (
    TWO_DEVICES,
    CosineHead,
    assert_same_arrays,
    create_tiny_config,
    create_tiny_flags,
    generate_textures,
    prepare_run,
    read_csv,
    write_class_directories,
    write_images,
)


def read_final_weights(workdir, stage="meta"):
    return files.read_arrays(workdir / f"checkpoints/{stage}-final.npz")


@pytest.fixture
def workdir_copy(finished_run, tmp_path):
    return shutil.copytree(finished_run, tmp_path / "run")


@pytest.fixture
def no_training(monkeypatch):
    monkeypatch.setattr(stages, "Trainer", None)


def test_results_have_every_mode_protocol_and_shot_count(finished_run):
    results = files.read_json(finished_run / "results.json")
    assert results["format_version"] == 1
    assert 0 <= results["base_accuracy"] <= 100
    assert 0 <= results["pseudo_label_accuracy"] <= 100
    rows = {(r["inference"], r["queries"], r["shots"]): r for r in results["few_shot"]}
    assert list(rows) == [
        (inference, queries, shots)
        for inference in ("inductive", "transductive", "semi_supervised")
        for queries in ("balanced", "dirichlet")
        for shots in (1, 5)
    ]
    episodes = read_csv(finished_run / "episode_scores.csv")
    for key, row in rows.items():
        matches = [e for e in episodes if (e["inference"], e["queries"], int(e["shots"])) == key]
        assert len(matches) == row["episodes"] == 20
        assert np.mean([float(e["accuracy"]) for e in matches]) == pytest.approx(
            row["accuracy"], 1e-3
        )


@pytest.mark.parametrize(
    ("stage", "stage_tags"),
    [
        ("pretrain", "loss/labeled loss/unlabeled pseudo_labels/accepted_share strong_views"),
        ("meta", "loss/few_shot loss/base episodes"),
    ],
)
def test_tensorboard_has_losses_learning_rate_and_images(finished_run, stage, stage_tags):
    tags = EventAccumulator(str(finished_run / "tensorboard" / stage)).Reload().Tags()["tensors"]
    shared = ["loss/total", "learning_rate", "accuracy/validation", "images_per_second"]
    assert set(tags) >= {*shared, *stage_tags.split()}


@pytest.mark.usefixtures("no_export")
def test_weights_do_not_depend_on_hidden_labels_or_test_images(
    image_directory, finished_run, tmp_path, monkeypatch
):
    split_images = novel_classes.split_images

    def split_and_tamper(pixels, *rest):
        pixels, rng = pixels[:], np.random.default_rng(0)
        split = split_images(pixels, *rest)
        for unseen in (split.novel, split.base_test):
            pixels[unseen.store_indices] = rng.integers(
                256, size=pixels[unseen.store_indices].shape
            )
        scrambled = rng.permutation(split.hidden_labels_for_diagnostics)
        return dataclasses.replace(split, hidden_labels_for_diagnostics=scrambled)

    monkeypatch.setattr(novel_classes, "split_images", split_and_tamper)
    results = experiment.run(create_tiny_config(image_directory), tmp_path)
    assert_same_arrays(read_final_weights(tmp_path), read_final_weights(finished_run))
    assert results != files.read_json(finished_run / "results.json")


@pytest.mark.usefixtures("no_export")
def test_episodes_do_not_depend_on_the_method_or_seed(image_directory, tmp_path, monkeypatch):
    sample_episodes, sampled = few_shot.sample_episodes, []

    def sample_and_record(images, *rest):
        episodes = sample_episodes(images, *rest)
        sampled.append(images.store_indices[np.hstack([episodes.support, episodes.query])].tolist())
        return episodes

    monkeypatch.setattr(few_shot, "sample_episodes", sample_and_record)
    for seed, (pretrain, meta) in enumerate([("base", "ep"), ("none", "proto")]):
        config = create_tiny_config(
            image_directory, seed=seed, pretrain__method=pretrain, meta__method=meta
        )
        results = experiment.run(config, tmp_path / meta)
    assert len(sampled) == 16
    assert sampled[:8] == sampled[8:]
    assert results["base_accuracy"] is results["pseudo_label_accuracy"] is None


@pytest.mark.usefixtures("no_export")
def test_run_neither_reads_nor_changes_the_global_random_generators(
    image_directory, finished_run, tmp_path
):
    def draw_numbers():
        tensors = tf.random.uniform([]), keras.random.uniform([])
        return [random.random(), np.random.random(), *map(float, tensors)]

    keras.utils.set_random_seed(123)
    expected = draw_numbers()
    keras.utils.set_random_seed(123)
    experiment.run(create_tiny_config(image_directory, eval__shots=(1,)), tmp_path)
    assert draw_numbers() == expected
    assert_same_arrays(read_final_weights(tmp_path), read_final_weights(finished_run))


def test_run_shorter_than_every_interval_is_evaluated_and_exported(image_directory, tmp_path):
    config = create_tiny_config(
        image_directory, "labels_only", validate_every=1000, checkpoint_every=1000
    )
    config.pretrain.steps = config.meta.steps = 1
    assert len(experiment.run(config, tmp_path)["few_shot"]) == 12
    assert (tmp_path / "export/saved_model.pb").exists()


def test_run_uses_every_gpu_by_default_and_scores_as_on_one(
    image_directory, tmp_path, monkeypatch, caplog
):
    monkeypatch.setattr(hardware, "list_gpu_names", lambda: TWO_DEVICES)
    with pytest.raises(
        UserError, match=r"batch_size=7 is not divisible by num_replicas=2.*distribute=off"
    ):
        experiment.run(create_tiny_config(image_directory, pretrain__batch_size=7), tmp_path)
    assert not list(tmp_path.iterdir())

    config = create_tiny_config(image_directory, pretrain__supervised_share=0.0, eval__episodes=200)
    with caplog.at_level("INFO", "plml_tf"):
        shared = experiment.run(config, tmp_path)
    assert "Devices: 2" in caplog.text
    assert files.read_json(tmp_path / "config.json")["meta"]["episodes_per_step"] == 2
    (tmp_path / "results.json").unlink()
    config.distribute = "off"
    assert experiment.run(config, tmp_path) == shared
    embed = tf.saved_model.load(str(tmp_path / "export")).signatures["embed"]
    assert np.isfinite(embed(images=tf.zeros([1, 16, 16, 3], tf.uint8))["embeddings"]).all()


def test_run_rescores_without_training(image_directory, workdir_copy, no_training):
    first = files.read_json(workdir_copy / "results.json")
    moved = shutil.copytree(image_directory, workdir_copy.parent / "moved")
    second = experiment.run(create_tiny_config(moved, eval__shots=(5, 2)), workdir_copy)
    assert second["few_shot"][0] == first["few_shot"][1]
    assert second["base_accuracy"] == first["base_accuracy"]


def test_run_rescores_when_the_images_at_eval_path_change(
    image_directory, workdir_copy, tmp_path, monkeypatch
):
    directory = write_class_directories(tmp_path / "other", list("abc"), 21, generate_textures)
    changes = {"eval.path": str(directory), "eval.shots": (1,), "eval.unlabeled": 0}
    config = create_tiny_config(image_directory, **changes, eval__dirichlet=0.0)
    first = experiment.run(config, workdir_copy)
    write_class_directories(directory, list("abc"), 21)
    second = experiment.run(config, workdir_copy)
    assert second["few_shot"][0]["accuracy"] > first["few_shot"][0]["accuracy"] + 20
    monkeypatch.setattr(outputs, "evaluate_heads", None)
    assert experiment.run(config, workdir_copy) == second


def test_run_calibrates_and_exports_each_plug_in_head_under_its_key(
    image_directory, workdir_copy, monkeypatch, caplog
):
    class StaticHead(CosineHead):
        def logits(self, task):
            return super().logits(task) / task.labels.shape[-1]

    heads = {"soft": CosineHead(10.0), "sharp": CosineHead(1000.0), "static": StaticHead(10.0)}
    for name, head in heads.items():
        monkeypatch.setitem(EXTRA_HEADS, name, head)
    config = create_tiny_config(image_directory, eval__extra_heads=tuple(heads), eval__shots=(1,))
    rows = experiment.run(config, workdir_copy)["few_shot"]
    errors = {row.get("variant"): row["calibration_error"] for row in rows}
    assert errors["sharp"] == pytest.approx(errors["soft"], abs=0.1)
    assert errors["static"] == pytest.approx(errors["soft"], abs=0.1)
    metadata = ExportMetadata.read(workdir_copy / "export")
    sharp, soft = (metadata.temperatures[f"{name}/inductive"] for name in ("sharp", "soft"))
    assert sum(sharp) == pytest.approx(100 * sum(soft), rel=0.01)
    assert [head["name"] for head in metadata.heads if head["is_extra"]] == ["soft", "sharp"]
    assert "'static' is scored but not exported" in caplog.text

    images, labels = generate_textures(3, 2), np.arange(3, dtype=np.int32)
    classifier = FewShotClassifier.load(workdir_copy / "export", "sharp").fit(images[:, 0], labels)
    model = tf.saved_model.load(str(workdir_copy / "export"))
    expected = model.signatures["sharp"](
        support_images=images[:, 0], support_labels=labels, query_images=images[:, 1]
    )["probabilities"]
    assert classifier.calibrated
    np.testing.assert_allclose(classifier.predict_proba(images[:, 1]), expected, atol=1e-5)


def test_run_exports_the_frozen_preset_unless_training_wins_significantly(
    image_directory, tiny_preset, tmp_path, monkeypatch
):
    exported = []

    def record_export(learner, _, directory, *args, **kwargs):
        directory.mkdir(exist_ok=True)
        exported.append(np.any(learner.embed.__self__.kernel))

    monkeypatch.setattr(outputs, "export_learner", record_export)
    changes = {"backbone.name": tiny_preset, "pretrain.method": "none", "meta.method": "proto"}
    for seed, (trained, expected) in enumerate(
        [([60, 52, 62], "frozen"), ([60, 61, 62], "trained")]
    ):
        accuracies = iter([np.full(3, 57.75), np.float64(trained)])
        monkeypatch.setattr(Validator, "score_classes", lambda _, it=accuracies: next(it))
        config = create_tiny_config(image_directory, **changes, eval__seed=seed, eval__unlabeled=0)
        comparison = experiment.run(config, tmp_path)["validation"]
        assert comparison["trained"] > comparison["frozen"]
        assert comparison["exported"] == expected
    assert exported == [False, True]


def test_validation_split_scores_only_validation_classes(
    image_directory, workdir_copy, monkeypatch
):
    config, scored = create_tiny_config(image_directory, eval__split="validation"), []
    monkeypatch.setattr(
        outputs, "evaluate_heads", lambda _, images, *rest: scored.append(images) or []
    )
    results = experiment.run(config, workdir_copy)
    assert scored[0].class_names == prepare_run(config).split.validation.class_names
    assert results["base_accuracy"] is results["pseudo_label_accuracy"] is None


@pytest.mark.usefixtures("no_export")
def test_pretrained_from_gives_the_same_weights(image_directory, finished_run, tmp_path):
    experiment.run(create_tiny_config(image_directory, pretrained_from=str(finished_run)), tmp_path)
    assert not (tmp_path / "tensorboard/pretrain").exists()
    assert_same_arrays(read_final_weights(tmp_path), read_final_weights(finished_run))

    config = create_tiny_config(
        image_directory, pretrained_from=str(finished_run), data__split_seed=1
    )
    with pytest.raises(UserError, match=r"data\.split_seed=1 differs from the saved value 0"):
        experiment.run(config, tmp_path / "other")


def test_workdir_rejects_another_run(image_directory, workdir_copy, tmp_path, no_training):
    before = (workdir_copy / "config.json").read_text()
    with pytest.raises(UserError, match=r"meta\.steps=5 differs from the saved value 4"):
        experiment.run(create_tiny_config(image_directory, meta__steps=5), workdir_copy)
    with pytest.raises(UserError, match="images or their classes have changed"):
        experiment.run(
            create_tiny_config(write_class_directories(tmp_path / "new", None, 21)), workdir_copy
        )
    lock = Workdir(workdir_copy).acquire_lock(
        prepare_run(create_tiny_config(image_directory)).context.record
    )
    with lock, pytest.raises(UserError, match=rf"Another process \({os.getpid()} on "):
        experiment.run(create_tiny_config(image_directory), workdir_copy)
    assert (workdir_copy / "config.json").read_text() == before

    (workdir_copy / "config.json").write_text('{"format_version": 99}')
    with pytest.raises(UserError, match="format version 99"):
        experiment.run(create_tiny_config(image_directory), workdir_copy)
    (workdir_copy / "config.json").unlink()
    with pytest.raises(UserError, match=r"but no config\.json"):
        experiment.run(create_tiny_config(image_directory), workdir_copy)


@pytest.mark.parametrize(
    "name", ["pseudo_labels.csv", "episode_scores.csv", "report.html", "results.json"]
)
def test_run_refuses_to_replace_an_edited_output(image_directory, workdir_copy, name):
    path = workdir_copy / name
    path.write_text(expected := path.read_text() + "\n")
    assert experiment.run(create_tiny_config(image_directory), workdir_copy)  # Nothing is written.
    with pytest.raises(UserError, match=f"{name} has content.*--overwrite"):
        experiment.run(create_tiny_config(image_directory, eval__seed=1), workdir_copy)
    assert path.read_text() == expected
    assert (workdir_copy / "results.json").exists()


def test_main_overwrite_flag_replaces_edited_outputs_but_not_a_reused_export(
    image_directory, workdir_copy, capsys, monkeypatch
):
    logger = logging.getLogger("plml_tf")
    for name in ("handlers", "propagate"):  # Restores what `main` configures.
        monkeypatch.setattr(logger, name, getattr(logger, name))
    table, notes = workdir_copy / "pseudo_labels.csv", workdir_copy / "export/notes.txt"
    expected = table.read_text()
    table.write_text("edited")
    notes.write_text("added")
    argv = [
        "main",
        *create_tiny_flags(image_directory),
        f"--workdir={workdir_copy}",
        "--config.eval.seed=1",
    ]
    assert main.main([*argv, "--overwrite"]) == 0
    assert table.read_text() == expected
    assert main.main([*argv, "--config.eval.extra_heads=('bd_cspn',)"]) == 1
    assert "notes.txt" in capsys.readouterr().err
    assert notes.read_text() == "added"


def test_split_excludes_training_images_from_scoring(image_directory, tmp_path, caplog):
    directory = shutil.copytree(image_directory, tmp_path / "images")
    config = create_tiny_config(
        directory, eval__unlabeled=2, data__unlabeled_path=str(tmp_path / "unlabeled")
    )
    before = prepare_run(create_tiny_config(directory)).split
    write_images(tmp_path / "unlabeled", before.novel.take([0, 25]))
    with caplog.at_level("INFO", "plml_tf"):
        after = prepare_run(config).split
    assert (
        after.novel.store_indices.tolist()
        == np.delete(before.novel.store_indices, [0, 25]).tolist()
    )
    assert len(after.training.unlabeled) == len(before.training.unlabeled) + 2
    assert "2 images of the novel split" in caplog.text


def test_report_shows_curves_classes_pseudo_labels_and_episodes(finished_run):
    page = (finished_run / "report.html").read_text()
    assert re.findall(r'<h2 id="(.*?)"', page) == [
        *("scores", "classes", "confusions", "calibration", "coverage"),
        *("pseudo-labels", "training", "episodes"),
    ]
    assert not re.search(r'(src|href)="(?!data:|#)', page)
    confidences = [float(row["confidence"]) for row in read_csv(finished_run / "pseudo_labels.csv")]
    assert len(confidences) == 130
    assert confidences == sorted(confidences)


def test_workdir_rejects_a_removed_override(image_directory, workdir_copy, no_training):
    with pytest.raises(UserError, match=r"meta\.steps=\d+ differs from the saved value 4"):
        experiment.run(create_tiny_config(image_directory, meta__steps=None), workdir_copy)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"meta__label_alpha": 1.0}, "meta.label_alpha is 1.0; it must be above 0 and below 1"),
        ({"meta__embedding_alpha": 1.0}, "meta.embedding_alpha is 1.0"),
        ({"meta__learning_rate": float("nan")}, "meta.learning_rate is nan"),
        ({"meta__method": "plml"}, "meta.method is 'plml'; it must be one of: none, proto"),
        ({"meta__optimizer": "lion"}, "meta.optimizer.*'lion'"),
        ({"pretrain__schedule": "steps"}, "pretrain.schedule.*'steps'"),
        ({"backbone__name": "conv5"}, "backbone.name is 'conv5'"),
        ({"eval__extra_heads": ("mine",)}, "eval.extra_heads is 'mine'"),
        ({"pretrain__method": "none"}, "trains on pseudo-labels"),
        ({"data__labels_per_class": 0}, "needs unlabeled images"),
        ({"data__labels_per_class": 17}, "Base class 'class.*' has 20 images and needs 21"),
        ({"meta__method": "ep", "meta__queries": 15}, "labeled base split has 6 .* need 17"),
        ({"meta__queries": 100}, "208 images to train on and an episode needs 306"),
        ({"validation__ways": 5}, "validation split has 3 classes .* validation.ways"),
        ({"eval__unlabeled": 10}, "novel split has 20 images and episodes need 24.*eval.unlabeled"),
        ({"eval__ablations": ("w_ap",)}, "of the MAML family, but meta.method=plml_ep"),
        ({"meta__method": "boil", "eval__ways": 4}, "eval.ways=4 exceeds meta.ways=3"),
        ({"pretrained_from": "nowhere"}, "holds no finished pretraining"),
    ],
)
def test_run_rejects_invalid_settings_before_writing(image_directory, tmp_path, changes, message):
    with pytest.raises(UserError, match=message):
        experiment.run(create_tiny_config(image_directory, **changes), tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_stage_defaults_come_from_the_method(image_directory):
    config = create_tiny_config(image_directory, "plml")
    config.pretrain.steps = None
    assert prepare_run(config).config.pretrain.steps == 400_000
    config.pretrain.method = "base"
    settings = prepare_run(config).config.pretrain
    assert (settings.learning_rate, settings.batch_size, settings.steps) == (0.1, 8, 200)
    assert "threshold" not in settings
