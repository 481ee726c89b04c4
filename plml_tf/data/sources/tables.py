"""Finds the paths, labels and splits in a label table."""

import dataclasses
import itertools
import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from plml_tf.data.decoding import has_image_suffix
from plml_tf.data.sources.labels import LabeledFile, compute_label_key
from plml_tf.data.sources.source import ImageSplit
from plml_tf.data.sources.split_names import parse_split
from plml_tf.data.sources.table_formats import Rows, read_rows
from plml_tf.data.sources.table_paths import ImageLocator
from plml_tf.errors import UserError
from plml_tf.utils.spreadsheets import unescape_formula

# In order of priority, as `_normalize_heading` writes them.
_PATH_HEADINGS = (
    *("path", "filepath", "imagepath", "imgpath", "filename", "file", "imagename", "image", "img"),
    *("imageid", "id"),
)
_LABEL_HEADINGS = ("label", "class", "category", "labels", "classname", "choice", "target")
_SPLIT_HEADINGS = ("split", "set", "subset", "partition", "dataset")
# Label Studio and pandas add most of these.
_NON_LABEL_HEADINGS = {
    *_PATH_HEADINGS,
    *("index", "unnamed0", "annotationid", "annotator", "createdat", "updatedat", "leadtime"),
    *("text", "caption", "comment", "comments", "note", "notes"),
}
_MAX_PROBED_ROWS = 30
_ONE_HOT_VALUES = {"": False, "0": False, "false": False, "1": True, "true": True}
_STRUCTURED_LABEL = re.compile(r'\{\s*"|\[\s*["\'{]|\[\d+, ')


@dataclasses.dataclass(frozen=True)
class _Table:
    """`header` is empty if there is none. `skipped` holds it and any title rows above it."""

    path: Path
    header: list[str]
    body: Rows
    skipped: Rows

    def get_column(self, index: int) -> list[str]:
        return [
            unescape_formula(cells[index]) if index < len(cells) else ""
            for cells in self.body.values()
        ]

    def find_columns(self, headings: Iterable[str]) -> list[int]:
        """Returns the indices of the columns that have `headings`, in the order of those."""
        names = list(map(_normalize_heading, self.header))
        return [index for heading in headings for index, n in enumerate(names) if n == heading]

    def list_filled_columns(self) -> list[int]:
        return sorted({i for cells in self.body.values() for i, cell in enumerate(cells) if cell})


def read_label_table(path: Path) -> list[LabeledFile]:
    """Returns an entry for each row, with an absolute path."""
    locator = ImageLocator(path)
    table = _read_table(path, locator)
    cells, labels, row_splits = _read_columns(table, locator)
    paths = locator.resolve_paths(cells, row_splits or [None] * len(cells))
    splits = row_splits or _infer_splits(paths, labels)
    return [
        LabeledFile(image_path, image_path, label, split, f"row {number} of {path}")
        for number, image_path, label, split in zip(table.body, paths, labels, splits, strict=True)
    ]


def read_paths_and_labels(path: Path) -> list[tuple[str, str]]:
    """Returns each row's path and label as they were typed."""
    locator = ImageLocator(path)
    return list(zip(*_read_columns(_read_table(path, locator), locator)[:2], strict=True))


def declares_labels(path: Path) -> bool:
    """Returns whether the first row of a table has headings for both paths and labels."""
    headings = set(map(_normalize_heading, next(iter(read_rows(path).values()), []))) - {"id"}
    return not (headings.isdisjoint(_PATH_HEADINGS) or headings.isdisjoint(_LABEL_HEADINGS))


def _normalize_heading(cell: str) -> str:
    return re.sub(r"[\W_]", "", cell.lower())


def _read_table(path: Path, locator: ImageLocator) -> _Table:
    rows = read_rows(path)
    leading = itertools.takewhile(
        lambda number: not any(map(has_image_suffix, rows[number])),
        itertools.islice(rows, _MAX_PROBED_ROWS),
    )
    scores = {number: _count_headings(rows[number]) for number in leading}
    if any(scores.values()):
        start = max(scores, key=scores.__getitem__) + 1
    else:
        start = next((n for n, cells in rows.items() if any(map(locator.is_image, cells))), 0)
    skipped = {number: cells for number, cells in rows.items() if number < start}
    header = skipped[max(skipped)] if skipped else []
    # Concatenated tables repeat their header.
    body = {number: cells for number, cells in rows.items() if number >= start and cells != header}
    if not (start and body):
        raise UserError(f"{path} names no image. It needs a column of paths and one of labels.")
    return _Table(path, header, body, skipped)


def _count_headings(cells: Sequence[str]) -> int:
    """Returns 0 for a title, and for a row that has no path heading."""
    names = {_normalize_heading(cell) for cell in cells if cell}
    if len(names) < 2 or names.isdisjoint(_PATH_HEADINGS):
        return 0
    return len(names & {*_PATH_HEADINGS, *_LABEL_HEADINGS})


def _read_columns(
    table: _Table, locator: ImageLocator
) -> tuple[list[str], list[str], list[ImageSplit]]:
    """Returns each row's path, label and split. The last is empty without a split column."""
    path_column = _find_path_column(table, locator)
    split_column, splits = _read_splits(table)
    has_full_header = len(table.header) > 1
    paths = table.get_column(path_column)
    for (number, cells), path in zip(table.body.items(), paths, strict=True):
        if has_full_header and any(cells[len(table.header) :]):
            raise UserError(
                f"Row {number} of {table.path} has more cells than the header. Put quotes around "
                "a cell that holds the delimiter."
            )
        if not path:
            raise UserError(f"Row {number} of {table.path} has no path.")
    labels = _read_labels(table, path_column, split_column)
    for number, path, label in zip(table.body, paths, labels, strict=True):
        if "\n" in path + label:
            raise UserError(f"Row {number} of {table.path} has a line break or an unclosed quote.")
        if _STRUCTURED_LABEL.match(label):
            raise UserError(f"Row {number} of {table.path} must have one label, and has {label}.")
    # One-hot labels are the header's cells. Otherwise a row with a label is no title or header.
    label_texts = set(labels) & {cell for cells in table.body.values() for cell in cells if cell}
    for number, cells in table.skipped.items():
        if not _count_headings(cells) and label_texts.intersection(cells[1:]):
            raise UserError(f"Row {number} of {table.path} has a label, and names no image.")
    return paths, labels, splits


def _find_path_column(table: _Table, locator: ImageLocator) -> int:
    label_columns = table.find_columns(_LABEL_HEADINGS)
    filled = [index for index in table.list_filled_columns() if index not in label_columns]
    candidates = [i for i in filled if any(map(has_image_suffix, table.get_column(i)))] or [
        i for i in filled if any(map(locator.is_image, table.get_column(i)[:_MAX_PROBED_ROWS]))
    ]
    named = [i for i in table.find_columns(_PATH_HEADINGS) if i in (candidates or filled)]
    return _require_one_column(table, named[:1] or candidates, "path")


def _read_labels(table: _Table, path_column: int, split_column: int | None) -> list[str]:
    if named := table.find_columns(_LABEL_HEADINGS):
        same_heading_columns = table.find_columns([_normalize_heading(table.header[named[0]])])
        return table.get_column(_require_one_column(table, same_heading_columns, "label"))
    excluded = {path_column, split_column, *table.find_columns(_NON_LABEL_HEADINGS)}
    candidates = [
        index
        for index in table.list_filled_columns()
        if index not in excluded and not (index < path_column and _is_row_counter(table, index))
    ]
    if len(candidates) > 1 and (labels := _read_one_hot_labels(table, candidates)):
        return labels
    return table.get_column(_require_one_column(table, candidates, "label"))


def _is_row_counter(table: _Table, index: int) -> bool:
    cells = table.get_column(index)
    return all(map(str.isdecimal, cells)) and len(set(cells)) == len(cells)


def _read_one_hot_labels(table: _Table, indices: Sequence[int]) -> list[str] | None:
    """Returns None unless each of the columns has a heading and holds only zeros and ones."""
    columns = [[compute_label_key(c).lower() for c in table.get_column(i)] for i in indices]
    is_binary = all(cell in _ONE_HOT_VALUES for column in columns for cell in column)
    if not is_binary or len(table.header) <= max(indices):
        return None
    labels = []
    for number, *cells in zip(table.body, *columns, strict=True):
        names = [table.header[i] for i, c in zip(indices, cells, strict=True) if _ONE_HOT_VALUES[c]]
        if len(names) > 1:
            raise UserError(f"Row {number} of {table.path} has several labels: {', '.join(names)}.")
        labels.append("" if names in ([], ["Unlabeled"]) else names[0])  # As Roboflow writes it.
    return labels


def _require_one_column(table: _Table, candidates: Sequence[int], role: str) -> int:
    if len(candidates) == 1:
        return candidates[0]
    problem = "several columns that could be" if candidates else "no column for"
    raise UserError(f"{table.path} has {problem} the {role}. It needs one, headed {role!r}.")


def _read_splits(table: _Table) -> tuple[int | None, list[ImageSplit]]:
    """Returns the index of the split column and each row's split, if there is such a column."""
    for index in table.find_columns(_SPLIT_HEADINGS):
        cells = table.get_column(index)
        splits = {cell: parse_split(cell) for cell in set(cells)}
        if set(splits.values()) == {None}:
            continue
        for number, cell in zip(table.body, cells, strict=True):
            if cell and splits[cell] is None:
                raise UserError(
                    f"Row {number} of {table.path} has the split {cell!r}. It must be train, "
                    "validation or test."
                )
        return index, [splits[cell] or ImageSplit.TRAIN for cell in cells]
    return None, []


def _infer_splits(paths: Sequence[str], labels: Sequence[str]) -> list[ImageSplit]:
    """Follows paths such as `train/1.jpg` and `test/2.jpg`, if a label occurs in both."""
    root = os.path.commonpath([os.path.dirname(path) for path in paths])
    directories = [
        path[len(root) :].lstrip(os.sep).rpartition(os.sep)[0].partition(os.sep)[0]
        for path in paths
    ]
    split_by_directory = {name: parse_split(name) for name in set(directories)}
    splits = [split_by_directory[name] or ImageSplit.TRAIN for name in directories]
    pairs = {(label, split) for label, split in zip(labels, splits, strict=True) if label}
    is_label_shared = len(pairs) > len({label for label, _ in pairs})
    return splits if is_label_shared else [ImageSplit.TRAIN] * len(paths)
