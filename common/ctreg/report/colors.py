"""Distinguishable structure colors, for the screen and for print."""

from collections.abc import Sequence

import numpy as np
from matplotlib import colormaps

FALLBACK_COLORS: list[Sequence[int]] = [
    [int(channel) for channel in colormaps[name](index, bytes=True)[:3]]
    for name, count in (("tab10", 10), ("Dark2", 8), ("tab20b", 20))
    for index in range(count)
]
MIN_COLOR_DISTANCE = 60
"""Two colors with a smaller Euclidean RGB distance are not distinguishable."""
MIN_LUMINANCE = 45
"""A darker color is not visible on a scan."""
MAX_LUMINANCE = 235
"""A lighter color is not visible on paper."""


def assign_distinct_colors(preferred_colors: Sequence[Sequence[int] | None]) -> list[list[int]]:
    """Assign an RGB color, from 0 to 255, to each structure.

    Args:
        preferred_colors: each structure's color or None. A color is kept unless it is too dark, too light or too
            similar to an earlier one.
    """
    assigned, fallbacks = np.empty((len(preferred_colors), 3), int), np.array(FALLBACK_COLORS)
    fallback_distances = np.full(len(fallbacks), np.inf)  # From each fallback color to the nearest assigned one.
    for index, color in enumerate(preferred_colors):
        is_visible = color is not None and MIN_LUMINANCE < np.dot(color, (0.3, 0.55, 0.15)) < MAX_LUMINANCE
        if (
            color is None
            or not is_visible
            or (np.linalg.norm(assigned[:index] - color, axis=1) < MIN_COLOR_DISTANCE).any()
        ):
            color = FALLBACK_COLORS[
                fallback_distances.clip(max=MIN_COLOR_DISTANCE).argmax()
                if fallback_distances.any()
                else index % len(FALLBACK_COLORS)
            ]
        assigned[index] = color
        fallback_distances = np.minimum(fallback_distances, np.linalg.norm(fallbacks - color, axis=1))
    return assigned.tolist()
