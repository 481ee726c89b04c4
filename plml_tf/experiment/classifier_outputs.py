"""Calibrates and scores the classifier of a user's own classes, for `write_outputs`."""

from typing import Any

import tensorflow as tf

from plml_tf.data.splits import TrainingData
from plml_tf.evaluation.accuracy_estimate import estimate_accuracy
from plml_tf.evaluation.calibration import MIN_HELD_OUT_IMAGES, cap_confidences, compute_confidences
from plml_tf.experiment.candidates import SelectedClassifier
from plml_tf.report.report_data import HeldOutPredictions, PseudoLabels
from plml_tf.serving.export import OwnClasses


class CalibratedClassifier:
    """A selected classifier with the logit scale and OOD threshold of its cross-validation.

    Without cross-validation, it keeps those that it was fitted with.
    """

    def __init__(self, selected: SelectedClassifier, data: TrainingData) -> None:
        self.selected, self._unlabeled = selected, data.unlabeled
        self._class_names = data.labeled.class_names
        self._validation = selected.results.get(selected.name)
        self._scale, self._ood_detector = 1.0, selected.candidate.ood_detector
        if validation := self._validation:
            self._scale = validation.scale
            self._ood_detector = self._ood_detector._replace(threshold=validation.ood_threshold)
        self._test = None
        if len(selected.test_images):
            self._test = selected.candidate.score(selected.test_images)

    def to_exportable(self) -> OwnClasses:
        embedder = self.selected.candidate.embedder
        return OwnClasses(
            embedder.preprocessor,
            lambda inputs: self._classify(embedder.embed(inputs)),
            self._class_names,
            self._validation is not None,
        )

    def summarize(self) -> dict[str, Any]:
        """Returns the classifier's fields of results.json."""
        selected, validation = self.selected, self._validation
        entries = {
            name: {"name": name, **result.to_dict(result.scale)}
            for name, result in selected.results.items()
        }
        summary: dict[str, Any] = {
            "classes": len(self._class_names),
            "held_out": len(validation.labels) if validation else 0,
            "candidates": list(entries.values()),
            "exported": selected.name,
            "suspect_labels": selected.label_issues.suspect_count,
            "conflicting_labels": len(selected.label_issues.conflicts),
        }
        if self._test:
            summary["test"] = {
                "images": len(selected.test_images),
                "excluded": selected.num_excluded_test_images,
                **self._test.to_dict(self._scale),
            }
        fields: dict[str, Any] = {"calibrated": validation is not None, "own_classes": summary}
        if validation:
            scores = entries[selected.name]
            if len(selected.pool_confidences):
                scores = summary["estimate"] = _estimate_pool_accuracy(selected)
            low, high = scores["interval"]
            fields |= {"base_accuracy": scores["accuracy"], "base_ci95": round((high - low) / 2, 2)}
        return fields

    def get_held_out_predictions(self) -> HeldOutPredictions | None:
        """Returns those of the test split or of cross-validation, whichever has more images."""
        results = {
            "your test split": self._test,
            "the labeled images, by cross-validation": self._validation,
        }
        available = [(name, result) for name, result in results.items() if result]
        if not available:
            return None
        description, result = max(available, key=lambda item: len(item[1].labels))
        threshold = self._ood_detector.threshold
        return HeldOutPredictions(
            description, result.to_scored_images(self._class_names, self._scale, threshold)
        )

    def predict_unlabeled(self) -> PseudoLabels | None:
        if not len(self._unlabeled):
            return None

        def predict(features: tf.Tensor) -> tuple[tf.Tensor, ...]:
            probabilities, in_distribution = self._classify(features)
            return tf.argmax(probabilities, -1), tf.reduce_max(probabilities, -1), in_distribution

        embedder = self.selected.candidate.embedder
        labels, confidences, in_distribution = embedder.embed_dataset(self._unlabeled, predict)
        if self._validation and self.selected.name not in ("frozen", "supervised"):
            held_out = self.selected.pool_confidences
            if len(held_out) < MIN_HELD_OUT_IMAGES:
                held_out = compute_confidences(self._validation.logit_margins, self._scale)
            confidences = cap_confidences(confidences, held_out, in_distribution)
        store_indices = self._unlabeled.store_indices
        return PseudoLabels(store_indices, labels, confidences, self._class_names, in_distribution)

    def _classify(self, features: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """Returns probabilities `[n, classes]`, and whether each image is in distribution `[n]`."""
        logits = self._scale * self.selected.candidate.classifier.compute_logits(features)
        return tf.nn.softmax(logits), self._ood_detector.is_in_distribution(features)


def _estimate_pool_accuracy(selected: SelectedClassifier) -> dict[str, Any]:
    """Returns `own_classes.estimate`: the accuracy on images like the unlabeled ones."""
    result = selected.results[selected.name]
    confidences = compute_confidences(result.logit_margins, result.scale)
    is_correct = result.predictions == result.labels
    accuracy, low, high = estimate_accuracy(confidences, is_correct, selected.pool_confidences)
    return {"accuracy": round(accuracy, 2), "interval": [round(low, 2), round(high, 2)]}
