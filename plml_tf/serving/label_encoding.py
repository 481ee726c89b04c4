"""Maps the labels that Python callers pass to class indices."""

import collections
import logging
from typing import Any

import numpy as np

from plml_tf.data.sources.labels import collect_origins, compute_label_key, resolve_labels
from plml_tf.data.sources.reader_options import ReaderOptions
from plml_tf.data.sources.source import UNLABELED
from plml_tf.errors import UserError, format_truncated_list

# How None, NaN, and the missing values of pandas print. Comparing `pandas.NA` raises.
_MISSING_VALUE_TEXTS = {"None", "nan", "<NA>", "NaT"}

_log = logging.getLogger(__name__)


def encode_labels(
    labels: Any, image_count: int, options: ReaderOptions
) -> tuple[np.ndarray, list[int]]:
    """Returns the sorted classes, and each label's index among them or `UNLABELED`.

    Text follows the rules of label tables. None, NaN, empty text and the number -1 are missing.
    """
    array = np.asarray(labels, dtype=object)
    if array.shape not in ((image_count,), (image_count, 1)) or any(map(np.ndim, array.flat)):
        raise UserError(f"Got {image_count} images, and labels of shape {array.shape}.")
    values = [value if isinstance(value, str) else np.asarray(value).item() for value in array.flat]
    values = [None if _is_missing(value) else value for value in values]
    if any(isinstance(value, str) for value in values):
        texts = ["" if value is None else str(value) for value in values]
        origins = collect_origins((text, f"labels[{index}]") for index, text in enumerate(texts))
        class_by_label = resolve_labels(origins, options)
        values = [class_by_label[text] or None for text in texts]
    classes = sorted(set(values) - {None})
    indices = {value: index for index, value in enumerate(classes)} | {None: UNLABELED}
    return np.array(classes), [indices[value] for value in values]


def match_classes(labels: np.ndarray, classes: np.ndarray, options: ReaderOptions) -> list[int]:
    """Returns the index in `classes` of each of the distinct `labels`, or `len(classes)`.

    The number 7 matches the class `7` or, if there is none, the class `007`.
    """

    def compute_key(label: Any) -> str:
        key = compute_label_key(str(label))
        return key.casefold() if options.label_case == "merge" else key

    index_by_key = {compute_key(name): index for index, name in enumerate(classes)}
    if labels.dtype.kind in "iuf":
        padded = collections.defaultdict(list)
        for key in filter(str.isdecimal, index_by_key):
            padded[str(int(key))].append(index_by_key[key])
        unambiguous = {key: indices[0] for key, indices in padded.items() if len(indices) == 1}
        index_by_key = unambiguous | index_by_key
    keys = list(map(compute_key, labels))
    if unknown_labels := [key for key in keys if key not in index_by_key]:
        class_names = format_truncated_list(list(map(str, classes)))
        label_names = format_truncated_list(unknown_labels)
        message = f"The labels {label_names} are not among the classes {class_names}."
        if len(unknown_labels) == len(keys):
            raise UserError(message)
        _log.warning("%s Their images count as errors.", message)
    return [index_by_key.get(key, len(classes)) for key in keys]


def _is_missing(value: Any) -> bool:
    return not isinstance(value, str) and (str(value) in _MISSING_VALUE_TEXTS or value == UNLABELED)
