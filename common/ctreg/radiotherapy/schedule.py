"""The number of fractions that each imaged fraction represents in a dose sum."""

from collections.abc import Sequence

import numpy as np

PROJECTION_WINDOW = 3
"""The remaining fractions are projected from this many of the latest imaged ones, which dilutes one bad setup."""


def count_represented_fractions(dates: Sequence[str], delivered_count: int) -> np.ndarray:
    """Assign each delivered fraction to the nearest imaged one, and return the count of each.

    The fractions without a CBCT are distributed evenly over the working days from the first date on.

    Args:
        dates: the sorted ISO dates of the imaged fractions.
        delivered_count: the number of delivered fractions, including the imaged ones.
    """
    imaged_days = np.busday_count(dates[0], np.array(dates, "datetime64[D]"))
    unimaged_days = list(np.linspace(0, max(int(imaged_days[-1]), delivered_count - 1), delivered_count))
    for imaged_day in imaged_days:
        unimaged_days.remove(min(unimaged_days, key=lambda day: abs(day - imaged_day)))
    nearest_indices = np.abs(np.subtract.outer(unimaged_days, imaged_days)).argmin(1)
    return 1 + np.bincount(nearest_indices, minlength=len(dates))


def project_fraction_counts(counts: np.ndarray, planned_count: int) -> np.ndarray:
    """Return `counts` with the rest of the `planned_count` fractions divided equally among the latest entries."""
    is_recent = np.arange(len(counts)) >= len(counts) - PROJECTION_WINDOW
    return counts + is_recent * (planned_count - counts.sum()) / is_recent.sum()
