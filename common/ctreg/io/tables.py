"""Read tables that were edited by hand or exported from a spreadsheet; write CSV and JSON."""

import csv
import json
import re
from collections.abc import Iterable, Mapping, Sequence
from difflib import SequenceMatcher
from functools import partial
from pathlib import Path

from ctreg.errors import InputError

TABLE_SUFFIXES = (".txt", ".csv", ".tsv")
COMMENT_COLUMNS = ("note", "notes", "remark", "remarks", "comment", "comments")
NUMBER_PATTERN = re.compile(r"[-+]?(\d+[.,]?\d*|[.,]\d+)(e[-+]?\d+)?", re.IGNORECASE)
MAX_HEADER_LINE_NUMBER = 100
FORMULA_PREFIXES = ("=", "+", "-", "@", "\t", "\r")


def read_lines(path: Path) -> list[str]:
    """Read the lines of the UTF-8 file `path`, which may have a byte order mark."""
    return path.read_text(encoding="utf-8-sig").splitlines()


def parse_number(cell: str) -> float | None:
    """Parse `cell` as a number with a decimal point or comma. Return None if it is not a number."""
    cell = cell.replace("\N{MINUS SIGN}", "-")
    return float(cell.replace(",", ".")) if NUMBER_PATTERN.fullmatch(cell) else None


def detect_separator(line: str) -> str:
    """Return the cell separator of a `line` of numbers. A comma may be decimal, so any other separator has priority."""
    unquoted = re.sub(r'"[^"]*"', "_", line).strip()
    for separator in ";\t|":
        if separator in unquoted:
            return separator
    number_count = sum(parse_number(word) is not None and word[-1] != "," for word in unquoted.split())
    return "," if "," in unquoted and number_count < 3 else " "


def split_cells(line: str, separator: str) -> list[str]:
    """Split `line` into stripped cells with CSV quoting. A space as `separator` matches any run of whitespace."""
    line = " ".join(line.split()) if separator == " " else line
    return [cell.strip() for cell in next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])]


def normalize_column_name(title: str) -> str:
    """Reduce `title` to lowercase letters and digits, without a unit in brackets: `Fixed labels` is `fixedlabels`."""
    return re.sub(r"[\W_]+", "", re.sub(r"[(\[].*", "", title)).lower()


def _compute_name_similarity(name: str, candidate: str) -> float:
    """Add the longest common substring to difflib's ratio, so that `rtstruct` is nearest to `fixedstructures`."""
    matcher = SequenceMatcher(None, name, candidate)
    return matcher.ratio() + matcher.find_longest_match().size / len(name)


def _reject_unknown_columns(titles: Sequence[str], keys_by_name: Mapping[str, str]) -> None:
    """Reject any of the unmatched `titles` but comments and empty ones: an ignored column may be a dose or a weight."""
    for title in titles:
        name = normalize_column_name(title)
        if name and name not in COMMENT_COLUMNS:
            nearest_key = keys_by_name[max(keys_by_name, key=partial(_compute_name_similarity, name))]
            raise InputError(
                f"has the unknown column {title!r}; did you mean {nearest_key}? Remarks go in a column notes"
            )


def _find_header(lines: Sequence[str], keys_by_name: Mapping[str, str]) -> tuple[list[str | None], int, str]:
    """Return the column keys, line number and separator of the first line with the most known titles."""
    candidates = (
        ([keys_by_name.get(normalize_column_name(cell)) for cell in split_cells(line, separator)], number, separator)
        for number, line in enumerate(lines[:MAX_HEADER_LINE_NUMBER], start=1)
        for separator in ",;\t|"
    )
    return max(candidates, key=lambda candidate: len(set(candidate[0]) - {None}), default=([], 0, ""))


def read_table(path: Path, columns: Mapping[str, str]) -> dict[int, dict[str, str]]:
    """Read a table with a header row, which also determines the separator.

    Args:
        path: a UTF-8 text file. Title lines may precede the header.
        columns: the key for each accepted column title.

    Returns:
        The non-empty cells of each row by key, by line number from 1.

    Raises:
        InputError: if a column is unknown or repeated, a cell has no column, or there are no rows.
    """
    lines = read_lines(path)
    keys_by_name = {normalize_column_name(title): key for title, key in columns.items()}
    keys, header_line_number, separator = _find_header(lines, keys_by_name)
    if not any(keys):
        raise InputError(f"has no header row that names its columns: {', '.join(dict.fromkeys(columns.values()))}")
    for key in filter(None, keys):
        if keys.count(key) > 1:
            raise InputError(f"has two columns for {key}")
    titles = split_cells(lines[header_line_number - 1], separator)
    _reject_unknown_columns([title for title, key in zip(titles, keys, strict=True) if not key], keys_by_name)
    rows = {}
    reader = csv.reader(lines[header_line_number:], delimiter=separator, skipinitialspace=True)
    for raw_cells in reader:
        line_number = header_line_number + reader.line_num
        cells = [cell.strip() for cell in raw_cells]
        if cells and cells[0].startswith("#") and not any(cells[1:]):
            continue
        if any(cells[len(keys) :]):
            raise InputError(
                f"line {line_number} has more cells than the header; put quotes around a cell with {separator!r}"
            )
        for title, cell in zip(titles, cells, strict=False):
            if cell and not title and not cell.isdigit():  # An untitled column of integers is a row index.
                raise InputError(f"line {line_number} has {cell!r} in a column without a title")
        row = {key: cell for key, cell in zip(keys, cells, strict=False) if key and cell}
        is_repeated_header = all(keys_by_name.get(normalize_column_name(cell)) == key for key, cell in row.items())
        if row and not is_repeated_header:
            rows[line_number] = row
    if not rows:
        raise InputError("has no rows below its header")
    return rows


def resolve_table_path(table: Path, cell: str) -> Path:
    """Return the path in `cell`, relative to the directory of `table` unless absolute. Backslashes are accepted."""
    return table.parent / Path(cell.replace("\\", "/")).expanduser()


def _escape_formula(cell: object) -> object:
    """Prefix an apostrophe to text that a spreadsheet would evaluate as a formula."""
    return f"'{cell}" if isinstance(cell, str) and cell.startswith(FORMULA_PREFIXES) else cell


def write_table(path: Path, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Write a UTF-8 CSV file, in which no text cell is a spreadsheet formula.

    Args:
        path: the file.
        header: the column titles.
        rows: the cells of each row. None becomes an empty cell.
    """
    with path.open("w", newline="", encoding="utf-8") as stream:
        csv.writer(stream).writerows(map(_escape_formula, row) for row in (header, *rows))


def write_json(path: Path, content: object) -> None:
    """Write `content` to `path` as indented JSON."""
    path.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")
