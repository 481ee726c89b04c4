"""Scores an exported model on a labeled test set, and writes report.html and metrics.json.

python -m plml_tf.evaluate --model=runs/b/export --test=DIR --output=evaluation
python -m plml_tf.evaluate --model=runs/a/export --support=DIR --test=TABLE --output=evaluation
"""

import logging
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from absl import flags

from plml_tf.data.reading import format_failures
from plml_tf.errors import UserError
from plml_tf.report import evaluation_report
from plml_tf.serving import model_flags
from plml_tf.serving.model_evaluation import read_test_set, score_test_set
from plml_tf.settings import command_line
from plml_tf.utils.outputs import OverwritePolicy

if TYPE_CHECKING:
    from plml_tf.serving.classifier import FewShotClassifier

_log = logging.getLogger("plml_tf")


def evaluate_model(
    model: FewShotClassifier | str | os.PathLike[str],
    test: Any,
    labels: Sequence[Any] | np.ndarray | None = None,
    *,
    output: str | os.PathLike[str] | None = None,
    transductive: bool = False,
    overwrite: bool = False,
) -> dict[str, Any]:
    """Scores a model on a test set, and returns the content of metrics.json.

    Args:
        model: A fitted classifier, or the path of an export that has classes.
        test: Class directories or a label table or, with `labels`, a sequence of images.
        output: A directory for metrics.json and report.html. By default nothing is written.
        transductive: The head also learns from the test images, without their labels.
        overwrite: Replaces those two files even if they were edited.
    """
    from plml_tf.serving.classifier import FewShotClassifier  # It imports TensorFlow.

    policy = OverwritePolicy.from_flag(overwrite)
    directory = None if output is None else Path(output).expanduser()
    if directory:
        evaluation_report.check_output_directory(directory, policy)
    classifier = model if isinstance(model, FewShotClassifier) else FewShotClassifier.load(model)
    fitted_model, options = classifier.get_fitted_model(), classifier.get_reader_options()
    test_set = read_test_set(test, labels, options, "test")
    evaluation = score_test_set(fitted_model, test_set, options, transductive)
    for warning in evaluation_report.list_warnings(evaluation.metrics):
        _log.warning("%s", warning)
    if directory:
        ranges = fitted_model.resize_spec.intensity_ranges
        evaluation_report.write_evaluation(directory, evaluation, ranges, policy)
    return evaluation.metrics


def main(argv: list[str]) -> int:
    """Returns the exit status."""
    return command_line.run_command(lambda: _run_command(argv))


def _define_flags() -> flags.FlagValues:
    flag_values = flags.FlagValues()
    model_flags.define_model_flags(flag_values)
    flags.DEFINE_string("test", None, "Class directories or a label table.", flag_values)
    flags.DEFINE_string("output", None, "The directory to write the two files to.", flag_values)
    flags.DEFINE_boolean("overwrite", False, "Replace them even if they were edited.", flag_values)
    return flag_values


def _run_command(argv: list[str]) -> None:
    arguments = command_line.parse_flags(_define_flags(), argv, __doc__)
    if arguments is None:
        return
    # These checks precede TensorFlow's import, which takes seconds.
    if not (arguments.model and arguments.test and arguments.output):
        raise UserError("Pass --model, --test and --output. See --help.")
    model_flags.check_model_flags(arguments, "test")
    policy = OverwritePolicy.from_flag(arguments.overwrite)
    directory = Path(arguments.output).expanduser()
    evaluation_report.check_output_directory(directory, policy)
    options = model_flags.get_reader_options(arguments)
    test_set = read_test_set(arguments.test, None, options, "--test")

    failures: list[str] = []
    model = model_flags.load_fitted_model(arguments, failures)
    evaluation = score_test_set(model, test_set, options, arguments.transductive, failures)
    ranges = model.resize_spec.intensity_ranges
    evaluation_report.write_evaluation(directory, evaluation, ranges, policy)
    print(evaluation_report.format_summary(evaluation.metrics))
    _log.info("Wrote report.html and metrics.json to %s.", directory)
    if failures:
        raise UserError(format_failures(failures, "The rest were scored."))


if __name__ == "__main__":
    sys.exit(main(sys.argv))
