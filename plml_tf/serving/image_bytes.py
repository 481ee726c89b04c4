"""The steps of `data.decoding` in TensorFlow, for JPEG and PNG files.

A file either gets the pixels of training, or an error that names its index and the cause.
"""

import functools
from collections.abc import Callable

import keras
import tensorflow as tf

from plml_tf.data import intensity
from plml_tf.data.decoding import JPEG_OVERSAMPLING, MAX_JPEG_PIXELS
from plml_tf.data.geometry import ResizeSpec
from plml_tf.serving import icc, image_headers, preprocessing
from plml_tf.serving.image_headers import Header

FILES_SPEC = tf.TensorSpec([None], tf.string, "image_bytes")
# These bound a request's memory. A baseline JPEG counts at the reduced size that it is decoded at.
MAX_DECODED_PIXELS, MAX_SIDE = 25_000_000, 2**16 - 1

_JPEG_RATIOS = (1, 2, 4, 8)
_FULL_16_BITS = intensity.IntensityRange("uint16", 0, 2**16 - 1)

_DAMAGED = "it is damaged or truncated"
_UNSUPPORTED_FORMAT = "it is empty, or is not a JPEG or PNG file"
_TOO_LARGE = f"it exceeds {MAX_DECODED_PIXELS} decoded pixels, or {MAX_SIDE} pixels a side"
_OPAQUE_METADATA = "its EXIF, XMP or ICC data is in an unsupported encoding"
_UNSUPPORTED_PROFILE = "its ICC profile is not a matrix with tone curves; convert it to sRGB"
_UNKNOWN_RANGE = (
    "it uses only part of its 16 bits, and this model has no intensity range; fit the model to "
    "such files, or convert it to 8 bits"
)

# A file's views, and the cause of its failure or "".
type _Result = tuple[tf.Tensor, tf.Tensor]


@functools.lru_cache(maxsize=8)  # Tracing takes seconds.
def trace_decode_files(resize_spec: ResizeSpec) -> Callable[[tf.Tensor], tf.Tensor]:
    """Returns `_decode_files` for `resize_spec`, as a graph function of `FILES_SPEC`."""
    return tf.function(
        lambda files: _decode_files(files, resize_spec), [FILES_SPEC], autograph=False
    )


def _decode_files(files: tf.Tensor, resize_spec: ResizeSpec) -> tf.Tensor:
    """Returns the views, uint8 `[n, *resize_spec.shape]`, of encoded `files` `[n]`.

    Raises:
        tf.errors.InvalidArgumentError: It names every file that cannot be read.
    """

    @tf.autograph.experimental.do_not_convert
    def decode_indexed(index: tf.Tensor, file: tf.Tensor) -> tuple[tf.Tensor, ...]:
        return index[None], *_decode_file(file, resize_spec)

    # A graph cannot catch a decoder's error, but a dataset can drop the element that raised it.
    # The empty file at the end is never dropped, so the batch exists even if all others are.
    padded = tf.concat([files, [""]], 0)
    count = tf.size(padded, tf.int64)
    dataset = tf.data.Dataset.from_tensor_slices((tf.range(count), padded)).map(decode_indexed)
    indices, views, causes = dataset.ignore_errors().batch(count).get_single_element()
    causes = tf.tensor_scatter_nd_update(tf.fill([count], _DAMAGED), indices, causes)[:-1]
    lines = "image_bytes[" + tf.as_string(tf.range(count - 1)) + "] cannot be read: " + causes + "."
    message = tf.strings.reduce_join(lines[causes != ""], separator=" ")
    with tf.control_dependencies([tf.debugging.Assert(message == "", [message])]):
        return tf.identity(views[:-1])


def _decode_file(file: tf.Tensor, resize_spec: ResizeSpec) -> _Result:
    def create_failure(cause: tf.Tensor | str) -> _Result:
        return tf.zeros(resize_spec.shape, tf.uint8), tf.convert_to_tensor(cause)

    def check_and_decode() -> _Result:
        header = image_headers.read_header(file)
        ratio_index = tf.where(is_png, 0, _choose_jpeg_ratio(header, resize_spec.size))
        profile, has_profile = None, False
        cause = tf.where(header.has_opaque_metadata, _OPAQUE_METADATA, "")
        if not resize_spec.legacy_decoding:
            profile = icc.parse_profile(header.icc_profile)
            is_cmyk = header.channel_count == 4
            is_rgb = (header.channel_count == 3) & icc.has_color_space(header.icc_profile, b"RGB ")
            has_profile = is_rgb | (is_cmyk & (header.icc_profile != ""))
            cause = tf.where(
                has_profile & (is_cmyk | ~profile.is_supported), _UNSUPPORTED_PROFILE, cause
            )
        cause = tf.where(_is_too_large(header, ratio_index), _TOO_LARGE, cause)

        def decode() -> _Result:
            image, cause = tf.cond(
                is_png,
                lambda: _decode_png(file, header, resize_spec),
                lambda: (_decode_jpeg(file, ratio_index), tf.constant("")),
            )
            upright = _apply_orientation(image, image_headers.read_orientation(header))
            views = preprocessing.compute_views(upright[None], resize_spec)[0]
            if profile is None:
                return views, cause
            return tf.cond(
                has_profile, lambda: icc.convert_to_srgb(views, profile), lambda: views
            ), cause

        return tf.cond(cause == "", decode, lambda: create_failure(cause))

    is_png = image_headers.has_prefix(file, image_headers.PNG_SIGNATURE)
    is_supported = is_png | image_headers.has_prefix(file, image_headers.JPEG_SIGNATURE)
    views, cause = tf.cond(
        is_supported, check_and_decode, lambda: create_failure(_UNSUPPORTED_FORMAT)
    )
    return tf.ensure_shape(views, resize_spec.shape), tf.ensure_shape(cause, [])


def _choose_jpeg_ratio(header: Header, size: int) -> tf.Tensor:
    """Returns the index in `_JPEG_RATIOS` of the reduction that Pillow's `draft` would choose."""
    max_ratio = tf.minimum(header.height, header.width) // (JPEG_OVERSAMPLING * size)
    return tf.reduce_sum(tf.cast(max_ratio >= _JPEG_RATIOS[1:], tf.int32))


def _is_too_large(header: Header, ratio_index: tf.Tensor) -> tf.Tensor:
    ratio = tf.cast(
        tf.where(header.is_progressive, 1, tf.gather(_JPEG_RATIOS, ratio_index)), tf.int64
    )
    max_pixels = tf.minimum(MAX_DECODED_PIXELS * ratio * ratio, MAX_JPEG_PIXELS)
    has_long_side = tf.maximum(header.height, header.width) > MAX_SIDE
    return has_long_side | (header.height * header.width > max_pixels)


def _decode_jpeg(file: tf.Tensor, ratio_index: tf.Tensor) -> tf.Tensor:
    # The default transform is faster, and several levels away from Pillow's.
    decode = functools.partial(tf.io.decode_jpeg, file, 3, dct_method="INTEGER_ACCURATE")
    return tf.switch_case(ratio_index, [functools.partial(decode, ratio) for ratio in _JPEG_RATIOS])


def _decode_png(file: tf.Tensor, header: Header, resize_spec: ResizeSpec) -> _Result:
    """Returns opaque uint8 `[height, width, 3]`, and the cause of a failure or ""."""

    def decode_8_bits() -> tuple[tf.Tensor, ...]:
        samples = tf.io.decode_png(file, 4)  # With four channels, it applies a color key.
        return samples[..., :3], samples[..., 3], tf.constant("")

    def decode_16_bits() -> tuple[tf.Tensor, ...]:
        samples = tf.io.decode_png(file, 4, tf.uint16)
        color, alpha = samples[..., :3], tf.bitwise.right_shift(samples[..., 3], 8)
        limits, cause = (
            intensity.find_range(resize_spec.intensity_ranges, "uint16"),
            tf.constant(""),
        )
        if limits is None and not resize_spec.legacy_decoding:
            is_full = _spans_16_bits(color[..., : tf.cast(header.channel_count, tf.int32)])
            cause = tf.where(is_full, "", _UNKNOWN_RANGE)
        color = tf.cast(color, tf.float32)
        levels = intensity.scale_to_8_bits(color, limits or _FULL_16_BITS, keras.ops)
        return tf.cast(levels, tf.uint8), tf.cast(alpha, tf.uint8), cause

    def composite_alpha() -> tf.Tensor:
        opacity, background = tf.cast(alpha, tf.float32) / 255, 255.0
        if not resize_spec.legacy_decoding:
            min_channel = tf.cast(tf.reduce_min(color, -1), tf.float32)
            background = intensity.choose_background(min_channel, opacity, keras.ops)
        blended = background + opacity[..., None] * (tf.cast(color, tf.float32) - background)
        return tf.cast(tf.round(blended), tf.uint8)

    is_16_bit = header.bit_depth == 16
    color, alpha, cause = tf.cond(is_16_bit, decode_16_bits, decode_8_bits)
    # The legacy rule ignores the color key of 16-bit files.
    has_color_key = header.has_color_key & ~(is_16_bit & resize_spec.legacy_decoding)
    # The alpha that TensorFlow adds to an opaque file of under 8 bits is not 255.
    return tf.cond(header.has_alpha | has_color_key, composite_alpha, lambda: color), cause


def _spans_16_bits(samples: tf.Tensor) -> tf.Tensor:
    """Returns whether `intensity.fit_ranges` gives `samples` alone the full range of uint16."""
    cumulative = tf.cumsum(tf.math.bincount(tf.cast(tf.reshape(samples, [-1]), tf.int32)))
    count = cumulative[-1]
    rank = tf.math.ceil(intensity.OUTLIER_FRACTION * tf.cast(count, tf.float64))
    rank = tf.minimum(tf.cast(rank, tf.int32), (count - 1) // 2)
    low, high = tf.unstack(tf.searchsorted(cumulative, [rank, count - 1 - rank], "right"), 2)
    # Either condition implies that no range of fewer bits holds the data.
    min_span = int(intensity.MIN_FRACTION_OF_TYPE_RANGE * 2**16)
    return (high - low >= min_span) | ((high == low) & ((high >= 2**14) | (high == 0)))


def _apply_orientation(image: tf.Tensor, orientation: tf.Tensor) -> tf.Tensor:
    def has_orientation(*orientations: int) -> tf.Tensor:
        return tf.reduce_any(orientation == orientations)

    image = tf.cond(
        has_orientation(5, 6, 7, 8), lambda: tf.transpose(image, [1, 0, 2]), lambda: image
    )
    axes = tf.where([has_orientation(3, 4, 7, 8), has_orientation(2, 3, 6, 7)])[:, 0]
    return tf.ensure_shape(tf.reverse(image, axes), [None, None, 3])
