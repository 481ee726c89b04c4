"""Classifies images with an exported model, and writes a CSV file of labels and confidences.

python -m plml_tf.predict --model=runs/b/export --query=DIR --output=predictions.csv
python -m plml_tf.predict --model=runs/b/export --support=DIR --query=DIR --output=predictions.csv
python -m plml_tf.predict --model=runs/b/export --support=DIR --save=classifier
python -m plml_tf.predict --model=runs/b/export --save=model.tflite --quantize
"""

import collections
import logging
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from absl import flags

from plml_tf.data.decoding import has_image_suffix
from plml_tf.data.reading import format_failures
from plml_tf.data.sources.labels import REJECTED_LABEL
from plml_tf.errors import UserError
from plml_tf.report.result_tables import UNCALIBRATED_WARNING
from plml_tf.serving import model_flags
from plml_tf.serving.inputs import list_images
from plml_tf.serving.predictor import DEFAULT_MIN_CONFIDENCE, PredictionBatch, RejectionReason
from plml_tf.serving.save_path import check_save_path
from plml_tf.settings import command_line
from plml_tf.utils.outputs import OverwritePolicy, check_output
from plml_tf.utils.spreadsheets import write_csv

_HEADER = ("path", "label", "confidence", "runner_up", "runner_up_confidence")
_UNCALIBRATED_HEAD_WARNING = (
    "The confidences are uncalibrated: the run fitted no temperature to --head=%s."
)

_log = logging.getLogger("plml_tf")


def main(argv: list[str]) -> int:
    """Returns the exit status."""
    return command_line.run_command(lambda: _run_command(argv))


def _define_flags() -> flags.FlagValues:
    flag_values = flags.FlagValues()
    model_flags.define_model_flags(flag_values)
    for name, text in {
        "query": "A directory of images to classify, or one image.",
        "output": "The CSV file to write.",
        "save": "Saves the classifier: a SavedModel directory, or a .tflite or .onnx file.",
    }.items():
        flags.DEFINE_string(name, None, text, flag_values)
    for name, text in {
        "quantize": "Store the weights of a .tflite or .onnx file as int8.",
        "overwrite": "Replace an --output or --save that is not plml_tf's, or was edited.",
        "reject": f"Label unconfident and out-of-distribution queries {REJECTED_LABEL!r}.",
    }.items():
        flags.DEFINE_boolean(name, False, text, flag_values)
    text = f"The minimum confidence that --reject accepts ({DEFAULT_MIN_CONFIDENCE})."
    flags.DEFINE_float(
        "least_confidence", DEFAULT_MIN_CONFIDENCE, text, 0, 1, flag_values=flag_values
    )
    return flag_values


def _run_command(argv: list[str]) -> None:
    arguments = command_line.parse_flags(_define_flags(), argv, __doc__)
    if arguments is None:
        return
    # These checks precede TensorFlow's import, which takes seconds.
    policy = OverwritePolicy.from_flag(arguments.overwrite)
    _check_flag_combination(arguments)
    model_flags.check_model_flags(arguments, "query")
    _check_outputs(arguments, policy)
    queries = list_images(arguments.query, "--query") if arguments.query else []

    failures: list[str] = []
    model = model_flags.load_fitted_model(arguments, failures)
    if arguments.save:  # Saving may change the head, and the CSV file must agree with it.
        model.save(Path(arguments.save).expanduser(), policy, arguments.quantize)
    if arguments.output:
        batches = model.predict_batches(queries, arguments.transductive, failures)
        class_names = list(map(str, model.classes))
        if arguments.reject:
            rows = _generate_rows_with_rejection(batches, class_names, arguments.least_confidence)
        else:
            rows = (row for batch in batches for row in _generate_rows(batch, class_names))
        header = [*_HEADER, "rejection_reason"] if arguments.reject else list(_HEADER)
        write_csv(Path(arguments.output).expanduser(), header, rows, policy)
    if arguments.head:
        _log_head_warnings(arguments.head, model.is_calibrated)
    elif not model.is_calibrated:
        _log.warning(UNCALIBRATED_WARNING)
    if failures:
        raise UserError(format_failures(failures, "The rest were used."))


def _check_flag_combination(arguments: Any) -> None:
    has_task = arguments.model and (arguments.query or arguments.save)
    if not has_task or bool(arguments.query) != bool(arguments.output):
        raise UserError("Pass --model, and --query with --output, or --save. See --help.")
    if arguments.quantize and not arguments.save:
        raise UserError("--quantize needs --save, with a .tflite or .onnx file.")
    if arguments.save and arguments.transductive:
        raise UserError(
            "--save cannot be combined with --transductive: in a saved classifier no query affects "
            "another. To learn from the queries, pass their directory as --unlabeled."
        )


def _check_outputs(arguments: Any, policy: OverwritePolicy) -> None:
    input_paths = model_flags.get_flag_paths(arguments, "support", "unlabeled", "query").values()
    for name, path in model_flags.get_flag_paths(arguments, "save", "output").items():
        if name == "save":
            check_save_path(path, policy, arguments.quantize)
        is_image = path.is_file() and has_image_suffix(path.name)
        if is_image or any(p.resolve().is_relative_to(path.resolve()) for p in input_paths):
            raise UserError(
                f"--{name}={path} is an input or an image, or contains one. Use a new path."
            )
        if name == "output":
            check_output(path, policy)


def _log_head_warnings(name: str, is_calibrated: bool) -> None:
    from plml_tf.heads.training_free import TRAINING_FREE_HEADS  # It imports TensorFlow.

    if name in TRAINING_FREE_HEADS and TRAINING_FREE_HEADS[name].assumes_balance:
        _log.warning("%s assumes that every class has the same number of queries.", name)
    if not is_calibrated:
        _log.warning(_UNCALIBRATED_HEAD_WARNING, name)


def _generate_rows(batch: PredictionBatch, class_names: list[str]) -> Iterator[list[object]]:
    """Yields the cells of `_HEADER`. With one class, those of the runner-up are empty."""
    for path, probabilities in zip(batch.names, batch.probabilities, strict=True):
        row: list[object] = [path]
        for index in np.argsort(-probabilities, stable=True)[:2]:
            row += [class_names[index], round(float(probabilities[index]), 6)]
        yield row + [""] * (len(_HEADER) - len(row))


def _generate_rows_with_rejection(
    batches: Iterator[PredictionBatch], class_names: list[str], min_confidence: float
) -> Iterator[list[object]]:
    """Appends the rejection reason. A rejected image's likeliest class is its runner-up."""
    counts: collections.Counter[str] = collections.Counter()
    for batch in batches:
        reasons = batch.get_rejection_reasons(min_confidence).tolist()
        counts.update(reasons)
        for row, reason in zip(_generate_rows(batch, class_names), reasons, strict=True):
            path, label, confidence = row[:3]
            if reason:
                yield [path, REJECTED_LABEL, confidence, label, confidence, reason]
            else:
                yield [*row, reason]
    _log.info(
        "Of %d images, %d were rejected as out of distribution and %d as unconfident.",
        counts.total(),
        counts[RejectionReason.OUT_OF_DISTRIBUTION],
        counts[RejectionReason.UNCONFIDENT],
    )


if __name__ == "__main__":
    sys.exit(main(sys.argv))
