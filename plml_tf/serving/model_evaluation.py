"""Scores a fitted model on a labeled test set."""

import dataclasses
import logging
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from plml_tf.data.sources.reader import read_labeled_images
from plml_tf.data.sources.reader_options import ReaderOptions
from plml_tf.data.sources.source import UNLABELED, EncodedImage, ImageSplit
from plml_tf.errors import UserError
from plml_tf.evaluation.metrics import (
    ScoredImages,
    compute_metrics,
    summarize_accuracy,
    to_percent,
)
from plml_tf.serving.inputs import is_path, list_images
from plml_tf.serving.label_encoding import encode_labels, match_classes

if TYPE_CHECKING:
    from plml_tf.serving.few_shot_model import FewShotModel

METRICS_FORMAT_VERSION = 1

_log = logging.getLogger(__name__)


class LabeledImages(NamedTuple):
    """The label of each of `images` is an index into `classes`."""

    classes: np.ndarray
    images: list[EncodedImage]


@dataclasses.dataclass(frozen=True)
class ModelEvaluation:
    """`metrics` is the content of metrics.json. `scored.image_indices` index `images`."""

    metrics: dict[str, Any]
    scored: ScoredImages
    images: list[EncodedImage]


def read_test_set(
    images: Any, labels: Sequence[Any] | np.ndarray | None, options: ReaderOptions, setting: str
) -> LabeledImages:
    """Reads class directories or a label table, or `images` with their `labels`.

    Of data with splits, only the split that training holds out is returned. Images without a label
    are skipped.

    Args:
        setting: The name of `images` in messages.
    """
    if labels is not None:
        listed = list_images(images, setting)
        classes, indices = encode_labels(labels, len(listed), options)
        listed = [image._replace(label=index) for image, index in zip(listed, indices, strict=True)]
    elif is_path(images):
        source = read_labeled_images(Path(images).expanduser(), setting, options)
        classes, listed = np.array(source.class_names), list(source.read_images())
    else:
        raise UserError(f"{setting} needs labels, unless it is class directories or a label table.")
    labeled = [image for image in listed if image.label != UNLABELED]
    if not labeled:
        raise UserError(f"{setting} has no labeled image.")
    if len(labeled) < len(listed):
        _log.info("Skipped %d images without a label.", len(listed) - len(labeled))
    split = max(image.split for image in labeled)
    if split != ImageSplit.TRAIN:
        _log.info("Only the %s split of %s is scored.", split.name.lower(), setting)
    held_out = [image for image in labeled if image.split == split]
    class_indices, new_labels = np.unique([image.label for image in held_out], return_inverse=True)
    pairs = zip(held_out, new_labels.tolist(), strict=True)
    return LabeledImages(
        classes[class_indices], [image._replace(label=new) for image, new in pairs]
    )


def score_test_set(
    model: FewShotModel,
    test_set: LabeledImages,
    options: ReaderOptions,
    transductive: bool = False,
    failures: list[str] | None = None,
) -> ModelEvaluation:
    """Classifies `test_set`. An image of a class that `model` lacks counts as an error.

    Args:
        failures: Receives the unreadable images, which otherwise raise `UserError`.
    """
    num_classes, images = len(model.classes), test_set.images
    model_labels = np.array(match_classes(test_set.classes, model.classes, options))
    is_unknown_class = model_labels == num_classes
    model_labels[is_unknown_class] = num_classes + np.arange(is_unknown_class.sum())
    class_names = list(map(str, [*model.classes, *test_set.classes[is_unknown_class]]))

    names, content_hashes, outputs = [], [], []
    for batch in model.predict_batches(images, transductive, failures):
        names += batch.names
        content_hashes += batch.content_hashes
        probabilities = batch.probabilities
        outputs.append((probabilities.argmax(1), probabilities.max(1), batch.in_distribution))
    if not names:
        raise UserError(f"None of the {len(images)} test images can be read.")
    predictions, confidences, in_distribution = map(np.concatenate, zip(*outputs, strict=True))
    image_indices = _find_indices(names, images)
    labels = model_labels[[images[index].label for index in image_indices]]
    scored = ScoredImages(
        class_names, labels, predictions, confidences, image_indices, in_distribution
    )

    hashes = model.training_hashes
    had_label = np.array([value in hashes.labeled for value in content_hashes])
    was_trained_on = had_label | [value in hashes.unlabeled for value in content_hashes]
    metrics = {
        "format_version": METRICS_FORMAT_VERSION,
        "calibrated": model.is_calibrated,
        **compute_metrics(scored),
        "out_of_distribution": {
            "known_classes": _summarize_rejections(in_distribution[labels < num_classes]),
            "unknown_classes": _summarize_rejections(in_distribution[labels >= num_classes]),
        },
        "trained_on": {
            "is_complete": hashes.is_complete,
            "labeled": [names[index] for index in np.flatnonzero(had_label)],
            "unlabeled": [names[index] for index in np.flatnonzero(was_trained_on & ~had_label)],
            "remaining": summarize_accuracy(scored.is_correct[~was_trained_on]),
        },
        "errors": [
            {
                "path": names[index],
                "label": class_names[labels[index]],
                "prediction": class_names[predictions[index]],
                "confidence": round(float(confidences[index]), 6),
            }
            for index in np.flatnonzero(~scored.is_correct)
        ],
    }
    return ModelEvaluation(metrics, scored, images)


def _find_indices(names: Iterable[str], images: Sequence[EncodedImage]) -> np.ndarray:
    """Returns the indices in `images` of `names`, a subsequence that lacks the unreadable ones."""
    remaining = enumerate(images)
    return np.array(
        [next(index for index, image in remaining if image.name == name) for name in names]
    )


def _summarize_rejections(in_distribution: np.ndarray) -> dict[str, Any]:
    count = len(in_distribution)
    return {"images": count, "rejected": to_percent(1 - in_distribution.mean()) if count else None}
