"""Constraints on a setting's value, each with the description that messages and help show."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple


class Constraint(NamedTuple):
    """A predicate, and a description that completes the sentence "It must be ..."."""

    is_satisfied: Callable[[Any], bool]
    description: str


def at_least(minimum: int) -> Constraint:
    return Constraint(lambda value: minimum <= value < math.inf, f"{minimum} or more")


def in_range(minimum: int, maximum: int) -> Constraint:
    """Both bounds are inclusive."""
    return Constraint(lambda value: minimum <= value <= maximum, f"from {minimum} to {maximum}")


def one_of(*choices: str | int) -> Constraint:
    """An empty string among `choices` is accepted, and omitted from the description."""
    names = ", ".join(str(choice) for choice in choices if choice != "")
    return Constraint(lambda value: value in choices, f"one of: {names}")


def subset_of(*choices: str) -> Constraint:
    return Constraint(
        lambda values: all(value in choices for value in values), f"any of: {', '.join(choices)}"
    )


def distinct_integers(minimum: int) -> Constraint:
    def is_satisfied(values: tuple[Any, ...]) -> bool:
        are_valid = all(type(value) is int and value >= minimum for value in values)
        return are_valid and len(set(values)) == len(values)

    return Constraint(is_satisfied, f"distinct integers of {minimum} or more, such as (1, 5)")


def _is_interval_or_empty(bounds: tuple[Any, ...]) -> bool:
    is_pair = len(bounds) == 2 and all(type(bound) in (int, float) for bound in bounds)
    return not bounds or (is_pair and -math.inf < bounds[0] < bounds[1] < math.inf)


POSITIVE = Constraint(lambda value: 0 < value < math.inf, "above 0")
BELOW_ONE = Constraint(lambda value: 0 <= value < 1, "at least 0 and below 1")
POSITIVE_BELOW_ONE = Constraint(lambda value: 0 < value < 1, "above 0 and below 1")
POSITIVE_FRACTION = Constraint(lambda value: 0 < value <= 1, "above 0 and at most 1")
INTENSITY_RANGE = Constraint(_is_interval_or_empty, "(black, white) with black below white, or ()")
# The backbones halve an image four times.
IMAGE_SIZE = Constraint(lambda value: value == 0 or 16 <= value <= 1024, "from 16 to 1024, or 0")
SEED = in_range(0, 2**32 - 1)
