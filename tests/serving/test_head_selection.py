"""Head selection, and memory use with many classes."""

import types

import numpy as np
import pytest
import tensorflow as tf

from plml_tf import FewShotClassifier
from plml_tf.data.geometry import ResizeSpec
from plml_tf.errors import UserError
from plml_tf.heads.head import Head, compute_prototypes
from plml_tf.heads.learner import Learner
from plml_tf.heads.propagation import LabelPropagation
from plml_tf.heads.prototypes import Prototypes, SoftKMeans
from plml_tf.serving import loaded_model
from plml_tf.serving.export import Preprocessor, export_learner
from plml_tf.serving.export_directory import ExportDirectory
from plml_tf.serving.head_selection import HeadSelector, HeadSpec
from plml_tf.serving.metadata import ExportMetadata
from plml_tf.serving.predictor import SupportFeatures
from tests.support import create_task, generate_color_images

MODES = ("inductive", "transductive", "semi_supervised")
# The heads of an export in the order of `MODES`.
PLML = ("prototypes", "label_propagation", "label_propagation")
BEST = ("mixture",) * 3
TPN, SPN = ("prototypes", "tpn"), ("prototypes", None, "soft_k_means")
GP_MAML = ("maml", "gp_maml")
REFINED = "refined_prototypes"


def describe_export(names):
    """Returns the metadata and the signature names of an export of format 2."""
    heads = {mode: name for mode, name in zip(MODES, names, strict=False) if name}
    temperatures = {f"{name}/{mode}": (0.5, 1.0) for mode, name in heads.items()}
    metadata = ExportMetadata(16, inductive_head=names[0], temperatures=temperatures)
    if names == GP_MAML:
        return metadata, ["serving_default", "transductive"]
    return metadata, [f"{mode}_from_embeddings" for mode in heads]


def create_features(num_classes=2, unlabeled_count=0):
    labels = np.arange(num_classes, dtype=np.int32).repeat(5)
    embeddings = np.random.default_rng(0).normal(size=(len(labels) + unlabeled_count, 16))
    support, unlabeled = np.split(np.float32(embeddings), [len(labels)])
    return SupportFeatures(support, labels, unlabeled)


@pytest.mark.parametrize(
    ("names", "num_classes", "unlabeled_count", "query_count", "transductive", "expected"),
    [
        (PLML, 2, 0, 10**6, False, "prototypes/inductive"),
        (PLML, 2, 0, 9990, True, "label_propagation/transductive"),
        (PLML, 2, 0, 9991, True, f"{REFINED}/semi_supervised"),
        (PLML, 2, 50, 9940, False, "label_propagation/semi_supervised"),
        (PLML, 2, 50, 9941, False, f"{REFINED}/semi_supervised"),
        (BEST, 2, 0, 10**8, True, "mixture/transductive"),
        (BEST, 2, 50, 10, True, "mixture/semi_supervised"),
        (BEST, 10_000, 0, 10, True, f"{REFINED}/semi_supervised"),
        (TPN, 2, 50, 10, False, "tpn/transductive"),
        (SPN, 2, 0, 10, True, "soft_k_means/semi_supervised"),
        (GP_MAML, 2, 0, 10, True, "gp_maml/transductive"),
        (GP_MAML, 2, 50, 10, False, "gp_maml/transductive"),
        (("prototypes",), 2, 50, 10, False, f"{REFINED}/semi_supervised"),
        ((REFINED,) * 3, 2, 0, 10**6, True, f"{REFINED}/transductive"),
    ],
)
def test_select_head_returns_the_exported_head_within_its_limits(
    names, num_classes, unlabeled_count, query_count, transductive, expected
):
    selector = HeadSelector(*describe_export(names), None)
    features = create_features(num_classes, unlabeled_count)
    assert selector.select_head(features, query_count, transductive).temperature_key == expected


def test_select_head_rejects_an_oversize_task_without_a_fallback():
    with pytest.raises(UserError, match="gp_maml takes at most 10000 images"):
        HeadSelector(*describe_export(GP_MAML), None).select_head(create_features(), 10**4, True)
    with pytest.raises(UserError, match="pt_map takes at most 1677 images of 10000 classes"):
        HeadSelector(*describe_export(PLML), "pt_map").select_head(create_features(10_000))


def test_select_head_finds_an_exported_plug_in_by_name():
    expected = HeadSpec("cosine", "inductive", "cosine_from_embeddings", is_extra=True)
    metadata = ExportMetadata(16, heads=[expected._asdict()])
    assert HeadSelector(metadata, [], "cosine").select_head(create_features()) == expected
    with pytest.raises(UserError, match=r"cosine\. To export a plug-in"):
        HeadSelector(metadata, [], "cosin")


@pytest.mark.parametrize(
    ("names", "head"), [(PLML, None), (BEST, None), (PLML, "centered_prototypes"), (PLML, REFINED)]
)
def test_fit_builds_no_one_hot_labels_for_many_classes(tmp_path, monkeypatch, names, head):
    metadata, signature_names = describe_export(names)
    metadata.write(tmp_path)
    # The signatures build one-hot labels too, so calling one must fail.
    stub = types.SimpleNamespace(signatures=dict.fromkeys(signature_names))
    monkeypatch.setattr(loaded_model, "_load_saved_model", lambda _: stub)
    monkeypatch.setattr(tf, "one_hot", None)
    model, features = (
        loaded_model.LoadedExport(ExportDirectory.from_path(tmp_path), head),
        create_features(num_classes=2000),
    )
    features = features._replace(support=features.support[::5].repeat(5, 0))
    predictor = model.fit(model.heads.select_head(features), features)
    probabilities, _ = predictor.classify(features.support[::500])
    assert np.argmax(probabilities, 1).tolist() == features.labels[::500].tolist()


class DotProduct(Head):
    name, inference = "dot_product", "inductive"

    def logits(self, task):
        return tf.matmul(
            task.query, compute_prototypes(task.support, task.labels), transpose_b=True
        )


@pytest.mark.parametrize("head", [LabelPropagation(), SoftKMeans()])
def test_classifier_calls_a_plug_in_or_a_substitute_head(tmp_path, head):
    def embed(images):
        return tf.reduce_mean(tf.cast(images, tf.float32), [1, 2]) / 255

    learner = Learner(embed, [Prototypes(), head], head.inference)
    temperatures = {"dot_product/inductive": (0.5, 0.0)}
    export_learner(
        learner, Preprocessor(ResizeSpec(16)), tmp_path, temperatures, extra_heads=[DotProduct()]
    )
    support, unlabeled, query = generate_color_images(3, 3).swapaxes(0, 1)
    task = create_task(embed(support), range(3), embed(query))

    classifier = FewShotClassifier.load(tmp_path, "dot_product").fit(support, range(3))
    expected = tf.nn.softmax(2 * DotProduct().logits(task))[0]
    np.testing.assert_allclose(classifier.predict_proba(query), expected, atol=1e-5)
    assert classifier.calibrated

    classifier = FewShotClassifier.load(tmp_path)
    if head.inference == "transductive":
        actual = classifier.fit(support, range(3), unlabeled).predict_proba(query)
        task = task._replace(query=embed(np.vstack([query, unlabeled]))[None])
    else:
        actual = classifier.fit(support, range(3)).predict_proba(query, transductive=True)
        task = task._replace(unlabeled=task.query)
    np.testing.assert_allclose(actual, head.compute_probabilities(task)[0, :3], atol=1e-5)
