"""Fits a head to a support set once, and returns its inductive function of the queries.

Every such function is made of row-wise operations on constants, so each export format can hold it.
"""

from collections.abc import Callable

import tensorflow as tf

from plml_tf.heads.head import LogitsFunction
from plml_tf.heads.inference_mode import InferenceMode
from plml_tf.heads.kernel_ridge import fit_kernel_ridge
from plml_tf.heads.mixture import Mixture
from plml_tf.heads.prototypes import Prototypes
from plml_tf.heads.refined import RefinedPrototypes, fit_refined_prototypes
from plml_tf.heads.training_free import CenteredPrototypes
from plml_tf.serving.predictor import SupportFeatures

REFINED_HEAD = RefinedPrototypes.name
KERNEL_RIDGE_HEAD = "kernel_ridge"
LOGISTIC_HEAD = "logistic_regression"


def _fit_refined_prototypes(features: SupportFeatures) -> LogitsFunction:
    arguments = (features.support, features.labels, features.num_classes, features.unlabeled)
    return fit_refined_prototypes(*map(tf.constant, arguments)).compute_logits


def _fit_kernel_ridge(features: SupportFeatures) -> LogitsFunction:
    support, labels, unlabeled = features
    return fit_kernel_ridge(support, labels, features.num_classes, unlabeled).compute_logits


def _fit_logistic_regression(features: SupportFeatures) -> LogitsFunction:
    from plml_tf.heads.logistic import fit_logistic_regression  # It imports scikit-learn.

    support, labels, _ = features
    return fit_logistic_regression(support, labels, features.num_classes).compute_logits


# The heads that are always fitted here, by name.
PREFITTED_HEADS: dict[str, Callable[[SupportFeatures], LogitsFunction]] = {
    REFINED_HEAD: _fit_refined_prototypes,
    KERNEL_RIDGE_HEAD: _fit_kernel_ridge,
    LOGISTIC_HEAD: _fit_logistic_regression,
}
# The inductive heads' `fit_support`, which replaces their signatures when there are many classes.
PROTOTYPE_FITTERS: dict[str, Callable[[tf.Tensor, tf.Tensor], LogitsFunction]] = {
    head.name: head.fit_support
    for head in (Prototypes(), Mixture(InferenceMode.INDUCTIVE), CenteredPrototypes())
}
