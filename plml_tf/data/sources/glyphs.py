"""Synthetic images for the demo: distorted characters in the fonts that Matplotlib ships."""

import io
from collections.abc import Iterator
from pathlib import Path

import matplotlib
import numpy as np
from PIL import Image, ImageDraw, ImageFont

from plml_tf.constants import RandomPurpose
from plml_tf.data.sources.source import EncodedImage, Source
from plml_tf.utils import randomness

# No two of them differ by size alone.
_CHARACTERS = "ABCDEFGHJKLMNPQRSTUVWXYZabdefghmnqrt23456789&@#%?$£¥§ßΔΘΛΞΠΣΦΨΩαδλμπξ"
_FONTS = (
    "DejaVuSans",
    "DejaVuSans-Bold",
    "DejaVuSans-Oblique",
    "DejaVuSansMono",
    "DejaVuSansMono-BoldOblique",
    "DejaVuSerif",
    "DejaVuSerif-Bold",
    "DejaVuSerif-Italic",
    "STIXGeneral",
    "STIXGeneralBolIta",
)
_IMAGES_PER_CLASS = 100
_CANVAS_SIZE = 48


def create_glyph_source() -> Source:
    """Returns a source with one class per character."""
    font_directory = Path(matplotlib.get_data_path(), "fonts", "ttf")

    def read_images() -> Iterator[EncodedImage]:
        fonts = [
            ImageFont.truetype(font_directory / f"{name}.ttf", 0.7 * _CANVAS_SIZE)
            for name in _FONTS
        ]
        for label, character in enumerate(_CHARACTERS):
            rng = randomness.create_rng(0, RandomPurpose.GLYPHS, label)
            for index in range(_IMAGES_PER_CLASS):
                encoded = io.BytesIO()
                _draw_glyph(character, fonts[rng.randint(len(fonts))], rng).save(encoded, "BMP")
                yield EncodedImage(f"{character}/{index}", label, encoded)

    # This file's code determines the images, so it is their fingerprint.
    fingerprint = matplotlib.__version__ + Path(__file__).read_text(encoding="utf-8")
    return Source(fingerprint, list(_CHARACTERS), len(_CHARACTERS) * _IMAGES_PER_CLASS, read_images)


def _draw_glyph(
    character: str, font: ImageFont.FreeTypeFont, rng: np.random.RandomState
) -> Image.Image:
    center = np.full(2, _CANVAS_SIZE / 2)
    mask = Image.new("L", (_CANVAS_SIZE, _CANVAS_SIZE))
    ImageDraw.Draw(mask).text(tuple(center), character, fill=255, font=font, anchor="mm")
    linear = np.eye(2) + rng.uniform(-0.25, 0.25, (2, 2))
    offset = center - linear @ center + rng.uniform(-4, 4, 2)
    warp = np.column_stack([linear, offset]).ravel().tolist()
    mask = mask.transform(mask.size, Image.Transform.AFFINE, warp, Image.Resampling.BILINEAR)
    coverage = np.asarray(mask)[:, :, None] / 255
    dark, light = rng.uniform(0, 110, 3), rng.uniform(145, 255, 3)
    pixels = coverage * dark + (1 - coverage) * light + rng.normal(0, 20, (*mask.size, 3))
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8))
