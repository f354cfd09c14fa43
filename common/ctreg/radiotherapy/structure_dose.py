"""The dose in one structure, and which of its metrics are known: neither beyond the dose grid nor outside the scans."""

from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property

from torch import Tensor

from ctreg.data.goals import Constraint
from ctreg.radiotherapy.dvh import DoseVolumeHistogram
from ctreg.results.dose import DoseRanges, DoseStatistics

MAX_UNIMAGED_TARGET = 0.05
"""The largest volume ratio of a target outside the common field of view at which its metrics count as measured."""

MAX_UNIMAGED_ORGAN = 0.5
"""The same limit for any other structure."""

GRID_TOLERANCE = 0.05
"""A metric is known if the dose beyond the dose grid changes it by at most this ratio of its value."""

NEGLIGIBLE_RATIO = 0.002
"""It is also known if that change is at most this ratio of its full scale."""

HOT_RATIO = 0.9
"""A dose metric is determined by the voxels that receive at least this ratio of it."""

STATISTICS = {"mean": Constraint("mean"), "d95": Constraint("D", 95), "d2": Constraint("D", 2)}
NOT_IMAGED = "it was not imaged"
BEYOND_DOSE_GRID = "it reaches beyond the dose grid"


def is_sufficiently_imaged(ratio_outside_fov: float, is_target: bool) -> bool:
    """Return whether enough of a structure lies in the common field of view to measure its volume change and dose.

    Args:
        ratio_outside_fov: the ratio of its volume outside the common field of view.
        is_target: whether the stricter limit for targets applies.
    """
    return ratio_outside_fov <= (MAX_UNIMAGED_TARGET if is_target else MAX_UNIMAGED_ORGAN)


@dataclass(frozen=True)
class Estimate:
    """One metric of a structure.

    Attributes:
        bounds: its value with no dose beyond the dose grid, and with the dose of the grid's nearest face there.
        range: its values at both ends of the registration's uncertainty; empty without one.
        unknown_reason: why it has no `value`.
    """

    bounds: tuple[float, float]
    range: list[float]
    unknown_reason: str | None

    @property
    def value(self) -> float | None:
        """The metric, or None if it is unknown."""
        return None if self.unknown_reason else self.bounds[0]


@dataclass(frozen=True, eq=False)
class StructureDose:
    """The voxels of one structure. Each tensor has the shape (N,), unless stated.

    Attributes:
        voxels_ml: the volume of each voxel that lies inside the structure.
        dose: zero where it is unknown.
        extended_dose: the same, but with the dose of the grid's nearest face where it is unknown.
        dose_bounds: (2, N), the largest decrease (negative) and increase of each dose within the uncertainty.
        imaged: the weight, from 0 to 1, of the common field of view; None if the dose depends on no registration.
        beyond_grid_ratio: the ratio of the volume that lies beyond the dose grid.
        max_dose: the maximum of the whole dose grid.
        fraction_ratio: each voxel's dose per fraction over its total dose, for EQD2.
        alpha_beta: the α/β ratio in Gy that converts doses to EQD2; None for the physical dose.
    """

    voxels_ml: Tensor
    dose: Tensor
    extended_dose: Tensor
    dose_bounds: Tensor | None
    imaged: Tensor | None
    beyond_grid_ratio: float
    max_dose: float
    fraction_ratio: Tensor | None = None
    alpha_beta: float | None = None

    def _convert_to_eqd2(self, dose: Tensor) -> Tensor:
        if self.alpha_beta is None:
            return dose
        assert self.fraction_ratio is not None
        return dose * (dose * self.fraction_ratio + self.alpha_beta) / (2 + self.alpha_beta)

    def _create_dvh(self, dose: Tensor) -> DoseVolumeHistogram:
        return DoseVolumeHistogram.from_voxels(self._convert_to_eqd2(dose), self.voxels_ml)

    @cached_property
    def dvh(self) -> DoseVolumeHistogram:
        """The DVH of `dose`."""
        return self._create_dvh(self.dose)

    @cached_property
    def _extended_dvh(self) -> DoseVolumeHistogram:
        return self.dvh if self.extended_dose.equal(self.dose) else self._create_dvh(self.extended_dose)

    @cached_property
    def _range_histograms(self) -> list[DoseVolumeHistogram]:
        if self.dose_bounds is None:
            return []
        lowest, (decrease, increase) = min(float(self.dose.min()), 0), self.dose_bounds
        return [
            self._create_dvh(dose.clamp_(min=lowest)) for dose in (self.dose + decrease, self.extended_dose + increase)
        ]

    def _is_imaged(self, constraint: Constraint, value: float) -> bool:
        """Return whether the voxels that determine a metric were imaged.

        Those are all voxels for a coverage constraint, and the voxels with a high dose for a sparing constraint.
        """
        if self.imaged is None:
            return True
        weights, limit = self.voxels_ml, MAX_UNIMAGED_TARGET
        if constraint.at_most != (constraint.metric == "CV"):
            dose = self._convert_to_eqd2(self.extended_dose).abs()
            level = constraint.amount if constraint.is_volume_limit else abs(value) * (constraint.metric != "mean")
            is_hot = dose >= HOT_RATIO * min(level, float(dose.max()))
            weights, limit = weights * (dose + 1e-6) * is_hot, MAX_UNIMAGED_ORGAN
        return float((weights * (1 - self.imaged)).sum()) <= limit * float(weights.sum())

    def _is_within_grid(self, constraint: Constraint, bounds: tuple[float, float]) -> bool:
        """Return whether the dose beyond the dose grid has no material effect on a metric.

        A grid may end in zeros, so a metric near 0 of a structure that lies mostly beyond it is unknown too.
        """
        volume = 100 if constraint.volume_unit == "%" else self.dvh.volume_ml
        negligible = NEGLIGIBLE_RATIO * (volume if constraint.is_volume_limit else self.max_dose)
        if self.beyond_grid_ratio > 0.5 and self.dvh.mean <= NEGLIGIBLE_RATIO * self.max_dose:
            return False
        return abs(bounds[1] - bounds[0]) <= max(GRID_TOLERANCE * abs(bounds[1]), negligible)

    def estimate_metric(self, constraint: Constraint) -> Estimate:
        """Compute the metric of `constraint`, with its bounds and its range."""
        bounds = self.dvh.compute_metric(constraint), self._extended_dvh.compute_metric(constraint)
        reason = None if self._is_imaged(constraint, bounds[1]) else NOT_IMAGED
        reason = reason or (None if self._is_within_grid(constraint, bounds) else BEYOND_DOSE_GRID)
        return Estimate(bounds, sorted(dvh.compute_metric(constraint) for dvh in self._range_histograms), reason)

    def summarize(self, curve_max_dose: float, withheld: Collection[str] = ()) -> DoseStatistics:
        """Return the `STATISTICS` with their ranges, and the DVH. An unknown value is None.

        Args:
            curve_max_dose: the dose at which the DVH ends.
            withheld: the names of statistics to report as unknown in any case.
        """
        values: dict[str, float | None] = dict.fromkeys(STATISTICS)
        ranges: dict[str, list[float] | None] = dict.fromkeys(STATISTICS)
        for name, constraint in STATISTICS.items():
            estimate = None if name in withheld else self.estimate_metric(constraint)
            if estimate and estimate.value is not None:
                values[name], ranges[name] = estimate.value, estimate.range
        statistics = DoseStatistics(
            mean=values["mean"],
            d95=values["d95"],
            d2=values["d2"],
            dvh=None if values["mean"] is None else self.dvh.sample_curve(curve_max_dose),
            ratio_outside_dose_grid=self.beyond_grid_ratio,
        )
        return statistics if self.dose_bounds is None else statistics.replace(ranges=DoseRanges(**ranges))
