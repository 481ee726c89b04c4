"""Self-training, the readout, and the recipe that combines them."""

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st

from plml_tf import FewShotClassifier, experiment
from plml_tf.models.backbones import Conv4
from plml_tf.models.readout import Whitening, compute_descriptors
from plml_tf.pretrain.soft_labels import SoftLabels, normalize_sinkhorn, select_confident_per_class
from tests.support import (
    SMALL_RESNET,
    create_method,
    create_tiny_config,
    generate_color_images,
    generate_textures,
)


def densify_soft_labels(labels, num_classes):
    probabilities = np.zeros((len(labels.classes), num_classes))
    np.put_along_axis(probabilities, labels.classes, labels.probabilities, 1)
    return probabilities


@given(st.integers(0, 1000).map(np.random.default_rng), st.sampled_from([0.0, 0.5, 0.8, 1.0]))
def test_normalize_sinkhorn_reaches_the_fixed_point_of_the_relaxed_marginal(rng, evenness):
    predictions = rng.dirichlet([3, 1, 1, 0.5], 400)
    actual = normalize_sinkhorn(
        SoftLabels(np.tile(np.arange(4), (400, 1)), predictions), 4, evenness
    )
    assert (np.diff(actual.probabilities) <= 0).all()
    probabilities = densify_soft_labels(actual, 4)
    np.testing.assert_allclose(probabilities.sum(1), 1)
    # Each class is scaled by one factor s, and s^(1 - e) mass^e is the same for all.
    factors = probabilities / predictions / (probabilities / predictions)[:, :1]
    np.testing.assert_allclose(factors, np.tile(factors[0], (400, 1)), rtol=1e-6)
    invariant = factors[0] ** (1 - evenness) * (1 + probabilities.sum(0)) ** evenness
    np.testing.assert_allclose(invariant, invariant[0], rtol=1e-6)


def test_normalize_sinkhorn_keeps_confident_long_tailed_predictions():
    true_labels = np.repeat([0, 1, 2], [300, 60, 30])
    predictions = np.where(np.eye(4)[true_labels], 1, 1e-3)  # The last class is absent.
    labels = normalize_sinkhorn(SoftLabels(np.tile(np.arange(4), (390, 1)), predictions), 4, 0.5)
    np.testing.assert_array_equal(labels.classes[:, 0], true_labels)


def test_select_confident_per_class_returns_the_top_fraction():
    labels = SoftLabels(np.array([[2, 0, 2, 2, 2]]).T, np.array([[0.5, 0.1, 0.9, 0.4, 0.7]]).T)
    assert [indices.tolist() for indices in select_confident_per_class(labels, 3, 0.5)] == [
        [1],
        [2, 4],
    ]


def test_self_training_selects_more_images_each_round_with_sharpened_targets():
    settings = {"steps": 100, "rounds": 3, "supervised_share": 0.1, "batch_size": 48}
    method = create_method("self_training", evenness=0.0, temperature=0.5, **settings)
    assert method.phase_starts() == [10, 40, 70]
    assert len(method.sample(9)["images"]) == 48
    method.before_phase()
    selected_counts = []
    for step in method.phase_starts():
        images, targets = (values[48:] for values in method.sample(step).values())
        views = (method.network.backbone.embed(view) for view in (images, images[:, :, ::-1]))
        mean_probabilities = np.mean(
            [tf.nn.softmax(method.network.classifier(view)) for view in views], 0
        )
        np.testing.assert_allclose(
            targets,
            mean_probabilities**2 / (mean_probabilities**2).sum(1, keepdims=True),
            atol=1e-5,
        )
        selected_counts.append(len(np.unique(images, axis=0)))
    assert selected_counts[0] < selected_counts[1] < selected_counts[2] <= 24


def test_whitening_normalizes_the_within_class_covariance():
    rng, labels = np.random.default_rng(0), np.arange(4).repeat(50)
    noise = rng.normal(size=(200, 6)) @ rng.normal(size=(6, 6))
    features = 9 * rng.normal(size=(4, 6))[labels] + noise
    layer = Whitening(6)
    layer.fit(np.float32(features), labels, shrinkage=0.5)
    within_class_covariance = np.mean(
        [np.cov(features[labels == label].T) for label in range(4)], 0
    )
    kernel, shrunk_covariance = (
        layer.kernel.numpy(),
        within_class_covariance / np.diag(within_class_covariance).mean() + 0.5 * np.eye(6),
    )
    np.testing.assert_allclose(kernel.T @ shrunk_covariance @ kernel, np.eye(6), atol=1e-4)
    np.testing.assert_allclose(np.mean(layer(np.float32(features)), 0), 0, atol=1e-4)
    layer.fit(np.ones((3, 6), "f"), np.arange(3), shrinkage=0.5)
    assert np.isfinite(layer.kernel).all()


@pytest.mark.parametrize(
    ("backbone", "size", "width"), [(Conv4, 16, 320), (Conv4, 84, 512), (SMALL_RESNET, 84, 224)]
)
def test_descriptors_have_bounded_width_and_are_flip_invariant(backbone, size, width):
    network, images = backbone(), generate_color_images(2, 1, size)[:, 0]
    original, mirrored = (
        compute_descriptors(network, view, True) for view in (images, images[:, :, ::-1])
    )
    assert original.shape == (2, width)
    np.testing.assert_allclose(original, mirrored, atol=1e-6)
    assert not np.allclose(original, compute_descriptors(network, images, False), atol=1e-6)


def test_best_recipe_learns_and_exports_every_inference_mode(image_directory, tmp_path):
    overrides = {"pretrain.steps": 150, "pretrain.rounds": 2, "pretrain.supervised_share": 0.5}
    results = experiment.run(
        create_tiny_config(image_directory, "best:quick", **overrides), tmp_path
    )
    assert {row["head"] for row in results["few_shot"]} == {"mixture"}
    assert min(row["accuracy"] for row in results["few_shot"]) > 70
    assert results["pseudo_label_accuracy"] > 50
    images, labels = generate_textures(3, 6, seed=1), np.arange(3)
    support, query = images[:, 0], np.vstack(images[:, 1:])
    model = tf.saved_model.load(str(tmp_path / "export"))
    inputs = {"support_images": support, "support_labels": np.int32(labels), "query_images": query}
    actual = model.signatures["transductive"](**inputs)["probabilities"]
    np.testing.assert_array_equal(np.argmax(actual, 1), labels.repeat(5))
    classifier = FewShotClassifier.load(tmp_path / "export").fit(support, labels)
    assert classifier.calibrated
    assert classifier.score(query, labels.repeat(5)) == 1
