"""Comparing two label maps through a DVF. Every Dice of a user's labels is computed here."""

from collections.abc import Collection
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ctreg.geometry.field import Field
from ctreg.geometry.grid import Grid
from ctreg.geometry.transform import FieldsOfView
from ctreg.geometry.volume import Volume
from ctreg.metrics.scores import compute_label_dice
from ctreg.ops.affine import transform_points
from ctreg.results.scores import DiceScores
from ctreg.threads import locked_cached_property
from ctreg.transforms.labels import get_label_values
from ctreg.transforms.warping import resample_labels, warp_labels

MIN_SCORED_FOV_WEIGHT = 0.5
"""A voxel is scored if its weight in the common field of view exceeds this."""


def _is_mostly_outside(grid: Grid, points_lps: np.ndarray) -> bool:
    return 2 * grid.contains(points_lps).sum() < len(points_lps)


@dataclass(frozen=True, eq=False)
class LabelComparison:
    """Two label maps on the fixed scan's grid, scored inside the common field of view of the scans.

    The extent of a label map has no effect: beyond it lies background, so cropping one never raises a score.

    Attributes:
        fixed: the fixed scan's labels.
        warped: the moving scan's labels, warped by `field`.
        field: the DVF from fixed to moving points, on that grid.
        fields_of_view: those of both scans.
        values: the labels to score.
    """

    fixed: Volume
    warped: Volume
    field: Field
    fields_of_view: FieldsOfView
    values: list[int]

    @classmethod
    def from_labels(
        cls,
        fixed: Volume,
        moving: Volume,
        field: Field,
        fields_of_view: FieldsOfView,
        allowed_values: Collection[int] | None = None,
    ) -> LabelComparison:
        """Compare the labels that both maps have, and those that were cropped off one of them.

        Args:
            fixed: the fixed scan's label map, on any grid.
            moving: the moving scan's label map, on any grid.
            field: the DVF on the fixed scan's grid.
            fields_of_view: those of both scans.
            allowed_values: if not None, other labels are not scored.
        """
        resampled = resample_labels(fixed.to(field.device), field.grid)
        comparison = cls(resampled, warp_labels(field, moving), field, fields_of_view, [])
        fixed_values, moving_values = get_label_values(fixed), get_label_values(moving)
        values = fixed_values & moving_values
        for value in fixed_values - moving_values:
            if _is_mostly_outside(moving.grid, field.map_points(comparison._locate_label(comparison.fixed, value))):
                values.add(value)
        for value in moving_values - fixed_values:
            if _is_mostly_outside(fixed.grid, comparison._locate_label(comparison.warped, value)):
                values.add(value)
        comparison.values.extend(sorted(values if allowed_values is None else values.intersection(allowed_values)))
        return comparison

    def _locate_label(self, labels: Volume, value: int) -> np.ndarray:
        """Return the fixed scan's LPS positions, (N, 3), of the voxels of `value` inside the common field of view."""
        indices = ((labels.data == value) & self.common_fov)[0, 0].nonzero().cpu().numpy()
        return transform_points(labels.grid.index_to_lps, indices)

    @locked_cached_property
    def common_fov(self) -> Tensor:
        """The common field of view, (1, 1, X, Y, Z). It is false beyond two voxels from the labels' bounding box."""
        foreground = self.fixed.with_data((self.fixed.data > 0) | (self.warped.data > 0))
        fov_mask = foreground.with_data(torch.zeros_like(foreground.data))
        if foreground.data.any():
            grid = foreground.grid
            box = grid.crop_to_points(
                foreground.compute_bounding_box().corners_lps, margin_mm=2 * grid.spacing_mm.max()
            )
            weights = self.fields_of_view.compute_common_fov(self.field.resample_lazily(box))
            fov_mask.crop(box).data.copy_(weights > MIN_SCORED_FOV_WEIGHT)
        return fov_mask.data

    @locked_cached_property
    def dice(self) -> DiceScores:
        """The Dice coefficients of `values`."""
        return compute_label_dice(self.fixed.data * self.common_fov, self.warped.data * self.common_fov, self.values)
