"""Read and write point lists: tables, 3D Slicer's markups, and elastix's point files."""

import json
import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from ctreg.data.points import Points
from ctreg.errors import InputError, wrap_read_errors
from ctreg.geometry.grid import Grid
from ctreg.io.point_tables import AXIS_SIGNS, MAX_COORDINATE_MM, parse_point_table
from ctreg.io.tables import TABLE_SUFFIXES, parse_number, read_lines, write_table
from ctreg.ops.affine import transform_points

POINT_SUFFIXES = (*TABLE_SUFFIXES, ".pts", ".fcsv", ".json")
SLICER_COORDINATE_SYSTEMS = {"0": "ras", "ras": "ras", "1": "lps", "lps": "lps"}
DEFAULT_FCSV_COLUMNS = "id,x,y,z,ow,ox,oy,oz,vis,sel,lock,label"


def _get_slicer_signs(coordinate_system: object) -> tuple[int, ...]:
    """Return the factors that convert coordinates in a system of 3D Slicer to LPS."""
    key = str(coordinate_system).lower()
    if key not in SLICER_COORDINATE_SYSTEMS:
        raise InputError(f"has the coordinate system {coordinate_system}; save it from 3D Slicer as LPS or RAS")
    return AXIS_SIGNS[SLICER_COORDINATE_SYSTEMS[key]]


def _parse_slicer_markups(document: dict) -> Points:
    positions, names = [], []
    for markup in document["markups"]:
        signs = _get_slicer_signs(markup.get("coordinateSystem", "LPS"))
        units = markup.get("coordinateUnits", "mm")
        if "mm" not in (units, units[0]):  # A string, or a coded entry whose first element is the unit.
            raise InputError(f"has its positions in {units}, not in mm")
        for point in markup.get("controlPoints", []):
            if point.get("positionStatus", "defined") != "defined":
                raise InputError(f"has a point that was not placed: {point.get('label')!r}")
            positions.append(np.array(point["position"], float).reshape(3) * signs)
            names.append(str(point.get("label", "")))
    return Points(np.array(positions).reshape(-1, 3), names if any(names) else None)


def _parse_slicer_fcsv(lines: Sequence[str]) -> Points:
    """Parse 3D Slicer's older fiducial format, whose default coordinate system is RAS."""
    matches = (re.match(r"#\s*(\w+)\s*=\s*(.*)", line) for line in lines)
    settings = {match[1].lower(): match[2].strip() for match in matches if match}
    if settings:  # The header replaces the first comment, which keeps the line numbers.
        header = settings.get("columns", DEFAULT_FCSV_COLUMNS)
        lines = [header, *("" if line.startswith("#") else line for line in lines[1:])]
    points = parse_point_table(lines)
    return Points(points.lps * _get_slicer_signs(settings.get("coordinatesystem", "ras")), points.names)


def _convert_indices_to_lps(indices: Points, grid: Grid | None) -> Points:
    """Convert voxel indices, which count from 0 and have the file's fastest axis first."""
    if grid is None:
        raise InputError("holds voxel indices, not LPS millimetres")
    return Points(transform_points(grid.index_to_lps, indices.lps[:, ::-1]), indices.names)


def _parse_elastix_points(lines: Sequence[str], keyword: str, grid: Grid | None) -> Points:
    """Parse elastix's format: the `keyword` point or index, the point count, and then the points."""
    header_indices = [index for index, line in enumerate(lines) if line.strip()][:2]
    points = parse_point_table(["" if index in header_indices else line for index, line in enumerate(lines)])
    count_text = lines[header_indices[1]].strip()
    if parse_number(count_text) != len(points.lps):
        raise InputError(f"announces {count_text[:20]} points but holds {len(points.lps)}")
    return points if keyword == "point" else _convert_indices_to_lps(points, grid)


def _read_any_format(path: Path, grid: Grid | None, in_voxels: bool) -> Points:
    lines = read_lines(path)
    if path.suffix.lower() == ".json":
        return _parse_slicer_markups(json.loads("\n".join(lines)))
    if path.suffix.lower() == ".fcsv":
        return _parse_slicer_fcsv(lines)
    nonblank_lines = [line.strip().lower() for line in lines if line.strip()]
    if len(nonblank_lines) > 1 and nonblank_lines[0] in ("point", "index") and nonblank_lines[1].isdigit():
        return _parse_elastix_points(lines, nonblank_lines[0], grid)
    if transformix_rows := re.findall(r"OutputPoint\s*=\s*\[(.*?)\]", "\n".join(lines)):
        return parse_point_table(transformix_rows)
    points = parse_point_table(lines, in_voxels)
    return _convert_indices_to_lps(points, grid) if in_voxels else points


def read_points(path: Path, grid: Grid | None = None, in_voxels: bool = False) -> Points:
    """Read a point list, and convert it to LPS mm.

    Args:
        path: a table, a markups or fiducial file of 3D Slicer, or a point file of elastix or transformix.
        grid: the scan's grid, which voxel indices require.
        in_voxels: whether a plain table holds voxel indices. The other formats state their coordinate system.
    """
    with wrap_read_errors(path):
        if path.suffix.lower() not in POINT_SUFFIXES:
            raise InputError(f"is not a point list ({', '.join(POINT_SUFFIXES)})")
        points = _read_any_format(path, grid, in_voxels)
        if not len(points.lps):
            raise InputError("holds no points")
        if not (np.abs(points.lps) <= MAX_COORDINATE_MM).all():
            raise InputError("holds a point that is not a position in mm")
        return points


def write_points(path: Path, points: Points) -> None:
    """Write `points` to the CSV file `path`: x, y and z in LPS mm, then `radius_mm` and `name` if they are known."""
    columns: dict[str, Sequence] = dict(zip("xyz", points.lps.round(4).T.tolist(), strict=True))
    if points.uncertainty_mm is not None:
        columns["radius_mm"] = points.uncertainty_mm.round(2).tolist()
    if points.names is not None:
        columns["name"] = points.names
    write_table(path, list(columns), zip(*columns.values(), strict=True))
