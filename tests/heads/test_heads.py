"""Tests of the PLML paper's heads: prototypes and label propagation."""

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st

from plml_tf.heads.graph import propagate_embeddings
from plml_tf.heads.head import Task
from plml_tf.heads.learner import create_standard_heads
from plml_tf.heads.propagation import LabelPropagation, SemiSupervisedPropagation
from plml_tf.heads.prototypes import Prototypes
from plml_tf.models.smoothing import TransformerEncoderLayer
from tests.reference import formulas
from tests.support import create_task

WIDTH = 16
each_head = pytest.mark.parametrize(
    "head",
    create_standard_heads(LabelPropagation(TransformerEncoderLayer(WIDTH, 0.1))),
    ids=lambda head: head.inference,
)


@st.composite
def draw_episodes(draw):
    """Draws `(support, labels, query, unlabeled)`, with features clustered by class."""
    rng = np.random.default_rng(draw(st.integers(0, 10_000)))
    ways, shots = draw(st.integers(2, 5)), draw(st.integers(1, 3))
    centers = rng.normal(size=(ways, WIDTH))

    def sample_features(labels):
        return centers[labels] + 0.7 * rng.normal(size=(len(labels), WIDTH))

    labels = np.arange(ways).repeat(shots)
    query_labels = rng.integers(ways, size=draw(st.integers(4, 12)))
    hidden_labels = rng.integers(ways, size=draw(st.integers(4, 12)))
    return (
        sample_features(labels),
        labels,
        sample_features(query_labels),
        sample_features(hidden_labels),
    )


@given(draw_episodes(), st.sampled_from([0.2, 0.5, 0.9]), st.sampled_from([1e-3, 1.0, 1e3]))
def test_embedding_propagation_matches_the_reference_at_any_scale(episode, alpha, scale):
    support, _, query, _ = episode
    features = scale * np.vstack([support, query])
    actual = propagate_embeddings(tf.cast(features, tf.float32)[None], alpha)[0]
    expected = formulas.propagate_embeddings(features, alpha)
    np.testing.assert_allclose(actual, expected, rtol=1e-3, atol=1e-4 * scale)


@given(draw_episodes())
def test_logits_match_the_reference(episode):
    for head, expected in (
        (Prototypes(), formulas.compute_prototype_logits(*episode[:3])),
        (LabelPropagation(), formulas.compute_transductive_logits(*episode[:3])),
        (SemiSupervisedPropagation(), formulas.compute_semi_supervised_logits(*episode)),
    ):
        np.testing.assert_allclose(head.logits(create_task(*episode))[0], expected, atol=1e-4)


@given(draw_episodes())
def test_label_propagation_gradient_matches_finite_differences(episode):
    support, labels, query, _ = episode
    direction = np.random.default_rng(0).normal(size=query.shape)
    task = create_task(support, labels, query)
    with tf.GradientTape() as tape:
        tape.watch(task.query)
        mean_logit = tf.reduce_mean(LabelPropagation().logits(task)[..., 0])
    actual = np.sum(tape.gradient(mean_logit, task.query)[0] * direction)

    def compute_mean_logit(features):
        return formulas.compute_transductive_logits(support, labels, features)[:, 0].mean()

    expected = formulas.compute_directional_derivative(compute_mean_logit, query, direction)
    assert actual == pytest.approx(expected, rel=1e-4, abs=1e-5)


def assert_permutation_equivariant(head, episode, rng, tolerance):
    """Asserts that permuting the queries and the classes permutes the probabilities."""
    support, labels, query, *unlabeled = episode
    query_order, class_order = rng.permutation(len(query)), rng.permutation(max(labels) + 1)
    expected = head.compute_probabilities(create_task(*episode))[0].numpy()[query_order]
    permuted_task = create_task(support, class_order[labels], query[query_order], *unlabeled)
    actual = head.compute_probabilities(permuted_task)[0].numpy()[:, class_order]
    np.testing.assert_allclose(actual, expected, atol=tolerance)


def concatenate_tasks(tasks):
    """Returns one `Task` with the episodes of all `tasks`."""
    fields = zip(*tasks, strict=True)
    return Task(*(None if tensors[0] is None else tf.concat(tensors, 0) for tensors in fields))


@each_head
@given(draw_episodes(), st.integers(0, 1000).map(np.random.default_rng))
def test_head_is_equivariant_to_query_and_class_order(head, episode, rng):
    assert_permutation_equivariant(head, episode, rng, tolerance=1e-4)


@each_head
def test_head_keeps_batched_episodes_independent(head):
    rng = np.random.default_rng(0)
    tasks = [
        create_task(rng.normal(0, scale, (3, WIDTH)), [0, 1, 2], *rng.random((2, 6, WIDTH)))
        for scale in (1, 50)
    ]
    actual = head.compute_probabilities(concatenate_tasks(tasks))
    expected = np.concatenate([head.compute_probabilities(task) for task in tasks])
    np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_prototypes_score_a_query_independently_of_the_others():
    rng = np.random.default_rng(0)
    support, query = rng.normal(size=(5, WIDTH)), rng.normal(size=(75, WIDTH))
    query[1:] *= 1e4
    expected = Prototypes().compute_probabilities(create_task(support, range(5), query[:1]))
    actual = Prototypes().compute_probabilities(create_task(support, range(5), query))
    np.testing.assert_allclose(actual[0, 0], expected[0, 0], atol=1e-6)


def create_degenerate_episodes():
    rng = np.random.default_rng(0)
    support, query, unlabeled = rng.normal(size=(3, 4, WIDTH))
    labels = np.array([0, 0, 1, 1])
    outlier = np.vstack([query, np.full(WIDTH, 1e6)])
    return {
        "identical": (np.ones_like(support), labels, np.ones_like(query), np.ones_like(query)),
        "zeros": (0 * support, labels, 0 * query, 0 * unlabeled),
        "equidistant": (np.eye(WIDTH)[:4], labels, np.eye(WIDTH)[4:8], np.eye(WIDTH)[8:]),
        "outlier": (support, labels, outlier, unlabeled),
        "one query": (support, labels, query[:1], unlabeled),
        "two images": (support[:1], [0], query[:1], unlabeled[:0]),
        "empty class": (support, 2 * labels, query, unlabeled),
        "empty pseudo-class": (support, labels, query, np.repeat(support[:1], 5, axis=0)),
    }


DEGENERATE_EPISODES = create_degenerate_episodes()


@each_head
@pytest.mark.parametrize("case", DEGENERATE_EPISODES)
def test_head_has_finite_probabilities_and_gradients_on_degenerate_episodes(head, case):
    task = create_task(*DEGENERATE_EPISODES[case])
    with tf.GradientTape() as tape:
        tape.watch([task.support, task.query])
        loss = tf.reduce_mean(tf.nn.log_softmax(head.logits(task))[..., 0])
    np.testing.assert_allclose(np.sum(head.compute_probabilities(task), -1), 1, atol=1e-5)
    for gradient in tape.gradient(loss, [task.support, task.query]):
        assert np.isfinite(gradient).all()


@each_head
def test_head_gives_zero_probability_to_a_class_without_support(head):
    probabilities = head.compute_probabilities(create_task(*DEGENERATE_EPISODES["empty class"]))
    assert not probabilities[..., 1].numpy().any()


def test_label_propagation_does_not_favor_a_class_with_more_shots():
    rng = np.random.default_rng(0)
    labels, query_labels = np.repeat([0, 1], [40, 2]), np.repeat([0, 1], 20)
    support = rng.normal(size=(len(labels), WIDTH)) + labels[:, None]
    query = rng.normal(size=(len(query_labels), WIDTH)) + query_labels[:, None]
    predictions = np.argmax(LabelPropagation().logits(create_task(support, labels, query))[0], -1)
    assert (predictions[query_labels == 1] == 1).mean() > 0.7
