"""Measures how many labels `suggest` and the head of `own_images` save, on four sets of photos.

    python -m benchmarks.accuracy.labeling DATA_DIRECTORY OUTPUT_DIRECTORY [DATASET ...]

It prints the tables of docs/labeling.md, and writes learning_curves.svg. Each seed divides a set's
photos anew into a pool and test photos. A finished trial is kept in OUTPUT_DIRECTORY, so delete
that after a change to the code.
"""

import itertools
import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np
from matplotlib.figure import Figure

from benchmarks.accuracy.candidate_selection import select_and_fit
from benchmarks.accuracy.labeling_datasets import BENCHMARK_DATASETS, load_features
from plml_tf.evaluation.scoring import compute_confidence_interval
from plml_tf.heads.kernel_ridge import fit_kernel_ridge
from plml_tf.heads.logistic import fit_logistic_regression
from plml_tf.labeling.selection import select_images
from plml_tf.utils import files

NUM_SEEDS = 5
ROUNDS = range(1, 6)
REPORTED_ROUNDS = (3, 5)
BASELINE_SHOTS = (1, 2, 5, 10, 20)


class Trial(NamedTuple):
    """One division of a dataset's features into a pool and test photos."""

    pool: np.ndarray
    pool_labels: np.ndarray
    test: np.ndarray
    test_labels: np.ndarray

    @property
    def num_classes(self):
        return int(self.pool_labels.max()) + 1

    def reveal_labels(self, indices):
        """Returns the arguments of a head's fit function when only `indices` have labels."""
        unlabeled = np.delete(self.pool, indices, axis=0)
        return self.pool[indices], self.pool_labels[indices], self.num_classes, unlabeled

    def compute_accuracy(self, classifier):
        predictions = np.argmax(classifier.compute_logits(self.test), axis=1)
        return 100 * float(np.mean(predictions == self.test_labels))


def create_trial(features, labels, is_test, rng):
    """Shuffles the test flags within each class, which keeps the dataset's class sizes."""
    is_test = is_test.copy()
    for label in np.unique(labels):
        is_test[labels == label] = rng.permutation(is_test[labels == label])
    return Trial(features[~is_test], labels[~is_test], features[is_test], labels[is_test])


def suggest_in_rounds(trial):
    """Returns the pool indices that `suggest` selects, as many per round as there are classes."""
    indices = np.zeros(0, int)
    for _ in ROUNDS:
        support, labels, count, unlabeled = trial.reveal_labels(indices)
        selection = select_images(unlabeled, count, support, labels)
        remaining = np.delete(np.arange(len(trial.pool)), indices)
        indices = np.hstack([indices, remaining[selection.indices]])
    return indices


def run_trial(trial, rng, seed):
    """Returns figures in percent, by "METHOD/LABELS_PER_CLASS"."""
    order, figures = rng.permutation(len(trial.pool)), {}

    def sample_per_class(shots):
        labels = trial.pool_labels[order]
        return np.hstack([order[labels == label][:shots] for label in range(trial.num_classes)])

    def score_export(name, indices):
        *task, unlabeled = trial.reveal_labels(indices)
        head, classifier, _, estimate = select_and_fit(*task, rng.permutation(unlabeled), seed)
        figures[f"export {name}"] = trial.compute_accuracy(classifier)
        figures[f"reported {name}"], figures[f"head {name}"] = list(estimate), head

    for shots in BASELINE_SHOTS:
        classifier = fit_logistic_regression(*trial.reveal_labels(sample_per_class(shots))[:3])
        figures[f"logistic/{shots}"] = trial.compute_accuracy(classifier)
    suggested = suggest_in_rounds(trial)
    for name, indices in {"suggested": suggested, "random": order}.items():
        for shots in ROUNDS:
            task = trial.reveal_labels(indices[: shots * trial.num_classes])
            figures[f"{name}/{shots}"] = trial.compute_accuracy(fit_kernel_ridge(*task))
    for shots in REPORTED_ROUNDS:
        score_export(f"suggested/{shots}", suggested[: shots * trial.num_classes])
    score_export("per_class/5", sample_per_class(5))
    return figures


def run_dataset(name, data_directory, output_directory):
    """Returns each figure's values `[seeds, ...]`."""
    paths = [output_directory / f"{name}-{seed}.json" for seed in range(NUM_SEEDS)]
    dataset = None
    for seed, path in enumerate(paths):
        if not path.exists():
            dataset, rng = (
                dataset or load_features(name, data_directory),
                np.random.default_rng(seed),
            )
            files.write_json(path, run_trial(create_trial(*dataset, rng), rng, seed))
    trials = list(map(files.read_json, paths))
    return {key: np.array([trial[key] for trial in trials]) for key in trials[0]}


def print_table(results):
    """Prints a column per dataset, and their mean."""
    rows = {
        "Logistic regression, 20 random per class": lambda r: r["logistic/20"],
        "Export, 5 per class, suggested": lambda r: r["export suggested/5"],
        "Suggested minus logistic regression with 20": (
            lambda r: r["export suggested/5"] - r["logistic/20"]
        ),
        "Suggested minus as many at random, kernel head": lambda r: (
            r["suggested/5"] - r["random/5"]
        ),
        "Logistic regression, 5 random per class": lambda r: r["logistic/5"],
        "Export, the same labels": lambda r: r["export per_class/5"],
        "Export minus logistic regression": lambda r: r["export per_class/5"] - r["logistic/5"],
    }
    for name in [*(f"suggested/{shots}" for shots in REPORTED_ROUNDS), "per_class/5"]:
        rows[f"Reported minus test accuracy, {name}"] = lambda r, name=name: (
            r[f"reported {name}"][:, 0] - r[f"export {name}"]
        )
    print("| |", " | ".join(results), "| Mean |")
    for title, get_values in rows.items():
        columns = [get_values(result) for result in results.values()]
        columns.append(np.mean(columns, axis=0))
        cells = [
            f"{values.mean():.1f} ± {compute_confidence_interval(values):.1f}" for values in columns
        ]
        print(f"| {title} |", " | ".join(cells), "|")


def print_export_summary(results):
    """Prints which heads were exported, and how often the reported interval covers the truth."""
    names = [key.removeprefix("head ") for key in next(iter(results.values())) if "head " in key]
    heads, is_covered = [], []
    for result, name in itertools.product(results.values(), names):
        (_, low, high), accuracy = result[f"reported {name}"].T, result[f"export {name}"]
        heads += result[f"head {name}"].tolist()
        is_covered += ((low <= accuracy) & (accuracy <= high)).tolist()
    print("Exported heads:", {head: heads.count(head) for head in sorted(set(heads))})
    print(f"The interval covers the test accuracy in {sum(is_covered)} of {len(is_covered)} runs.")


def plot_learning_curves(results, path):
    figure = Figure(figsize=(2.8 * len(results), 3.2), layout="constrained")
    curves = {
        "suggested": ("Kernel head, suggested labels", ROUNDS),
        "random": ("Kernel head, random labels", ROUNDS),
        "logistic": ("Logistic regression, random labels per class", BASELINE_SHOTS),
    }
    all_axes = figure.subplots(1, len(results), squeeze=False)[0]
    for axes, (dataset, result) in zip(all_axes, results.items(), strict=True):
        for name, (label, shots) in curves.items():
            values = np.stack([result[f"{name}/{count}"] for count in shots], axis=1)
            means, half_widths = values.mean(0), list(map(compute_confidence_interval, values.T))
            axes.plot(shots, means, marker="o", markersize=3, label=label)
            axes.fill_between(shots, means - half_widths, means + half_widths, alpha=0.15)
        axes.axhline(result["logistic/20"].mean(), color="gray", linestyle=":", linewidth=1)
        axes.set(title=dataset, xlabel="Labels per class", xscale="log")
        axes.set_xticks(BASELINE_SHOTS, map(str, BASELINE_SHOTS))
        axes.minorticks_off()
    all_axes[0].set_ylabel("Test accuracy (%)")
    figure.legend(*all_axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=3)
    figure.savefig(path, metadata={"Date": None})


def main(data_directory, output_directory, names):
    output_directory.mkdir(parents=True, exist_ok=True)
    results = {name: run_dataset(name, data_directory, output_directory) for name in names}
    print_table(results)
    print_export_summary(results)
    plot_learning_curves(results, output_directory / "learning_curves.svg")


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]), sys.argv[3:] or BENCHMARK_DATASETS)
