"""Measures `own_images` with the optimizer and self-training of `best`, from scratch and frozen.

    python -m benchmarks.accuracy.own_images_training CIFAR100_DIRECTORY

It prints the accuracy of each of the recipe's models on test images. No class is a novel one.
"""

import dataclasses
import sys
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.accuracy.own_images import OTHER_CLASSES, prepare_recipe
from plml_tf.data.benchmarks import BENCHMARKS
from plml_tf.evaluation.scoring import compute_confidence_interval
from plml_tf.experiment.candidates import TRAINED, CandidateFitter
from plml_tf.heads.head import Task
from plml_tf.heads.mixture import Mixture
from plml_tf.pretrain.self_training import MUON_DEFAULTS

SELF_TRAINING = {"pretrain.method": "self_training"}
MUON = {f"pretrain.{name}": value for name, value in MUON_DEFAULTS.items()}


def evaluate_candidates(directories, images_per_class, test_per_class, settings):
    """Returns each candidate's accuracy. The recipe hides all but `labels_per_class` labels."""
    with tempfile.TemporaryDirectory() as temp_directory:
        training_run, _ = prepare_recipe(
            directories, images_per_class - test_per_class, Path(temp_directory), **settings
        )
        all_labels = settings | {"data.labels_per_class": 0, "pretrain.method": "base"}
        full_run, indices = prepare_recipe(
            directories, images_per_class, Path(temp_directory), **all_labels
        )
        labeled, unlabeled = training_run.data.labeled, training_run.data.unlabeled
        candidates = CandidateFitter(
            training_run.context, training_run.data, training_run.test
        ).fit(labeled, "")
    test = full_run.data.labeled.filter_by_mask(
        np.isin(full_run.data.labeled.store_indices, indices[:, -test_per_class:])
    )
    inputs = (
        full_run.context.inputs.compute_features(test.store_indices)
        if full_run.context.inputs.is_frozen
        else test.pixels
    )
    is_correct = {}
    for name, candidate in candidates.items():
        embedder = dataclasses.replace(candidate.embedder, inputs=inputs)
        is_correct[name] = (
            embedder.embed_dataset(test, candidate.classifier.compute_logits).argmax(1)
            == test.labels
        )
    trained = candidates[TRAINED].embedder
    one_hot = np.eye(len(directories), dtype="f")[labeled.labels]
    parts = (
        trained.embed_dataset(labeled),
        one_hot,
        embedder.embed_dataset(test),
        trained.embed_dataset(unlabeled),
    )
    logits = Mixture("semi_supervised").logits(Task(*(part[None] for part in parts)))
    is_correct["plml with the mixture"] = np.argmax(logits[0], 1) == test.labels
    return {
        name: f"{100 * h.mean():.1f} ± {compute_confidence_interval(100.0 * h):.1f}"
        for name, h in is_correct.items()
    }


def main(cifar):
    validation = [cifar / name for name in BENCHMARKS["cifar_fs"].split_class_names[1]]
    from_scratch = {
        "backbone.name": "conv4",
        "data.labels_per_class": 10,
        "pretrain.method": "base",
    }
    for overrides in ({}, MUON, SELF_TRAINING):
        print(
            "conv4",
            overrides,
            evaluate_candidates(validation, 400, 200, from_scratch | overrides),
            flush=True,
        )
    others = [cifar / name for name in OTHER_CLASSES.split()]
    for overrides in ({}, SELF_TRAINING):
        print(
            "dinov2",
            overrides,
            evaluate_candidates(others, 100, 30, {"data.labels_per_class": 5} | overrides),
        )


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute())
