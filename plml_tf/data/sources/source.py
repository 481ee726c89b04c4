"""The interface between every origin of images and the store."""

import collections
import dataclasses
import enum
import hashlib
import itertools
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

UNLABELED = -1


class ImageSplit(enum.IntEnum):
    """The user's own split of the images. Data without one is all `TRAIN`."""

    TRAIN = 0
    VALIDATION = 1
    TEST = 2


class EncodedImage(NamedTuple):
    """An image that is not decoded yet.

    Attributes:
        file: Anything that `decode_image` takes. A path is a `str`, which is cheap to pickle.
        fingerprint: Text that changes whenever `file` does, or empty if that needs reading it.
    """

    name: str
    label: int
    file: Any
    fingerprint: str = ""
    split: ImageSplit = ImageSplit.TRAIN


@dataclasses.dataclass(frozen=True)
class Source:
    """Images that are not decoded yet.

    Attributes:
        fingerprint: Text that changes whenever the images do, and costs no decoding.
        class_names: The name of each label. An image may also be `UNLABELED`.
        image_count: The maximum number of images that `read_images` yields.
        read_images: Yields the images, always in the same order.
        label_counts: The number of images by (split, label), for a source of files.
    """

    fingerprint: str
    class_names: list[str]
    image_count: int
    read_images: Callable[[], Iterator[EncodedImage]]
    label_counts: collections.Counter[tuple[ImageSplit, int]] = dataclasses.field(
        default_factory=collections.Counter
    )

    def concatenate(self, unlabeled: Source) -> Source:
        return Source(
            self.fingerprint + unlabeled.fingerprint,
            self.class_names,
            self.image_count + unlabeled.image_count,
            lambda: itertools.chain(self.read_images(), unlabeled.read_images()),
            self.label_counts + unlabeled.label_counts,
        )


def create_file_source(
    class_names: list[str],
    names: list[str],
    labels: list[int],
    paths: list[str],
    splits: list[ImageSplit] | None = None,
) -> Source:
    """Creates a source from each file's name in messages, label, path and split."""
    file_fingerprints = list(map(compute_file_fingerprint, paths))
    splits = splits or [ImageSplit.TRAIN] * len(paths)
    text = "\0".join([ascii((class_names, labels, bytes(splits))), *names, *file_fingerprints])
    fingerprint = hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()
    return Source(
        fingerprint,
        class_names,
        len(paths),
        lambda: map(EncodedImage, names, labels, paths, file_fingerprints, splits, strict=True),
        collections.Counter(zip(splits, labels, strict=True)),
    )


def compute_file_fingerprint(path: str | Path) -> str:
    try:
        status = os.stat(path)
    except OSError, ValueError:  # The decoder reports it with the other unreadable files.
        return ""
    # Archives and copies can keep a file's size and modification time, but not its change time.
    return f"{path} {status.st_ino} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"
