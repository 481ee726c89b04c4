"""Images of more than 8 bits a sample, as a dataset."""

import numpy as np
import pytest

from plml_tf.data import reading
from plml_tf.data.geometry import FULL_FRAME, ResizeSpec
from plml_tf.data.intensity import IntensityRange, fit_ranges, measure_extent
from plml_tf.data.sources.reader import open_source
from plml_tf.data.store import open_store
from tests.image_files import encode_deep_png, encode_image

RESIZE_SPEC = ResizeSpec(16, views=FULL_FRAME)
# Two classes of two images, which differ only in brightness. Together they span 0 to 255.
REFERENCE_IMAGES = np.uint8(
    [[np.linspace(low, low + 60, 256).reshape(16, 16)] * 2 for low in (0, 195)]
)
REFERENCE_IMAGES[0, :, 0, :2], REFERENCE_IMAGES[1, :, -1, -2:] = 0, 255


def write_dataset(directory, samples, encode=lambda image: encode_image(image, "TIFF")):
    for label, images in enumerate(samples):
        (directory / str(label)).mkdir(parents=True, exist_ok=True)
        for index, image in enumerate(images):
            (directory / f"{label}/{index}.tif").write_bytes(encode(image))
    return open_source(str(directory))


def scale_reference(low, high, dtype=np.uint16):
    samples = low + REFERENCE_IMAGES / 255 * (high - low)
    return (samples if dtype == np.float32 else np.rint(samples)).astype(dtype)


def assert_matches_reference(pixels):
    expected = np.repeat(REFERENCE_IMAGES.reshape(4, 16, 16, 1), 3, -1)
    np.testing.assert_allclose(np.int32(pixels), expected, atol=1)


@pytest.mark.parametrize(
    ("low", "high", "dtype"),
    [
        *((0, 2**bits - 1, np.uint16) for bits in (8, 10, 12, 14, 16)),
        (291, 694, np.uint16),
        (29000, 31000, np.uint16),
        (-1000, 400, np.int32),
        (0, 1, np.float32),
        (-0.01, 0.03, np.float32),
    ],
)
def test_deep_dataset_matches_its_8_bit_equivalent_in_training_and_prediction(
    tmp_path, low, high, dtype
):
    source = write_dataset(tmp_path / "images", scale_reference(low, high, dtype))
    store = open_store(source, RESIZE_SPEC, tmp_path / "cache")
    assert_matches_reference(store.images[:])
    images = list(source.read_images())
    trained = RESIZE_SPEC._replace(intensity_ranges=store.intensity_ranges)
    assert reading.fit_resize_spec(RESIZE_SPEC, images) == trained
    # The dark class alone, as a support set or as queries, must stay dark.
    assert reading.fit_resize_spec(trained, images[:2]) == trained
    ((_, views),) = reading.decode_batches(images[:1], trained, None)
    np.testing.assert_array_equal(views[0], store.images[0])


def test_12_bit_color_dataset_matches_its_8_bit_equivalent(tmp_path):
    samples = np.repeat(scale_reference(0, 4095)[..., None], 3, -1)
    source = write_dataset(tmp_path / "images", samples, encode_deep_png)
    assert_matches_reference(open_store(source, RESIZE_SPEC, tmp_path / "cache").images[:])


def test_cached_files_are_rescaled_when_the_datasets_range_changes(tmp_path):
    samples = scale_reference(0, 4095)
    dark_source = write_dataset(tmp_path / "dark", [samples[0]] * 2)
    assert open_store(dark_source, RESIZE_SPEC, tmp_path / "cache").images[0].max() > 200
    for _ in range(2):  # The second pass reads the saved index.
        store = open_store(
            write_dataset(tmp_path / "all", samples), RESIZE_SPEC, tmp_path / "cache"
        )
        assert_matches_reference(store.images[:])
        assert store.intensity_ranges == (IntensityRange("uint16", 0, 4095),)


def test_measure_extent_ignores_a_hot_pixel():
    samples = scale_reference(0, 4095)[1, 0]
    samples[3, 3] = 65535
    assert measure_extent(samples).high == 4095


@pytest.mark.parametrize(
    ("extent", "is_fixed", "expected"),
    [
        ((10, 4200), False, (0, 4095)),
        ((0, 60000), False, (0, 65535)),
        ((0, 250), False, (0, 255)),
        ((0, 60000), True, (0, 4095)),
    ],
)
def test_fit_ranges_replaces_a_models_range_only_for_another_scale(extent, is_fixed, expected):
    previous = IntensityRange("uint16", 0, 4095, is_fixed)
    (fitted,) = fit_ranges([IntensityRange("uint16", *extent)], [previous])
    assert (fitted.low, fitted.high) == expected


def test_mixed_bit_depths_are_counted_in_a_warning(tmp_path, caplog):
    source = write_dataset(tmp_path / "images", [scale_reference(0, n)[1] for n in (1023, 65535)])
    open_store(source, RESIZE_SPEC, tmp_path / "cache")
    assert "2 images have almost no contrast" in caplog.text
