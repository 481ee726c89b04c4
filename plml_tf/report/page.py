"""Renders a run's report as one self-contained HTML page."""

import functools
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from plml_tf.data.datasets import group_indices_by_class
from plml_tf.report import curves
from plml_tf.report.classifier_sections import render_label_sections, render_metric_sections
from plml_tf.report.html import encode_thumbnail, render_page
from plml_tf.report.report_data import PseudoLabels, ReportData
from plml_tf.report.result_tables import build_summaries

_GALLERY_SIZE = 6
_MAX_GALLERIES = 100


def render_report(data: ReportData) -> str:
    """Returns the content of report.html."""
    store, held_out, pseudo_labels = data.store, data.held_out, data.pseudo_labels

    def get_image(index: int) -> tuple[np.ndarray, str]:
        pixels = _restore_aspect_ratio(store.images[index], store.aspect_ratios[index])
        return pixels, store.file_names[index]

    return render_page(
        "template.html",
        title=data.title,
        notes=data.notes,
        summaries=build_summaries(data.results),
        held_out=held_out,
        metric_sections=held_out and render_metric_sections(held_out.scored, get_image),
        label_sections=data.label_issues and render_label_sections(data.label_issues, get_image),
        pseudo_labels=pseudo_labels,
        galleries=_build_galleries(pseudo_labels) if pseudo_labels else [],
        max_galleries=_MAX_GALLERIES,
        curves=[curves.build_curve(*item) for item in data.scalars.items()],
        curve_size=(curves.WIDTH, curves.HEIGHT),
        episodes=data.episodes,
        get_thumbnail=functools.cache(lambda index: encode_thumbnail(store.images[index])),
        # A report may be shared, so it does not reveal the directories of the images.
        get_file_name=lambda index: Path(store.file_names[index]).name,
    )


def _restore_aspect_ratio(pixels: np.ndarray, aspect_ratio: float) -> np.ndarray:
    """Shrinks one side of a square view, so that its width over its height is `aspect_ratio`."""
    size = np.ceil(len(pixels) * np.minimum([aspect_ratio, 1 / aspect_ratio], 1)).astype(int)
    return np.asarray(Image.fromarray(pixels).resize(size.tolist()))


def _build_galleries(pseudo_labels: PseudoLabels) -> list[dict[str, Any]]:
    """Returns each class's most and least confident images, lowest mean confidence first."""
    names, confidences = pseudo_labels.class_names, pseudo_labels.confidences
    galleries: list[dict[str, Any]] = []
    class_indices = group_indices_by_class(pseudo_labels.labels, len(names))
    for name, indices in zip(names, class_indices, strict=True):
        ranked = indices[np.argsort(-confidences[indices], kind="stable")]
        num_top = min(_GALLERY_SIZE, (len(indices) + 1) // 2)
        galleries.append(
            {
                "name": name,
                "count": len(indices),
                "confidence": float(confidences[indices].mean()) if len(indices) else np.inf,
                "top": ranked[:num_top],
                "bottom": ranked[num_top:][-_GALLERY_SIZE:],
            }
        )
    return sorted(galleries, key=lambda gallery: gallery["confidence"])
