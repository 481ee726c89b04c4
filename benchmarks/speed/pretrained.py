"""Times a pretrained backbone from image files to labels, beside three other runtimes.

    python -m benchmarks.speed.pretrained PEER_PYTHON CUB_DIRECTORY WORK_DIRECTORY

PEER_PYTHON has peers/requirements.txt installed. Each runtime is loaded and warmed up in a process
of its own, with its default threads. They then take turns on the same files, and the median of the
rounds is printed. The feature cache is empty at the start of every timing.
"""

import argparse
import itertools
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from PIL import Image

from benchmarks.speed.pretrained_runtimes import BATCH_SIZE, NUM_CLASSES, PEERS
from plml_tf.data.geometry import locate_central_square

_WORKER = Path(__file__).with_name("pretrained_runtimes.py")
_SHOTS = 3


def train_classifier(preset, photo_directory, directory):
    """Writes an `own_images` run to `directory / "run"`, unless it is there."""
    if (directory / "run" / "results.json").exists():
        return
    class_directories = sorted((photo_directory / "train").iterdir())[:NUM_CLASSES]
    rows = [
        f"{path.resolve()},{class_directory.name}"
        for class_directory in class_directories
        for path in sorted(class_directory.iterdir())[:_SHOTS]
    ]
    directory.mkdir(parents=True, exist_ok=True)
    (directory / "labels.csv").write_text("\n".join(["path,label", *rows]))
    command = [sys.executable, "-m", "plml_tf.main", "--config=own_images"]
    command += [f"--config.data.path={directory}/labels.csv", f"--workdir={directory}/run"]
    subprocess.run([*command, f"--config.backbone.name=hf://{preset}"], check=True)


def list_photos(shape, count, photo_directory, work_directory):
    """Returns `count` paths: photos that are not square, or their central squares as JPEG files."""
    paths = []
    for path in sorted(photo_directory.glob("test/*/*.jpg")):
        with Image.open(path) as image:
            if image.width == image.height:
                continue
            if shape == "square" and not (path := work_directory / "square" / path.name).exists():
                top, left, side = locate_central_square(image.height, image.width, min)
                path.parent.mkdir(parents=True, exist_ok=True)
                image.crop((left, top, left + side, top + side)).save(path, quality=90)
        paths.append(str(path))
        if len(paths) == count:
            return paths
    raise ValueError(f"{photo_directory} has fewer than count={count} test photos.")


def create_worker_command(runtime, arguments, model_directory):
    python = arguments.peer_python if runtime in PEERS else sys.executable
    return [python, _WORKER, runtime, arguments.preset, model_directory]


def time_cold_start(runtime, arguments, model_directory, paths):
    """Returns the seconds that a new process takes for the one photo in `paths`."""
    with tempfile.TemporaryDirectory() as directory:
        command, environment = create_worker_command(runtime, arguments, model_directory), None
        if runtime not in PEERS:
            command = [sys.executable, "-m", "plml_tf.predict", f"--query={paths[0]}"]
            command += [f"--model={model_directory}/run/export", f"--output={directory}/out.csv"]
            environment = os.environ | {"XDG_CACHE_HOME": directory}
        start = time.perf_counter()
        subprocess.run(
            command,
            input=json.dumps(paths).encode(),
            stdout=subprocess.DEVNULL,
            env=environment,
            check=True,
        )
        return time.perf_counter() - start


def print_medians(title, time_runtime, arguments):
    rounds = [list(map(time_runtime, arguments.runtimes)) for _ in range(arguments.rounds)]
    medians = map(statistics.median, zip(*rounds, strict=True))
    print(title, *(f"{seconds:.3f}" for seconds in medians), sep="\t", flush=True)


def time_job(worker, paths):
    print(json.dumps(paths), file=worker.stdin, flush=True)
    return float(worker.stdout.readline())


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peer_python")
    parser.add_argument("photo_directory", type=Path)
    parser.add_argument("work_directory", type=Path)
    parser.add_argument("--preset", default="facebook/dinov2-small")
    parser.add_argument("--runtimes", nargs="+", default=["plml_tf", *PEERS])
    parser.add_argument("--shapes", nargs="+", default=["square", "rectangular"])
    parser.add_argument("--counts", nargs="+", type=int, default=[1, 32, 2000])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--cold_start", action="store_true", help="Time new processes instead.")
    return parser.parse_args()


def main():
    arguments = parse_arguments()
    directories = arguments.photo_directory, arguments.work_directory
    model_directory = arguments.work_directory / Path(arguments.preset).name
    train_classifier(arguments.preset, arguments.photo_directory, model_directory)
    print("seconds", *arguments.runtimes, sep="\t", flush=True)
    if arguments.cold_start:
        paths = list_photos("rectangular", 1, *directories)
        print_medians(
            "cold start",
            lambda runtime: time_cold_start(runtime, arguments, model_directory, paths),
            arguments,
        )
        return
    workers = {}
    for runtime in arguments.runtimes:
        command = create_worker_command(runtime, arguments, model_directory)
        workers[runtime] = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
        )
        for count in (1, BATCH_SIZE):
            time_job(workers[runtime], list_photos("square", count, *directories))
    for shape, count in itertools.product(arguments.shapes, arguments.counts):
        paths = list_photos(shape, count, *directories)
        print_medians(
            f"{count} {shape}",
            lambda runtime, paths=paths: time_job(workers[runtime], paths),
            arguments,
        )
    for worker in workers.values():
        worker.communicate()


if __name__ == "__main__":
    main()
