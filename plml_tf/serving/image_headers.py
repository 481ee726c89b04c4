"""Reads in a graph the JPEG and PNG metadata that TensorFlow's decoders ignore."""

from collections.abc import Callable
from typing import NamedTuple

import tensorflow as tf

JPEG_SIGNATURE, PNG_SIGNATURE = b"\xff\xd8\xff", b"\x89PNG\r\n\x1a\n"

_START_OF_SCAN = 0xDA
_ORIENTATION_TAG, _LONG_TYPE = 0x0112, 4
_XMP_ORIENTATION = r'^\C*?tiff:Orientation(?:="|>)([0-9])\C*$|^\C*$'
# zlib expands data up to a thousand times.
_MAX_COMPRESSED_PROFILE_BYTES = 2**16


class Header(NamedTuple):
    """Scalars. The strings are empty where the file has no such metadata.

    Attributes:
        bit_depth: Of one sample.
        channel_count: Of color: 1, 3, or 4 for CMYK.
        is_progressive: A JPEG whose decoder holds the whole image at full size.
        has_color_key: A PNG declares transparent colors, or palette entries.
        has_opaque_metadata: Its orientation or profile may be in an encoding that is not read here.
    """

    height: tf.Tensor
    width: tf.Tensor
    bit_depth: tf.Tensor
    channel_count: tf.Tensor
    is_progressive: tf.Tensor
    exif: tf.Tensor
    xmp: tf.Tensor
    icc_profile: tf.Tensor
    has_alpha: tf.Tensor
    has_color_key: tf.Tensor
    has_opaque_metadata: tf.Tensor


class ByteReader:
    """Reads integers from the string `data`. Reading past its end gives zeros."""

    def __init__(self, data: tf.Tensor, is_little_endian: tf.Tensor | bool = False) -> None:
        self._bytes = tf.pad(tf.io.decode_raw(data, tf.uint8), [[0, 1]])
        self._is_little_endian = is_little_endian
        self.length = tf.size(self._bytes, tf.int64) - 1

    def read_unsigned(self, offsets: tf.Tensor | int, byte_count: int) -> tf.Tensor:
        """Returns an int64 of `byte_count` bytes from each of `offsets`."""
        indices = tf.cast(offsets, tf.int64)[..., None] + list(range(byte_count))
        values = tf.cast(tf.gather(self._bytes, tf.minimum(indices, self.length)), tf.int64)
        weights = tf.constant([256**power for power in range(byte_count)], tf.int64)
        return tf.reduce_sum(values * tf.where(self._is_little_endian, weights, weights[::-1]), -1)


def has_prefix(strings: tf.Tensor, prefix: bytes) -> tf.Tensor:
    return tf.strings.substr(strings, 0, len(prefix)) == prefix


def read_header(file: tf.Tensor) -> Header:
    """Parses a JPEG or PNG `file` without decoding its pixels."""
    is_png = has_prefix(file, PNG_SIGNATURE)
    return tf.cond(is_png, lambda: _read_png_header(file), lambda: _read_jpeg_header(file))


def read_orientation(header: Header) -> tf.Tensor:
    """Returns the orientation in the first EXIF directory, else that in the XMP, else 0."""
    exif = tf.strings.regex_replace(header.exif, r"^(Exif\x00\x00)+", "")
    reader = ByteReader(exif, is_little_endian=has_prefix(exif, b"II"))
    directory = reader.read_unsigned(4, 4)
    entries = directory + 2 + 12 * tf.range(reader.read_unsigned(directory, 2))
    entries = entries[reader.read_unsigned(entries, 2) == _ORIENTATION_TAG]
    values = tf.where(
        reader.read_unsigned(entries + 2, 2) == _LONG_TYPE,
        reader.read_unsigned(entries + 8, 4),
        reader.read_unsigned(entries + 8, 2),
    )
    from_xmp = tf.strings.regex_replace(header.xmp, _XMP_ORIENTATION, r"0\1", replace_global=False)
    return tf.concat([[tf.strings.to_number(from_xmp, tf.int64)], values], 0)[-1]


def _read_jpeg_header(file: tf.Tensor) -> Header:
    reader = ByteReader(file)

    def find_next_segment(offset: tf.Tensor) -> tf.Tensor:
        marker = reader.read_unsigned(offset, 2) - 0xFF00
        is_segment = (marker > 0) & (marker < 0xFF)  # Padding may precede a segment.
        end = tf.where(is_segment, offset + 2 + reader.read_unsigned(offset + 2, 2), offset + 1)
        return tf.where(marker == _START_OF_SCAN, reader.length, end)

    offsets, lengths = _list_segments(2, reader.length, find_next_segment)
    offsets, lengths = offsets[lengths >= 4], lengths[lengths >= 4]
    markers = reader.read_unsigned(offsets + 1, 1)
    payloads = tf.strings.substr(file, offsets + 4, lengths - 4)
    # Three of the markers from 0xC0 to 0xCF are tables; the others start a frame.
    is_frame = (markers // 16 == 0xC) & ((markers % 4 != 0) | (markers == 0xC0))
    frame = offsets[is_frame][0]
    return Header(
        height=reader.read_unsigned(frame + 5, 2),
        width=reader.read_unsigned(frame + 7, 2),
        bit_depth=reader.read_unsigned(frame + 4, 1),
        channel_count=reader.read_unsigned(frame + 9, 1),
        is_progressive=reader.read_unsigned(frame + 1, 1) % 4 == 2,
        exif=_join_payloads(payloads, b"Exif\0\0"),
        xmp=_join_payloads(payloads, b"http://ns.adobe.com/xap/1.0/\0"),
        icc_profile=_join_payloads(payloads, b"ICC_PROFILE\0", skip=2),
        has_alpha=tf.constant(False),
        has_color_key=tf.constant(False),
        has_opaque_metadata=tf.constant(False),
    )


def _read_png_header(file: tf.Tensor) -> Header:
    reader = ByteReader(file)

    def find_next_chunk(offset: tf.Tensor) -> tf.Tensor:
        is_last = reader.read_unsigned(offset + 4, 4) == int.from_bytes(b"IEND")
        return tf.where(is_last, reader.length, offset + 12 + reader.read_unsigned(offset, 4))

    offsets, _ = _list_segments(len(PNG_SIGNATURE), reader.length - 11, find_next_chunk)
    offsets = offsets[reader.read_unsigned(offsets + 4, 4) != int.from_bytes(b"IDAT")]
    chunks = tf.strings.substr(file, offsets + 4, 4 + reader.read_unsigned(offsets, 4))
    color_type = reader.read_unsigned(25, 1)
    profile = tf.strings.regex_replace(_join_payloads(chunks, b"iCCP"), r"^\C*?\x00\x00", "")
    profile_length = tf.strings.length(profile)
    is_too_long = profile_length > _MAX_COMPRESSED_PROFILE_BYTES
    exif = _join_payloads(chunks, b"eXIf")
    text_exif = r"(tEXt|zTXt|iTXt)(Raw profile type )?exif\x00\C*"
    compressed_xmp = r"(zTXtXML:com\.adobe\.xmp\x00|iTXtXML:com\.adobe\.xmp\x00\x01)\C*"
    return Header(
        height=reader.read_unsigned(20, 4),
        width=reader.read_unsigned(16, 4),
        bit_depth=reader.read_unsigned(24, 1),
        channel_count=color_type // 2 % 2 * 2 + 1,
        is_progressive=tf.constant(False),
        exif=exif,
        xmp=_join_payloads(chunks, b"iTXtXML:com.adobe.xmp\0")
        + _join_payloads(chunks, b"tEXtXML:com.adobe.xmp\0"),
        icc_profile=tf.cond(
            (profile_length > 0) & ~is_too_long,
            lambda: tf.io.decode_compressed(profile, "ZLIB"),
            lambda: tf.constant(""),
        ),
        has_alpha=color_type >= 4,
        has_color_key=tf.reduce_any(has_prefix(chunks, b"tRNS")),
        has_opaque_metadata=is_too_long
        | tf.reduce_any(tf.strings.regex_full_match(chunks, compressed_xmp))
        | (tf.reduce_any(tf.strings.regex_full_match(chunks, text_exif)) & (exif == "")),
    )


def _list_segments(
    start: int, end: tf.Tensor, find_next: Callable[[tf.Tensor], tf.Tensor]
) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns the offsets and lengths `[n]` of the segments that begin from `start` to `end`."""
    last, offsets = tf.while_loop(
        lambda offset, _: offset < end,
        lambda offset, offsets: (find_next(offset), offsets.write(offsets.size(), offset)),
        (tf.constant(start, tf.int64), tf.TensorArray(tf.int64, 0, True, element_shape=[])),
    )
    offsets = offsets.stack()
    return offsets, tf.concat([offsets[1:], [last]], 0) - offsets


def _join_payloads(segments: tf.Tensor, prefix: bytes, skip: int = 0) -> tf.Tensor:
    """Concatenates the `segments` that start with `prefix`, without it and `skip` more bytes."""
    matching = segments[has_prefix(segments, prefix)]
    return tf.strings.reduce_join(tf.strings.substr(matching, len(prefix) + skip, 2**31 - 1))
