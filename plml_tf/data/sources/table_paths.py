"""Finds the image files that a label table's cells refer to."""

import collections
import functools
import logging
import os
import re
import unicodedata
import urllib.parse
from collections.abc import Iterable, Sequence
from pathlib import Path

from plml_tf.data.decoding import has_image_suffix
from plml_tf.data.sources.directory_tree import scan_directory
from plml_tf.data.sources.source import ImageSplit
from plml_tf.data.sources.split_names import parse_split, parse_split_name
from plml_tf.errors import UserError, format_truncated_list

_MAX_SEARCH_DEPTH = 3
# Label Studio refers to an image by a URL, and prefixes the name of an uploaded file with a hash.
_URL = re.compile(r"(?:\w+://[^/]+)?/data/(?:local-files/\?d=|upload/\d+/)(.+)|\w+://([^?]+).*")
_UPLOAD_HASH = re.compile(r"^[0-9a-f]{8}-")

_log = logging.getLogger(__name__)


class ImageLocator:
    """Resolves paths relative to the directory of `table`, or else searches below it."""

    def __init__(self, table: Path) -> None:
        self._table, self._directory = table, os.path.abspath(table.parent)
        self._index_directory = functools.cache(_index_directory)

    def is_image(self, cell: str) -> bool:
        """Returns whether `cell` has an image suffix, or is the name of an image without it."""
        return has_image_suffix(cell) or bool(
            self._find_at_path(cell) or self._search_subdirectories(cell)
        )

    def resolve_paths(self, cells: Sequence[str], splits: Sequence[ImageSplit | None]) -> list[str]:
        """Returns an absolute path for each cell. The decoder reports those that do not exist."""
        matches = [self._find_at_path(cell) for cell in cells]
        # If some paths exist, a file of the same name elsewhere must not replace a missing one.
        if not any(matches):
            matches = list(map(self._search_subdirectories, cells, splits, strict=True))
            if directories := sorted({os.path.dirname(p) for paths in matches for p in paths}):
                _log.info(
                    "Found the images of %s in %s.", self._table, format_truncated_list(directories)
                )
        for cell, paths in zip(cells, matches, strict=True):
            if len(paths) > 1:
                raise UserError(
                    f"{cell!r} in {self._table} matches several files: "
                    f"{format_truncated_list(paths)}. Give "
                    "its path from the table's directory, with the suffix."
                )
        return [
            paths[0] if paths else self._join_path(cell)
            for cell, paths in zip(cells, matches, strict=True)
        ]

    def _join_path(self, cell: str) -> str:
        path = cell.replace("\\", "/")
        path = os.path.expanduser(path) if path.startswith("~/") else path
        return os.path.abspath(os.path.join(self._directory, path))

    def _find_at_path(self, cell: str) -> list[str]:
        path = self._join_path(cell)
        if os.path.isfile(path):
            return [path]
        return [match for match in self._match_components(path) if os.path.isfile(match)]

    def _match_components(self, path: str) -> list[str]:
        """Returns the existing paths that differ from `path` only as `_index_names` allows."""
        parent, name = os.path.split(path)
        parents = [parent] if os.path.isdir(parent) else self._match_components(parent)
        indexes = map(self._index_directory, parents)
        return [match for index in indexes for match in index.get(_fold_name(name), ())]

    @functools.cached_property
    def _image_index(self) -> dict[str, list[str]]:
        tree = scan_directory(Path(self._directory), max_depth=_MAX_SEARCH_DEPTH)
        return _index_names(tree.iterate_images())

    def _search_subdirectories(self, cell: str, split: ImageSplit | None = None) -> list[str]:
        """Returns the images below the table's directory whose paths end as `cell` does."""
        if url := _URL.fullmatch(cell):
            cell = urllib.parse.unquote(url[1] or url[2])
        elif os.path.isabs(cell):
            return []
        *parents, name = map(_fold_name, cell.replace("\\", "/").removeprefix("./").split("/"))
        index = self._image_index
        paths = index.get(name) or index.get(_UPLOAD_HASH.sub("", name) if url else name, [])
        if split is None and (table_name := parse_split_name(self._table.stem)):
            split = table_name.split
        matches = []
        for path in paths:
            directories = Path(path).relative_to(self._directory).parts[:-1]
            pairs = zip(reversed(parents), reversed(directories), strict=False)
            # Kaggle's `train.csv` refers to `train/1.jpg`, never to `test/1.jpg`.
            splits = {parse_split(directory) for directory in directories} - {None}
            has_parents = all(parent == _fold_name(directory) for parent, directory in pairs)
            if has_parents and (split is None or splits <= {split}):
                matches.append(path)
        return matches


def _fold_name(name: str) -> str:
    """Ignores what file systems and upload forms change: Unicode form, case and spaces."""
    return unicodedata.normalize("NFC", name).casefold().replace(" ", "_")


def _index_names(paths: Iterable[str]) -> dict[str, list[str]]:
    """Maps folded file names to paths. An image is also listed under its name without a suffix."""
    index = collections.defaultdict(list)
    for path in paths:
        name = _fold_name(os.path.basename(path))
        index[name].append(path)
        if has_image_suffix(name):
            index[name.rpartition(".")[0]].append(path)
    return index


def _index_directory(directory: str) -> dict[str, list[str]]:
    try:
        return _index_names(sorted(entry.path for entry in os.scandir(directory)))
    except OSError:
        return {}
