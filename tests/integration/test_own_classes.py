"""The recipe own_images, from directories to results, report and export."""

import copy
import functools
import logging
import re
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageOps

from plml_tf import experiment
from plml_tf.errors import UserError
from plml_tf.experiment import own_classes, stages
from plml_tf.experiment.workdir import Workdir
from plml_tf.heads.head import EXTRA_HEADS
from plml_tf.report.result_tables import format_results
from plml_tf.serving.classifier import FewShotClassifier
from plml_tf.serving.metadata import ExportMetadata
from plml_tf.serving.training_hashes import TrainingHashes
from plml_tf.utils import files, randomness
from plml_tf.utils.spreadsheets import unescape_formula, write_csv
from tests.support import (
    CosineHead,
    create_own_images_config,
    generate_color_images,
    generate_scenes,
    prepare_run,
    read_csv,
    write_class_directories,
    write_images,
)

NAMES = ["=1+1", "<b>x", "é, 字/deep", *(f"class{index}" for index in range(10))]
IMAGES = generate_color_images(15, 24)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """Returns unbalanced classes beside unlabeled images, which include two unknown classes."""
    root = tmp_path_factory.mktemp("own_images")
    for index, name in enumerate(NAMES):
        write_images(root / name, IMAGES[index, : 1 + index % 6])
    write_images(root / "unlabeled", np.vstack([*IMAGES[:, 10:20], IMAGES[0, :1]]))
    return root


@pytest.fixture(scope="module")
def config(tiny_preset, data):
    return create_own_images_config(tiny_preset, data, data__unlabeled_path=str(data / "unlabeled"))


@pytest.fixture(scope="module")
def workdir(config, tmp_path_factory):
    directory = tmp_path_factory.mktemp("own_run")
    experiment.run(config, directory)
    return directory


@pytest.fixture
def log(caplog):
    caplog.set_level(logging.INFO, "plml_tf")
    return caplog


def test_results_list_each_candidate_and_the_exported_one(workdir):
    results = files.read_json(workdir / "results.json")
    summary = results["own_classes"]
    accuracies = {row["name"]: row["accuracy"] for row in summary["candidates"]}
    assert list(accuracies) == ["kernel_ridge", "refined", "logistic", "plml"]
    assert accuracies[summary["exported"]] >= accuracies["kernel_ridge"]
    assert results["base_accuracy"] == summary["estimate"]["accuracy"]
    assert summary["classes"] == 13
    assert 35 < summary["held_out"] <= 40  # Of 43: a class's only image is never held out.
    assert {row["ways"] for row in results["few_shot"]} == {5}
    assert results["calibrated"]
    assert "calibration error" in format_results(results)


def test_export_preserves_the_class_names(workdir):
    classifier = FewShotClassifier.load(workdir / "export")
    assert sorted(classifier.classes_) == sorted(NAMES)
    assert classifier.score(np.vstack(IMAGES[:13, 20:]), np.repeat(NAMES, 4)) > 0.7


def test_pseudo_labels_match_the_export_in_order_of_confidence(workdir):
    rows = read_csv(workdir / "pseudo_labels.csv")
    assert len(rows) == 150  # Without the copy of a labeled image.
    confidences = [float(row["confidence"]) for row in rows]
    assert confidences == sorted(confidences)
    classifier = FewShotClassifier.load(workdir / "export")
    probabilities = classifier.predict_proba([row["path"] for row in rows])
    labels = classifier.classes_[probabilities.argmax(1)]
    assert [unescape_formula(row["label"]) for row in rows] == labels.tolist()
    assert (probabilities.max(1) > np.array(confidences) - 1e-4).all()
    assert "'=1+1" in {row["label"] for row in rows}


def test_report_escapes_class_names_and_omits_directories(workdir, data):
    page = (workdir / "report.html").read_text(encoding="utf-8")
    assert "&lt;b&gt;x" in page
    assert "<b>" not in page
    assert str(data) not in page


def test_report_leads_with_the_classifier_and_ends_with_episodes(workdir):
    page = (workdir / "report.html").read_text(encoding="utf-8")
    assert re.findall(r'<h2 id="(.*?)"', page) == [
        *("scores", "classes", "confusions", "calibration", "coverage", "labels"),
        *("pseudo-labels", "training", "few-shot", "episodes"),
    ]
    assert page.index("Expected accuracy") < page.index('id="classes"') < page.index("5-way")


def test_export_records_the_hashes_of_its_training_images(config, workdir):
    task = prepare_run(config)
    indices = task.data.labeled.store_indices, task.data.unlabeled.store_indices
    expected = TrainingHashes.from_store(task.context.inputs.store, *indices)
    assert TrainingHashes.read(workdir / "export") == expected


@pytest.mark.usefixtures("no_export")
def test_expected_accuracy_follows_the_unlabeled_images_when_the_labeled_ones_are_hard(
    tiny_preset, tmp_path, monkeypatch
):
    # The easy images are so similar that they would count as near-duplicates.
    monkeypatch.setattr(own_classes, "group_near_duplicates", lambda y, *_: np.arange(len(y)))
    rng = np.random.default_rng(0)

    def generate_images(offsets):
        """The class is the sign of the offset from gray, so a small offset makes a hard image."""
        noise = rng.normal(0, 10, (len(offsets), 16, 16, 3))
        return np.uint8(128 + noise + np.reshape(offsets, (-1, 1, 1, 1)) * [1, 0, -1])

    for name, sign in {"blue": -1, "red": 1}.items():
        offsets = [*rng.normal(0, 2, 24), *(sign * rng.uniform(40, 60, 16))]
        write_images(tmp_path / "labeled" / name, generate_images(offsets))
        write_images(tmp_path / "unlabeled" / name, generate_images(sign * rng.uniform(40, 60, 75)))
    config = create_own_images_config(tiny_preset, tmp_path / "labeled", meta__method="none")
    config.data.unlabeled_path = str(tmp_path / "unlabeled")
    results = experiment.run(config, tmp_path / "run")
    rows = read_csv(tmp_path / "run/pseudo_labels.csv")
    actual = 100 * np.mean([row["label"] == Path(row["path"]).parent.name for row in rows])
    cross_validated = max(row["accuracy"] for row in results["own_classes"]["candidates"])
    assert cross_validated < actual - 15
    assert abs(results["base_accuracy"] - actual) < (actual - cross_validated) / 2


@pytest.mark.usefixtures("no_export")
def test_partly_filled_table_trains_and_lists_wrong_and_conflicting_labels(
    tiny_preset, tmp_path, log
):
    paths = write_images(tmp_path / "images", [*np.vstack(IMAGES[:3, :12]), IMAGES[2, 0]])
    labels = [*(["a"] * 8 + [""] * 4), *(["b"] * 8 + [""] * 4), *(["c"] * 8 + [""] * 4), "a"]
    labels[3] = "b"
    write_csv(tmp_path / "labels.csv", ["path", "label"], zip(map(str, paths), labels, strict=True))
    config = create_own_images_config(tiny_preset, tmp_path / "labels.csv", meta__method="none")
    summary = experiment.run(config, tmp_path / "run")["own_classes"]
    assert (summary["suspect_labels"], summary["conflicting_labels"]) == (2, 1)
    suspects = read_csv(tmp_path / "run/suspect_labels.csv")[:2]
    actual = {(row["path"], row["suggested_label"]) for row in suspects}
    assert actual == {(str(paths[3]), "a"), (str(paths[-1]), "c")}
    assert re.search(r"Identical images have different labels: .*36\.png.*24\.png", log.text)
    assert len(read_csv(tmp_path / "run/pseudo_labels.csv")) == 12


@pytest.mark.parametrize("name", ["images", "labels.csv"])
def test_images_without_any_label_point_to_suggest(tiny_preset, tmp_path, name):
    paths = write_images(tmp_path / "images", IMAGES[0, :3])
    write_csv(tmp_path / "labels.csv", ["path", "label"], [[str(path), ""] for path in paths])
    with pytest.raises(UserError, match=r"python -m plml_tf\.suggest"):
        prepare_run(create_own_images_config(tiny_preset, tmp_path / name))


def test_new_workdir_decodes_and_embeds_only_new_images(workdir, tiny_preset, data, tmp_path, log):
    extended = shutil.copytree(data, tmp_path / "extended")
    (extended / "unlabeled/00.png").rename(extended / NAMES[0] / "labeled.png")
    write_images(extended / "new class", IMAGES[13, :2])
    config = create_own_images_config(
        tiny_preset, extended, data__unlabeled_path=str(extended / "unlabeled")
    )
    with pytest.raises(UserError, match=r"images or their classes have changed.*new work dir"):
        experiment.run(config, workdir)
    config.validate_every = 0
    experiment.run(config, tmp_path / "run")
    assert "Decoded 2 new images" in log.text
    assert "Embedded 2 new images" in log.text


def test_finished_run_is_not_trained_again(config, workdir, tmp_path, monkeypatch):
    monkeypatch.setattr(stages, "Trainer", None)
    run_copy = shutil.copytree(workdir, tmp_path / "copy")
    shutil.rmtree(run_copy / "export")
    assert experiment.run(config, run_copy) == files.read_json(workdir / "results.json")


def test_eval_settings_change_neither_the_splits_nor_the_model(
    config, workdir, tmp_path, monkeypatch
):
    monkeypatch.setattr(stages, "Trainer", None)  # A changed split would be trained again.
    monkeypatch.setitem(EXTRA_HEADS, "mine", CosineHead(10.0))
    config, run_copy = copy.deepcopy(config), shutil.copytree(workdir, tmp_path / "copy")
    changes = {"shots": (1,), "queries": 1, "unlabeled": 0, "dirichlet": 0.0, "seed": 1}
    config.eval.update(changes, extra_heads=("centered_prototypes", "mine"))
    actual, expected = experiment.run(config, run_copy), files.read_json(workdir / "results.json")
    assert actual["own_classes"] == expected["own_classes"]
    assert actual["validation"] == expected["validation"]
    assert [row.get("variant") for row in actual["few_shot"][-2:]] == [*config.eval.extra_heads]
    metadata = ExportMetadata.read(run_copy / "export")
    assert {"centered_prototypes/inductive", "mine/inductive"} <= metadata.temperatures.keys()
    assert metadata.heads[-1]["name"] == "mine"


def test_checkpoints_of_another_split_are_not_reused(config, workdir, tmp_path, monkeypatch):
    run_copy = shutil.copytree(workdir, tmp_path / "copy")
    (run_copy / "results.json").unlink()
    monkeypatch.setattr(
        randomness, "create_rng", functools.partial(shift_seed, randomness.create_rng)
    )
    monkeypatch.setattr(stages.StageRunner, "_run_trainer", lambda _, name, *rest: sys.exit(name))
    with pytest.raises(SystemExit, match="meta-fold1"):
        experiment.run(config, run_copy)


def shift_seed(create_rng, seed, purpose, *rest):
    return create_rng(seed + (purpose == "folds"), purpose, *rest)


@pytest.mark.usefixtures("no_export")
def test_augmented_copies_do_not_inflate_the_cross_validated_accuracy(tiny_preset, tmp_path):
    for index, scene in enumerate(generate_scenes(40, (48, 48))):
        # Random classes, and a tint per scene by which any backbone recognizes its copies.
        tint = np.random.default_rng(index).uniform(0.3, 1, 3)
        copies = [scene, ImageOps.mirror(scene), scene.rotate(90), scene.rotate(12)]
        for number, image in enumerate(copies):
            path = tmp_path / f"images/{index % 10}/{index}-{number}.png"
            path.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(np.uint8(tint * image)).save(path)
    config = create_own_images_config(
        tiny_preset, tmp_path / "images", meta__method="none", data__image_size=48
    )
    summary = experiment.run(config, tmp_path / "run")["own_classes"]
    assert 20 <= summary["held_out"] <= 40
    assert all(row["interval"][0] <= 10 for row in summary["candidates"])


def test_too_few_images_export_the_default_head_uncalibrated(tiny_preset, tmp_path, log):
    directory = write_class_directories(tmp_path / "few", ["cat", "dog"], images_per_class=3)
    results = experiment.run(create_own_images_config(tiny_preset, directory), tmp_path / "run")
    assert results["own_classes"]["exported"] == "kernel_ridge"
    assert "uncalibrated" in format_results(results)
    assert "Only 6 distinct images" in log.text
    classifier = FewShotClassifier.load(tmp_path / "run/export")
    assert classifier.predict(directory).tolist() == ["cat"] * 3 + ["dog"] * 3


@pytest.mark.usefixtures("no_export")
def test_burst_shots_do_not_inflate_the_cross_validated_accuracy(tiny_preset, tmp_path):
    rng = np.random.default_rng(0)
    for name in "ab":
        shots = rng.integers(8, 248, (20, 1, 16, 16, 3)) + rng.integers(-3, 4, (20, 4, 16, 16, 3))
        write_images(tmp_path / "bursts" / name, np.uint8(np.vstack(shots)))
    config = create_own_images_config(tiny_preset, tmp_path / "bursts", meta__method="none")
    summary = experiment.run(config, tmp_path / "run")["own_classes"]
    assert summary["held_out"] == 40
    assert all(row["interval"][0] < 50 for row in summary["candidates"])


@pytest.mark.usefixtures("no_export")
def test_harmful_finetuning_is_not_exported(tiny_preset, tmp_path):
    directory = write_class_directories(tmp_path / "images", list("abcdefgh"), images_per_class=25)
    config = create_own_images_config(
        tiny_preset, directory, backbone__finetune=True, meta__learning_rate=0.3
    )
    summary = experiment.run(config, tmp_path / "run")["own_classes"]
    accuracies = {row["name"]: row["accuracy"] for row in summary["candidates"]}
    assert accuracies["plml"] < accuracies[summary["exported"]]
    assert not (tmp_path / "run/checkpoints/meta-final.npz").exists()


def test_finetuned_classifier_is_exported_beside_the_frozen_backbone(
    tiny_preset, tmp_path, monkeypatch
):
    monkeypatch.setattr(own_classes, "select_candidate", lambda _: "plml")
    monkeypatch.setitem(own_classes._MIN_HELD_OUT_TOTAL, "pixels", 1)
    directory = write_class_directories(tmp_path / "images", list("abc"), images_per_class=12)
    config = create_own_images_config(
        tiny_preset, directory, backbone__finetune=True, meta__steps=1
    )
    assert experiment.run(config, tmp_path / "run")["own_classes"]["exported"] == "plml"
    classifier, images = FewShotClassifier.load(tmp_path / "run/export"), IMAGES[:3, :2]
    assert classifier.predict(directory).tolist() == np.repeat(list("abc"), 12).tolist()
    assert classifier.fit(images[:, 0], [0, 1, 2]).predict(images[:, 1]).tolist() == [0, 1, 2]


def test_label_table_trains_from_scratch(tmp_path):
    images = generate_color_images(4, 60)
    paths = write_images(tmp_path / "all", np.vstack(images))
    labels = np.where(np.arange(240) % 60 < 50, np.repeat(["007", "NA", "a", "b"], 60), "")
    lines = [f"all\\{path.name};{label}" for path, label in zip(paths, labels, strict=True)]
    (tmp_path / "labels.csv").write_text("\r\n".join(["Path;Label", *lines]), encoding="utf-8-sig")
    config = create_own_images_config(
        "conv4", tmp_path / "labels.csv", pretrain__steps=30, pretrain__view="weak"
    )
    config.data.missing_labels = "class"
    summary = experiment.run(config, tmp_path / "run")["own_classes"]
    assert [row["name"] for row in summary["candidates"]] == [
        "kernel_ridge",
        "refined",
        "logistic",
        "plml",
    ]
    predictions = FewShotClassifier.load(tmp_path / "run/export").predict(images[:, -1])
    assert predictions.tolist() == ["007", "NA", "a", "b"]


@pytest.mark.parametrize(
    ("changes", "saved_defaults", "expected"),
    [
        ({"data.labels_per_class": 5}, {}, ("self_training", "muon")),
        ({}, {}, ("base", "muon")),
        ({"data.labels_per_class": 5, "pretrain.learning_rate": 0.05}, {}, ("base", "sgd")),
        ({"data.labels_per_class": 5}, {"method": "base", "optimizer": "sgd"}, ("base", "sgd")),
    ],
)
def test_auto_pretraining_depends_on_the_unlabeled_count_and_the_saved_method(
    image_directory, monkeypatch, changes, saved_defaults, expected
):
    config = create_own_images_config("conv4", image_directory, **changes)
    monkeypatch.setattr(Workdir, "read_stage_defaults", lambda _: {"pretrain": saved_defaults})
    settings = prepare_run(config).config.pretrain
    assert (settings.method, settings.optimizer) == expected


@pytest.mark.usefixtures("no_export")
def test_test_split_is_scored_and_not_trained_on(tiny_preset, tmp_path, log):
    root = tmp_path / "images"
    for index, name in enumerate(["cat", "dog"]):
        write_images(root / "train" / name, IMAGES[index, :10])
        write_images(root / "valid" / name, IMAGES[index, 10:12])
        # Four images of the class, one of the other class, and a copy of a training image.
        test_images = [*IMAGES[index, 12:16], IMAGES[1 - index, 16], IMAGES[index, 0]]
        write_images(root / "test" / name, test_images)
    write_images(tmp_path / "unlabeled", IMAGES[0, [12, 20]])
    config = create_own_images_config(tiny_preset, root, meta__method="none")
    config.data.unlabeled_path = str(tmp_path / "unlabeled")
    prepared = prepare_run(config)
    assert (len(prepared.data.labeled), len(prepared.data.unlabeled)) == (24, 1)

    results = experiment.run(config, tmp_path / "run")
    test = results["own_classes"]["test"]
    assert test["excluded"] == 12 - test["images"] >= 2
    assert test["accuracy"] == pytest.approx(100 * (1 - 2 / test["images"]), abs=0.01)
    page = (tmp_path / "run/report.html").read_text()
    for text in (log.text, page):
        assert "12 images of the test split are not trained on" in text
    for text in (format_results(results), page):
        assert f"the exported model scores {test['accuracy']:.1f}% (95% interval" in text


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({}, r"(?s)1 of the images.*b/00\.png"),
        ({"data__skip_unreadable": True}, "No image of these classes can be read: b"),
        ({"data__unlabeled_path": "nowhere"}, "data.unlabeled_path .*nowhere does not exist"),
        ({"eval__split": "validation"}, "eval.split='validation' is not supported"),
        ({"eval__ablations": ("w_ap",)}, "eval.ablations=.* is not supported"),
        ({"eval__max_picks": (1,)}, "eval.max_picks=.* is not supported"),
        ({"eval__extra_heads": ("unknown",)}, "eval.extra_heads is 'unknown'"),
        ({"meta__method": "maml"}, "It must be plml_proto"),
        ({"backbone__name": "conv4", "data__path": ""}, "has no pretrained weights"),
        ({"data__path": "", "data__unlabeled_path": "unlabeled"}, "data.path is ''"),
    ],
)
def test_run_rejects_invalid_settings_before_writing(tiny_preset, tmp_path, changes, message):
    directory = write_class_directories(tmp_path / "images", ["a", "b"], images_per_class=1)
    (directory / "b/00.png").write_bytes(b"")
    with pytest.raises(UserError, match=message):
        experiment.run(
            create_own_images_config(tiny_preset, directory, **changes), tmp_path / "run"
        )
    assert not (tmp_path / "run").exists()
