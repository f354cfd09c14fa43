"""Failure diagnosis: fast registrations under other orientations and without the initial transform, compared."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from ctreg.geometry.field import Field
from ctreg.geometry.volume import Volume
from ctreg.ops.affine import create_affine_about_center, transform_points
from ctreg.ops.filters import downsample
from ctreg.registration.pair import ImagePair
from ctreg.registration.pipeline import run_stages
from ctreg.registration.similarity import MIN_TISSUE_INTENSITY, standardize_locally
from ctreg.registration.solver import Solver
from ctreg.registration.stages.refinement import LocalCorrelation, RefinementStage
from ctreg.registration.stages.rigid import RigidStage
from ctreg.registration.steps import Stage

SPACING_MM = 4.0
STIFF_SOLVER = Solver(
    bending=200, charbonnier_scale_per_mm=0.005, diffusion=0.05, damping=0.03, bandwidth=0.37, iterations=7
)
CONVERGENCE_TRIAL = RefinementStage(LocalCorrelation(), STIFF_SOLVER, levels=((8, 4), (SPACING_MM, 3)))

# Orientation errors, by the sign that they give each LPS axis.
LEFT_RIGHT_FLIP = {(-1, 1, 1): "mirrored, left for right"}
OTHER_FLIPS = {
    (1, 1, -1): "mirrored, head for feet, as if its slices were in reverse order",
    (1, -1, 1): "mirrored, front for back",
    (-1, 1, -1): "rotated by 180°, as if its header said head first for feet first",
    (-1, -1, 1): "rotated by 180°, as if its header said supine for prone",
}

MIN_CORRELATION_RATIO = 1.17
"""A patient's scan correlated at least 1.2 times as well as its mirror image did, and another's at most 1.15 times."""

MISALIGNMENT_CRITERIA = ((15.0, 1.04), (35.0, 0.95))
"""(distance in mm, ratio): a trial this far from the rigid registration is correct at this ratio of its correlation.

The ratio is to the final field's correlation. Breathing never moves the registration of all tissue 35 mm from that of
the bones, so at that distance the deformation has compensated for a wrong initial transform.
"""

MIN_COMPENSATED_MM = 25.0
"""An initial transform this far from the trial is wrong too if the deformation has gone most of the way to that."""


def _compute_mean_correlation(pair: ImagePair, field: Field) -> float:
    """Average the local correlation under `field` over the tissue."""
    level = pair.create_level(field.grid, SPACING_MM)
    warped, weight = level.warp_moving(field)
    tissue_weight = downsample(weight * (torch.maximum(level.fixed, warped) > MIN_TISSUE_INTENSITY))
    _, _, correlation = standardize_locally(level.fixed, warped, weight)
    return float((correlation * tissue_weight).sum() / tissue_weight.sum().clamp(min=1))


def measure_remaining_motion(pair: ImagePair, field: Field) -> float:
    """Refine `field` coarsely on `pair`, and return how far that moves the image structure, as an RMS in mm."""
    _, refined = run_stages([CONVERGENCE_TRIAL], pair.with_context(bone_prior=None), field)
    level = pair.create_level(refined.grid, SPACING_MM)
    equations = CONVERGENCE_TRIAL.similarity(level.fixed, *level.warp_moving(refined))
    before, after = (candidate.resample_to(level.grid.downsample()).deformation for candidate in (field, refined))
    return SPACING_MM * float(equations.compute_step_length(after - before))


@dataclass(frozen=True)
class FailureDiagnosis:
    """Tests whether a wrong orientation or a wrong rigid registration explains a poor result.

    Attributes:
        stages: register the scans coarsely, from any initial position.
    """

    stages: Sequence[Stage] = (
        RigidStage(levels=((8.0, 6),)),
        RefinementStage(LocalCorrelation(), STIFF_SOLVER, levels=((16, 2), (8, 3))),
    )

    def _run_trial(self, scans: ImagePair, axis_signs: Sequence[int]) -> tuple[float, Field]:
        """Register with the moving scan's LPS axes multiplied by `axis_signs`; return the correlation and field."""
        grid = scans.moving.grid
        flipped_grid = grid.apply_affine(create_affine_about_center(grid.center_lps, np.diag(axis_signs)))
        pair, field = run_stages(self.stages, ImagePair(scans.fixed, Volume(scans.moving.data, flipped_grid)))
        return _compute_mean_correlation(pair, field), field

    def __call__(self, pair: ImagePair, final_field: Field, *, all_orientations: bool) -> str | None:
        """Diagnose a registration.

        Args:
            pair: the preprocessed scans.
            final_field: the registration's map from fixed to moving points.
            all_orientations: also test `OTHER_FLIPS`. Only a left-right flip can have a low mismatch score.

        Returns:
            The cause, as a message for the user; None if no trial is clearly better.
        """
        scans = (pair.unmasked or pair).get_pyramid_level(SPACING_MM)
        trial_correlation, trial_field = self._run_trial(scans, (1, 1, 1))
        flips = (LEFT_RIGHT_FLIP | OTHER_FLIPS) if all_orientations else LEFT_RIGHT_FLIP
        correlations = {description: self._run_trial(scans, signs)[0] for signs, description in flips.items()}
        best_flip, flipped_correlation = max(correlations.items(), key=lambda item: item[1])
        final_correlation = _compute_mean_correlation(scans, final_field)
        if flipped_correlation > MIN_CORRELATION_RATIO * trial_correlation and flipped_correlation > final_correlation:
            return (
                f"One scan seems {best_flip}: undoing that raises the mean local correlation from "
                f"{trial_correlation:.2f} to {flipped_correlation:.2f}. "
                "Check its orientation, and export or convert it again."
            )

        center_lps = trial_field.grid.center_lps[None]
        offset_mm = transform_points(trial_field.linear, center_lps) - transform_points(final_field.linear, center_lps)
        distance_mm = float(np.linalg.norm(offset_mm))
        is_misaligned = any(
            distance_mm > min_distance_mm and trial_correlation > min_ratio * final_correlation
            for min_distance_mm, min_ratio in MISALIGNMENT_CRITERIA
        )
        if pair.initial_transform is not None and distance_mm > MIN_COMPENSATED_MM:
            deformed_offset_mm = transform_points(trial_field.linear, center_lps) - final_field.map_points(center_lps)
            is_misaligned |= bool(np.linalg.norm(deformed_offset_mm) < distance_mm / 2)
        is_orientation_confirmed = trial_correlation > MIN_CORRELATION_RATIO * flipped_correlation
        if pair.unmasked is None and is_orientation_confirmed and is_misaligned:
            return (
                f"The rigid registration is at a wrong position: the scans correlate better {distance_mm:.0f} mm from "
                "it. Check --start, or omit it and --linear."
            )
        return None
