"""Calibrates, exports, evaluates and reports a fitted model, for both tasks."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from plml_tf.evaluation.calibration import MIN_HELD_OUT_IMAGES, apply_platt_scaling, cap_confidences
from plml_tf.evaluation.extra_heads import (
    calibrate_heads,
    get_extra_heads,
    rename_heads,
    select_exportable_heads,
)
from plml_tf.evaluation.few_shot import EvaluationResult, evaluate_heads
from plml_tf.evaluation.temperatures import fit_temperatures
from plml_tf.experiment import result_files
from plml_tf.experiment.classifier_outputs import CalibratedClassifier
from plml_tf.experiment.context import RunContext
from plml_tf.experiment.task import FewShotHoldout, FittedModel
from plml_tf.heads.calibrated import calibrate_learner
from plml_tf.labeling.suspect_labels import write_suspect_labels
from plml_tf.report.page import render_report
from plml_tf.report.report_data import PseudoLabels, ReportData, summarize_episodes
from plml_tf.serving.export import export_learner
from plml_tf.serving.metadata import ExportMetadata
from plml_tf.serving.training_hashes import TrainingHashes


def load_cached_results(context: RunContext) -> dict[str, Any] | None:
    """Returns the saved results, if the run has finished under the same `eval` settings."""
    workdir, settings = context.workdir, context.config.eval
    if settings.extra_heads:  # A plug-in's code may have changed.
        return None

    def read_if_current() -> dict[str, Any] | None:
        results = result_files.read_results(workdir)
        is_current = (
            results.get("eval") == result_files.normalize_json(settings.to_dict())
            and results.get("eval_digest") == context.eval_digest
        )
        return (
            results if is_current and workdir.export.exists() and workdir.report.exists() else None
        )

    return context.worker_group.run_on_chief(read_if_current)


def check_outputs(context: RunContext) -> None:
    """Raises `UserError`, before any training, if an output to be replaced has been edited."""
    workdir = context.workdir
    workdir.check_outputs(*workdir.output_files)
    if context.config.eval.extra_heads:
        workdir.check_outputs(workdir.export)


def write_outputs(context: RunContext, model: FittedModel) -> dict[str, Any]:
    """Writes the export, the tables, the report and results.json, and returns the latter."""
    fields: dict[str, Any] = {}
    classifier = None
    if model.classifier:
        classifier = CalibratedClassifier(model.classifier, model.training_data)
        fields |= classifier.summarize()
    if model.comparison:
        fields["validation"] = model.comparison.to_dict()
    if context.eval_digest:
        fields["eval_digest"] = context.eval_digest

    temperatures = _export_model(context, model, classifier, fields)
    fields.setdefault("calibrated", bool(temperatures))
    scores = _evaluate_episodes(context, model.holdout, temperatures)
    fields["eval"] = context.config.eval.to_dict()
    results = result_files.build_results(scores, model.is_correct, fields)

    report = ReportData(context.workdir.root.resolve().name, context.eval_store, results)
    if model.holdout and model.holdout.episodes:
        images, inference = model.holdout.episodes[0], model.learner.trained_for
        report.held_out, report.episodes = summarize_episodes(images, scores, inference)
    if classifier:
        report.held_out = classifier.get_held_out_predictions()
        report.label_issues = classifier.selected.label_issues
        report.pseudo_labels = classifier.predict_unlabeled()
    else:
        report.pseudo_labels = _calibrate_pseudo_labels(context, model)
    report.notes = context.notes
    context.worker_group.run_on_chief(lambda: _write_files(context, report, scores))
    return results


def _export_model(
    context: RunContext,
    model: FittedModel,
    classifier: CalibratedClassifier | None,
    fields: Mapping[str, Any],
) -> dict[str, Any]:
    """Calibrates and exports `model`, and returns the temperatures of its heads.

    An existing export is kept, unless heads are added or `fields` show another selected model.
    """
    workdir, run_on_chief = context.workdir, context.worker_group.run_on_chief
    extra_heads = rename_heads(get_extra_heads(context.config.eval.extra_heads))

    def read_reusable_temperatures() -> dict[str, Any] | None:
        is_same_model = _get_selection(result_files.read_results(workdir)) == _get_selection(fields)
        if extra_heads or not (is_same_model and workdir.export.exists()):
            return None
        return ExportMetadata.read(workdir.export).temperatures

    if (saved_temperatures := run_on_chief(read_reusable_temperatures)) is not None:
        return saved_temperatures
    workdir.check_outputs(workdir.export)
    temperatures = {}
    if holdout := model.holdout:
        temperatures = fit_temperatures(
            holdout.learner,
            holdout.calibration_images,
            context.config.validation.ways,
            extra_heads,
            context.worker_group,
        )
    extra_heads = select_exportable_heads(extra_heads, model.learner, model.inputs)
    data = model.training_data

    def replace_export() -> None:
        result_files.remove_results(workdir)
        export_learner(
            model.learner,
            model.preprocessor,
            workdir.export,
            temperatures,
            own_classes=classifier.to_exportable() if classifier else None,
            extra_heads=extra_heads,
            policy=workdir.overwrite_policy,
            training_hashes=TrainingHashes.from_store(
                context.inputs.store, data.labeled.store_indices, data.unlabeled.store_indices
            ),
        )

    run_on_chief(replace_export)
    return temperatures


def _get_selection(results: Mapping[str, Any]) -> tuple[Any, ...]:
    """Returns the fields of `results` that determine which model was exported."""
    summary = results.get("own_classes", {})
    backbone = results.get("validation", {}).get("exported")
    return backbone, summary.get("exported"), summary.get("candidates")


def _evaluate_episodes(
    context: RunContext, holdout: FewShotHoldout | None, temperatures: Mapping[str, Any]
) -> list[EvaluationResult]:
    extra_heads = get_extra_heads(context.config.eval.extra_heads)
    if not (holdout and holdout.episodes):
        if extra_heads:
            context.add_note("No class is held out, so eval.extra_heads have no scores.")
        return []
    learner = calibrate_learner(holdout.learner, temperatures)
    heads = {**holdout.ablation_heads, **calibrate_heads(extra_heads, temperatures)}
    return evaluate_heads(learner, *holdout.episodes, heads, context.worker_group)


def _calibrate_pseudo_labels(context: RunContext, model: FittedModel) -> PseudoLabels | None:
    """Returns the pretrained classifier's pseudo-labels, calibrated on the held-out base images."""
    if model.pseudo_labels is None:
        return None
    held_out = model.pretrained_confidences
    if len(held_out) < MIN_HELD_OUT_IMAGES:
        context.add_note(
            "The confidences in pseudo_labels.csv are uncalibrated: data.test_per_class holds out "
            f"fewer than {MIN_HELD_OUT_IMAGES} images."
        )
        return model.pseudo_labels
    capped = cap_confidences(model.pseudo_labels.confidences, held_out)
    confidences = apply_platt_scaling(capped, held_out, model.is_correct["pretrained_base"])
    return dataclasses.replace(model.pseudo_labels, confidences=confidences)


def _write_files(context: RunContext, report: ReportData, scores: list[EvaluationResult]) -> None:
    """Writes results.json last: it marks the run as finished, and must match the other files."""
    workdir = context.workdir
    result_files.remove_results(workdir)
    result_files.write_episode_scores(workdir, report.results, scores)
    if report.pseudo_labels:
        result_files.write_pseudo_labels(workdir, report.pseudo_labels, report.store.file_names)
    if report.label_issues:
        path, policy = workdir.suspect_label_table, workdir.overwrite_policy
        write_suspect_labels(path, report.label_issues, report.store.file_names, policy)
    report.scalars = result_files.read_training_scalars(workdir)
    result_files.write_report(workdir, render_report(report))
    result_files.write_results(workdir, report.results)
