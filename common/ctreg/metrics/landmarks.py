"""The target registration error (TRE) of corresponding landmarks."""

from ctreg.data.point_pairs import pair_points
from ctreg.data.points import Points
from ctreg.geometry.field import Field
from ctreg.geometry.transform import Transform
from ctreg.metrics.scores import compute_distance_statistics
from ctreg.results.scores import DistanceStatistics


def compute_landmark_error(fixed: Points, moving: Points, field: Field | Transform) -> DistanceStatistics:
    """Return the `mean`, `p95` and `max` of the target registration error, in mm.

    Args:
        fixed: the fixed scan's landmarks.
        moving: the moving scan's landmarks, paired with them by name or by row.
        field: maps points of the fixed scan to the moving scan.
    """
    fixed_lps, moving_lps = pair_points(fixed, moving)
    return compute_distance_statistics(field.map_points(fixed_lps), moving_lps)
