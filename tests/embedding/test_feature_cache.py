import threading

import numpy as np
import pytest
from PIL import Image

from plml_tf.data.geometry import FRAME_AND_CROP, FULL_FRAME, ResizeSpec
from plml_tf.data.sources.reader import open_source
from plml_tf.data.store import open_store
from plml_tf.embedding import feature_cache
from plml_tf.embedding.encoders import Encoder
from plml_tf.embedding.feature_cache import FeatureCache, prefetch
from plml_tf.errors import UserError
from plml_tf.serving.inputs import list_images

RESIZE_SPEC = ResizeSpec(8, "bicubic", FRAME_AND_CROP)


class CountingEncoder:
    """Its features are the first four samples of a view, times `gain`."""

    def __init__(self, gain=1):
        self.view_count, self._gain = 0, gain

    def embed(self, views):
        self.view_count += len(views)
        return self._gain * np.float32(views.reshape(len(views), -1)[:, :4])

    def open_cache(self, directory, **options):
        return FeatureCache(Encoder(f"gain{self._gain}", 4, self.embed), directory, **options)


@pytest.fixture
def paths(tmp_path):
    """Two square images, two wide ones, and a copy of the first: six distinct views."""
    rng = np.random.default_rng(0)
    images = [rng.integers(0, 256, (8, width, 3), np.uint8) for width in (8, 20, 8, 20)]
    paths = [tmp_path / "images" / label / f"{i}.png" for i, label in enumerate("aabbb")]
    for path, image in zip(paths, [*images, images[0]], strict=True):
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(path)
    return paths


def extract_files(cache, paths, failures=None, resize_spec=RESIZE_SPEC):
    images = list_images(paths, "query")
    return cache.extract_from_files(images, resize_spec, failures, "embed")


def open_image_store(directory):
    return open_store(open_source(str(directory / "images")), RESIZE_SPEC, directory / "cache")


def test_extract_from_store_returns_weighted_mean_of_views(paths, tmp_path, monkeypatch):
    monkeypatch.setattr(feature_cache, "_IMAGES_PER_WRITE", 3)
    store, encoder = open_image_store(tmp_path), CountingEncoder()
    actual = encoder.open_cache(tmp_path).extract_from_store(store, np.arange(5))
    assert encoder.view_count == 6
    frames, crops = (np.float64(encoder.embed(views[:])) for views in (store.images, store.crops))
    cosines = (frames * crops).sum(1) / np.sqrt((frames**2).sum(1) * (crops**2).sum(1))
    weights = cosines[:, None] ** 4
    np.testing.assert_allclose(actual[:][:, 0, 0], (frames + weights * crops) / (1 + weights), 1e-5)


def test_extract_from_files_reuses_features_of_training(paths, tmp_path):
    encoder = CountingEncoder()
    store = open_image_store(tmp_path)
    expected = encoder.open_cache(tmp_path).extract_from_store(store, np.arange(5))
    _, content_hashes, actual = extract_files(encoder.open_cache(tmp_path), paths)
    assert content_hashes == store.content_hashes
    assert encoder.view_count == 6
    np.testing.assert_array_equal(actual[:], expected[:])


def test_extract_from_files_does_not_decode_cached_files(paths, tmp_path, monkeypatch):
    *_, expected = extract_files(CountingEncoder().open_cache(tmp_path), paths)
    monkeypatch.setattr(Image, "open", None)
    *_, actual = extract_files(CountingEncoder().open_cache(tmp_path), paths[::-1])
    np.testing.assert_array_equal(actual[:], expected[::-1])


def test_extract_from_files_separates_encoders_views_and_file_contents(paths, tmp_path):
    cache = CountingEncoder().open_cache(tmp_path)
    features = extract_files(cache, paths)[2][:]
    doubled = extract_files(CountingEncoder(gain=2).open_cache(tmp_path), paths)[2][:]
    np.testing.assert_allclose(doubled, 2 * features, 1e-5)
    frames = extract_files(cache, paths, resize_spec=RESIZE_SPEC._replace(views=FULL_FRAME))[2][:]
    assert (frames == features).all((1, 2, 3)).tolist() == [True, False, True, False, True]
    paths[0].write_bytes(paths[1].read_bytes())
    np.testing.assert_array_equal(extract_files(cache, paths)[2][0], features[1])


def test_extract_from_files_reports_unreadable_files_on_every_call(paths, tmp_path):
    cache, failures = CountingEncoder().open_cache(tmp_path), []
    expected = extract_files(cache, paths)[2][[0, 2, 4]]
    paths[1].write_text("text")
    paths[3].unlink()
    readable, _, actual = extract_files(cache, paths, failures)
    assert [image.file for image in readable] == list(map(str, paths[::2]))
    assert len(failures) == 2
    np.testing.assert_array_equal(actual[:], expected)
    with pytest.raises(UserError, match=r"(?s)1\.png.*3\.png"):
        extract_files(cache, paths)


def test_extract_from_store_embeds_views_that_another_worker_lacks(paths, tmp_path):
    store, encoder = open_image_store(tmp_path), CountingEncoder()
    encoder.open_cache(tmp_path).extract_from_store(store, np.arange(5))
    cache = encoder.open_cache(tmp_path, all_gather=lambda mask: [mask, np.ones_like(mask)])
    cache.extract_from_store(store, np.array([1]))
    assert encoder.view_count == 6 + 2


def test_prefetch_produces_next_item_before_it_is_requested():
    is_produced = threading.Event()

    def generate_items():
        yield 1
        is_produced.set()
        yield 2

    items = prefetch(generate_items())
    assert next(items) == 1
    assert is_produced.wait(30)
    assert list(items) == [2]
