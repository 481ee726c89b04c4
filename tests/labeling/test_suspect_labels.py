import numpy as np
import pytest

from plml_tf.data.near_duplicates import normalize_rows
from plml_tf.labeling import suspect_labels
from plml_tf.labeling.suspect_labels import find_label_issues, score_labels, write_suspect_labels
from plml_tf.utils.outputs import OverwritePolicy
from tests.support import read_csv


def sample_features(labels):
    rng = np.random.default_rng(0)
    return rng.normal(size=(10, 32))[labels] + rng.normal(size=(len(labels), 32))


def test_score_labels_ranks_flipped_labels_first_and_suggests_the_true_ones(monkeypatch):
    monkeypatch.setattr(suspect_labels, "_CHUNK_SIZE", 64)
    true_labels = np.arange(10).repeat(20)
    features, labels = sample_features(true_labels), true_labels.copy()
    assert np.sum(score_labels(features, labels)[0] > 0) <= 1
    flipped = np.arange(0, 200, 10)
    labels[flipped] = (labels[flipped] + 1 + np.arange(20) % 9) % 10
    log_odds, suggested_labels = score_labels(features, labels)
    assert set(np.argsort(-log_odds)[:20]) == set(flipped)
    assert 15 <= np.sum(log_odds > 0) <= 20
    np.testing.assert_array_equal(suggested_labels[flipped], true_labels[flipped])


def test_leave_one_out_logits_equal_those_of_refitting():
    labels = np.arange(3).repeat(4)
    features, weights = normalize_rows(sample_features(labels)), np.linspace(0.1, 1, 12)
    inputs, indices = np.column_stack([features, np.full(12, 0.3)]), np.arange(12)
    ridge_logits = suspect_labels._fit_ridge(features, labels, weights)(indices)
    prototype_logits = suspect_labels._fit_prototypes(features, labels, weights)(indices)
    for index in indices:
        kept_weights = np.diag(weights * (indices != index))
        targets = kept_weights @ np.eye(3)[labels]
        gram = inputs.T @ kept_weights @ inputs + np.eye(33)
        expected = inputs[index] @ np.linalg.solve(gram, inputs.T @ targets)
        np.testing.assert_allclose(ridge_logits[index], expected)
        expected = normalize_rows(targets.T @ features) @ features[index]
        np.testing.assert_allclose(prototype_logits[index], expected)


@pytest.mark.parametrize("labels", [[], [0, 0], [0, 1, 2]])
def test_score_labels_suspects_nothing_without_images_to_compare(labels):
    labels = np.array(labels, int)
    assert score_labels(sample_features(labels), labels)[0].tolist() == [-np.inf] * len(labels)


def test_find_label_issues_is_not_misled_by_copies_and_lists_conflicts(tmp_path):
    # Image 0 is of class 0, and has 12 copies that are labeled 1.
    originals = np.concatenate([np.arange(24), np.zeros(12, int)])
    features = sample_features(np.arange(3).repeat(8))[originals]
    labels = np.concatenate([np.arange(3).repeat(8), np.ones(12, int)])
    hashes, groups = [bytes([index]) for index in originals], np.minimum(np.arange(36), 24)
    issues = find_label_issues(
        features, labels, hashes, np.arange(36) + 1, ["=a", "b", "c"], groups
    )
    assert issues.conflicts == [[0, *range(24, 36)]]
    assert issues.ranking[: issues.suspect_count].tolist() == list(range(24, 36))
    assert len(issues.format_notes()) == 2

    path, file_names = tmp_path / "suspects.csv", [f"{index}.png" for index in range(37)]
    write_suspect_labels(path, issues, file_names, OverwritePolicy.REFUSE)
    rows = read_csv(path)
    assert [rows[0][key] for key in ("path", "label", "suggested_label")] == ["25.png", "b", "'=a"]
    assert [row["is_suspect"] for row in rows] == ["yes"] * 12 + ["no"] * 24
    assert sum(row["conflict_group"] == "1" for row in rows) == 13
