"""Times the steps that `lower.py jobs` wrote beside PyTorch's, on one GPU, and prints a table.

    python -m benchmarks.gpu.compare_peers DIRECTORY [PATTERN] [SIDES]

SIDES defaults to ours,tuned,shipped. It needs JAX and the peers. The jobs of one network compile
at the same time, each side in its own process, and are then timed one at a time.
"""

import itertools
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np


def start_side(side, path, temp_directory):
    return subprocess.Popen(
        [sys.executable, "-m", "benchmarks.gpu.time_job", side, path, temp_directory],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        # Preallocation would leave no GPU memory for the other processes.
        env=os.environ | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"},
        process_group=0,
    )


def read_report(process):
    """Returns the next line of JSON, or None if the process has failed."""
    return next((json.loads(line) for line in process.stdout if line.startswith("{")), None)


def time_jobs(paths, sides, temp_directory):
    """Returns each side's report by (path, side). The float32 jobs only check our gradient."""
    processes = {
        (path, side): start_side(side, path, temp_directory)
        for side, path in itertools.product(sides, paths)
        if side == "ours" or "float32" not in path.name
    }
    ready = {key: process for key, process in processes.items() if read_report(process) is not None}
    reports = {}
    for (path, side), process in ready.items():
        print(file=process.stdin, flush=True)
        reports[path, side] = read_report(process) or {}
        process.wait()
        print(path.stem, side, reports[path, side], flush=True)
    return reports


def print_table(paths, reports):
    columns = ["Job", "Ours, ms", "As shipped", "Times faster", "Tuned", "Times faster"]
    print("\n|", " | ".join(columns), "|\n" + "|---" * len(columns) + "|")
    for path in paths:
        ours, shipped, tuned = (
            reports.get((path, side), {}).get("milliseconds", np.nan)
            for side in ("ours", "shipped", "tuned")
        )
        figures = (ours, shipped, shipped / ours, tuned, tuned / ours)
        print("|", " | ".join([path.stem, *(f"{figure:.2f}" for figure in figures)]), "|")


def main(directory, pattern="*", sides="ours,tuned,shipped"):
    subprocess.run(["nvidia-smi", "--list-gpus"], check=True)
    paths, reports = sorted(Path(directory).glob(pattern)), {}
    with tempfile.TemporaryDirectory() as temp_directory:
        # The images of the peers' loaders: miniImageNet's shape, from the photos in a job's file.
        photos = np.load(next(path for path in paths if "-84-" in path.name))["value/images"]
        np.save(Path(temp_directory, "base84"), np.resize(photos, (64, 500, 84, 84, 3)))
        for _, group in itertools.groupby(paths, lambda path: path.name.split("-")[0]):
            reports |= time_jobs(list(group), sides.split(","), temp_directory)
    print_table(paths, reports)


if __name__ == "__main__":
    main(*sys.argv[1:])
