"""The images of a labeling round, and the table that carries their labels to the next one."""

import logging
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from plml_tf.data.held_out import select_test_images
from plml_tf.data.sources.reader import exclude_listed_files, list_image_files, read_labeled_images
from plml_tf.data.sources.reader_options import ReaderOptions
from plml_tf.data.sources.source import UNLABELED, EncodedImage, ImageSplit, create_file_source
from plml_tf.data.sources.tables import read_label_table
from plml_tf.errors import UserError, format_truncated_list

# Line breaks, and the bytes of a file name that is not UTF-8. The table reader accepts neither.
_UNSUPPORTED_PATH_CHARACTER = re.compile(r"[\r\n\ud800-\udfff]")

_log = logging.getLogger(__name__)


class RoundImages(NamedTuple):
    """The inputs of a round. Each image's `file` is an absolute path.

    Attributes:
        listed: Every image of `--labeled`, in the order of its rows.
        support, skipped, held_out: Those of `listed` that are labeled for training, that the user
            left without a label, and that belong to the test split.
        pool: The images that may be suggested.
    """

    class_names: list[str]
    listed: list[EncodedImage]
    support: list[EncodedImage]
    skipped: list[EncodedImage]
    held_out: list[EncodedImage]
    pool: list[EncodedImage]

    def build_rows(self, suggested: Sequence[EncodedImage]) -> list[list[str]]:
        """Returns the header, the rows of `listed`, and a row with no label for each suggestion."""
        suggested_paths = {image.file for image in suggested}
        images = [image for image in self.listed if image.file not in suggested_paths]
        labels = dict(enumerate(self.class_names)) | {UNLABELED: ""}
        rows = [["path", "label", "split"]] + [
            [image.file, labels[image.label], image.split.name.lower()]
            for image in [*images, *suggested]
        ]
        has_splits = any(image.split != ImageSplit.TRAIN for image in images)
        return rows if has_splits else [row[:2] for row in rows]


def read_round_images(unlabeled: Path, labeled: Path | None, options: ReaderOptions) -> RoundImages:
    """Lists the directory `unlabeled`, and the class directories or label table `labeled`."""
    paths = _exclude_unsupported_paths(list_image_files(unlabeled, "--unlabeled"))
    class_names, listed = _read_listed(labeled, unlabeled, options) if labeled else ([], [])
    paths = exclude_listed_files(paths, listed)
    pool = list(create_file_source([], paths, [UNLABELED] * len(paths), paths).read_images())
    labels = np.array([image.label for image in listed], int)
    is_test, _ = select_test_images(class_names, labels, np.array([i.split for i in listed], int))
    support, skipped, held_out = (
        [listed[index] for index in np.flatnonzero(mask)]
        for mask in (~is_test & (labels != UNLABELED), labels == UNLABELED, is_test)
    )
    if len(skipped) > len(pool):  # The table is an inventory of the pool, not a record of skips.
        pool, skipped = skipped + pool, []
    if skipped:
        _log.info("%d rows of --labeled have no label, and count as skipped.", len(skipped))
    if not pool:
        raise UserError(f"--unlabeled={unlabeled} has no image that still needs a label.")
    return RoundImages(class_names, listed, support, skipped, held_out, pool)


def _read_listed(
    labeled: Path, unlabeled: Path, options: ReaderOptions
) -> tuple[list[str], list[EncodedImage]]:
    source = read_labeled_images(labeled, "--labeled", options, unlabeled, requires_labels=False)
    images = list(source.read_images())
    if labeled.is_file():  # The reader sorts by label.
        row_indices = {file.path: index for index, file in enumerate(read_label_table(labeled))}
        images.sort(key=lambda image: row_indices[image.file])
    return source.class_names, images


def _exclude_unsupported_paths(paths: list[str]) -> list[str]:
    if unsupported := list(filter(_UNSUPPORTED_PATH_CHARACTER.search, paths)):
        _log.warning(
            "Skipped %d images whose paths have a line break or are not UTF-8, because a label "
            "table cannot name them: %s.",
            len(unsupported),
            format_truncated_list(list(map(ascii, unsupported))),
        )
    return [path for path in paths if not _UNSUPPORTED_PATH_CHARACTER.search(path)]
