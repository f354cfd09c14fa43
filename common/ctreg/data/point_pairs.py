"""Pair the points of two scans: by name if both lists have names, else by row."""

import re
from collections import Counter
from collections.abc import Sequence
from unicodedata import normalize

import numpy as np

from ctreg.data.points import Points
from ctreg.errors import InputError
from ctreg.geometry.grid import Grid

MAX_LISTED_NAMES = 5


def _normalize_name(name: str) -> str:
    """Ignore letter case, spacing, leading zeros and the apostrophe that marks text in a spreadsheet."""
    return re.sub(r"(?<![\d.])0+(?=\d)|[\s_]+|^'", "", normalize("NFKC", name).casefold())


def _get_serial_numbers(keys: Sequence[str]) -> list[int] | None:
    """Return the numbers of generated names with one prefix, such as 3D Slicer's F-1, F-2; else None."""
    matches = [match for key in keys if (match := re.fullmatch(r"(.*?)(\d+)", key))]
    is_series = len(matches) == len(keys) and len({match[1] for match in matches}) == 1
    return [int(match[2]) for match in matches] if is_series else None


def _format_names(names: Sequence[str]) -> str:
    text = ", ".join(map(repr, names[:MAX_LISTED_NAMES]))
    return f"{text}, …" if len(names) > MAX_LISTED_NAMES else text


def _find_moving_rows(names: Sequence[Sequence[str]], sources: Sequence[str]) -> list[int]:
    """Return the row of the moving point for each fixed point. `names` and `sources` are (fixed, moving)."""
    is_exact = sorted(names[0]) == sorted(names[1])
    keys = [[name if is_exact else _normalize_name(name) for name in side] for side in names]
    serial_numbers = [_get_serial_numbers(side) for side in keys]
    if keys[0] == keys[1] or (serial_numbers[0] and serial_numbers[0] == serial_numbers[1]):
        return list(range(len(keys[0])))
    for side_names, side_keys, source in zip(names, keys, sources, strict=True):
        counts = Counter(side_keys)
        if repeated := [name for name, key in zip(side_names, side_keys, strict=True) if counts[key] > 1]:
            raise InputError(f"{source} has several points named {repeated[0]!r}; give each point a unique name")
    problems = []
    for side_names, side_keys, other_keys, source in zip(names, keys, map(set, keys[::-1]), sources, strict=True):
        if unmatched := [name for name, key in zip(side_names, side_keys, strict=True) if key not in other_keys]:
            problems.append(f"only {source} has {_format_names(unmatched)}")
    if problems:
        raise InputError(
            f"points are paired by name, but {', and '.join(problems)}. "
            "Give both lists the same names, or remove the names to pair the points by row"
        )
    moving_rows = {key: row for row, key in enumerate(keys[1])}
    return [moving_rows[key] for key in keys[0]]


def pair_points(
    fixed: Points, moving: Points, sources: Sequence[str] = ("the fixed list", "the moving list")
) -> tuple[np.ndarray, np.ndarray]:
    """Return corresponding positions in LPS mm, each of shape (N, 3), in the order of `fixed`.

    Args:
        fixed: the points of the fixed scan.
        moving: the points of the moving scan.
        sources: the names of the fixed and the moving list in error messages.

    Raises:
        InputError: if a point has no counterpart, or a repeated name makes the pairing ambiguous.
    """
    if fixed.names and moving.names:
        return fixed.lps, moving.lps[_find_moving_rows((fixed.names, moving.names), sources)]
    if len(fixed.lps) != len(moving.lps):
        raise InputError(
            f"{sources[0]} has {len(fixed.lps)} points but {sources[1]} has {len(moving.lps)} points; "
            "without names in both, they must correspond row by row"
        )
    return fixed.lps, moving.lps


def check_points_on_scans(points: Sequence[Points], grids: Sequence[Grid]) -> None:
    """Reject points in another coordinate system, for callers that return only a score and would not reveal it.

    Args:
        points: the (fixed, moving) points.
        grids: the grids of the (fixed, moving) scans.

    Raises:
        InputError: if one list is wholly outside its scan, or both are mostly outside. One list may be mostly outside,
            because its scan may have a small field of view.
    """
    inside_ratios = [grid.contains(side.lps).mean() for side, grid in zip(points, grids, strict=True)]
    if min(inside_ratios) == 0 or max(inside_ratios) < 0.5:
        raise InputError(
            f"only {inside_ratios[0]:.0%} of the fixed and {inside_ratios[1]:.0%} of the moving points lie inside "
            "their scan; check that they are that scan's, in LPS mm"
        )
