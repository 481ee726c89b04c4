"""The outputs of `evaluate`: a summary for the terminal, metrics.json and report.html."""

import json
from collections.abc import Sequence
from pathlib import Path, PurePath
from typing import Any

import numpy as np

from plml_tf.data.decoding import decode_preview
from plml_tf.data.intensity import IntensityRange
from plml_tf.errors import UserError, format_truncated_list
from plml_tf.report.classifier_sections import THUMBNAIL_SIZE, render_metric_sections
from plml_tf.report.html import render_page
from plml_tf.report.result_tables import UNCALIBRATED_WARNING
from plml_tf.serving.model_evaluation import ModelEvaluation
from plml_tf.utils.outputs import OverwritePolicy, check_output, write_output

_METRICS_NAME, _REPORT_NAME = "metrics.json", "report.html"


def check_output_directory(directory: Path, policy: OverwritePolicy) -> None:
    """Raises `UserError` if `write_evaluation` would, or would replace a run's report."""
    metrics_path, report_path = directory / _METRICS_NAME, directory / _REPORT_NAME
    check_output(metrics_path, policy)
    check_output(report_path, policy)
    has_other_report = report_path.exists() and not metrics_path.exists()
    if has_other_report and policy is not OverwritePolicy.OVERWRITE:
        raise UserError(
            f"{report_path} is not the report of an evaluation. Use another output "
            f"directory, such as {directory / 'evaluation'}."
        )


def write_evaluation(
    directory: Path,
    evaluation: ModelEvaluation,
    intensity_ranges: Sequence[IntensityRange],
    policy: OverwritePolicy,
) -> None:
    """Writes metrics.json and report.html, and leaves other files in `directory` unchanged."""

    def get_image(index: int) -> tuple[np.ndarray, str]:
        image = evaluation.images[index]
        return np.asarray(decode_preview(image.file, THUMBNAIL_SIZE, intensity_ranges)), image.name

    metrics = evaluation.metrics
    page = render_page(
        "evaluation.html",
        title=f"Evaluation on {metrics['images']} images",
        metrics=metrics,
        warnings=list_warnings(metrics),
        rejection_notes=_list_rejection_notes(metrics),
        # Reports are shared, so they do not show where the images are stored.
        shorten_path=lambda name: PurePath(*PurePath(name).parts[-2:]),
        sections=render_metric_sections(evaluation.scored, get_image),
    )
    contents = {_METRICS_NAME: json.dumps(metrics, indent=2) + "\n", _REPORT_NAME: page}
    for name, content in contents.items():
        with write_output(directory / name, policy) as temp_path:
            temp_path.write_text(content, encoding="utf-8", errors="replace")


def format_summary(metrics: dict[str, Any]) -> str:
    lines = [
        f"Accuracy on {metrics['images']} images: {_format_estimate(metrics, 'accuracy')}",
        f"Balanced accuracy: {_format_estimate(metrics, 'balanced_accuracy')}",
        f"Calibration error: {metrics['calibration_error']:.1f} points",
        *_list_rejection_notes(metrics),
        *list_warnings(metrics),
    ]
    if names := metrics["trained_on"]["labeled"] + metrics["trained_on"]["unlabeled"]:
        lines.append(f"Trained on: {format_truncated_list(names, 10)}")
    return "\n".join(lines)


def list_warnings(metrics: dict[str, Any]) -> list[str]:
    """Returns a sentence for each reason why the scores may mislead."""
    trained_on, warnings = metrics["trained_on"], []
    labeled_count, unlabeled_count = len(trained_on["labeled"]), len(trained_on["unlabeled"])
    if labeled_count or unlabeled_count:
        remaining = trained_on["remaining"]
        consequence = "No other image is left to score."
        if remaining["images"]:
            estimate = _format_estimate(remaining, "accuracy")
            consequence = f"The accuracy on the other {remaining['images']} is {estimate}."
        warnings.append(
            f"Test images that were trained on: {labeled_count} with a label and "
            f"{unlabeled_count} without. {consequence}"
        )
    if not trained_on["is_complete"]:
        warnings.append(
            "It is unknown whether the export was trained on any test image: it does not record "
            "its training images."
        )
    if count := metrics["out_of_distribution"]["unknown_classes"]["images"]:
        warnings.append(f"Images of classes that the model lacks count as errors: {count}.")
    if not metrics["calibrated"]:
        warnings.append(UNCALIBRATED_WARNING)
    return warnings


def _list_rejection_notes(metrics: dict[str, Any]) -> list[str]:
    subjects = {"known_classes": "the model's classes", "unknown_classes": "other classes"}
    return [
        f"Out of distribution: {row['rejected']:.1f}% of {row['images']} images of {subjects[key]}"
        for key, row in metrics["out_of_distribution"].items()
        if row["images"]
    ]


def _format_estimate(summary: dict[str, Any], name: str) -> str:
    low, high = summary[f"{name}_interval"]
    return f"{summary[name]:.1f}% (95% interval {low:.1f} to {high:.1f})"
