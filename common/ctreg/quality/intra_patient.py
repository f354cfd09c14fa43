"""The quality check of an intra-patient registration: image agreement, field plausibility and uncertainty."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from ctreg.geometry.volume import Volume
from ctreg.ops.affine import transform_points
from ctreg.ops.filters import compute_box_max
from ctreg.quality.agreement import compute_vessel_correlation, detect_unmatched_voxels
from ctreg.quality.diagnosis import MIN_COMPENSATED_MM, FailureDiagnosis, measure_remaining_motion
from ctreg.quality.mismatch_metrics import FINE_SPACING_MM, compute_log_volume_change, compute_mismatch_metrics
from ctreg.quality.regions import Regions, describe_region, find_regions
from ctreg.quality.surface_uncertainty import get_surface_uncertainties
from ctreg.quality.verdict import REGION_SPACING_MM, Verdict, format_list
from ctreg.registration.pair import ImagePair, PyramidLevel, split_fov
from ctreg.registration.pipeline import Registration
from ctreg.registration.similarity import MIN_TISSUE_INTENSITY
from ctreg.registration.stages.lungs import get_fixed_lungs

METRIC_RANGES: dict[str, Sequence[float]] = {
    "texture_correlation": (0.4, 0.1),
    "bone_correlation": (0.85, 0.45),
    "bone_strain": (0.2, 0.6),
    "best_radius_mm": (2.0, 7.0),
}
"""Each metric's typical value for the poorer of the correct pairs, and for the better of the mismatched pairs."""

MAX_NORMALIZED_METRIC = 1.5

FOV_MARGIN_VOXELS = 2
"""A CBCT's outermost 8 mm are always unreliable, as the uncertainty map shows, so they cause no warning."""

MAX_VOLUME_FACTOR = 4.0
"""No tissue of one patient changes its volume by this factor."""

DIAGNOSIS_THRESHOLD = 0.15
"""Above this mismatch score or ratio of uncertain tissue, the diagnosis runs. A mirrored scan scored at least 0.32."""

MAX_LISTED_STRUCTURES = 8
REVIEW_ADVICE = "Check the contours there in the report; --steer corrects them."


def _measure_overlap(pair: ImagePair, level: PyramidLevel, warped: Tensor, weight: Tensor) -> tuple[float, float]:
    """Measure the tissue that is in both scans, in ml and as a ratio of the smaller scan's tissue."""

    def measure_tissue_ml(scan: Volume) -> float:
        image, fov = split_fov(scan.data)
        return scan.with_data((image > MIN_TISSUE_INTENSITY) & (fov > 0.75)).volume_ml

    scans = pair.get_pyramid_level(REGION_SPACING_MM)
    is_common_tissue = (weight > 0.25) & (torch.minimum(level.fixed, warped) > MIN_TISSUE_INTENSITY)
    overlap_ml = Volume(is_common_tissue, level.grid).volume_ml
    smaller_ml = min(measure_tissue_ml(scans.fixed), measure_tissue_ml(scans.moving))
    return overlap_ml, min(overlap_ml / max(smaller_ml, 1), 1)


def _format_regions(regions: Regions, reference_lps: np.ndarray) -> str:
    return format_list([describe_region(region, reference_lps) for region in regions.records])


@dataclass(frozen=True)
class IntraPatientCheck:
    """The quality check for two scans of one patient.

    The mismatch score, `doubt` in `verdict_figures`, is the mean of four normalized metrics.

    Attributes:
        diagnosis: searches for the cause of a poor registration.
        metric_ranges: the values at which each metric is normalized to 0 and to 1. The result is clipped to [0, 1.5].
        vessel_correlation_range: the same for the lungs' vessels. A deep breath strains the chest wall as much as
            another patient's would be strained, so this metric alone caps a score above `warn_above`.
        fail_above: the mismatch score above which a deformable registration fails.
        warn_above: the mismatch score above which it gets a warning.
        min_overlap_ratio: it fails if less than this ratio of the smaller scan's tissue is in both scans.
        min_overlap_ml: it fails if less tissue than this is in both scans, unless masks restrict them.
        region_uncertainty_mm: tissue with at least this uncertainty is listed as an uncertain region.
        max_uncertain_ratio: it gets a warning if more than this ratio of the tissue in the common FOV is uncertain.
        max_surface_uncertainty_mm: it gets a warning if a structure's mean surface uncertainty in the common FOV
            exceeds this. The structure's typical error is then half as large.
        max_remaining_motion_mm: without the refinement, it gets a warning if a trial refinement moves it further.
    """

    diagnosis: FailureDiagnosis = FailureDiagnosis()
    metric_ranges: Mapping[str, Sequence[float]] = field(default_factory=METRIC_RANGES.copy)
    vessel_correlation_range: Sequence[float] = (0.55, 0.25)
    fail_above: float = 0.65
    warn_above: float = 0.35
    min_overlap_ratio: float = 0.2
    min_overlap_ml: float = 300
    region_uncertainty_mm: float = 10.0
    max_uncertain_ratio: float = 0.1
    max_surface_uncertainty_mm: float = 6.0
    max_remaining_motion_mm: float = 3.0

    def _compute_mismatch_score(self, metrics: Mapping[str, float]) -> float:
        normalized = [
            (metrics[name] - correct) / (mismatched - correct)
            for name, (correct, mismatched) in self.metric_ranges.items()
            if name in metrics
        ]
        score = float(np.clip(normalized, 0, MAX_NORMALIZED_METRIC).mean())
        if "vessel_correlation" not in metrics:
            return score
        correct, mismatched = self.vessel_correlation_range
        return float(np.clip((metrics["vessel_correlation"] - correct) / (mismatched - correct), 0, score))

    def _find_failures(self, registration: Registration, metrics: Mapping[str, float]) -> Iterator[str]:
        pair = registration.preprocessed.pair
        overlap_ml, overlap_ratio, mismatch_score = metrics["overlap_ml"], metrics["overlap"], metrics["doubt"]
        is_overlap_small = overlap_ratio < self.min_overlap_ratio or (
            overlap_ml < self.min_overlap_ml and pair.unmasked is None
        )
        if is_overlap_small:
            yield f"The scans overlap too little: {overlap_ml:.0f} ml, {overlap_ratio:.0%} of the smaller one."
        cause = None
        is_doubtful = max(mismatch_score, metrics.get("uncertain_share", 0)) > DIAGNOSIS_THRESHOLD
        final_field = registration.transform.coarse_forward
        center_lps = registration.linear_field.grid.center_lps[None]
        center_motion_mm = np.linalg.norm(
            final_field.map_points(center_lps) - transform_points(final_field.linear, center_lps)
        )
        is_doubtful |= pair.initial_transform is not None and bool(center_motion_mm > MIN_COMPENSATED_MM / 2)
        if is_overlap_small or is_doubtful or "vessel_correlation" in metrics:
            cause = self.diagnosis(pair, final_field, all_orientations=mismatch_score > self.warn_above)
        if cause:
            yield cause
        elif registration.is_deformable and mismatch_score > self.fail_above and not is_overlap_small:
            yield (
                f"The scans do not show the same anatomy: their mismatch score is {mismatch_score:.2f}, above the "
                f"limit of {self.fail_above}. Most likely one is of another patient, or of another part of the body; "
                "otherwise its quality is too poor for registration."
            )

    def _check_structures(self, registration: Registration) -> Iterator[str]:
        """Yield one warning that names the structures and labels above the limit, the most uncertain first."""
        # A moving structure with a differently named counterpart is reported under the fixed structure's name.
        aliases = {structure.name for structure in registration.case.moving.structures if structure.counterpart_key}
        fixed_surfaces, moving_surfaces = get_surface_uncertainties(registration)
        uncertainties_mm = {}
        for (name, _), surface in (*moving_surfaces.items(), *fixed_surfaces.items()):
            mean_mm = surface.mean_in_fov_mm or 0
            if mean_mm > self.max_surface_uncertainty_mm and name not in aliases:
                uncertainties_mm[name] = mean_mm
        if not uncertainties_mm:
            return
        ranked = sorted(uncertainties_mm.items(), key=lambda item: -item[1])
        limit = f"the limit of {self.max_surface_uncertainty_mm:g} mm"
        if len(ranked) == 1:
            name, mean_mm = ranked[0]
            finding, pronoun = f"of {name} is {round(mean_mm, 1):g} mm, above {limit}", "it"
        else:
            entries = [f"{name} ({round(mean_mm, 1):g} mm)" for name, mean_mm in ranked]
            finding, pronoun = f"is above {limit} for {format_list(entries, MAX_LISTED_STRUCTURES)}", "them"
        yield (
            f"The mean surface uncertainty {finding}. Review {pronoun}, or contour {pronoun} on both scans and give "
            "--steer."
        )

    def _find_warnings(
        self,
        registration: Registration,
        metrics: Mapping[str, float],
        uncertain: Regions | None,
        implausible: Regions,
        tissue_center_lps: np.ndarray,
    ) -> Iterator[str]:
        if metrics["doubt"] > self.warn_above:
            yield (
                f"The scans agree only weakly: their mismatch score is {metrics['doubt']:.2f}, above the limit of "
                f"{self.warn_above}. Check that both are this patient's."
            )
        if metrics.get("remaining_motion_mm", 0) > self.max_remaining_motion_mm:
            yield (
                f"The registration has not converged: a trial refinement moved it by "
                f"{metrics['remaining_motion_mm']:.1f} mm, above the limit of {self.max_remaining_motion_mm:g} mm. "
                "Omit --refine False, or use better weights."
            )
        yield from self._check_structures(registration)
        if uncertain and uncertain.records and metrics["uncertain_share"] > self.max_uncertain_ratio:
            yield (
                f"{metrics['uncertain_share']:.0%} of the tissue has an uncertainty of "
                f"{self.region_uncertainty_mm:.0f} mm or more: {_format_regions(uncertain, tissue_center_lps)}. "
                f"{REVIEW_ADVICE}"
            )
        if implausible.records:
            yield (
                f"The local volume changes by more than a factor of {MAX_VOLUME_FACTOR:.0f} in "
                f"{_format_regions(implausible, tissue_center_lps)}. {REVIEW_ADVICE}"
            )

    def __call__(self, registration: Registration) -> Verdict:
        """Check `registration`. The check adds warnings only to a deformable one that it does not fail."""
        pair, transform = registration.preprocessed.pair, registration.transform
        final_field = transform.coarse_forward
        uncertainty_mm = transform.uncertainty_mm[0] if transform.uncertainty_mm else None
        level = pair.create_level(registration.linear_field.grid, REGION_SPACING_MM)
        warped, weight = level.warp_moving(final_field)
        is_tissue = (weight > 0.5) & pair.compute_body_mask(level.grid)
        overlap_ml, overlap_ratio = _measure_overlap(pair, level, warped, weight)
        metrics = {"overlap_ml": overlap_ml, "overlap": overlap_ratio}
        corrected_pair = registration.preprocessed.corrected_pair or pair
        metrics |= compute_mismatch_metrics(pair, final_field, level, is_tissue, uncertainty_mm)
        if self._compute_mismatch_score(metrics) > self.warn_above:
            fine_level, lungs = pair.create_level(level.grid, FINE_SPACING_MM), get_fixed_lungs(pair)
            if (correlation := compute_vessel_correlation(fine_level, final_field, lungs)) is not None:
                metrics["vessel_correlation"] = correlation
        if registration.is_deformable and not any(step.is_final_refinement for step in registration.steps):
            metrics["remaining_motion_mm"] = measure_remaining_motion(corrected_pair, final_field)
        metrics["doubt"] = self._compute_mismatch_score(metrics)

        difference_hu = pair.to_hu(warped) - pair.to_hu(level.fixed)
        unmatched = find_regions(detect_unmatched_voxels(level, warped, weight, difference_hu))
        is_interior = ~compute_box_max(~is_tissue, 2 * FOV_MARGIN_VOXELS + 1)
        uncertain = None
        if uncertainty_mm is not None:
            uncertainty_on_level = uncertainty_mm.to(is_interior.device).resample_to(level.grid)
            is_uncertain = is_interior & (uncertainty_on_level.data >= self.region_uncertainty_mm)
            metrics["uncertain_share"] = float(is_uncertain.sum() / is_interior.sum().clamp(min=1))
            uncertain = find_regions(Volume(is_uncertain, level.grid))

        failures = list(self._find_failures(registration, metrics))
        warnings: list[str] = []
        if registration.is_deformable and not failures:
            is_implausible = compute_log_volume_change(final_field, level) > np.log(MAX_VOLUME_FACTOR)
            implausible = find_regions(Volume(is_interior & is_implausible, level.grid))
            center_index = is_tissue[0, 0].nonzero().float().mean(0).nan_to_num().cpu().numpy()
            center_lps = transform_points(level.grid.index_to_lps, center_index)
            warnings += self._find_warnings(registration, metrics, uncertain, implausible, center_lps)
        return Verdict.from_registration(
            registration,
            failures,
            warnings,
            metrics,
            unmatched,
            uncertain,
            max_surface_uncertainty_mm=self.max_surface_uncertainty_mm,
            mismatch_warning_level=self.warn_above,
        )
