"""Renders the self-contained page on which a user labels the suggested images."""

import hashlib
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from plml_tf.data.decoding import decode_preview
from plml_tf.data.geometry import ResizeSpec
from plml_tf.data.intensity import IntensityRange
from plml_tf.data.reading import fit_resize_spec, format_failures, map_in_parallel
from plml_tf.data.sources.labels import MISSING_LABEL_WORDS
from plml_tf.data.sources.source import EncodedImage
from plml_tf.errors import UserError
from plml_tf.report.html import encode_thumbnail, render_page
from plml_tf.utils.spreadsheets import FORMULA_PATTERN

_MAX_PREVIEW_SIZE = 1600
# Previews shrink beyond about 200 images, which bounds the page at about 100 MB.
_MAX_TOTAL_PIXELS = 200 * _MAX_PREVIEW_SIZE**2
_THUMBNAIL_SIZE = 128
_NUM_PREDICTIONS = 9
_NUM_NEIGHBORS = 100


class LabelingTask(NamedTuple):
    """What the page shows and saves.

    Attributes:
        rows: The table's cells, from its header on. The last rows are those of `images`.
        images: The images to label.
        logits: `[images, classes]`.
        nodes: L2-normalized features `[images, width]`. They rank the classes that the user adds.
        class_examples: A labeled image for some of the class indices.
    """

    rows: list[list[str]]
    images: Sequence[EncodedImage]
    logits: np.ndarray
    nodes: np.ndarray
    class_names: list[str]
    class_examples: dict[int, EncodedImage]


def render_labeling_page(task: LabelingTask, table_path: Path) -> str:
    """Returns the HTML that fills in the table at `table_path`, with every image embedded."""
    image_count = len(task.images)
    preview_size = min(_MAX_PREVIEW_SIZE, math.isqrt(_MAX_TOTAL_PIXELS // image_count))
    intensity_ranges = fit_resize_spec(ResizeSpec(preview_size), task.images).intensity_ranges
    images = _encode_images(task.images, preview_size, intensity_ranges)
    predictions = np.argsort(-task.logits, axis=1, stable=True)[:, :_NUM_PREDICTIONS]
    neighbors = np.argsort(-task.nodes @ task.nodes.T, axis=1)[:, :_NUM_NEIGHBORS]
    for index, (image, row) in enumerate(zip(images, task.rows[-image_count:], strict=True)):
        image["row"], image["neighbors"] = row, neighbors[index].tolist()
        image["predictions"] = predictions[index].tolist()
    shown_classes = sorted(task.class_examples.keys() & set(predictions.ravel().tolist()))
    example_images = [task.class_examples[index] for index in shown_classes]
    examples = _encode_images(example_images, _THUMBNAIL_SIZE, intensity_ranges)
    # All local files may share one browser storage, so the key must identify this exact task.
    identity = ascii((table_path, task.rows, [image["thumbnail"] for image in images]))
    page_id = hashlib.sha256(identity.encode()).hexdigest()
    data = {
        "storageKey": f"plml_tf-labeling-{page_id}",
        "tableName": table_path.name,
        "leadingRows": task.rows[:-image_count],
        "images": images,
        "classNames": task.class_names,
        "classThumbnails": {
            index: example["thumbnail"]
            for index, example in zip(shown_classes, examples, strict=True)
        },
        "formulaPattern": "^" + FORMULA_PATTERN.pattern.replace(r"\Z", "$"),
        "missingLabelWords": sorted(MISSING_LABEL_WORDS),
    }
    return render_page("labeling.html", data=data, page_id=page_id)


def _encode_images(
    images: Sequence[EncodedImage], size: int, intensity_ranges: Sequence[IntensityRange]
) -> list[Any]:
    """Returns a dict for each image, with data URIs of a `preview` of `size` and a `thumbnail`."""

    def encode_image(file: Any) -> dict[str, str]:
        pixels = np.asarray(decode_preview(file, size, intensity_ranges))
        return {
            "preview": encode_thumbnail(pixels, size),
            "thumbnail": encode_thumbnail(pixels, _THUMBNAIL_SIZE),
        }

    failures: list[str] = []
    results = map_in_parallel(encode_image, images, failures)
    if failures:
        raise UserError(format_failures(failures, "They changed during this run:"))
    return results
