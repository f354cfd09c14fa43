"""Rigid registration from any initial position: an FFT search over all translations, then Gauss-Newton."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from scipy.fft import next_fast_len
from scipy.spatial.transform import Rotation
from torch import Tensor
from torch.nn import functional

from ctreg.geometry.field import Field
from ctreg.geometry.grid import Grid
from ctreg.geometry.rigidity import compute_twist_jacobian, create_skew_matrices
from ctreg.geometry.volume import Volume
from ctreg.ops.affine import create_affine, transform_points
from ctreg.ops.filters import downsample, gaussian_blur, get_device_constant
from ctreg.ops.sampling import create_centered_indices
from ctreg.registration.pair import LINEAR_FIELD_SPACING_MM, ImagePair, split_fov
from ctreg.registration.similarity import NOISE_LEVEL, compute_normal_equations, standardize_locally
from ctreg.registration.steps import Step, StepKind

OVER_RELAXATION = 1.5
"""Noise in the gradients makes each Gauss-Newton step too short."""

MASKED_LEVELS = ((6.0, 6), (4.0, 6))
"""(spacing in mm, iterations) of the additional optimization within the pair's masks."""

MAX_INITIAL_ERROR_MM = 60.0
"""The largest error of an initial transform, such as a couch match, that the search corrects."""
PEAKS_PER_CANDIDATE = 4
"""The number of correlation peaks per candidate that are examined for one within that distance."""

MIN_OVERLAP_RATIO = 0.3
"""The score's normalization treats a smaller overlap as this ratio of the largest possible one."""


def _compute_local_contrast(image: Tensor, fov: Tensor) -> Tensor:
    """Compute two channels: the normalized high-pass image, and 1. Both are weighted by the squared `fov`.

    Faint edges count like strong ones, so that they outweigh a truncation artifact.
    """

    def compute_local_mean(values: Tensor) -> Tensor:
        return gaussian_blur(values * fov, 1.0) / gaussian_blur(fov, 1.0).clamp(min=1e-3)

    high_pass = image - compute_local_mean(image)
    contrast = high_pass / (compute_local_mean(high_pass * high_pass) + (NOISE_LEVEL / 2) ** 2).sqrt()
    return fov * fov * torch.cat([contrast, torch.ones_like(fov)], dim=1)


def _compute_significance(correlation: Tensor, overlap: Tensor) -> Tensor:
    """Divide correlation sums by the square root of their overlap, with which a chance correlation grows.

    The plain sum would prefer a wrong alignment with a larger overlap.
    """
    return correlation / overlap.maximum(MIN_OVERLAP_RATIO * overlap.max()).clamp(min=1).sqrt()


def _search_translations(fixed: Volume, moving: Volume, count: int, max_shift_mm: float = np.inf) -> list[np.ndarray]:
    """Return up to `count` 4×4 translations within `max_shift_mm`, at the highest peaks of the cross-correlation."""
    axes = fixed.grid.steps_mm / fixed.grid.spacing_mm
    spacing_mm = fixed.grid.spacing_mm[0]
    shape = np.ceil(np.ptp(moving.grid.corners_lps @ axes, axis=0) / spacing_mm - 1e-3)
    grid = Grid.from_center(shape, spacing_mm, moving.grid.center_lps, axes)
    fixed_contrast = _compute_local_contrast(*split_fov(fixed.data))[0]
    moving_contrast = _compute_local_contrast(*split_fov(moving.resample_to(grid, padding="zeros").data))[0]
    fixed_shape, moving_shape = fixed_contrast.shape[1:], moving_contrast.shape[1:]
    fft_shape = [
        next_fast_len(fixed_size + moving_size - 1, real=True)
        for fixed_size, moving_size in zip(fixed_shape, moving_shape, strict=True)
    ]
    spectrum = torch.fft.rfftn(fixed_contrast.flip(1, 2, 3), fft_shape) * torch.fft.rfftn(moving_contrast, fft_shape)
    correlation, overlap = torch.fft.irfftn(spectrum, fft_shape)
    scores = _compute_significance(correlation, overlap)
    is_peak = scores == functional.max_pool3d(scores[None], 3, stride=1, padding=1)[0]
    peak_indices = (scores * is_peak).flatten().topk(count * PEAKS_PER_CANDIDATE).indices.cpu().numpy()
    offsets = np.transpose(np.unravel_index(peak_indices, fft_shape)) - (np.array(fixed_shape) - 1)
    shifts_mm = transform_points(grid.index_to_lps, offsets) - fixed.grid.index_to_lps[:3, 3]
    return [create_affine(shift=shift) for shift in shifts_mm if np.linalg.norm(shift) <= max_shift_mm][:count]


def _optimize_level(pair: ImagePair, candidates: list[np.ndarray], spacing_mm: float, iterations: int) -> np.ndarray:
    """Optimize the rigid 4×4 `candidates` as one batch, and return the one with the most significant correlation."""
    level = pair.create_level(pair.fixed.grid, spacing_mm)
    # The transforms stay on the device, in voxels from the level's center, so that the loop never synchronizes.
    centered_to_lps = create_affine(level.grid.steps_mm, level.grid.center_lps)
    lps_to_centered = np.linalg.inv(centered_to_lps)
    matrices = get_device_constant([lps_to_centered @ matrix @ centered_to_lps for matrix in candidates], level.fixed)
    rotation, translation = matrices[:, :3, :3], matrices[:, :3, 3:]
    identity = torch.eye(3, device=matrices.device)
    voxel_positions = create_centered_indices(level.fixed)
    block_positions = downsample(voxel_positions).flatten(1).T
    # (3, blocks, 6): the displacement of each block under three translations and three infinitesimal rotations.
    jacobian = compute_twist_jacobian(block_positions).transpose(0, 1).contiguous()
    for _ in range(iterations):
        deformation = ((rotation - identity) @ voxel_positions.flatten(1) + translation).unflatten(2, level.grid.shape)
        warped, weight = level.warp_moving(Field(deformation, level.grid, np.eye(4)))
        standardized_fixed, standardized_warped, _ = standardize_locally(level.fixed, warped, weight)
        equations = compute_normal_equations(standardized_fixed, standardized_warped, weight, robust_scale=1.0)
        block_hessians = torch.stack(equations.get_hessian_columns(), dim=1).flatten(3)
        hessian_jacobian = (block_hessians[..., None] * jacobian[:, None]).sum(1)
        both_sides = torch.cat([hessian_jacobian, equations.negative_gradient.flatten(2)[..., None]], dim=3)
        augmented_matrix = jacobian.flatten(0, 1).T @ both_sides.flatten(1, 2)
        normal_matrix = augmented_matrix[..., :6] + 1e-3 * torch.eye(6, device=matrices.device)
        twist = OVER_RELAXATION * torch.linalg.solve_ex(normal_matrix, augmented_matrix[..., 6:]).result
        skew = create_skew_matrices(twist[:, 3:, 0] / 2)
        cayley_rotation = identity + 2 * (skew + skew @ skew) / (1 + skew.square().sum((1, 2), keepdim=True) / 2)
        rotation, translation = rotation @ cayley_rotation, translation + rotation @ twist[:, :3]
    best_index = 0
    if len(candidates) > 1:
        fixed_contrast = _compute_local_contrast(level.fixed.expand_as(warped), weight)
        correlation, overlap = (fixed_contrast * _compute_local_contrast(warped, weight)).sum((2, 3, 4)).T
        best_index = int(_compute_significance(correlation, overlap).argmax())
    best = torch.cat([rotation, translation], dim=2).double().cpu().numpy()[best_index]
    orthonormal_rotation = Rotation.from_matrix(best[:, :3]).as_matrix()
    return centered_to_lps @ create_affine(orthonormal_rotation, best[:, 3]) @ lps_to_centered


def _optimize_pyramid(pair: ImagePair, candidates: list[np.ndarray], levels: Sequence[tuple[float, int]]) -> np.ndarray:
    """Optimize all `candidates` on the first level and the best one on the others, on the smaller scan's grid."""
    is_moving_smaller = pair.moving.grid.extent_mm.prod() < pair.fixed.grid.extent_mm.prod()
    if is_moving_smaller:
        candidates = [np.linalg.inv(matrix) for matrix in candidates]
    for spacing_mm, iterations in levels:
        scans = pair.get_pyramid_level(spacing_mm)
        if is_moving_smaller:
            scans = scans.swap_sides()
        candidates = [_optimize_level(scans, candidates, spacing_mm, iterations)]
    return np.linalg.inv(candidates[0]) if is_moving_smaller else candidates[0]


@dataclass(frozen=True)
class RigidStage:
    """Registers rigidly, independently of the headers' origins, or near the pair's initial transform if it has one.

    Attributes:
        search_spacing_mm: the image spacing of the translation search.
        candidates: the number of translations that are optimized on the first level. The best one continues.
        levels: (spacing in mm, iterations) of each level.
    """

    search_spacing_mm: float = 8.0
    candidates: int = 4
    levels: Sequence[tuple[float, int]] = ((8.0, 6), (6.0, 4))

    def _search_candidates(self, coarse: ImagePair, initial_transform: np.ndarray | None) -> list[np.ndarray]:
        if initial_transform is None:
            return _search_translations(coarse.fixed, coarse.moving, self.candidates)
        aligned = Volume(coarse.moving.data, coarse.moving.grid.apply_affine(np.linalg.inv(initial_transform)))
        translations = _search_translations(coarse.fixed, aligned, 2, MAX_INITIAL_ERROR_MM)
        return [initial_transform, *(initial_transform @ translation for translation in translations)]

    def __call__(self, pair: ImagePair, field: Field) -> Iterator[Step]:
        """Yield the rigid registration of `pair`, on a grid over the scans' overlap. `field` only gives the device."""
        unmasked = pair.unmasked or pair  # The search ignores masks, since a small region has many false optima.
        candidates = self._search_candidates(unmasked.get_pyramid_level(self.search_spacing_mm), pair.initial_transform)
        linear = _optimize_pyramid(unmasked, candidates, self.levels)
        if pair.unmasked is not None:
            linear = _optimize_pyramid(pair, [linear], MASKED_LEVELS)
        moving_corners_lps = transform_points(np.linalg.inv(linear), pair.moving.grid.corners_lps)
        overlap = pair.fixed.grid.crop_to_points(moving_corners_lps, margin_mm=8)
        grid = overlap.to_canonical_isotropic(LINEAR_FIELD_SPACING_MM)
        yield Step(Field.from_linear(linear, grid, field.deformation), StepKind.LINEAR)
