"""Parse a table of points: detect its columns and coordinate system, and reject what is ambiguous."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ctreg.data.points import Points
from ctreg.errors import InputError
from ctreg.io.tables import detect_separator, parse_number, split_cells

AXIS_SIGNS = {"xyz": (1, 1, 1), "lps": (1, 1, 1), "ras": (-1, -1, 1)}
"""The factors that convert each system's coordinates to LPS."""

INDEX_AXIS_SIGNS = {"xyz": (1, 1, 1), "ijk": (1, 1, 1)}
NAME_TITLES = ("name", "label", "landmark", "marker", "fiducial", "id", "point", "number", "no", "nr")
"""The first of these words that the title of a non-coordinate column has selects the column of names."""

NEUTRAL_WORDS = {"pos", "position", "coord", "coords", "coordinate", "point", "fixed", "moving", "ct", "cbct"}
"""Words in a column title that do not affect its coordinate system."""

MM_WORDS = {"mm", "lps", "ras", "world", "physical", "patient", "dicom"}
VOXEL_WORDS = {"index", "indices", "ijk", "voxel", "voxels", "vox", "pixel", "pixels", "px"}
AXIS_WORDS = {*"xyzijk", "row", "col", "column", "slice", "lr", "rl", "ap", "pa", "si", "lat", "lng", "vrt"}
"""A line with two of these words is a header, not a title."""

SUMMARY_NAMES = ("total", "sum", "mean", "average")
MAX_COORDINATE_MM = 1e5


@dataclass(frozen=True)
class _ColumnLayout:
    """The columns that a header names.

    Attributes:
        coordinate_columns: the indices of the three coordinate columns.
        signs: the factor that converts each coordinate to LPS.
        name_column: the index of the column of point names, if there is one.
    """

    coordinate_columns: list[int]
    signs: tuple[int, ...]
    name_column: int | None

    def select_cells(self, cells: list[str]) -> tuple[list[str], str]:
        """Return the three coordinate cells and the name in a row of `cells`, with missing cells empty."""
        cells_by_column = dict(enumerate(cells))
        name = "" if self.name_column is None else cells_by_column.get(self.name_column, "")
        return [cells_by_column.get(column, "") for column in self.coordinate_columns], name


def _split_words(text: str) -> list[str]:
    """Return the lowercase words of `text`: `posX in mm` has pos, x and mm."""
    return re.findall(r"[a-z]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", text).lower().replace("in mm", "mm"))


def _format_line(line: str) -> str:
    return repr(line.strip()[:80])


def _find_name_column(titles: list[list[str]], coordinate_columns: list[int]) -> int | None:
    """Return the index of the column of point names: `name`, `Landmark` or `point_id`, but not `patient_id`."""
    allowed_words = {*NAME_TITLES, "fixed", "moving", "ct", "cbct"}
    candidates = [
        column
        for column, title in enumerate(titles)
        if column not in coordinate_columns and allowed_words.issuperset(title)
    ]
    return next((column for word in NAME_TITLES for column in candidates if word in titles[column]), None)


def _parse_header(cells: list[str], in_voxels: bool) -> _ColumnLayout | None:
    """Return the column layout if `cells` name three axes of a known coordinate system, else None."""
    titles = [_split_words(cell) for cell in cells if cell != "#" or len(cells) != 4]
    known_words = NEUTRAL_WORDS | (VOXEL_WORDS if in_voxels else MM_WORDS)
    remainders = [[word for word in title if word not in known_words] for title in titles]
    for axes, signs in (INDEX_AXIS_SIGNS if in_voxels else AXIS_SIGNS).items():
        if all(remainders.count([letter]) == 1 for letter in axes):
            columns = [remainders.index([letter]) for letter in axes]
            systems = {word for column in columns for word in titles[column]} & {"lps", "ras"}
            if len(systems | ({axes} - {"xyz"})) > 1:
                return None
            signs = AXIS_SIGNS[systems.pop()] if systems else signs
            return _ColumnLayout(columns, signs, _find_name_column(titles, columns))
    return None


def _create_coordinate_system_error(line_number: int, line: str) -> InputError:
    return InputError(
        f"line {line_number} may say that these are not LPS millimetres, or not x, y, z: {_format_line(line)}. Name "
        "the columns x, y, z or R, A, S, and give --points_in_voxels True if and only if they are voxel indices from 0"
    )


def _check_title_lines(title_lines: Sequence[tuple[int, str]], column_count: int) -> None:
    """Reject a (line number, line) above a table without a header if it may be a count, a point or a header."""
    for line_number, line in title_lines:
        separator = detect_separator(line)
        cells = [cell for cell in split_cells(line, separator) if cell]
        is_comment = line.lstrip().startswith("#")
        if len(cells) == 1 and cells[0].isdigit():
            raise InputError(
                f"line {line_number} holds only a count, which elastix takes for voxel indices and others do not; "
                "put a line with index or point above it"
            )
        if len(cells) > 3 and None not in map(parse_number, cells[-3:]) and not is_comment:
            raise InputError(
                f"line {line_number} may be a point or a title: {_format_line(line)}. Put quotes around a name with "
                "spaces, name the columns in a header, or start a title with #"
            )
        has_title_per_column = separator != " " and len(cells) == column_count and not is_comment
        if has_title_per_column or len(AXIS_WORDS.intersection(_split_words(line))) > 1:
            raise _create_coordinate_system_error(line_number, line)


def _parse_row(line_number: int, line: str, cells: list[str], layout: _ColumnLayout | None) -> tuple[list[float], str]:
    """Return the LPS position and the name in a row. Without a `layout`, a name may precede three coordinates."""
    if layout:
        coordinate_cells, name = layout.select_cells(cells)
    else:
        coordinate_cells = [cell for cell in cells if cell]
        name = coordinate_cells.pop(0) if parse_number(coordinate_cells[0]) is None else ""
    values = [value for value in map(parse_number, coordinate_cells) if value is not None]
    if not len(values) == len(coordinate_cells) == 3:
        hint = "" if layout else "; if there are more columns, name these x, y and z in a header"
        raise InputError(f"line {line_number} does not hold three coordinates: {_format_line(line)}{hint}")
    if max(map(abs, values)) > MAX_COORDINATE_MM:
        raise InputError(f"line {line_number} is not a position in mm: {_format_line(line)}")
    if name.lower().rstrip(":") in SUMMARY_NAMES:
        raise InputError(f"line {line_number} looks like a summary, not a point; remove or rename it: {name!r}")
    signs = layout.signs if layout else AXIS_SIGNS["lps"]
    return [sign * value for sign, value in zip(signs, values, strict=True)], name


def parse_point_table(lines: Sequence[str], in_voxels: bool = False) -> Points:
    """Parse one point per line: three coordinates after an optional name, or the columns that a header names.

    Args:
        lines: the lines of the file. Titles may precede the points, and # starts a comment.
        in_voxels: whether the coordinates are voxel indices, which are returned unconverted.

    Raises:
        InputError: if a line is not a point, or suggests another coordinate system or unit.
    """
    conflicting_words = {"ras", "cm"} | ({"lps", "mm"} if in_voxels else VOXEL_WORDS)
    layout = None
    positions: list[list[float]] = []
    names: list[str] = []
    title_lines: list[tuple[int, str]] = []
    for line_number, line in enumerate(lines, start=1):
        if layout is None:
            separator = detect_separator(line)
        cells = split_cells(line, separator)
        if header_layout := _parse_header(cells, in_voxels):
            layout = header_layout
            continue
        cell_count = sum(map(bool, cells))
        number_count = sum(parse_number(cell) is not None for cell in cells)
        is_comment = line.lstrip().startswith("#") and not (layout and number_count >= 3)
        has_open_quote = line.count('"') % 2 and re.search(rf'(^|{re.escape(separator)})"[^"]*$', line)
        if layout and has_open_quote and not is_comment:
            raise InputError(f"line {line_number} has a quoted cell with a line break; remove the line break")
        if not cell_count:
            continue
        is_text = not re.search(r"\d", line) if layout else number_count < 2 or cell_count - number_count > 1
        if not positions and (is_comment or is_text):  # A title, a row of units, or an unrecognized header.
            if conflicting_words.intersection(_split_words(line)):
                raise _create_coordinate_system_error(line_number, line)
            title_lines.append((line_number, line))
        elif not is_comment:
            if not layout and not positions:
                _check_title_lines(title_lines, cell_count)
            position, name = _parse_row(line_number, line, cells, layout)
            positions.append(position)
            names.append(name)
    return Points(np.array(positions).reshape(-1, 3), names if any(names) else None)
