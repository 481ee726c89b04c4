"""The reader of work directory formats 1 and 2.

Their `data_digest` depends on the exact files, order and class names that it lists, so its
behavior must not change. New runs never use it.
"""

import csv
import io
import os
from collections.abc import Iterator
from pathlib import Path

from plml_tf.data.decoding import has_image_suffix, is_image_file
from plml_tf.data.sources.source import UNLABELED, Source, create_file_source
from plml_tf.errors import UserError
from plml_tf.utils.spreadsheets import unescape_formula

_PATH_HEADINGS = ("path", "filepath", "file_path", "image_path", "filename", "file", "image")
_LABEL_HEADINGS = ("label", "class", "category")


def read_legacy_labeled(path: Path, excluded: frozenset[Path]) -> Source:
    """Makes a class of every directory that holds images, or of every distinct label text."""
    if not path.is_dir():
        return _read_table(path)
    classes = dict(_scan_directory(path, "", excluded))
    return create_file_source(
        list(classes),
        [f"{name}/{os.path.basename(p)}" for name, paths in classes.items() for p in paths],
        [label for label, paths in enumerate(classes.values()) for _ in paths],
        [p for paths in classes.values() for p in paths],
    )


def list_legacy_images(directory: Path) -> list[str]:
    return [path for _, paths in _scan_directory(directory, "", frozenset()) for path in paths]


def _scan_directory(
    directory: Path, name: str, excluded: frozenset[Path]
) -> Iterator[tuple[str, list[str]]]:
    if directory.resolve() in excluded:
        return
    names = sorted(n for n in os.listdir(directory) if n[0] != "." and n != "__MACOSX")
    children = {directory / n: os.path.isdir(directory / n) for n in names}
    if paths := [
        str(path) for path, is_dir in children.items() if not is_dir and is_image_file(path)
    ]:
        yield name, paths
    for child in filter(children.__getitem__, children):
        child_name = f"{name}/{child.name}" if name else child.name
        yield from _scan_directory(child, child_name, excluded | {directory.resolve()})


def _read_table(table: Path) -> Source:
    labels: dict[str, str] = {}
    try:
        for cell, label in _read_pairs(table):
            path = os.path.abspath(table.parent / Path(cell.replace("\\", "/")).expanduser())
            labels[path] = label or labels.get(path, "")
    except ValueError, csv.Error, RuntimeError:
        raise UserError(
            f"{table} is not the table that this work directory was started with. Restore it, or "
            "use a new work directory."
        ) from None
    class_names = sorted(set(labels.values()) - {""})
    indices = {name: index for index, name in enumerate(class_names)} | {"": UNLABELED}
    paths = sorted(labels, key=lambda path: (labels[path], path))
    return create_file_source(class_names, paths, [indices[labels[path]] for path in paths], paths)


def _read_pairs(table: Path) -> list[tuple[str, str]]:
    text = table.read_text(encoding="utf-8-sig")

    def parse_rows(delimiter: str) -> list[list[str]]:
        reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
        return list(filter(any, ([cell.strip() for cell in cells] for cells in reader)))

    def count_image_rows(rows: list[list[str]]) -> int:
        return sum(len(cells) > 1 and any(map(has_image_suffix, cells)) for cells in rows)

    rows = max(map(parse_rows, ",;\t"), key=count_image_rows)
    start = [any(map(has_image_suffix, cells)) for cells in rows].index(True)
    header = [cell.lower() for cell in rows[start - 1]] if start else []

    def choose_column(candidates: set[int], headings: tuple[str, ...]) -> int:
        named = [header.index(heading) for heading in headings if heading in header]
        return named[0] if named and named[0] in candidates else min(candidates)

    filled = {index for cells in rows[start:] for index, cell in enumerate(cells) if cell}
    with_images = {index for index, cell in enumerate(rows[start]) if has_image_suffix(cell)}
    path_column = choose_column(with_images, _PATH_HEADINGS)
    label_column = choose_column(filled - {path_column}, _LABEL_HEADINGS)
    padded = (cells + [""] * (max(filled) + 1) for cells in rows[start:])
    return [
        (unescape_formula(cells[path_column]), unescape_formula(cells[label_column]))
        for cells in padded
    ]
