"""`FewShotClassifier` in scikit-learn's tools."""

import pickle
import shutil

import numpy as np
import pytest
import sklearn
from scipy import special
from sklearn.base import clone, is_classifier
from sklearn.cluster import KMeans
from sklearn.exceptions import NotFittedError
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import adjusted_rand_score
from sklearn.model_selection import GridSearchCV, StratifiedKFold, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, Normalizer, StandardScaler
from sklearn.utils import estimator_checks

from plml_tf import FewShotClassifier
from plml_tf.embedding.views import hash_views
from plml_tf.errors import UserError
from plml_tf.heads.kernel_ridge import fit_kernel_ridge
from plml_tf.serving import embedding, loaded_model
from tests.support import generate_color_images, run_python, write_images

IMAGES = np.vstack(generate_color_images(3, 6))
LABELS = np.repeat(["a", "b", "c"], 6)
# Accuracy on these differs between folds and heads, so equal scores mean equal predictions.
NOISY_LABELS = np.roll(LABELS, 2)


@pytest.fixture(scope="module")
def export(finished_run):
    return finished_run / "export"


@pytest.mark.parametrize(
    "check",
    [
        estimator_checks.check_estimator_cloneable,
        estimator_checks.check_estimator_repr,
        estimator_checks.check_get_params_invariance,
        estimator_checks.check_no_attributes_set_in_init,
        estimator_checks.check_parameters_default_constructible,
        estimator_checks.check_set_params,
        estimator_checks.check_valid_tag_types,
    ],
)
def test_classifier_passes_the_checks_that_need_no_feature_matrix(check):
    check("FewShotClassifier", FewShotClassifier("export"))


def test_clone_keeps_the_parameters_and_drops_the_fit(export):
    classifier = FewShotClassifier.load(export, "centered_prototypes", label_case="merge")
    copy = clone(classifier.fit(IMAGES, LABELS))
    assert is_classifier(copy)
    assert copy.get_params() == classifier.get_params()
    with pytest.raises(NotFittedError, match="Call fit"):
        copy.predict(IMAGES)


def test_fit_applies_set_params(export):
    classifier = FewShotClassifier(export).fit(IMAGES, NOISY_LABELS)
    original = classifier.predict_proba(IMAGES)
    classifier.set_params(head="centered_prototypes").fit(IMAGES, NOISY_LABELS)
    expected = clone(classifier).fit(IMAGES, NOISY_LABELS).predict_proba(IMAGES)
    np.testing.assert_array_equal(classifier.predict_proba(IMAGES), expected)
    assert not np.allclose(original, expected)


@pytest.mark.parametrize("transductive", [False, True])
def test_kernel_ridge_head_learns_from_unlabeled_images(export, transductive):
    support, labels, query = IMAGES[::3], LABELS[::3], IMAGES[1::3]
    classifier = FewShotClassifier(export, "kernel_ridge").fit(support, labels, IMAGES)
    unlabeled = np.vstack([IMAGES, query]) if transductive else IMAGES
    embed = classifier.transform
    head = fit_kernel_ridge(embed(support), np.arange(6) // 2, 3, embed(unlabeled))
    expected = special.softmax(head.compute_logits(embed(query)), axis=1)
    np.testing.assert_allclose(classifier.predict_proba(query, transductive), expected, atol=1e-5)


def test_logistic_regression_head_matches_scikit_learn(export):
    classifier = FewShotClassifier(export, "logistic_regression")
    pipeline = make_pipeline(clone(classifier), Normalizer(), LogisticRegression(alpha=0.01))
    expected = pipeline.fit(IMAGES, NOISY_LABELS).predict_proba(IMAGES)
    actual = classifier.fit(IMAGES, NOISY_LABELS).predict_proba(IMAGES)
    np.testing.assert_allclose(actual, expected, atol=0.01)
    with pytest.raises(UserError, match="takes neither unlabeled images"):
        classifier.fit(IMAGES, LABELS, IMAGES)


def test_cross_val_score_matches_a_manual_loop_on_paths(export, tmp_path):
    paths = np.array(write_images(tmp_path, IMAGES))[:, None]  # As a table's column.
    expected = [
        np.mean(
            FewShotClassifier(export).fit(IMAGES[train], NOISY_LABELS[train]).predict(IMAGES[test])
            == NOISY_LABELS[test]
        )
        for train, test in StratifiedKFold(3).split(IMAGES, NOISY_LABELS)
    ]
    actual = cross_val_score(FewShotClassifier(export), paths, NOISY_LABELS, cv=3)
    assert actual.tolist() == expected
    assert len(set(expected)) > 1


def test_grid_search_loads_the_export_once_and_embeds_each_image_once(
    export, tmp_path, monkeypatch
):
    loads, batch_sizes = [], []
    load, embed = loaded_model._load_saved_model, loaded_model._SharedExport.embed_inputs
    monkeypatch.setattr(loaded_model, "_load_saved_model", lambda p: loads.append(p) or load(p))
    monkeypatch.setattr(
        loaded_model._SharedExport,
        "embed_inputs",
        lambda self, views: batch_sizes.append(len(views)) or embed(self, views),
    )
    classifier = FewShotClassifier(shutil.copytree(export, tmp_path / "copy"))
    grid = {"head": [None, "refined_prototypes"]}
    search = GridSearchCV(classifier, grid, scoring="neg_log_loss", cv=2, error_score="raise")
    assert search.fit(IMAGES, LABELS).predict(IMAGES).tolist() == LABELS.tolist()
    assert len(set(search.cv_results_["mean_test_score"])) == 2
    assert (len(loads), sum(batch_sizes)) == (1, len(IMAGES))


def test_grid_search_in_worker_processes_matches_the_serial_scores(export):
    grid = {"head": [None, "refined_prototypes"]}
    search = GridSearchCV(FewShotClassifier(export), grid, scoring="neg_log_loss", cv=2)
    expected, actual = (
        search.set_params(n_jobs=n_jobs).fit(IMAGES, NOISY_LABELS).cv_results_["mean_test_score"]
        for n_jobs in (1, 2)
    )
    np.testing.assert_allclose(actual, expected, rtol=1e-3, equal_nan=False)


def test_transform_returns_the_embeddings_without_a_fit(export):
    classifier = FewShotClassifier(export)
    signature = loaded_model._load_saved_model(export).signatures["embed"]
    expected = signature(images=IMAGES)["embeddings"]
    np.testing.assert_allclose(classifier.transform(IMAGES), expected, atol=1e-5)
    assert classifier.transform([]).shape == (0, expected.shape[1])


@pytest.mark.parametrize("has_routing", [False, True])
def test_pipeline_takes_the_classifier_as_its_first_or_last_step(export, has_routing):
    classifier = FewShotClassifier(export)
    with sklearn.config_context(enable_metadata_routing=has_routing):
        for pipeline in (
            make_pipeline(classifier, StandardScaler(), LogisticRegression()),
            make_pipeline(FunctionTransformer(np.invert), classifier),
        ):
            assert pipeline.fit(IMAGES[::2], LABELS[::2]).score(IMAGES[1::2], LABELS[1::2]) == 1
        clusters = make_pipeline(classifier, KMeans(3, random_state=0)).fit_predict(IMAGES)
    assert adjusted_rand_score(LABELS, clusters) == 1


def test_score_applies_sample_weight(export):
    classifier = FewShotClassifier(export).fit(IMAGES, LABELS)
    assert classifier.score(IMAGES[:3], ["a", "b", None], sample_weight=[3, 1, 5]) == 0.75


def test_fit_records_the_hashes_of_its_images(export):
    classifier = FewShotClassifier(export).fit(IMAGES[::2], LABELS[::2], IMAGES[1::2])
    hashes = classifier.model_.training_hashes
    assert hashes.labeled & set(hash_views(IMAGES)) == set(hash_views(IMAGES[::2]))
    assert hashes.unlabeled & set(hash_views(IMAGES)) == set(hash_views(IMAGES[1::2]))


def test_pickle_predicts_in_another_process_without_the_export(export, tmp_path):
    directory = shutil.copytree(export, tmp_path / "export")
    classifier = FewShotClassifier(directory).fit(IMAGES[::2], NOISY_LABELS[::2], IMAGES[1::2])
    (tmp_path / "pickle").write_bytes(pickle.dumps((classifier, IMAGES)))
    shutil.rmtree(directory)
    script = """
import pathlib, pickle, numpy
classifier, images = pickle.loads(pathlib.Path("pickle").read_bytes())
numpy.save("probabilities.npy", classifier.predict_proba(images))
"""
    result = run_python("-c", script, cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    actual = np.load(tmp_path / "probabilities.npy")
    np.testing.assert_allclose(actual, classifier.predict_proba(IMAGES), atol=1e-4)
    with pytest.raises(UserError, match="changed or removed after it was loaded"):
        pickle.dumps(classifier)


def test_cached_embedder_evicts_the_least_recently_used_embedding(monkeypatch):
    monkeypatch.setattr(embedding, "_MAX_CACHE_BYTES", 2 * (embedding._ENTRY_OVERHEAD_BYTES + 1))
    calls = []
    embed = embedding.CachedEmbedder(lambda views: calls.append(views[:, 0].tolist()) or views + 1)
    for values in ([1, 2, 1], [1, 3], [1], [2, 4, 5]):
        views = np.uint8(values)[:, None]
        np.testing.assert_array_equal(embed(views), views + 1)
    assert calls == [[1, 2], [3], [2, 4, 5]]
