"""The preprocessed fixed and moving scans, and their image pyramid."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ctreg.geometry.field import Field
from ctreg.geometry.grid import Grid
from ctreg.geometry.volume import Volume
from ctreg.ops.memory_format import to_channels_last
from ctreg.registration.constraints import PairContext
from ctreg.threads import compute_once
from ctreg.tissue import TISSUE_THRESHOLD_HU
from ctreg.transforms.intensity import invert_window
from ctreg.transforms.masks import fill_between

LINEAR_FIELD_SPACING_MM = 8
BODY_MASK_SPACING_MM = 4.0


def append_fov(channels: Tensor, fov: Tensor) -> Tensor:
    """Premultiply channels by their field of view (FOV), and append it as the last channel.

    In this form a scan can be interpolated without values from outside the FOV bleeding into it.

    Args:
        channels: (B, C, X, Y, Z).
        fov: (B, 1, X, Y, Z), from 0 outside the FOV to 1 inside.

    Returns:
        (B, C + 1, X, Y, Z).
    """
    premultiplied = torch.cat([channels, fov], dim=1)
    premultiplied[:, :-1] *= fov
    return premultiplied


def split_fov(data: Tensor) -> tuple[Tensor, Tensor]:
    """Invert `append_fov`: split `data` (B, C + 1, X, Y, Z) into its C channels and its FOV."""
    return data[:, :-1] / data[:, -1:].clamp(min=1e-3), data[:, -1:]


def compute_joint_weight(fixed_fov: Tensor, warped_fov: Tensor) -> Tensor:
    """Compute a weight that is 1 inside both `fixed_fov` and `warped_fov`, and 0 where their product is below 0.5."""
    return (fixed_fov * warped_fov).sub_(0.5).mul_(2).clamp_(min=0)


@dataclass(frozen=True, eq=False)
class ImagePair:
    """The channels to register, in the form of `append_fov`. Each scan has a separate axis-aligned grid.

    Attributes:
        fixed: the fixed scan's channels and FOV.
        moving: the moving scan's channels and FOV.
        padding: "zeros" puts everything beyond the grids outside the FOV; "border" replicates their faces.
        window_hu: the CT numbers that map to 0 and 1; None unless the channels are windowed CTs.
        initial_transform: a known approximate 4×4 map from fixed to moving points in LPS mm.
        unmasked: the pair before `apply_masks`; None if no masks were applied.
        context: masks, priors and constraints.
    """

    fixed: Volume
    moving: Volume
    padding: str = field(default="zeros", kw_only=True)
    window_hu: Sequence[float] | None = field(default=None, kw_only=True)
    initial_transform: np.ndarray | None = field(default=None, kw_only=True)
    unmasked: ImagePair | None = field(default=None, kw_only=True)
    context: PairContext = field(default_factory=PairContext, kw_only=True)
    _levels: dict[float, ImagePair] = field(default_factory=dict, init=False, repr=False)

    def create_identity_field(self) -> Field:
        """Create the identity transform, which is the alignment by the headers, on a coarse grid of the fixed scan."""
        grid = self.fixed.grid.to_canonical_isotropic(LINEAR_FIELD_SPACING_MM)
        return Field.from_linear(np.eye(4), grid, self.fixed.data)

    def swap_sides(self) -> ImagePair:
        """Exchange fixed and moving. The context, the initial transform and the unmasked pair are dropped."""
        return ImagePair(self.moving, self.fixed, padding=self.padding, window_hu=self.window_hu)

    def to_hu(self, image: Tensor) -> Tensor:
        """Convert the windowed intensities `image` to HU."""
        assert self.window_hu is not None
        return invert_window(image, *self.window_hu)

    def apply_masks(self, fixed_mask: Tensor, moving_mask: Tensor) -> ImagePair:
        """Restrict the scans' FOVs to `fixed_mask` and `moving_mask`, partial volumes on their scans' grids."""
        fixed, moving = self.fixed.data * fixed_mask, self.moving.data * moving_mask
        return replace(self, fixed=self.fixed.with_data(fixed), moving=self.moving.with_data(moving), unmasked=self)

    def compute_body_mask(self, grid: Grid) -> Tensor:
        """Compute the boolean mask (1, 1, X, Y, Z) on `grid` of the fixed scan's body, including the lungs."""
        coarse = (self.unmasked or self).get_pyramid_level(BODY_MASK_SPACING_MM).fixed
        is_tissue = self.to_hu(coarse.data[:, :1]) > TISSUE_THRESHOLD_HU
        is_body = fill_between(is_tissue, 2) | fill_between(is_tissue, 3)
        return coarse.with_data(is_body.float()).resample_to(grid).data > 0.5

    def with_context(self, **changes: Any) -> ImagePair:
        """Return the pair with `changes` to the fields of its context. Both pairs use the same pyramid cache."""
        pair = replace(self, context=replace(self.context, **changes))
        object.__setattr__(pair, "_levels", self._levels)
        return pair

    def get_pyramid_level(self, spacing_mm: float) -> ImagePair:
        """Return both scans at the isotropic `spacing_mm`.

        A level is computed once, from the coarsest cached level that is at least twice as fine.
        """

        def compute_level() -> ImagePair:
            finer_spacings_mm = [cached_mm for cached_mm in list(self._levels) if 2 * cached_mm <= spacing_mm]
            source = self._levels[max(finer_spacings_mm)] if finer_spacings_mm else self
            return ImagePair(
                source.fixed.resample_to(self.fixed.grid.to_canonical_isotropic(spacing_mm), self.padding),
                source.moving.resample_to(self.moving.grid.to_canonical_isotropic(spacing_mm), self.padding),
                padding=self.padding,
            )

        return compute_once(self._levels, spacing_mm, compute_level)

    def create_level(self, region: Grid, spacing_mm: float) -> PyramidLevel:
        """Create the level at `spacing_mm`, with the fixed scan cropped to `region` and the exclusion mask applied."""
        scans, grid = self.get_pyramid_level(spacing_mm), region.to_canonical_isotropic(spacing_mm)
        # Snap to the pyramid's voxels, since interpolation would blur.
        start_index = (scans.fixed.grid.lps_to_index @ grid.index_to_lps)[:3, 3].round(2).round()
        grid = scans.fixed.grid.get_subgrid(start_index, start_index + grid.shape)
        fixed, fov = split_fov(scans.fixed.resample_to(grid, self.padding).data)
        if self.context.exclusion_mask is not None:
            fov = fov * (1 - self.context.exclusion_mask.resample_to(grid, padding="zeros").data)
        return PyramidLevel(fixed, fov, scans.moving, grid, self.padding)


@dataclass(frozen=True, eq=False)
class PyramidLevel:
    """The images that a stage compares at one spacing.

    Attributes:
        fixed: the fixed scan's channels (1, C, X, Y, Z) on `grid`.
        fixed_fov: its FOV (1, 1, X, Y, Z), from 0 to 1.
        moving: the moving scan, in the form of `append_fov`, on a separate grid.
        grid: the grid on which the images are compared.
        padding: how `moving` is continued beyond its grid, as in `ImagePair`.
    """

    fixed: Tensor
    fixed_fov: Tensor
    moving: Volume
    grid: Grid
    padding: str

    @cached_property
    def _moving_channels_last(self) -> Volume:
        """The moving scan in the channels-last memory format, which is faster to sample."""
        return self.moving.with_data(to_channels_last(self.moving.data))

    def warp_masks(self, fixed_to_moving: Field) -> tuple[Tensor, Tensor]:
        """Binarize the fixed channels and the moving ones warped by `fixed_to_moving`, inside the common FOV."""
        warped, weight = self.warp_moving(fixed_to_moving)
        is_in_fov = weight > 0.5
        return (self.fixed > 0.5) & is_in_fov, (warped > 0.5) & is_in_fov

    def warp_moving(self, fixed_to_moving: Field) -> tuple[Tensor, Tensor]:
        """Warp the moving scan to `grid` by `fixed_to_moving`.

        Returns:
            The warped channels (1, C, X, Y, Z), and the weight (1, 1, X, Y, Z) of the common FOV, from 0 to 1.
        """
        field_on_grid = fixed_to_moving.resample_lazily(self.grid)
        warped, fov = split_fov(field_on_grid.warp_volume(self._moving_channels_last, padding=self.padding).data)
        return warped, compute_joint_weight(self.fixed_fov, fov)
