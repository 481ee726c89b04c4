"""The settings that decide ambiguous directory layouts and labels."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from plml_tf.errors import require_choice

# The first value of each option is its default.
READER_CHOICES = {
    "layout": ("auto", "top_level", "nested"),
    "label_case": ("refuse", "merge", "distinct"),
    "missing_labels": ("refuse", "unlabeled", "class"),
}


@dataclasses.dataclass(frozen=True)
class ReaderOptions:
    """Training, `predict` and `FewShotClassifier` all pass these to the reader.

    Attributes:
        layout: Which directories are classes. `auto` refuses an ambiguous tree, `top_level` gives
            each top-level directory all images below it, and `nested` makes a class of every
            directory that holds images.
        label_case: Whether labels that differ only in letter case are one class or several.
        missing_labels: Whether a label such as `NA` means unlabeled or is a class name.
        prefix: The text before an option's name in messages, such as `data.` or `--`.
        is_legacy: Reads as work directory formats 1 and 2 did, and ignores the other options.
    """

    layout: str = "auto"
    label_case: str = "refuse"
    missing_labels: str = "refuse"
    prefix: str = "data."
    is_legacy: bool = False

    def __post_init__(self) -> None:
        for name, choices in READER_CHOICES.items():
            require_choice(self.prefix + name, getattr(self, name), choices)

    @classmethod
    def from_config(cls, settings: Mapping[str, Any]) -> ReaderOptions:
        """Reads the options from `config.data`."""
        choices = {name: settings[name] for name in READER_CHOICES}
        return cls(**choices, is_legacy=settings["rules_version"] == 2)


DEFAULT_OPTIONS = ReaderOptions()
