"""Decodes and embeds the images of a prediction, through the caches. It imports no TensorFlow."""

import collections
import logging
import threading
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from plml_tf.data.array_cache import compute_hash
from plml_tf.data.geometry import ResizeSpec
from plml_tf.data.reading import decode_batches
from plml_tf.data.sources.source import EncodedImage
from plml_tf.embedding.encoders import Encoder
from plml_tf.embedding.feature_cache import FeatureCache, get_default_cache_directory, prefetch
from plml_tf.embedding.views import embed_views, hash_views, split_views
from plml_tf.utils.progress import create_progress_bar

_MAX_CACHE_BYTES = 2**28
_ENTRY_OVERHEAD_BYTES = 256
_FEATURES_PER_BATCH = 4096

_log = logging.getLogger(__name__)

# Maps a model's inputs to embeddings `[n, width]`, or returns them unchanged.
type EncodeFunction = Callable[[np.ndarray], np.ndarray]
# Yields a model's inputs: views or, if it has a frozen backbone, features. See `read_views`.
type InputReader = Callable[
    [list[EncodedImage], ResizeSpec, list[str] | None, str], Iterator[EncodedBatch]
]


class EncodedBatch(NamedTuple):
    """Readable images, with their `hash_views` and their views, features or embeddings."""

    images: list[EncodedImage]
    content_hashes: list[bytes]
    features: np.ndarray

    def select(self, indices: slice) -> EncodedBatch:
        return EncodedBatch(*(field[indices] for field in self))  # type: ignore[arg-type]

    def encode(self, function: EncodeFunction) -> EncodedBatch:
        return self._replace(features=function(self.features))


class CachedEmbedder:
    """Calls `embed` only on views whose embeddings are not in a least-recently-used cache."""

    def __init__(self, embed: EncodeFunction) -> None:
        self._embed = embed
        self._embeddings: collections.OrderedDict[bytes, np.ndarray] = collections.OrderedDict()
        self._lock = threading.Lock()  # Clones share one instance, also across joblib's threads.

    def __call__(self, views: np.ndarray) -> np.ndarray:
        keys = [compute_hash(image.tobytes()) for image in views]
        with self._lock:
            cache = self._embeddings
            if missing := {key: index for index, key in enumerate(keys) if key not in cache}:
                new_embeddings = self._embed(views[list(missing.values())])
                # A row that is not copied would keep its whole batch in memory.
                cache.update(zip(missing, map(np.copy, new_embeddings), strict=True))
            for key in keys:
                cache.move_to_end(key)
            embeddings = np.array([cache[key] for key in keys])
            max_entries = _MAX_CACHE_BYTES // (embeddings[0].nbytes + _ENTRY_OVERHEAD_BYTES)
            while len(cache) > max_entries:
                cache.popitem(last=False)
        return embeddings


def read_views(
    images: list[EncodedImage], resize_spec: ResizeSpec, failures: list[str] | None, title: str
) -> Iterator[EncodedBatch]:
    """Yields the views of the readable `images` in bounded memory, and decodes one batch ahead.

    Args:
        failures: As for `decode_batches`.
        title: The label of the progress bar.
    """
    with create_progress_bar(title, len(images), "image") as bar:
        for decoded_images, views in prefetch(decode_batches(images, resize_spec, failures)):
            yield EncodedBatch(decoded_images, hash_views(views), views)
            bar.update(len(decoded_images))


class FeatureReader:
    """As `read_views`, but yields the features `[n, 1, 1, width]` of a frozen backbone.

    Files go through the feature cache on disk, and arrays through a cache in memory.
    """

    def __init__(self, encoder: Encoder) -> None:
        self._encoder, self._embed_in_memory = encoder, CachedEmbedder(encoder.embed)

    def __call__(
        self,
        images: list[EncodedImage],
        resize_spec: ResizeSpec,
        failures: list[str] | None,
        title: str,
    ) -> Iterator[EncodedBatch]:
        are_files = images and all(isinstance(image.file, str) for image in images)
        if not (are_files and (cache := self._open_disk_cache())):
            for batch in read_views(images, resize_spec, failures, title):
                yield batch.encode(self._embed_views)
            return
        images, hashes, features = cache.extract_from_files(images, resize_spec, failures, title)
        for start in range(0, len(images), _FEATURES_PER_BATCH):
            indices = slice(start, start + _FEATURES_PER_BATCH)
            yield EncodedBatch(images[indices], hashes[indices], features[indices])

    def _embed_views(self, views: np.ndarray) -> np.ndarray:
        return embed_views(self._embed_in_memory, *split_views(views))

    def _open_disk_cache(self) -> FeatureCache | None:
        """Opens it for each call, because it may be deleted while a server runs."""
        try:
            return FeatureCache(self._encoder, get_default_cache_directory())
        except (OSError, RuntimeError) as error:  # A container may have no writable home.
            _log.info("The feature cache is not used: %s", error)
            return None


def encode_all(batches: Iterator[EncodedBatch], encode: EncodeFunction) -> EncodedBatch:
    """Returns `batches` encoded and concatenated. Without any, `features` has the shape `[0]`."""
    images, content_hashes, features = [], [], []
    for batch in batches:
        images += batch.images
        content_hashes += batch.content_hashes
        features.append(encode(batch.features))
    return EncodedBatch(images, content_hashes, np.concatenate(features or [np.zeros(0)]))
