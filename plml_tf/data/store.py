"""Decodes images once into a memory-mapped cache, keyed by file content and not by path."""

import dataclasses
import hashlib
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from plml_tf.data import reading
from plml_tf.data.array_cache import (
    HASH_BYTES,
    ArrayCache,
    IndexedArray,
    compute_hash,
    split_hashes,
)
from plml_tf.data.geometry import FRAME_AND_CROP, ResizeSpec
from plml_tf.data.intensity import IntensityRange, count_flattened, fit_ranges
from plml_tf.data.sources.source import EncodedImage, Source
from plml_tf.data.view_cache import ViewCache
from plml_tf.errors import UserError
from plml_tf.utils import files, locks
from plml_tf.utils.progress import create_progress_bar

_INDEX_FIELDS = (
    *("rows", "keys", "crop_rows", "crop_keys", "labels", "splits", "file_names"),
    *("aspect_ratios", "multipage_names"),
)

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Store:
    """Decoded images.

    Attributes:
        images: uint8 `[n, size, size, 3]`, the first view of each image.
        labels: `[n]`, indices in `class_names`, or `UNLABELED`.
        content_hashes: A hash of each image's pixels.
        digest: A hash of the content, which is unchanged by moving or copying the source.
        splits: int8 `[n]`, each image's `ImageSplit`.
        aspect_ratios: `[n]`, the width over the height of what `images` shows.
        crops, crop_hashes: As `images` and `content_hashes`, for the second view if there is one.
        intensity_ranges: The ranges that deep samples were scaled by.
    """

    images: IndexedArray
    labels: np.ndarray
    class_names: list[str]
    file_names: list[str]
    content_hashes: list[bytes]
    digest: str
    splits: np.ndarray = dataclasses.field(default_factory=lambda: np.zeros(0, np.int8))
    aspect_ratios: np.ndarray = dataclasses.field(default_factory=lambda: np.zeros(0))
    crops: IndexedArray | None = None
    crop_hashes: Sequence[bytes] = ()
    intensity_ranges: tuple[IntensityRange, ...] = ()

    @staticmethod
    def create_empty(image_size: int) -> Store:
        empty = np.zeros(0, np.int32)
        pixels = np.zeros((0, image_size, image_size, 3), np.uint8)
        return Store(IndexedArray(pixels, empty), empty, [], [], [], "")

    def find_duplicates(self, indices: np.ndarray, reference_indices: np.ndarray) -> np.ndarray:
        """Returns the mask of the `indices` whose pixels equal those of a reference image."""
        reference_hashes = {self.content_hashes[index] for index in reference_indices}
        return np.array([self.content_hashes[index] in reference_hashes for index in indices], bool)


def open_store(
    source: Source, resize_spec: ResizeSpec, cache_directory: Path, skip_unreadable: bool = False
) -> Store:
    """Returns the store of `source`, decoding only the files that are not in `cache_directory`."""
    view_cache = ViewCache(cache_directory, resize_spec)
    fingerprint = ascii((resize_spec.intensity_ranges, source.fingerprint))
    index_path = view_cache.pixels.directory / f"{compute_hash(fingerprint.encode()).hex()}.json"
    failures: list[str] = []
    with locks.acquire_lock(index_path.with_suffix(".lock")):
        if index_path.exists():
            index = files.read_json(index_path)
        else:
            index = _build_index(source, view_cache, resize_spec.intensity_ranges, failures)
            if not failures:  # A failure may be temporary, such as a missing permission.
                files.write_json(index_path, index, indent=None)  # Indenting is slow.
    if failures and not skip_unreadable:
        remedy = "Repair or remove them, or set data.skip_unreadable:"
        raise UserError(reading.format_failures(failures, remedy))
    if failures:
        _log.warning("%s", reading.format_failures(failures, "They are skipped:"))
    ranges = tuple(IntensityRange(*entry) for entry in index["intensity_ranges"])
    reading.log_intensity_ranges(ranges, index["flattened_count"])
    reading.log_multipage_files(index["multipage_names"])
    return Store(
        images=view_cache.pixels.select(np.array(index["rows"], np.int64)),
        labels=np.array(index["labels"], np.int32),
        class_names=source.class_names,
        file_names=index["file_names"],
        content_hashes=[bytes.fromhex(key) for key in index["keys"]],
        digest=index["digest"],
        splits=np.array(index["splits"], np.int8),
        aspect_ratios=np.array(index["aspect_ratios"]),
        crops=view_cache.pixels.select(np.array(index["crop_rows"], np.int64)),
        crop_hashes=[bytes.fromhex(key) for key in index["crop_keys"]],
        intensity_ranges=ranges,
    )


def _build_index(
    source: Source, cache: ViewCache, ranges: tuple[IntensityRange, ...], failures: list[str]
) -> dict[str, Any]:
    """Reads `source`, and a second time if its deep samples need other intensity `ranges`."""
    hash_cache = open_hash_cache(cache.pixels.directory.parent)
    index: dict[str, list[Any]] = {name: [] for name in _INDEX_FIELDS}
    digest, extents = hashlib.sha256(), []
    with create_progress_bar("decode", source.image_count, "image") as bar:
        for batch in reading.iterate_chunks(source.read_images(), cache.resize_spec.size):
            file_hashes = compute_file_hashes(batch, hash_cache, failures)
            cached = cache.load_batch(batch, file_hashes, ranges, failures)
            pixels = cache.pixels.select(cached.indices)[:]
            digest.update(pixels.data)
            index["keys"] += [compute_hash(image.data).hex() for image in pixels]
            index["rows"] += cached.indices.tolist()
            index["labels"] += [image.label for image in cached.images]
            index["splits"] += [int(image.split) for image in cached.images]
            index["file_names"] += [image.name for image in cached.images]
            index["aspect_ratios"] += cached.aspect_ratios.tolist()
            index["multipage_names"] += cached.multipage_names
            if cache.resize_spec.views == FRAME_AND_CROP:
                crops = cache.pixels.select(cached.crop_indices)[:]
                index["crop_rows"] += cached.crop_indices.tolist()
                index["crop_keys"] += [compute_hash(image.data).hex() for image in crops]
            extents += cached.extents
            bar.update(len(batch))
    if (fitted := fit_ranges(extents, ranges)) != ranges:
        failures.clear()
        return _build_index(source, cache, fitted, failures)
    if not failures:
        _log.info("Decoded %d new images of %d.", cache.decoded_count, len(index["rows"]))
    digest.update(ascii((source.class_names, index["labels"])).encode())
    if any(index["splits"]):
        digest.update(bytes(index["splits"]))
    intensity = {"intensity_ranges": ranges, "flattened_count": count_flattened(extents, ranges)}
    return {"digest": digest.hexdigest(), **intensity, **index}


def open_hash_cache(cache_directory: Path) -> ArrayCache:
    """Returns the cache that maps a file's fingerprint to its hash."""
    return ArrayCache(cache_directory / "files", (HASH_BYTES,), np.uint8)


def compute_file_hashes(
    images: Sequence[EncodedImage], hash_cache: ArrayCache, failures: list[str]
) -> list[bytes]:
    """Returns the hash of each file, or empty bytes if it cannot be opened.

    A file is read only if its fingerprint is not in `hash_cache`.
    """
    keys = [compute_hash(ascii(image.fingerprint).encode()) for image in images]
    cache_indices = hash_cache.find_indices(keys)
    is_cached = cache_indices >= 0
    cached_hashes = iter(split_hashes(hash_cache.select(cache_indices)[is_cached].tobytes()))
    hashes = [next(cached_hashes) if is_hit else b"" for is_hit in is_cached.tolist()]

    uncached = np.flatnonzero(~is_cached).tolist()
    results = reading.map_in_parallel(_hash_file, [images[index] for index in uncached], failures)
    for index, file_hash in zip(uncached, results, strict=True):
        hashes[index] = file_hash or b""
    cacheable = [index for index in uncached if hashes[index] and images[index].fingerprint]
    values = np.frombuffer(b"".join(hashes[index] for index in cacheable), np.uint8)
    hash_cache.add([keys[index] for index in cacheable], values)
    return hashes


def _hash_file(file: Any) -> bytes:
    if isinstance(file, np.ndarray):
        return compute_hash(ascii(file.shape).encode() + file.tobytes())
    if not isinstance(file, str):
        file.seek(0)
        return compute_hash(file.read())
    with open(file, "rb", buffering=0) as opened:
        return hashlib.file_digest(opened, "sha256").digest()[:HASH_BYTES]
