"""Compares a classifier's LiteRT and ONNX files with `predict`, on Oxford-IIIT Pet.

    python -m benchmarks.accuracy.converted_files PETS_DIRECTORY OUTPUT_DIRECTORY BACKBONE [COUNT]

It exports the frozen BACKBONE, fits the kernel ridge head to 5 training photos per breed, and
classifies COUNT test photos per breed at their own size. It prints the figures of docs/export.md.
"""

import collections
import sys
from pathlib import Path

import numpy as np
from PIL import Image

from plml_tf import FewShotClassifier, experiment
from plml_tf.evaluation.intervals import compute_wilson_interval
from plml_tf.evaluation.scoring import compute_confidence_interval
from plml_tf.serving.converted_file import load_runner
from plml_tf.settings.recipes import load_config

SHOTS = 5
# Each int8 file is compared with the first one.
FILE_NAMES = ("float32.onnx", "int8.onnx", "int8.tflite", "float32.tflite")


def sample_photos(root, split, count_per_class):
    """Returns the paths and labels of a random sample of one of the dataset's splits."""
    names_by_label = collections.defaultdict(list)
    for line in (root / "annotations" / f"{split}.txt").read_text().splitlines():
        name = line.split()[0]
        names_by_label[name.rpartition("_")[0]].append(name)
    rng = np.random.default_rng(0)
    paths = [
        root / "images" / f"{name}.jpg"
        for names in names_by_label.values()
        for name in rng.permutation(names)[:count_per_class]
    ]
    return paths, np.repeat(list(names_by_label), count_per_class)


def format_accuracy(is_correct):
    low, high = compute_wilson_interval(int(is_correct.sum()), len(is_correct))
    return f"accuracy {100 * is_correct.mean():.1f} ({low:.1f} to {high:.1f})"


def main(root, output_directory, backbone, count_per_class=14):
    root, output_directory = Path(root), Path(output_directory)
    config = load_config("own_images")
    config.backbone.name = backbone
    experiment.run(config, output_directory / "run")
    classifier = FewShotClassifier(output_directory / "run/export", "kernel_ridge")
    classifier.fit(*sample_photos(root, "trainval", SHOTS))

    paths, labels = sample_photos(root, "test", int(count_per_class))
    expected = classifier.predict(paths)
    print(f"predict: {len(paths)} photos, {format_accuracy(expected == labels)}", flush=True)
    predictions = {}
    for name in FILE_NAMES:
        path = output_directory / name
        classifier.save(path, overwrite=True, quantize=name.startswith("int8"))
        run = load_runner(path.suffix, path.read_bytes())
        images = (np.asarray(Image.open(photo).convert("RGB")) for photo in paths)
        actual = classifier.classes_[[run(image[None]).argmax() for image in images]]
        predictions[name] = actual
        gains = 100.0 * (actual == labels) - 100.0 * (predictions[FILE_NAMES[0]] == labels)
        print(
            f"{name}: {path.stat().st_size / 1e6:.1f} MB, {format_accuracy(actual == labels)}, "
            f"{gains.mean():+.2f} ± {compute_confidence_interval(gains):.2f} from {FILE_NAMES[0]}, "
            f"{100 * np.mean(actual == expected):.1f}% of labels agree with predict",
            flush=True,
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
