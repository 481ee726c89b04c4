import hashlib

import numpy as np
import pytest
import tensorflow as tf
from scipy import stats

from plml_tf.data.datasets import ImageDataset
from plml_tf.data.episodes import Episodes, EpisodeShape, sample_episodes
from plml_tf.distribute import inference
from plml_tf.evaluation import scoring
from plml_tf.evaluation.few_shot import EvaluationProtocol, evaluate_heads
from plml_tf.evaluation.scoring import EpisodeScorer, compute_confidence_interval
from plml_tf.heads.learner import Learner, create_standard_heads
from plml_tf.heads.propagation import LabelPropagation
from tests.reference import formulas
from tests.support import (
    assert_same_arrays,
    create_labeled_dataset,
    create_method,
    generate_color_images,
)

PROTOCOL = EvaluationProtocol(
    ways=5, shots=(1, 5), queries=4, unlabeled=3, dirichlet=2, episodes=300, seed=0
)


def create_pixel_learner(embed=lambda images: tf.cast(images[:, 0, :, 0], tf.float32) / 255):
    return Learner(embed, create_standard_heads(LabelPropagation()), "transductive")


def test_compute_confidence_interval_matches_students_t():
    scores = np.random.default_rng(0).uniform(0, 100, 12)
    low, high = stats.ttest_1samp(scores, 0).confidence_interval(0.95)
    assert compute_confidence_interval(scores) == pytest.approx((high - low) / 2)


def test_episode_scorer_matches_the_float64_reference():
    images = create_labeled_dataset(generate_color_images(8, 100))
    features = np.random.default_rng(0).normal(images.labels[:, None] / 3, 1, (800, 6))
    episodes = sample_episodes(images, EpisodeShape(5, 5, 15, dirichlet=2), 120, seed=0)
    expected = [
        formulas.compute_transductive_logits(features[support], labels, features[query]).argmax(1)
        == query_labels
        for support, labels, query, query_labels, _ in zip(*episodes, strict=True)
    ]
    inputs = ImageDataset.from_array(features.astype(np.float32))
    scores = EpisodeScorer(LabelPropagation(), 5, inputs)(inputs, episodes).accuracies
    assert np.abs(scores - 100 * np.mean(expected, axis=1)).mean() < 0.05


@pytest.mark.parametrize("max_value", [0, 256], ids=["all tied", "noise"])
def test_evaluate_heads_scores_chance_on_uninformative_images(max_value):
    pixels = np.random.default_rng(0).integers(0, max_value + 1, (20, 200, 4, 4, 3), np.uint16)
    results = evaluate_heads(
        create_pixel_learner(), create_labeled_dataset(pixels.astype(np.uint8)), PROTOCOL, {}
    )
    assert len(results) == 12
    for result in results:
        assert result.to_dict()["accuracy"] == pytest.approx(20, abs=2.5)


def test_evaluate_heads_embeds_each_image_once():
    counter = tf.Variable(0)

    def embed(images):
        counter.assign_add(tf.shape(images)[0])
        return create_pixel_learner().embed(images)

    evaluate_heads(
        create_pixel_learner(embed),
        create_labeled_dataset(generate_color_images(6, 50)),
        PROTOCOL,
        {},
    )
    assert counter.numpy() == 300


@pytest.mark.parametrize("name", ["plml_ep", "tpn", "gp_maml"])
def test_episode_scorer_is_stateless_and_independent_of_episode_order(name):
    method, images = (
        create_method(name, ways=4),
        create_labeled_dataset(generate_color_images(6, 30)),
    )
    learner = method.learner()

    def read_variables():
        return dict(enumerate(v.numpy() for x in method.layers.values() for v in x.variables))

    before = read_variables()
    features = ImageDataset.from_array(learner.embed(images.pixels).numpy())
    in_order = sample_episodes(images, EpisodeShape(4, 1, 10, unlabeled=4), 6, seed=0)
    in_reverse = Episodes(*(field[::-1] for field in in_order))
    for head in learner.heads:
        inputs = images if head.reads_pixels else features
        scorer = EpisodeScorer(head, 4, inputs)
        first, second = (scorer(inputs, episodes).accuracies for episodes in (in_order, in_reverse))
        np.testing.assert_array_equal(first, second[::-1])
    assert_same_arrays(read_variables(), before)


def test_apply_masked_embeds_only_masked_images_into_a_memory_map(monkeypatch):
    images, mask = create_labeled_dataset(generate_color_images(6, 50)), np.arange(300) % 7 == 0
    monkeypatch.setattr(inference, "_MAX_BYTES_IN_MEMORY", 100)
    embedded = inference.BatchedFunction(create_pixel_learner().embed).apply_masked(images, mask)
    assert isinstance(embedded.pixels, np.memmap)
    assert len(embedded.pixels) == 43
    np.testing.assert_allclose(embedded.take(mask), images.pixels[mask, 0, :, 0] / 255, 1e-6)
    with pytest.raises(IndexError):
        embedded.take([1])


def test_episode_scorer_traces_a_maml_head_once(monkeypatch):
    head, images, traces = (
        create_method("anil").learner().main_head,
        create_labeled_dataset(generate_color_images(6, 30)),
        [],
    )
    compute_outputs = head.compute_outputs
    monkeypatch.setattr(
        type(head), "compute_outputs", lambda _, task: traces.append(1) or compute_outputs(task)
    )
    monkeypatch.setattr(scoring, "_MAX_VALUES_PER_CALL", 2**15)
    scorer = EpisodeScorer(head, 3, images)
    for shots, count in ((1, 31), (2, 10)):
        episodes = sample_episodes(images, EpisodeShape(3, shots, 2), count, 0)
        assert len(scorer(images, episodes).accuracies) == count
    assert len(traces) == 1


def test_sample_episodes_matches_earlier_releases():
    """Paired tests between runs need identical episodes."""
    episodes = sample_episodes(
        create_labeled_dataset(generate_color_images(8, 30)), EpisodeShape(3, 2, 4, 5, 2.0), 50, 1
    )
    digest = hashlib.sha256(b"".join(field.tobytes() for field in episodes)).hexdigest()
    assert digest[:16] == "f8da340c71408843"


@pytest.mark.parametrize("count", [20, 128, 131])
def test_batched_function_processes_and_counts_each_image_once(monkeypatch, count):
    monkeypatch.setattr(inference, "compute_batch_size", lambda _: 8)
    pixels, batch_sizes = generate_color_images(1, count)[0], []
    actual = inference.BatchedFunction(tf.identity)(
        ImageDataset.from_array(pixels), on_progress=batch_sizes.append
    )
    np.testing.assert_array_equal(actual, pixels)
    assert sum(batch_sizes) == count
