"""The accuracy of each `data.views` on centered subjects, and on subjects at the edge of the frame.

    python -m benchmarks.accuracy.views CUB_DIRECTORY PETS_DIRECTORY

CUB_DIRECTORY holds train/ and test/, and PETS_DIRECTORY holds images/BREED_N.jpg. The backbone is
the frozen default of `own_images`. A score is the accuracy of cosine prototypes over all classes,
at 5 shots. The first run embeds about 5,000 views. The weight of the crop was chosen on the classes
at even indices, so only those at odd indices are scored.
"""

import collections
import io
import sys
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from plml_tf.data.array_cache import compute_hash
from plml_tf.data.geometry import CENTER_CROP, FRAME_AND_CROP, FULL_FRAME
from plml_tf.data.sources.source import EncodedImage, Source
from plml_tf.evaluation.scoring import compute_confidence_interval
from plml_tf.experiment.run_inputs import RunInputs
from plml_tf.heads.refined import fit_plain_prototypes
from plml_tf.settings.defaults import LEGACY_RULES
from plml_tf.settings.recipes import load_config

SHOTS, SUPPORT_DRAWS = 5, 200
CANVAS_WIDTH, CANVAS_HEIGHT = CANVAS_SIZE = 640, 360


def list_cub_photos(directory):
    """Returns the first 10 training and 10 test photos of each of 20 species."""
    species = sorted(path.name for path in (directory / "train").iterdir())[1:40:2]
    return [
        [
            p
            for split in ("train", "test")
            for p in sorted((directory / split / name).iterdir())[:10]
        ]
        for name in species
    ]


def list_pet_photos(directory):
    """Returns the first 20 photos of each of 18 breeds."""
    photos = collections.defaultdict(list)
    for path in sorted((directory / "images").glob("*.jpg")):
        photos[path.stem.rpartition("_")[0]].append(path)
    return [paths[:20] for paths in photos.values()][1::2]


def paste_on_canvas(path, position, is_cluttered):
    """Returns a 16:9 PNG file with the photo's central square at `position`.

    `position` is 0 for the left edge, 0.5 for the center and 1 for the right edge. The square is
    two thirds of the canvas's height, so at an edge the central crop holds 42% of it. The canvas
    is gray noise or, if `is_cluttered`, colored blotches with as much contrast as a photo.
    """
    side = CANVAS_HEIGHT * 2 // 3
    rng = np.random.default_rng(list(path.name.encode()))
    low, high, shape = (40, 216, (18, 32)) if is_cluttered else (90, 130, CANVAS_SIZE[::-1])
    canvas = Image.fromarray(rng.integers(low, high, (*shape, 3), np.uint8)).resize(CANVAS_SIZE)
    with Image.open(path) as photo:
        square = ImageOps.fit(photo.convert("RGB"), (side, side))
    canvas.paste(square, (round(position * (CANVAS_WIDTH - side)), (CANVAS_HEIGHT - side) // 2))
    file = io.BytesIO()
    canvas.save(file, "PNG", compress_level=1)
    return file


def open_inputs(views):
    """The central crop is run under the rules of formats 1 and 2, whose default it was."""
    config = load_config("own_images")
    config.data.views = views
    config.data.rules_version = LEGACY_RULES if views == CENTER_CROP else 0
    return RunInputs(config)


def embed_classes(inputs, classes):
    """Returns the features `[classes, images, width]` of a list of files for each class."""
    files = [file for class_files in classes for file in class_files]
    images = [EncodedImage(str(index), 0, file) for index, file in enumerate(files)]
    fingerprint = ascii(
        [file if isinstance(file, str) else compute_hash(file.getvalue()) for file in files]
    )
    store = inputs.open_store(Source(fingerprint, ["all"], len(images), lambda: iter(images)))
    features = inputs.compute_features(np.arange(len(images)), store)[:]
    return features.reshape(len(classes), len(classes[0]), -1)


def score_images(support_features, query_features):
    """Returns each image's accuracy in percent, over the support draws in which it is a query."""
    class_count, image_count, width = query_features.shape
    rng, labels = np.random.default_rng(0), np.arange(class_count, dtype=np.int32)
    scores = []
    for _ in range(SUPPORT_DRAWS):
        is_support = rng.random((class_count, image_count)).argsort(1) < SHOTS
        classifier = fit_plain_prototypes(
            support_features[is_support], labels.repeat(SHOTS), class_count
        )
        predictions = np.argmax(classifier.compute_logits(query_features.reshape(-1, width)), -1)
        is_correct = predictions == labels.repeat(image_count)
        scores.append(np.where(is_support.ravel(), np.nan, 100.0 * is_correct))
    return np.nanmean(scores, 0)


def format_score(scores):
    """The 95% interval is over images, and is paired if `scores` are differences."""
    return f"{scores.mean():.1f} ± {compute_confidence_interval(scores):.1f}"


def compare_on_photos(title, classes, inputs_by_views):
    files = [[str(path) for path in paths] for paths in classes]
    baseline = None
    for views, inputs in inputs_by_views.items():
        features = embed_classes(inputs, files)
        scores = score_images(features, features)
        baseline = scores if baseline is None else baseline
        gain = format_score(scores - baseline)
        print(f"{title}, {views}: {format_score(scores)}; minus {CENTER_CROP}: {gain}", flush=True)


def compare_on_canvases(title, classes, inputs_by_views, is_cluttered):
    centered = [[paste_on_canvas(path, 0.5, is_cluttered) for path in paths] for paths in classes]
    at_edge = [
        [paste_on_canvas(p, index % 2, is_cluttered) for index, p in enumerate(paths)]
        for paths in classes
    ]
    for views, inputs in inputs_by_views.items():
        center_features, edge_features = (embed_classes(inputs, f) for f in (centered, at_edge))
        center = score_images(center_features, center_features)
        edge = score_images(edge_features, edge_features)
        shifted = score_images(center_features, edge_features)
        print(
            f"{title}, {views}: center {format_score(center)}, edge "
            f"{format_score(edge)}, difference {format_score(edge - center)}; edge queries with "
            f"centered support {format_score(shifted)}",
            flush=True,
        )


def main(cub_directory, pets_directory):
    inputs = {views: open_inputs(views) for views in (CENTER_CROP, FRAME_AND_CROP, FULL_FRAME)}
    birds = list_cub_photos(cub_directory)
    compare_on_photos("CUB", birds, inputs)
    bird_subset = [paths[:12] for paths in birds]
    compare_on_canvases("CUB on a plain canvas", bird_subset, inputs, is_cluttered=False)
    compare_on_photos("Pets", list_pet_photos(pets_directory), inputs)
    compare_on_canvases("CUB on a cluttered canvas", bird_subset, inputs, is_cluttered=True)


if __name__ == "__main__":
    main(*(Path(argument).absolute() for argument in sys.argv[1:]))
