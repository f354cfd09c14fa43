"""Classification of two CTs as one patient's or two patients', from the images alone."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from ctreg.ops.affine import create_affine
from ctreg.ops.filters import gaussian_blur
from ctreg.registration.pair import ImagePair
from ctreg.registration.pipeline import run_stages
from ctreg.registration.steps import Stage
from ctreg.registration.texture import compute_texture_correlation
from ctreg_rcn.context_masks import IMAGE_CHANNEL, SPINE_CHANNEL

SPACING_MM = 2.5
SPINE_MARGIN_MM = 30.0
CONTROL_SHIFT_MM = 12.0
"""Half the height of a vertebra. The correlation that remains after this axial shift is common to all patients."""


@dataclass(frozen=True)
class SamePatientClassifier:
    """Correlates the fine structure in and around the spine, which breathing, digestion and contrast agent preserve.

    Attributes:
        stages: The stages that align the scans. They must be too smooth to make the fine structure match.
        threshold: The score above which the scans show one patient.
    """

    stages: Sequence[Stage]
    threshold: float

    def __call__(self, anatomy: ImagePair) -> tuple[float, np.ndarray]:
        """Score `anatomy`, a pair of results of `create_context_volume`.

        Returns:
            The texture correlation after alignment minus that after an axial shift, and the (4, 4) rigid transform
            from fixed to moving LPS points.
        """
        images = ImagePair(
            anatomy.fixed.with_data(anatomy.fixed.data[:, IMAGE_CHANNEL.start :]),
            anatomy.moving.with_data(anatomy.moving.data[:, IMAGE_CHANNEL.start :]),
        )
        _, field = run_stages(self.stages, images)
        spine = anatomy.fixed.with_data(anatomy.fixed.data[:, SPINE_CHANNEL])
        if not spine.data.any():
            return 0.0, field.linear

        spine_grid = spine.grid.crop_to_points(spine.compute_bounding_box().corners_lps, SPINE_MARGIN_MM)
        level = images.create_level(spine_grid, SPACING_MM)
        is_near_spine = gaussian_blur(spine.resample_to(level.grid).data, SPINE_MARGIN_MM / 2 / SPACING_MM) > 0.03
        control_field = replace(field, linear=field.linear @ create_affine(shift=(0, 0, CONTROL_SHIFT_MM)))
        # Both correlations use the same voxels.
        common_fov = level.warp_moving(field)[1].minimum(level.warp_moving(control_field)[1])
        level = replace(level, fixed_fov=common_fov * is_near_spine)
        score = compute_texture_correlation(level, field) - compute_texture_correlation(level, control_field)
        return score, field.linear
