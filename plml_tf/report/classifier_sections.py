"""The HTML sections on a classifier's errors and labels, which both kinds of report show."""

import functools
import itertools
from collections.abc import Callable
from pathlib import PurePath
from typing import Any

import numpy as np
from markupsafe import Markup

from plml_tf.evaluation.metrics import ScoredImages, compute_metrics, group_confusions
from plml_tf.labeling.suspect_labels import LabelIssues
from plml_tf.report.html import encode_thumbnail, render_page

THUMBNAIL_SIZE = 160
_MAX_CONFUSIONS, _MAX_IMAGES_PER_CONFUSION = 12, 5
_MAX_SUSPECTS, _MAX_CONFLICTS = 48, 20

# Maps an image's index to its uint8 pixels `[height, width, 3]` and its file name.
type ImageGetter = Callable[[int], tuple[np.ndarray, str]]


def render_metric_sections(scored: ScoredImages, get_image: ImageGetter) -> Markup:
    """Renders the sections with the ids classes, confusions, calibration and coverage."""
    metrics = compute_metrics(scored)
    confusions = [
        {
            "label": scored.class_names[label],
            "prediction": scored.class_names[prediction],
            "count": len(indices),
            "examples": _select_examples(scored, indices),
        }
        for (label, prediction), indices in itertools.islice(
            group_confusions(scored).items(), _MAX_CONFUSIONS
        )
    ]
    return _render_sections(
        "metric_sections.html",
        get_image,
        metrics=metrics,
        classes=sorted(metrics["classes"], key=lambda row: (not row["images"], row["recall"] or 0)),
        confusions=confusions,
        has_detector=scored.in_distribution is not None,
    )


def render_label_sections(issues: LabelIssues, get_image: ImageGetter) -> Markup:
    """Renders the section with the id labels."""
    return _render_sections(
        "label_sections.html",
        get_image,
        issues=issues,
        scores=issues.scores,
        suspects=issues.ranking[: min(issues.suspect_count, _MAX_SUSPECTS)].tolist(),
        conflicts=issues.conflicts[:_MAX_CONFLICTS],
    )


def _select_examples(scored: ScoredImages, indices: list[int]) -> list[tuple[int, float]]:
    """Returns (image index, confidence) for the first distinct images among `indices`."""
    confidences: dict[int, float] = {}
    for index in indices:
        confidences.setdefault(scored.image_indices[index], scored.confidences[index])
    return list(confidences.items())[:_MAX_IMAGES_PER_CONFUSION]


def _render_sections(template_name: str, get_image: ImageGetter, **values: Any) -> Markup:
    @functools.cache
    def get_thumbnail(image_index: int) -> dict[str, str]:
        pixels, file_name = get_image(image_index)
        # Reports are shared, so they do not show where the images are stored.
        return {"uri": encode_thumbnail(pixels, THUMBNAIL_SIZE), "name": PurePath(file_name).name}

    return Markup(render_page(template_name, get_thumbnail=get_thumbnail, **values))
