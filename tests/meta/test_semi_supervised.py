"""SPN and M-PL against float64 formulas, their episode sampling, and their exports."""

import numpy as np
import pytest
import tensorflow as tf

from plml_tf import experiment
from plml_tf.errors import UserError
from plml_tf.heads.prototypes import SoftKMeans
from tests.reference import formulas
from tests.reference import maml as paper
from tests.reference.formulas import to_float64
from tests.support import (
    create_method,
    create_task,
    create_tiny_config,
    generate_color_images,
    get_first_batch,
    prepare_run,
)

LABELS = np.tile(np.arange(3), 2)


def split_episode(method, step=0):
    """Returns the class-interleaved support and queries, and the unlabeled images."""
    images = method.sample(step)["episodes"][0]
    labeled = np.vstack(images[:, :-4].swapaxes(0, 1))
    return labeled[:6], labeled[6:], np.vstack(images[:, -4:])


def compute_soft_k_means_logits(support, query, unlabeled):
    sums = np.stack([support[label == LABELS].sum(0) for label in range(3)])
    probabilities = formulas.softmax(-((unlabeled[:, None] - sums / 2) ** 2).sum(-1))
    means = (sums + probabilities.T @ unlabeled) / (2 + probabilities.sum(0))[:, None]
    return -((query[:, None] - means) ** 2).sum(-1)


def test_soft_k_means_matches_its_formula_with_an_absent_class():
    support, query, unlabeled = np.split(np.random.default_rng(0).normal(size=(30, 4)), [6, 10])
    logits = SoftKMeans().logits(create_task(support, LABELS, query, unlabeled, num_classes=4))
    np.testing.assert_allclose(
        logits[0, :, :3], compute_soft_k_means_logits(support, query, unlabeled), 1e-4
    )


@pytest.mark.parametrize("name", ["spn", "protonet"])
def test_prototype_loss_matches_its_formula(name):
    method = create_method(name, view="none")
    loss, _ = method.loss(*get_first_batch(method), tf.float32)
    if name == "spn":
        images = np.vstack(split_episode(method))
    else:
        images = np.vstack(method.sample(0)["episodes"][0].swapaxes(0, 1))
    features = formulas.apply_conv4(method.network.backbone, images, batch_statistics=True)
    logits = compute_soft_k_means_logits(*np.split(features, [6, 36])) / (1 if name == "spn" else 8)
    expected = formulas.compute_cross_entropies(logits, np.tile(np.arange(3), 10)).mean()
    assert float(loss) == pytest.approx(expected, rel=2e-5, abs=1e-5)


def run_reference_mpl(weights, support, query, unlabeled, steps, learning_rate):
    """Returns PLATINUM's query loss, loss on the outer-loop picks, and adapted weights."""

    def select_top_two(weights, excluded_indices=()):
        probabilities = formulas.softmax(to_float64(paper.compute_logits(weights, unlabeled)))
        rankings = [
            [i for i in np.argsort(-column) if i not in excluded_indices]
            for column in probabilities.T
        ]
        return np.concatenate([ranking[:2] for ranking in rankings]), np.arange(3).repeat(2)

    weights, used_indices = [tf.constant(weight) for weight in weights], set()
    for step in range(steps):
        indices, pseudo_labels = select_top_two(weights)
        used_indices.update(indices)
        with tf.GradientTape() as tape:
            tape.watch(weights)
            logits = paper.compute_logits(weights, np.vstack([support, unlabeled[indices]]))
            ramp_weight = np.exp(-5 * (1 - step / steps) ** 2)
            loss = paper.compute_loss(logits[:6], LABELS)
            loss += ramp_weight * paper.compute_loss(logits[6:], pseudo_labels)
        pairs = zip(weights, tape.gradient(loss, weights), strict=True)
        weights = [weight - learning_rate * gradient for weight, gradient in pairs]
    indices, pseudo_labels = select_top_two(weights, used_indices)
    logits = paper.compute_logits(weights, np.vstack([query, unlabeled[indices]]))
    query_labels = np.tile(np.arange(3), len(query) // 3)
    return (
        float(paper.compute_loss(logits[:-6], query_labels)),
        float(paper.compute_loss(logits[-6:], pseudo_labels)),
        weights,
    )


def test_mpl_loss_gradient_and_logits_match_the_reference():
    method = create_method("mpl", view="none", steps=80, inner_rate=0.02, queries=3, test_steps=3)
    variables = method.network.backbone.trainable_weights + method.layers["head"].trainable_weights
    weights = [to_float64(variable) for variable in variables]
    episode = split_episode(method, step=10)
    batch = {name: tf.constant(array) for name, array in method.sample(10).items()}
    with tf.GradientTape() as tape:
        loss, _ = method.loss(batch, tf.constant([0, 0]), tf.float32)
    gradients = [to_float64(gradient) for gradient in tape.gradient(loss, variables)]

    def compute_expected_loss(offset):
        pairs = zip(weights, gradients, strict=True)
        shifted_weights = [weight + offset * gradient for weight, gradient in pairs]
        query_loss, pick_loss, _ = run_reference_mpl(
            shifted_weights, *episode, steps=2, learning_rate=0.02
        )
        return query_loss + np.exp(-5 / 4) * pick_loss  # Step 10 is halfway through the ramp-up.

    assert float(loss) == pytest.approx(compute_expected_loss(0), rel=1e-5)
    slope = (compute_expected_loss(1e-8) - compute_expected_loss(-1e-8)) / 2e-8
    assert sum(map(np.vdot, gradients, gradients, strict=True)) == pytest.approx(slope, rel=1e-4)

    support, query, unlabeled = episode
    adapted = run_reference_mpl(weights, *episode, steps=3, learning_rate=0.02)[2]
    logits = method.learner().main_head.logits(create_task(support, LABELS, query, unlabeled))[0]
    np.testing.assert_allclose(
        logits, paper.compute_logits(adapted, np.vstack(episode[:2]))[6:], atol=5e-5
    )


@pytest.mark.parametrize("class_aware", [False, True])
def test_unlabeled_images_match_episode_classes_only_if_class_aware(class_aware):
    method = create_method("spn", class_aware=class_aware)
    labeled = method.data.labeled
    label_by_image = {
        labeled.pixels[index].tobytes(): labeled.labels[index]
        for index in labeled.store_indices[::2]
    }
    matches = []
    for batch in map(method.sample, range(30)):
        unlabeled = [image.tobytes() for image in np.vstack(batch["episodes"][0, :, -4:])]
        assert len(set(unlabeled)) == 12
        episode_labels = batch["base_labels"][0, :, 0].repeat(4)
        matches += list(episode_labels == [label_by_image[image] for image in unlabeled])
    assert np.mean(matches) == (1 if class_aware else pytest.approx(0.25, abs=0.08))


def create_config(image_directory, method, **overrides):
    settings = {"meta__method": method, "meta__unlabeled": 3, "eval__dirichlet": 0.0}
    return create_tiny_config(image_directory, "spn:quick", **settings | overrides)


def test_hidden_labels_are_revealed_only_if_class_aware(image_directory):
    for class_aware in (None, True):
        data = prepare_run(create_config(image_directory, "spn", meta__class_aware=class_aware))
        hidden = data.split.training.hidden_labels_for_class_aware_baselines
        assert (hidden is not None) == bool(class_aware)
    with pytest.raises(UserError, match="has 10 unlabeled images and an episode needs 11"):
        prepare_run(
            create_config(image_directory, "spn", meta__class_aware=True, meta__unlabeled=11)
        )


@pytest.mark.parametrize("method", ["spn", "mpl"])
def test_semi_supervised_run_learns_and_exports(image_directory, tmp_path, method):
    overrides = {"meta__inner_picks": 1, "meta__outer_picks": 1, "meta__test_steps": 2}
    overrides |= {"meta__steps": 200, "eval__episodes": 60}
    rows = experiment.run(create_config(image_directory, method, **overrides), tmp_path)["few_shot"]
    assert [row["inference"] for row in rows] == ["inductive", "semi_supervised"]
    assert min(row["accuracy"] for row in rows) > 48  # An untrained network is near chance, 33.

    images = generate_color_images(3, 8)
    classify = tf.saved_model.load(str(tmp_path / "export")).signatures["semi_supervised"]
    task = {"support_images": images[[0, 2, 2], [0, 0, 1]], "support_labels": np.int32([0, 2, 2])}
    for unlabeled in (np.vstack(images[:, 3:]), images[0, :0]):
        outputs = classify(**task, query_images=images[:1, 2], unlabeled_images=unlabeled)
        assert outputs["probabilities"][0, 1] == 0
        assert np.sum(outputs["probabilities"]) == pytest.approx(1)
