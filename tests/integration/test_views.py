"""`data.views` and `data.intensity_range` in whole runs, from the store to `predict`."""

import logging

import numpy as np
import pytest
import tensorflow as tf

from plml_tf import experiment
from plml_tf.data import reading
from plml_tf.data.geometry import FRAME_AND_CROP, ResizeSpec
from plml_tf.data.sources.reader import open_source
from plml_tf.data.store import open_store
from plml_tf.embedding.feature_cache import FeatureCache
from plml_tf.embedding.frozen_backbone import FrozenBackbone
from plml_tf.embedding.views import average_views
from plml_tf.errors import UserError
from plml_tf.experiment.run_inputs import RunInputs
from plml_tf.experiment.workdir import Workdir
from plml_tf.serving.classifier import FewShotClassifier
from plml_tf.settings.recipes import load_config
from plml_tf.utils import files, hardware
from tests.image_files import build_image_files, encode_image
from tests.support import create_own_images_config, create_tiny_config, write_images

LABELS = np.arange(3).repeat(4)


def draw_edge_images(seed):
    """Returns 12-bit images `[12, 16, 64]` whose class shows only in the 12 leftmost columns."""
    images = np.random.default_rng(seed).integers(1900, 2200, (len(LABELS), 16, 64), np.uint16)
    for image, label in zip(images, LABELS, strict=True):
        image[:, :12] = (0, 4095, 4095 * (np.arange(16)[:, None] // 4 % 2))[label]
    return images


@pytest.fixture(scope="module")
def edge_run(tiny_preset, tmp_path_factory):
    """Returns the config, the export and the query files of a run on `draw_edge_images`."""
    root = tmp_path_factory.mktemp("edge")
    for label in range(3):
        write_images(root / f"images/{label}", draw_edge_images(0)[label == LABELS])
    config = create_own_images_config(
        tiny_preset, root / "images", validate_every=0, meta__method="none"
    )
    experiment.run(config, root / "run")
    return config, root / "run/export", write_images(root / "queries", draw_edge_images(1))


@pytest.fixture(scope="module")
def model(edge_run):
    return tf.saved_model.load(str(edge_run[1]))


def draw_8_bit_edge_images(seed):
    return np.uint8(np.rint(draw_edge_images(seed) / 4095 * 255))[..., None].repeat(3, -1)


def test_default_run_classifies_12_bit_subjects_at_the_edge_by_every_route(edge_run, model):
    _, export, paths = edge_run
    expected = FewShotClassifier.load(export).predict_proba(paths)
    assert expected.argmax(1).tolist() == LABELS.tolist()
    signatures = model.signatures
    from_bytes = signatures["classify_bytes"](image_bytes=[path.read_bytes() for path in paths])
    for outputs in (from_bytes, signatures["classify"](images=draw_8_bit_edge_images(1))):
        np.testing.assert_allclose(np.log(outputs["probabilities"]), np.log(expected), atol=2e-3)
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"image_bytes\[1\].*damaged"):
        signatures["classify_bytes"](image_bytes=[paths[0].read_bytes(), b"\xff\xd8\xff"])


def test_export_embeds_as_the_store_does(edge_run, model):
    inputs = RunInputs(edge_run[0].copy_and_resolve_references())
    actual = model.signatures["embed"](images=draw_8_bit_edge_images(0))["embeddings"]
    expected = inputs.compute_features(np.arange(len(LABELS)))[:][:, 0, 0]
    np.testing.assert_allclose(actual, expected, atol=1e-3 * expected.max())
    frames_only = inputs.preset.embed(inputs.store.images[:])
    assert abs(frames_only - expected).numpy().max() > 0.02 * expected.max()


def test_saved_classifier_keeps_the_range_of_a_support_set_of_another_scale(edge_run, tmp_path):
    _, export, paths = edge_run
    rescaled_paths = write_images(tmp_path / "images", draw_edge_images(1) // 8 + 30000)
    classifier = FewShotClassifier.load(export)
    expected = classifier.fit(paths, LABELS).predict_proba(paths)
    classifier.fit(rescaled_paths, LABELS).save(tmp_path / "saved")
    actual = FewShotClassifier.load(tmp_path / "saved").predict_proba(rescaled_paths)
    np.testing.assert_allclose(np.log(actual), np.log(expected), atol=0.1)


def test_average_views_discounts_a_crop_that_disagrees_with_the_frame():
    frames = np.float32([[2, 0]] * 5)
    crops = np.float32([[2, 0], [4, 0], [2, 2], [0, 2], [-2, 1]])
    expected = [[2, 0], [3, 0], [2, 0.4], [2, 0], [2, 0]]  # At 45 degrees the weight is 1 / 4.
    np.testing.assert_allclose(average_views(frames, crops), expected, atol=1e-6)


class CountingBackbone:
    def __init__(self):
        self.image_count = tf.Variable(0)

    def embed(self, images):
        self.image_count.assign_add(tf.shape(images)[0])
        return tf.reduce_mean(tf.cast(images, tf.float32), [1, 2])


def test_second_view_is_stored_and_embedded_only_for_non_square_images(tmp_path):
    rng = np.random.default_rng(0)
    for name, widths in {"a": (20, 40, 20), "b": (20, 10)}.items():
        write_images(
            tmp_path / f"images/{name}",
            [rng.integers(0, 256, (20, w, 3), np.uint8) for w in widths],
        )
    source = open_source(str(tmp_path / "images"))
    store = open_store(source, ResizeSpec(16, views=FRAME_AND_CROP), tmp_path / "cache")
    (pixel_file,) = tmp_path.glob("cache/pixels-*/values.bin")
    assert pixel_file.stat().st_size == 7 * 16 * 16 * 3
    assert store.aspect_ratios.tolist() == [1, 2, 1, 1, 0.5]

    views, backbone = np.concatenate([store.images[:], store.crops[:]], -1), CountingBackbone()
    expected = average_views(*np.split(views.mean((1, 2), np.float32), 2, -1))
    frozen = FrozenBackbone(backbone.embed, "counting", width=3)
    for _ in range(2):
        cache = FeatureCache(frozen.create_encoder(), tmp_path / "cache")
        stored = cache.extract_from_store(store, np.arange(5))
        np.testing.assert_allclose(stored[:][:, 0, 0], expected, atol=1e-3)
        assert backbone.image_count == 7
    np.testing.assert_allclose(frozen.embed_views(tf.constant(views))[:, 0, 0], expected, atol=1e-3)
    assert backbone.image_count == 14


@pytest.mark.parametrize(
    ("recipe", "is_pretrained", "finetune", "expected"),
    [
        ("plml", False, False, "full_frame"),
        ("plml", True, False, "frame_and_crop"),
        ("plml", True, True, "full_frame"),
        ("own_images", False, False, "full_frame"),
        ("own_images", True, True, "frame_and_crop"),
        ("plml:cub", False, False, "center_crop"),
        ("plml:cub", True, False, "center_crop"),
    ],
)
def test_default_views_crop_only_benchmarks(tiny_preset, recipe, is_pretrained, finetune, expected):
    config = load_config(recipe)
    config.data.path, config.data.image_size, config.backbone.input_size = "", 16, 16
    config.backbone.name, config.backbone.finetune = (
        tiny_preset if is_pretrained else "conv4",
        finetune,
    )
    preprocessor = RunInputs(config).trained_preprocessor
    assert config.data.views == preprocessor.resize_spec.views == expected


def test_from_scratch_backbone_sees_the_whole_frame_in_the_store_and_the_export(edge_run):
    config = create_tiny_config(edge_run[0].data.path, data__intensity_range=(0, 8190))
    inputs = RunInputs(config)
    assert inputs.store.images[:][:8, :, 0].mean((1, 2)).tolist() == [0] * 4 + [128] * 4
    assert all(entry.is_fixed for entry in inputs.trained_preprocessor.resize_spec.intensity_ranges)
    with pytest.raises(UserError, match="needs a pretrained backbone"):
        RunInputs(create_tiny_config("", data__views="frame_and_crop"))


def test_multipage_files_are_counted_in_training_and_prediction(tmp_path, caplog):
    contents = build_image_files()
    for label, name in enumerate(("pages.tiff", "animation.png", "rgb.png")):
        (tmp_path / f"images/{label}").mkdir(parents=True)
        (tmp_path / f"images/{label}/{name}").write_bytes(contents[name][0])
    source = open_source(str(tmp_path / "images"))
    with caplog.at_level(logging.WARNING):
        open_store(source, ResizeSpec(16), tmp_path / "cache")
        (tmp_path / "images/2/new.png").write_bytes(encode_image(np.zeros((4, 4), np.uint8)))
        open_store(open_source(str(tmp_path / "images")), ResizeSpec(16), tmp_path / "cache")
        list(reading.decode_batches(list(source.read_images()), ResizeSpec(16), None))
    assert caplog.text.count("2 files have several pages or frames") == 3


def test_automatic_image_size_resumes_on_another_kind_of_machine(edge_run, tmp_path, monkeypatch):
    config = create_own_images_config("conv4", edge_run[0].data.path, data__image_size=0)
    first = config.copy_and_resolve_references()
    digests = RunInputs(first).get_digests()
    record = {"chosen": [], **digests, **first.to_dict()}
    with Workdir(tmp_path).acquire_lock(record):
        assert files.read_json(tmp_path / "config.json")["data"]["image_size"] == 32
    monkeypatch.setattr(hardware, "has_gpu", lambda: True)
    resumed = Workdir(tmp_path).inherit_settings(config)
    assert RunInputs(resumed).get_digests() == digests
    with Workdir(tmp_path).acquire_lock(record | resumed.to_dict()):
        assert RunInputs(config).store.images.shape[1] == 84
