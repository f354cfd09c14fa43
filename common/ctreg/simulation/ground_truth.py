"""A case with its true point correspondences."""

from dataclasses import dataclass

import numpy as np

from ctreg.data.case import Case
from ctreg.geometry.field import Field


@dataclass(frozen=True)
class GroundTruthCase:
    """A case whose true transform is known at sample points.

    Attributes:
        case: the two scans.
        points_by_tissue: for each tissue class, fixed points and their true moving points, each (N, 3) in LPS mm.
    """

    case: Case
    points_by_tissue: dict[str, tuple[np.ndarray, np.ndarray]]

    def compute_errors_mm(self, fixed_to_moving: Field) -> dict[str, np.ndarray]:
        """Return the target registration error of `fixed_to_moving` at each point, by tissue class."""
        return {
            tissue: np.linalg.norm(fixed_to_moving.map_points(fixed_lps) - moving_lps, axis=1)
            for tissue, (fixed_lps, moving_lps) in self.points_by_tissue.items()
        }
