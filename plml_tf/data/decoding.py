"""Decodes an image with Pillow to the views that the store keeps.

The steps are: the first page; 8 bits a sample and no transparency (`intensity`); upright; square
views (`geometry`); sRGB. `serving.image_bytes` takes the same steps in TensorFlow.
"""

import math
import os
import struct
import threading
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pillow_heif
from PIL import ExifTags, Image, ImageFile, ImageOps, UnidentifiedImageError

from plml_tf.data import color_modes
from plml_tf.data.geometry import (
    CENTER_CROP,
    FRAME_AND_CROP,
    THUMBNAIL_SIZE,
    ResizeSpec,
    locate_central_square,
    locate_detail_square,
)
from plml_tf.data.intensity import IntensityRange, measure_extent

pillow_heif.register_heif_opener()

# A JPEG is decoded at a fraction of its size, but at least this many times the size of a view.
JPEG_OVERSAMPLING = 2
# That makes a JPEG cheap, so its limit admits the 200 megapixels of a phone's camera.
MAX_JPEG_PIXELS = 2**28
_PIXEL_LIMIT_LOCK = threading.Lock()

# By EXIF orientation.
_TRANSPOSITIONS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
# Pillow supports more formats, but reads some, such as PostScript, by executing the file.
_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "AVIF", "HEIF", "PPM", "JPEG2000")
# Most are TIFF files to Pillow, which would read a thumbnail or the sensor's mosaic.
_RAW_SUFFIXES = {
    *(".3fr", ".arw", ".cr2", ".cr3", ".crw", ".dng", ".nef", ".nrw"),
    *(".orf", ".pef", ".raf", ".raw", ".rw2", ".srw", ".x3f"),
}
# Unsupported image formats are included, so that their files are reported and not silently skipped.
_IMAGE_SUFFIXES = {
    *Image.registered_extensions(),
    *_RAW_SUFFIXES,
    *(".jxl", ".svg", ".dcm", ".exr", ".hdr"),
} - {".pdf", ".ps", ".eps", ".h5", ".hdf", ".mpg", ".mpeg"}


def _get_suffix(name: str) -> str:
    return name[name.rfind(".") :].lower()


def has_image_suffix(name: str) -> bool:
    return _get_suffix(name) in _IMAGE_SUFFIXES


def is_image_file(path: Path | os.DirEntry[str]) -> bool:
    """Returns whether `path` has an image suffix or, if it has no suffix, an image header."""
    if "." in path.name[1:-1] or not os.path.isfile(path):
        return has_image_suffix(path.name)
    try:
        with Image.open(os.fspath(path), formats=_FORMATS):
            return True
    except Image.DecompressionBombError:
        return True
    except OSError, ValueError:
        return False


class DecodedImage(NamedTuple):
    """An image's views, and its metadata.

    Attributes:
        views: uint8, of `ResizeSpec.shape`.
        aspect_ratio: The width over the height of the region that the first view shows.
        extent: The range of its samples, if they have more than 8 bits.
        is_multipage: The file has further pages or frames, which were not read.
    """

    views: np.ndarray
    aspect_ratio: float = 1.0
    extent: IntensityRange | None = None
    is_multipage: bool = False


def decode_views(file: Any, resize_spec: ResizeSpec) -> np.ndarray:
    """Returns the `views` of `decode_image`."""
    return decode_image(file, resize_spec).views


def decode_image(file: Any, resize_spec: ResizeSpec) -> DecodedImage:
    """Decodes `file`: a path, an open file, a Pillow image or a uint8 array."""
    file = _unwrap_deep_color(file)
    if isinstance(file, Image.Image):
        return _convert_image(file, resize_spec)
    if not _is_encoded(file):
        return _convert_array(np.asarray(file), resize_spec)
    with _open_image(file, resize_spec) as image:
        # The further frames of a phone's JPEG are previews and depth maps.
        is_multipage = image.format != "MPO" and getattr(image, "is_animated", False)
        return _convert_image(image, resize_spec)._replace(is_multipage=is_multipage)


def decode_preview(
    file: Any, max_side: int, intensity_ranges: Sequence[IntensityRange] = ()
) -> Image.Image:
    """Decodes `file` for display: upright sRGB, of its own aspect ratio, and never enlarged."""

    def convert_image(image: Image.Image) -> Image.Image:
        image, profile, _ = _convert_to_upright_rgb(image, intensity_ranges)
        preview = image.copy()  # `thumbnail` works in place, and `image` may be the caller's.
        preview.thumbnail((max_side, max_side))
        return color_modes.convert_to_srgb(preview, profile)

    file = _unwrap_deep_color(file)
    if isinstance(file, Image.Image):
        return convert_image(file)
    if not _is_encoded(file):
        return convert_image(_wrap_array(np.asarray(file)))
    with _open_image(file, ResizeSpec(math.ceil(max_side / JPEG_OVERSAMPLING))) as image:
        return convert_image(image)


def measure_image(file: Any, resize_spec: ResizeSpec) -> IntensityRange | None:
    """Returns the `extent` of `decode_image`. Of an 8-bit file it reads only the header."""
    file, samples = _unwrap_deep_color(file), None
    if isinstance(file, Image.Image):
        samples = color_modes.read_deep_samples(file)
    elif _is_encoded(file):
        with _open_image(file, resize_spec) as image:
            samples = color_modes.read_deep_samples(image)
    return None if samples is None else measure_extent(samples)


def _unwrap_deep_color(file: Any) -> Any:
    """Returns the open file behind a caller's 16-bit color image, which loading would truncate."""
    is_deep = isinstance(file, Image.Image) and not file.tell() and color_modes.has_deep_color(file)
    return file.fp if is_deep else file


def _is_encoded(file: Any) -> bool:
    return isinstance(file, str | Path) or hasattr(file, "read")


def _open_image(file: Any, resize_spec: ResizeSpec) -> Image.Image:
    if isinstance(file, str | Path) and _get_suffix(str(file)) in _RAW_SUFFIXES:
        raise ValueError("a camera's raw file; export it as JPEG")
    try:
        image = Image.open(file, formats=_FORMATS)
    except Image.DecompressionBombError as error:
        if resize_spec.legacy_decoding:
            raise
        image = _open_large_jpeg(file, error)
    image.draft(None, (JPEG_OVERSAMPLING * resize_spec.size,) * 2)
    return image


def _open_large_jpeg(file: Any, error: Exception) -> ImageFile.ImageFile:
    """Opens a JPEG of up to `MAX_JPEG_PIXELS`. For another format it raises `error`."""
    # Pillow's limit is global and belongs to the calling program, so it is restored afterward.
    with _PIXEL_LIMIT_LOCK:
        previous_limit = Image.MAX_IMAGE_PIXELS
        Image.MAX_IMAGE_PIXELS = MAX_JPEG_PIXELS // 2  # Pillow raises at twice this number.
        try:
            with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
                return Image.open(file, formats=["JPEG"])
        except UnidentifiedImageError:
            raise error from None
        finally:
            Image.MAX_IMAGE_PIXELS = previous_limit


def _convert_array(array: np.ndarray, resize_spec: ResizeSpec) -> DecodedImage:
    if array.dtype == np.uint8 and array.shape == resize_spec.shape and array.shape[-1] == 3:
        return DecodedImage(array)
    return _convert_image(_wrap_array(array), resize_spec)


def _wrap_array(array: np.ndarray) -> Image.Image:
    if array.dtype != np.uint8 or array.ndim not in (2, 3):
        raise ValueError(f"it is {array.dtype} {array.shape}, not uint8 [height, width, channels]")
    return Image.fromarray(array[..., 0] if array.shape[2:] == (1,) else array)


def _convert_image(image: Image.Image, resize_spec: ResizeSpec) -> DecodedImage:
    if resize_spec.legacy_decoding:
        return DecodedImage(np.asarray(_resize_views(_convert_legacy(image), resize_spec)[0]))
    image, profile, extent = _convert_to_upright_rgb(image, resize_spec.intensity_ranges)
    views = _resize_views(image, resize_spec)
    arrays = [np.asarray(color_modes.convert_to_srgb(view, profile)) for view in views]
    aspect_ratio = 1.0 if resize_spec.views == CENTER_CROP else image.width / image.height
    return DecodedImage(np.dstack(arrays) if len(arrays) > 1 else arrays[0], aspect_ratio, extent)


def _convert_to_upright_rgb(
    image: Image.Image, intensity_ranges: Sequence[IntensityRange]
) -> tuple[Image.Image, bytes | None, IntensityRange | None]:
    """Returns the 8-bit RGB image, its ICC profile, and the extent of any deep samples.

    The caller applies the profile after resizing, where the pixels are fewest.
    """
    samples, extent = color_modes.read_deep_samples(image), None
    image.load()  # It applies a TIFF's orientation, and reads the metadata at a PNG's end.
    orientation, profile = _read_orientation(image), image.info.get("icc_profile")
    if samples is not None:
        image, extent = color_modes.reduce_bit_depth(image, samples, intensity_ranges)
    if image.mode == "CMYK":
        image = color_modes.convert_to_srgb(image, profile)
    if orientation in _TRANSPOSITIONS:
        image = image.transpose(_TRANSPOSITIONS[orientation])
    profile = None if image.mode in ("1", "L", "LA") else profile
    return color_modes.convert_to_rgb(image), profile, extent


def _read_orientation(image: Image.Image) -> Any:
    """Returns the EXIF orientation. `ImageOps.exif_transpose` fails on other, mistyped tags."""
    try:
        return image.getexif().get(ExifTags.Base.Orientation)
    except SyntaxError, ValueError, struct.error:  # A viewer shows such a file as it is stored.
        return None


def _convert_legacy(image: Image.Image) -> Image.Image:
    """Converts to RGB as formats 1 and 2 did. Their `data_digest` depends on every pixel."""
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I;16"):
        image = Image.fromarray(np.rint(np.asarray(image) / 257).astype(np.uint8))
    elif image.mode in ("I", "F"):
        raise ValueError("models and runs of formats 1 and 2 cannot read signed or float samples")
    return color_modes.convert_to_rgb(image, background=255)


def _resize_views(image: Image.Image, resize_spec: ResizeSpec) -> list[Image.Image]:
    if resize_spec.views == CENTER_CROP and image.width != image.height:
        top, left, side = locate_central_square(image.height, image.width, min)
        image = image.crop((left, top, left + side, top + side))
    is_resized = image.size == (resize_spec.size, resize_spec.size)
    frame = image if is_resized else _resize_box(image, (0, 0, *image.size), resize_spec)
    if resize_spec.views != FRAME_AND_CROP:
        return [frame]
    if image.width == image.height:
        return [frame, frame]
    thumbnail = frame.resize((THUMBNAIL_SIZE,) * 2, Image.Resampling.BILINEAR)
    square = locate_detail_square(np.asarray(thumbnail, np.float32), image.height, image.width, np)
    top, left, side = map(float, square)
    return [frame, _resize_box(image, (left, top, left + side, top + side), resize_spec)]


def _resize_box(image: Image.Image, box: tuple[float, ...], resize_spec: ResizeSpec) -> Image.Image:
    """Resizes the width first, as the export does. Pillow's own order depends on the shape."""
    left, top, right, bottom = box
    size, method = resize_spec.size, Image.Resampling[resize_spec.method.upper()]
    narrowed = image.resize((size, image.height), method, (left, 0, right, image.height))
    return narrowed.resize((size, size), method, (0, top, size, bottom))
