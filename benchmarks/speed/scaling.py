"""Measures time and memory as a job grows, and on a store the size of tieredImageNet.

    python -m benchmarks.speed.scaling growth TEMP_DIRECTORY
    python -m benchmarks.speed.scaling tiered TEMP_DIRECTORY    # Needs 20 GB there.

The images are noise around one color per class. Memory is the peak anonymous resident memory
(RssAnon on Linux), which excludes mapped files because the system can evict their pages.
"""

import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks.commands import build_training_command

SHORT_RUN = {"pretrain.steps": 50, "meta.steps": 20, "validate_every": 0, "eval.dirichlet": 0}
SMALL_RUN = SHORT_RUN | {"data.image_size": 16, "data.test_per_class": 10, "eval.unlabeled": 0}


def write_dataset(directory, class_counts, images_per_class):
    """Writes 8x8 images. `class_counts` has one entry for each of train, val and test."""
    rng = np.random.default_rng(0)
    for split, class_count in zip(("train", "val", "test"), class_counts, strict=True):
        for class_index in range(class_count):
            class_directory = directory / split / f"{split}{class_index}"
            class_directory.mkdir(parents=True)
            images = rng.uniform(0, 200, 3) + rng.uniform(0, 55, (images_per_class, 8, 8, 3))
            for index, image in enumerate(images.astype(np.uint8)):
                (class_directory / f"{index}.ppm").write_bytes(b"P6 8 8 255 " + image.tobytes())


def read_anonymous_kilobytes(pid):
    match = re.search(r"RssAnon:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())
    return int(match[1]) if match else 0


def measure_run(title, temp_root, class_counts, images_per_class, settings, recipe="plml:quick"):
    """Prints a table row with the duration and peak memory of one run."""
    with tempfile.TemporaryDirectory(dir=temp_root) as directory:
        write_dataset(Path(directory, "images"), class_counts, images_per_class)
        paths = {"data.path": f"{directory}/images", "data.cache_dir": f"{directory}/cache"}
        command = build_training_command(recipe, f"{directory}/run", settings | paths)
        start_time, peak_kilobytes = time.perf_counter(), 0
        with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
            while process.poll() is None:
                peak_kilobytes = max(peak_kilobytes, read_anonymous_kilobytes(process.pid))
                time.sleep(0.05)
        assert process.returncode == 0
        seconds = time.perf_counter() - start_time
        print(f"| {title} | {seconds:.0f} | {peak_kilobytes / 2**20:.2f} |", flush=True)


def measure_growth(temp_root):
    class_counts = (20, 5, 5)
    for title, counts, images_per_class, overrides in (
        ("30 classes of 200 images, 1,000 episodes of 75 queries", class_counts, 200, {}),
        ("10 times the images", class_counts, 2000, {}),
        ("10 times the classes", (200, 50, 50), 200, {}),
        ("10 times the episodes", class_counts, 200, {"eval.episodes": 10_000}),
        ("10 times the queries", class_counts, 200, {"eval.queries": 150}),
    ):
        measure_run(title, temp_root, counts, images_per_class, SMALL_RUN | overrides)
    for episode_count in (1000, 10_000):
        settings = {"data.image_size": 16, "meta.steps": 2, "meta.method": "maml"}
        settings |= {"eval.dirichlet": 0, "eval.episodes": episode_count, "eval.queries": 3}
        title = f"`maml`, {episode_count:,} episodes"
        measure_run(title, temp_root, class_counts, 200, settings, "gp_maml:quick")


def measure_tiered_size(temp_root):
    settings = SHORT_RUN | {"data.image_size": 84, "data.test_per_class": 20, "eval.episodes": 200}
    measure_run("608 classes, 780,064 images of 84 px", temp_root, (351, 97, 160), 1283, settings)


if __name__ == "__main__":
    print("| Job | Seconds | GB |\n|---|---|---|")
    {"growth": measure_growth, "tiered": measure_tiered_size}[sys.argv[1]](sys.argv[2])
