"""Applies in a graph the RGB profiles of cameras and displays: three tone curves and a matrix."""

from typing import NamedTuple

import numpy as np
import tensorflow as tf

from plml_tf.serving.image_headers import ByteReader

# The XYZ of sRGB's red, green and blue, adapted to the D50 white of ICC profiles.
_SRGB_PRIMARIES = np.array(
    [[0.43604, 0.22248, 0.01392], [0.38511, 0.71690, 0.09707], [0.14305, 0.06061, 0.71391]]
)
_REQUIRED_TAGS = (b"rXYZ", b"gXYZ", b"bXYZ", b"rTRC", b"gTRC", b"bTRC")
_MAX_TAG_COUNT = 100
_LEVELS = np.linspace(0, 1, 256, dtype=np.float32)


class RGBProfile(NamedTuple):
    """`curves` `[3, 256]` linearize the levels, and `primaries` `[3, 3]` converts them to XYZ.

    Both are undefined unless `is_supported`, which is false for a profile of lookup tables.
    """

    curves: tf.Tensor
    primaries: tf.Tensor
    is_supported: tf.Tensor


def has_color_space(profile: tf.Tensor, name: bytes) -> tf.Tensor:
    return ByteReader(profile).read_unsigned(16, 4) == int.from_bytes(name)


def parse_profile(profile: tf.Tensor) -> RGBProfile:
    reader = ByteReader(profile)
    entries = 132 + 12 * tf.range(tf.minimum(reader.read_unsigned(128, 4), _MAX_TAG_COUNT))
    tags = reader.read_unsigned(entries, 4)
    matches = tags == tf.constant([[int.from_bytes(tag)] for tag in _REQUIRED_TAGS], tf.int64)
    offsets = tf.reduce_sum(tf.cast(matches, tf.int64) * reader.read_unsigned(entries + 4, 4), 1)
    curves, has_curves = _read_curves(reader, offsets[3:, None])
    has_tables = tf.reduce_any(tags // 256 == int.from_bytes(b"A2B"))
    return RGBProfile(
        curves,
        _read_fixed_point(reader, offsets[:3, None] + [8, 12, 16]),
        tf.reduce_all(offsets > 0) & has_curves & ~has_tables,
    )


def convert_to_srgb(views: tf.Tensor, profile: RGBProfile) -> tf.Tensor:
    """Converts uint8 `views` `[size, size, 3 or 6]` from `profile`."""
    levels = tf.cast(tf.reshape(views, [-1, 3]), tf.int32)
    linear = tf.gather(tf.reshape(profile.curves, [-1]), levels + 256 * tf.range(3))
    matrix = profile.primaries @ np.linalg.inv(_SRGB_PRIMARIES).astype(np.float32)
    linear = tf.clip_by_value(linear @ matrix, 0, 1)
    encoded = tf.where(linear <= 0.0031308, 12.92 * linear, 1.055 * linear ** (1 / 2.4) - 0.055)
    return tf.reshape(tf.cast(tf.round(255 * encoded), tf.uint8), views.shape)


def _read_fixed_point(reader: ByteReader, offsets: tf.Tensor) -> tf.Tensor:
    """Reads signed numbers of 16 integer and 16 fraction bits."""
    signed = (reader.read_unsigned(offsets, 4) + 2**31) % 2**32 - 2**31
    return tf.cast(signed, tf.float32) / 2**16


def _read_curves(reader: ByteReader, offsets: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns the curves `[3, 256]` at `offsets` `[3, 1]`, and whether their types are known."""

    def read_table(indices: tf.Tensor) -> tf.Tensor:
        entries = reader.read_unsigned(offsets + 12 + 2 * tf.cast(indices, tf.int64), 2)
        return tf.cast(entries, tf.float32)

    # A table of one entry is an exponent, and an empty one is the identity.
    count = tf.cast(reader.read_unsigned(offsets + 8, 4), tf.float32)
    positions = tf.maximum(count - 1, 0) * _LEVELS
    lower, upper = read_table(tf.floor(positions)), read_table(tf.math.ceil(positions))
    interpolated = (lower + (upper - lower) * (positions % 1)) / (2**16 - 1)
    table = tf.where(count > 1, interpolated, tf.pow(_LEVELS, tf.where(count > 0, lower / 256, 1)))

    # Function type 0 is a plain power, and type 3 has a linear toe, as sRGB does.
    function_type = reader.read_unsigned(offsets + 8, 2)
    parameters = _read_fixed_point(reader, offsets + list(range(12, 32, 4)))
    gamma, gain, bias, toe_slope, toe_end = tf.split(parameters, 5, -1)
    with_toe = tf.where(toe_end > _LEVELS, toe_slope * _LEVELS, (gain * _LEVELS + bias) ** gamma)
    function = tf.where(function_type == 0, tf.pow(_LEVELS, gamma), with_toe)

    is_table = reader.read_unsigned(offsets, 4) == int.from_bytes(b"curv")
    is_known = is_table | (function_type == 0) | (function_type == 3)
    return tf.where(is_table, table, function), tf.reduce_all(is_known)
