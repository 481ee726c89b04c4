"""The learning-rate schedules against their formulas."""

import math

import numpy as np
import pytest

from plml_tf.training.schedules import SCHEDULES, LearningRates
from plml_tf.training.train_state import TrainState

FACTORS = {
    "constant": lambda step, num_steps: 1,
    "plateau": lambda step, num_steps: 1,
    "cosine": lambda step, num_steps: (1 + math.cos(math.pi * step / num_steps)) / 2,
    "partial_cosine": lambda step, num_steps: math.cos(7 * math.pi * step / (16 * num_steps)),
    "tenths": lambda step, num_steps: 0.1 ** min(step // 10_000, 2),
    "halves": lambda step, num_steps: 0.5 ** (step // 10_000),
    "slow_halves": lambda step, num_steps: 0.5 ** (step // 25_000),
}


@pytest.mark.parametrize("num_steps", [10, 400_000])
@pytest.mark.parametrize("name", SCHEDULES)
def test_schedule_matches_its_formula(name, num_steps):
    learning_rates = LearningRates(name, 0.03, num_steps)
    candidates = (0, 5, 999, 1000, 9999, 10_000, 19_999, 20_000, 25_000, 30_000, num_steps - 1)
    steps = [step for step in candidates if step < num_steps]
    expected = [0.03 * FACTORS[name](step, num_steps) for step in steps]
    actual = [learning_rates.get_value(step) for step in steps]
    np.testing.assert_array_equal(np.float32(actual), np.float32(expected))


def test_plateau_factor_drops_tenfold_after_eleven_stalled_validations():
    state, factors = TrainState(), []
    for _ in range(45):
        state.record_validation(50.0)
        factors.append(state.get_plateau_factor("plateau"))
    assert factors == pytest.approx([*np.repeat([1, 0.1, 0.01, 0.001], 11), 0])
    assert state.get_plateau_factor("cosine") == 1
