"""End-to-end runs of the MAML family and TPN, and their exports."""

import numpy as np
import pytest
import tensorflow as tf
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from plml_tf import experiment
from plml_tf.data.episodes import sample_episodes
from plml_tf.errors import UserError
from plml_tf.serving.classifier import FewShotClassifier
from plml_tf.utils import files
from tests.support import create_tiny_config, generate_color_images, prepare_run


def create_pretrained_config(image_directory, finished_run, method):
    return create_tiny_config(
        image_directory,
        pretrained_from=str(finished_run),
        meta__method=method,
        meta__episodes_per_step=1,
        eval__shots=(2,),
        eval__dirichlet=0.0,
    )


@pytest.fixture(scope="module")
def config(image_directory):
    overrides = {"meta__method": "gp_boil", "meta__episodes_per_step": 1, "meta__steps": 25}
    config = create_tiny_config(image_directory, "gp_maml:quick", meta__neighbors=4, **overrides)
    config.eval.ablations, config.eval.max_picks, config.eval.dirichlet = ("w_qry",), (1,), 0.0
    return config


@pytest.fixture(scope="module")
def workdir(config, tmp_path_factory):
    directory = tmp_path_factory.mktemp("gp_boil")
    experiment.run(config, directory)
    return directory


@pytest.fixture(scope="module")
def model(workdir):
    return tf.saved_model.load(str(workdir / "export"))


def call_signature(model, signature, support, labels, query):
    inputs = {"support_images": support, "support_labels": np.int32(labels), "query_images": query}
    return model.signatures[signature](**inputs)["probabilities"].numpy()


def test_results_list_both_inference_modes_then_the_ablations(workdir):
    rows = files.read_json(workdir / "results.json")["few_shot"]
    assert [(row["inference"], row["head"], row["shots"], row.get("variant")) for row in rows] == [
        ("inductive", "gp_boil", 2, None),
        *(("transductive", "gp_boil", 2, variant) for variant in (None, "w_qry", "max_picks_1")),
    ]
    all_picks = rows[2]["picks"]
    assert (all_picks["count"], all_picks["none_share"]) == (9, 0)
    assert rows[3]["picks"]["count"] == pytest.approx(3 * (1 - rows[3]["picks"]["none_share"]))
    tags = EventAccumulator(str(workdir / "tensorboard/meta")).Reload().Tags()["tensors"]
    assert set(tags) >= {"picks/count", "picks/accuracy", "picks/none_share", "loss/graph"}


def test_export_reproduces_the_reported_accuracy(config, workdir, model):
    prepared = prepare_run(config)
    novel, shape = prepared.split.novel, prepared.protocol.get_episode_shapes("inductive")[0]
    rows = files.read_json(workdir / "results.json")["few_shot"]
    for signature, row in zip(("serving_default", "transductive"), rows, strict=False):
        is_correct, episodes = [], sample_episodes(novel, shape, 20, 0)
        for support, labels, query, query_labels, _ in zip(*episodes, strict=True):
            probabilities = call_signature(
                model, signature, novel.take(support), labels, novel.take(query)
            )
            is_correct.append(probabilities.argmax(1) == query_labels)
        assert 100 * np.mean(is_correct) == pytest.approx(row["accuracy"], abs=0.01)


@pytest.mark.parametrize("signature", ["serving_default", "transductive"])
def test_export_accepts_fewer_classes_and_rejects_more(model, signature):
    images = generate_color_images(12, 1, size=20)[:, 0]
    for labels, num_queries in (([0, 1, 1], 1), ([0, 2, 2], 8), ([0], 3), ([0, 1], 0)):
        probabilities = call_signature(
            model, signature, images[: len(labels)], labels, images[4 : 4 + num_queries]
        )
        assert probabilities.shape == (num_queries, max(labels) + 1)
        np.testing.assert_allclose(probabilities[:, sorted(set(labels))].sum(1), 1, atol=1e-5)
    with pytest.raises(tf.errors.InvalidArgumentError, match="head has 3 ways"):
        call_signature(model, signature, images[:4], range(4), images)


def test_classifier_matches_the_export_after_fit_and_save(workdir, model, tmp_path):
    images, classifier = generate_color_images(4, 3), FewShotClassifier.load(workdir / "export")
    expected = call_signature(model, "serving_default", images[:3, 0], range(3), images[:, 1])
    classifier.fit(images[:3, 0], list("abc")).save(tmp_path)
    for estimator in (classifier, FewShotClassifier.load(tmp_path)):
        np.testing.assert_allclose(estimator.predict_proba(images[:, 1]), expected, atol=1e-4)
    expected = call_signature(model, "transductive", images[:3, 0], range(3), images[:, 1])
    actual = classifier.predict_proba(images[:, 1], transductive=True)
    np.testing.assert_allclose(actual, expected, atol=1e-4)
    with pytest.raises(UserError, match="4 classes, and this model's head has 3"):
        classifier.fit(images[:, 0], range(4))


@pytest.mark.parametrize("method", ["anil", "tpn"])
def test_gp_maml_methods_start_from_plml_pretraining(
    image_directory, finished_run, tmp_path, method
):
    results = experiment.run(
        create_pretrained_config(image_directory, finished_run, method), tmp_path
    )
    pretrained_results = files.read_json(finished_run / "results.json")
    assert results["pseudo_label_accuracy"] == pretrained_results["pseudo_label_accuracy"]
    # Four steps of Adam move a weight by about 0.004, so it started from the pretrained one.
    pretrained, final = (
        files.read_arrays(tmp_path / f"checkpoints/{stage}-final.npz")["backbone/0_kernel"]
        for stage in ("pretrain", "meta")
    )
    assert 0 < np.abs(final - pretrained).max() < 0.01
    images = generate_color_images(6, 1)[:, 0]
    model = tf.saved_model.load(str(tmp_path / "export"))
    assert call_signature(model, "transductive", images[:2], [0, 1], images[2:]).shape == (4, 2)


def test_maml_defaults_depend_on_the_backbone(image_directory):
    config = create_tiny_config(image_directory, "gp_maml", backbone__name="resnet12")
    settings = prepare_run(config).config.meta
    assert (settings.inner_rate, settings.learning_rate) == (0.3, 6e-4)
    assert not settings.pseudo_labels
