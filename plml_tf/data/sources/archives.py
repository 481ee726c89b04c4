"""Reads the archive layouts in which miniImageNet and tieredImageNet are distributed."""

import contextlib
import io
import zipfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from plml_tf.data.sources.pickles import load_pickle
from plml_tf.data.sources.source import (
    EncodedImage,
    Source,
    compute_file_fingerprint,
    create_file_source,
)
from plml_tf.data.sources.tables import read_paths_and_labels
from plml_tf.errors import UserError

_SPELLINGS = {"train": ["train"], "val": ["val", "validation"], "test": ["test"]}


class _PackedSplit(NamedTuple):
    """One split: each image's class name, and a function that yields the images in that order."""

    class_names: list[str]
    read_images: Callable[[], Iterable[Any]]


def open_packed_source(directory: Path) -> Source | None:
    """Returns None if `directory` has no such layout. Classes are named like train/n01532829."""
    if (directory / "images").is_dir() and (tables := _find_split_files(directory, "{}.csv")):
        return _open_table_source(directory / "images", tables)
    for patterns, reader in _READERS.items():
        split_files = [_find_split_files(directory, pattern) for pattern in patterns]
        if any(split_files):
            if not all(split_files):
                raise UserError(
                    f"{directory} lacks {patterns[split_files.index({})].format('train')}."
                )
            return _concatenate_splits(
                {split: [paths[split] for paths in split_files] for split in _SPELLINGS}, reader
            )
    return None


def _find_split_files(directory: Path, pattern: str) -> dict[str, Path]:
    """Returns the file of each split, or an empty dict if no file matches `pattern`."""
    split_files = {
        split: path
        for split, spellings in _SPELLINGS.items()
        for spelling in spellings
        if (path := directory / pattern.format(spelling)).is_file()
    }
    if split_files and (
        missing := [pattern.format(split) for split in _SPELLINGS if split not in split_files]
    ):
        raise UserError(f"{directory} lacks {' and '.join(missing)}.")
    return split_files


def _open_table_source(images: Path, tables: dict[str, Path]) -> Source:
    entries = sorted(
        {
            (f"{split}/{label}", name)
            for split, table in tables.items()
            for name, label in read_paths_and_labels(table)
        }
    )
    label_by_name = _index_names(label for label, _ in entries)
    names, labels = [name for _, name in entries], [label_by_name[label] for label, _ in entries]
    return create_file_source(
        list(label_by_name), names, labels, [str(images / name) for name in names]
    )


def _concatenate_splits(
    paths: dict[str, list[Path]], reader: Callable[..., _PackedSplit]
) -> Source:
    packed_splits = {}
    for split, files in paths.items():
        with _explain_read_errors(files):
            packed_splits[split] = reader(*files)
    label_by_name = _index_names(
        f"{split}/{name}" for split, packed in packed_splits.items() for name in packed.class_names
    )

    def read_images() -> Iterator[EncodedImage]:
        for split, packed in packed_splits.items():
            with _explain_read_errors(paths[split]):
                pairs = zip(packed.class_names, packed.read_images(), strict=True)
                for index, (name, image) in enumerate(pairs):
                    label = label_by_name[f"{split}/{name}"]
                    yield EncodedImage(f"{paths[split][0].name}[{index}]", label, image)

    fingerprint = ascii(
        [compute_file_fingerprint(path) for files in paths.values() for path in files]
    )
    image_count = sum(len(packed.class_names) for packed in packed_splits.values())
    return Source(fingerprint, list(label_by_name), image_count, read_images)


@contextlib.contextmanager
def _explain_read_errors(files: Sequence[Path]) -> Iterator[None]:
    names = " with ".join(map(str, files))
    try:
        yield
    except KeyError as error:
        raise UserError(f"{names} lacks the entry {error}.") from error
    except (ValueError, TypeError, AttributeError, IndexError, EOFError, zipfile.error) as error:
        raise UserError(f"{names} is damaged or has another format: {error}") from error


def _read_cache_pickle(path: Path) -> _PackedSplit:
    content = _decode_keys(load_pickle(path))
    images, classes = _validate_pixels(content["image_data"]), _decode_keys(content["class_dict"])
    entries = [(name, index) for name, indices in classes.items() for index in indices]
    return _PackedSplit(
        [name for name, _ in entries], lambda: (images[index] for _, index in entries)
    )


def _read_array_archive(path: Path) -> _PackedSplit:
    def read_entry(name: str) -> np.ndarray:
        if not zipfile.is_zipfile(path):
            raise ValueError("it is not a NumPy archive")
        with np.load(path) as archive:
            return archive[name]

    return _PackedSplit(
        [_decode_text(target) for target in read_entry("targets").ravel()],
        lambda: _validate_pixels(read_entry("features")),
    )


def _read_png_pickle(images: Path, labels: Path) -> _PackedSplit:
    content = _decode_keys(load_pickle(labels))
    # Two of ImageNet's classes can share their words, so the number stays in the name.
    words = [_decode_text(name).partition(",")[0] for name in content.get("label_specific_str", ())]
    classes = [
        f"{label}.{words[label]}" if words else _decode_text(label)
        for label in content["label_specific"]
    ]
    return _PackedSplit(classes, lambda: (io.BytesIO(png) for png in load_pickle(images)))


def _validate_pixels(images: np.ndarray) -> np.ndarray:
    if images.dtype != np.uint8 or images.shape[3:] != (3,):
        raise ValueError(f"its images are {images.dtype} {images.shape}, not uint8 [n, 84, 84, 3]")
    return images


def _decode_keys(content: dict[Any, Any]) -> dict[str, Any]:
    return {_decode_text(key): value for key, value in content.items()}


def _decode_text(value: Any) -> str:
    return value.decode() if isinstance(value, bytes) else str(value)


def _index_names(names: Iterable[str]) -> dict[str, int]:
    return {name: index for index, name in enumerate(sorted(set(names)))}


_READERS: dict[tuple[str, ...], Callable[..., _PackedSplit]] = {
    ("mini-imagenet-cache-{}.pkl",): _read_cache_pickle,
    ("mini-imagenet-{}.npz",): _read_array_archive,
    ("{}_images_png.pkl", "{}_labels.pkl"): _read_png_pickle,
}
