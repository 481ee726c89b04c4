"""Converts training scalars to the polylines of the report's plots."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

WIDTH, HEIGHT = 300, 110

_MAX_POINTS = 150


class Curve(NamedTuple):
    """A plot whose `points` are those of an SVG polyline within `WIDTH` by `HEIGHT`."""

    title: str
    points: str
    min_value: float
    max_value: float
    last_value: float
    last_step: int


def build_curve(title: str, values_by_step: Mapping[int, float]) -> Curve:
    """Averages consecutive values down to at most `_MAX_POINTS` points."""
    series = np.array(sorted(values_by_step.items()))
    last_step, last_value = series[-1]
    if len(series) == 1:  # A polyline needs two points.
        series = series.repeat(2, axis=0)
    chunks = np.array_split(series, min(len(series), _MAX_POINTS))
    steps, values = np.array([chunk.mean(0) for chunk in chunks]).T
    low, high = values.min(), values.max()
    xs = WIDTH * steps / last_step
    ys = HEIGHT * (high - values) / (high - low) if high > low else np.full(len(xs), HEIGHT / 2)
    points = " ".join(f"{x:.1f},{y:.1f}" for x, y in zip(xs, ys, strict=True))
    return Curve(title, points, low, high, last_value, int(last_step))
