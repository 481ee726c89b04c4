"""The `evaluate` command and `evaluate_model`, on a new export and on a released one."""

import shutil
import tarfile

import numpy as np
import pytest
from PIL import Image

import plml_tf
from plml_tf import evaluate
from plml_tf.errors import UserError
from plml_tf.utils import files
from plml_tf.utils.outputs import write_output
from tests.support import ROOT, generate_color_images, run_python, write_images

CLASS_NAMES = ["<b>bold", "007", "cat"]
IMAGES = generate_color_images(4, 10)


@pytest.fixture
def dataset(tmp_path):
    """Has 4 images per class in its train split, and 6 in its test split."""
    for name, images in zip(CLASS_NAMES, IMAGES, strict=False):
        write_images(tmp_path / "data/train" / name, images[:4])
        write_images(tmp_path / "data/test" / name, images[4:])
    return tmp_path / "data"


def run_evaluate(**flags):
    return evaluate.main(["evaluate", *(f"--{name}={value}" for name, value in flags.items())])


def test_evaluate_scores_the_test_split_and_names_trained_on_images(
    finished_run, image_directory, dataset, tmp_path, capsys
):
    export, output = finished_run / "export", tmp_path / "evaluation"
    write_images(dataset / "test/unknown", IMAGES[3, :5])
    (dataset / "test/007/01.png").write_bytes(b"damaged")
    # Another file format must not hide a copy.
    Image.fromarray(IMAGES[2, 0]).save(dataset / "test/cat/support_copy.bmp")
    unlabeled_name = (finished_run / "pseudo_labels.csv").read_text().split("\n")[1].split(",")[0]
    shutil.copy(image_directory / unlabeled_name, dataset / "test/cat/unlabeled_copy.png")
    output.mkdir()
    (output / "notes.txt").write_text("user")

    assert run_evaluate(model=export, support=dataset, test=dataset, output=output) == 1
    captured, metrics = capsys.readouterr(), files.read_json(output / "metrics.json")
    assert "test/007/01.png" in captured.err
    assert "support_copy.bmp" in captured.out
    assert (output / "notes.txt").read_text() == "user"

    (dataset / "test/007/01.png").unlink()
    paths = sorted(dataset.glob("test/*/*"))
    classifier = plml_tf.FewShotClassifier.load(export).fit(dataset)
    is_correct = classifier.predict(paths) == [path.parent.name for path in paths]
    assert metrics["images"] == 24
    assert metrics["accuracy"] == pytest.approx(100 * is_correct.mean(), abs=0.01)
    assert len(metrics["errors"]) == np.sum(~is_correct)
    assert metrics["out_of_distribution"]["unknown_classes"]["images"] == 5
    trained_on = metrics["trained_on"]
    assert trained_on["is_complete"]
    assert trained_on["labeled"] == ["test/cat/support_copy.bmp"]
    assert trained_on["unlabeled"] == ["test/cat/unlabeled_copy.png"]
    assert trained_on["remaining"]["images"] == 22
    assert plml_tf.evaluate_model(classifier, dataset) == metrics

    is_accepted = classifier.explain_rejections(paths, least_confidence=0.9) == ""
    (row,) = (row for row in metrics["coverage"] if row["least_confidence"] == 0.9)
    assert row["images"] == is_accepted.sum()

    page = (output / "report.html").read_text()
    assert "&lt;b&gt;bold" in page
    assert "<b>bold" not in page
    assert "cat/support_copy.bmp" in page
    assert "data:image/jpeg" in page
    assert str(tmp_path) not in page


def test_evaluate_model_takes_arrays_and_labels(finished_run, tmp_path):
    classifier = plml_tf.FewShotClassifier.load(finished_run / "export")
    classifier.fit(IMAGES[:2, 0], ["007", "8"])
    images, labels = IMAGES[[0, 1, 1, 0], 1], [7, 8, 7, None]
    metrics = plml_tf.evaluate_model(classifier, images, labels, output=tmp_path / "new")
    assert metrics["accuracy"] == pytest.approx(100 * classifier.score(images, labels), abs=0.01)
    assert [row["images"] for row in metrics["classes"]] == [2, 1]
    assert files.read_json(tmp_path / "new/metrics.json") == metrics
    with pytest.raises(UserError, match="not among the classes"):
        plml_tf.evaluate_model(classifier, images, ["dog"] * 4)


def test_evaluate_model_scores_a_released_export_and_says_that_overlap_is_unknown(tmp_path):
    with tarfile.open(ROOT / "tests/fixtures/format2.tar.xz") as archive:
        archive.extractall(tmp_path)
    paths = sorted(tmp_path.glob("queries/*/*.png"))
    expected = np.argmax(files.read_json(tmp_path / "expected.json")["own"]["own_classes"], 1)
    class_names = files.read_json(tmp_path / "own/export/assets.extra/plml_tf.json")["class_names"]
    rows = [f"{path},{class_names[label]}" for path, label in zip(paths, expected, strict=True)]
    (tmp_path / "test.csv").write_text("\n".join(["path,label", *rows]))
    metrics = plml_tf.evaluate_model(
        tmp_path / "own/export", tmp_path / "test.csv", output=tmp_path
    )
    assert (metrics["accuracy"], metrics["trained_on"]["is_complete"]) == (100, False)
    assert "It is unknown whether" in (tmp_path / "report.html").read_text()


def test_evaluate_reports_invalid_flags_and_keeps_a_runs_report(
    finished_run, dataset, tmp_path, capsys
):
    with write_output(tmp_path / "run/report.html") as temp_path:
        temp_path.write_text("training")
    valid = {"model": finished_run / "export", "support": dataset, "test": dataset}
    for flags, message in [
        (valid, "Pass --model, --test and --output"),
        (valid | {"output": tmp_path / "run"}, "is not the report of an evaluation"),
        (valid | {"output": tmp_path / "run/report.html"}, "not a writable directory"),
        (valid | {"output": tmp_path, "support": ""}, "needs --support"),
        (valid | {"output": tmp_path, "test": dataset / "test/cat"}, "outside any class directory"),
    ]:
        assert run_evaluate(**flags) == 1
        assert message in capsys.readouterr().err
    assert (tmp_path / "run/report.html").read_text() == "training"


def test_evaluate_module_does_not_import_tensorflow():
    result = run_python("-c", "import sys, plml_tf.evaluate; print('tensorflow' in sys.modules)")
    assert result.stdout.strip() == "False", result.stderr
