"""The stage that excludes suspected anatomical change from the registration."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from scipy import ndimage
from torch import Tensor

from ctreg.geometry.field import Field
from ctreg.geometry.volume import Volume
from ctreg.ops.filters import compute_box_max, gaussian_blur, upsample
from ctreg.registration.change_detection import CORE_SPACING_MM, MIN_CHANGE_ML, detect_change_cores
from ctreg.registration.pair import ImagePair, PyramidLevel
from ctreg.registration.similarity import standardize_locally
from ctreg.registration.steps import Stage, Step, StepKind

SUSPICIOUS_VOLUME_FACTOR = 1.8
"""A field that changes a volume by this factor, where the scans differed before deformation, may hide a change."""
MAX_SUSPECT_GROWTH_MM = 20
TRIAL_MASK_MARGIN_MM = 8
INPAINTING_SIGMAS_MM = (12, 36)

MAX_CORRELATION_LOSS = 0.03
"""Excluding a lesion lowered the adjacent tissue's correlation by at most 0.01, and a diaphragm by 0.04 to 0.25."""
CHANGE_BLEND_SIGMA_MM = 24
MOTION_BLEND_SIGMA_MM = 8


def _dilate_mask(mask: Tensor, margin_mm: float) -> Tensor:
    return compute_box_max(mask, 2 * round(margin_mm / CORE_SPACING_MM) + 1).float()


def _feather_mask(mask: Tensor, sigma_mm: float) -> Tensor:
    """Compute a weight that is 1 in and near `mask`, and decays as a Gaussian."""
    return (4 * gaussian_blur(mask.float(), sigma_mm / CORE_SPACING_MM)).clamp_(max=1)


def _inpaint_field(field: Field, mask: Volume) -> Field:
    """Interpolate the deformation smoothly across `mask` and its border, by normalized convolution."""
    blurred_mask = mask.with_data((2 * gaussian_blur(mask.data, 2.5)).clamp(max=1))
    weight = 1 - blurred_mask.resample_to(field.grid).data
    weighted = torch.cat([field.deformation * weight, weight], dim=1)
    narrow, wide = (gaussian_blur(weighted, sigma_mm / field.grid.spacing_mm[0]) for sigma_mm in INPAINTING_SIGMAS_MM)
    sums = narrow + 0.01 * wide
    return field.with_deformation((sums[:, :3] / sums[:, 3:].clamp(min=1e-6)).lerp(field.deformation, weight))


def _select_moved_components(
    level: PyramidLevel, initial_field: Field, trial_field: Field, is_masked: Tensor, is_different: Tensor
) -> Tensor:
    """Select the components of `is_masked` that moved and did not change.

    In those, the tissue outside `is_different` correlates better under `initial_field` than under `trial_field`.
    """
    initial_warped, initial_weight = level.warp_moving(initial_field)
    trial_warped, trial_weight = level.warp_moving(trial_field)
    weight = initial_weight * trial_weight * ~compute_box_max(is_different, 3)
    _, _, initial_correlation = standardize_locally(level.fixed, initial_warped, weight)
    _, _, trial_correlation = standardize_locally(level.fixed, trial_warped, weight)
    excess_loss = (upsample(initial_correlation - trial_correlation) - MAX_CORRELATION_LOSS) * weight
    components, _ = ndimage.label(is_masked[0, 0].cpu().numpy())
    has_moved = np.bincount(components.ravel(), excess_loss.cpu().numpy().ravel()) > 0
    return is_masked & torch.from_numpy(has_moved[components]).to(is_masked.device)


@dataclass(frozen=True)
class AnatomicalChangeStage:
    """Decides from the surrounding tissue whether a difference is motion or anatomical change.

    Tissue that still differs, or that the field compressed or expanded to fit, is masked and the pair is registered
    again. The new field is accepted there unless the adjacent tissue correlates worse. What still differs becomes the
    step's exclusion mask. That mask is only a suspicion: `Registration.changed_tissue` is what is reported.

    Attributes:
        masked_stage: registers the pair while the suspected tissue is masked.
        exclusion_margin_mm: the dilation of the exclusion mask. It must cover the false edge around a change, and
            every further millimeter discards vessels that still locate the tissue.
    """

    masked_stage: Stage
    exclusion_margin_mm: float = 8.0

    def __call__(self, pair: ImagePair, field: Field) -> Iterator[Step]:
        """Yield the corrected `field` and the exclusion mask of `pair`; nothing if no change is suspected."""
        level = pair.create_level(pair.fixed.grid.crop_to_points(field.grid.corners_lps), CORE_SPACING_MM)
        bone_field = pair.context.bone_prior.field if pair.context.bone_prior else field.get_linear_field()
        differs_before_deformation = detect_change_cores(pair, level, bone_field)
        differs_after_deformation = detect_change_cores(pair, level, field)
        determinant = field.resample_to(level.grid).compute_jacobian().data
        is_strained = (determinant > SUSPICIOUS_VOLUME_FACTOR) | (determinant < 1 / SUSPICIOUS_VOLUME_FACTOR)
        is_strained &= pair.context.sliding_lungs is None  # A deep breath changes volumes that much.
        is_suspect = differs_after_deformation | (differs_before_deformation & is_strained)
        if is_suspect.sum() * CORE_SPACING_MM**3 < 1000 * MIN_CHANGE_ML:
            return
        for _ in range(round(MAX_SUSPECT_GROWTH_MM / CORE_SPACING_MM)):
            is_suspect |= compute_box_max(is_suspect, 3) & differs_before_deformation

        trial_mask = Volume(_dilate_mask(is_suspect, TRIAL_MASK_MARGIN_MM), level.grid)
        *_, trial = self.masked_stage(pair.with_context(exclusion_mask=trial_mask), _inpaint_field(field, trial_mask))
        is_masked = trial_mask.data > 0
        differs_after_trial = detect_change_cores(pair, level, trial.field) & is_masked
        has_moved = _select_moved_components(
            level, field, trial.field, is_masked, differs_after_trial | differs_after_deformation
        )

        change_weight = _feather_mask(is_masked & ~has_moved, CHANGE_BLEND_SIGMA_MM)
        trial_weight = trial_mask.with_data(change_weight * (1 - _feather_mask(has_moved, MOTION_BLEND_SIGMA_MM)))
        deformation = field.deformation.lerp(
            trial.field.resample_to(field.grid).deformation, trial_weight.resample_to(field.grid).data
        )
        is_excluded = differs_after_trial & (differs_after_deformation | ~has_moved)
        exclusion_mask = trial_mask.with_data(_dilate_mask(is_excluded, self.exclusion_margin_mm))
        yield Step(field.with_deformation(deformation), StepKind.DEFORMABLE, exclusion_mask=exclusion_mask)
