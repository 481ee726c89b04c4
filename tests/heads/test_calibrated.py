"""Tests of temperature scaling."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from plml_tf.heads.calibrated import Temperature


@given(st.floats(0.01, 100), st.floats(0.01, 100), st.integers(1, 1000))
def test_temperature_is_positive_at_any_shots(one_shot_temperature, five_shot_temperature, shots):
    temperature = Temperature.from_two_points(one_shot_temperature, five_shot_temperature, 5)
    assert temperature.evaluate(shots) > 0
    assert temperature.evaluate(1) == pytest.approx(one_shot_temperature)
