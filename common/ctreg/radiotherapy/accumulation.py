"""Dose accumulation: the weighted sum of the fractions' doses on the planning CT.

A gap is a voxel for which a fraction has no calculated dose. It never counts as zero. The first rule that applies
fills it:

1. The planned dose is imputed, scaled to that fraction.
2. Where there is no planned dose, the other fractions' dose is imputed, scaled to that fraction.
3. Where no fraction has a dose either, the sum is unknown: 0 in `dose`, and an upper estimate in `extended_dose`.

A course always has a planned dose. It applies rule 1 before it maps a fraction (`FractionAnalysis.dose`), since that
fraction's own DVHs need the result, and so adds doses without gaps.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ctreg.data.dose import Dose
from ctreg.geometry.grid import Grid
from ctreg.geometry.transform import Transform
from ctreg.geometry.volume import Volume
from ctreg.io.dicom.dose_sum import SOP_REFERENCE_GROUP
from ctreg.radiotherapy.dose_warping import create_warped_dose_grid
from ctreg.radiotherapy.mapped_dose import MappedDose, compute_dose_bounds, create_bounds_grid
from ctreg.transforms.warping import warp_image

MIN_CALCULATED_RATIO = 1e-3
"""Below this ratio of the sum, a voxel has no calculated dose: the rest is interpolation at a mask's edge."""

MAX_UNREPORTED_RATIO = 0.01
"""An assumption is reported in the voxels where it concerns more than this ratio of the sum."""


@dataclass(frozen=True)
class Coverage:
    """Where a fraction's dose is known. Both are boolean masks on the grid of that dose.

    Attributes:
        calculated: the voxels that have a calculated dose. The others are gaps.
        imaged: those of them that lie in the CBCT's field of view.
    """

    calculated: Volume
    imaged: Volume


@dataclass(frozen=True)
class Assumptions:
    """Where a sum depends on an assumption. All are boolean masks, (1, 1, *grid), on the grid of the sum.

    Attributes:
        outside_fov: a calculated dose was mapped without image data.
        imputed_from_plan: gap rule 1 applied.
        imputed_from_fractions: gap rule 2 applied.
        unknown: gap rule 3 applied.
    """

    outside_fov: Tensor
    imputed_from_plan: Tensor
    imputed_from_fractions: Tensor
    unknown: Tensor


@dataclass(frozen=True)
class AccumulatedDose:
    """The result of a `DoseAccumulator`.

    Attributes:
        total: the sum. If the fractions had a `Coverage`, its `imaged` is the ratio of each voxel's dose that was
            both calculated and imaged.
        assumptions: None if the fractions had no `Coverage`.
    """

    total: MappedDose
    assumptions: Assumptions | None = None


def map_recalculated_dose(dose: Volume, ct_to_cbct: Transform) -> tuple[MappedDose, Coverage]:
    """Map a whole recalculated dose onto the planning CT, and find its gaps.

    Outside the CBCT's field of view, a zero means "not calculated" rather than "no dose".

    Args:
        dose: a dose in the CBCT's frame, on the CPU.
        ct_to_cbct: a registration with the planning CT as its fixed scan.
    """
    grid = create_warped_dose_grid(dose.grid, ct_to_cbct.coarse_inverse, ct_to_cbct.forward.grid)
    field = ct_to_cbct.coarse_forward.to("cpu").resample_to(grid)
    warped = warp_image(field, dose, fill_value=0.0)
    is_in_dose_grid = field.warp_volume(dose.with_data(torch.ones_like(dose.data)), padding="zeros").data > 0.9
    is_nonzero = warp_image(field, dose.with_data((dose.data != 0).float()), fill_value=0.0).data > 0.99
    is_in_fov = field.warp_volume(ct_to_cbct.fields_of_view.moving.to("cpu"), padding="zeros").data > 0.9
    is_calculated = is_in_dose_grid & (is_in_fov | is_nonzero)
    bounds = compute_dose_bounds(dose, ct_to_cbct, create_bounds_grid(warped, grid))
    coverage = Coverage(Volume(is_calculated, grid), Volume(is_calculated & is_in_fov, grid))
    return MappedDose(Volume(warped.data * is_calculated, grid), bounds), coverage


def _resample_with_zeros(volume: Volume, grid: Grid) -> Tensor:
    return volume.with_data(volume.data.float()).resample_to(grid, "zeros", antialias=False).data


def _extend_volume(volume: Volume, other: Grid) -> Volume:
    """Pad `volume` with zeros until its grid contains `other`."""
    grid = volume.grid.extend_to_points(np.concatenate([volume.grid.corner_voxels_lps, other.corner_voxels_lps]))
    if grid.shape == volume.grid.shape:
        return volume
    extended = Volume(volume.data.new_zeros(*volume.data.shape[:2], *grid.shape), grid)
    extended.crop(volume.grid).data.copy_(volume.data)
    return extended


def _add_volume(total: Volume | None, term: Volume, weight: float) -> Volume:
    """Return `total` + `weight` × `term`, on the grid of `total` extended to contain `term`. Reuses its memory."""
    total = _extend_volume(total, term.grid) if total else Volume(torch.zeros(term.data.shape), term.grid)
    total.data.add_(_resample_with_zeros(term, total.grid), alpha=weight)
    return total


class DoseAccumulator:
    """A running sum of mapped doses, whose memory does not grow with the number of fractions.

    The sum lies on the first fraction's grid, extended to contain the others. Dose bounds add linearly, as if all
    registrations had the same error. The module's docstring gives the rule for gaps.

    Args:
        planned_dose: the planned dose in the planning CT's frame, for gap rule 1.
        planned_fraction_count: the number of fractions that each added dose is given for. EQD2 needs it.
    """

    def __init__(self, planned_dose: Volume | None = None, planned_fraction_count: int | None = None) -> None:
        self._planned_dose = planned_dose
        self._planned_fraction_count = planned_fraction_count
        self._dose: Volume | None = None
        self._bounds: Volume | None = None
        self._has_all_bounds = True
        self._extended_dose: Volume | None = None
        self._dose_squared: Volume | None = None
        # A fraction's scale is its magnitude relative to the reference dose. These sum the scales of all fractions,
        # of those that are calculated in a voxel, and of those that are also imaged there.
        self._total_scale = 0.0
        self._calculated_scale: Volume | None = None
        self._imaged_scale: Volume | None = None

    def add_fraction(self, fraction: MappedDose, weight: float, coverage: Coverage | None = None) -> None:
        """Add `weight` times a fraction's dose.

        Args:
            fraction: a dose on the planning CT, zero in its gaps.
            weight: the ratio of that dose that was delivered.
            coverage: where that dose is known. Pass it for all fractions, or for none if they share one grid and
                have no gaps.
        """
        if coverage:
            scale = weight * self._estimate_scale(fraction.dose, coverage.calculated)
            self._total_scale += scale
            self._calculated_scale = _add_volume(self._calculated_scale, coverage.calculated, scale)
            self._imaged_scale = _add_volume(self._imaged_scale, coverage.imaged, scale)
        self._dose = _add_volume(self._dose, fraction.dose, weight)
        if fraction.bounds:
            self._bounds = _add_volume(self._bounds, fraction.bounds, weight)
        else:
            self._has_all_bounds = False
        if fraction.extended_dose:
            self._extended_dose = _add_volume(self._extended_dose, fraction.extended_dose, weight)
        if self._planned_fraction_count:
            squared = fraction.dose.with_data(fraction.dose.data.square() / self._planned_fraction_count)
            self._dose_squared = _add_volume(self._dose_squared, squared, weight)

    def _resample_planned_dose(self, grid: Grid) -> Tensor:
        """Return the planned dose on `grid`, zero where there is none, and not attenuated at its own grid's faces."""
        if self._planned_dose is None:
            return torch.zeros(1, 1, *grid.shape)
        has_dose = _resample_with_zeros(self._planned_dose, grid) > 0
        return self._planned_dose.resample_to(grid, antialias=False).data * has_dose

    def _estimate_scale(self, dose: Volume, calculated: Volume) -> float:
        """Return the ratio of `dose` to the reference dose: the plan's, or else that of the earlier fractions."""
        if self._planned_dose:
            whole_reference = self._planned_dose
            reference = self._resample_planned_dose(dose.grid)
        elif self._dose and self._calculated_scale and self._total_scale > 0:
            whole_reference = self._dose.with_data(self._dose.data / self._total_scale)
            scale = _resample_with_zeros(self._calculated_scale, dose.grid)
            has_dose = scale > MIN_CALCULATED_RATIO * self._total_scale
            reference = torch.where(has_dose, _resample_with_zeros(self._dose, dose.grid) / scale, 0)
        else:
            return float(dose.data.any())
        overlap = calculated.data & (reference > 0)
        if (overlap_dose := float(dose.data[overlap].sum())) > 0:
            return overlap_dose / float(reference[overlap].sum())
        # Without a common voxel, only the integral doses can be compared.
        integral_dose = float(dose.data.sum()) * dose.grid.voxel_ml
        return integral_dose / max(float(whole_reference.data.sum()) * whole_reference.grid.voxel_ml, 1e-12)

    def compute_sum(self) -> AccumulatedDose:
        """Return the sum with its gaps filled. It may share memory with the accumulator, so add no fraction later.

        Raises:
            ValueError: if no fraction was added.
        """
        if self._dose is None:
            raise ValueError("compute_sum needs at least one call of add_fraction")
        dose, extended_dose, imaged, assumptions = self._dose, self._extended_dose, None, None
        if self._calculated_scale and self._imaged_scale:
            dose, imaged, assumptions = self._fill_gaps(dose, self._calculated_scale, self._imaged_scale)
            extended_dose = dose.with_data(dose.data.masked_fill(assumptions.unknown, float(dose.data.max())))
        dose_per_fraction = None
        if self._dose_squared:
            dose_per_fraction = self._dose.with_data(self._dose_squared.data / self._dose.data.clamp(min=1e-6))
        bounds = self._bounds if self._has_all_bounds else None
        total = MappedDose(
            dose, bounds, dose_per_fraction=dose_per_fraction, extended_dose=extended_dose, imaged=imaged
        )
        return AccumulatedDose(total, assumptions)

    def _fill_gaps(
        self, dose: Volume, calculated_scale: Volume, imaged_scale: Volume
    ) -> tuple[Volume, Volume, Assumptions]:
        """Apply the gap rules. Return the dose, the ratio of it that was imaged, and where each rule applied."""
        if self._planned_dose:
            dose = _extend_volume(dose, self._planned_dose.grid)
        total_scale = max(self._total_scale, 1e-12)
        calculated_ratio = _extend_volume(calculated_scale, dose.grid).data / total_scale
        imaged_ratio = _extend_volume(imaged_scale, dose.grid).data / total_scale
        planned = self._resample_planned_dose(dose.grid)
        has_plan, has_fraction = planned > 0, calculated_ratio > MIN_CALCULATED_RATIO
        from_plan = dose.data + planned * total_scale * (1 - calculated_ratio).clamp(min=0)
        from_fractions = torch.where(has_fraction, dose.data / calculated_ratio, 0)
        has_gap = calculated_ratio < 1 - MAX_UNREPORTED_RATIO
        assumptions = Assumptions(
            outside_fov=calculated_ratio - imaged_ratio > MAX_UNREPORTED_RATIO,
            imputed_from_plan=has_gap & has_plan,
            imputed_from_fractions=has_gap & ~has_plan & has_fraction,
            unknown=~has_plan & ~has_fraction,
        )
        filled = torch.where(has_plan, from_plan, from_fractions)
        return dose.with_data(filled), dose.with_data(imaged_ratio), assumptions


def merge_dose_references(doses: Sequence[Dose], volume: Volume) -> Dose:
    """Return `volume` as a dose with the type of the first of `doses`, and the references and corrections of all."""
    # Only a plan's UIDs are kept: a sum is no longer that of single beams or fraction groups.
    plans = {
        plan.ReferencedSOPInstanceUID: plan.group_dataset(SOP_REFERENCE_GROUP)
        for dose in doses
        for plan in dose.plan_references
    }
    sources = {source.ReferencedSOPInstanceUID: source for dose in doses for source in dose.source_references}
    return Dose(
        volume,
        dose_type=doses[0].dose_type,
        summation_type="MULTI_PLAN" if len(plans) > 1 else "PLAN",
        plan_references=list(plans.values()),
        source_references=list(sources.values()),
        heterogeneity_corrections=list(
            dict.fromkeys(correction for dose in doses for correction in dose.heterogeneity_corrections)
        ),
    )
