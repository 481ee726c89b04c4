"""Suggests the images to label next, and writes a label table and a page to fill it in.

python -m plml_tf.suggest --unlabeled=DIR --count=50 --output=round1.csv
python -m plml_tf.suggest --unlabeled=DIR --labeled=round1.csv --count=50 --output=round2.csv
"""

import gc
import logging
import os
import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np
from absl import flags

from plml_tf.data.reading import format_failures
from plml_tf.data.sources.reader_options import DEFAULT_OPTIONS, ReaderOptions
from plml_tf.data.sources.source import EncodedImage
from plml_tf.errors import UserError
from plml_tf.labeling.label_table import RoundImages, read_round_images
from plml_tf.report.labeling_page import LabelingTask, render_labeling_page
from plml_tf.serving import model_flags
from plml_tf.serving.metadata import ExportMetadata
from plml_tf.settings import command_line
from plml_tf.utils.outputs import OverwritePolicy, check_output, write_output
from plml_tf.utils.spreadsheets import write_csv

MAX_COUNT = 2000

_log = logging.getLogger("plml_tf")

type PathLike = str | os.PathLike[str]


class Suggestions(NamedTuple):
    """The result of `suggest_images`.

    Attributes:
        paths: The absolute paths of the images to label, most useful first.
        failures: The name of each unreadable image, with the cause.
    """

    paths: list[str]
    failures: list[str]


def suggest_images(
    unlabeled: PathLike,
    count: int,
    *,
    labeled: PathLike | None = None,
    model: PathLike | None = None,
    output: PathLike | None = None,
    overwrite: bool = False,
    options: ReaderOptions = DEFAULT_OPTIONS,
) -> Suggestions:
    """Selects the `count` images in the directory `unlabeled` whose labels would help most.

    Args:
        labeled: The labels so far, as class directories or a label table.
        model: An export whose embeddings replace those of the default backbone.
        output: The CSV file to write. The labeling page gets the same name with `.html`.
        overwrite: Whether to replace outputs that were edited, or that are not plml_tf's.
        options: How to read ambiguous directories and labels in `labeled`.

    Raises:
        UserError: If an argument is invalid, or no image is left to label.
    """
    unlabeled_path = Path(unlabeled).expanduser().absolute()
    labeled_path, model_path, table_path = (
        Path(path).expanduser().absolute() if path else None for path in (labeled, model, output)
    )
    policy = OverwritePolicy.from_flag(overwrite)
    if table_path:
        _check_outputs(table_path, policy)
    if model_path:
        ExportMetadata.read(model_path)
    images = read_round_images(unlabeled_path, labeled_path, options)
    if not 1 <= min(count, len(images.pool)) <= MAX_COUNT:
        raise UserError(f"--count={count} must be between 1 and {MAX_COUNT}.")

    failures: list[str] = []
    task = _build_labeling_task(images, count, model_path, failures)
    if len(task.images) < count:
        _log.warning("--count=%d, but only %d distinct images are left.", count, len(task.images))
    if table_path:
        _write_outputs(task, table_path, policy)
    return Suggestions([image.file for image in task.images], failures)


def _check_outputs(table_path: Path, policy: OverwritePolicy) -> None:
    if table_path.suffix.lower() != ".csv":
        raise UserError(f"--output={table_path} must end in .csv.")
    check_output(table_path, policy)
    check_output(table_path.with_suffix(".html"), policy)


def _build_labeling_task(
    images: RoundImages, count: int, model_path: Path | None, failures: list[str]
) -> LabelingTask:
    with command_line.suppress_native_logs():  # These import TensorFlow, which takes seconds.
        from plml_tf.labeling.selection import select_images
        from plml_tf.serving.image_features import embed_images

    subsets = images.pool, images.support, images.skipped, images.held_out
    inputs = [image for subset in subsets for image in subset]
    batch, _ = embed_images(inputs, model_path, failures)
    gc.collect()  # The backbone's weights are held only by reference cycles now.
    readable_paths = {image.file for image in batch.images}
    pool, support, skipped, _ = (
        [image for image in subset if image.file in readable_paths] for subset in subsets
    )
    boundaries = np.cumsum([len(pool), len(support), len(skipped)])
    pool_features, support_features, *other_features = np.split(batch.features, boundaries)
    labels = np.array([image.label for image in support], np.int32)
    selection = select_images(pool_features, count, support_features, labels, *other_features)
    if not len(selection.indices):
        raise UserError(
            format_failures(failures, "No other image is left to label:")
            if failures
            else "Every image in --unlabeled is a copy of an image in --labeled."
        )
    suggested = [pool[index] for index in selection.indices]
    class_examples: dict[int, EncodedImage] = {image.label: image for image in reversed(support)}
    rows = images.build_rows(suggested)
    return LabelingTask(
        rows,
        suggested,
        selection.logits,
        selection.nodes,
        images.class_names,
        class_examples,
    )


def _write_outputs(task: LabelingTask, table_path: Path, policy: OverwritePolicy) -> None:
    page_path, page = table_path.with_suffix(".html"), render_labeling_page(task, table_path)
    write_csv(table_path, task.rows[0], task.rows[1:], policy)
    with write_output(page_path, policy) as temp_path:
        temp_path.write_text(page, "utf-8", errors="replace")
    message = "Suggested %d images. Label them in a browser at %s, or fill in %s."
    _log.info(message, len(task.images), page_path.as_uri(), table_path)


def main(argv: list[str]) -> int:
    """Returns the exit status."""
    return command_line.run_command(lambda: _run_command(argv))


def _define_flags() -> flags.FlagValues:
    flag_values = flags.FlagValues()
    for name, text in {
        "unlabeled": "The directory of images to choose from.",
        "labeled": "The labels so far: class directories or a label table.",
        "model": "An export to embed with. Default: the backbone of own_images.",
        "output": "The CSV file to write. The labeling page is written beside it.",
    }.items():
        flags.DEFINE_string(name, None, text, flag_values)
    text = f"How many images to suggest, at most {MAX_COUNT}."
    flags.DEFINE_integer("count", None, text, flag_values=flag_values)
    text = "Replace an --output that is not plml_tf's, or was edited."
    flags.DEFINE_boolean("overwrite", False, text, flag_values)
    model_flags.define_reader_flags(flag_values)
    return flag_values


def _run_command(argv: list[str]) -> None:
    arguments = command_line.parse_flags(_define_flags(), argv, __doc__)
    if arguments is None:
        return
    if not (arguments.unlabeled and arguments.output) or arguments.count is None:
        raise UserError("Pass --unlabeled, --count and --output. See --help.")
    suggestions = suggest_images(
        arguments.unlabeled,
        arguments.count,
        labeled=arguments.labeled,
        model=arguments.model,
        output=arguments.output,
        overwrite=arguments.overwrite,
        options=model_flags.get_reader_options(arguments),
    )
    if suggestions.failures:
        raise UserError(format_failures(suggestions.failures, "The rest were used."))


if __name__ == "__main__":
    sys.exit(main(sys.argv))
