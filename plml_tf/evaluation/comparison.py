"""Paired comparisons, which decide whether a more complex model replaces a simpler one."""

import dataclasses
from typing import Any

import numpy as np
from scipy import special

_CONFIDENCE_LEVEL = 0.95


def is_significant_gain(gains: np.ndarray) -> bool:
    """Returns whether a one-sided t-test finds the mean of independent `gains` `[n]` positive."""
    if len(gains) < 2:
        return False
    standard_error = gains.std(ddof=1) / np.sqrt(len(gains))
    return bool(gains.mean() > special.stdtrit(len(gains) - 1, _CONFIDENCE_LEVEL) * standard_error)


@dataclasses.dataclass(frozen=True)
class BackboneComparison:
    """Few-shot accuracies `[classes]`, in percent, of two backbones on the same episodes.

    The class is the unit of the test. Episodes reuse the same images, so with enough of them any
    difference would be significant, and the selected backbone has to generalize to other classes.

    Attributes:
        is_legacy: Any positive gain selects `trained`, as in work directory format 2, so an
            old run keeps its model.
    """

    frozen: np.ndarray
    trained: np.ndarray
    is_legacy: bool

    @property
    def trained_wins(self) -> bool:
        gains = self.trained - self.frozen
        return bool(gains.mean() > 0) if self.is_legacy else is_significant_gain(gains)

    def to_dict(self) -> dict[str, Any]:
        """Returns the `validation` field of results.json."""
        return {
            "frozen": round(float(self.frozen.mean()), 2),
            "trained": round(float(self.trained.mean()), 2),
            "exported": "trained" if self.trained_wins else "frozen",
        }
