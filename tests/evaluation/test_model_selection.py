"""Near-duplicate search, paired comparisons and pseudo-label calibration, on known ground truth."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageOps
from scipy import special, stats

from plml_tf.data import near_duplicates, rotated_copies
from plml_tf.data.datasets import ImageDataset
from plml_tf.data.near_duplicates import compute_layouts, group_near_duplicates, normalize_rows
from plml_tf.evaluation.calibration import (
    apply_platt_scaling,
    cap_confidences,
    compute_logit_margins,
)
from plml_tf.evaluation.comparison import is_significant_gain
from plml_tf.evaluation.cross_validation import CrossValidationResult, select_candidate
from tests.support import generate_scenes

BICUBIC = Image.Resampling.BICUBIC
AUGMENTATIONS = {
    "mirror": ImageOps.mirror,
    "flip": ImageOps.flip,
    "quarter_turn": lambda image: image.rotate(90, expand=True),
    "rotation": lambda image: image.rotate(12, BICUBIC),
    "mirrored_rotation": lambda image: ImageOps.mirror(image.rotate(-35)),
    "enlarged_canvas": lambda image: image.rotate(15, BICUBIC, expand=True),
    "cropped_corners": lambda image: image.rotate(8, BICUBIC).crop((8, 6, 88, 66)),
}


@pytest.mark.parametrize("augment", AUGMENTATIONS.values(), ids=AUGMENTATIONS)
def test_near_duplicate_groups_pair_each_image_with_its_augmented_copy(augment):
    originals = generate_scenes(40, (96, 72))
    images = [*originals, *map(augment, originals)]
    pixels = ImageDataset.from_array(np.array([image.resize((64, 64)) for image in images]))
    aspect_ratios = np.array([image.width / image.height for image in images])
    pairs = rotated_copies.find_rotated_copies(pixels, aspect_ratios)
    groups = group_near_duplicates(np.arange(80) % 2, [], compute_layouts(pixels), pairs)
    assert groups.tolist() == [*range(40)] * 2


def test_aligned_distances_match_an_exhaustive_search_in_float64():
    rng = np.random.default_rng(0)
    spectra = rng.normal(size=(2, 3, 6)) + 1j * rng.normal(size=(2, 3, 6))
    spectra[..., 0] = 0
    spectra /= np.linalg.norm(spectra, axis=(1, 2), keepdims=True)
    first, second = np.fft.irfft(spectra, 128)
    variants = [np.roll(rings, k, 1) for rings in (second, second[:, ::-1]) for k in range(128)]
    expected = 1 - max(np.corrcoef(first.ravel(), rings.ravel())[0, 1] for rings in variants)
    actual = rotated_copies._compute_aligned_distances(spectra[:1], spectra[None, 1:])
    assert actual.item() == pytest.approx(expected, abs=1e-12)


def test_near_duplicate_groups_compare_a_linear_number_of_pairs(monkeypatch):
    compute_distances, pair_counts = near_duplicates._compute_squared_distances, []

    def count_pairs(rows, columns):
        pair_counts[-1] += len(rows) * len(columns)
        return compute_distances(rows, columns)

    monkeypatch.setattr(near_duplicates, "_compute_squared_distances", count_pairs)
    for count in (500, 4000):
        rng = np.random.default_rng(0)
        features = normalize_rows(
            np.vstack(rng.normal(size=(count, 64)) + rng.normal(0, 0.1, (2, count, 64)))
        )
        pair_counts.append(0)
        groups = group_near_duplicates(np.zeros(2 * count, int), [np.float32(features)])
        assert np.mean(groups[:count] == groups[count:]) > 0.999
        assert len(set(groups[:count])) == count
    assert pair_counts[1] <= 8 * pair_counts[0]


@given(seed=st.integers(0, 999), count=st.integers(2, 40))
def test_is_significant_gain_is_a_one_sided_t_test(seed, count):
    gains = np.random.default_rng(seed).normal(1.7 / np.sqrt(count), 1, count)
    expected = stats.ttest_1samp(gains, 0, alternative="greater").pvalue < 0.05
    assert is_significant_gain(gains) == expected
    assert not is_significant_gain(np.zeros(count))


def simulate_cross_validation(margin, count, rng):
    """Returns the result of a 5-class model whose true logit leads by `margin` on average."""
    labels = np.arange(count) % 5
    logits = rng.normal(size=(count, 5)) + margin * np.eye(5)[labels]
    return CrossValidationResult(
        np.arange(count), labels, logits.argmax(1), compute_logit_margins(logits, labels), labels
    )


@pytest.mark.parametrize(
    ("margins", "count", "expected"),
    [((1.2, 1.2, 1.2), 30, "frozen"), ((1, 2, 2), 200, "refined"), ((1, 1, 2), 200, "plml")],
)
def test_select_candidate_keeps_the_simplest_model_without_a_significant_gain(
    margins, count, expected
):
    rng, names = np.random.default_rng(0), ("frozen", "refined", "plml")
    selections = [
        select_candidate(
            {
                name: simulate_cross_validation(m, count, rng)
                for name, m in zip(names, margins, strict=True)
            }
        )
        for _ in range(100)
    ]
    assert selections.count(expected) >= 85


def test_cap_confidences_removes_the_gain_from_training_and_keeps_the_order():
    rng = np.random.default_rng(0)
    held_out, expected = rng.beta(5, 2, (2, 2000))
    inflated = special.expit(special.logit(expected) + 1.5)
    out_of_distribution = rng.uniform(0.05, 0.15, 2000)
    confidences = np.hstack([inflated, out_of_distribution])
    actual = cap_confidences(confidences, held_out, np.arange(4000) < 2000)
    assert np.abs(actual[:2000] - expected).mean() < 0.01
    assert (actual <= confidences).all()
    assert (np.diff(actual[np.argsort(confidences)]) >= 0).all()


def test_apply_platt_scaling_recovers_the_probability_of_being_correct():
    rng = np.random.default_rng(0)
    log_odds = rng.normal(2, 2, 20_000)
    confidences, expected = special.expit(log_odds), special.expit(0.5 * log_odds - 1)
    actual = apply_platt_scaling(confidences, confidences, rng.random(20_000) < expected)
    np.testing.assert_allclose(actual, expected, atol=0.02)
    all_correct = apply_platt_scaling(confidences, confidences[:20], np.ones(20, bool))
    assert all_correct.mean() == pytest.approx(21 / 22, abs=0.01)
