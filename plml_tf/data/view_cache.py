"""The decoded views of image files, cached on disk by each file's content."""

import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from plml_tf.data.array_cache import ArrayCache, compute_hash
from plml_tf.data.decoding import decode_image
from plml_tf.data.geometry import FRAME_AND_CROP, ResizeSpec
from plml_tf.data.intensity import SAMPLE_TYPES, IntensityRange
from plml_tf.data.reading import map_in_parallel
from plml_tf.data.sources.source import EncodedImage

# Increment it when decoding produces different pixels, so that stale caches are not used.
CACHE_VERSION = 3
# The columns of a file's metadata. The sample type is an index in `SAMPLE_TYPES`, or -1.
_ASPECT_RATIO, _IS_MULTIPAGE, _SAMPLE_TYPE, _LOW, _HIGH = _COLUMNS = range(5)


class CachedBatch(NamedTuple):
    """The readable `images` of a batch. The arrays are `[len(images)]`.

    Attributes:
        indices, crop_indices: Each view's index in `ViewCache.pixels`. They are equal for an
            image that is square or has one view.
        extents: The sample ranges of the images with deep samples.
    """

    images: list[EncodedImage]
    indices: np.ndarray
    crop_indices: np.ndarray
    aspect_ratios: np.ndarray
    extents: list[IntensityRange]
    multipage_names: list[str]


class ViewCache:
    """Holds the views for one `resize_spec`, under any intensity ranges.

    Attributes:
        pixels: uint8 `[size, size, 3]` for each distinct view.
        decoded_count: The number of files that were not cached yet.
    """

    def __init__(self, cache_directory: Path, resize_spec: ResizeSpec) -> None:
        name = f"pixels-{CACHE_VERSION}-{resize_spec.size}-{resize_spec.method}-{resize_spec.views}"
        directory = cache_directory / (f"{name}-legacy" if resize_spec.legacy_decoding else name)
        self.resize_spec = resize_spec
        self.pixels = ArrayCache(directory, (resize_spec.size, resize_spec.size, 3), np.uint8)
        self._metadata = ArrayCache(directory / "metadata", (len(_COLUMNS),), np.float64)
        self.decoded_count = 0

    def load_batch(
        self,
        images: Sequence[EncodedImage],
        file_hashes: Sequence[bytes],
        ranges: tuple[IntensityRange, ...],
        failures: list[str],
    ) -> CachedBatch:
        """Decodes the `images` that are not cached, and reports unreadable ones in `failures`.

        Args:
            file_hashes: A hash of each file, or empty bytes if it could not be opened.
        """
        indices, _ = self._find_indices(file_hashes, ranges)
        missing = [index for index in np.flatnonzero(indices < 0).tolist() if file_hashes[index]]
        if missing:
            keys = [file_hashes[index] for index in missing]
            self._decode_images([images[index] for index in missing], keys, ranges, failures)
        indices, crop_indices = self._find_indices(file_hashes, ranges)
        is_readable = indices >= 0
        images = list(itertools.compress(images, is_readable))
        metadata = self._metadata.select(self._metadata.find_indices(file_hashes))[is_readable]
        return CachedBatch(
            images,
            indices[is_readable],
            np.where(crop_indices < 0, indices, crop_indices)[is_readable],
            metadata[:, _ASPECT_RATIO],
            [
                IntensityRange(SAMPLE_TYPES[int(entry[_SAMPLE_TYPE])], entry[_LOW], entry[_HIGH])
                for entry in metadata[metadata[:, _SAMPLE_TYPE] >= 0].tolist()
            ],
            [images[index].name for index in np.flatnonzero(metadata[:, _IS_MULTIPAGE])],
        )

    def _find_indices(
        self, file_hashes: Sequence[bytes], ranges: tuple[IntensityRange, ...]
    ) -> tuple[np.ndarray, np.ndarray]:
        """Returns the indices `[n]` of the first and of the second views, or -1."""
        metadata_indices = self._metadata.find_indices(file_hashes)
        is_cached, keys = metadata_indices >= 0, list(file_hashes)
        is_deep = self._metadata.select(metadata_indices)[is_cached][:, _SAMPLE_TYPE] >= 0
        for index in np.flatnonzero(is_cached)[is_deep]:
            keys[index] = _derive_key(keys[index], ranges)
        has_crops = self.resize_spec.views == FRAME_AND_CROP
        crop_keys = [_derive_key(key, "crop") for key in keys] if has_crops else keys
        indices = np.where(is_cached, self.pixels.find_indices(keys), -1)
        return indices, self.pixels.find_indices(crop_keys)

    def _decode_images(
        self,
        images: Sequence[EncodedImage],
        file_hashes: Sequence[bytes],
        ranges: tuple[IntensityRange, ...],
        failures: list[str],
    ) -> None:
        resize_spec = self.resize_spec._replace(intensity_ranges=ranges)
        results = map_in_parallel(
            lambda file: _decode_to_bytes(file, resize_spec), images, failures
        )
        views, metadata = {}, {}
        for file_hash, result in zip(file_hashes, results, strict=True):
            if result is None:
                continue
            frame, crop, metadata[file_hash] = result
            is_deep = metadata[file_hash][_SAMPLE_TYPE] >= 0
            key = _derive_key(file_hash, ranges) if is_deep else file_hash
            if crop:  # It is written first, so a cached frame implies a cached crop.
                views[_derive_key(key, "crop")] = crop
            views[key] = frame
        self.decoded_count += int((self._metadata.find_indices(list(metadata)) < 0).sum())
        self.pixels.add(list(views), np.frombuffer(b"".join(views.values()), np.uint8))
        self._metadata.add(list(metadata), np.array(list(metadata.values())))


def _derive_key(key: bytes, variant: object) -> bytes:
    return compute_hash(key + ascii(variant).encode())


def _decode_to_bytes(file: Any, resize_spec: ResizeSpec) -> tuple[bytes, bytes, tuple[float, ...]]:
    """Returns the first view, any distinct second view, and the file's metadata.

    Bytes pass between processes several times as fast as small arrays do.
    """
    views, aspect_ratio, extent, is_multipage = decode_image(file, resize_spec)
    frame, crop = views[..., :3].tobytes(), views[..., 3:].tobytes()
    sample_range: tuple[float, ...] = (-1, 0, 0)
    if extent:
        sample_range = (SAMPLE_TYPES.index(extent.sample_type), extent.low, extent.high)
    return frame, b"" if crop == frame else crop, (aspect_ratio, is_multipage, *sample_range)
