"""The positions of a series' slices along their normal: evenly spaced, or in sections of different spacing."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from ctreg.errors import InputError

POSITION_TOLERANCE = 0.1
"""The largest deviation of a slice from its nominal position, as a ratio of the spacing. Scanners round positions."""

MIN_SECTION_GAP_COUNT = 3
"""The number of consecutive equal gaps that form a section."""

MIN_SLICE_GAP_MM = 0.01
"""Slices that are closer than this are duplicates."""


def find_equal_gap_runs(gaps: np.ndarray) -> list[slice]:
    """Split the 1D `gaps` into index ranges within which neighbors are equal to `POSITION_TOLERANCE`."""
    if len(gaps) == 0:
        return []
    differs_from_next = abs(np.diff(gaps)) > POSITION_TOLERANCE * np.maximum(gaps[1:], gaps[:-1])
    boundaries = [0, *(np.flatnonzero(differs_from_next) + 1).tolist(), len(gaps)]
    return [slice(start, stop) for start, stop in pairwise(boundaries)]


def _find_gap_with_missing_slice(gaps_mm: np.ndarray, instance_numbers: Sequence[int] | None) -> int | None:
    """Return the index of a gap in a short run that is wider than its neighbors, or at a skipped InstanceNumber."""
    runs = find_equal_gap_runs(gaps_mm)
    for run_index, run in enumerate(runs):
        neighbors = [other for other in runs[max(run_index - 1, 0) : run_index + 2] if other is not run]
        max_neighbor_gap_mm = max((gaps_mm[other].mean() for other in neighbors), default=np.inf)
        if run.stop - run.start < MIN_SECTION_GAP_COUNT and gaps_mm[run].mean() > max_neighbor_gap_mm:
            return run.start
    # At the end of a section, only the numbers reveal a missing slice: the gap is then a multiple of the finest.
    for index, number_step in enumerate(np.abs(np.diff(instance_numbers or []))):
        if number_step > 1 and abs(gaps_mm[index] / number_step / gaps_mm.min() - 1) < POSITION_TOLERANCE:
            return index
    return None


def compute_even_positions(
    positions_mm: np.ndarray, file_names: Sequence[str], instance_numbers: Sequence[int] | None
) -> np.ndarray:
    """Compute the positions of evenly spaced slices that cover a series.

    A series with sections of different spacing gets the planes of its finest section, extended over all sections.

    Args:
        positions_mm: the ascending positions of the slices along their normal, of shape (N,).
        file_names: the file name of each slice, for error messages.
        instance_numbers: the InstanceNumber of each slice; None if a slice has none.

    Raises:
        InputError: if a slice is duplicated or missing.
    """
    gaps_mm = np.diff(positions_mm)
    if (gaps_mm < MIN_SLICE_GAP_MM).any():
        index = int(gaps_mm.argmin())
        raise InputError(
            f"has a duplicated slice: {file_names[index]} and {file_names[index + 1]} lie at the same position. "
            "Remove the copy, or keep one phase of a 4D series"
        )
    even_positions_mm = np.linspace(positions_mm[0], positions_mm[-1], len(positions_mm))
    if len(gaps_mm) == 0 or np.abs(positions_mm - even_positions_mm).max() <= POSITION_TOLERANCE * gaps_mm.mean():
        return even_positions_mm
    sections = [run for run in find_equal_gap_runs(gaps_mm) if run.stop - run.start >= MIN_SECTION_GAP_COUNT]
    gap_index = _find_gap_with_missing_slice(gaps_mm, instance_numbers)
    if gap_index is None and not sections:
        gap_index = int(np.abs(gaps_mm - np.median(gaps_mm)).argmax())
    if gap_index is not None:
        raise InputError(
            f"has a missing slice: {file_names[gap_index]} and {file_names[gap_index + 1]} are "
            f"{gaps_mm[gap_index]:.4g} mm apart, others {gaps_mm.min():.4g} mm. Export the whole series"
        )
    finest_section = min(sections, key=lambda run: gaps_mm[run].mean())
    origin_mm, step_mm = positions_mm[finest_section.start], gaps_mm[finest_section].mean()
    first_index, last_index = ((positions_mm[[0, -1]] - origin_mm) / step_mm).round().astype(int)
    return origin_mm + step_mm * np.arange(first_index, last_index + 1)


def interpolate_slices(values: np.ndarray, positions: np.ndarray, target_positions: np.ndarray) -> np.ndarray:
    """Interpolate linearly between slices, repeating the first and last slice beyond them.

    Args:
        values: the slices, of shape (N, H, W).
        positions: the ascending position of each slice, of shape (N,).
        target_positions: the positions to sample, of shape (M,), in the unit of `positions`.

    Returns:
        A float32 array of shape (M, H, W).
    """
    result = np.empty((len(target_positions), *values.shape[1:]), np.float32)
    continuous_indices = np.interp(target_positions, positions, np.arange(len(positions))).round(3)
    for target_slice, index in zip(result, continuous_indices, strict=True):
        lower = min(int(index), len(values) - 2)
        target_slice[:] = values[lower] + (index - lower) * (values[lower + 1] - values[lower])
    return result
