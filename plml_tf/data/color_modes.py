"""Converts every Pillow mode to opaque 8-bit sRGB, by the rules of `intensity`."""

import functools
import io
import re
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np
from PIL import ExifTags, Image, ImageCms

from plml_tf.data import intensity
from plml_tf.data.intensity import IntensityRange

_DEEP_COLOR_RAW_MODE = re.compile(r"(RGB[AX]?|LA|[RGBA]);16([BLN])")
_OPPOSITE_BYTE_ORDER = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}
_WHITE_IS_ZERO = 0


def read_deep_samples(image: Image.Image) -> np.ndarray | None:
    """Returns `[height, width, 1 or 3]` of one of `SAMPLE_TYPES`, or None for an 8-bit image.

    Color samples are available only until `image` is loaded.
    """
    if image.mode.startswith("I;16") or (image.mode, image.format) == ("I", "PPM"):
        return np.asarray(image).astype(np.uint16)[..., None]
    if image.mode in ("I", "F"):
        return np.asarray(image)[..., None]
    if has_deep_color(image):
        low_bytes = _read_low_bytes(image)
        return np.asarray(image)[..., : low_bytes.shape[-1]].astype(np.uint16) << 8 | low_bytes
    return None


def has_deep_color(image: Any) -> bool:
    """Returns whether `image` is a file of 16-bit color that is not loaded yet."""
    tiles = image.tile if image.format in ("PNG", "TIFF") else None
    return bool(tiles and _match_deep_color(tiles[0]))


def _match_deep_color(tile: Any) -> re.Match[str] | None:
    return _DEEP_COLOR_RAW_MODE.fullmatch(tile.args if isinstance(tile.args, str) else tile.args[0])


def _read_low_bytes(image: Any) -> np.ndarray:
    """Reads the low bytes of 16-bit color, which Pillow drops, by swapping the byte order."""

    def swap_byte_order(tile: Any) -> Any:
        match = _match_deep_color(tile)
        assert match is not None
        raw_mode = "RGBA" if is_gray else f"{match[1]};16{_OPPOSITE_BYTE_ORDER[match[2]]}"
        is_text = isinstance(tile.args, str)
        return tile._replace(args=raw_mode if is_text else (raw_mode, *tile.args[1:]))

    # Gray with alpha has no little-endian raw mode, but its four bytes read as RGBA.
    is_gray = image.tile[0].args == "LA;16B"
    with Image.open(image.fp, formats=[image.format]) as reopened:
        reopened.seek(image.tell())
        reopened.tile = [swap_byte_order(tile) for tile in reopened.tile]
        return np.asarray(reopened)[..., slice(1, 2) if is_gray else slice(3)]


def reduce_bit_depth(
    image: Image.Image, samples: np.ndarray, ranges: Sequence[IntensityRange]
) -> tuple[Image.Image, IntensityRange]:
    """Returns `image` with 8 bits a sample, and the extent of its `samples`.

    If `ranges` has none for its sample type, one is fitted to this image alone.
    """
    extent = intensity.measure_extent(samples)
    limits = intensity.find_range(ranges, extent.sample_type) or intensity.fit_ranges([extent])[0]
    scaled = intensity.scale_to_8_bits(samples.astype(np.float32), limits, np)
    levels = np.nan_to_num(scaled, copy=False).astype(np.uint8)
    if getattr(image, "tag_v2", {}).get(ExifTags.Base.PhotometricInterpretation) == _WHITE_IS_ZERO:
        levels = 255 - levels
    reduced = Image.fromarray(levels if levels.shape[-1] == 3 else levels[..., 0])
    if image.mode == "RGBA":
        reduced.putalpha(image.getchannel("A"))
    elif "transparency" in image.info:
        reduced.putalpha(Image.fromarray((samples != image.info["transparency"]).any(-1)))
    return reduced, extent


def convert_to_rgb(image: Image.Image, background: int | None = None) -> Image.Image:
    """Composites an 8-bit `image` over the level `background`, by default `choose_background`."""
    if image.has_transparency_data:
        image = image.convert("RGBA")
        if background is None:
            pixels = np.asarray(image)
            min_channel = np.minimum(np.minimum(pixels[..., 0], pixels[..., 1]), pixels[..., 2])
            levels = min_channel.astype(np.float32)
            background = int(intensity.choose_background(levels, pixels[..., 3], np))
        image = Image.alpha_composite(Image.new("RGBA", image.size, (background,) * 3), image)
    return image if image.mode == "RGB" else image.convert("RGB")


def convert_to_srgb(image: Image.Image, profile: bytes | None) -> Image.Image:
    """Applies the ICC `profile` to an RGB or CMYK `image`. Like a viewer, ignores a bad one."""
    transform = _build_transform(profile, image.mode) if profile else None
    return transform.apply(image) if transform else image


@functools.lru_cache(maxsize=32)  # A dataset's files share a few profiles.
def _build_transform(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    try:
        return ImageCms.buildTransform(
            io.BytesIO(profile), ImageCms.createProfile("sRGB"), mode, "RGB"
        )
    except ImageCms.PyCMSError:
        return None
