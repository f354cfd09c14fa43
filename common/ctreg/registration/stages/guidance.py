"""Landmark- and contour-guided correction of a field."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from scipy.spatial.distance import cdist
from torch import Tensor

from ctreg.geometry.field import Field
from ctreg.geometry.grid import Grid
from ctreg.geometry.volume import Volume
from ctreg.ops.affine import transform_points
from ctreg.ops.filters import get_device_constant
from ctreg.registration.constraints import DisplacementPrior, PairContext
from ctreg.registration.pair import LINEAR_FIELD_SPACING_MM, ImagePair, append_fov
from ctreg.registration.steps import Stage, Step, StepKind

SPACING_MM = 2.0
MIN_SIGMA_MM = 8.0
SIGMA_PER_RESIDUAL = 2.0
"""A landmark is corrected by a Gaussian twice as wide as its residual, which cannot fold the field."""

SIGMA_RATIO = 1.25
"""Landmarks whose Gaussians differ in width by less than this factor are corrected together."""

RIDGE_WEIGHT = 0.02
"""Regularizes the interpolation, so that contradictory landmarks are averaged and do not tear the field."""

LANDMARK_ITERATIONS = 4
CONTOUR_MARGIN_MM = 48
CONTOUR_PRIOR_WEIGHT = 1e-4
"""A weak prior on the uncorrected field, so that a contour's correction decays with the distance from it."""


def _add_gaussians(field: Field, centers: np.ndarray, offsets: np.ndarray, sigma: float) -> Field:
    """Add Gaussians of width `sigma` that displace `centers` (N, 3) by `offsets` (N, 3). All are in voxels."""
    kernel = np.exp(-cdist(centers, centers, "sqeuclidean") / (2 * sigma**2))
    solution = np.linalg.solve(kernel + RIDGE_WEIGHT * np.eye(len(centers)), offsets)
    amplitudes = get_device_constant(solution.T, field.deformation)

    def compute_profiles(axis: int) -> Tensor:
        distances = np.arange(field.grid.shape[axis])[:, None] - centers[:, axis]
        return get_device_constant(np.exp(-((distances / sigma) ** 2) / 2).round(6), amplitudes)

    profiles_x, profiles_y, profiles_z = (compute_profiles(axis) for axis in range(3))
    slices = [(row * profiles_y) @ (amplitudes[:, None] * profiles_z).mT for row in profiles_x]
    return field.with_deformation(field.deformation + torch.stack(slices, dim=1))


def fit_landmarks(
    field: Field, fixed_points_lps: np.ndarray, moving_points_lps: np.ndarray, min_sigma_mm: float = MIN_SIGMA_MM
) -> Field:
    """Add Gaussians to a field so that it maps each fixed landmark to its moving counterpart.

    The width of each Gaussian follows from its landmark's residual. The widest are added first, and the landmarks
    corrected so far are constrained to stay while narrower ones follow.

    Args:
        field: the map from fixed to moving points, on an isotropic grid.
        fixed_points_lps: (N, 3) in mm.
        moving_points_lps: (N, 3) in mm, in the same order.
        min_sigma_mm: the standard deviation of the narrowest Gaussian.
    """
    min_sigma = min_sigma_mm / field.grid.spacing_mm[0]
    centers = transform_points(field.grid.lps_to_index, fixed_points_lps)
    moving_lps_to_voxels = np.linalg.inv(field.linear @ field.grid.index_to_lps)[:3, :3]
    is_constrained = np.zeros(len(centers), bool)
    for _ in range(LANDMARK_ITERATIONS):
        sigma_limit = np.inf
        while sigma_limit >= min_sigma:
            residuals = (moving_points_lps - field.map_points(fixed_points_lps)) @ moving_lps_to_voxels.T
            sigmas = np.maximum(min_sigma, SIGMA_PER_RESIDUAL * np.linalg.norm(residuals, axis=1))
            # A residual that a wider Gaussian left is a contradiction, and a narrower one would fold the field.
            is_pending = (sigmas <= sigma_limit) | ~is_constrained
            if not is_pending.any():
                break
            sigma = sigmas[is_pending].max()
            sigma_limit = sigma / SIGMA_RATIO
            is_active = is_pending & (sigmas > sigma_limit)
            is_constrained |= is_active
            offsets = residuals * is_active[:, None]
            field = _add_gaussians(field, centers[is_constrained], offsets[is_constrained], sigma)
    return field


def _compute_centroid_lps(mask: Volume) -> np.ndarray:
    indices = mask.data[0, 0].nonzero()
    weights = mask.data[0, 0, *indices.T].cpu().numpy()
    return transform_points(mask.grid.index_to_lps, np.average(indices.cpu().numpy(), axis=0, weights=weights))


def _align_centroids(field: Field, contours: Sequence[tuple[Volume, Volume]]) -> Field:
    """Align the centroids of masks that barely overlap, if their similar volumes show that neither is truncated."""
    for fixed_mask, moving_mask in contours:
        fixed_lps, moving_lps = _compute_centroid_lps(fixed_mask)[None], _compute_centroid_lps(moving_mask)[None]
        smaller_ml, larger_ml = sorted((fixed_mask.volume_ml, moving_mask.volume_ml))
        radius_mm = np.cbrt(1000 * smaller_ml * 3 / (4 * np.pi))
        if larger_ml < 2 * smaller_ml and np.linalg.norm(field.map_points(fixed_lps) - moving_lps) > radius_mm / 2:
            field = fit_landmarks(field, fixed_lps, moving_lps, radius_mm)
    return field


def _create_mask_pair(pair: ImagePair, field: Field, grid: Grid) -> ImagePair:
    """Pair the fixed contour masks with the moving ones warped by `field`, on `grid` and within their scans' FOVs."""
    contours, scans = pair.context.user_constraints.contours, pair.unmasked or pair
    field_on_grid = field.resample_to(grid)
    fixed_masks = [mask.resample_to(grid, padding="zeros").data for mask, _ in contours]
    warped_masks = [field_on_grid.warp_volume(mask, padding="zeros").data for _, mask in contours]
    fixed_fov = scans.fixed.resample_to(grid, padding="zeros").data[:, -1:]
    warped_fov = field_on_grid.warp_volume(scans.moving, padding="zeros").data[:, -1:]
    identity = Field.from_linear(np.eye(4), grid.to_canonical_isotropic(LINEAR_FIELD_SPACING_MM), field.deformation)
    prior_weight = Volume(torch.full_like(identity.deformation[:, :1], CONTOUR_PRIOR_WEIGHT), identity.grid)
    return ImagePair(
        Volume(append_fov(torch.cat(fixed_masks, dim=1), fixed_fov), grid),
        Volume(append_fov(torch.cat(warped_masks, dim=1), warped_fov), grid),
        # The refinement reads its displacement prior from `bone_prior`.
        context=PairContext(bone_prior=DisplacementPrior(identity, prior_weight)),
    )


@dataclass(frozen=True)
class GuidanceStage:
    """Makes the field satisfy the user's contour pairs, and then the user's landmark pairs.

    Attributes:
        contour_stage: registers the contours' masks, which start roughly aligned.
    """

    contour_stage: Stage

    def _fit_contours(self, pair: ImagePair, field: Field) -> Field:
        contours = pair.context.user_constraints.contours
        field = _align_centroids(field, contours)
        corners_lps = np.concatenate([mask.grid.pad(CONTOUR_MARGIN_MM).corners_lps for mask, _ in contours])
        grid = field.grid.crop_to_points(corners_lps).to_canonical_isotropic(SPACING_MM)
        masks = _create_mask_pair(pair, field, grid)
        *_, step = self.contour_stage(masks, masks.create_identity_field())
        correction_grid = step.field.grid.to_canonical_isotropic(field.grid.spacing_mm[0])
        correction = Volume(step.field.resample_to(correction_grid).deformation, step.field.grid)
        return field.precompose(correction.resample_to(field.grid, padding="zeros").data)

    def __call__(self, pair: ImagePair, field: Field) -> Iterator[Step]:
        """Yield the corrected `field`; nothing if `pair` has neither contour nor landmark constraints."""
        constraints = pair.context.user_constraints
        if not constraints.contours and constraints.points is None:
            return
        field = field.resample_to(field.grid.to_canonical_isotropic(2 * SPACING_MM))
        if constraints.contours:
            field = self._fit_contours(pair, field)
        if constraints.points is not None:
            field = fit_landmarks(field, *constraints.points)
        yield Step(field, StepKind.DEFORMABLE)
