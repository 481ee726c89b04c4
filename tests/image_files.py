"""Generated image files of every supported mode, each with the pixels that a viewer shows."""

import io
import struct
import zlib

import numpy as np
from PIL import ExifTags, Image, PngImagePlugin

HEIGHT, WIDTH = 40, 56
_ROWS, _COLUMNS = np.mgrid[:HEIGHT, :WIDTH]
RGB = np.uint8(np.dstack([6 * _ROWS + 10, 4 * _COLUMNS + 15, 240 - 2 * (_ROWS + _COLUMNS)]))
GRAY = np.uint8(np.clip(4 * _ROWS + 3 * _COLUMNS - 30, 1, 255))
ALPHA = np.uint8(np.clip(8 * _COLUMNS - 60, 0, 255))
IS_MASKED = _COLUMNS < 12

# Display P3: its primaries in D50 XYZ, and its matrix from linear values to linear sRGB.
P3_PRIMARIES = [
    [0.51512, 0.2412, -0.00105],
    [0.29198, 0.69225, 0.04189],
    [0.1571, 0.06657, 0.78407],
]
P3_TO_SRGB = [[1.2249, -0.0420, -0.0197], [-0.2247, 1.0419, -0.0786], [0.0, 0.0, 1.0979]]


def encode_image(image, image_format="PNG", **options):
    image = image if isinstance(image, Image.Image) else Image.fromarray(image)
    if image_format == "JPEG":
        options = {"quality": 100, "subsampling": 0} | options
    file = io.BytesIO()
    image.save(file, image_format, **options)
    return file.getvalue()


def encode_png_chunks(width, height, bit_depth, color_type, data, color_key=()):
    """Writes the PNG files that Pillow cannot. `data` is the scanlines with their filter bytes."""
    chunks = [b"IHDR" + struct.pack(">2I5B", width, height, bit_depth, color_type, 0, 0, 0)]
    chunks += [b"tRNS" + np.array(color_key, ">u2").tobytes()] if color_key else []
    chunks += [b"IDAT" + zlib.compress(data), b"IEND"]
    framed = (
        (len(chunk) - 4).to_bytes(4) + chunk + zlib.crc32(chunk).to_bytes(4) for chunk in chunks
    )
    return b"\x89PNG\r\n\x1a\n" + b"".join(framed)


def encode_deep_png(samples, color_key=()):
    """Writes 16-bit `samples` `[height, width, 2, 3 or 4]`."""
    data = b"".join(b"\0" + row.astype(">u2").tobytes() for row in samples)
    color_type = {2: 4, 3: 2, 4: 6}[samples.shape[-1]]
    return encode_png_chunks(*samples.shape[1::-1], 16, color_type, data, color_key)


def encode_deep_tiff(samples, is_compressed=False):
    """Writes int16 `[height, width, 1]` or uint16 `[height, width, 3]`, which Pillow cannot."""
    height, width, channel_count = samples.shape
    data = samples.astype(samples.dtype.newbyteorder("<")).tobytes()
    data = zlib.compress(data) if is_compressed else data
    data += bytes(len(data) % 2)
    tags = {256: width, 257: height, 258: 16, 259: 8 if is_compressed else 1}
    tags |= {262: 2 if channel_count == 3 else 1, 273: 8, 277: channel_count, 278: height}
    tags |= {279: len(data), 339: 2 if samples.dtype.kind == "i" else 1}
    entries = b"".join(struct.pack("<2HI2H", tag, 3, 1, value, 0) for tag, value in tags.items())
    directory = struct.pack("<H", len(tags)) + entries + bytes(4)
    return b"II*\0" + struct.pack("<I", 8 + len(data)) + data + directory


def _encode_fixed_point(values):
    return np.rint(np.array(values) * 2**16).astype(">i4").tobytes()


def _decode_srgb(levels):
    return np.where(levels <= 0.04045, levels / 12.92, ((levels + 0.055) / 1.055) ** 2.4)


# ICC tone curves, each with the function that it stands for.
TONE_CURVES = {
    "parametric": (
        b"para\0\0\0\0\0\3\0\0"
        + _encode_fixed_point([2.4, 1 / 1.055, 0.055 / 1.055, 1 / 12.92, 0.04045]),
        _decode_srgb,
    ),
    "power": (b"para" + bytes(8) + _encode_fixed_point([1.8]), lambda levels: levels**1.8),
    "gamma": (b"curv" + struct.pack(">2I2H", 0, 1, 576, 0), lambda levels: levels**2.25),
    "table": (
        b"curv"
        + struct.pack(">2I", 0, 1024)
        + np.rint(65535 * _decode_srgb(np.linspace(0, 1, 1024))).astype(">u2").tobytes(),
        _decode_srgb,
    ),
}


def build_p3_profile(curve, extra_tags=None):
    tags = {b"wtpt": [0.9642, 1, 0.8249]}
    tags |= dict(zip((b"rXYZ", b"gXYZ", b"bXYZ"), P3_PRIMARIES, strict=True))
    tags = {name: b"XYZ \0\0\0\0" + _encode_fixed_point(xyz) for name, xyz in tags.items()}
    tags |= dict.fromkeys((b"rTRC", b"gTRC", b"bTRC"), curve) | (extra_tags or {})
    table, offset = len(tags).to_bytes(4), 132 + 12 * len(tags)
    for name, content in tags.items():
        table += name + struct.pack(">2I", offset, len(content))
        offset += len(content)
    header = offset.to_bytes(4) + bytes(4) + b"\4\0\0\0mntrRGB XYZ " + bytes(12) + b"acsp"
    return header.ljust(128, b"\0") + table + b"".join(tags.values())


def convert_p3_to_srgb(pixels, linearize):
    linear = (linearize(pixels / 255) @ P3_TO_SRGB).clip(0, 1)
    return 255 * np.where(linear <= 0.0031308, 12.92 * linear, 1.055 * linear ** (1 / 2.4) - 0.055)


def build_exif(orientation, byte_order=">"):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation], exif[ExifTags.Base.Make] = orientation, "abc"
    exif.endian = byte_order
    return exif.tobytes()


def _composite(pixels, alpha, background=255):
    opacity = np.atleast_3d(alpha / 255)
    return opacity * np.atleast_3d(pixels) + (1 - opacity) * background


def _build_orientation_files():
    flipped, transposed = RGB[:, ::-1], RGB.transpose(1, 0, 2)
    stored = [RGB, flipped, RGB[::-1, ::-1], RGB[::-1], transposed, np.rot90(RGB)]
    stored += [transposed[::-1, ::-1], np.rot90(RGB, -1)]
    files = {
        f"orientation_{index + 1}.jpg": encode_image(
            pixels, "JPEG", exif=build_exif(index + 1, "<>"[index % 2])
        )
        for index, pixels in enumerate(stored)
    }
    rotated, xmp = np.rot90(RGB), '<rdf:Description tiff:Orientation="6"/>'
    text = PngImagePlugin.PngInfo()
    text.add_itxt("XML:com.adobe.xmp", xmp)
    # The ASCII tag Make is renumbered as XResolution, which must be a rational.
    mistyped = build_exif(6).replace(b"\x01\x0f\x00\x02", b"\x01\x1a\x00\x02")
    files |= {
        "mistyped_exif.jpg": encode_image(rotated, "JPEG", exif=mistyped),
        "damaged_exif.jpg": encode_image(RGB, "JPEG", exif=b"Exif\0\0damaged data"),
        "exif_in_a_comment.jpg": encode_image(RGB, "JPEG", comment=b" " + build_exif(6)),
        "exif.png": encode_image(rotated, exif=build_exif(6)),
        "exif.tiff": encode_image(rotated, "TIFF", exif=build_exif(6)),
        "exif.webp": encode_image(rotated, "WEBP", exif=build_exif(6), lossless=True),
        "xmp.png": encode_image(rotated, pnginfo=text),
        "xmp.jpg": encode_image(rotated, "JPEG", xmp=xmp.encode()),
        "exif_before_xmp.jpg": encode_image(RGB, "JPEG", exif=build_exif(1), xmp=xmp.encode()),
    }
    return {name: (content, RGB) for name, content in files.items()}


def _build_deep_files():
    gray, rgb, alpha = (257 * np.uint16(values) for values in (GRAY, RGB, ALPHA))
    twelve_bits = np.uint16(np.rint(RGB / 255 * 4095))
    rgb_key = np.where(IS_MASKED[..., None], np.uint16([1, 2, 3]), rgb)
    signed = np.int16(np.int32(gray) - 2**15)[..., None]
    with_nan = np.where(IS_MASKED, np.nan, GRAY / 255).astype(np.float32)
    return {
        "gray16.png": (encode_image(gray), GRAY),
        "gray16.pgm": (encode_image(gray, "PPM"), GRAY),
        "gray16.tiff": (encode_image(gray, "TIFF"), GRAY),
        "gray16_key.png": (
            encode_image(gray * ~IS_MASKED, transparency=0),
            np.where(IS_MASKED, 255, GRAY),
        ),
        "gray16_alpha.png": (encode_deep_png(np.dstack([gray, alpha])), _composite(GRAY, ALPHA)),
        "rgb16.png": (encode_deep_png(rgb), RGB),
        "rgb16_key.png": (encode_deep_png(rgb_key, (1, 2, 3)), _composite(RGB, 255 * ~IS_MASKED)),
        "rgba16.png": (encode_deep_png(np.dstack([rgb, alpha])), _composite(RGB, ALPHA)),
        "rgb12.tiff": (encode_deep_tiff(twelve_bits), RGB),
        "rgb12_deflate.tiff": (encode_deep_tiff(twelve_bits, is_compressed=True), RGB),
        "int16.tiff": (encode_deep_tiff(signed), GRAY),
        "int32.tiff": (encode_image(np.int32(gray), "TIFF"), GRAY),
        "float.tiff": (encode_image(np.float32(GRAY / 255), "TIFF"), GRAY),
        "float_nan.tiff": (encode_image(with_nan, "TIFF"), GRAY * ~IS_MASKED),
    }


def _build_8_bit_files():
    rgba, white = np.dstack([RGB, ALPHA]), np.full_like(RGB, 255)
    palette = Image.fromarray(rgba).quantize()
    palette_pixels = np.asarray(palette.convert("RGBA"))
    few_colors = Image.fromarray(RGB).quantize(16)
    two_bits = b"".join(b"\0" + b"\x1b" * (WIDTH // 4) for _ in range(HEIGHT))
    pages = {"save_all": True, "append_images": [Image.fromarray(white)]}
    files = {
        "rgb.png": (encode_image(RGB), RGB),
        "rgb.bmp": (encode_image(RGB, "BMP"), RGB),
        "gray.gif": (encode_image(GRAY, "GIF"), GRAY),
        "gray.png": (encode_image(GRAY), GRAY),
        "gray.jpg": (encode_image(GRAY, "JPEG"), GRAY),
        "progressive.jpg": (encode_image(RGB, "JPEG", progressive=True), RGB),
        "cmyk.jpg": (encode_image(Image.fromarray(RGB).convert("CMYK"), "JPEG"), RGB),
        "one_bit.png": (encode_image(GRAY > 128), 255 * (GRAY > 128)),
        "palette_4_bits.png": (encode_image(few_colors, bits=4), few_colors.convert("RGB")),
        "two_bits_key.png": (
            encode_png_chunks(WIDTH, HEIGHT, 2, 0, two_bits, (1,)),
            np.array([0, 255, 170, 255])[_COLUMNS % 4],
        ),
        "rgba.png": (encode_image(rgba), _composite(RGB, ALPHA)),
        "gray_alpha.png": (encode_image(np.dstack([GRAY, ALPHA])), _composite(GRAY, ALPHA)),
        "palette_alpha.png": (
            encode_image(palette),
            _composite(palette_pixels[..., :3], palette_pixels[..., 3]),
        ),
        "rgb_key.png": (
            encode_image(RGB * ~IS_MASKED[..., None], transparency=(0, 0, 0)),
            _composite(RGB, 255 * ~IS_MASKED),
        ),
        "gray_key.png": (
            encode_image(GRAY * ~IS_MASKED, transparency=0),
            np.where(IS_MASKED, 255, GRAY),
        ),
        "white_icon.png": (encode_image(np.dstack([white, ALPHA])), _composite(white, ALPHA, 128)),
        "pages.tiff": (encode_image(RGB, "TIFF", **pages), RGB),
        "animation.png": (encode_image(RGB, **pages), RGB),
        "damaged_profile.jpg": (encode_image(RGB, "JPEG", icc_profile=b"damaged"), RGB),
    }
    # Saturated colors are excluded: near the edge of sRGB, one level of rounding becomes several.
    muted = RGB // 3 + 100
    for name, (curve, linearize) in TONE_CURVES.items():
        profile, expected = build_p3_profile(curve), convert_p3_to_srgb(muted, linearize)
        files[f"p3_{name}.png"] = encode_image(muted, icc_profile=profile), expected
    files["p3.jpg"] = encode_image(muted, "JPEG", icc_profile=profile), expected
    return files


def build_image_files():
    """Returns `{name: (content, expected)}`, with `expected` as uint8 `[HEIGHT, WIDTH, 3]`."""
    files = _build_8_bit_files() | _build_deep_files() | _build_orientation_files()
    return {
        name: (content, np.uint8(np.rint(np.atleast_3d(expected) * np.ones(3))))
        for name, (content, expected) in files.items()
    }
