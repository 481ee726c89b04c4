"""The inference modes. This module does not import TensorFlow."""

import enum


class InferenceMode(enum.StrEnum):
    """What a query's prediction may depend on, besides the support set.

    The values appear in `results.json`, export metadata and signature names. Compare with `==`:
    a plug-in head may declare its mode as a plain string.
    """

    INDUCTIVE = "inductive"  # Nothing else.
    TRANSDUCTIVE = "transductive"  # The other queries.
    SEMI_SUPERVISED = "semi_supervised"  # The other queries and unlabeled images.


def format_temperature_key(head_name: str, inference: str) -> str:
    """Returns the key of a head in a run's or an export's temperatures."""
    return f"{head_name}/{inference}"
