"""Fold correction, which guarantees that a written field neither folds nor collapses."""

from dataclasses import dataclass

import numpy as np
import torch

from ctreg.errors import InputError
from ctreg.geometry.field import Field
from ctreg.geometry.grid import Grid
from ctreg.geometry.jacobian import ALL_CORNERS, FORWARD_AND_BACKWARD, compute_min_determinant
from ctreg.geometry.untangling import untangle_cells
from ctreg.ops.filters import gaussian_blur
from ctreg.ops.sampling import transform_vectors

MAX_ITERATIONS = 150
MAX_ATTEMPTS = 10
JACOBIAN_MARGIN = 0.02
"""Added to the minimum on the field's grid, because resampling to the output grid can lower a determinant."""
SIGMA_VOXELS_PER_ATTEMPT = 0.4
FIRST_SCALING_ATTEMPT = 4
SCALE_PER_ATTEMPT = 0.8
MIN_REPORTED_CHANGE_MM = 1.0
"""Half a voxel of the grid on which the scans are registered."""


def _compute_min_deformation_jacobian(field: Field, min_jacobian: float) -> float:
    """Convert a lower bound on the determinant of the entire map to one on that of the deformation."""
    return min(min_jacobian / np.linalg.det(field.linear), 0.5)


def raise_min_jacobian(field: Field, min_jacobian: float, corners: tuple[tuple[int, ...], ...]) -> bool:
    """Raise the one-sided Jacobian determinants of `field` above `min_jacobian`, in place.

    Args:
        field: a batch of one, with a contiguous deformation.
        min_jacobian: the lower bound for the entire map, linear part included.
        corners: the cell corners at which violations are detected, such as `ALL_CORNERS`.

    Returns:
        Whether the correction succeeded.
    """
    threshold = _compute_min_deformation_jacobian(field, min_jacobian)
    low_cells = compute_min_determinant(field.deformation, corners) <= threshold
    return not low_cells.any() or untangle_cells(field.deformation, low_cells, threshold, MAX_ITERATIONS)


@dataclass(frozen=True)
class CorrectedField:
    """The result of a fold correction.

    Attributes:
        field: the corrected field on its original grid.
        output_field: the corrected field on the output grid, as it is written.
        max_change_mm: the largest change of a displacement if global smoothing was needed, else 0.
        is_scaled: whether the deformation was also scaled down.
    """

    field: Field
    output_field: Field
    max_change_mm: float = 0.0
    is_scaled: bool = False

    def describe_problems(self, name: str) -> tuple[list[str], list[str]]:
        """Return the warnings and the failures that the correction adds to a verdict, calling the field `name`."""
        if self.max_change_mm < MIN_REPORTED_CHANGE_MM:
            return [], []
        action = "scaled towards the linear registration" if self.is_scaled else "smoothed"
        reason = (
            f"The {name} folded too much for a local correction, so it was {action}, "
            f"by up to {self.max_change_mm:.1f} mm."
        )
        return ([], [reason]) if self.is_scaled else ([reason], [])


@dataclass(frozen=True)
class FoldCorrection:
    """Resamples a field to its output grid, with every one-sided Jacobian determinant above `min_jacobian`.

    Low-Jacobian cells are corrected on the field's coarser grid, and those that remain after interpolation on the
    output grid. If that fails, each further attempt smooths and scales down the deformation more. The last resort is
    the linear part, which cannot fold.

    Attributes:
        min_jacobian: the lower bound on the determinant, linear part included.
    """

    min_jacobian: float

    def _correct_on_output_grid(self, field: Field, grid: Grid) -> Field | None:
        """Return the field on `grid`, or None if correction fails. It stays lazy unless it needs correction."""
        output_field = field.resample_lazily(grid)
        slab_minima = [
            compute_min_determinant(slab.deformation).amin() for slab in output_field.iterate_slabs(overlap=1)
        ]
        if torch.stack(slab_minima).amin() > _compute_min_deformation_jacobian(field, self.min_jacobian):
            return output_field
        output_field = field.resample_to(grid)
        return output_field if raise_min_jacobian(output_field, self.min_jacobian, FORWARD_AND_BACKWARD) else None

    def __call__(self, input_field: Field, grid: Grid) -> CorrectedField:
        """Correct a copy of `input_field`, and resample it to the output `grid`.

        Raises:
            InputError: the deformation is not finite.
        """
        if not input_field.deformation.sum().isfinite():
            raise InputError("fold correction cannot be applied to a field that is not finite")

        def create_result(field: Field, output_field: Field, failed_attempts: int) -> CorrectedField:
            if not failed_attempts:
                return CorrectedField(field, output_field)
            change_lps = transform_vectors(field.grid.index_to_lps, field.deformation - input_field.deformation)
            max_change_mm = float(change_lps.norm(dim=1).max())
            return CorrectedField(field, output_field, max_change_mm, failed_attempts >= FIRST_SCALING_ATTEMPT)

        deformation = input_field.deformation.clone(memory_format=torch.contiguous_format)
        for attempt in range(1, MAX_ATTEMPTS + 1):
            field = input_field.with_deformation(deformation)
            raise_min_jacobian(field, self.min_jacobian + JACOBIAN_MARGIN, ALL_CORNERS)
            if output_field := self._correct_on_output_grid(field, grid):
                return create_result(field, output_field, attempt - 1)
            deformation = gaussian_blur(deformation, SIGMA_VOXELS_PER_ATTEMPT * attempt)
            deformation *= SCALE_PER_ATTEMPT if attempt >= FIRST_SCALING_ATTEMPT else 1
        field = input_field.with_deformation(torch.zeros_like(deformation))
        return create_result(field, field.resample_lazily(grid), MAX_ATTEMPTS)


MINIMAL_FOLD_CORRECTION = FoldCorrection(0.005)
"""For a field derived from a corrected one, such as its inverse: it changes only cells that would fold."""
