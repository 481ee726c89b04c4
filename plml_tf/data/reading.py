"""Decodes many image files in parallel and in bounded memory, for training and prediction."""

import contextlib
import functools
import io
import itertools
import logging
import os
import signal
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import AbstractContextManager
from typing import Any

import loky
import numpy as np
from PIL import UnidentifiedImageError

from plml_tf.data.decoding import decode_image, measure_image
from plml_tf.data.geometry import ResizeSpec
from plml_tf.data.intensity import IntensityRange, count_flattened, fit_ranges
from plml_tf.data.sources.source import EncodedImage
from plml_tf.errors import UserError, format_truncated_list

_BYTES_PER_CHUNK, _MAX_CHUNK_SIZE = 2**26, 8192
_MIN_FILES_FOR_PROCESSES = 3000
_NUM_WORKERS = min(loky.cpu_count(), 16)

_log = logging.getLogger(__name__)


def iterate_chunks[Item](images: Iterable[Item], image_size: int) -> Iterator[tuple[Item, ...]]:
    """Yields `images` in chunks whose decoded pixels take at most `_BYTES_PER_CHUNK`."""
    chunk_size = min(max(_BYTES_PER_CHUNK // (3 * image_size**2), 1), _MAX_CHUNK_SIZE)
    return itertools.batched(images, chunk_size, strict=False)


def map_in_parallel[Result](
    function: Callable[[Any], Result], images: Sequence[EncodedImage], failures: list[str]
) -> list[Result | None]:
    """Applies `function` to each image's file.

    Where it raises, the result is None, and the image's name and the cause go into `failures`.
    """
    files = [image.file for image in images]
    shards = itertools.batched(files, len(files) // (4 * _NUM_WORKERS) + 1, strict=False)
    with _create_executor(files) as executor:
        shard_outcomes = executor.map(functools.partial(_map_catching_errors, function), shards)
        outcomes = list(itertools.chain.from_iterable(shard_outcomes))
    for image, (_, cause) in zip(images, outcomes, strict=True):
        if cause:
            failures.append(f"{image.name}: {cause}")
    return [result for result, _ in outcomes]


def _create_executor(files: Sequence[Any]) -> AbstractContextManager[Executor]:
    """Returns a process pool for many files, and a thread pool otherwise.

    Decoding a small file mostly holds the interpreter lock, but processes start slowly.
    """
    are_picklable = all(isinstance(file, str | io.BytesIO) for file in files)
    if len(files) < _MIN_FILES_FOR_PROCESSES or not are_picklable:
        return ThreadPoolExecutor(_NUM_WORKERS)
    options = {"timeout": 2, "initializer": _initialize_worker, "initargs": (os.getpid(),)}
    return contextlib.nullcontext(loky.get_reusable_executor(_NUM_WORKERS, **options))


def _initialize_worker(parent_pid: int) -> None:
    """Makes a worker ignore SIGINT, and exit when its parent does, even if that is killed."""

    def exit_with_parent() -> None:
        while os.getppid() == parent_pid:
            time.sleep(0.5)
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=exit_with_parent, daemon=True).start()


def _map_catching_errors[Result](
    function: Callable[[Any], Result], files: Sequence[Any]
) -> list[tuple[Any, str]]:
    def call_function(file: Any) -> tuple[Any, str]:
        try:
            return function(file), ""
        except UnidentifiedImageError:
            return None, "empty, damaged or in an unsupported format"
        except FileNotFoundError:
            return None, "no such file"
        except Exception as error:  # Each of Pillow's decoders raises its own error types.
            return None, str(error) or type(error).__name__

    return [call_function(file) for file in files]


def format_failures(failures: Sequence[str], remedy: str) -> str:
    return "\n  ".join(
        [f"{len(failures)} of the images cannot be read. {remedy}", *sorted(failures)]
    )


def decode_batches(
    images: Sequence[EncodedImage], resize_spec: ResizeSpec, failures: list[str] | None
) -> Iterator[tuple[list[EncodedImage], np.ndarray]]:
    """Yields the readable `images` in batches, with their uint8 views `[n, *resize_spec.shape]`.

    Unreadable ones are reported in `failures` or, without that list, all in one `UserError`.
    """
    errors = [] if failures is None else failures
    multipage_names = []
    for batch in iterate_chunks(images, resize_spec.size):
        results = map_in_parallel(lambda file: decode_image(file, resize_spec), batch, errors)
        pairs = [(image, result) for image, result in zip(batch, results, strict=True) if result]
        multipage_names += [image.name for image, result in pairs if result.is_multipage]
        if pairs and not (failures is None and errors):
            yield [image for image, _ in pairs], np.array([result.views for _, result in pairs])
    if failures is None and errors:
        raise UserError(format_failures(errors, "Repair or remove them:"))
    log_multipage_files(multipage_names)


def fit_resize_spec(resize_spec: ResizeSpec, images: Sequence[EncodedImage]) -> ResizeSpec:
    """Returns a model's `resize_spec` with intensity ranges for the support set `images`."""
    if resize_spec.legacy_decoding or not images:
        return resize_spec
    # Decoding reports the unreadable files later.
    results = map_in_parallel(lambda file: measure_image(file, resize_spec), images, failures=[])
    extents = [extent for extent in results if extent]
    ranges = fit_ranges(extents, resize_spec.intensity_ranges)
    if extents:
        log_intensity_ranges(ranges, count_flattened(extents, ranges))
    return resize_spec._replace(intensity_ranges=ranges)


def log_multipage_files(names: Sequence[str]) -> None:
    if names:
        message = "%d files have several pages or frames, and only the first is used: %s."
        _log.warning(message, len(names), format_truncated_list(list(names)))


def log_intensity_ranges(ranges: Iterable[IntensityRange], flattened_count: int) -> None:
    for entry in ranges:
        if not entry.is_fixed:
            message = "Images with %s samples are scaled from black at %g to white at %g."
            _log.info(message, entry.sample_type, entry.low, entry.high)
    if flattened_count:
        _log.warning(
            "%d images have almost no contrast in that intensity range. If the files have "
            "different bit depths, convert them to one; otherwise set data.intensity_range.",
            flattened_count,
        )
