"""Maps label text to classes, for directories, tables and Python sequences alike."""

import collections
import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from plml_tf.data.sources.reader_options import ReaderOptions
from plml_tf.data.sources.source import ImageSplit
from plml_tf.errors import UserError, format_truncated_list

# The label that `predict --reject` writes.
REJECTED_LABEL = "none of these"
LABELING_HINT = "To choose the images to label, run python -m plml_tf.suggest."

_UNLABELED_WORDS = {"unlabeled", "unlabelled"}
MISSING_LABEL_WORDS = {
    *("na", "n/a", "#na", "#n/a", "<na>", "nan", "-nan", "null", "?", "-", "-1", REJECTED_LABEL),
    *("#value!", "#ref!", "#name?", "#div/0!", "#null!", "#num!", *_UNLABELED_WORDS),
}
_INTEGRAL_FLOAT = re.compile(r"(-?(?:0|[1-9]\d*))(?:\.0+|,00?)")
_FULLWIDTH_DIGITS = {0xFF10 + digit: str(digit) for digit in range(10)}
_INVISIBLE_CHARACTERS = dict.fromkeys(map(ord, "\u200b\u200e\u200f\u2060\ufeff"))


class LabeledFile(NamedTuple):
    """An image file before its label is mapped to a class.

    Attributes:
        name: The name of the file in messages and reports.
        label: The label as it was typed. It is empty for an unlabeled image.
        origin: The table row or the directory that gave the label, for messages.
        is_directory_label: The label is a directory's name, so no tool has generated it.
    """

    name: str
    path: str
    label: str
    split: ImageSplit
    origin: str
    is_directory_label: bool = False


def normalize_text(text: str) -> str:
    """Removes the differences that a reader cannot see: Unicode form and kinds of space."""
    return " ".join(unicodedata.normalize("NFC", text.translate(_INVISIBLE_CHARACTERS)).split())


def compute_label_key(label: str) -> str:
    """Returns equal text for two spellings of one label. `1.0` is `1`, and `007` stays `007`."""
    text = normalize_text(label).translate(_FULLWIDTH_DIGITS)
    return match[1] if (match := _INTEGRAL_FLOAT.fullmatch(text)) else text


def resolve_labels(
    origins: Mapping[str, Sequence[str]], options: ReaderOptions, are_directories: bool = False
) -> dict[str, str]:
    """Returns the class name of each label, which is empty if the label means unlabeled.

    Args:
        origins: For each label, the rows, directories or indices where it occurs.
        are_directories: The labels are directory names, among which `NA` is a deliberate one.

    Raises:
        UserError: If labels are ambiguous, and `options` does not decide.
    """
    keys = {label: compute_label_key(label) for label in origins}
    words = _UNLABELED_WORDS if are_directories else MISSING_LABEL_WORDS
    # Python writes None, whereas `none` is a usual class among defects.
    missing = [
        label
        for label, key in keys.items()
        if key.lower() in words or (key == "None" and not are_directories)
    ]
    if missing and options.missing_labels == "refuse":
        setting = f"{options.prefix}missing_labels"
        raise UserError(
            f"These labels may mean that the label is missing: "
            f"{_format_labels(missing, origins)}. Set "
            f"{setting}=unlabeled if they do, or {setting}=class if they are classes."
        )
    if options.missing_labels == "unlabeled":
        keys |= dict.fromkeys(missing, "")

    if options.label_case == "merge":
        keys = {label: key.casefold() for label, key in keys.items()}
    elif options.label_case == "refuse":
        groups = _group_labels({label: key.casefold() for label, key in keys.items()})
        if conflicts := [group for group in groups if len({keys[label] for label in group}) > 1]:
            setting = f"{options.prefix}label_case"
            raise UserError(
                "These labels differ only in letter case: "
                f"{format_truncated_list([_format_labels(g, origins) for g in conflicts])}"
                ". Set "
                f"{setting}=merge if they are one class, or {setting}=distinct if they are not."
            )

    # Among directories or beside `1.5`, a lone `1.0` is a name. Otherwise a tool added the `.0`.
    are_integers = not are_directories and all(re.fullmatch(r"-?\d*", key) for key in keys.values())
    class_names: dict[str, str] = {}
    for group in _group_labels(keys):
        key = keys[group[0]]
        spelling = min(map(normalize_text, group), key=lambda text: (len(text), text != key, text))
        class_names |= dict.fromkeys(group, key if are_integers or not key else spelling)
    return class_names


def collect_origins(labels: Iterable[tuple[str, str]]) -> dict[str, list[str]]:
    """Groups `(label, origin)` pairs by label, without repeated origins."""
    origins = collections.defaultdict(list)
    for label, origin in dict.fromkeys(labels):
        origins[label].append(origin)
    return origins


def _group_labels(keys: Mapping[str, str]) -> list[list[str]]:
    return list(collect_origins((key, label) for label, key in keys.items()).values())


def _format_labels(labels: Sequence[str], origins: Mapping[str, Sequence[str]]) -> str:
    return " and ".join(
        f"{label!r} ({format_truncated_list(origins[label], 3)})" for label in labels
    )
