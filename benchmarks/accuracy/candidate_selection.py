"""Cross-validates the heads of `own_images` on precomputed features, as a run does."""

import numpy as np
from scipy import special

from plml_tf.data.datasets import LabeledDataset
from plml_tf.evaluation.accuracy_estimate import estimate_accuracy
from plml_tf.evaluation.calibration import compute_confidences, compute_logit_margins
from plml_tf.evaluation.cross_validation import (
    CrossValidationResult,
    concatenate_folds,
    select_candidate,
)
from plml_tf.evaluation.folds import NUM_FOLDS, GroupKFoldSplitter
from plml_tf.experiment.candidates import HEADS


def cross_validate_heads(features, labels, num_classes, unlabeled, seed):
    """Returns each head's result on `features` `[n, width]`, without OOD scores."""
    indices = np.arange(len(labels))
    labeled = LabeledDataset(features, indices, labels, list(map(str, range(num_classes))))

    def score_head(fit, training, held_out):
        classifier = fit(training.take(slice(None)), training.labels, num_classes, unlabeled)
        logits = classifier.compute_logits(held_out.take(slice(None))).numpy()
        margins = compute_logit_margins(logits, held_out.labels)
        arrays = held_out.store_indices, held_out.labels, logits.argmax(1), margins
        return CrossValidationResult(*arrays, np.zeros(len(held_out)))

    folds = GroupKFoldSplitter(labeled, indices, seed).split_folds(len(labels))
    return concatenate_folds(
        [{name: score_head(fit, *fold) for name, fit in HEADS.items()} for fold in folds]
    )


def select_and_fit(features, labels, num_classes, unlabeled, seed):
    """Returns the selected head's name, that head, every head's result, and the accuracy estimate.

    `unlabeled` must be in random order. Unlike a run, this has no meta-trained candidate,
    and treats no images as near-duplicates.
    """
    results = cross_validate_heads(features, labels, num_classes, unlabeled, seed)
    name = select_candidate(results)
    fit, result = HEADS[name], results[name]
    sample, remaining = np.split(unlabeled, [len(unlabeled) // NUM_FOLDS])
    logits = fit(features, labels, num_classes, remaining).compute_logits(sample).numpy()
    estimate = estimate_accuracy(
        compute_confidences(result.logit_margins, result.scale),
        result.predictions == result.labels,
        special.softmax(result.scale * logits, axis=1).max(1),
    )
    return name, fit(features, labels, num_classes, unlabeled), results, estimate
