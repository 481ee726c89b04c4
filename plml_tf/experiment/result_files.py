"""Reads and writes the result files of a work directory. Only the chief calls these functions."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from tensorboard.backend.event_processing import event_accumulator

from plml_tf.evaluation.few_shot import EvaluationResult
from plml_tf.evaluation.scoring import compute_confidence_interval
from plml_tf.experiment.workdir import Workdir
from plml_tf.report.report_data import PseudoLabels
from plml_tf.settings.defaults import STAGES
from plml_tf.utils import files
from plml_tf.utils.outputs import write_output
from plml_tf.utils.spreadsheets import write_csv

FORMAT_VERSION = 1

_IMAGE_ACCURACY_NAMES = ("base", "pretrained_base", "pseudo_label")
_SCORE_COLUMNS = ("inference", "head", "variant", "queries", "ways", "shots")
_PLOTTED_PREFIXES = ("loss/", "accuracy/", "pseudo_labels/", "picks/")


def build_results(
    scores: Sequence[EvaluationResult],
    is_correct: Mapping[str, np.ndarray],
    fields: Mapping[str, Any],
) -> dict[str, Any]:
    """Returns the content of results.json, which ends with `fields`.

    Args:
        is_correct: Boolean `[n]` for each of the per-image accuracies that is known.
    """
    results: dict[str, Any] = {"format_version": FORMAT_VERSION}
    results["few_shot"] = [score.to_dict() for score in scores]
    for name in _IMAGE_ACCURACY_NAMES:
        percent = 100.0 * is_correct.get(name, np.zeros(0))
        results[f"{name}_accuracy"] = results[f"{name}_ci95"] = None
        if len(percent) > 1:
            results[f"{name}_accuracy"] = round(float(percent.mean()), 2)
            results[f"{name}_ci95"] = round(compute_confidence_interval(percent), 2)
    return normalize_json(results | dict(fields))


def normalize_json(content: dict[str, Any]) -> dict[str, Any]:
    """Returns `content` as it is read back from a JSON file, with lists for tuples."""
    return json.loads(json.dumps(content))


def read_results(workdir: Workdir) -> dict[str, Any]:
    """Returns the content of results.json, or `{}` if the file is missing or is not JSON."""
    try:
        return files.read_json(workdir.results)
    except FileNotFoundError, ValueError:
        return {}


def write_results(workdir: Workdir, results: dict[str, Any]) -> None:
    with write_output(workdir.results, workdir.overwrite_policy) as temp_path:
        files.write_json(temp_path, results)


def remove_results(workdir: Workdir) -> None:
    """Deletes results.json, subject to the overwrite policy, to mark the run as unfinished."""
    if workdir.results.exists():
        with write_output(workdir.results, workdir.overwrite_policy) as temp_path:
            temp_path.touch()
        workdir.results.resolve().unlink()


def write_report(workdir: Workdir, page: str) -> None:
    with write_output(workdir.report, workdir.overwrite_policy) as temp_path:
        temp_path.write_text(page, encoding="utf-8", errors="replace")


def write_episode_scores(
    workdir: Workdir, results: dict[str, Any], scores: Sequence[EvaluationResult]
) -> None:
    rows = (
        [*(entry.get(name, "") for name in _SCORE_COLUMNS), episode, accuracy]
        for entry, score in zip(results["few_shot"], scores, strict=True)
        for episode, accuracy in enumerate(score.metrics.accuracies.round(4))
    )
    header = [*_SCORE_COLUMNS, "episode", "accuracy"]
    write_csv(workdir.episode_scores, header, rows, workdir.overwrite_policy)


def write_pseudo_labels(
    workdir: Workdir, pseudo_labels: PseudoLabels, file_names: Sequence[str]
) -> None:
    """Writes pseudo_labels.csv, least confident first."""
    order = np.argsort(pseudo_labels.confidences, kind="stable")
    columns: dict[str, list[Any]] = {
        "path": [file_names[index] for index in pseudo_labels.store_indices[order]],
        "label": [pseudo_labels.class_names[label] for label in pseudo_labels.labels[order]],
        "confidence": [round(value, 6) for value in pseudo_labels.confidences[order].tolist()],
    }
    if pseudo_labels.in_distribution is not None:
        columns["familiar"] = np.where(pseudo_labels.in_distribution[order], "yes", "no").tolist()
    rows = zip(*columns.values(), strict=True)
    write_csv(workdir.pseudo_label_table, list(columns), rows, workdir.overwrite_policy)


def read_training_scalars(workdir: Workdir) -> dict[str, dict[int, float]]:
    """Returns the value at each step, by "stage: tag", across every resumption.

    They are those of the final stages or, if no training was exported, of the first fold.
    """
    directories = [workdir.events / stage for stage in STAGES if (workdir.events / stage).is_dir()]
    scalars = {}
    for directory in directories or sorted(workdir.events.glob("*-fold1"), reverse=True):
        size_guidance = {event_accumulator.TENSORS: 0}  # Keeps every event.
        events = event_accumulator.EventAccumulator(str(directory), size_guidance).Reload()
        for tag in sorted(events.Tags()[event_accumulator.TENSORS]):
            if tag.startswith(_PLOTTED_PREFIXES):
                scalars[f"{directory.name}: {tag}"] = {
                    event.step: float(tf.make_ndarray(event.tensor_proto))
                    for event in events.Tensors(tag)
                }
    return scalars
