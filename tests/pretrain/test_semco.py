"""SemCo's loss against the float64 formula, and its class vectors."""

import gzip

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st

from plml_tf.data.benchmarks import get_class_words
from plml_tf.errors import UserError
from plml_tf.pretrain.class_vectors import compute_label_groups, load_class_vectors
from tests.reference import formulas
from tests.support import create_method, get_first_batch

ENCODER = "hf://sentence-transformers/all-MiniLM-L6-v2"


def l2_normalize(vectors):
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)


@pytest.mark.parametrize("groups", [[0, 1, 2, 3], [0, 0, 1, 1], [0, 1, 0, 0]])
def test_semco_loss_matches_its_formula(groups):
    """The symbols o, g, m and m_e are those of `SemCo`'s docstring."""
    method, groups = create_method("semco", weak_view_apart=False), np.array(groups)
    method.state["same_group"].assign(np.float32(groups[:, None] == groups))
    vectors, (batch, key) = formulas.to_float64(method.state["vectors"]), get_first_batch(method)
    images = np.vstack([batch[name] for name in ("labeled_images", "strong_views", "weak_views")])
    features = formulas.apply_conv4(method.network.backbone, images, batch_statistics=True)
    o_labeled, o, o_weak = np.split(
        formulas.apply_dense(method.network.classifier, features), [4, 12]
    )
    embeddings = l2_normalize(formulas.apply_dense(method.layers["semantic_head"], features))
    g_labeled, g, g_weak = np.split(embeddings, [4, 12])

    scores, target_vectors, semantic_labels = [], [], []
    for cosines in g_weak @ vectors.T:
        best_group = max(set(groups), key=lambda group: cosines[groups == group].mean())
        class_indices = np.flatnonzero(groups == best_group)
        probabilities = formulas.softmax(cosines[class_indices])
        scores.append(cosines[class_indices].mean())
        target_vectors.append(probabilities @ vectors[class_indices])
        semantic_labels.append(class_indices[probabilities.argmax()])
    confidence, pseudo_labels = formulas.softmax(o_weak).max(1), o_weak.argmax(1)
    labels = batch["labels"]
    method.settings.threshold = float(np.median(confidence))
    method.settings.semantic_threshold = float(np.median(scores))
    m, m_e = confidence >= np.median(confidence), scores >= np.median(scores)
    classifier_loss = formulas.compute_cross_entropies(o_labeled, labels).mean()
    classifier_loss += (m * formulas.compute_cross_entropies(o, pseudo_labels)).mean()
    classifier_loss += (m_e * formulas.compute_cross_entropies(o, semantic_labels)).mean()
    semantic_loss = (1 - (g_labeled * vectors[labels]).sum(1)).mean()
    semantic_loss += (m_e * (1 - (g * l2_normalize(np.array(target_vectors))).sum(1))).mean()
    semantic_loss += (m * (1 - (g * vectors[pseudo_labels]).sum(1))).mean()

    loss, metrics = method.loss(batch, key, tf.float32)
    assert metrics["pseudo_labels/semantic_share"] == 0.5
    assert float(loss) == pytest.approx(classifier_loss + 3 * semantic_loss, rel=1e-4)


@given(st.integers(0, 1000), st.floats(0.01, 0.5))
def test_label_groups_are_connected_components_unless_too_few(seed, distance):
    vectors = l2_normalize(np.random.default_rng(seed).normal(size=(14, 3)))
    is_connected = np.linalg.matrix_power(1 - vectors @ vectors.T <= distance, 14)
    if len(np.unique(is_connected, axis=0)) <= 5:
        is_connected = np.eye(14, dtype=bool)
    groups = compute_label_groups(vectors, distance)
    np.testing.assert_array_equal(groups[:, None] == groups, is_connected)


@pytest.mark.parametrize(("width", "max_distance"), [(99, 0.15), (128, 0.2), (256, 0.28)])
def test_label_groups_default_distance_depends_on_width(width, max_distance):
    for distance, group_count in ((max_distance - 0.01, 6), (max_distance + 0.01, 7)):
        vectors = np.eye(7, width)
        vectors[1, :2] = 1 - distance, np.sqrt(1 - (1 - distance) ** 2)
        assert len(set(compute_label_groups(vectors, 0))) == group_count


@pytest.mark.parametrize("name", ["n01532829", "train/House_finch", "047.House_Finch"])
def test_get_class_words_normalizes_class_names(name):
    assert get_class_words(name) == "house finch"


@pytest.mark.parametrize("suffix", [".txt", ".txt.gz"])
def test_load_class_vectors_reads_numberbatch_files(tmp_path, suffix):
    text = "\ufeff3 2\r\n/c/de/bee 1 1\r\n/c/en/bee 0 2\r\n\r\noak_tree 3 4 \r\n".encode()
    path = tmp_path / f"vectors{suffix}"
    path.write_bytes(gzip.compress(text) if suffix.endswith("gz") else text)
    np.testing.assert_allclose(
        load_class_vectors(["Oak tree", "bee"], str(path)), [[0.6, 0.8], [0, 1]]
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("bee 1 2", "no vector for 1 classes: oak"),
        ("bee 1 2\noak 0 0", "no vector for 1 classes: oak"),
        ("bee 1 2\noak 1", "differ in length"),
        ("bee 1 2\noak is a tree", "not a text file of word vectors"),
    ],
)
def test_load_class_vectors_rejects_missing_or_invalid_vectors(tmp_path, text, message):
    (tmp_path / "vectors.txt").write_text(text)
    with pytest.raises(UserError, match=message):
        load_class_vectors(["bee", "oak"], str(tmp_path / "vectors.txt"))


def test_default_encoder_embeds_words_and_rejects_other_names():
    oak, pine, bus, _ = load_class_vectors(["oak_tree", "pine_tree", "bus", "bee"], ENCODER)
    assert oak @ pine > 0 > oak @ bus
    with pytest.raises(UserError, match="4 classes: 17, class07, n99999999, ᚦᚠ"):
        load_class_vectors(["17", "bee", "class07", "n99999999", "ᚦᚠ"], ENCODER)
