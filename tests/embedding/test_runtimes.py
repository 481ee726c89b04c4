"""`backbone.runtime` in a whole run, from training to every route of prediction."""

import csv
import shutil
import subprocess
import sys
import warnings

import numpy as np
import pytest
import tensorflow as tf

from plml_tf import experiment
from plml_tf.embedding import encoders, frozen_backbone
from plml_tf.errors import UserError
from plml_tf.experiment.migrations import migrate_record
from plml_tf.experiment.run_inputs import RunInputs
from plml_tf.experiment.workdir import Workdir
from plml_tf.serving import loaded_model
from plml_tf.serving.classifier import FewShotClassifier
from plml_tf.serving.image_features import embed_images
from plml_tf.serving.inputs import list_images
from plml_tf.utils import files, hardware
from tests.support import create_own_images_config, write_images

LABELS = np.arange(3).repeat(4)


def draw_images(seed):
    """Returns noisy images `[12, 14, 20, 3]` in which each class has its own dominant color."""
    noise = np.random.default_rng(seed).integers(0, 120, (len(LABELS), 14, 20, 3))
    return np.uint8(noise + 130 * np.eye(3)[LABELS, None, None])


@pytest.fixture(scope="module")
def root(create_random_dinov2, tmp_path_factory):
    """A directory with `preset`, `images`, `queries`, and a finished `run`."""
    root = tmp_path_factory.mktemp("runtimes")
    with warnings.catch_warnings(action="ignore"):  # Keras warns when it saves weights.
        create_random_dinov2(28).save_to_preset(root / "preset")
    for label in range(3):
        write_images(root / f"images/{label}", draw_images(0)[label == LABELS])
    write_images(root / "queries", draw_images(1))
    experiment.run(create_config(root), root / "run")
    return root


def create_config(root, **overrides):
    overrides |= {"data__image_size": 21, "validate_every": 0, "meta__method": "none"}
    return create_own_images_config(str(root / "preset"), root / "images", **overrides)


def predict_in_subprocess(model, root, output):
    """Returns the labels and confidences of `predict`, which must not import TensorFlow."""
    script = "import sys; sys.modules['tensorflow'] = None; from plml_tf.predict import main\n"
    script += "import shutil; shutil.which = lambda name: None; sys.exit(main(sys.argv))"
    flags = [f"--model={model}", f"--query={root / 'queries'}", f"--output={output}"]
    subprocess.run([sys.executable, "-c", script, *flags], check=True)
    rows = list(csv.DictReader(output.read_text("utf-8-sig").splitlines()))
    return [row["label"] for row in rows], [float(row["confidence"]) for row in rows]


@pytest.mark.parametrize("is_saved", [False, True])
def test_predict_matches_classifier_without_tensorflow(root, tmp_path, is_saved):
    model = root / "run/export"
    classifier = FewShotClassifier.load(model)
    if is_saved:
        classifier.fit(root / "images").save(model := tmp_path / "saved")
    labels, confidences = predict_in_subprocess(model, root, tmp_path / "predictions.csv")
    assert labels == list(map(str, LABELS))
    expected = classifier.predict_proba(draw_images(1)).max(1)
    np.testing.assert_allclose(confidences, expected, atol=1e-5)


def test_saved_model_gives_same_labels_in_float32(root, monkeypatch):
    model = tf.saved_model.load(str(root / "run/export"))
    outputs = model.signatures["classify"](images=draw_images(1))
    assert outputs["labels"].numpy().astype(int).tolist() == LABELS.tolist()
    expected = model.signatures["embed"](images=draw_images(1))["embeddings"].numpy()

    def measure_error(export):
        actual = FewShotClassifier.load(export).transform(root / "queries")
        return np.linalg.norm(actual - expected) / np.linalg.norm(expected)

    assert 3e-3 < measure_error(root / "run/export") < 0.03
    # A GPU computes in float32, and must not read the int8 features that are now cached.
    monkeypatch.setattr(loaded_model, "has_gpu", lambda: True)
    assert measure_error(shutil.copytree(root / "run/export", root / "gpu_export")) < 1e-3


def test_embed_images_reuses_features_of_training(root, monkeypatch):
    monkeypatch.setattr(encoders, "create_onnx_session", None)
    expected = RunInputs(create_config(root)).compute_features(np.arange(len(LABELS)))
    copy = shutil.copytree(root / "run/export", root / "sessionless_export")
    batch, _ = embed_images(list_images(root / "images", "images"), copy, None)
    np.testing.assert_array_equal(batch.features, expected[:][:, 0, 0])


def test_classifier_predicts_without_writable_cache(root, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "file"))
    actual = FewShotClassifier.load(root / "run/export").predict(root / "queries")
    assert actual.tolist() == list(map(str, LABELS))


def test_load_refuses_damaged_onnx_model(root, tmp_path):
    copy = shutil.copytree(root / "run/export", tmp_path / "export")
    (copy / "assets.extra/backbone.onnx").write_bytes(b"truncated")
    with pytest.raises(UserError, match=r"damaged.*backbone\.onnx"):
        FewShotClassifier.load(copy)


def test_automatic_runtime_follows_device_unless_work_directory_has_one(root, monkeypatch):
    monkeypatch.setattr(hardware, "has_gpu", lambda: True)
    config = create_config(root)
    assert Workdir(root / "run").inherit_settings(config).backbone.runtime == "onnx"
    other_config = create_config(root, backbone__name="conv4")
    assert Workdir(root / "run").inherit_settings(other_config).backbone.runtime == "auto"
    RunInputs(config)
    assert config.backbone.runtime == "tensorflow"
    record = files.read_json(root / "run/config.json")
    del record["backbone"]["runtime"]
    assert migrate_record(record, 3)["backbone"]["runtime"] == "tensorflow"


def test_resolve_runtime_refuses_onnx_for_other_backbones():
    assert frozen_backbone.resolve_runtime("auto", None) == "tensorflow"
    with pytest.raises(UserError, match=r"backbone\.runtime=onnx needs DINOv2"):
        frozen_backbone.resolve_runtime("onnx", None)
