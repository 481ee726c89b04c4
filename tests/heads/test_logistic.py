import numpy as np
import pytest
from scipy import special
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import normalize

from plml_tf.heads.logistic import fit_logistic_regression


@pytest.mark.parametrize("classes", [[0, 1, 2, 3], [1, 3], [0, 2, 3]])
def test_fit_logistic_regression_matches_scikit_learn_with_absent_classes(classes):
    support, queries = np.random.default_rng(0).normal(size=(2, 24, 6)).astype(np.float32)
    labels = np.resize(classes, len(support))
    model = LogisticRegression(alpha=0.01, max_iter=1000).fit(
        normalize(np.float64(support)), labels
    )
    expected = np.zeros((len(queries), 4))
    expected[:, classes] = model.predict_proba(normalize(queries))
    logits = fit_logistic_regression(support, labels, 4).compute_logits(queries)
    np.testing.assert_allclose(special.softmax(logits, axis=1), expected, atol=1e-5)


def test_fit_logistic_regression_predicts_the_only_class():
    support = np.eye(2, dtype=np.float32)
    logits = fit_logistic_regression(support, np.array([1, 1]), 3).compute_logits(support)
    assert np.argmax(logits, axis=1).tolist() == [1, 1]
