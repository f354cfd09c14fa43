"""Registration of the lungs apart from the chest wall, along which they slide in a deep breath."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ctreg.data.scan import Scan
from ctreg.geometry.field import Field
from ctreg.geometry.volume import Volume
from ctreg.ops.filters import compute_box_max, downsample, gaussian_blur
from ctreg.ops.vectors import compute_norms
from ctreg.registration.constraints import DisplacementPrior
from ctreg.registration.pair import ImagePair, append_fov, split_fov
from ctreg.registration.pipeline import run_stages
from ctreg.registration.preprocessing.scans import to_hu_volume
from ctreg.registration.similarity import standardize_locally
from ctreg.registration.stages.refinement import RefinementStage
from ctreg.registration.steps import Stage, Step, StepKind
from ctreg.tissue import MAX_LUNG_STRUCTURE_HU
from ctreg.transforms.hounsfield import compute_hu_and_fov
from ctreg.transforms.intensity import apply_window
from ctreg.transforms.masks import segment_body_and_lungs

SPACING_MM = 4.0
CROP_MARGIN_MM = 10
PLEURA_SIGMA_VOXELS = 0.8
MIN_PLEURA_WEIGHT = 0.3
"""The blurred mask is cut at this value, about 2 mm outside the lung, so that the pleural surface is still matched."""

MIN_LUNG_ML = 500
"""Less than this in the common FOV is an apex, a base, or gas in the bowel."""
MIN_MATCHED_CORRELATION = 0.4
MAX_UNMATCHED_RATIO = 0.03
"""The lungs are already registered if less than this ratio of them is below `MIN_MATCHED_CORRELATION`."""

INITIAL_SIGMA_MM = 16.0
"""The lungs start from a field that is smoothed this much, which removes the kinks where ribs held them back."""
TRANSITION_SIGMA_MM = 16.0
"""The sliding motion decays over this distance outside the lungs, since a discontinuous field would fold."""
LUNG_PRIOR_WEIGHT = 0.3
"""Holds the registered lungs in place while the body around them is registered."""


def _erode_mask(mask: Tensor) -> Tensor:
    return ~compute_box_max(~mask, 3)


def get_fixed_lungs(pair: ImagePair) -> Volume:
    """Return the fixed scan's lungs with their vessels, as a float mask at `SPACING_MM`. That scan caches it."""

    def segment_lungs() -> Volume:
        assert pair.window_hu is not None
        fixed = (pair.unmasked or pair).get_pyramid_level(SPACING_MM).fixed
        _, lungs = segment_body_and_lungs(to_hu_volume(fixed, pair.window_hu), fixed.data[:, -1:] > 0.5)
        return fixed.with_data(_erode_mask(compute_box_max(lungs, 3)).float())

    sources, cache_key = pair.context.source_scans, ("lungs", pair.fixed.grid.shape, pair.fixed.data.device)
    return sources[0].get_cached(cache_key, segment_lungs) if sources else segment_lungs()


def _create_lung_pair(pair: ImagePair, lungs: Volume) -> ImagePair:
    """Restrict the fixed FOV to the lungs, and clamp both scans so that the ribs vanish into the chest wall."""
    assert pair.window_hu is not None
    max_intensity = apply_window(lungs.data.new_tensor(MAX_LUNG_STRUCTURE_HU), *pair.window_hu)

    def clamp_scan(scan: Volume, mask: Tensor | float) -> Volume:
        image, fov = split_fov(scan.data)
        return scan.with_data(append_fov(image.minimum(max_intensity), fov * mask))

    blurred = lungs.with_data(gaussian_blur(lungs.data, PLEURA_SIGMA_VOXELS)).resample_to(pair.fixed.grid)
    fixed, moving = clamp_scan(pair.fixed, blurred.data > MIN_PLEURA_WEIGHT), clamp_scan(pair.moving, 1)
    return replace(pair, fixed=fixed, moving=moving, context=replace(pair.context, bone_prior=None))


def _crop_to_lungs(field: Field, lungs: Volume) -> Field:
    return field.resample_to(field.grid.crop_to_points(lungs.compute_bounding_box().corners_lps, CROP_MARGIN_MM))


def _merge_lung_field(field: Field, lung_field: Field, lungs: Volume) -> Field:
    """Replace `field` by `lung_field` in `lungs`, and let their difference decay smoothly around them."""
    field = field.resample_to(field.grid.to_canonical_isotropic(min(SPACING_MM, field.grid.spacing_mm[0])))
    mask, spacing_mm = lungs.resample_to(field.grid, padding="zeros").data, field.grid.spacing_mm[0]
    difference = lung_field.resample_to(field.grid).deformation - field.deformation
    sums = gaussian_blur(torch.cat([difference * mask, mask], dim=1), TRANSITION_SIGMA_MM / spacing_mm)
    extrapolated = sums[:, :3] / (sums[:, 3:] + 0.05)
    weight = (2 * gaussian_blur(mask, SPACING_MM / spacing_mm)).clamp_(max=1)
    return field.with_deformation(field.deformation + extrapolated.lerp(difference, weight))


@dataclass(frozen=True)
class DeepBreathStage:
    """Registers first the lungs alone and then the body around them, if they moved far and are not yet matched.

    In one field the ribs, whose contrast is stronger, hold the adjacent lung in a wrong local minimum.

    Attributes:
        lung_stages: register the lungs alone.
        body_stages: register the whole pair, without the bone prior: a deep breath moves the ribs by centimeters.
        min_motion_mm: the lungs' median deformation from which a breath is deep.
    """

    lung_stages: Sequence[Stage]
    body_stages: Sequence[Stage]
    min_motion_mm: float

    def _is_unmatched_deep_breath(self, pair: ImagePair, field: Field, lungs: Volume) -> bool:
        level = pair.create_level(field.grid, SPACING_MM)
        warped, weight = level.warp_moving(field)
        is_lung = lungs.resample_to(level.grid, padding="zeros").data > 0.5
        if Volume(is_lung * weight, level.grid).volume_ml < MIN_LUNG_ML:
            return False
        motion_mm = compute_norms(field.resample_to(level.grid).deformation)[is_lung] * SPACING_MM
        if motion_mm.median() < self.min_motion_mm:
            return False
        weight = weight * _erode_mask(is_lung)
        correlation = standardize_locally(level.fixed, warped, weight)[2][downsample(weight) > 0.5]
        return bool((correlation < MIN_MATCHED_CORRELATION).float().mean() > MAX_UNMATCHED_RATIO)

    def __call__(self, pair: ImagePair, field: Field) -> Iterator[Step]:
        """Yield the improved `field` and the lungs of `pair`; nothing without an unmatched deep breath."""
        lungs = get_fixed_lungs(pair)
        if not self._is_unmatched_deep_breath(pair, field, lungs):
            return
        smoothed = field.with_deformation(gaussian_blur(field.deformation, INITIAL_SIGMA_MM / field.grid.spacing_mm))
        _, lung_field = run_stages(self.lung_stages, _create_lung_pair(pair, lungs), _crop_to_lungs(smoothed, lungs))
        field = _merge_lung_field(field, lung_field, lungs)
        prior = DisplacementPrior(field, lungs.with_data(LUNG_PRIOR_WEIGHT * _erode_mask(lungs.data > 0)))
        _, field = run_stages(self.body_stages, pair.with_context(bone_prior=prior), field)
        yield Step(_merge_lung_field(field, lung_field, lungs), StepKind.DEFORMABLE, sliding_lungs=lungs)


def _resample_source_scan(source: Scan, scan: Volume, spacing_mm: float, window_hu: Sequence[float]) -> Volume:
    """Window `source` at `spacing_mm`, with the extent and the FOV of its preprocessed `scan`."""
    hu, _ = compute_hu_and_fov(source.image, spacing_mm)
    hu = hu.crop(hu.grid.crop_to_points(scan.grid.corners_lps))
    fov = scan.with_data(scan.data[:, -1:]).resample_to(hu.grid, padding="zeros").data
    return hu.with_data(append_fov(apply_window(hu.data, *window_hu), fov))


@dataclass(frozen=True)
class LungDetailStage:
    """Refines the lungs of a deep breath alone once more, at the resolution of the scans as they were read.

    Attributes:
        stage: the refinement. Its levels are the finest that it runs at; for coarser scans they are coarsened.
    """

    stage: RefinementStage

    def __call__(self, pair: ImagePair, field: Field) -> Iterator[Step]:
        """Yield `field` with refined lungs; nothing unless `DeepBreathStage` has output the lungs of `pair`."""
        lungs, sources = pair.context.sliding_lungs, pair.context.source_scans
        if lungs is None or sources is None:
            return
        assert pair.window_hu is not None
        levels = [(max(spacing_mm, pair.context.resolution_mm), count) for spacing_mm, count in self.stage.levels]
        spacing_mm, lung_field = min(spacing_mm for spacing_mm, _ in levels), _crop_to_lungs(field, lungs)
        fixed, moving = (
            _resample_source_scan(source, scan, spacing_mm, pair.window_hu)
            for source, scan in zip(sources, (pair.fixed, pair.moving), strict=True)
        )
        fine_pair = _create_lung_pair(replace(pair, fixed=fixed, moving=moving), lungs)
        *_, step = replace(self.stage, levels=levels)(fine_pair, lung_field)
        yield Step(_merge_lung_field(field, step.field, lungs), StepKind.DEFORMABLE)
