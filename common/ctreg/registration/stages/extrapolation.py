"""Extrapolation of the field outside the common field of view (FOV)."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch

from ctreg.geometry.field import Field
from ctreg.geometry.volume import Volume
from ctreg.ops.affine import transform_points
from ctreg.ops.filters import compute_box_max
from ctreg.registration.pair import ImagePair
from ctreg.registration.steps import Step, StepKind

SPACING_MM = 8.0


@dataclass(frozen=True)
class ExtrapolationStage:
    """Keeps the deformation for `SPACING_MM` beyond the common FOV, and then fades it to that of the bone prior.

    Without a bone prior, the field fades to its linear part.

    Attributes:
        fade_mm: the distance from the common FOV at which the fade is complete.
    """

    fade_mm: float

    def __call__(self, pair: ImagePair, field: Field) -> Iterator[Step]:
        """Yield `field`, extrapolated on a larger grid within the scans of `pair`; nothing if it is linear."""
        if not field.deformation.any():
            return
        moving_corners_lps = transform_points(np.linalg.inv(field.linear), pair.moving.grid.corners_lps)
        corners_lps = np.concatenate([pair.fixed.grid.corners_lps, moving_corners_lps])
        grid = field.grid.pad(self.fade_mm + 2 * SPACING_MM).crop_to_points(corners_lps)
        level = pair.with_context(exclusion_mask=None).create_level(grid, SPACING_MM)
        _, fov_weight = level.warp_moving(field)
        dilations = [(fov_weight > 0).float()]
        for _ in range(round(self.fade_mm / SPACING_MM)):
            dilations.append(compute_box_max(dilations[-1], 3))
        weight = Volume(torch.stack(dilations[1:]).mean(0), level.grid).resample_to(grid)
        far_field = pair.context.bone_prior.field if pair.context.bone_prior else field.get_linear_field()
        deformation = far_field.resample_to(grid).deformation.lerp(field.resample_to(grid).deformation, weight.data)
        yield Step(Field(deformation, grid, field.linear), StepKind.DEFORMABLE)
