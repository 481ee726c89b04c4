"""Times `suggest` on 100,000 files whose features are cached.

    python -m benchmarks.speed.suggest prepare DIRECTORY
    python -m benchmarks.speed.suggest measure DIRECTORY

Embedding that many photos takes hours, so `prepare` fills a cache of its own, in DIRECTORY, with
synthetic features of 100 classes. `measure` runs the real command on it, with 500 labels.
"""

import io
import itertools
import os
import resource
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

import huggingface_hub.constants
import numpy as np
from PIL import Image

from plml_tf.embedding import feature_cache
from plml_tf.utils.spreadsheets import write_csv

NUM_IMAGES, NUM_CLASSES, NUM_LABELS = 100_000, 100, 500


def write_files(directory):
    """Writes JPEG files that differ in their trailing bytes, and returns their paths."""
    encoded, paths = io.BytesIO(), [directory / f"{index}.jpg" for index in range(NUM_IMAGES)]
    Image.new("RGB", (500, 375), "teal").save(encoded, "JPEG")
    directory.mkdir(parents=True)
    for path in paths:
        path.write_bytes(encoded.getvalue() + path.stem.encode())
    return paths


def decode_indices(images, *_):
    """Replaces `decode_batches`. An image's only pixel holds the index in its file name."""
    for batch in itertools.batched(images, 8192, strict=False):
        indices = np.array([int(Path(image.file).stem) for image in batch], "<u4")
        yield batch, indices.view(np.uint8).reshape(-1, 1, 1, 4)[..., :3].copy()


def prepare_cache(directory):
    from plml_tf.embedding.frozen_backbone import FrozenBackbone
    from plml_tf.serving.image_features import embed_images
    from plml_tf.serving.inputs import list_images

    rng, create_encoder = np.random.default_rng(0), FrozenBackbone.create_encoder

    def create_synthetic_encoder(backbone):
        centers = rng.normal(size=(NUM_CLASSES, backbone.width))

        def embed_views(views):
            labels = views[:, 0, 0] @ [1, 2**8, 2**16] % NUM_CLASSES
            return np.float32(centers[labels] + rng.normal(size=(len(views), backbone.width)))

        return create_encoder(backbone)._replace(embed=embed_views)

    paths = write_files(directory / "images")
    rows = [(str(path), f"class{int(path.stem) % NUM_CLASSES}") for path in paths[:NUM_LABELS]]
    write_csv(directory / "labels.csv", ["path", "label"], rows)
    with (
        mock.patch.multiple(feature_cache, decode_batches=decode_indices, _IMAGES_PER_WRITE=8192),
        mock.patch.object(FrozenBackbone, "create_encoder", create_synthetic_encoder),
    ):
        embed_images(list_images(paths, "images"), None, None)


def measure_command(directory):
    flags = ["--count=100", f"--unlabeled={directory}/images", f"--labeled={directory}/labels.csv"]
    start_time = time.perf_counter()
    command = [sys.executable, "-m", "plml_tf.suggest", *flags, f"--output={directory}/next.csv"]
    subprocess.run(command, check=True)
    peak_kibibytes = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss
    print(f"{time.perf_counter() - start_time:.1f} s, {peak_kibibytes * 1024 / 1e9:.2f} GB")


if __name__ == "__main__":
    benchmark_directory = Path(sys.argv[2]).absolute()
    # The synthetic features must never reach the user's cache. The model's cache stays shared.
    os.environ.setdefault("HF_HOME", huggingface_hub.constants.HF_HOME)
    os.environ["XDG_CACHE_HOME"] = str(benchmark_directory / "cache")
    {"prepare": prepare_cache, "measure": measure_command}[sys.argv[1]](benchmark_directory)
