"""Tests of the confidence interval of a proportion."""

import numpy as np
import pytest
from scipy import optimize

from plml_tf.evaluation.intervals import compute_wilson_interval


def test_wilson_interval_inverts_the_score_test():
    def compute_margin(proportion):
        return abs(0.9 - proportion) - 1.959964 * np.sqrt(proportion * (1 - proportion) / 30)

    expected = [100 * optimize.brentq(compute_margin, *bounds) for bounds in ((0, 0.9), (0.9, 1))]
    assert compute_wilson_interval(27, 30) == pytest.approx(expected, abs=1e-3)
