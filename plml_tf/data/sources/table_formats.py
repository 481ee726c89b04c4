"""Reads delimited text, Excel workbooks and JSON records as rows of text cells."""

import csv
import io
import json
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from plml_tf.data.decoding import has_image_suffix
from plml_tf.errors import UserError

# The cells of each row that is not blank, by the row number that a spreadsheet shows.
Rows = dict[int, list[str]]

_DELIMITERS = ",;\t|"
_END_MARKER = "\0"


def read_rows(table: Path) -> Rows:
    """Reads a file that has one of `TABLE_SUFFIXES`."""
    return _READERS[table.suffix.lower()](table)


def _read_text(table: Path) -> str:
    from bs4 import UnicodeDammit  # Only label tables need it.

    content = table.read_bytes()
    return UnicodeDammit(content, user_encodings=["utf-8", "windows-1252"]).unicode_markup or ""


def _number_rows(rows: Iterable[Iterable[str]], start: int = 1) -> Rows:
    stripped = enumerate(([cell.strip() for cell in cells] for cells in rows), start)
    return {number: cells for number, cells in stripped if any(cells)}


def _read_delimited(table: Path) -> Rows:
    # An unclosed quote absorbs the marker, which otherwise is a row of its own.
    text = f"{_read_text(table)}\n{_END_MARKER}"

    def parse_rows(delimiter: str) -> Rows:
        lines = io.StringIO(text, newline=None)
        return _number_rows(csv.reader(lines, delimiter=delimiter, skipinitialspace=True))

    try:
        parsed = {delimiter: parse_rows(delimiter) for delimiter in _DELIMITERS}
    except csv.Error as error:
        raise UserError(f"{table} has an unclosed quote or is not a table: {error}.") from None
    delimiter = max(parsed, key=lambda delimiter: _score_delimiter(parsed[delimiter]))
    rows = parsed[delimiter]
    if rows[max(rows)] == [_END_MARKER]:
        rows.popitem()
    for number, cells in rows.items():
        continuation = [line for cell in cells for line in cell.split("\n")[1:]]
        absorbed = [part.strip() for line in continuation for part in line.split(delimiter)]
        if cells[-1].endswith(_END_MARKER) or any(map(has_image_suffix, absorbed)):
            raise UserError(f"Row {number} of {table} has an unclosed quote.")
    return rows


def _score_delimiter(rows: Rows) -> tuple[int, int]:
    """Counts the rows that were split into several cells, first those with an image's name."""
    split_rows = [cells for cells in rows.values() if len(cells) > 1]
    return sum(any(map(has_image_suffix, cells)) for cells in split_rows), len(split_rows)


def _read_workbook(table: Path) -> Rows:
    import openpyxl  # It is slow to import.

    try:
        sheets = openpyxl.load_workbook(table, data_only=True).worksheets
    except Exception as error:  # The archive and each XML part raise their own error types.
        raise UserError(f"{table} is not a readable Excel workbook: {error}") from error
    tables = {sheet.title: rows for sheet in sheets if (rows := _read_sheet(sheet))}
    with_images = {name: rows for name, rows in tables.items() if _score_delimiter(rows)[0]}
    tables = with_images or tables
    if len(tables) > 1:
        raise UserError(f"{table} has tables on several sheets ({', '.join(tables)}). Keep one.")
    return next(iter(tables.values()), {})


def _read_sheet(sheet: Any) -> Rows:
    rows = [[_format_excel_cell(cell) for cell in cells] for cells in sheet.iter_rows()]
    for merged in sheet.merged_cells.ranges:  # Only the first row stores a merged label.
        column = merged.min_col - 1
        for cells in rows[merged.min_row : merged.max_row]:
            cells[column] = rows[merged.min_row - 1][column]
    return _number_rows(rows)


def _format_excel_cell(cell: Any) -> str:
    text = _format_value(cell.value)
    is_zero_padded = isinstance(cell.value, int) and re.fullmatch("0+", cell.number_format)
    return text.zfill(len(cell.number_format)) if is_zero_padded else text


def _read_json(table: Path) -> Rows:
    text = _read_text(table)
    try:
        if table.suffix.lower() == ".jsonl":
            items = [json.loads(line) for line in text.split("\n") if line.strip()]
        else:
            items = json.loads(text)
        records = [record for item in items for record in _flatten_task(item)]
    except json.JSONDecodeError as error:
        raise UserError(f"{table} is not valid JSON: {error}.") from None
    except AttributeError, KeyError, TypeError:
        raise UserError(f"{table} must hold a list of records, or Label Studio's tasks.") from None
    header = list(dict.fromkeys(key for record in records for key in record))
    body = ([_format_value(record.get(key)) for key in header] for record in records)
    return _number_rows([header, *body], start=0)


def _flatten_task(item: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Yields a record for each choice in a Label Studio task, or a plain record as it is."""
    if not isinstance(item.get("data"), dict):
        yield item
        return
    choices = [
        choice
        for annotation in item.get("annotations", ())
        if not annotation.get("was_cancelled")
        for result in annotation["result"]
        for choice in result.get("value", {}).get("choices", ())
    ]
    for choice in choices or [""]:
        yield item["data"] | {"label": choice}


def _format_value(value: Any) -> str:
    if isinstance(value, list) and len(value) < 2:
        value = value[0] if value else None
    if isinstance(value, list | dict):
        return json.dumps(value)
    return "" if value is None else str(value)


_READERS: dict[str, Callable[[Path], Rows]] = {
    **dict.fromkeys((".csv", ".tsv", ".txt"), _read_delimited),
    **dict.fromkeys((".json", ".jsonl"), _read_json),
    ".xlsx": _read_workbook,
}
TABLE_SUFFIXES = tuple(_READERS)
