"""Converts a caller's images and labels into lists of `EncodedImage`, without TensorFlow."""

import logging
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from plml_tf.data.held_out import select_test_images
from plml_tf.data.sources.reader import (
    exclude_listed_files,
    list_image_files,
    log_class_counts,
    read_labeled_images,
)
from plml_tf.data.sources.reader_options import ReaderOptions
from plml_tf.data.sources.source import UNLABELED, EncodedImage
from plml_tf.errors import UserError
from plml_tf.serving.label_encoding import encode_labels

_MAX_CHANNELS = 4

_log = logging.getLogger(__name__)


class SupportSet(NamedTuple):
    """The label of each of `labeled` is an index into `classes`."""

    classes: np.ndarray
    labeled: list[EncodedImage]
    unlabeled: list[EncodedImage]


def list_images(images: Any, role: str) -> list[EncodedImage]:
    """Lists a directory, a file, or a sequence of paths, Pillow images or uint8 arrays.

    Args:
        role: The name of `images` in messages.
    """
    if is_path(images):
        images = list_image_files(Path(images).expanduser(), role)
    elif _is_column(images):
        images = np.asarray(images)[:, 0]
    _require_batch(images, role)
    return [_wrap_image(image, f"{role}[{index}]") for index, image in enumerate(images)]


def read_support_set(
    images: Any,
    labels: Sequence[Any] | np.ndarray | None,
    unlabeled: Any,
    options: ReaderOptions,
) -> SupportSet:
    """Reads the arguments of `FewShotClassifier.fit`, as training reads `data.path`."""
    extra_images = [] if unlabeled is None else list_images(unlabeled, "unlabeled")
    if labels is not None:
        listed = list_images(images, "support")
        classes, indices = encode_labels(labels, len(listed), options)
        listed = [image._replace(label=i) for image, i in zip(listed, indices, strict=True)]
        if len(classes) < 2 and UNLABELED in indices:
            raise UserError(
                f"labels has {len(classes)} classes, and needs 2. None, NaN, empty text and -1 "
                "mean unlabeled."
            )
        if not len(classes):
            raise UserError("The support set has no labeled image.")
        log_class_counts("support", list(map(str, classes)), listed)
        training_images = listed
    elif is_path(images):
        unlabeled_root = Path(unlabeled).expanduser() if is_path(unlabeled) else None
        source = read_labeled_images(Path(images).expanduser(), "support", options, unlabeled_root)
        listed = list(source.read_images())
        classes, training_images = _exclude_test_images(source.class_names, listed)
    else:
        raise UserError(
            "fit needs labels, unless images is the path of class directories or a label table."
        )
    paths = [image.file for image in extra_images if isinstance(image.file, str)]
    new_paths = set(exclude_listed_files(paths, listed))
    new_images = [
        image
        for image in extra_images
        if not isinstance(image.file, str) or image.file in new_paths
    ]
    return SupportSet(
        classes,
        [image for image in training_images if image.label != UNLABELED],
        [image for image in training_images if image.label == UNLABELED] + new_images,
    )


def _exclude_test_images(
    class_names: list[str], images: list[EncodedImage]
) -> tuple[np.ndarray, list[EncodedImage]]:
    """Returns the classes that have training images, and those images with indices into them."""
    labels, splits = np.array([(image.label, image.split) for image in images]).T
    is_test, class_indices = select_test_images(class_names, labels, splits)
    if not len(class_indices):
        raise UserError("The support set has labels only in its test split.")
    if is_test.any():
        _log.info("%d test images are held out, and not used as support.", is_test.sum())
    new_labels = {old: new for new, old in enumerate(class_indices)} | {UNLABELED: UNLABELED}
    return np.array(class_names)[class_indices], [
        image._replace(label=new_labels[image.label])
        for image, is_held_out in zip(images, is_test, strict=True)
        if not is_held_out
    ]


def is_path(value: Any) -> bool:
    return isinstance(value, str | os.PathLike)


def _is_column(images: Any) -> bool:
    """Returns whether `images` is a table of one column of paths, as `ColumnTransformer` passes."""
    shape = tuple(getattr(images, "shape", ()))
    return shape[1:] == (1,) and np.asarray(images).dtype.kind in "OU"


def _wrap_image(image: Any, name: str) -> EncodedImage:
    if isinstance(image, EncodedImage):
        return image
    if is_path(image):
        return EncodedImage(os.fspath(image), UNLABELED, os.path.expanduser(image))
    shape = tuple(getattr(image, "shape", ()))
    if len(shape) == 3 and shape[-1] > _MAX_CHANNELS:
        raise UserError(f"{name} has shape {shape}. It must be [height, width, channels].")
    return EncodedImage(name, UNLABELED, image)


def _require_batch(images: Any, role: str) -> None:
    """Raises `UserError` for a single image, whose rows would otherwise be read as images."""
    if isinstance(images, Image.Image):
        raise UserError(f"{role} is one image. Pass a list of images, even of one.")
    shape = tuple(getattr(images, "shape", ()))
    if len(shape) == 2 or (len(shape) == 3 and (shape[-1] <= _MAX_CHANNELS or shape[0] == 3)):
        raise UserError(
            f"{role} has shape {shape}, so it is one image or ambiguous. Pass a list of images, "
            "even of one, or an array [images, height, width, channels]."
        )
