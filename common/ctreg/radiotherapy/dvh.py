"""Cumulative dose-volume histograms (DVHs) and their metrics."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ctreg.data.goals import Constraint

BIN_COUNT = 2048
CURVE_STEP_COUNT = 200

NEAR_EXTREME_ML = 0.03
"""The near-maximum and near-minimum doses are those of this volume."""

NEAR_EXTREME_RATIO = 0.02
"""This ratio of a structure's volume replaces `NEAR_EXTREME_ML` if it is smaller."""


@dataclass(frozen=True)
class DoseVolumeHistogram:
    """The cumulative DVH of one structure. Doses are in the units of the dose grid, usually Gy.

    Attributes:
        dose_levels: (BIN_COUNT + 1,), the bin edges from the minimum to the maximum dose.
        cumulative_volume_ml: (BIN_COUNT + 1,), the volume that receives at least each of `dose_levels`.
        mean: the volume-weighted mean dose.
    """

    dose_levels: np.ndarray
    cumulative_volume_ml: np.ndarray
    mean: float

    @classmethod
    def from_voxels(cls, doses: Tensor, voxels_ml: Tensor) -> DoseVolumeHistogram:
        """Create the DVH of voxels with `doses` and the volumes `voxels_ml`, both of shape (N,)."""
        min_dose, max_dose = map(float, doses.aminmax())
        bin_width = max(max_dose - min_dose, 1e-4) / BIN_COUNT
        bin_indices = ((doses - min_dose) / bin_width).long().clamp_(max=BIN_COUNT - 1)
        bins_ml = torch.bincount(bin_indices, voxels_ml.double(), BIN_COUNT + 1)
        mean = float((doses * voxels_ml).sum() / voxels_ml.sum())
        return cls(min_dose + bin_width * np.arange(BIN_COUNT + 1), bins_ml.flip(0).cumsum(0).flip(0).numpy(), mean)

    @property
    def volume_ml(self) -> float:
        """The volume of the structure in ml."""
        return float(self.cumulative_volume_ml[0])

    def _compute_dose_at_volume(self, volume_ml: float) -> float:
        """Return the minimum dose within the hottest `volume_ml`."""
        return float(np.interp(-volume_ml, -self.cumulative_volume_ml, self.dose_levels))

    def compute_metric(self, constraint: Constraint) -> float:
        """Return the metric that `constraint` limits, in its unit.

        The dose to a volume that exceeds the structure is undefined. An upper limit then applies to the maximum, and
        a lower limit is compared with 0, so that neither is met by default.
        """
        total_ml, metric = self.volume_ml, constraint.metric
        unit_ml = total_ml / 100 if constraint.volume_unit == "%" else 1
        if constraint.is_volume_limit:
            above_ml = float(np.interp(constraint.amount, self.dose_levels, self.cumulative_volume_ml))
            return (above_ml if metric == "V" else total_ml - above_ml) / unit_ml
        if metric == "mean":
            return self.mean
        extreme_ml = min(NEAR_EXTREME_ML, NEAR_EXTREME_RATIO * total_ml)
        amount_ml = constraint.amount * unit_ml
        if constraint.volume_unit == "ml" and amount_ml > total_ml:
            return self._compute_dose_at_volume(extreme_ml) if constraint.at_most else 0.0
        hottest_ml = {"max": extreme_ml, "min": total_ml - extreme_ml, "D": amount_ml, "DC": total_ml - amount_ml}
        return self._compute_dose_at_volume(hottest_ml[metric])

    def sample_curve(self, max_dose: float) -> list[float]:
        """Return the relative volume, from 0 to 1, at `CURVE_STEP_COUNT` + 1 even steps from 0 to `max_dose`."""
        doses = np.linspace(0, max_dose, CURVE_STEP_COUNT + 1)
        return (np.interp(doses, self.dose_levels, self.cumulative_volume_ml) / self.volume_ml).round(4).tolist()
