"""The store and the export against one rule for decoding and resizing."""

import functools
import io
import struct

import hypothesis
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import strategies
from PIL import Image, PngImagePlugin

from plml_tf.data import geometry
from plml_tf.data.decoding import decode_preview, decode_views
from plml_tf.data.geometry import ResizeSpec
from plml_tf.data.intensity import IntensityRange
from plml_tf.serving import preprocessing
from plml_tf.serving.image_bytes import trace_decode_files
from tests import image_files
from tests.image_files import GRAY, RGB, encode_image

FILES = image_files.build_image_files()
SERVED_NAMES = [name for name in FILES if name.endswith((".png", ".jpg"))]
TWO_VIEWS = ResizeSpec(32, "bicubic", geometry.FRAME_AND_CROP)
SPECS = [ResizeSpec(16), ResizeSpec(16, "bilinear", geometry.FULL_FRAME), TWO_VIEWS]


def resize_reference(image, top, left, height, width, resize_spec):
    """Samples a box of `image` in float64, one output pixel at a time."""

    def evaluate_kernel(x):
        if resize_spec.method == "bilinear":
            return np.interp(x, [0, 1], [1, 0])
        cubics = [np.polyval([1.5, -2.5, 0, 1], x), np.polyval([-0.5, 2.5, -4, 2], x)]
        return np.select([x < 1, x < 2], cubics)

    for axis, start, extent in ((1, left, width), (0, top, height)):
        step, lines = extent / resize_spec.size, []
        for center in start + step * (np.arange(resize_spec.size) + 0.5):
            distances = abs(np.arange(image.shape[axis]) + 0.5 - center) / max(step, 1)
            lines.append(np.average(image, axis, evaluate_kernel(distances)))
        image = np.stack(lines, axis).clip(0, 255)
    return image


def compute_reference_views(image, resize_spec):
    height, width = image.shape[:2]
    side = min(height, width)
    if resize_spec.views == geometry.CENTER_CROP:
        square = image[(height - side) // 2 :, (width - side) // 2 :][:side, :side]
        return resize_reference(square, 0, 0, side, side, resize_spec)
    frame = resize_reference(image, 0, 0, height, width, resize_spec)
    if resize_spec.views == geometry.FULL_FRAME:
        return frame
    # At 32 pixels the frame is its own thumbnail. Its pixels are whole levels.
    thumbnail, starts = np.float64(decode_views(image, resize_spec)[..., :3]), []
    for axis, length in enumerate((height, width)):
        detail = (np.diff(thumbnail, axis=1 - axis) ** 2).mean((1 - axis, 2))
        centroid = np.average(np.arange(0.5, 32) / 32, weights=detail - detail.min() + 1)
        starts.append(np.clip(centroid * length - side / 2, 0, length - side))
    return np.dstack([frame, resize_reference(image, *starts, side, side, resize_spec)])


@functools.cache
def trace_resize(resize_spec):
    return tf.function(
        lambda images: preprocessing.compute_views(images, resize_spec), [preprocessing.IMAGES_SPEC]
    )


def decode_in_graph(*contents, resize_spec=TWO_VIEWS):
    return np.int32(trace_decode_files(resize_spec)(tf.constant(contents, tf.string)))


@pytest.mark.parametrize("resize_spec", SPECS, ids=lambda spec: spec.views)
@hypothesis.given(height=strategies.integers(1, 90), width=strategies.integers(1, 90))
@hypothesis.example(height=32, width=32)
@hypothesis.example(height=64, width=211)
def test_store_and_export_resize_by_the_rule(resize_spec, height, width):
    noise = np.random.default_rng(0).uniform(0, 256, (2, height, width, 3))
    ramp = np.linspace(0.2, 1, width)[:, None]  # It moves the two crops to opposite sides.
    images = np.uint8(noise * [[ramp], [ramp[::-1]]])
    for image, exported in zip(images, trace_resize(resize_spec)(images), strict=True):
        expected = compute_reference_views(image, resize_spec)
        np.testing.assert_allclose(decode_views(image, resize_spec), expected, atol=1.5)
        np.testing.assert_allclose(exported, expected, atol=1.5)


@pytest.mark.parametrize("resize_spec", SPECS, ids=lambda spec: spec.views)
def test_resize_compiles_with_xla(resize_spec):
    compiled = tf.function(
        lambda images: preprocessing.compute_views(images, resize_spec), jit_compile=True
    )
    np.testing.assert_allclose(
        np.int32(compiled(RGB[None])[0]), decode_views(RGB, resize_spec), atol=1
    )


@pytest.mark.filterwarnings("ignore:(?s).*tf.lite.Interpreter is deprecated")
def test_resize_converts_to_builtin_litert_operations():
    function = trace_resize(TWO_VIEWS).get_concrete_function()
    model = tf.lite.TFLiteConverter.from_concrete_functions([function], tf.Module()).convert()
    (views,) = (
        tf.lite.Interpreter(model_content=model).get_signature_runner()(images=RGB[None]).values()
    )
    np.testing.assert_allclose(np.int32(views[0]), decode_views(RGB, TWO_VIEWS), atol=1)


@pytest.mark.parametrize("resize_spec", SPECS[1:], ids=lambda spec: spec.views)
@pytest.mark.parametrize("corner", [np.s_[:4, :4], np.s_[-4:, -4:]])
@pytest.mark.parametrize("shape", [(20, 100), (100, 20)])
def test_views_discard_no_corner(resize_spec, corner, shape):
    image = np.zeros((*shape, 3), np.uint8)
    image[corner] = 255
    assert decode_views(image, resize_spec)[..., :3].max() > 100


@pytest.mark.parametrize("left", [0, 48, 96])
@pytest.mark.parametrize("is_tall", [False, True])
def test_crop_follows_the_subject_on_a_noisy_background(left, is_tall):
    rng = np.random.default_rng(0)
    canvas = rng.integers(100, 130, (64, 160, 3), np.uint8)
    canvas[16:48, left + 16 : left + 48] = 255
    crop = decode_views(canvas.transpose(1, 0, 2) if is_tall else canvas, TWO_VIEWS)[..., 3]
    rows, columns = np.nonzero(crop > 190)
    assert len(rows) == pytest.approx(16 * 16, abs=16)
    np.testing.assert_allclose([rows.mean(), columns.mean()], 15.5, atol=1.5)


@pytest.mark.parametrize("name", FILES)
def test_decode_shows_what_a_viewer_shows(name):
    content, expected = FILES[name]
    resize_spec = ResizeSpec(32, views=geometry.FULL_FRAME)
    expected = compute_reference_views(expected, resize_spec)
    tolerance = 3 if name.endswith(".jpg") or name.startswith("p3") else 1.6
    np.testing.assert_allclose(
        decode_views(io.BytesIO(content), resize_spec), expected, atol=tolerance
    )
    with Image.open(io.BytesIO(content)) as image:
        for _ in range(2):  # Decoding must not change the caller's image.
            np.testing.assert_allclose(decode_views(image, resize_spec), expected, atol=tolerance)


@pytest.mark.parametrize("name", ["orientation_6.jpg", "rgba16.png", "p3_table.png", "pages.tiff"])
def test_decode_preview_keeps_the_aspect_ratio_and_never_enlarges(name):
    content, expected = FILES[name]
    np.testing.assert_allclose(np.int32(decode_preview(io.BytesIO(content), 500)), expected, atol=4)
    with Image.open(io.BytesIO(content)) as image:
        original_size = image.size
        assert decode_preview(image, 28).size == decode_preview(expected, 28).size == (28, 20)
        assert image.size == original_size


@pytest.mark.parametrize("name", SERVED_NAMES)
def test_decode_files_gives_the_pixels_of_training(name):
    content = FILES[name][0]
    expected = decode_views(io.BytesIO(content), TWO_VIEWS)
    tolerance = 2 if name.startswith("p3") else 1
    np.testing.assert_allclose(decode_in_graph(content)[0], expected, atol=tolerance)


def test_decode_files_keeps_the_legacy_rule_of_an_old_export():
    legacy = ResizeSpec(16, legacy_decoding=True)
    contents = [FILES[name][0] for name in ("white_icon.png", "p3.jpg", "gray16_key.png")]
    contents.append(encode_image(np.uint16(GRAY) * 16))
    expected = [decode_views(io.BytesIO(content), legacy) for content in contents]
    assert (expected[0].min(), expected[3].max() < 17) == (255, True)
    np.testing.assert_allclose(decode_in_graph(*contents, resize_spec=legacy), expected, atol=1)


def test_decode_files_applies_the_models_intensity_range():
    resize_spec = ResizeSpec(16, intensity_ranges=(IntensityRange("uint16", 300, 810),))
    contents = [encode_image(np.uint16(GRAY) * 2 + 300)]
    contents.append(image_files.encode_deep_png(np.uint16(RGB) * 2 + 300))
    expected = [decode_views(reference, resize_spec) for reference in (GRAY, RGB)]
    np.testing.assert_array_equal(
        [decode_views(io.BytesIO(c), resize_spec) for c in contents], expected
    )
    np.testing.assert_allclose(
        decode_in_graph(*contents, resize_spec=resize_spec), expected, atol=1
    )


@pytest.mark.parametrize("side", [127, 128, 300, 700])
def test_decode_files_reduces_a_jpeg_as_training_does(side):
    noise = np.random.default_rng(0).integers(0, 256, (side, side + 75, 3), np.uint8)
    content = encode_image(noise, "JPEG", quality=80, subsampling=2)
    expected = decode_views(io.BytesIO(content), TWO_VIEWS)
    np.testing.assert_allclose(decode_in_graph(content)[0], expected, atol=1)


def encode_blank_jpeg(width, height, is_progressive=False):
    """Returns a mid-gray JPEG of any size without allocating it: all its blocks are equal."""
    content = encode_image(np.full((8, 8), 128, np.uint8), "JPEG", optimize=True)
    frame, scan = content.index(b"\xff\xc0"), content.index(b"\xff\xda") + 10
    header = bytearray(content[:scan])
    header[frame + 5 : frame + 9] = struct.pack(">2H", height, width)
    header[frame + 1] += 2 * is_progressive
    return bytes(header) + bytes(width * height // 256) + b"\xff\xd9"  # Two zero bits a block.


def test_200_megapixel_jpeg_is_read_by_the_store_and_the_export():
    content = encode_blank_jpeg(16320, 12240)
    assert (decode_views(io.BytesIO(content), TWO_VIEWS) == 128).all()
    assert (decode_in_graph(content) == 128).all()
    with pytest.raises(Image.DecompressionBombError, match=str(2**28)):
        decode_views(io.BytesIO(encode_blank_jpeg(20000, 20000)), TWO_VIEWS)


def build_refused_files():
    png, jpeg = FILES["rgb.png"][0], FILES["gray.jpg"][0]
    compressed_xmp = PngImagePlugin.PngInfo()
    compressed_xmp.add_itxt("XML:com.adobe.xmp", 'tiff:Orientation="6"', zip=True)
    curve = image_files.TONE_CURVES["gamma"][0]
    table_profile = image_files.build_p3_profile(curve, {b"A2B0": bytes(32)})
    return {
        **{name: (FILES[name][0], "not a JPEG or PNG") for name in FILES.keys() - SERVED_NAMES},
        "empty": (b"", "it is empty"),
        "truncated_png": (png[: len(png) // 2], "damaged or truncated"),
        "corrupt_png": (png[:60] + bytes(20) + png[80:], "damaged or truncated"),
        "truncated_jpeg": (jpeg[: len(jpeg) // 2], "damaged or truncated"),
        "jpeg_signature": (jpeg[:3], "damaged or truncated"),
        # These have no pixel data, so only a check of the header can give this cause.
        "huge_png": (image_files.encode_png_chunks(15000, 15000, 1, 0, b""), "exceeds"),
        "long_png": (image_files.encode_png_chunks(2**20, 1, 1, 0, b""), "exceeds"),
        "huge_jpeg": (encode_blank_jpeg(20000, 20000)[:400], "exceeds"),
        "huge_progressive_jpeg": (encode_blank_jpeg(8000, 6000, True)[:400], "exceeds"),
        "twelve_bits": (encode_image(np.uint16(GRAY) * 16), "no intensity range"),
        "compressed_xmp": (encode_image(RGB, pnginfo=compressed_xmp), "unsupported encoding"),
        "table_profile": (encode_image(RGB, "JPEG", icc_profile=table_profile), "ICC profile"),
    }


@pytest.mark.parametrize(
    ("name", "case"),
    sorted(build_refused_files().items()),
    ids=lambda v: v if isinstance(v, str) else "",
)
def test_decode_files_names_the_index_and_the_cause(name, case):
    content, cause = case
    with pytest.raises(tf.errors.InvalidArgumentError) as error:
        decode_in_graph(FILES["rgb.png"][0], content, FILES["gray.jpg"][0])
    assert error.match(rf"image_bytes\[1\] cannot be read: [^.]*{cause}")
    assert error.value.message.count("cannot be read") == 1


def test_decode_files_names_every_bad_file_and_accepts_an_empty_batch():
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"\[0\].*damaged.*\[1\].*damaged"):
        decode_in_graph(b"\xff\xd8\xff", b"\xff\xd8\xff")
    assert decode_in_graph().shape == (0, 32, 32, 6)
