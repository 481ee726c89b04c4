"""Tests of the training-free heads and the mixture head."""

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from scipy.special import softmax

from plml_tf.heads import mixture
from plml_tf.heads.head import Task
from plml_tf.heads.inference_mode import InferenceMode
from plml_tf.heads.mixture import Mixture
from plml_tf.heads.prototypes import Prototypes
from plml_tf.heads.training_free import BDCSPN, PTMAP, AlphaTIM, CenteredPrototypes
from tests.heads.test_heads import concatenate_tasks, draw_episodes
from tests.reference import heads as reference
from tests.support import create_task

WIDTH = 12


def generate_episode(queries_per_class, seed=0, noise_std=0.8, shots=2):
    """Returns `(support, labels, query)` and the query labels."""
    rng = np.random.default_rng(seed)
    classes = np.arange(len(queries_per_class))
    centers = rng.normal(size=(len(classes), WIDTH))
    labels, query_labels = classes.repeat(shots), classes.repeat(queries_per_class)
    support = centers[labels] + noise_std * rng.normal(size=(len(labels), WIDTH))
    query = centers[query_labels] + noise_std * rng.normal(size=(len(query_labels), WIDTH))
    return (support, labels, query), query_labels


@given(draw_episodes())
def test_closed_form_heads_match_the_reference(episode):
    for head, expected in (
        (CenteredPrototypes(), reference.compute_centered_prototype_logits(*episode[:3])),
        (BDCSPN(), reference.compute_bd_cspn_logits(*episode[:3])),
    ):
        np.testing.assert_allclose(head.logits(create_task(*episode))[0], expected, atol=1e-4)


@settings(max_examples=8)
@given(draw_episodes())
def test_mixture_matches_the_leave_one_out_reference(episode):
    support, labels, query, unlabeled = episode
    constants = mixture.CONCENTRATION, mixture._SUPPORT_WEIGHT, mixture._PRIOR_WEIGHT
    for inference, pool, num_iterations in (
        (InferenceMode.INDUCTIVE, query, 0),
        (InferenceMode.TRANSDUCTIVE, query, mixture._NUM_ITERATIONS),
        (InferenceMode.SEMI_SUPERVISED, np.vstack([query, unlabeled]), mixture._NUM_ITERATIONS),
    ):
        uses_unlabeled = inference == InferenceMode.SEMI_SUPERVISED
        task = create_task(support, labels, query, unlabeled if uses_unlabeled else None)
        logits = reference.compute_mixture_logits(support, labels, pool, *constants, num_iterations)
        actual = Mixture(inference).logits(task)[0]
        np.testing.assert_allclose(actual, logits[: len(query)], atol=2e-4)


@pytest.mark.parametrize("shots", [1, 5])
def test_alpha_tim_matches_the_reference(shots):
    episode, _ = generate_episode([5, 2, 3], noise_std=2.0, shots=shots)
    initial = AlphaTIM(steps=0).compute_probabilities(create_task(*episode))[0]
    actual = AlphaTIM(steps=30).compute_probabilities(create_task(*episode))[0]
    expected = softmax(reference.compute_alpha_tim_logits(*episode, steps=30), 1)
    assert np.abs(actual - expected).max() < 0.02 * np.abs(actual - initial).max()


def test_pt_map_matches_the_reference_and_balances_the_classes():
    (support, labels, query), _ = generate_episode([10, 8, 6], noise_std=2.0)
    episode = np.abs(support), labels, np.abs(query)
    plan = tf.function(PTMAP().compute_probabilities)(create_task(*episode))[0].numpy()
    np.testing.assert_allclose(plan, reference.compute_pt_map_plan(*episode), atol=0.015)
    np.testing.assert_allclose(plan.sum(0), 8, atol=0.05)


@pytest.mark.parametrize("queries_per_class", [[15] * 5, [40, 20, 10, 5, 0], [75, 0, 0, 0, 0]])
def test_mixture_gains_from_transduction_at_any_class_proportions(queries_per_class):
    samples = [generate_episode(queries_per_class, seed, 1.0, shots=3) for seed in range(60)]
    task = concatenate_tasks([create_task(*episode) for episode, _ in samples])
    query_labels = samples[0][1]

    def compute_accuracy(inference):
        return np.mean(Mixture(inference).logits(task).numpy().argmax(-1) == query_labels)

    assert compute_accuracy(InferenceMode.TRANSDUCTIVE) > compute_accuracy(InferenceMode.INDUCTIVE)


@pytest.mark.parametrize(
    "head",
    [
        CenteredPrototypes(),
        BDCSPN(),
        AlphaTIM(steps=5),
        PTMAP(),
        Mixture(InferenceMode.SEMI_SUPERVISED),
    ],
    ids=lambda head: head.name,
)
def test_head_handles_permutations_batches_absent_classes_and_degenerate_features(head):
    feature_spec, label_spec = tf.TensorSpec([None, None, WIDTH]), tf.TensorSpec([None] * 3)
    predict = tf.function(
        lambda *tensors: head.compute_probabilities(Task(*tensors)), autograph=False
    ).get_concrete_function(feature_spec, label_spec, feature_spec, feature_spec)
    (support, labels, query), _ = generate_episode([4, 3, 2])
    task = create_task(support, labels, query, query[:2] + 1)
    expected = predict(*task)[0].numpy()

    # The labels 3, 2 and 1 leave class 0 without support images.
    permuted = predict(*create_task(support, 3 - labels, query[::-1], query[:2] + 1))[0].numpy()
    np.testing.assert_allclose(permuted[::-1, :0:-1], expected, atol=1e-5)
    assert not permuted[:, 0].any()

    other_task = create_task(50 * support[::-1], labels, -query, query[:2])
    batched = predict(*concatenate_tasks([task, other_task]))
    np.testing.assert_allclose(batched[0], expected, atol=1e-5)

    for case_support, case_query in (
        (np.ones_like(support), np.ones_like(query)),
        (support, np.vstack([query, np.full(WIDTH, 1e6)])),
        (support, query[:1]),
    ):
        probabilities = predict(*create_task(case_support, labels, case_query, query[:0]))
        np.testing.assert_allclose(np.sum(probabilities, -1), 1, atol=1e-4)


@pytest.mark.parametrize(
    "head",
    [Prototypes(), CenteredPrototypes(), Mixture(InferenceMode.INDUCTIVE)],
    ids=lambda head: head.name,
)
def test_fit_support_matches_the_logits(head):
    (support, labels, query), _ = generate_episode([4, 3, 2])
    task = create_task(support[1:], labels[1:], query)  # Unequal shots.
    actual = head.fit_support(task.support[0], tf.constant(labels[1:], tf.int32))(task.query[0])
    np.testing.assert_allclose(actual, head.logits(task)[0], atol=1e-4)
