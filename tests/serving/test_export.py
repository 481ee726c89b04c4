import numpy as np
import pytest
import tensorflow as tf

from plml_tf.data.episodes import sample_episodes
from plml_tf.data.geometry import ResizeSpec
from plml_tf.heads.calibrated import calibrate_learner
from plml_tf.serving.export import Preprocessor, export_learner
from plml_tf.serving.metadata import ExportMetadata
from plml_tf.utils import files
from tests.support import (
    SMALL_RESNET,
    create_method,
    create_task,
    create_tiny_config,
    generate_color_images,
    prepare_run,
    run_python,
)

SIGNATURES = {
    "inductive": "serving_default",
    "transductive": "transductive",
    "semi_supervised": "semi_supervised",
}


@pytest.fixture(scope="module")
def prepared(image_directory):
    return prepare_run(create_tiny_config(image_directory))


@pytest.fixture(scope="module")
def learner(image_directory, finished_run):
    method = prepare_run(create_tiny_config(image_directory), finished_run).train()
    return calibrate_learner(
        method.learner(), ExportMetadata.read(finished_run / "export").temperatures
    )


@pytest.fixture(scope="module")
def model(finished_run):
    return tf.saved_model.load(str(finished_run / "export"))


def call_signature(model, inference, support, labels, query, unlabeled=None, kind="images"):
    inputs = {f"support_{kind}": support, f"query_{kind}": query}
    if inference == "semi_supervised":
        inputs[f"unlabeled_{kind}"] = unlabeled
    name = SIGNATURES[inference] if kind == "images" else f"{inference}_from_embeddings"
    return model.signatures[name](support_labels=np.int32(labels), **inputs)["probabilities"]


@pytest.mark.parametrize("counts", [(2, 2, 2), (1, 4, 2, 1, 1, 3, 1), (1,)])
@pytest.mark.parametrize(("queries", "unlabeled"), [(1, 0), (9, 5)])
def test_signatures_match_the_learners_probabilities(model, learner, counts, queries, unlabeled):
    labels = np.arange(len(counts)).repeat(counts)
    all_images = generate_color_images(len(labels) + queries + unlabeled, 1)[:, 0]
    images = np.split(all_images, [len(labels), len(labels) + queries])
    features = np.split(learner.embed(all_images).numpy(), [len(labels), len(labels) + queries])
    embeddings = [model.signatures["embed"](images=subset)["embeddings"] for subset in images]
    for head in learner.heads:
        expected = head.compute_probabilities(create_task(features[0], labels, *features[1:]))[0]
        for kind, (support, *other_inputs) in (("images", images), ("embeddings", embeddings)):
            result = call_signature(
                model, head.inference, support, labels, *other_inputs, kind=kind
            )
            np.testing.assert_allclose(result, expected, atol=1e-4)


def test_export_reproduces_the_reported_accuracy(model, prepared, finished_run):
    novel, protocol = prepared.split.novel, prepared.protocol
    rows = files.read_json(finished_run / "results.json")["few_shot"]
    for row in rows[::4]:
        shape = protocol.get_episode_shapes(row["inference"])[0]
        is_correct = []
        for support, labels, query, query_labels, unlabeled in zip(
            *sample_episodes(novel, shape, protocol.episodes, protocol.seed), strict=True
        ):
            inputs = novel.take(support), labels, novel.take(query), novel.take(unlabeled)
            is_correct.append(
                np.argmax(call_signature(model, row["inference"], *inputs), -1) == query_labels
            )
        assert 100 * np.mean(is_correct) == pytest.approx(row["accuracy"], abs=0.6)


def test_inductive_signature_ignores_other_queries(model):
    images = generate_color_images(80, 1)[:, 0]
    unbatched, batched = (
        call_signature(model, "inductive", images[:5], range(5), query)[0]
        for query in (images[5:6], images[5:])
    )
    np.testing.assert_allclose(unbatched, batched, atol=1e-6)


@pytest.mark.parametrize("labels", [[0, -1], [0, 1, 1]])
def test_signature_rejects_invalid_labels(model, labels):
    images = generate_color_images(2, 1)[:, 0]
    with pytest.raises(tf.errors.InvalidArgumentError, match="support_labels needs"):
        call_signature(model, "inductive", images, labels, images)


def test_image_limit_applies_only_to_the_transductive_signature(model):
    support, query = np.eye(2, 64, dtype="f"), np.ones((9999, 64), "f")
    with pytest.raises(tf.errors.InvalidArgumentError, match="at most 10000 images"):
        call_signature(model, "transductive", support, [0, 1], query, kind="embeddings")
    assert (
        len(call_signature(model, "inductive", support, [0, 1], query, kind="embeddings")) == 9999
    )


def test_export_learner_preserves_resnet12_embeddings(tmp_path):
    learner, images = create_method("ep", SMALL_RESNET).learner(), generate_color_images(3, 1)[:, 0]
    export_learner(learner, Preprocessor(ResizeSpec(16)), tmp_path / "export", {})
    model = tf.saved_model.load(str(tmp_path / "export"))
    embeddings = model.signatures["embed"](images=images)["embeddings"]
    np.testing.assert_allclose(embeddings, learner.embed(images), atol=1e-5)


def test_export_runs_without_this_package(model, finished_run, tmp_path):
    images = generate_color_images(4, 1, size=24)[:, 0]
    np.save(tmp_path / "images.npy", images)
    script = """
import sys
sys.modules["plml_tf"] = None
import numpy as np, tensorflow as tf
images, model = np.load("images.npy"), tf.saved_model.load(sys.argv[1])
inputs = dict(support_images=images[:2], support_labels=[0, 1], query_images=images[2:])
np.save("out.npy", model.signatures["transductive"](**inputs)["probabilities"])
"""
    result = run_python("-c", script, finished_run / "export", python_path="", cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    expected = call_signature(model, "transductive", images[:2], [0, 1], images[2:])
    np.testing.assert_allclose(np.load(tmp_path / "out.npy"), expected, atol=1e-4)


def test_saved_model_cli_runs_a_task_of_uneven_shots_and_one_query(model, finished_run, tmp_path):
    images, labels = generate_color_images(4, 1)[:, 0], np.int32([0, 1, 1])
    inputs = {"support_images": images[:3], "support_labels": labels, "query_images": images[3:]}
    np.savez(tmp_path / "task.npz", **inputs)
    flags = [f"--dir={finished_run}/export", "--tag_set=serve", "--signature_def=serving_default"]
    flags += ["--inputs=" + ";".join(f"{name}=task.npz[{name}]" for name in inputs), "--outdir=."]
    command = "-m", "tensorflow.python.tools.saved_model_cli", "run"
    result = run_python(*command, *flags, python_path="", cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    expected = call_signature(model, "inductive", images[:3], labels, images[3:])
    np.testing.assert_allclose(np.load(tmp_path / "probabilities.npy"), expected, atol=1e-4)
