"""Measures the gain from unlabeled images with a frozen backbone, on classes not used in tuning.

    python -m benchmarks.accuracy.own_images CIFAR100_DIRECTORY OMNIGLOT_DIRECTORY

It prints the tables of docs/results.md. The first run embeds 4,800 images.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
import tensorflow as tf

from plml_tf.data.benchmarks import BENCHMARKS
from plml_tf.data.datasets import ImageDataset, LabeledDataset
from plml_tf.data.splits import TrainingData
from plml_tf.distribute.strategy import create_device_config
from plml_tf.evaluation.calibration import compute_calibration_error
from plml_tf.evaluation.cross_validation import select_candidate
from plml_tf.evaluation.folds import GroupKFoldSplitter
from plml_tf.evaluation.scoring import compute_confidence_interval
from plml_tf.experiment.candidates import CandidateFitter
from plml_tf.experiment.pipeline import prepare_task
from plml_tf.experiment.stages import StageRunner
from plml_tf.experiment.workdir import Workdir
from plml_tf.heads.refined import fit_plain_prototypes, fit_refined_prototypes
from plml_tf.settings.recipes import load_config
from plml_tf.utils.spreadsheets import write_csv

LABELS_PER_CLASS = 5
OTHER_CLASSES = """bear lion tiger wolf kangaroo porcupine rabbit raccoon skunk squirrel lizard
snake turtle dinosaur lobster spider caterpillar apple orange pear"""


def prepare_recipe(directories, images_per_class, temp_directory, **settings):
    """Returns the task on each directory's first images, and their store indices by class."""
    table = temp_directory / "labels.csv"
    rows = [
        (str(path), str(directory))
        for directory in directories
        for path in sorted(directory.iterdir())[:images_per_class]
    ]
    write_csv(table, ["path", "label"], rows)
    config = load_config("own_images")
    config.update_from_flattened_dict({"data.path": str(table), **settings})
    task = prepare_task(config, temp_directory / "run", create_device_config("auto"))
    return task, task.data.labeled.store_indices.reshape(len(directories), -1)


def evaluate_recipe(context, indices, ways, test_per_class, seed):
    """Returns each candidate's test accuracy, and the exported one's calibrated logit margins."""
    rng, pixels = np.random.default_rng(seed), context.inputs.store.images
    indices = rng.permuted(rng.permutation(indices)[:ways], axis=1)
    labeled, test = (
        LabeledDataset.from_class_indices(pixels, {str(c): part for c, part in enumerate(parts)})
        for parts in (indices[:, :LABELS_PER_CLASS], indices[:, -test_per_class:])
    )
    unlabeled_indices = rng.permutation(indices[:, LABELS_PER_CLASS:-test_per_class].ravel())
    data = TrainingData(labeled, ImageDataset(pixels, unlabeled_indices))
    with tempfile.TemporaryDirectory() as directory:
        context.workdir = Workdir(Path(directory))
        context.stages = StageRunner(context.workdir, context.devices, seed, 0)
        fitter = CandidateFitter(context, data, test)
        folds = GroupKFoldSplitter(labeled, np.arange(len(labeled)), seed).split_folds(len(labeled))
        validation, candidates = fitter.cross_validate(folds), fitter.fit(labeled, "")
    results = {name: candidate.score(test) for name, candidate in candidates.items()}
    selected = select_candidate(validation)
    scores = {name: 100 * result.num_correct / len(test) for name, result in results.items()}
    logit_margins = validation[selected].scale * results[selected].logit_margins
    return scores | {"exported": scores[selected]}, logit_margins


def sample_unlabeled(kind, features, ways, start_index):
    """Returns unlabeled features `[n, width]`, from each class's images after `start_index`."""
    remaining = features[:, start_index:]
    if kind == "long tail":
        counts = remaining.shape[1] * np.geomspace(1, 0.03, ways)
        return np.concatenate(
            [
                class_features[: round(n)]
                for class_features, n in zip(remaining, counts, strict=False)
            ]
        )
    classes = {
        "none": slice(0),
        "balanced": slice(ways),
        "one class": slice(1),
        "two thirds out-of-distribution": slice(3 * ways),
        "only out-of-distribution": slice(ways, 3 * ways),
    }
    return remaining[classes[kind]].reshape(-1, features.shape[-1])


def evaluate_heads(features, ways, shots, kind, tasks):
    """Returns the accuracy of cosine prototypes and of the refined head, as `[2, tasks]`."""
    spec = tf.TensorSpec([None, features.shape[-1]])
    labels = np.arange(ways, dtype=np.int32)

    @tf.function(input_signature=[spec] * 3)
    def predict_classes(support, unlabeled, query):
        task = support, tf.repeat(labels, shots), ways
        return [
            tf.argmax(r.compute_logits(query), -1)
            for r in (fit_plain_prototypes(*task), fit_refined_prototypes(*task, unlabeled))
        ]

    scores = []
    for seed in range(tasks):
        rng = np.random.default_rng(seed)
        shuffled = np.stack([rng.permutation(images) for images in rng.permutation(features)])
        support, query = (
            np.vstack(part) for part in np.split(shuffled[:ways, : shots + 5], [shots], 1)
        )
        query_labels = labels.repeat(5)
        if kind == "queries of one class":
            query, query_labels = shuffled[0, shots:], 0
        unlabeled = (
            query
            if kind.startswith("queries")
            else sample_unlabeled(kind, shuffled, ways, shots + 5)
        )
        scores.append(
            [
                100 * np.mean(predictions == query_labels)
                for predictions in predict_classes(support, unlabeled, query)
            ]
        )
    return np.array(scores).T


def format_accuracy(scores):
    return f"{np.mean(scores):.1f} ± {compute_confidence_interval(np.asarray(scores)):.1f}"


def main(cifar, omniglot):
    names = BENCHMARKS["cifar_fs"].split_class_names[2] + OTHER_CLASSES.split()
    datasets = {
        "CIFAR-100": ([cifar / name for name in names], 100, 30),
        "Omniglot": (sorted((omniglot / "Korean").iterdir()), 20, 5),
    }
    for title, (directories, images_per_class, test_per_class) in datasets.items():
        with tempfile.TemporaryDirectory() as temp_directory:
            task, indices = prepare_recipe(directories, images_per_class, Path(temp_directory))
        features = task.context.inputs.compute_features(indices.ravel())[indices][:, :, 0, 0]
        if title == "CIFAR-100":
            for shots in (1, 5):
                plain, _ = evaluate_heads(features[:20], 5, shots, "none", 600)
                print(f"CIFAR-FS's novel classes, {shots}-shot: {format_accuracy(plain)}")
        for ways, runs in ((40, 4), (5, 12)):
            scores, logit_margins = zip(
                *(
                    evaluate_recipe(task.context, indices, ways, test_per_class, seed)
                    for seed in range(runs)
                ),
                strict=True,
            )
            cells = [f"{name} {format_accuracy([s[name] for s in scores])}" for name in scores[0]]
            baseline, exported = (
                np.mean([s[name] for s in scores]) for name in ("logistic", "exported")
            )
            print(
                f"{title}, {ways} classes, {runs} runs: {', '.join(cells)}; errors removed "
                f"{(exported - baseline) / (100 - baseline):.0%}; calibration error "
                f"{compute_calibration_error(np.concatenate(logit_margins)):.1f}",
                flush=True,
            )
        unlabeled_kinds = [
            "balanced",
            "long tail",
            "one class",
            "two thirds out-of-distribution",
            "only out-of-distribution",
        ]
        for kind in [*unlabeled_kinds, "queries, balanced", "queries of one class"]:
            for ways, shots, tasks in ((5, 1, 200), (5, 5, 200), (40, 5, 10)):
                if ways == 5 or "out-of-distribution" not in kind:
                    plain, refined = evaluate_heads(features, ways, shots, kind, tasks)
                    gain = format_accuracy(refined - plain)
                    print(f"{title}, {kind}, {ways}-way {shots}-shot: {plain.mean():.1f}, {gain}")


if __name__ == "__main__":
    main(*(Path(argument).absolute() for argument in sys.argv[1:]))
