"""Compares two pretrained backbones' features with those of the publishers' code.

    python -m benchmarks.accuracy.preset_features PEER_PYTHON IMAGE...

It also prints the publishers' values for a test pattern, which tests/models/test_presets.py checks.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image

from plml_tf.data.decoding import decode_views
from plml_tf.data.geometry import ResizeSpec
from plml_tf.data.near_duplicates import normalize_rows
from plml_tf.models.presets import KerasHubBackbone

PRESETS = {"dinov2": "hf://facebook/dinov2-small", "resnet18": "hf://timm/resnet18.a1_in1k"}


def compute_publisher_features(peer_python, images):
    """Returns `[2, images, width]` by preset: without, then with, the publisher's crop."""
    with tempfile.TemporaryDirectory() as directory:
        paths = [f"{directory}/{index}.png" for index in range(len(images))]
        for image, path in zip(images, paths, strict=True):
            Image.fromarray(image).save(path)
        command = [peer_python, "-m", "benchmarks.accuracy.publisher_features"]
        subprocess.run([*command, f"{directory}/features.npz", *paths], check=True)
        return dict(np.load(f"{directory}/features.npz"))


def main(peer_python, *paths):
    rows, columns = np.mgrid[:224, :224]
    test_pattern = np.dstack([rows, columns, 255 * ((rows // 28 + columns // 56) % 2)])
    photos = [decode_views(Path(path), ResizeSpec(224, "bicubic")) for path in paths]
    images = np.stack([test_pattern.astype(np.uint8), *photos])
    reference = compute_publisher_features(peer_python, images)
    for name, preset in PRESETS.items():
        actual = normalize_rows(KerasHubBackbone(preset, 224).embed(images).numpy())
        for title, expected in zip(("same pixels", "their crop"), reference[name], strict=True):
            cosines = (actual * normalize_rows(expected)).sum(1)[1:]
            print(f"{name}, {title}: mean cosine {cosines.mean():.5f}, minimum {cosines.min():.5f}")
        print(f"{name}, test pattern:", reference[name][0, 0].reshape(8, -1).sum(1).round(2))


if __name__ == "__main__":
    main(*sys.argv[1:])
