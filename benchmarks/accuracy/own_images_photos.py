"""Checks the figures that `own_images` reports against `predict`'s accuracy on test photos.

    python -m benchmarks.accuracy.own_images_photos cub CUB_DIRECTORY OUTPUT_DIRECTORY
    python -m benchmarks.accuracy.own_images_photos trashnet TRASHNET_DIRECTORY OUTPUT_DIRECTORY

It copies a subset of the photos, runs the README's two commands on it, and prints the figures of
docs/own_images.md.
"""

import csv
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np

from plml_tf.evaluation.intervals import compute_wilson_interval
from plml_tf.utils import files


def select_cub_photos(root):
    """Yields (destination, photos) for the first 20 species, in the dataset's own splits."""
    for directory in sorted((root / "train").iterdir())[:20]:
        photos = sorted(directory.iterdir())
        yield f"labeled/train/{directory.name}", photos[:10]
        yield (
            f"labeled/test/{directory.name}",
            sorted((root / "test" / directory.name).iterdir())[:10],
        )
        yield f"unlabeled/{directory.name}", photos[10:20]


def select_trashnet_photos(root):
    """Yields (destination, photos) for a random sample of each class."""
    rng = np.random.default_rng(0)
    for directory in sorted(path for path in root.iterdir() if path.is_dir()):
        photos = rng.permutation(sorted(directory.glob("*.jpg")))
        yield f"labeled/{directory.name}", photos[:20]
        yield f"unlabeled/{directory.name}", photos[20:60]
        yield f"test/{directory.name}", photos[60:110]


def summarize_predictions(path):
    """Returns the accuracy and mean confidence of a CSV whose paths are in class directories."""
    with path.open(newline="", encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    num_correct = sum(row["label"] == Path(row["path"]).parent.name for row in rows)
    low, high = compute_wilson_interval(num_correct, len(rows))
    confidence = np.mean([float(row["confidence"]) for row in rows])
    return (
        f"{len(rows)} photos, accuracy {100 * num_correct / len(rows):.1f} "
        f"({low:.1f} to {high:.1f}), mean confidence {100 * confidence:.1f}"
    )


def main(dataset, root, output_directory):
    select_photos, test_directory = {
        "cub": (select_cub_photos, "labeled/test"),
        "trashnet": (select_trashnet_photos, "test"),
    }[dataset]
    for destination, photos in select_photos(root):
        (output_directory / destination).mkdir(parents=True, exist_ok=True)
        for photo in photos:
            shutil.copy(photo, output_directory / destination)
    for command in (
        "plml_tf.main --config=own_images --config.data.path=labeled "
        "--config.data.unlabeled_path=unlabeled --workdir=run",
        f"plml_tf.predict --model=run/export --query={test_directory} --output=labels.csv",
    ):
        subprocess.run([sys.executable, "-m", *command.split()], cwd=output_directory, check=True)
    print(files.read_json(output_directory / "run/results.json")["own_classes"])
    for name in ("labels.csv", "run/pseudo_labels.csv"):
        print(f"{name}: {summarize_predictions(output_directory / name)}")


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]), Path(sys.argv[3]))
