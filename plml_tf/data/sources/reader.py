"""The one reader of users' data: training, `predict` and `FewShotClassifier` all call it."""

import collections
import functools
import logging
import operator
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from plml_tf.data.benchmarks import BENCHMARKS
from plml_tf.data.decoding import is_image_file
from plml_tf.data.sources.archives import open_packed_source
from plml_tf.data.sources.directories import read_class_directories
from plml_tf.data.sources.directory_tree import scan_directory
from plml_tf.data.sources.labels import LABELING_HINT, LabeledFile, collect_origins, resolve_labels
from plml_tf.data.sources.legacy_reader import list_legacy_images, read_legacy_labeled
from plml_tf.data.sources.reader_options import DEFAULT_OPTIONS, ReaderOptions
from plml_tf.data.sources.source import (
    UNLABELED,
    EncodedImage,
    ImageSplit,
    Source,
    create_file_source,
)
from plml_tf.data.sources.table_formats import TABLE_SUFFIXES
from plml_tf.data.sources.tables import read_label_table
from plml_tf.errors import UserError, format_truncated_list

GLYPHS = "synthetic:glyphs"

_ARCHIVE_SUFFIXES = (".zip", ".tar", ".gz", ".tgz", ".bz2", ".xz", ".7z", ".rar")
MAX_LOGGED_CLASSES = 250

_log = logging.getLogger(__name__)


def open_source(
    path: str,
    unlabeled_path: str = "",
    benchmark: str = "",
    setting: str = "data.path",
    options: ReaderOptions = DEFAULT_OPTIONS,
) -> Source:
    """Opens a directory, a label table, `tfds:NAME` or `synthetic:glyphs`, and unlabeled images.

    Args:
        benchmark: If given, the directory may also be in one of the layouts of `archives`.
        setting: The name of `path` in messages.
    """
    root = Path(path).expanduser().absolute()
    unlabeled_root = Path(unlabeled_path).expanduser().absolute() if unlabeled_path else None
    unlabeled = list_image_files(unlabeled_root, "data.unlabeled_path") if unlabeled_root else []
    if options.is_legacy and unlabeled_root and unlabeled_root.is_dir():
        unlabeled = list_legacy_images(unlabeled_root)
    try:
        source = _open_dataset(path) or (open_packed_source(root) if benchmark else None)
        if source:
            names = format_truncated_list(source.class_names, MAX_LOGGED_CLASSES)
            message = "%s has %d classes and %d images: %s."
            _log.info(message, setting, len(source.class_names), source.image_count, names)
        else:
            source = read_labeled_images(root, setting, options, unlabeled_root)
            if not options.is_legacy:
                unlabeled = exclude_listed_files(unlabeled, source.read_images())
    except UserError as error:
        if benchmark and not path.startswith("tfds:"):
            raise UserError(f"{error} {BENCHMARKS[benchmark].format_instructions()}") from error
        raise
    if not unlabeled:
        return source
    return source.concatenate(
        create_file_source([], unlabeled, [UNLABELED] * len(unlabeled), unlabeled)
    )


def read_labeled_images(
    path: Path,
    setting: str,
    options: ReaderOptions,
    unlabeled_root: Path | None = None,
    requires_labels: bool = True,
) -> Source:
    """Reads class directories or a label table, and logs the classes and their image counts.

    Args:
        setting: The name of `path` in messages.
        unlabeled_root: A directory of unlabeled images, which is no class if it is inside `path`.
        requires_labels: If False, a table whose labels are all empty is accepted.
    """
    if not (path.is_dir() or (path.is_file() and path.suffix.lower() in TABLE_SUFFIXES)):
        problem = "is a file but no table" if path.exists() else "does not exist"
        if path.exists() and path.suffix.lower() in _ARCHIVE_SUFFIXES:
            problem += "; if it is an archive, unpack it"
        raise UserError(
            f"{setting} {path} {problem}. It must be a directory of class directories, or a label "
            f"table ({', '.join(TABLE_SUFFIXES)})."
        )
    excluded = frozenset([unlabeled_root.resolve()] if unlabeled_root else []) - {path.resolve()}
    if options.is_legacy:
        source = read_legacy_labeled(path, excluded)
    elif path.is_dir():
        source = _build_source(read_class_directories(path, setting, options, excluded), options)
    else:
        source = _build_source(read_label_table(path), options)
    if requires_labels and not source.class_names:
        raise UserError(f"{setting} {path} has no labeled image. {LABELING_HINT}")
    _log_counts(setting, source.class_names, source.label_counts)
    return source


def list_image_files(path: Path, setting: str) -> list[str]:
    """Returns the path of every image under `path`, or of the one image that it is."""
    if not path.exists():
        raise UserError(f"{setting} {path} does not exist.")
    if path.is_dir():
        paths = list(scan_directory(path).iterate_images())
    else:
        paths = [str(path)] if is_image_file(path) else []
    if not paths:
        raise UserError(f"{setting} {path} holds no images. It must be a directory of images.")
    return paths


def exclude_listed_files(paths: Sequence[str], listed: Iterable[EncodedImage]) -> list[str]:
    """Returns the `paths` that resolve to none of the files in `listed`."""
    if not paths:
        return []
    resolve_directory = functools.cache(os.path.realpath)

    def resolve_path(path: str) -> str:
        if os.path.islink(path):
            return os.path.realpath(path)
        directory, name = os.path.split(path)
        return os.path.join(resolve_directory(directory), name)

    listed_paths = {resolve_path(image.file) for image in listed if isinstance(image.file, str)}
    remaining = [path for path in paths if resolve_path(path) not in listed_paths]
    if count := len(paths) - len(remaining):
        _log.info("%d of the unlabeled images are already listed, and count once.", count)
    return remaining


def log_class_counts(
    setting: str, class_names: Sequence[str], images: Iterable[EncodedImage]
) -> None:
    """Logs each class with its number of `images`, split by split."""
    counts = collections.Counter((image.split, image.label) for image in images)
    _log_counts(setting, class_names, counts)


def _log_counts(
    setting: str, class_names: Sequence[str], counts: Mapping[tuple[ImageSplit, int], int]
) -> None:
    splits = sorted({split for split, _ in counts})
    for split in splits:
        class_counts = {key[1]: count for key, count in sorted(counts.items()) if key[0] == split}
        unlabeled_count = class_counts.pop(UNLABELED, 0)
        entries = [f"{class_names[label]} ({count})" for label, count in class_counts.items()]
        _log.info(
            "%s has %d classes and %d labeled images%s: %s.%s",
            setting,
            len(entries),
            sum(class_counts.values()),
            f" in its {split.name.lower()} split" if len(splits) > 1 else "",
            format_truncated_list(entries, MAX_LOGGED_CLASSES),
            f" It also lists {unlabeled_count} unlabeled images." if unlabeled_count else "",
        )


def _open_dataset(path: str) -> Source | None:
    # Both libraries below are slow to import, and most runs need neither.
    if path.startswith("tfds:"):
        from plml_tf.data.sources.tfds import open_tfds_source

        return open_tfds_source(path.removeprefix("tfds:"))
    if path == GLYPHS:
        from plml_tf.data.sources.glyphs import create_glyph_source

        _log.info("These images are synthetic: distorted glyphs. Do not quote their scores.")
        return create_glyph_source()
    return None


def _build_source(labeled_files: list[LabeledFile], options: ReaderOptions) -> Source:
    """Maps labels to classes, and lists each file once. The input order has no effect."""
    class_by_label = resolve_labels(
        collect_origins((file.label, file.origin) for file in labeled_files),
        options,
        all(file.is_directory_label for file in labeled_files),
    )
    by_path: dict[str, LabeledFile] = {}
    for file in labeled_files:
        # Copying every entry would slow down the listing of a large directory.
        if class_by_label[file.label] != file.label:
            file = file._replace(label=class_by_label[file.label])
        other = by_path.setdefault(file.path, file)
        if other is file:
            continue
        if file.label and other.label and file.label != other.label:
            raise UserError(
                f"{file.name} has two labels: {other.label!r} and {file.label!r} ({other.origin} "
                f"and {file.origin})."
            )
        by_path[file.path] = min(file, other, key=lambda entry: (not entry.label, entry.split))
    # Two stable sorts compare plain strings, which is faster than allocating and comparing tuples.
    files = sorted(by_path.values(), key=operator.attrgetter("path"))
    files.sort(key=operator.attrgetter("label"))
    if files and files[0].split != ImageSplit.TRAIN and len({file.split for file in files}) == 1:
        files = [file._replace(split=ImageSplit.TRAIN) for file in files]
    if unscorable := [
        file.name for file in files if not file.label and file.split != ImageSplit.TRAIN
    ]:
        _log.warning(
            "Skipped %d test or validation images, which have no labels to be scored by: %s.",
            len(unscorable),
            format_truncated_list(unscorable, 3),
        )
        files = [file for file in files if file.label or file.split == ImageSplit.TRAIN]
    class_names = sorted({file.label for file in files} - {""})
    indices = {name: index for index, name in enumerate(class_names)} | {"": UNLABELED}
    return create_file_source(
        class_names,
        [file.name for file in files],
        [indices[file.label] for file in files],
        [file.path for file in files],
        [file.split for file in files],
    )
