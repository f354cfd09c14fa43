"""Propagating one scan's labels, points, structures and dose onto the other scan."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from ctreg.data.case import Case
from ctreg.data.dose import Dose
from ctreg.data.points import Points
from ctreg.data.scan import Scan
from ctreg.data.structures import Structure
from ctreg.geometry.grid import Grid
from ctreg.geometry.transform import MIN_FOV_WEIGHT, Transform
from ctreg.geometry.volume import Volume
from ctreg.quality.surface_uncertainty import SurfaceUncertainty
from ctreg.radiotherapy.contour_propagation import propagate_structure
from ctreg.radiotherapy.dose_warping import warp_dose
from ctreg.radiotherapy.rasterization import get_roi_masks
from ctreg.threads import locked_cached_property, map_parallel
from ctreg.transforms.warping import warp_labels

MAX_RATIO_OUTSIDE_FOV = 0.001
"""A structure with a larger volume ratio outside the common field of view is flagged."""

MAX_SAMPLES_PER_OPEN_CONTOUR = 16


@dataclass(frozen=True, eq=False)
class Propagation:
    """The annotations of `source` on `target`, each computed once.

    Images are warped with the DVF of the target scan, and points are mapped with the DVF of the source scan.

    Attributes:
        source: the scan that the annotations belong to.
        target: the other scan.
        transform: has `source` as its fixed scan.
        rigid_structures: the names of the structures that only the linear part moves.
        surfaces: the surface uncertainty of each structure and label, by its name and its ROI number or label value.
    """

    source: Scan
    target: Scan
    transform: Transform
    rigid_structures: frozenset[str]
    surfaces: Mapping[tuple[str, int], SurfaceUncertainty]

    @classmethod
    def from_case(
        cls, case: Case, transform: Transform, surfaces: Mapping[tuple[str, int], SurfaceUncertainty]
    ) -> Propagation:
        """Propagate all annotations of the fixed scan of `case` now. The other arguments are the attributes."""
        propagation = cls(case.fixed, case.moving, transform, case.rigid_structures, surfaces)
        _ = propagation.labels, propagation.points, propagation.structures, propagation.dose
        return propagation

    @locked_cached_property
    def labels(self) -> Volume | None:
        """The source's label map on the target's grid."""
        return self.source.labels and warp_labels(self.transform.inverse, self.source.labels)

    @locked_cached_property
    def points(self) -> Points | None:
        """The source's points in the target's frame."""
        points = self.source.points
        return points and replace(points, lps=self.transform.map_points(points.lps))

    @property
    def points_with_uncertainty(self) -> Points | None:
        """`points` with their 95 % error bounds; None if the transform has no uncertainty."""
        if not (self.source.points and self.points and self.transform.uncertainty_mm):
            return None
        uncertainty_mm = self.transform.uncertainty_mm[0].sample_points(self.source.points.lps)[:, 0]
        return replace(self.points, uncertainty_mm=uncertainty_mm.double().numpy())

    @locked_cached_property
    def dose(self) -> Dose | None:
        """The source's dose, warped onto the target's anatomy."""
        dose = self.source.dose
        return dose and warp_dose(dose, self.transform.coarse_forward, self.transform.coarse_inverse, self.target.grid)

    @locked_cached_property
    def structures(self) -> list[Structure]:
        """The source's structures on the target's slices."""
        return self.propagate_structures(self.target.grid)

    @locked_cached_property
    def jacobian(self) -> Volume:
        """The Jacobian determinant in the source's frame, on the CPU."""
        return self.transform.coarse_forward.to("cpu").compute_jacobian()

    @property
    def roi_masks(self) -> dict[int, Volume]:
        """The partial-volume mask of each of the source's structures, by ROI number."""
        return get_roi_masks(self.source)

    @locked_cached_property
    def ratios_outside_fov(self) -> dict[int, float]:
        """The ratio of each of the source's structures outside the common field of view, by ROI number."""
        return {structure.number: self._measure_ratio_outside_fov(structure) for structure in self.source.structures}

    def _measure_ratio_outside_fov(self, structure: Structure) -> float:
        """Return the ratio of the volume, or of sampled points if `structure` has only points and open contours."""
        if structure.contours:
            roi_mask = self.roi_masks[structure.number]
            is_outside = self.transform.compute_common_fov(roi_mask.grid) <= MIN_FOV_WEIGHT
            return float((roi_mask.data * is_outside).sum() / roi_mask.data.sum().clamp(min=1e-9))
        fov_weights = [
            float(self.transform.compute_common_fov(Grid.from_center((1, 1, 1), 1, point_lps)))
            for contour in structure.open_contours
            for point_lps in contour[:: len(contour) // MAX_SAMPLES_PER_OPEN_CONTOUR + 1]
        ]
        return float(np.mean(np.less_equal(fov_weights, MIN_FOV_WEIGHT))) if fov_weights else 0.0

    def propagate_structures(self, slice_grid: Grid) -> list[Structure]:
        """Return the source's structures, contoured on the planes of `slice_grid` in the target's frame."""
        return map_parallel(partial(self._propagate_structure, slice_grid=slice_grid), self.source.structures)

    def _describe_propagation(self, structure: Structure) -> str:
        """Return the ROI Description of the propagated `structure`."""
        if structure.name in self.rigid_structures:
            notes = ["Propagated rigidly."]
        else:
            notes = ["Propagated by deformable registration."]
            if surface := self.surfaces.get((structure.name, structure.number)):
                notes.append(f"Uncertainty {surface.mean_mm:.1f} mm on average, up to {surface.p95_mm:.1f} mm.")
        ratio = self.ratios_outside_fov[structure.number]
        if ratio > MAX_RATIO_OUTSIDE_FOV:
            notes.append(f"OUTSIDE THE VIEW: {ratio:.1%} lies outside the common field of view, unverified.")
        return " ".join(notes)

    def _propagate_structure(self, structure: Structure, slice_grid: Grid) -> Structure:
        forward, inverse = self.transform.coarse_forward, self.transform.coarse_inverse
        if structure.name in self.rigid_structures:
            forward, inverse = forward.get_linear_field(), inverse.get_linear_field()
        propagated = propagate_structure(structure, self.source.grid, forward, inverse, slice_grid)
        return replace(propagated, description=self._describe_propagation(structure))
