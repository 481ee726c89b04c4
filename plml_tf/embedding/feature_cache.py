"""A frozen backbone's features, cached on disk for training and prediction alike."""

import itertools
import logging
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from plml_tf.data.array_cache import (
    HASH_BYTES,
    ArrayCache,
    IndexedArray,
    compute_hash,
    split_hashes,
)
from plml_tf.data.geometry import ResizeSpec
from plml_tf.data.reading import decode_batches
from plml_tf.data.sources.source import EncodedImage
from plml_tf.data.store import Store, compute_file_hashes, open_hash_cache
from plml_tf.data.view_cache import CACHE_VERSION
from plml_tf.embedding.encoders import Encoder
from plml_tf.embedding.views import AGREEMENT_EXPONENT, embed_views, hash_views, split_views
from plml_tf.utils.progress import create_progress_bar

# An interrupted run loses at most this many images' work.
_IMAGES_PER_WRITE = 128

_log = logging.getLogger(__name__)


def get_default_cache_directory() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "plml_tf").expanduser()


class FeatureCache:
    """The features `[1, 1, width]` of one `encoder`, in a directory of their own.

    A view is keyed by its pixels, so it is embedded once however it was read. The mean of an
    image's views is stored too, so that it can be memory-mapped.

    Args:
        all_gather: Returns each worker's value of its argument. Workers may have a cache each,
            and must make the same calls of `encoder`.
    """

    def __init__(
        self,
        encoder: Encoder,
        cache_directory: Path,
        all_gather: Callable[[np.ndarray], list[np.ndarray]] = lambda value: [value],
    ) -> None:
        self._encoder, self._cache_directory = encoder, cache_directory
        self._all_gather = all_gather
        directory = cache_directory / f"features-{encoder.digest}"
        self._features = ArrayCache(directory, (1, 1, encoder.width), np.float32)
        # It maps a file to the hashes of its frame and its crop, which are equal for one view.
        self._view_hashes = ArrayCache(cache_directory / "view-hashes", (2, HASH_BYTES), np.uint8)

    def extract_from_store(self, store: Store, required_indices: np.ndarray) -> IndexedArray:
        """Returns features `[n, 1, 1, width]`, of which only `required_indices` may be read."""
        keys, view_arrays = store.content_hashes, [store.images]
        if store.crops is not None and store.crop_hashes:
            view_arrays.append(store.crops)
            keys = _derive_mean_keys(keys, store.crop_hashes)
        missing = required_indices[self._find_missing([keys[i] for i in required_indices])]
        with create_progress_bar("embed", len(missing), "image") as bar:
            for start in range(0, len(missing), _IMAGES_PER_WRITE):
                indices = missing[start : start + _IMAGES_PER_WRITE]
                self._add_images([keys[i] for i in indices], [a[indices] for a in view_arrays])
                bar.update(len(indices))
        _log.info("Embedded %d new images of %d.", len(missing), len(required_indices))
        return self._select(keys)

    def extract_from_files(
        self,
        images: Sequence[EncodedImage],
        resize_spec: ResizeSpec,
        failures: list[str] | None,
        title: str,
    ) -> tuple[list[EncodedImage], list[bytes], IndexedArray]:
        """Embeds `images`, which are paths. A file with cached features is not decoded.

        Args:
            failures: As for `decode_batches`.

        Returns:
            The readable images, their `Store.content_hashes`, and features `[n, 1, 1, width]`.
        """
        file_keys = self._derive_file_keys(images, resize_spec)
        file_key_by_path = {image.file: key for image, key in zip(images, file_keys, strict=True)}
        missing = list(itertools.compress(images, self._look_up_files(file_keys)[1] < 0))
        with create_progress_bar(title, len(missing), "image") as bar:
            for decoded, views in prefetch(decode_batches(missing, resize_spec, failures)):
                for start in range(0, len(decoded), _IMAGES_PER_WRITE):
                    batch = slice(start, start + _IMAGES_PER_WRITE)
                    keys = [file_key_by_path[image.file] for image in decoded[batch]]
                    self._add_files(keys, split_views(views[batch]))
                    bar.update(len(keys))
        frame_hashes, indices = self._look_up_files(file_keys)
        is_readable = indices >= 0
        return (
            list(itertools.compress(images, is_readable)),
            list(itertools.compress(frame_hashes, is_readable)),
            self._features.select(indices[is_readable]),
        )

    def _derive_file_keys(self, images: Sequence[EncodedImage], spec: ResizeSpec) -> list[bytes]:
        """A file that cannot be opened gets a key that is in no cache, and decoding reports it."""
        file_hashes = compute_file_hashes(images, open_hash_cache(self._cache_directory), [])
        suffix = ascii((CACHE_VERSION, *spec)).encode()
        return [compute_hash(h + suffix) if h else os.urandom(HASH_BYTES) for h in file_hashes]

    def _look_up_files(self, file_keys: list[bytes]) -> tuple[list[bytes], np.ndarray]:
        """Returns the hash of each file's frame, and the index `[n]` of its features or -1."""
        indices = self._view_hashes.find_indices(file_keys)
        view_hashes = np.zeros((len(file_keys), 2, HASH_BYTES), np.uint8)
        view_hashes[indices >= 0] = self._view_hashes.select(indices)[indices >= 0]
        frame_hashes, crop_hashes = (split_hashes(view_hashes[:, i].tobytes()) for i in range(2))
        mean_keys = _derive_mean_keys(frame_hashes, crop_hashes)
        return frame_hashes, self._features.find_indices(mean_keys)

    def _add_files(self, file_keys: list[bytes], view_arrays: list[np.ndarray]) -> None:
        frame_hashes, crop_hashes = hash_views(view_arrays[0]), hash_views(view_arrays[-1])
        self._add_images(_derive_mean_keys(frame_hashes, crop_hashes), view_arrays)
        pairs = b"".join(itertools.chain(*zip(frame_hashes, crop_hashes, strict=True)))
        self._view_hashes.add(file_keys, np.frombuffer(pairs, np.uint8))

    def _add_images(self, mean_keys: list[bytes], view_arrays: list[np.ndarray]) -> None:
        self._features.add(mean_keys, embed_views(self._embed_cached, *view_arrays))

    def _embed_cached(self, views: np.ndarray) -> np.ndarray:
        """As `Encoder.embed`, which receives only the views that are not cached."""
        keys = hash_views(views)
        if missing := self._find_missing(keys):
            self._features.add([keys[i] for i in missing], self._encoder.embed(views[missing]))
        return self._select(keys)[:][:, 0, 0]

    def _find_missing(self, keys: list[bytes]) -> list[int]:
        """Returns one index into `keys` for each distinct key that any worker's cache lacks."""
        is_missing = np.any(self._all_gather(self._features.find_indices(keys) < 0), 0)
        return list({keys[i]: i for i in np.flatnonzero(is_missing).tolist()}.values())

    def _select(self, keys: list[bytes]) -> IndexedArray:
        return self._features.select(self._features.find_indices(keys))


def _derive_mean_keys(frame_hashes: Sequence[bytes], crop_hashes: Sequence[bytes]) -> list[bytes]:
    """Returns the key of each image's features. With equal views, they are those of the frame."""
    suffix = str(AGREEMENT_EXPONENT).encode()
    return [
        frame if frame == crop else compute_hash(frame + crop + suffix)
        for frame, crop in zip(frame_hashes, crop_hashes, strict=True)
    ]


def prefetch[Item](items: Iterator[Item]) -> Iterator[Item]:
    """Yields `items`, none of which is None, while a thread produces the next one."""
    with ThreadPoolExecutor(1) as executor:
        future = executor.submit(next, items, None)
        while (item := future.result()) is not None:
            future = executor.submit(next, items, None)
            yield item
