"""Tests of the logit scale that calibration fits, and of the calibration error."""

import numpy as np
import pytest

from plml_tf.evaluation.calibration import (
    compute_calibration_error,
    compute_logit_margins,
    fit_logit_scale,
)
from tests.reference.formulas import softmax


def test_fit_logit_scale_recovers_the_scale_that_generated_the_labels():
    rng = np.random.default_rng(0)
    logits = rng.normal(size=(20_000, 5))
    labels = (7 * logits / 3 + rng.gumbel(size=logits.shape)).argmax(1)
    margins = compute_logit_margins(logits / 1000, labels)
    assert fit_logit_scale(margins) == pytest.approx(7000 / 3, rel=0.03)
    assert compute_calibration_error(margins, fit_logit_scale(margins)) < 1

    confidences, is_correct = softmax(logits).max(1), logits.argmax(1) == labels
    bin_masks = [np.floor(10 * confidences) == index for index in range(10)]
    expected_error = sum(
        mask.mean() * abs(confidences[mask].mean() - is_correct[mask].mean())
        for mask in bin_masks
        if mask.any()
    )
    assert compute_calibration_error(margins, 1000) == pytest.approx(100 * expected_error)


def test_fit_logit_scale_stays_below_certainty_without_errors():
    labels = np.array([0, 1] * 10)
    margins = compute_logit_margins(np.eye(2)[labels], labels)
    assert softmax(np.array([fit_logit_scale(margins), 0]))[0] == pytest.approx(21 / 22, abs=0.002)
