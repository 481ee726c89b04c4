"""Each method's loss against the float64 formula, on the first batch of the input pipeline."""

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st

from plml_tf.data.splits import TrainingData
from plml_tf.errors import UserError
from plml_tf.meta.noise_dropout import count_kept_queries
from plml_tf.training.host_input import iterate_batches
from tests.reference import formulas
from tests.support import create_method, get_first_batch


def compute_first_loss(method):
    """Returns the first batch as NumPy arrays, its loss and its metrics."""
    batch, key = get_first_batch(method)
    loss, metrics = method.loss(batch, key, tf.float32)
    return {name: value.numpy() for name, value in batch.items()}, float(loss), metrics


def compute_reference_features(method, *images):
    return formulas.apply_conv4(
        method.network.backbone, np.concatenate(images), batch_statistics=True
    )


def test_base_loss_matches_its_formula():
    method = create_method("base", rotations=True, embedding_alpha=0.5)
    batch, loss, _ = compute_first_loss(method)
    images = batch["labeled_images"]
    for index, rotation in enumerate(batch["turns"]):
        np.testing.assert_array_equal(images[index], np.rot90(images[index % 4], rotation))
    features = compute_reference_features(method, images)
    class_logits = formulas.apply_dense(
        method.network.classifier, formulas.propagate_embeddings(features)
    )
    rotation_logits = formulas.apply_dense(method.layers["rotation_head"], features)
    expected = formulas.compute_cross_entropies(class_logits, batch["labels"]).mean()
    expected += formulas.compute_cross_entropies(rotation_logits, batch["turns"]).mean()
    assert loss == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("weak_view_apart", [False, True])
def test_fixmatch_loss_averages_over_accepted_and_rejected_images(weak_view_apart):
    method = create_method("fixmatch", weak_view_apart=weak_view_apart)
    batch, _, _ = compute_first_loss(method)
    views = [batch[name] for name in ("labeled_images", "strong_views", "weak_views")]
    groups = [views[:2], views[2:]] if weak_view_apart else [views]
    features = np.vstack([compute_reference_features(method, *group) for group in groups])
    labeled, strong, weak = np.split(
        formulas.apply_dense(method.network.classifier, features), [4, 12]
    )
    confidence = formulas.softmax(weak).max(1)
    method.settings.threshold = float(np.median(confidence))
    is_accepted = confidence >= method.settings.threshold
    expected = formulas.compute_cross_entropies(labeled, batch["labels"]).mean()
    expected += (is_accepted * formulas.compute_cross_entropies(strong, weak.argmax(1))).mean()

    _, loss, metrics = compute_first_loss(method)
    assert metrics["pseudo_labels/accepted_share"] == 0.5
    assert loss == pytest.approx(expected, rel=1e-4)


def test_flexmatch_adds_unlabeled_images_after_the_supervised_phase():
    method = create_method("flexmatch", steps=5, supervised_share=0.4)
    batches = list(iterate_batches(method, "test", 0, 5))
    assert ["strong_views" in batch for batch, _ in batches] == [False] * 2 + [True] * 3

    batch, loss, _ = compute_first_loss(method)
    features = compute_reference_features(method, batch["labeled_images"])
    logits = formulas.apply_dense(method.network.classifier, features)
    assert loss == pytest.approx(
        formulas.compute_cross_entropies(logits, batch["labels"]).mean(), 1e-4
    )


@given(st.integers(0, 1000), st.booleans())
def test_flexmatch_thresholds_follow_its_prediction_memory(seed, warmup):
    method = create_method("flexmatch", threshold=0.8, threshold_warmup=warmup)
    rng, memory = np.random.default_rng(seed), {}
    for _ in range(8):
        indices = rng.permutation(24)[:8]
        confidence, predictions = rng.uniform(0.25, 1, 8), rng.integers(4, size=8)
        counts = np.array([list(memory.values()).count(label) for label in range(4)])
        beta = counts[predictions] / max(*counts, 24 - len(memory) if warmup else 1)
        weights = method.accept(
            tf.cast(confidence, tf.float32), tf.cast(predictions, tf.int32), tf.constant(indices)
        )
        np.testing.assert_array_equal(weights, confidence >= 0.8 * beta / (2 - beta))
        memory |= dict(zip(indices[confidence >= 0.8], predictions[confidence >= 0.8], strict=True))
    assert method.state["memory"].numpy().tolist() == [memory.get(index, -1) for index in range(24)]


@pytest.mark.parametrize(
    ("name", "overrides", "base_weight", "kept_count"),
    [
        ("proto", {}, 0.0, 10),
        ("plml_proto", {}, 0.1, 10),
        ("plml_proto", {"noise_dropout": True, "drop_rate": 0.25}, 0.1, 8),
        ("ep", {}, 0.1, 10),
        ("plml_ep", {}, 0.1, 9),
        ("plml_ep", {"softmax_over_queries": True}, 0.1, 9),
    ],
)
def test_episode_loss_matches_its_formula(name, overrides, base_weight, kept_count):
    method = create_method(name, quick=False, transformer_dropout=0.0, **overrides)
    batch, loss, _ = compute_first_loss(method)
    features = compute_reference_features(method, *batch["episodes"][0])
    base_logits = formulas.apply_dense(method.network.classifier, features)
    base_loss = formulas.compute_cross_entropies(base_logits, batch["base_labels"].ravel()).mean()

    class_features = features.reshape(3, 12, -1)
    if kept_count < 10:
        class_features = np.stack([z[np.argsort(((z - z[0]) ** 2).sum(1))] for z in class_features])
    episode = (
        np.vstack(class_features[:, :2]),
        np.arange(3).repeat(2),
        np.vstack(class_features[:, 2:]),
    )
    if name == "plml_ep":
        logits = formulas.compute_transductive_logits(
            *episode, smooth=lambda z: formulas.apply_encoder_layer(method.transformer, z)
        )
    else:
        formula = (
            formulas.compute_transductive_logits
            if name == "ep"
            else formulas.compute_prototype_logits
        )
        logits = formula(*episode)
    scores = np.exp(logits).reshape(3, 10, 3)[:, :kept_count]
    probabilities = scores / scores.sum(
        0 if overrides.get("softmax_over_queries") else 2, keepdims=True
    )
    few_shot_loss = -np.log([probabilities[label, :, label] for label in range(3)]).mean()
    assert loss == pytest.approx(few_shot_loss + base_weight * base_loss, rel=2e-5)


@pytest.mark.parametrize(
    ("num_queries", "drop_rate", "kept_count"), [(15, 0.1, 14), (5, 0.1, 5), (100, 0.29, 71)]
)
def test_count_kept_queries_rounds_the_dropped_count_down(num_queries, drop_rate, kept_count):
    assert count_kept_queries(num_queries, drop_rate) == kept_count


def test_episode_sampling_excludes_small_pseudo_labeled_classes():
    method = create_method("plml_ep")
    labeled, unlabeled = method.data.labeled, method.data.unlabeled
    method.settings.queries = 15

    def add_pseudo_labels(labels):
        data = TrainingData(labeled.concatenate(unlabeled, labels), unlabeled)
        return type(method)(method.network, data, method.settings, seed=0)

    imbalanced_method = add_pseudo_labels(np.repeat([0, 1, 3], 8))
    sampled_labels = np.stack([imbalanced_method.sample(step)["base_labels"] for step in range(20)])
    assert set(sampled_labels.ravel()) == {0, 1, 3}
    with pytest.raises(UserError, match="2 base classes have the 17 images"):
        add_pseudo_labels(np.repeat([0, 1], 12))
