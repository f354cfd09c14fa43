"""Dice coefficients, distance statistics and the regularity of a DVF."""

import numpy as np
import torch
from torch import Tensor

from ctreg.geometry.field import Field
from ctreg.geometry.grid import Grid
from ctreg.geometry.jacobian import compute_jacobian_determinant, compute_min_determinant
from ctreg.geometry.volume import Volume
from ctreg.ops.affine import transform_points
from ctreg.results.scores import DiceScores, DistanceStatistics, FieldStatistics
from ctreg.transforms.warping import resample_labels

MIN_LOGGED_JACOBIAN = 0.01
"""Lower determinants, including those of folds, are raised to this before their logarithm is taken."""

LEARN2REG_JACOBIAN_OFFSET = 3


def _compute_dice(intersection_count: Tensor, total_count: Tensor) -> float | None:
    return float(2 * intersection_count / total_count) if total_count > 0 else None


def _compute_binary_dice(first: Tensor, second: Tensor) -> float | None:
    return _compute_dice((first & second).count_nonzero(), first.count_nonzero() + second.count_nonzero())


def _summarize_dice(per_label: dict[str, float | None], union: float | None) -> DiceScores:
    scores = [score for score in per_label.values() if score is not None]
    return DiceScores(union=union, mean=float(np.mean(scores)) if scores else None, per_label=per_label)


def compute_mask_dice(fixed: Tensor, warped: Tensor, names: list[str]) -> DiceScores:
    """Compute the Dice coefficients of multi-channel masks.

    Args:
        fixed: boolean, of shape (1, C, X, Y, Z).
        warped: the same masks of the moving scan, on the same grid.
        names: one for each channel.
    """
    per_label = {
        name: _compute_binary_dice(fixed_mask, warped_mask)
        for name, fixed_mask, warped_mask in zip(names, fixed[0], warped[0], strict=True)
    }
    return _summarize_dice(per_label, _compute_binary_dice(fixed.any(1), warped.any(1)))


def compute_label_dice(fixed: Tensor, warped: Tensor, values: list[int]) -> DiceScores:
    """Compute the Dice coefficients of two label maps.

    Args:
        fixed: integer labels of any shape, with 0 as the background.
        warped: the moving scan's labels, on the same grid.
        values: the labels to score.
    """
    is_foreground = (fixed > 0) | (warped > 0)
    fixed, warped = fixed[is_foreground].long(), warped[is_foreground].long()
    bin_count = max(values, default=0) + 1
    intersection_counts = torch.bincount(fixed[fixed == warped], minlength=bin_count).cpu()
    total_counts = torch.bincount(torch.cat([fixed, warped]), minlength=bin_count).cpu()
    scored_values = torch.tensor(values, dtype=torch.long, device=fixed.device)
    return _summarize_dice(
        {str(value): _compute_dice(intersection_counts[value], total_counts[value]) for value in values},
        _compute_binary_dice(torch.isin(fixed, scored_values), torch.isin(warped, scored_values)),
    )


def compute_distance_statistics(first_lps: np.ndarray, second_lps: np.ndarray) -> DistanceStatistics:
    """Return the `mean`, `p95` and `max` distance between the rows of `first_lps` and `second_lps`, (N, 3) in mm."""
    distances_mm = np.linalg.norm(first_lps - second_lps, axis=1)
    return DistanceStatistics(
        mean=float(distances_mm.mean()), p95=float(np.percentile(distances_mm, 95)), max=float(distances_mm.max())
    )


def compute_field_statistics(field: Field) -> FieldStatistics:
    """Compute the folds and Jacobian determinants of `field` by one-sided differences, a slab at a time.

    `sd_log_jacobian` lacks Learn2Reg's offset.
    """
    extremes = []
    cell_count, positive_count, log_sum, log_square_sum = 0, 0, 0.0, 0.0
    for slab in field.iterate_slabs(overlap=1):
        determinants = compute_min_determinant(slab.deformation).mul_(np.linalg.det(field.linear))
        values = determinants[0].cpu().numpy()
        for cell in np.transpose(np.unravel_index([values.argmin(), values.argmax()], values.shape)):
            extremes.append((float(values[*cell]), transform_points(slab.grid.index_to_lps, cell + 0.5).tolist()))
        cell_count += values.size
        positive_count += int(np.count_nonzero(values > 0))
        logarithms = determinants.clamp_(min=MIN_LOGGED_JACOBIAN).log_()
        log_sum += float(logarithms.sum())
        log_square_sum += float(logarithms.square_().sum())
    (minimum, minimum_lps), (maximum, maximum_lps) = min(extremes), max(extremes)
    log_variance = log_square_sum / cell_count - (log_sum / cell_count) ** 2
    return FieldStatistics(
        folded_voxels=cell_count - positive_count,
        min_jacobian=minimum,
        max_jacobian=maximum,
        min_jacobian_lps=minimum_lps,
        max_jacobian_lps=maximum_lps,
        sd_log_jacobian=float(np.sqrt(max(log_variance, 0))),
    )


def compute_learn2reg_sdlogj(field: Field, moving_grid: Grid, mask: Volume | None) -> float | None:
    """Compute Learn2Reg's SDlogJ: from voxels to voxels, by central differences, without two voxels at each face.

    Args:
        field: the DVF on the fixed scan's grid.
        moving_grid: the moving scan's grid.
        mask: the fixed scan's voxels to include; None for all.

    Returns:
        The standard deviation of log(J + 3), or None if no voxel is included.
    """
    interior = np.s_[..., 2:-2, 2:-2, 2:-2]
    fixed_to_moving_index = moving_grid.lps_to_index @ field.linear @ field.grid.index_to_lps
    determinants = compute_jacobian_determinant(field.deformation)[interior].mul(np.linalg.det(fixed_to_moving_index))
    logarithms = determinants.add_(LEARN2REG_JACOBIAN_OFFSET).clamp_(min=1e-9).log_()
    if mask is not None:
        logarithms = logarithms[resample_labels(mask.to(logarithms.device), field.grid).data[interior] > 0]
    return float(logarithms.std(correction=0)) if logarithms.numel() else None
