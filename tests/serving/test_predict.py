"""Prediction from Python, from the command line, and from a saved classifier."""

import io
import logging
import re
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
from ai_edge_litert.interpreter import Interpreter
from PIL import Image

import plml_tf
from plml_tf import predict
from plml_tf.data.sources.reader_options import DEFAULT_OPTIONS
from plml_tf.errors import UserError
from plml_tf.evaluation.out_of_distribution import OODDetector
from plml_tf.serving.inputs import read_support_set
from plml_tf.serving.label_encoding import encode_labels
from plml_tf.serving.loaded_model import LoadedExport, _SharedExport
from plml_tf.utils import files
from tests.support import generate_color_images, read_csv, run_python, write_images

NAMES = np.array(["<b>x", "=1+1", "é, 字"])
IMAGES = generate_color_images(3, 12, size=20)
SUPPORT, LABELS = np.vstack([IMAGES[0, :1], IMAGES[1, :4], IMAGES[2, :3]]), NAMES.repeat([1, 4, 3])
QUERY, QUERY_LABELS = np.vstack(IMAGES[:, 4:]), NAMES.repeat(8)
SIGNATURE_INPUTS = {
    "support_images": SUPPORT,
    "support_labels": np.int32(np.searchsorted(NAMES, LABELS)),
    "query_images": QUERY,
}


@pytest.fixture(scope="module")
def export(finished_run):
    return finished_run / "export"


@pytest.fixture(scope="module")
def fitted(export):
    return plml_tf.FewShotClassifier.load(export).fit(SUPPORT, LABELS)


@pytest.fixture(scope="module")
def classifier(export):
    """For tests that call `fit` first."""
    return plml_tf.FewShotClassifier.load(export)


@pytest.fixture(scope="module")
def signatures(export):
    return tf.saved_model.load(str(export)).signatures


@pytest.fixture
def run_predict(export, tmp_path, monkeypatch, capsys):
    """Runs the command line on support and query directories. Returns (status, stderr)."""
    monkeypatch.chdir(tmp_path)
    for attribute in ("handlers", "propagate", "level"):  # The command sets them.
        log = logging.getLogger("plml_tf")
        monkeypatch.setattr(log, attribute, getattr(log, attribute))
    for name in NAMES:
        write_images(tmp_path / "support" / name, SUPPORT[name == LABELS])
    write_images(tmp_path / "query", QUERY)
    return lambda flags: (
        predict.main(["predict", f"--model={export}", *flags.split()]),
        capsys.readouterr().err,
    )


def test_predict_proba_matches_the_default_signature(fitted, signatures):
    expected = signatures["serving_default"](**SIGNATURE_INPUTS)
    np.testing.assert_allclose(fitted.predict_proba(QUERY), expected["probabilities"], atol=1e-4)
    assert fitted.classes_.tolist() == NAMES.tolist()
    assert fitted.score(QUERY, QUERY_LABELS) == 1
    assert fitted.calibrated


def test_predict_proba_accepts_paths_pillow_images_and_arrays(fitted, tmp_path):
    (path,) = write_images(tmp_path, QUERY[:1])
    opaque = np.dstack([QUERY[0], np.full((20, 20), 255, np.uint8)])
    images = [QUERY[0], path, str(path), Image.open(path), opaque]
    probabilities = fitted.predict_proba(images)
    np.testing.assert_allclose(probabilities, probabilities[[0] * 5], atol=1e-5)
    assert fitted.predict_proba([]).shape == (0, 3)


def test_predict_replaces_a_transductive_head_beyond_its_limit(classifier, caplog):
    classifier.fit(SUPPORT, [7, *[3] * 4, *[5] * 3])
    assert classifier.predict([QUERY[0]] * 10_000, transductive=True).tolist() == [7] * 10_000
    assert "at most 10000 images, and this task has 10008" in caplog.text


@pytest.mark.parametrize(
    ("images", "labels", "message"),
    [
        (SUPPORT / 255, LABELS, r"(?s)8 of the images.*support\[0\]: it is float64"),
        (SUPPORT, LABELS[1:], "8 images, and labels of shape"),
        (SUPPORT[0], LABELS, "is one image"),
        (SUPPORT, [-1, 1] * 4, "-1 mean unlabeled"),
        (SUPPORT, ["a", "A"] * 4, r"'A' \(labels\[1\].*label_case=distinct"),
        (SUPPORT, ["a", "nan"] * 4, "missing_labels=unlabeled"),
        (SUPPORT, None, "needs labels"),
    ],
)
def test_fit_rejects_an_invalid_support_set_and_keeps_the_previous_fit(
    fitted, images, labels, message
):
    with pytest.raises(UserError, match=message):
        fitted.fit(images, labels)
    assert fitted.predict(QUERY[:1]) == NAMES[:1]


@pytest.mark.parametrize(
    ("labels", "expected"),
    [
        (["b", None, "a", " ", float("nan"), -1], (["a", "b"], [1, -1, 0, -1, -1, -1])),
        (np.array([[10], [-1], [2]]), ([2, 10], [1, -1, 0])),
        (np.float32([1, np.nan, 0]), ([0, 1], [1, -1, 0])),
        (tf.constant([5, 3]), ([3, 5], [1, 0])),
        (["1", 1.0, "caf\xe9", "cafe\u0301"], (["1", "caf\xe9"], [0, 0, 1, 1])),
    ],
)
def test_encode_labels_treats_missing_values_as_unlabeled(labels, expected):
    classes, indices = encode_labels(labels, len(labels), DEFAULT_OPTIONS)
    assert (classes.tolist(), indices) == expected


def test_fit_uses_images_with_missing_labels_as_unlabeled(classifier):
    expected = classifier.fit(SUPPORT, LABELS, unlabeled=QUERY).predict_proba(QUERY)
    classifier.fit([*SUPPORT, *QUERY], [*LABELS, *[None, "", np.nan] * 8])
    np.testing.assert_array_equal(classifier.predict_proba(QUERY), expected)


@pytest.mark.parametrize("names", [["1", "2", "10"], ["001", "002", "010"]])
def test_score_matches_integers_to_numbered_classes(classifier, names):
    classifier.fit(SUPPORT, np.repeat(names, [1, 4, 3]))
    labels = np.int32(classifier.predict(QUERY))
    labels[:6] = np.where(labels[:6] == 1, 2, 1)
    assert classifier.score(QUERY, labels) == classifier.score(QUERY, labels[:, None]) == 18 / 24
    assert classifier.score(QUERY, [None] * 4 + labels[4:].tolist()) == 18 / 20
    with pytest.raises(UserError, match=r"24 images, and labels of shape \(1,\)"):
        classifier.score(QUERY, [1])
    with pytest.raises(UserError, match="labels x are not among the classes"):
        classifier.score(QUERY, ["x"] * 24)


@pytest.mark.parametrize("shape", [(32, 32), (32, 32, 1), (3, 32, 32), (2, 3, 32, 32)])
def test_predict_names_the_shape_of_an_array_that_is_not_a_batch(fitted, shape):
    with pytest.raises(UserError, match=re.escape(str(shape[-3:]))):
        fitted.predict(np.zeros(shape, np.uint8))


def test_read_support_set_excludes_test_images_and_duplicate_paths(tmp_path):
    for name in ("train/a", "train/b", "valid/b", "test/a", "test/0", "train/extra"):
        write_images(tmp_path / name, QUERY[:1])

    def list_directories(images):
        return [Path(image.file).parent.relative_to(tmp_path).as_posix() for image in images]

    actual = read_support_set(tmp_path, None, tmp_path / "train/extra", DEFAULT_OPTIONS)
    assert actual.classes[[image.label for image in actual.labeled]].tolist() == ["a", "b", "b"]
    assert list_directories(actual.labeled) == ["train/a", "train/b", "valid/b"]
    assert list_directories(actual.unlabeled) == ["train/extra"]
    assert read_support_set(tmp_path, None, tmp_path, DEFAULT_OPTIONS).unlabeled == []


@pytest.mark.parametrize("inference", ["transductive", "semi_supervised"])
def test_classifier_uses_the_exported_head(classifier, signatures, caplog, inference):
    unlabeled = {"unlabeled_images": QUERY[::2]} if inference == "semi_supervised" else {}
    expected = signatures[inference](**SIGNATURE_INPUTS, **unlabeled)["probabilities"]
    classifier.fit(SUPPORT, LABELS, *unlabeled.values())
    with caplog.at_level(logging.INFO, "plml_tf"):
        actual = classifier.predict_proba(QUERY, transductive=not unlabeled)
    np.testing.assert_allclose(actual, expected, atol=1e-4)
    assert f"label_propagation ({inference})" in caplog.text


def test_classifier_disables_tensor_float_while_it_computes(classifier, monkeypatch):
    states = []

    def record_state(function):
        is_enabled = tf.config.experimental.tensor_float_32_execution_enabled
        return lambda *arguments: states.append(is_enabled()) or function(*arguments)

    for owner, name in (
        (_SharedExport, "embed_inputs"),
        (LoadedExport, "_fit_head"),
        (OODDetector, "is_in_distribution"),
    ):
        monkeypatch.setattr(owner, name, record_state(getattr(owner, name)))
    classifier.fit(~SUPPORT, LABELS).predict(~QUERY)  # These images are in no cache.
    assert states == [False] * 4
    assert tf.config.experimental.tensor_float_32_execution_enabled()


def test_predict_rejects_out_of_distribution_and_unconfident_queries(export):
    classifier = plml_tf.FewShotClassifier.load(export).fit(QUERY, QUERY_LABELS)
    stripes = np.zeros((1, 16, 16, 3), np.uint8)
    stripes[:, ::2] = 255
    assert classifier.predict(stripes, reject=True, least_confidence=0).tolist() == [None]
    assert np.mean(classifier.predict(SUPPORT, reject=True, least_confidence=0) == LABELS) >= 0.75
    reasons = classifier.explain_rejections([stripes[0], *SUPPORT], least_confidence=1.1)
    assert reasons[0] == "out_of_distribution"
    assert np.mean(reasons[1:] == "unconfident") >= 0.75
    assert "" in classifier.explain_rejections(SUPPORT, least_confidence=0)
    assert set(classifier.predict(SUPPORT, reject=True, least_confidence=1.1)) == {None}


def test_command_classifies_readable_files_and_reports_the_others(run_predict, fitted):
    Path("query/broken.jpg").write_bytes(bytes(50))
    Path("query/.DS_Store").write_bytes(bytes(50))
    status, errors = run_predict("--support=support --query=query --output=out/labels.csv")
    rows = read_csv(Path("out/labels.csv"))
    assert (status, "query/broken.jpg" in errors) == (1, True)
    assert list(rows[0])[:3] == ["path", "label", "confidence"]
    assert [row["path"] for row in rows] == [f"query/{index:02}.png" for index in range(24)]
    assert [row["label"] for row in rows] == ["<b>x"] * 8 + ["'=1+1"] * 8 + ["é, 字"] * 8
    confidences = [float(row["confidence"]) for row in rows]
    np.testing.assert_allclose(confidences, fitted.predict_proba(QUERY).max(1), atol=1e-5)


def test_command_replaces_an_edited_output_only_with_overwrite(run_predict):
    flags = "--support=support --query=query/00.png --output=labels.csv"
    Path("labels.csv").write_text("path,label")
    status, errors = run_predict(flags)
    assert (status, "--overwrite" in errors) == (1, True)
    assert Path("labels.csv").read_text() == "path,label"
    status, errors = run_predict(f"{flags} --overwrite")
    assert (status, len(read_csv(Path("labels.csv")))) == (0, 1)
    assert "3 classes and 8 labeled images: <b>x (1), =1+1 (4), é, 字 (3)." in errors
    assert "head prototypes" in errors


def test_command_saves_the_classifier_that_wrote_the_table(run_predict):
    model = "photos[2026]/saved"  # TensorFlow takes the brackets for a glob pattern.
    flags = f"--support=support --unlabeled=query --save={model}"
    assert run_predict(f"{flags} --query=query --output=a.csv")[0] == 0
    Path(model).rename(Path(model).with_name(".retired-saved"))  # As a killed save leaves it.
    assert run_predict(f"--model={model} --query=query --output=b.csv")[0] == 0
    expected, actual = (
        [float(row["confidence"]) for row in read_csv(Path(name))] for name in ("a.csv", "b.csv")
    )
    np.testing.assert_allclose(actual, expected, atol=1e-5)
    Path(model, "notes.txt").write_text("mine")
    status, errors = run_predict(flags)
    assert (status, "notes.txt" in errors, Path(model, "notes.txt").exists()) == (1, True, True)


def test_command_saves_a_quantized_file_and_its_labels(run_predict):
    status, errors = run_predict("--support=support --save=out/model.tflite --quantize")
    assert status == 0, errors
    assert Path("out/model.labels.txt").read_text("utf-8").splitlines() == NAMES.tolist()
    interpreter = Interpreter("out/model.tflite")
    assert np.int8 in {tensor["dtype"] for tensor in interpreter.get_tensor_details()}
    probabilities = interpreter.get_signature_runner("classify")(images=QUERY)["probabilities"]
    assert NAMES[probabilities.argmax(1)].tolist() == QUERY_LABELS.tolist()


def test_command_writes_the_rejected_label(run_predict):
    flags = "--reject --least_confidence=1 --transductive --unlabeled=query"
    assert run_predict(f"--support=support --query=query/00.png --output=a.csv {flags}")[0] == 0
    (row,) = read_csv(Path("a.csv"))
    assert (row["label"], row["runner_up"]) == ("none of these", "<b>x")
    assert row["rejection_reason"] in ("unconfident", "out_of_distribution")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--query=query", "--query with --output"),
        ("--query=query --output=a.csv", "This model needs --support"),
        ("--support=suport --query=query --output=a.csv", "--support=suport does not exist"),
        ("--support=support --query=query --output=query", "is an input or an image"),
        ("--support=support --query=query --output=query/00.png", "is an input or an image"),
        ("--support=support --save=query", "saving would erase"),
        ("--support=support --save=. --overwrite", "saving would erase"),
        ("--support=support --query=query --output=.", "is an input or an image"),
        (
            "--support=support --query=query --output=a.csv --save=b --transductive",
            "--save cannot be combined with --transductive",
        ),
        ("--support=query --query=query --output=a.csv", "outside any class directory"),
        ("--support=support --save=new --layout=flat", "--layout is 'flat'"),
        ("--model=query --support=support --save=new", "not a model that plml_tf exported"),
        ("--support=support --save=new --quantize", "--quantize needs a path that ends in .tflite"),
        ("--support=support --query=query --output=a.csv --quantize", "--quantize needs --save"),
        ("--suport=support", "Did you mean --support?"),
    ],
)
def test_command_rejects_invalid_flags_without_tensorflow(run_predict, monkeypatch, flags, message):
    monkeypatch.setitem(sys.modules, "plml_tf.serving.few_shot_model", None)
    status, errors = run_predict(flags)
    assert (status, len(errors.splitlines())) == (1, 1)
    assert message in errors


@pytest.mark.parametrize("unlabeled", [None, QUERY])
def test_saved_classifier_accepts_batches_of_pixels_or_files(export, tmp_path, unlabeled):
    classifier = plml_tf.FewShotClassifier.load(export).fit(SUPPORT, LABELS, unlabeled)
    classifier.save(tmp_path)
    expected, model = classifier.predict_proba(QUERY), tf.saved_model.load(str(tmp_path))
    encoded = [io.BytesIO() for _ in QUERY]
    for image, file in zip(QUERY, encoded, strict=True):
        Image.fromarray(image).save(file, "PNG")
    from_files = model.signatures["classify_bytes"](image_bytes=[f.getvalue() for f in encoded])
    from_pixels = model.signatures["serving_default"](images=QUERY)
    np.testing.assert_allclose(from_pixels["probabilities"], expected, atol=1e-4)
    np.testing.assert_allclose(from_files["probabilities"], from_pixels["probabilities"], atol=1e-6)
    assert [label.decode() for label in from_files["labels"].numpy()] == QUERY_LABELS.tolist()
    assert {len(output) for output in from_files.values()} == {24}
    unbatched = model.signatures["serving_default"](images=QUERY[5:6])["probabilities"]
    np.testing.assert_allclose(unbatched[0], from_pixels["probabilities"][5], atol=1e-5)

    reloaded = plml_tf.FewShotClassifier.load(tmp_path)
    np.testing.assert_allclose(reloaded.predict_proba(QUERY), expected, atol=1e-5)
    reloaded.save(tmp_path)
    with pytest.raises(UserError, match="classes are fixed"):
        reloaded.fit(SUPPORT, LABELS)


def test_saved_model_cli_runs_a_saved_classifier(run_predict, fitted):
    assert run_predict("--support=support --save=saved")[0] == 0
    np.save("images.npy", QUERY)
    flags = "run --dir saved --tag_set serve --signature_def serving_default --outdir out"
    module = "tensorflow.python.tools.saved_model_cli"
    result = run_python(
        "-m", module, *flags.split(), "--inputs", "images=images.npy", python_path=""
    )
    assert result.returncode == 0, result.stderr
    np.testing.assert_allclose(
        np.load("out/probabilities.npy"), fitted.predict_proba(QUERY), atol=1e-4
    )


def test_load_accepts_format_1_and_rejects_a_newer_format(export, tmp_path):
    old_export = shutil.copytree(export, tmp_path / "old_export")
    files.write_json(
        old_export / "assets.extra/plml_tf.json", {"format_version": 1, "image_size": 16}
    )
    classifier = plml_tf.FewShotClassifier.load(old_export).fit(SUPPORT, LABELS)
    assert (classifier.score(QUERY, QUERY_LABELS), classifier.calibrated) == (1, False)
    files.write_json(old_export / "assets.extra/plml_tf.json", {"format_version": 99})
    with pytest.raises(UserError, match="format version 99"):
        plml_tf.FewShotClassifier.load(old_export)
