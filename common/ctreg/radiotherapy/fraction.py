"""One treatment fraction against its plan: the fraction dose, the set-up error, and the changes along the beams."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
from scipy.spatial.transform import Rotation

from ctreg.data.dose import Dose
from ctreg.data.structures import Structure
from ctreg.geometry.transform import MIN_FOV_WEIGHT
from ctreg.geometry.volume import Volume
from ctreg.ops.affine import is_rigid, transform_points
from ctreg.radiotherapy.beams import Rays, average_outline_changes
from ctreg.radiotherapy.deformed_ct import compute_deformed_ct, conserve_lung_mass
from ctreg.radiotherapy.erosion import Erosion
from ctreg.radiotherapy.mapped_dose import MappedDose
from ctreg.radiotherapy.rasterization import get_roi_masks
from ctreg.radiotherapy.recalculation import find_rejection_reason
from ctreg.radiotherapy.structure_dose import MAX_UNIMAGED_ORGAN
from ctreg.radiotherapy.targets import (
    MIN_ENCLOSED_RATIO,
    WeightedPoints,
    find_enclosing_ptv,
    get_roi_points,
    get_target_kind,
)
from ctreg.registration.changed_tissue import FINE_SPACING_MM, ChangedTissue
from ctreg.registration.pipeline import Registration
from ctreg.registration.preprocessing.scans import to_hu_volume
from ctreg.results.fraction import BeamPathChanges, FractionMetrics, SetupError
from ctreg.results.structures import RatioOutsidePtv, StructurePosition
from ctreg.threads import locked_cached_property

DENSITY_SPACING_MM = 3.0
DENSITY_MARGIN_MM = 30
EROSION_MARGIN_MM = 10

MAX_OUTLINE_CHANGE_MM = 5.0
"""The largest displacement of the external contour for which the static dose cloud approximation is valid."""

MAX_DEPTH_CHANGE_MM = 10.0
"""The same limit on the water-equivalent path length: 10 mm of water change a 6 MV beam's dose by 3 to 4 %."""

TREATED_DOSE_RATIO = 0.5
"""The isodose level that bounds the treated volume, as a ratio of the maximum dose."""

MIN_IMAGED_ENTRY_RATIO = 0.5
MIN_IMAGED_TREATED_RATIO = 0.8

STATIC_DOSE_NOTE = (
    "The dose of the day is the planned dose, held fixed in the room, on the day's anatomy. That neglects how a "
    "changed outline or density changes the dose itself, and any motion during the fraction."
)
UNIMAGED_ENTRIES_NOTE = (
    "The CBCT does not show where most beams enter, so a change of the outline there cannot be detected."
)
NO_COUCH_MATCH_NOTE = (
    "No couch match was given, so the rigid registration is assumed to be the treated position: no set-up error can "
    "be detected."
)


def _select_largest_magnitude(values: np.ndarray) -> float:
    return float(values[np.abs(values).argmax()])


@dataclass(frozen=True, eq=False)
class FractionAnalysis:
    """The comparison of one fraction with its plan. The room frame is the planning CT's LPS frame.

    Attributes:
        registration: its fixed scan is the planning CT with the planned dose, and its moving scan is the fraction's.
        changed_tissue: the anatomical changes; None if there are none.
    """

    registration: Registration
    changed_tissue: ChangedTissue | None

    @classmethod
    def from_registration(
        cls, registration: Registration, changed_tissue: ChangedTissue | None
    ) -> FractionAnalysis | None:
        """Return the analysis; None unless `registration` is intra-patient, by intensity, and has a planned dose."""
        case = registration.case
        is_fraction = (
            case.is_intra_patient
            and registration.preprocessed.pair.window_hu is not None
            and is_rigid(registration.linear_field.linear)
        )
        if is_fraction and case.fixed.dose and case.fixed.dose.volume.data.any():
            return cls(registration, changed_tissue)
        return None

    @property
    def planned_dose(self) -> Volume:
        """The planned dose, in the room frame."""
        dose = self.registration.case.fixed.dose
        assert dose is not None
        return dose.volume

    @property
    def couch_transform(self) -> np.ndarray:
        """The 4×4 matrix from the room frame to the fraction's scan: the couch match, or the rigid registration."""
        couch_match = self.registration.case.initial_transform
        return self.registration.linear_field.linear if couch_match is None else couch_match

    @locked_cached_property
    def rejection_reason(self) -> str | None:
        """Why the moving scan's dose is not used as the fraction dose; None if it is used, or if there is none."""
        case = self.registration.case
        if case.moving.dose is None or case.fixed.dose is None:
            return None
        has_couch_match = case.initial_transform is not None
        return find_rejection_reason(case.moving.dose, case.fixed.dose, self.couch_transform, has_couch_match)

    @property
    def recalculated_dose(self) -> Dose | None:
        """The moving scan's dose, unless it is rejected."""
        return None if self.rejection_reason else self.registration.case.moving.dose

    @locked_cached_property
    def dose(self) -> Volume:
        """The fraction dose in the moving scan's frame: the recalculated dose where it is positive, else the plan's."""
        static_dose = Volume(self.planned_dose.data, self.planned_dose.grid.apply_affine(self.couch_transform))
        if self.recalculated_dose is None:
            return static_dose
        recalculated = self.recalculated_dose.volume
        corners_lps = np.concatenate([recalculated.grid.corner_voxels_lps, static_dose.grid.corner_voxels_lps])
        grid = recalculated.grid.extend_to_points(corners_lps)
        values = recalculated.resample_to(grid, "zeros", antialias=False).data
        return Volume(values.where(values > 0, static_dose.resample_to(grid, "zeros", antialias=False).data), grid)

    @locked_cached_property
    def mapped_dose(self) -> MappedDose:
        """The fraction dose warped onto the planning CT, scaled as if every fraction of the course were this one."""
        return MappedDose.from_transform(self.registration.transform, self.dose, reference_dose=self.planned_dose)

    @locked_cached_property
    def _jacobian(self) -> Volume:
        return self.registration.transform.coarse_forward.compute_jacobian()

    @locked_cached_property
    def _treated_mask(self) -> Volume:
        return self.planned_dose.with_data(
            (self.planned_dose.data >= TREATED_DOSE_RATIO * self.planned_dose.data.max()).float()
        )

    @locked_cached_property
    def _erosion(self) -> Erosion:
        pair = self.registration.preprocessed.corrected_pair
        assert pair is not None
        pair = (pair.unmasked or pair).with_context(exclusion_mask=None)
        level = pair.create_level(self._treated_mask.compute_bounding_box().pad(EROSION_MARGIN_MM), FINE_SPACING_MM)
        warped, fov_weight = level.warp_moving(self.registration.transform.coarse_forward)
        planning_hu = pair.to_hu(level.fixed)
        fraction_hu = pair.to_hu(warped).where(fov_weight > 0, planning_hu)
        return Erosion.from_scans(Volume(planning_hu, level.grid), fraction_hu)

    @locked_cached_property
    def _ptvs(self) -> list[Structure]:
        structures = self.registration.case.fixed.structures
        return [structure for structure in structures if get_target_kind(structure) == "planning"]

    def _compute_imaged_mask(self, points: WeightedPoints) -> np.ndarray:
        """Return whether each of the planning CT's `points` lies in the common field of view, of shape (N,)."""
        imaged = self.mapped_dose.imaged
        assert imaged is not None
        is_in_fov = imaged.sample_points(points.points_lps)[:, 0].numpy() > MIN_FOV_WEIGHT
        return imaged.grid.contains(points.points_lps) & is_in_fov

    def _add_ptv_coverage(
        self, position: StructurePosition, planned_points: WeightedPoints, treated_points: WeightedPoints
    ) -> StructurePosition:
        """Add the coverage of a clinical target, or of any structure inside a PTV, since `--targets` may name it."""
        if position.target_kind == "planning":
            return position
        is_clinical = position.target_kind == "clinical"
        masks, center_lps = get_roi_masks(self.registration.case.fixed), planned_points.center_lps[None]
        ptvs = [ptv for ptv in self._ptvs if is_clinical or masks[ptv.number].grid.contains(center_lps).all()]
        index = find_enclosing_ptv(planned_points, [masks[ptv.number] for ptv in ptvs])
        if index is None:
            return position
        ptv = ptvs[index]
        before, after = (points.compute_ratio_outside(masks[ptv.number]) for points in (planned_points, treated_points))
        if not is_clinical and before > 1 - MIN_ENCLOSED_RATIO:
            return position
        return position.replace(ptv_name=ptv.name, ratio_outside_ptv=RatioOutsidePtv(before=before, after=after))

    def measure_position(self, structure: Structure) -> StructurePosition:
        """Measure the shift and erosion of the imaged part of the plan's `structure`, and its coverage by its PTV."""
        forward = self.registration.transform.coarse_forward
        planned_to_room = replace(forward, linear=np.linalg.inv(self.couch_transform) @ forward.linear)
        planned_points = get_roi_points(self.registration.case.fixed, structure)
        treated_points = planned_points.map_through(planned_to_room, self._jacobian)
        position = StructurePosition(
            shift_lps=None, shift_mm=None, eroded_ratio=None, target_kind=get_target_kind(structure)
        )
        is_imaged = self._compute_imaged_mask(planned_points)
        if np.average(~is_imaged, weights=planned_points.weights) <= MAX_UNIMAGED_ORGAN:
            imaged_points = planned_points.select(is_imaged)
            shift_lps = treated_points.select(is_imaged).center_lps - imaged_points.center_lps
            position = position.replace(
                shift_lps=shift_lps.tolist(),
                shift_mm=float(np.linalg.norm(shift_lps)),
                eroded_ratio=self._erosion.measure_ratio(imaged_points),
            )
        return self._add_ptv_coverage(position, planned_points, treated_points)

    def _compute_aligned_deformed_ct(self, planning_hu: Volume, fixed_to_moving: np.ndarray) -> Volume:
        """Return the deformed CT, which is complete where a CBCT is truncated, rigidly aligned to the planning CT."""
        transform, grid = self.registration.transform, planning_hu.grid.pad(DENSITY_MARGIN_MM)
        planning_hu = conserve_lung_mass(planning_hu, self.registration)
        deformed_ct = compute_deformed_ct(planning_hu, transform.coarse_inverse, grid.apply_affine(fixed_to_moving))
        if self.changed_tissue:
            self.changed_tissue.override_densities(deformed_ct, transform.coarse_forward, transform.coarse_inverse)
        return Volume(deformed_ct.data, grid)

    def _measure_beam_paths(self, rays: Rays) -> BeamPathChanges:
        """Measure the largest changes along any beam of `rays`."""
        pair, fixed_to_moving = self.registration.preprocessed.pair, self.registration.linear_field.linear
        assert pair.window_hu is not None
        planning_level = (pair.unmasked or pair).get_pyramid_level(DENSITY_SPACING_MM)
        planning_hu = to_hu_volume(planning_level.fixed, pair.window_hu)
        aligned_hu = self._compute_aligned_deformed_ct(planning_hu, fixed_to_moving)
        treated_hu = Volume(aligned_hu.data, aligned_hu.grid.apply_affine(self._residual_transform))

        skin_mm, moving_fov = (
            rays.compute_surface_distances_mm(planning_hu),
            self.registration.transform.fields_of_view.moving,
        )
        entries_lps = rays.compute_points(skin_mm[..., None] - 2 * DENSITY_SPACING_MM).reshape(-1, 3)
        entries_lps = transform_points(fixed_to_moving, entries_lps)
        is_in_fov = (moving_fov.sample_points(entries_lps)[:, 0] > 0.5).cpu().numpy()
        imaged_entry_ratio = float((moving_fov.grid.contains(entries_lps) & is_in_fov).mean())
        is_imaged = imaged_entry_ratio >= MIN_IMAGED_ENTRY_RATIO

        # The outline is compared after the rigid registration, so that the set-up error does not count twice.
        outline_mm = _select_largest_magnitude(
            average_outline_changes(rays.compute_surface_distances_mm(aligned_hu) - skin_mm)
        )
        depth_mm = _select_largest_magnitude(
            (rays.compute_wepl_mm(treated_hu) - rays.compute_wepl_mm(planning_hu)).mean(1)
        )
        exceeds_outline, exceeds_depth = abs(outline_mm) > MAX_OUTLINE_CHANGE_MM, abs(depth_mm) > MAX_DEPTH_CHANGE_MM
        return BeamPathChanges(
            outline_change_mm=outline_mm if is_imaged or exceeds_outline else None,
            depth_change_mm=depth_mm if is_imaged or exceeds_depth else None,
            imaged_entry_ratio=imaged_entry_ratio,
            is_dose_approximation_valid=False if exceeds_outline or exceeds_depth else (True if is_imaged else None),
        )

    def _measure_change_in_treated_volume(self) -> float:
        """Return the volume of changed tissue inside the treated volume, in ml."""
        if self.changed_tissue is None:
            return 0.0
        labels = self.changed_tissue.region_labels
        dose = self.planned_dose.resample_to(labels.grid, "zeros", antialias=False).data
        return labels.with_data(
            (labels.data > 0) & (dose > TREATED_DOSE_RATIO * self.planned_dose.data.max())
        ).volume_ml

    @property
    def _residual_transform(self) -> np.ndarray:
        """The 4×4 matrix from planned to treated room positions, by the rigid registration."""
        return np.linalg.inv(self.couch_transform) @ self.registration.linear_field.linear

    def _measure_setup_error(self, center_lps: np.ndarray) -> SetupError | None:
        """Return the residual at `center_lps`; None without a couch match, or if no rigid registration followed it."""
        couch_match = self.registration.case.initial_transform
        if couch_match is None or self.registration.linear_field.linear is couch_match:
            return None
        residual = self._residual_transform
        return SetupError(
            shift_lps=(transform_points(residual, center_lps) - center_lps).tolist(),
            angles_deg=Rotation.from_matrix(residual[:3, :3]).as_euler("xyz", degrees=True).tolist(),
        )

    @locked_cached_property
    def metrics(self) -> FractionMetrics:
        """The measurements of the whole fraction."""
        case = self.registration.case
        rays = Rays.from_dose(self.planned_dose, case.fixed.plan.source_directions_lps if case.fixed.plan else None)
        beam_changes = self._measure_beam_paths(rays)
        if self.recalculated_dose:
            beam_changes = beam_changes.replace(is_dose_approximation_valid=True)
        imaged_ratio = float(self._compute_imaged_mask(WeightedPoints.from_mask(self._treated_mask)).mean())
        changed_ml = self._measure_change_in_treated_volume()
        return FractionMetrics(
            **beam_changes.get_fields(),
            couch_match="assumed" if case.initial_transform is None else "given",
            dose_source="recalculated" if self.recalculated_dose else "held",
            dose_rejection_reason=self.rejection_reason,
            imaged_treated_ratio=imaged_ratio,
            setup_error=self._measure_setup_error(rays.targets_lps.mean(0)),
            changed_ml=self.changed_tissue.volume_ml if self.changed_tissue else 0.0,
            changed_in_dose_ml=changed_ml if changed_ml or imaged_ratio >= MIN_IMAGED_TREATED_RATIO else None,
        )

    def describe_assumptions(self) -> Iterator[str]:
        """Yield notes on where the fraction dose comes from, and on the limits of its validity."""
        metrics = self.metrics
        if metrics.dose_source == "recalculated":
            yield "The dose of the day is the recalculated dose; where that is zero or missing, the planned dose."
            return
        if self.rejection_reason:
            yield f"The moving scan's dose is not taken for the dose of the day: {self.rejection_reason}."
        yield STATIC_DOSE_NOTE
        if metrics.couch_match == "assumed":
            yield NO_COUCH_MATCH_NOTE
        if metrics.is_dose_approximation_valid is False:
            changes_mm = {"outline": metrics.outline_change_mm, "depth": metrics.depth_change_mm}
            changes = ", and ".join(f"the {name} moved by {mm:+.0f} mm" for name, mm in changes_mm.items() if mm)
            yield f"RECALCULATE on the deformed CT, since the dose of the day is inaccurate: along a beam, {changes}."
        if metrics.imaged_entry_ratio < MIN_IMAGED_ENTRY_RATIO:
            yield UNIMAGED_ENTRIES_NOTE
