"""The quality checks of the abdomen bundle.

Registered masks overlap whether or not they are correct, so the masks themselves are checked too.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import cast

import numpy as np
from torch import Tensor

from ctreg.data.case import PatientMode
from ctreg.data.scan import Scan
from ctreg.geometry.grid import Grid
from ctreg.geometry.volume import Volume
from ctreg.io.checkpoint import Checkpoint
from ctreg.metrics.scores import compute_mask_dice
from ctreg.ops.filters import compute_box_mean
from ctreg.quality.regions import describe_region, find_regions
from ctreg.quality.verdict import REGION_SPACING_MM, QualityCheck, Verdict, format_list
from ctreg.registration.pair import split_fov
from ctreg.registration.pipeline import Registration
from ctreg.registration.preprocessing.case import PreprocessedCase, Segmentation
from ctreg_rcn.mask_plausibility import compute_edge_ratios, find_reversed_axes
from ctreg_rcn.network import RecursiveCascades
from ctreg_rcn.organs import crop_to_tissue, get_windowed_image, is_ct
from ctreg_rcn.segmentation_network import compute_mean_uncertainty, get_min_volumes_ml

MIN_UNMATCHED_NEIGHBOR_RATIO = 0.6
"""A voxel is unmatched if this ratio of its neighborhood differs, which ignores the thin rim that every mask has."""

MIN_MIRRORED_SPLEEN_RATIO = 0.3
"""In a mirrored scan, the network segments the liver as a spleen with at least a third of the volume of its liver."""

MAX_FLIPPED_UNCERTAINTY_RATIO = 0.9
"""A scan is mirrored if flipping it lowers the mean uncertainty to this ratio and increases the segmented volume.

In a mirrored scan, the uncertainty is up to 2.7 times as high and the volume 10 to 40 % lower. The volume is tested
too because an organ that the network misses adds no uncertainty.
"""

MAX_LISTED_MASKS = 8
MIRROR_DIRECTIONS = ("left for right", "front for back", "head for feet")
ORIENTATION_HINT = "Check its orientation, and export or convert it again."


def _compute_coarse_masks(registration: Registration) -> list[Volume]:
    """Return the fixed and the moving masks at `REGION_SPACING_MM`, without their field-of-view channel."""
    pair = registration.preprocessed.masks.get_pyramid_level(REGION_SPACING_MM)
    return [
        masks.with_data(split_fov(masks.data)[0] * (masks.data[:, -1:] > 0.01)) for masks in (pair.fixed, pair.moving)
    ]


def _compute_overlap_ratio(preprocessed: PreprocessedCase, common_fov_ml: float) -> float:
    """Return the smallest of both organ volumes and `common_fov_ml`, relative to the larger organ volume."""
    pair = preprocessed.masks
    fixed_ml, moving_ml = (masks.with_data(masks.data[:, :-1]).volume_ml for masks in (pair.fixed, pair.moving))
    return min(
        min(fixed_ml, moving_ml, common_fov_ml) / max(fixed_ml, 1e-3),
        min(fixed_ml, moving_ml) / max(fixed_ml, moving_ml),
    )


@dataclass(frozen=True)
class InterPatientCheck:
    """The quality check of a registration of two patients' organ masks.

    Attributes:
        weights: The checkpoint whose segmentation network detects mirrored scans.
        min_overlap: The check fails if one scan contains less than this ratio of the other's organ volume.
        min_mean_dice: The check fails if the mean Dice of the masks is below this.
        min_organ_dice: The check warns of each mask whose Dice is below this.
        max_volume_ratio: The check warns of each mask whose volume the field scales by more than this factor.
    """

    weights: Checkpoint
    min_overlap: float
    min_mean_dice: float
    min_organ_dice: float
    max_volume_ratio: float = 8.0

    def _find_mirrored_axis(self, scan: Scan, segmentation: Segmentation | None, has_low_dice: bool) -> int | None:
        """Return the axis whose flip improves the segmentation, which was trained without mirrored patients."""
        network = cast(RecursiveCascades, self.weights.network).finder
        if segmentation is None or network is None:
            return None
        sizes = dict(zip(segmentation.names, segmentation.probabilities.data.sum((0, 2, 3, 4)).tolist(), strict=True))
        if not has_low_dice and sizes.get("spleen", 0) < MIN_MIRRORED_SPLEEN_RATIO * sizes.get("liver", 0):
            return None
        image = crop_to_tissue(get_windowed_image(scan, self.weights))
        min_volumes_ml = get_min_volumes_ml(self.weights.settings["organs"])
        uncertainties = []
        for axis in range(3 if has_low_dice else 1):
            organs = network.segment_organs(image.with_data(image.data.flip(2 + axis)), min_volumes_ml)
            if organs and organs.volume_ml > segmentation.segmented_ml:
                uncertainties.append(compute_mean_uncertainty(organs))
            else:
                uncertainties.append(np.inf)
        if min(uncertainties) < MAX_FLIPPED_UNCERTAINTY_RATIO * segmentation.mean_uncertainty:
            return int(np.argmin(uncertainties))
        return None

    def _check_orientation(self, registration: Registration, mean_dice: float) -> Iterator[str]:
        """Yield a failure for each scan that seems mirrored."""
        case, preprocessed = registration.case, registration.preprocessed
        has_low_dice = mean_dice < self.min_organ_dice and registration.is_deformable
        fixed_axis = self._find_mirrored_axis(case.fixed, preprocessed.segmentations[0], has_low_dice)
        moving_axis = self._find_mirrored_axis(case.moving, preprocessed.segmentations[1], has_low_dice)
        if fixed_axis is None and moving_axis is None:
            if reversed_axes := find_reversed_axes(_compute_coarse_masks(registration)):
                direction = MIRROR_DIRECTIONS[reversed_axes[0]]
                yield f"One scan seems mirrored, {direction}, or its labels are exchanged. {ORIENTATION_HINT}"
        # Label maps register correctly if both scans are mirrored along the same axis.
        elif fixed_axis != moving_axis or not preprocessed.guiding_label_count:
            for side, axis in (("fixed", fixed_axis), ("moving", moving_axis)):
                if axis is not None:
                    exception = ", unless the patient has situs inversus" if axis == 0 else ""
                    yield f"The {side} scan seems mirrored, {MIRROR_DIRECTIONS[axis]}{exception}. {ORIENTATION_HINT}"

    def _check_overlap(self, registration: Registration, overlap: float, mean_dice: float) -> Iterator[str]:
        """Yield at most one failure if the scans have too little anatomy in common."""
        preprocessed = registration.preprocessed
        is_guided = preprocessed.guiding_label_count > 0
        if not is_guided and preprocessed.unpaired_count > len(preprocessed.mask_names):
            yield f"The scans overlap too little: they have only the {' and '.join(preprocessed.mask_names)} in common."
        elif not is_guided and overlap < self.min_overlap:
            yield (
                f"The scans overlap too little: one contains only {overlap:.0%} of the other's organ volume, below "
                f"the limit of {self.min_overlap:.0%}."
            )
        elif registration.is_deformable and mean_dice < self.min_mean_dice:
            yield (
                f"The organs do not show the same anatomy: the mean Dice of their masks is {mean_dice:.2f}, below the "
                f"limit of {self.min_mean_dice:g}."
            )

    def _check_volume_ratios(self, registration: Registration, fixed_masks: Tensor, grid: Grid) -> Iterator[str]:
        """Yield a warning if the mean Jacobian determinant in one of the boolean `fixed_masks` is implausible."""
        jacobian = registration.transform.coarse_forward.resample_to(grid).compute_jacobian().data[0, 0]
        outliers = []
        for name, mask in zip(registration.preprocessed.mask_names, fixed_masks[0], strict=True):
            ratio = float(jacobian[mask].mean())
            if max(ratio, 1 / max(ratio, 1e-3)) > self.max_volume_ratio:
                outliers.append(f"{name} ({ratio:.2g})")
        if outliers:
            yield (
                f"The registration changed the volume of these masks by a factor beyond {self.max_volume_ratio:g}: "
                f"{format_list(outliers, MAX_LISTED_MASKS)}. Try another atlas."
            )

    def __call__(self, registration: Registration) -> Verdict:
        """Check the orientation, overlap, Dice and volume change of the masks of `registration`."""
        preprocessed = registration.preprocessed
        level = preprocessed.masks.create_level(preprocessed.masks.fixed.grid, REGION_SPACING_MM)
        fixed, warped = level.warp_masks(registration.transform.coarse_forward)
        dice = compute_mask_dice(fixed, warped, list(preprocessed.mask_names))
        mean_dice = dice.mean or 0.0
        overlap = _compute_overlap_ratio(preprocessed, Volume(fixed, level.grid).volume_ml)
        failures = [
            *self._check_orientation(registration, mean_dice),
            *self._check_overlap(registration, overlap, mean_dice),
        ]

        warnings = []
        if preprocessed.unpaired_count and not preprocessed.guiding_label_count:
            warnings.append("An organ was found in only one scan, so it was not registered.")
        low_dice = [
            f"{name} ({value or 0:.2f})" for name, value in dice.per_label.items() if (value or 0) < self.min_organ_dice
        ]
        if low_dice:
            warnings.append(
                f"These masks matched poorly, with a Dice below {self.min_organ_dice:g}: "
                f"{format_list(low_dice, MAX_LISTED_MASKS)}. Review the propagated labels there."
            )
        warnings += self._check_volume_ratios(registration, fixed, level.grid)
        is_unmatched = compute_box_mean((fixed != warped).float()) > MIN_UNMATCHED_NEIGHBOR_RATIO
        unmatched = find_regions(Volume(is_unmatched.any(1, keepdim=True), level.grid))
        if unmatched.records:
            regions = format_list([describe_region(region, level.grid.center_lps) for region in unmatched.records])
            warnings.append(f"The organs still differ in {regions}. Review the propagated labels there.")
        metrics = {"overlap": overlap, "dice": mean_dice}
        return Verdict.from_registration(registration, failures, warnings, metrics, unmatched)


@dataclass(frozen=True)
class AbdomenCheck:
    """Runs the quality check of the patient mode, and checks that each scan's masks lie on its image edges.

    Attributes:
        inter_patient_check: The check of an inter-patient registration.
        intra_patient_check: The check of an intra-patient registration.
        weights: The checkpoint whose window and spacing the edges are measured in.
        min_edge_ratio: The lowest accepted `compute_edge_ratios` of all masks of a scan together.
        min_organ_edge_ratio: The lowest accepted ratio of a single segmented organ.
    """

    inter_patient_check: QualityCheck
    intra_patient_check: QualityCheck
    weights: Checkpoint
    min_edge_ratio: float = 1.2
    min_organ_edge_ratio: float = 1.1

    def _check_label_edges(
        self, verdict: Verdict, side: str, image: Volume, label_masks: Volume, is_guiding: bool
    ) -> Verdict:
        """Add the edge check of the user's labels, which can only fail if they guided the registration."""
        _, ratio = compute_edge_ratios(image, label_masks.to(image.data.device))
        if ratio is None:
            return verdict
        verdict = replace(verdict, metrics=verdict.metrics | {f"{side}_labels_fit": ratio})
        if ratio >= self.min_edge_ratio:
            return verdict
        problem = (
            f"The {side} label map does not fit its scan's edges (edge ratio {ratio:.2f}, below "
            f"{self.min_edge_ratio:g}). Check that it is not another scan's."
        )
        if is_guiding:
            failure = f"{problem} If its labels are not anatomical, give --use_labels False."
            return replace(verdict, failures=[failure, *verdict.failures])
        return replace(verdict, warnings=[problem, *verdict.warnings])

    def _check_organ_edges(
        self, verdict: Verdict, side: str, image: Volume, masks: Volume, preprocessed: PreprocessedCase
    ) -> Verdict:
        """Add the edge check of the segmented organs, which can only fail if no label guided the registration."""
        label_count = preprocessed.guiding_label_count
        organ_ratios, ratio = compute_edge_ratios(image, masks.with_data(masks.data[:, label_count:]))
        if ratio is not None:
            verdict = replace(verdict, metrics=verdict.metrics | {f"{side}_organs_fit": ratio})
            if ratio < self.min_edge_ratio and not label_count:
                failure = (
                    f"The organs segmented in the {side} scan lie on no edge (edge ratio {ratio:.2f}, below "
                    f"{self.min_edge_ratio:g}). Check that it is an abdominal CT."
                )
                return replace(verdict, failures=[*verdict.failures, failure])
        names = [
            name
            for name, organ_ratio in zip(preprocessed.mask_names[label_count:], organ_ratios, strict=True)
            if organ_ratio and organ_ratio < self.min_organ_edge_ratio
        ]
        if not names:
            return verdict
        warning = (
            f"In the {side} scan, these organs may be segmented incorrectly (edge ratio below "
            f"{self.min_organ_edge_ratio:g}): {format_list(names, MAX_LISTED_MASKS)}. Review them."
        )
        return replace(verdict, warnings=[*verdict.warnings, warning])

    def __call__(self, registration: Registration) -> Verdict:
        """Return the verdict on `registration`."""
        case, preprocessed = registration.case, registration.preprocessed
        label_count = preprocessed.guiding_label_count
        check = self.intra_patient_check if preprocessed.patient_mode is PatientMode.INTRA else self.inter_patient_check
        verdict = check(registration)
        fixed_masks, moving_masks = _compute_coarse_masks(registration)
        for side, scan, masks in (("fixed", case.fixed, fixed_masks), ("moving", case.moving, moving_masks)):
            if not is_ct(scan.image):
                continue
            image = get_windowed_image(scan, self.weights)
            if scan.labels is not None:
                if label_count:
                    label_masks = masks.with_data(masks.data[:, :label_count])
                else:
                    union = scan.labels.with_data((scan.labels.data > 0).float())
                    label_masks = union.resample_to(union.grid.to_canonical_isotropic(REGION_SPACING_MM))
                verdict = self._check_label_edges(verdict, side, image, label_masks, is_guiding=label_count > 0)
            if preprocessed.patient_mode is PatientMode.INTER and label_count < len(preprocessed.mask_names):
                verdict = self._check_organ_edges(verdict, side, image, masks, preprocessed)
        return verdict
