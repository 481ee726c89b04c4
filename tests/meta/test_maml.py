"""The MAML family and TPN against float64 versions of the paper's formulas."""

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st

from plml_tf.heads.graph import compute_neighbor_affinity
from plml_tf.heads.picking import pick_adaptively
from tests.reference import maml as paper
from tests.reference.formulas import softmax, to_float64
from tests.support import (
    SHORT_RESNET,
    create_method,
    create_task,
    generate_color_images,
    get_first_batch,
)

INNER_LEARNING_RATES = {"maml": (0.5, 0.5), "anil": (0.0, 0.5), "boil": (0.5, 0.0)}
IMAGES = generate_color_images(3, 7, seed=3)
EPISODE_IMAGES = IMAGES.swapaxes(0, 1).reshape(-1, 16, 16, 3)
EPISODE_LABELS = np.tile(np.arange(3), 7)
SUPPORT_SIZE = 6
SUPPORT, QUERY, SUPPORT_LABELS = (
    EPISODE_IMAGES[:SUPPORT_SIZE],
    EPISODE_IMAGES[SUPPORT_SIZE:],
    EPISODE_LABELS[:SUPPORT_SIZE],
)


def create_episodic_method(name, **overrides):
    method = create_method(name, **{"queries": 5, **overrides})
    if "length_scales" in method.layers:  # Scales near 1 give a graph that is not all zeros.
        method.layers["length_scales"].projection.bias.assign([1.5])
    return method


def get_adapted_variables(method):
    return method.network.backbone.trainable_weights + method.layers["head"].trainable_weights


def read_weights(method):
    return [to_float64(variable) for variable in get_adapted_variables(method)]


def compute_loss_and_gradients(method):
    with tf.GradientTape() as tape:
        loss, metrics = method.episode_loss(IMAGES, None, tf.constant([0, 0]), tf.float32)
    return (
        loss,
        metrics,
        [to_float64(gradient) for gradient in tape.gradient(loss, get_adapted_variables(method))],
    )


def run_reference_episode(method, weights):
    """Returns the float64 outer loss, query logits and indices of the picked queries."""
    settings = method.settings
    inner_loop_arguments = (
        *INNER_LEARNING_RATES[settings.method.removeprefix("gp_")],
        settings.inner_steps,
    )
    adapted, graph_loss, pick_indices = (
        paper.adapt(weights, SUPPORT, SUPPORT_LABELS, *inner_loop_arguments),
        0.0,
        [],
    )
    if settings.method.startswith("gp_"):
        feature_maps = paper.apply_backbone(adapted, EPISODE_IMAGES)
        scores = paper.propagate_labels(
            feature_maps, SUPPORT_LABELS, method.layers["length_scales"], settings.neighbors
        )
        graph_loss, pick_indices = (
            paper.compute_loss(scores, EPISODE_LABELS),
            paper.pick_queries(scores[SUPPORT_SIZE:]),
        )
        pseudo_labels = scores[SUPPORT_SIZE:].argmax(1)[pick_indices]
        adapted = paper.adapt(
            weights,
            np.vstack([SUPPORT, QUERY[pick_indices]]),
            np.hstack([SUPPORT_LABELS, pseudo_labels]),
            *inner_loop_arguments,
        )
    logits = paper.compute_logits(adapted, QUERY)
    loss = paper.compute_loss(logits, EPISODE_LABELS[SUPPORT_SIZE:]) + graph_loss
    return float(loss), to_float64(logits), pick_indices


@pytest.mark.parametrize(
    ("name", "steps"),
    [
        *((f"{prefix}{name}", 1) for prefix in ("", "gp_") for name in INNER_LEARNING_RATES),
        ("maml", 2),
        ("anil", 3),
    ],
)
def test_meta_gradient_matches_finite_differences(name, steps):
    method = create_episodic_method(name, inner_steps=steps)
    weights = read_weights(method)
    loss, metrics, gradients = compute_loss_and_gradients(method)
    expected_loss, expected_logits, pick_indices = run_reference_episode(method, weights)
    assert float(loss) == pytest.approx(expected_loss, rel=5e-5, abs=1e-5)
    assert metrics.get("picks/count", 0) == len(pick_indices)
    if name.startswith("gp_"):  # Without picks, the graph would be untested.
        assert len(pick_indices) > 0
        assert metrics["loss/graph"] > 0.01

    head = method.learner().main_head
    logits = head.logits(create_task(SUPPORT, SUPPORT_LABELS, QUERY))[0]
    np.testing.assert_allclose(logits, expected_logits, atol=5e-4)

    def compute_shifted_loss(direction, offset):
        pairs = zip(weights, direction, strict=True)
        return run_reference_episode(method, [weight + offset * delta for weight, delta in pairs])[
            0
        ]

    rng, step = np.random.default_rng(0), 1e-8
    for _ in range(2):
        direction = [rng.normal(size=weight.shape) for weight in weights]
        loss_plus, loss_minus = (
            compute_shifted_loss(direction, offset) for offset in (step, -step)
        )
        slope = sum(map(np.vdot, gradients, direction, strict=True))
        gradient_norm = np.sqrt(sum(map(np.vdot, gradients, gradients, strict=True)))
        assert slope == pytest.approx(
            (loss_plus - loss_minus) / (2 * step), abs=2e-4 * gradient_norm
        )


def test_first_order_gradient_equals_the_gradient_at_the_adapted_weights():
    method = create_episodic_method("maml", first_order=True)
    adapted = paper.adapt(read_weights(method), SUPPORT, SUPPORT_LABELS, 0.5, 0.5)
    with tf.GradientTape() as tape:
        tape.watch(adapted)
        loss = paper.compute_loss(
            paper.compute_logits(adapted, QUERY), EPISODE_LABELS[SUPPORT_SIZE:]
        )
    _, _, gradients = compute_loss_and_gradients(method)
    for actual, expected in zip(gradients, tape.gradient(loss, adapted), strict=True):
        assert np.linalg.norm(actual - expected) < 2e-4 * np.linalg.norm(expected)


def compute_resnet_logits(method, weights, images):
    """Returns float64 logits under `weights`, a dict by the `id` of each variable."""

    def get_weights(layer):
        return [weights[id(variable)] for variable in layer.trainable_weights]

    feature_maps = to_float64(images) / 127.5 - 1
    for block in method.network.backbone.blocks:
        branch = feature_maps
        for index, layer in enumerate(block.convolutions):
            kernel, scale, shift = get_weights(layer)
            branch = tf.nn.conv2d(tf.nn.relu(branch) if index else branch, kernel, 1, "SAME")
            mean, variance = tf.nn.moments(branch, [0, 1, 2])
            branch = (branch - mean) / tf.sqrt(variance + 1e-5) * scale + shift
        shortcut = (
            feature_maps @ weights[id(block.shortcut_kernel)] + weights[id(block.shortcut_bias)]
        )
        padded = tf.pad(tf.nn.relu(branch + shortcut), [[0, 0], [1, 1], [1, 1], [0, 0]])
        size = feature_maps.shape[1]
        windows = [
            padded[:, i : i + size : 2, j : j + size : 2] for i in range(3) for j in range(3)
        ]
        feature_maps = tf.reduce_max(windows, 0)
    kernel, bias = get_weights(method.layers["head"])
    return tf.reshape(feature_maps, [len(images), -1]) @ kernel + bias


def test_resnet12_meta_gradient_matches_float64_for_every_weight():
    method = create_episodic_method("maml", backbone=SHORT_RESNET, inner_rate=0.1)
    layers = [*method.network.backbone.blocks, method.layers["head"]]
    variables = [variable for layer in layers for variable in layer.trainable_weights]
    with tf.GradientTape() as tape:
        loss = method.episode_loss(IMAGES, None, None, tf.float32)[0]
    gradients = tape.gradient(loss, variables)

    weights = {id(variable): tf.constant(to_float64(variable)) for variable in variables}
    with tf.GradientTape(persistent=True) as outer_tape:
        outer_tape.watch(weights)
        with tf.GradientTape() as inner_tape:
            inner_tape.watch(weights)
            support_loss = paper.compute_loss(
                compute_resnet_logits(method, weights, SUPPORT), SUPPORT_LABELS
            )
        steps = inner_tape.gradient(support_loss, weights)
        adapted = {key: weight - 0.1 * steps[key] for key, weight in weights.items()}
        query_loss = paper.compute_loss(
            compute_resnet_logits(method, adapted, QUERY), EPISODE_LABELS[SUPPORT_SIZE:]
        )
    second_order, first_order = (
        outer_tape.gradient(query_loss, list(sources.values())) for sources in (weights, adapted)
    )
    for actual, expected, approximation in zip(gradients, second_order, first_order, strict=True):
        scale = np.abs(expected).max()
        np.testing.assert_allclose(actual, expected, atol=1e-4 * scale + 1e-7)
        assert np.abs(approximation - expected).max() > 0.1 * scale  # First order would fail.


def test_graph_trains_body_controls_the_backbone_gradient():
    def has_backbone_gradient(flag):
        method = create_episodic_method("gp_anil", graph_trains_body=flag)
        with tf.GradientTape() as tape:
            loss = method.episode_loss(IMAGES, None, None, tf.float32)[1]["loss/graph"]
        scales = method.layers["length_scales"].projection.kernel
        backbone_gradient, graph_gradient = tape.gradient(
            loss, [get_adapted_variables(method)[0], scales]
        )
        assert graph_gradient is not None
        return backbone_gradient is not None

    assert [has_backbone_gradient(flag) for flag in (True, False)] == [True, False]


def test_anil_inner_loop_has_no_backbone_gradient():
    adapt = tf.function(create_episodic_method("anil", inner_steps=3).inner_loop.adapt)
    graph = adapt.get_concrete_function(SUPPORT, tf.one_hot(SUPPORT_LABELS, 3)).graph
    op_types = [op.type for op in graph.get_operations()]
    assert op_types.count("MaxPool") == 4
    assert not [op_type for op_type in op_types if "Backprop" in op_type]


@pytest.mark.parametrize("use_xla", [False, True])
def test_masked_adaptation_ignores_unpicked_queries(use_xla):
    method, is_picked = create_episodic_method("gp_maml"), np.arange(len(EPISODE_LABELS)) % 4 < 2
    labels = tf.one_hot(EPISODE_LABELS, 3) * is_picked[:, None]
    adapt = tf.function(
        lambda images: method.inner_loop.adapt(images, labels, masked=True), jit_compile=use_xla
    )
    initial_weights = read_weights(method)
    expected_weights = paper.adapt(
        initial_weights, EPISODE_IMAGES[is_picked], EPISODE_LABELS[is_picked], 0.5, 0.5
    )
    for actual, expected in zip(
        tf.nest.flatten(adapt(EPISODE_IMAGES)), expected_weights, strict=True
    ):
        np.testing.assert_allclose(actual, expected, atol=2e-5)


@given(
    seed=st.integers(0, 999),
    num_queries=st.integers(1, 40),
    num_classes=st.integers(2, 5),
    max_per_class=st.none() | st.integers(0, 4),
)
def test_pick_adaptively_matches_algorithm_2(seed, num_queries, num_classes, max_per_class):
    # At this scale most of float32's softmaxes round to 1.
    scores = np.random.default_rng(seed).normal(0, 8, (num_queries, num_classes)).astype(np.float32)
    picks = pick_adaptively(scores, tf.eye(num_classes), max_per_class).numpy()
    indices, pseudo_labels = picks.nonzero()
    assert indices.tolist() == paper.pick_queries(to_float64(scores), max_per_class).tolist()
    assert pseudo_labels.tolist() == scores.argmax(1)[indices].tolist()


def test_pick_adaptively_breaks_ties_and_skips_classes_without_support():
    scores = np.float32([[2, 9, 0]] * 3 + [[0, 9, 2]] * 2)
    picks = pick_adaptively(scores, tf.one_hot([0, 2], 3))
    assert picks.numpy().sum(0).tolist() == [2, 0, 2]


@pytest.mark.parametrize("name", ["w_qry", "w_ap", "max_picks_1", "max_picks_0"])
def test_ablation_heads_readapt_initial_weights_on_their_pseudo_labels(name):
    method = create_episodic_method("boil")
    weights = read_weights(method)
    scores = run_reference_episode(method, weights)[1]
    max_per_class = int(name[-1]) if name.startswith("max") else None
    pick_indices = (
        np.arange(len(QUERY)) if name == "w_qry" else paper.pick_queries(scores, max_per_class)
    )
    labels = np.hstack([SUPPORT_LABELS, scores.argmax(1)[pick_indices]])
    adapted = paper.adapt(weights, np.vstack([SUPPORT, QUERY[pick_indices]]), labels, 0.5, 0.0)
    head = method.create_ablation_heads(["w_qry", "w_ap"], [0, 1])[name]
    logits = head.logits(create_task(SUPPORT, SUPPORT_LABELS, QUERY))[0]
    np.testing.assert_allclose(logits, paper.compute_logits(adapted, QUERY), atol=1e-4)


def test_inductive_prediction_is_independent_of_other_queries():
    method = create_episodic_method("gp_maml")
    inductive, transductive = method.learner().heads
    adapted = paper.adapt(read_weights(method), SUPPORT, SUPPORT_LABELS, 0.5, 0.5)
    expected = softmax(
        to_float64(paper.compute_logits(adapted, EPISODE_IMAGES, slice(SUPPORT_SIZE)))[
            SUPPORT_SIZE:
        ]
    )
    for head, queries in ((inductive, len(QUERY)), (inductive, 1), (transductive, 1)):
        actual = head.compute_probabilities(create_task(SUPPORT, SUPPORT_LABELS, QUERY[:queries]))[
            0
        ]
        np.testing.assert_allclose(actual, expected[:queries], atol=1e-5)


@pytest.mark.parametrize("name", ["gp_boil", "tpn"])
def test_transductive_prediction_is_equivariant_to_query_order(name):
    learner, order = (
        create_episodic_method(name).learner(),
        np.random.default_rng(0).permutation(len(QUERY)),
    )
    head = learner.main_head
    support, query = (
        images if head.reads_pixels else learner.embed(images).numpy()
        for images in (SUPPORT, QUERY)
    )
    original, permuted = (
        head.compute_probabilities(create_task(support, SUPPORT_LABELS, queries))[0]
        for queries in (query, query[order])
    )
    np.testing.assert_allclose(original.numpy()[order], permuted, atol=5e-5)


def test_tpn_loss_matches_label_propagation_on_support_and_queries():
    method = create_episodic_method("tpn")
    feature_maps = paper.apply_backbone(
        [to_float64(variable) for variable in method.network.backbone.trainable_weights],
        EPISODE_IMAGES,
    )
    expected = paper.compute_loss(
        paper.propagate_labels(feature_maps, SUPPORT_LABELS, method.layers["length_scales"], 8),
        EPISODE_LABELS,
    )
    loss, _ = method.episode_loss(IMAGES, None, tf.constant([0, 0]), tf.float32)
    assert float(loss) == pytest.approx(float(expected), rel=1e-5)


@given(seed=st.integers(0, 999), image_count=st.integers(1, 12), neighbors=st.integers(2, 20))
def test_neighbor_affinity_is_symmetric_and_keeps_nearest_neighbors(seed, image_count, neighbors):
    features = np.random.default_rng(seed).normal(size=(1, image_count, 4)).astype(np.float32)
    affinity = compute_neighbor_affinity(features, neighbors)[0].numpy()
    np.testing.assert_allclose(affinity, affinity.T, rtol=1e-6)
    np.testing.assert_array_equal(affinity.diagonal(), 1)
    assert ((affinity > 0).sum(1) >= min(neighbors, image_count)).all()


def test_gp_maml_gradients_are_finite_for_identical_images_and_zero_scale():
    method = create_episodic_method("gp_maml")
    for weight in method.layers["length_scales"].projection.weights:
        weight.assign(np.zeros(weight.shape))
    batch, key = get_first_batch(method)
    variables = [variable for variable in method.get_named_weights().values() if variable.trainable]
    for images in (batch["episodes"], tf.zeros_like(batch["episodes"])):
        with tf.GradientTape() as tape:
            loss, _ = method.loss(batch | {"episodes": images}, key, tf.float32)
        gradients = tape.gradient(
            loss, [variable.value for variable in variables], unconnected_gradients="zero"
        )
        assert all(np.isfinite(value).all() for value in [loss, *gradients])
