"""Instance optimization of a field, by Gauss-Newton iterations on an image pyramid."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ctreg.geometry.field import Field
from ctreg.geometry.fold_correction import raise_min_jacobian
from ctreg.geometry.grid import Grid
from ctreg.geometry.jacobian import ALL_CORNERS
from ctreg.ops.filters import compute_box_mean, compute_box_sum
from ctreg.registration.pair import ImagePair
from ctreg.registration.similarity import (
    IntensityTransform,
    NormalEquations,
    compress_intensities,
    compute_normal_equations,
    standardize_locally,
)
from ctreg.registration.solver import Solver
from ctreg.registration.steps import Step, StepKind

MIN_COARSE_SPACING_MM = 8
COARSE_MIN_JACOBIAN = 0.1
"""Coarse levels correct folds after every iteration. At the end, they would be too large for a local correction."""

MAX_DETAIL_SPACING_MM = 2.0

Similarity = Callable[[Tensor, Tensor, Tensor], NormalEquations]
"""Maps (fixed, warped, weight) to the normal equations of a step."""


def _match_blur(fixed: Tensor, warped: Tensor, weight: Tensor) -> Tensor:
    """Blur `fixed` by the amount that best explains `warped`. Detail that only one image has acts as noise."""
    blur_direction = compute_box_sum(fixed * weight, 3).addcmul_(fixed, compute_box_sum(weight, 3), value=-1)
    weighted = blur_direction * weight
    amount = (weighted * (warped - fixed)).sum() / (weighted * blur_direction).sum().clamp(min=1e-12)
    return fixed.addcmul(amount.clamp(0, 1 / 27), blur_direction)


@dataclass(frozen=True)
class LocalCorrelation:
    """Local cross-correlation of one patient's scans, downweighted where they do not correlate (gas, streaks).

    Attributes:
        robust_scale: the scale of the Cauchy loss, in local standard deviations.
        intensity_transform: applied to both windowed images first.
    """

    robust_scale: float = 2.0
    intensity_transform: IntensityTransform = compress_intensities

    def standardize_images(self, fixed: Tensor, warped: Tensor, weight: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the images to compare and their correlation, as `standardize_locally` does for the same arguments."""
        return standardize_locally(fixed, warped, weight, self.intensity_transform)

    def __call__(self, fixed: Tensor, warped: Tensor, weight: Tensor) -> NormalEquations:
        """Linearize the similarity.

        Args:
            fixed: a windowed CT (B, 1, X, Y, Z).
            warped: the moving image on the same grid.
            weight: (B, 1, X, Y, Z), the weight of each voxel.
        """
        fixed, warped, correlation = self.standardize_images(fixed, warped, weight)
        confidence = compute_box_mean(compute_box_mean(correlation)).clamp(min=0)
        equations = compute_normal_equations(_match_blur(fixed, warped, weight), warped, weight, self.robust_scale)
        return equations.apply_weight(confidence)


@dataclass(frozen=True)
class RefinementStage:
    """Optimizes the field at half the resolution of each pyramid level.

    Updates are composed, and each is limited to one voxel of the field along each axis. A level that is finer than
    the scans oversamples them, which counts their data repeatedly: there the bending weight rises, and the field
    stays closer to the initial one. A level more than twice as fine as the scans is skipped.

    Attributes:
        similarity: linearizes the image term.
        solver: solves for each update.
        levels: (image spacing in mm, largest number of outer iterations) of each level.
        initial_field_weight: the ratio of the initial deformation that is exempt from regularization.
        is_final: marks the steps as those of the final refinement, from which the uncertainty is estimated.
        tolerance_voxels: a level ends early once a step is shorter than this, as a root mean square over the image
            structure; None runs all iterations.
        prior_scale_mm: the bone prior releases a point that the images have moved much further than this from it.
        detail_similarity: replaces `similarity` on levels of at most `MAX_DETAIL_SPACING_MM`.
    """

    similarity: Similarity
    solver: Solver
    levels: Sequence[tuple[float, int]]
    initial_field_weight: float = 0.0
    is_final: bool = False
    tolerance_voxels: float | None = None
    prior_scale_mm: float = math.inf
    detail_similarity: Similarity | None = None

    def prepare_level(
        self, pair: ImagePair, initial_grid: Grid, spacing_mm: float
    ) -> tuple[Grid, Callable[[Field], NormalEquations], Tensor | float]:
        """Set up the image term of one level. A subclass overrides this to add terms.

        Args:
            pair: the scans to register.
            initial_grid: the grid of the stage's initial field, to which the fixed scan is cropped.
            spacing_mm: the level's image spacing.

        Returns:
            The images' grid, a function from a field to its normal equations, and the solver's `bending_factor`.
        """
        level = pair.create_level(pair.fixed.grid.crop_to_points(initial_grid.corners_lps), spacing_mm)
        similarity = self.detail_similarity if spacing_mm <= MAX_DETAIL_SPACING_MM else None
        return level.grid, lambda field: (similarity or self.similarity)(level.fixed, *level.warp_moving(field)), 1

    def __call__(self, pair: ImagePair, initial_field: Field) -> Iterator[Step]:
        """Register `pair` from `initial_field`, and yield a step per level."""
        field, resolution_mm, prior = initial_field, pair.context.resolution_mm, pair.context.bone_prior
        for spacing_mm, iterations in self.levels:
            if 2 * spacing_mm < resolution_mm:
                continue
            image_grid, compute_equations, bending_factor = self.prepare_level(pair, initial_field.grid, spacing_mm)
            field = field.resample_to(image_grid.downsample())
            oversampling = max(resolution_mm / spacing_mm, 1) ** 3
            solver = replace(self.solver, bending=self.solver.bending * oversampling)
            exempt_ratio = 1 - (1 - self.initial_field_weight) / oversampling
            exempt_deformation = initial_field.resample_to(field.grid).deformation * exempt_ratio
            if prior is not None:
                prior_deformation = prior.field.resample_to(field.grid).deformation
                prior_weight = prior.weight.resample_to(field.grid).data * (spacing_mm / 2) ** 2
            is_active = torch.ones((), dtype=torch.bool, device=field.device)
            for _ in range(iterations):
                equations = image_equations = compute_equations(field)
                if prior is not None:
                    offset = prior_deformation - field.deformation
                    squared_offset = offset.square().sum(1, keepdim=True) * (2 * spacing_mm / self.prior_scale_mm) ** 2
                    equations = equations.add_displacement_prior(offset, prior_weight / (1 + squared_offset) ** 2)
                regularized_deformation = field.deformation - exempt_deformation
                update = solver.solve_step(equations, regularized_deformation, 2 * spacing_mm, bending_factor)
                field = field.precompose(update.clamp_(-1, 1).mul_(is_active))
                if spacing_mm >= MIN_COARSE_SPACING_MM:
                    raise_min_jacobian(field, COARSE_MIN_JACOBIAN, ALL_CORNERS)
                if self.tolerance_voxels:
                    is_active &= image_equations.compute_step_length(update) >= self.tolerance_voxels
                    # A GPU discards the remaining steps instead, since reading the flag would synchronize it.
                    if is_active.is_cpu and not is_active:
                        break
            yield Step(field, StepKind.DEFORMABLE, is_final_refinement=self.is_final)
