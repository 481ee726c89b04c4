"""Kills runs at 20 random times, and compares their outputs with those of an uninterrupted run.

    python -m benchmarks.robustness.kill_points

Each run is killed and restarted until it finishes. The delays count from when TensorFlow has
loaded, and the image cache starts empty, so the kills fall in every stage.
"""

import random
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks.commands import build_training_command

NUM_KILLS = 20
SETTINGS = {
    "checkpoint_every": 5,
    "data.image_size": 16,
    "pretrain.steps": 200,
    "pretrain.batch_size": 8,
    "pretrain.supervised_share": 0.2,
    "meta.steps": 40,
    "eval.episodes": 100,
}


def start_run(directory):
    """Starts or resumes a run, and returns its process after its first log line."""
    settings = SETTINGS | {"data.cache_dir": directory / "cache"}
    command = build_training_command("demo", directory / "run", settings)
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE)
    process.stderr.readline()
    return process


def read_outputs(directory):
    """Returns the bytes of results.json and of every checkpoint array."""
    outputs = {"results": (directory / "run/results.json").read_bytes()}
    for path in (directory / "run/checkpoints").glob("[a-z]*.npz"):
        outputs |= {(path.name, name): array.tobytes() for name, array in np.load(path).items()}
    return outputs


def find_newest_file(directory):
    paths = [path for path in directory.rglob("*") if path.is_file()]
    return max(paths, key=lambda path: path.stat().st_mtime, default=directory)


def main(temp_directory):
    process, start_time = start_run(temp_directory / "reference"), time.perf_counter()
    process.communicate()
    max_delay = (time.perf_counter() - start_time) / 2
    expected_outputs = read_outputs(temp_directory / "reference")
    rng, kill_count = random.Random(0), 0
    while kill_count < NUM_KILLS:
        directory = temp_directory / str(kill_count)
        while not (directory / "run/results.json").exists():
            process = start_run(directory)
            timeout = rng.uniform(0, max_delay) if kill_count < NUM_KILLS else None
            try:
                _, stderr = process.communicate(timeout=timeout)
                assert process.returncode == 0, stderr
            except subprocess.TimeoutExpired:
                process.kill()
                process.communicate()
                kill_count += 1
                newest_path = find_newest_file(directory / "run").relative_to(directory)
                print(f"Kill {kill_count}, after {newest_path}", flush=True)
        assert read_outputs(directory) == expected_outputs, f"The outputs in {directory} differ."
        print("The outputs are bitwise identical.", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temp_directory:
        main(Path(temp_directory))
