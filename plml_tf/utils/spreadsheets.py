"""Writes CSV files whose text cells a spreadsheet does not evaluate as formulas."""

import csv
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from plml_tf.utils.outputs import OverwritePolicy, write_output

# Matches a cell that a spreadsheet would evaluate. A signed number is not a formula.
FORMULA_PATTERN = re.compile(r"(?![+-]\d+\.?\d*\Z)(\s*[=+\-@].|[\t\r])", re.DOTALL)


def escape_formula(cell: str) -> str:
    return f"'{cell}" if FORMULA_PATTERN.match(cell) else cell


def unescape_formula(cell: str) -> str:
    return cell[1:] if cell.startswith("'") and FORMULA_PATTERN.match(cell[1:]) else cell


def write_csv(
    path: Path,
    header: Sequence[str],
    rows: Iterable[Sequence[object]],
    policy: OverwritePolicy = OverwritePolicy.REFUSE,
) -> None:
    """Streams `rows` to `path` through `write_output`."""
    with (
        write_output(path, policy) as temp_path,
        # A file name may be invalid UTF-8, and must still identify the file.
        temp_path.open("w", newline="", encoding="utf-8", errors="surrogateescape") as file,
    ):
        writer = csv.writer(file)
        writer.writerow(header)
        writer.writerows(
            [escape_formula(cell) if isinstance(cell, str) else cell for cell in row]
            for row in rows
        )
