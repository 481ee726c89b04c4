"""Formats the content of results.json as tables and sentences, for the terminal and the report."""

import collections
from typing import Any, NamedTuple

UNCALIBRATED_WARNING = (
    "The confidences are uncalibrated: there were too few validation images, or the export has "
    "format 1."
)

_IMAGE_ACCURACY_TITLES = {
    "pretrained_base": "Base-class accuracy before meta-training",
    "base": "Base-class accuracy",
    "pseudo_label": "Pseudo-label accuracy",
}


class Table(NamedTuple):
    """A table of text, whose first row is the header."""

    title: str
    rows: list[list[str]]


class Summary(NamedTuple):
    """The scores of a classifier of the training classes, or those of few-shot episodes."""

    headline: str
    table: Table | None
    remarks: list[str]


def format_results(results: dict[str, Any]) -> str:
    """Returns the summaries of `results` as text for a terminal."""
    blocks = []
    for headline, table, remarks in build_summaries(results):
        lines = [headline] if headline else []
        if table:
            widths = [max(map(len, column)) for column in zip(*table.rows, strict=True)]
            lines.append(table.title)
            for row in table.rows:
                lines.append("  ".join(map(str.ljust, row, widths, strict=True)).rstrip())
        blocks.append("\n".join([*lines, *remarks]))
    return "\n\n".join(blocks)


def build_summaries(results: dict[str, Any]) -> list[Summary]:
    """Returns one or two summaries. That of a user's own classes comes first."""
    summaries = []
    if "own_classes" in results:
        summaries.append(_summarize_classifier(results["own_classes"]))
    if results["few_shot"] or not summaries:
        table = _build_few_shot_table(results) if results["few_shot"] else None
        summaries.append(Summary("", table, _build_few_shot_remarks(results)))
    if not results["calibrated"]:
        summaries[0].remarks.append(UNCALIBRATED_WARNING)
    return summaries


def _summarize_classifier(summary: dict[str, Any]) -> Summary:
    headline, table, remarks = "", None, []
    if summary["candidates"]:
        table = _build_candidate_table(summary)
        accuracies = {row["name"]: row["accuracy"] for row in summary["candidates"]}
        exported = next(row for row in summary["candidates"] if row["name"] == summary["exported"])
        estimate = summary.get("estimate")
        headline = f"Expected accuracy: {_format_interval(estimate or exported)}"
        if estimate:
            remarks.append(
                "The expected accuracy is for images like the unlabeled ones. It differs from the "
                "table if the labeled images are harder or easier, as suggested ones are."
            )
        if "logistic" in accuracies and summary["exported"] != "logistic":
            gain = exported["accuracy"] - accuracies["logistic"]
            remarks.append(
                f"The exported model scores {gain:+.1f} points against logistic regression, which "
                "is fitted to the labeled images alone."
            )
    if test := summary.get("test"):
        remarks.append(
            f"On the {test['images']} images of your test split, which were not trained on, the "
            f"exported model scores {_format_interval(test)}."
        )
    return Summary(headline, table, remarks)


def _format_interval(scores: dict[str, Any]) -> str:
    low, high = scores["interval"]
    return f"{scores['accuracy']:.1f}% (95% interval {low:.1f} to {high:.1f})"


def _build_few_shot_remarks(results: dict[str, Any]) -> list[str]:
    remarks, has_own_classes = [], "own_classes" in results
    for entry in results["few_shot"]:
        if "picks" in entry and "variant" not in entry and entry["queries"] == "balanced":
            picks = entry["picks"]
            remarks.append(
                f"Picked at {entry['shots']}-shot: {picks['count']:.1f} queries per episode, "
                f"{picks['accuracy'] or 0:.1f}% correct; "
                f"none in {picks['none_share']:.1%} of episodes"
            )
    for name, title in _IMAGE_ACCURACY_TITLES.items():
        if (accuracy := results[f"{name}_accuracy"]) is not None and not has_own_classes:
            remarks.append(f"{title}: {format_accuracy(accuracy, results[f'{name}_ci95'])}")
    if scores := results.get("validation"):
        remarks.append(
            f"On {'held-out' if has_own_classes else 'validation'} classes the initial backbone "
            f"scores {scores['frozen']:.2f} and the trained one {scores['trained']:.2f}. Training "
            "must win a paired test over the classes, so the export embeds support sets with the "
            f"{'trained' if scores['exported'] == 'trained' else 'initial'} one."
        )
    return remarks


def format_accuracy(accuracy: float, interval: float) -> str:
    return f"{accuracy:.2f} ± {interval:.2f}"


def _build_candidate_table(summary: dict[str, Any]) -> Table:
    rows = [
        [
            candidate["name"],
            f"{candidate['accuracy']:.1f}",
            "{:.1f} to {:.1f}".format(*candidate["interval"]),
            f"{candidate['calibration_error']:.1f}",
            "exported" if candidate["name"] == summary["exported"] else "",
        ]
        for candidate in summary["candidates"]
    ]
    return Table(
        f"Cross-validation on {summary['held_out']} labeled images of {summary['classes']} "
        "classes, in percent",
        [["model", "accuracy", "95% interval", "calibration error", ""], *rows],
    )


def _build_few_shot_table(results: dict[str, Any]) -> Table:
    """Returns a row for each head and query protocol, and a column for each shot count."""
    entries = results["few_shot"]
    groups = collections.defaultdict(list)
    for entry in entries:
        head = entry.get("variant", entry["head"])
        if "assumes_balance" in entry:
            head += " (assumes balance)"
        groups[entry["inference"], head, entry["queries"]].append(entry)
    shot_columns = dict.fromkeys(f"{entry['shots']}-shot" for entry in entries)
    rows = [["inference", "head", "queries", *shot_columns, "calibration error"]]
    for key, group in groups.items():
        accuracies = [format_accuracy(entry["accuracy"], entry["ci95"]) for entry in group]
        errors = " / ".join(f"{entry['calibration_error']:.1f}" for entry in group)
        rows.append([*key, *accuracies, errors])
    classes = "held-out" if "own_classes" in results else results["eval"]["split"]
    dataset = results["eval"]["benchmark"] or results["eval"]["path"]
    classes += f" classes of {dataset}" if dataset else " classes"
    return Table(
        f"{entries[0]['ways']}-way accuracy on {classes}, in percent with 95% intervals, "
        f"over {entries[0]['episodes']} episodes",
        rows,
    )
