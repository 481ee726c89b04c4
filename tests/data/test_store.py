import hashlib
import os
import shutil
import time

import numpy as np
import pytest
from PIL import Image

from plml_tf.data import decoding, reading, store, view_cache
from plml_tf.data.array_cache import ArrayCache, compute_hash
from plml_tf.data.decoding import decode_image, decode_views
from plml_tf.data.geometry import ResizeSpec
from plml_tf.data.sources.reader import open_source
from plml_tf.errors import UserError
from tests.support import generate_color_images, write_class_directories


@pytest.fixture
def load_store(tmp_path):
    def open_directory(path, size=16, skip=False):
        return store.open_store(open_source(str(path)), ResizeSpec(size), tmp_path / "cache", skip)

    return open_directory


@pytest.fixture
def image_directory(tmp_path):
    return write_class_directories(tmp_path / "images", ["a", "b"], images_per_class=3)


def test_open_store_preserves_the_order_of_pixels_labels_and_names(load_store, tmp_path):
    actual = load_store(
        write_class_directories(tmp_path / "many", ["a", "b"], images_per_class=300)
    )
    order = np.argsort([f"{index:02}.png" for index in range(300)])
    np.testing.assert_array_equal(
        actual.images[:], np.concatenate(generate_color_images(2, 300)[:, order])
    )
    assert actual.labels.tolist() == [0] * 300 + [1] * 300
    assert (actual.class_names, actual.file_names[300]) == (["a", "b"], "b/00.png")


def test_open_store_gives_the_same_result_with_worker_processes(
    load_store, image_directory, monkeypatch
):
    (image_directory / "a/empty.png").touch()
    with monkeypatch.context() as patch:
        patch.setattr(reading, "_MIN_FILES_FOR_PROCESSES", 2)
        patch.setattr(reading, "ThreadPoolExecutor", None)
        with pytest.raises(UserError, match=r"a/empty\.png: empty"):
            load_store(image_directory)
    np.testing.assert_array_equal(
        load_store(image_directory, skip=True).images[:], np.vstack(generate_color_images(2, 3))
    )


def test_open_store_decodes_each_image_once(load_store, image_directory, monkeypatch):
    first = load_store(image_directory)
    monkeypatch.setattr(view_cache, "decode_image", None)
    np.testing.assert_array_equal(load_store(image_directory).images[:], first.images[:])


def test_open_store_decodes_only_new_content(load_store, image_directory, monkeypatch):
    load_store(image_directory)
    decoded = []
    monkeypatch.setattr(
        view_cache,
        "decode_image",
        lambda file, size: decoded.append(file) or decode_image(file, size),
    )
    (image_directory / "a/00.png").rename(image_directory / "b/moved.png")
    Image.new("RGB", (16, 16), "red").save(image_directory / "a/new.png")
    assert load_store(image_directory).labels.tolist() == [0, 0, 0, 1, 1, 1, 1]
    assert decoded == [str(image_directory / "a/new.png")]


def test_array_cache_ignores_an_interrupted_write(tmp_path):
    ArrayCache(tmp_path, (2,), np.int32).add([compute_hash(b"a")], np.array([[1, 2]]))
    for name in ("keys.bin", "values.bin"):
        with (tmp_path / name).open("ab") as file:
            file.write(b"half a row!")
    cache = ArrayCache(tmp_path, (2,), np.int32)
    cache.add([compute_hash(b"b")], np.array([[3, 4]]))
    selected = cache.select(
        cache.find_indices([compute_hash(b"b"), compute_hash(b"a"), compute_hash(b"c")])
    )
    assert selected[:2].tolist() == [[3, 4], [1, 2]]
    with pytest.raises(IndexError):
        selected[2]


def test_store_digest_covers_pixels_classes_and_labels(load_store, image_directory):
    """Work directories of every format hold it, so it must never change."""
    content = generate_color_images(2, 3).tobytes() + b"(['a', 'b'], [0, 0, 0, 1, 1, 1])"
    assert load_store(image_directory).digest == hashlib.sha256(content).hexdigest()


def test_open_store_decodes_again_after_a_file_or_the_size_changes(load_store, image_directory):
    before = load_store(image_directory)
    Image.new("RGB", (16, 16), "red").save(image_directory / "a/00.png")
    assert load_store(image_directory).images[0][0, 0].tolist() == [255, 0, 0]
    assert load_store(image_directory).digest != before.digest
    assert load_store(image_directory, size=20).images.shape == (6, 20, 20, 3)


def test_open_store_detects_a_replaced_file_of_equal_size_and_mtime(load_store, image_directory):
    for level in (10, 20):
        time.sleep(0.02)  # Longer than a tick of the file system's clock.
        Image.new("L", (16, 16), level).save(image_directory / "a/0.bmp")
        os.utime(image_directory / "a/0.bmp", (0, 0))
        assert (load_store(image_directory).images[0] == level).all()


def test_open_store_does_not_execute_renamed_postscript(load_store, image_directory):
    Image.new("L", (16, 16)).save(image_directory / "a/program.jpg", "EPS")
    with pytest.raises(UserError, match=r"program\.jpg: .*unsupported format"):
        load_store(image_directory)


@pytest.mark.parametrize(
    "image_format", ["JPEG", "WEBP", "GIF", "AVIF", "HEIF", "BMP", "TIFF", "PPM", "JPEG2000"]
)
def test_decode_views_detects_the_format_from_the_content(tmp_path, image_format):
    pixels = save_and_decode(
        Image.new("RGB", (20, 20), "red"), tmp_path / "red.png", format=image_format
    )
    np.testing.assert_allclose(pixels[8, 8], [255, 0, 0], atol=3)


def test_store_digest_is_equal_for_a_copy(load_store, image_directory, tmp_path):
    assert (
        load_store(shutil.copytree(image_directory, tmp_path / "copy")).digest
        == load_store(image_directory).digest
    )


def test_open_store_ignores_system_files_and_link_loops(load_store, image_directory):
    clean = load_store(image_directory)
    for name in ("a/.DS_Store", "a/._00.png", "a/Thumbs.db", "__MACOSX/a/x.png", "README.pdf"):
        (image_directory / name).parent.mkdir(parents=True, exist_ok=True)
        (image_directory / name).write_text("clutter")
    (image_directory / "empty").mkdir()
    (image_directory / "a/loop").symlink_to(image_directory)
    assert load_store(image_directory).digest == clean.digest


def test_open_store_names_nested_classes_by_path(load_store, tmp_path):
    names = ["x/one", "y/deep/one", "é, 字"]
    assert load_store(write_class_directories(tmp_path / "nested", names, 1)).class_names == names


def test_open_store_reports_or_skips_all_unreadable_files(load_store, image_directory, tmp_path):
    (image_directory / "a/00.png").write_bytes(b"")
    (image_directory / "a/01.png").write_bytes((image_directory / "a/01.png").read_bytes()[:200])
    (image_directory / "b/photo.CR3").write_bytes(bytes(100))
    (image_directory / "b/gone.png").symlink_to(tmp_path / "nowhere.png")
    with pytest.raises(UserError, match=r"(?s)4 of.*a/00.png.*a/01.png.*b/gone.png.*b/photo.CR3"):
        load_store(image_directory)
    assert load_store(image_directory, skip=True).file_names == [
        "a/02.png",
        "b/00.png",
        "b/01.png",
        "b/02.png",
    ]


def test_open_store_rejects_a_raw_file_in_a_tiff_container(load_store, image_directory):
    Image.new("RGB", (16, 16)).save(image_directory / "a/photo.NEF", "TIFF")
    with pytest.raises(UserError, match=r"photo\.NEF: a camera's raw file"):
        load_store(image_directory)


def test_open_store_reads_an_image_without_a_suffix(load_store, image_directory):
    (image_directory / "a/00.png").rename(image_directory / "a/00")
    (image_directory / "a/LICENSE").write_text("Some terms")
    assert load_store(image_directory).file_names[:2] == ["a/00", "a/01.png"]


def test_open_store_rejects_an_oversized_image_from_its_header(load_store, image_directory):
    (image_directory / "a/huge.ppm").write_bytes(b"P4 50000 50000 " + bytes(100))
    with pytest.raises(UserError, match=r"huge\.ppm: .*exceeds limit"):
        load_store(image_directory)


@pytest.mark.parametrize("name", ["images.zip", "images.tar.gz", "images.pkl"])
def test_open_source_rejects_html_with_an_archive_suffix(load_store, tmp_path, name):
    (tmp_path / name).write_text("<!doctype html><title>Sign in</title>")
    with pytest.raises(UserError, match="no table"):
        load_store(tmp_path / name)


def test_decode_views_downscales_a_large_jpeg_while_decoding(tmp_path, monkeypatch):
    Image.new("RGB", (4000, 3000)).save(tmp_path / "photo.jpg")
    sizes = []
    monkeypatch.setattr(
        decoding, "_resize_views", lambda image, _: sizes.append(image.size) or [image]
    )
    decode_views(tmp_path / "photo.jpg", ResizeSpec(224))
    assert sizes == [(1000, 750)]


@pytest.mark.parametrize("mode", ["1", "L", "LA", "P", "RGB"])
def test_decode_views_supports_each_mode(tmp_path, mode):
    image = Image.new("RGB", (23, 31), "white")
    image.paste("black", (0, 0, 23, 15))
    pixels = save_and_decode(image.convert(mode), tmp_path / "image.png")
    assert (pixels[0].max(), pixels[-1].min()) == (0, 255)


@pytest.mark.parametrize(
    ("path", "message"),
    [("missing", "does not exist"), ("a/00.png", "is a file"), ("a", "outside any class")],
)
def test_open_source_reports_an_invalid_path(load_store, image_directory, path, message):
    with pytest.raises(UserError, match=message):
        load_store(image_directory / path)


def save_and_decode(image, path, **options):
    image.save(path, **options)
    return decode_views(path, ResizeSpec(16)).astype(int)


def test_decode_views_composites_transparency_over_white(tmp_path):
    glyph = Image.new("RGBA", (16, 16))
    glyph.putpixel((3, 3), (0, 0, 0, 255))
    pixels = save_and_decode(glyph, tmp_path / "glyph.png")
    assert (pixels[3, 3].max(), pixels[0, 0].min()) == (0, 255)
    glyph.putpixel((9, 9), (200, 0, 0, 0))
    np.testing.assert_array_equal(save_and_decode(glyph, tmp_path / "twin.png"), pixels)


def test_decode_views_converts_cmyk(tmp_path):
    pixels = save_and_decode(Image.new("CMYK", (16, 16), (0, 255, 255, 0)), tmp_path / "red.jpg")
    np.testing.assert_allclose(pixels[8, 8], [255, 0, 0], atol=2)


@pytest.mark.parametrize("suffix", ["png", "tiff"])
def test_decode_views_scales_16_bit_samples(tmp_path, suffix):
    gray = np.arange(256).reshape(16, 16)
    pixels = save_and_decode(
        Image.fromarray((257 * gray).astype(np.uint16)), tmp_path / f"deep.{suffix}"
    )
    np.testing.assert_array_equal(pixels[..., 0], gray)


def test_decode_views_applies_heic_orientation(tmp_path):
    upright, exif = np.zeros((64, 64, 3), np.uint8), Image.Exif()
    upright[:32, :16], exif[0x0112] = 255, 6
    rotated = Image.fromarray(np.rot90(upright))
    pixels = save_and_decode(rotated, tmp_path / "IMG_1.HEIC", exif=exif.tobytes(), quality=95)
    np.testing.assert_allclose(
        pixels, save_and_decode(Image.fromarray(upright), tmp_path / "a.png"), atol=9
    )


def test_decode_views_applies_exif_orientation(tmp_path):
    upright, exif = generate_color_images(1, 1)[0, 0], Image.Exif()
    exif[0x0112] = 6
    pixels = save_and_decode(
        Image.fromarray(np.rot90(upright)), tmp_path / "rotated.png", exif=exif
    )
    np.testing.assert_array_equal(pixels, upright)


def test_decode_views_crops_the_central_square(tmp_path):
    wide = np.zeros((32, 96), np.uint8)
    wide[:, 32:64] = 200
    assert (save_and_decode(Image.fromarray(wide), tmp_path / "wide.png") == 200).all()
