"""Logistic regression on unit features: the baseline that uses no unlabeled image."""

import warnings
from typing import NamedTuple

import numpy as np
import tensorflow as tf
from sklearn import linear_model, preprocessing

from plml_tf.constants import ABSENT_CLASS_LOGIT

# Unit features are small, so they need a weak penalty.
_L2_PENALTY = 0.01
_MAX_ITERATIONS = 1000


class LinearClassifier(NamedTuple):
    """An inductive classifier with `kernel` `[width, classes]` and `bias` `[classes]`."""

    kernel: np.ndarray
    bias: np.ndarray

    def compute_logits(self, features: tf.Tensor) -> tf.Tensor:
        """Returns the logits `[n, classes]` of `features` `[n, width]`."""
        return tf.matmul(tf.nn.l2_normalize(features, -1), self.kernel) + self.bias


def fit_logistic_regression(
    support: np.ndarray, labels: np.ndarray, num_classes: int
) -> LinearClassifier:
    """Fits scikit-learn's `LogisticRegression` to `support` `[n, width]` and `labels` `[n]`.

    A class without a support image is never predicted.
    """
    support = preprocessing.normalize(np.asarray(support, np.float64))
    kernel = np.zeros((support.shape[1], num_classes), np.float32)
    bias = np.full(num_classes, ABSENT_CLASS_LOGIT, np.float32)
    classes = np.unique(labels)
    bias[classes] = 0
    if len(classes) > 1:
        model = linear_model.LogisticRegression(alpha=_L2_PENALTY, max_iter=_MAX_ITERATIONS)
        with warnings.catch_warnings():
            # With one image per class, scikit-learn suspects a regression problem.
            warnings.filterwarnings("ignore", "The number of unique classes")
            model.fit(support, np.asarray(labels))
        # A binary model has one row, the logit of the second class relative to the first.
        fitted_classes = classes[-len(model.coef_) :]
        kernel[:, fitted_classes], bias[fitted_classes] = model.coef_.T, model.intercept_
    return LinearClassifier(kernel, bias)
