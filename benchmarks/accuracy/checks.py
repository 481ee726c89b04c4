"""How many flipped labels the suspect list finds, and how many unknown classes are rejected.

    python -m benchmarks.accuracy.checks DATA_ROOT [DATASET ...]

labeling_datasets.py describes DATA_ROOT and the datasets. The default is the four that no constant
was chosen on. The features are those of the default backbone of `own_images`.
"""

import sys
from pathlib import Path

import numpy as np

from benchmarks.accuracy.labeling_datasets import BENCHMARK_DATASETS, load_features
from plml_tf.data.near_duplicates import group_near_duplicates, normalize_rows
from plml_tf.evaluation.out_of_distribution import FALSE_REJECTION_RATE, OODDetector
from plml_tf.evaluation.scoring import compute_confidence_interval
from plml_tf.labeling.suspect_labels import find_label_issues

FLIPPED_FRACTION, SHOTS = 0.1, 5
NUM_FLIP_SEEDS, NUM_CLASS_SPLITS = 5, 20


def sample_per_class(labels, candidates, classes, count, rng):
    """Returns up to `count` indices of each of `classes`, where the mask `candidates` is true."""
    return np.concatenate(
        [rng.permutation(np.flatnonzero(candidates & (labels == c)))[:count] for c in classes]
    )


def measure_suspect_list(features, labels, is_test, labels_per_class, seed):
    """Returns the percentage of the flipped labels among as many of the most suspect ones."""
    rng, classes = np.random.default_rng(seed), np.unique(labels)
    indices = sample_per_class(labels, ~is_test, classes, labels_per_class, rng)
    features, labels = normalize_rows(features[indices]), labels[indices]
    flipped = rng.choice(len(indices), round(FLIPPED_FRACTION * len(indices)), replace=False)
    labels[flipped] = (labels[flipped] + rng.integers(1, len(classes), len(flipped))) % len(classes)
    groups = group_near_duplicates(labels, [features])
    hashes = [row.tobytes() for row in features]
    issues = find_label_issues(features, labels, hashes, indices, classes, groups)
    return 100 * np.isin(issues.ranking[: len(flipped)], flipped).mean()


def measure_detectors(features, labels, is_test, shots, seed):
    """Fits to half of the classes, and scores the test images of all classes.

    Returns:
        `[2, 4]`, in percent. The columns are the cosine to the nearest class mean, then the
        detector without unlabeled images, with those of the known classes, and with those of all
        classes. The first row is how many of the other classes' images are rejected together with
        `FALSE_REJECTION_RATE` of the known classes' images. The second is how many of the known
        classes' images the detector's own threshold rejects.
    """
    rng, num_classes = np.random.default_rng(seed), labels.max() + 1
    classes = rng.permutation(num_classes)[: (num_classes + 1) // 2]
    support = sample_per_class(labels, ~is_test, classes, shots, rng)
    features, is_known = normalize_rows(features), np.isin(labels, classes)
    is_unlabeled = ~is_test & ~np.isin(np.arange(len(labels)), support)
    queries, is_known_query = features[is_test], is_known[is_test]

    def compute_rates(scores, own_threshold):
        threshold = np.quantile(scores[is_known_query], FALSE_REJECTION_RATE)
        detected = np.mean(scores[~is_known_query] < threshold)
        return 100 * detected, 100 * np.mean(scores[is_known_query] < own_threshold)

    means = np.array([features[support[labels[support] == c]].mean(0) for c in classes])
    rates = [compute_rates((queries @ normalize_rows(means).T).max(1), -np.inf)]
    for unlabeled in (None, features[is_unlabeled & is_known], features[is_unlabeled]):
        detector = OODDetector.from_support(features[support], labels[support], unlabeled)
        scores = detector.compute_max_similarity(queries).numpy()
        rates.append(compute_rates(scores, detector.threshold))
    return np.transpose(rates)


def format_mean(values):
    return f"{np.mean(values):.1f} ± {compute_confidence_interval(np.array(values)):.1f}"


def print_row(*cells):
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def main(root, *names):
    datasets = {name: load_features(name, Path(root)) for name in names or BENCHMARK_DATASETS}
    print_row("Labels per class", *datasets)
    for count in (5, 10, 20, None):
        rates = (
            [measure_suspect_list(*dataset, count, seed) for seed in range(NUM_FLIP_SEEDS)]
            for dataset in datasets.values()
        )
        print_row(count or "All", *map(format_mean, rates))
    print()
    gain_names = ["No unlabeled (gain)", "Known classes (gain)", "All classes (gain)"]
    print_row("Dataset", "Cosine", *gain_names, "False rejections")
    for name, dataset in datasets.items():
        rates = [measure_detectors(*dataset, SHOTS, seed) for seed in range(NUM_CLASS_SPLITS)]
        (baseline, *detected), false_rejections = np.transpose(rates, (1, 2, 0))
        gains = [f"{np.mean(rate):.1f} ({format_mean(rate - baseline)})" for rate in detected]
        print_row(name, format_mean(baseline), *gains, format_mean(false_rejections[1]))


if __name__ == "__main__":
    main(*sys.argv[1:])
