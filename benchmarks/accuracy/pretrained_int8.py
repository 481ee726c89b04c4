"""Compares DINOv2 in int8 with float32, on the same photos and the same support sets.

    python -m benchmarks.accuracy.pretrained_int8 DATA_DIRECTORY

Each draw takes 5 photos of every class as support, and classifies the others by the nearest mean.
An interval is over the photos, each of which contributes its mean over the draws.
"""

import sys
from pathlib import Path

import plml_tf  # noqa: F401  It sets variables that TensorFlow reads on import.

# isort: split
import numpy as np
from sklearn.preprocessing import normalize

from benchmarks.accuracy.labeling_datasets import BENCHMARK_DATASETS
from plml_tf.data.datasets import group_indices_by_class
from plml_tf.data.geometry import FRAME_AND_CROP, ResizeSpec
from plml_tf.embedding.frozen_backbone import ONNX, TENSORFLOW, FrozenBackbone
from plml_tf.models.presets import DEFAULT_INPUT_SIZE, RESIZE_METHOD, KerasHubBackbone
from plml_tf.serving.embedding import FeatureReader, encode_all
from plml_tf.serving.inputs import list_images

_SHOTS, _DRAWS = 5, 1000
_RESIZE_SPEC = ResizeSpec(DEFAULT_INPUT_SIZE, RESIZE_METHOD, FRAME_AND_CROP)


def embed_photos(paths, preset, runtime):
    """Returns L2-normalized features `[n, width]`."""
    encoder = FrozenBackbone.from_preset(preset, DEFAULT_INPUT_SIZE, runtime).create_encoder()
    batches = FeatureReader(encoder)(list_images(paths, "photos"), _RESIZE_SPEC, None, runtime)
    return encode_all(batches, lambda features: normalize(features[:, 0, 0])).features


def predict_draws(support_features, query_features, labels):
    """Returns predictions `[draws, n]`, which are masked for each draw's support photos."""
    rng, predictions = np.random.default_rng(0), np.ma.masked_all((_DRAWS, len(labels)), int)
    class_indices = group_indices_by_class(labels, labels.max() + 1)
    for draw in range(_DRAWS):
        support = np.array([rng.choice(indices, _SHOTS, False) for indices in class_indices])
        prototypes = normalize(support_features[support].mean(1))
        predictions[draw] = (query_features @ prototypes.T).argmax(1)
        predictions[draw, support] = np.ma.masked
    return predictions


def format_percentage(outcomes):
    """Returns the mean of `outcomes` `[draws, n]` in percent, with its 95% interval."""
    means = 100 * outcomes.mean(0)
    return f"{means.mean():.2f} ± {1.96 * means.std(ddof=1) / np.sqrt(len(means)):.2f}"


def main(root):
    preset = KerasHubBackbone("hf://facebook/dinov2-small", DEFAULT_INPUT_SIZE)
    for name in ("CUB", "Pets"):
        paths, class_names = zip(*BENCHMARK_DATASETS[name](Path(root)).test, strict=True)
        labels = np.unique_inverse(class_names).inverse_indices
        float32, int8 = (embed_photos(paths, preset, runtime) for runtime in (TENSORFLOW, ONNX))
        by_float32, by_int8, by_saved_model = (
            predict_draws(support, query, labels)
            for support, query in ((float32, float32), (int8, int8), (int8, float32))
        )
        cosines = (float32 * int8).sum(1)
        print(f"{name}: {len(paths)} photos, cosine {cosines.mean():.4f}, min {cosines.min():.4f}")
        for title, outcomes in {
            "float32": by_float32 == labels,
            "int8": by_int8 == labels,
            "difference": 1.0 * (by_int8 == labels) - (by_float32 == labels),
            "same label from the SavedModel": by_saved_model == by_int8,
        }.items():
            print(f"  {title}: {format_percentage(outcomes)}", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
