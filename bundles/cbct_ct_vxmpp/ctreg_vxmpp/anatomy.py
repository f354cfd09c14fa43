"""A CT with the masks that the simulation of fractions needs."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from ctreg.geometry.field import Field
from ctreg.geometry.grid import Grid
from ctreg.geometry.volume import Volume
from ctreg.ops.affine import create_affine, transform_points
from ctreg.ops.filters import gaussian_blur
from ctreg.registration.pair import append_fov, split_fov
from ctreg.simulation.motion import compute_chest_cavity_mask
from ctreg.tissue import AIR_HU
from ctreg.transforms.anatomy import segment_bones
from ctreg.transforms.hounsfield import compute_hu_and_fov
from ctreg.transforms.intensity import restore_clipped_range
from ctreg.transforms.masks import segment_body_and_lungs

MIN_SUPERIOR_MARGIN_MM = 110
"""An abdominal CT ends just above the lung bases. Its simulated CBCTs are centered this far below its top slice."""

MIN_VISCERA_HU_ABOVE_AIR = 800
"""Gas pockets are simulated only in tissue of at least 0.8 times the density of water."""

MAX_NECK_AREA_RATIO = 0.5
"""A neck has less than this ratio of the shoulders' cross-section."""
MIN_HEAD_HEIGHT_MM = 100
"""A scan of the head and neck continues this far above the neck. One of the chest ends at the jaw."""
NECK_HALF_LENGTH_MM = 35
"""From where the shoulders end to the middle of the cervical spine."""


def _find_neck_center(body: Volume) -> np.ndarray | None:
    """Find the middle of the neck in the canonical mask `body`, in LPS mm; None unless the scan includes the head."""
    mask, slice_mm = (body.data[0, 0] > 0.5).cpu().numpy(), body.grid.spacing_mm[2]
    areas = mask.sum((0, 1))
    is_narrow = (np.arange(len(areas)) > areas.argmax()) & (areas > 0) & (areas < MAX_NECK_AREA_RATIO * areas.max())
    if is_narrow.sum() * slice_mm < MIN_HEAD_HEIGHT_MM + NECK_HALF_LENGTH_MM:
        return None
    slice_index = is_narrow.argmax() + round(NECK_HALF_LENGTH_MM / slice_mm)
    return transform_points(body.grid.index_to_lps, np.append(np.argwhere(mask[..., slice_index]).mean(0), slice_index))


@dataclass(frozen=True)
class Anatomy:
    """A CT with the masks that the simulation needs, centered on its neck if it includes the head, else on its lungs.

    Attributes:
        volume: The channels of `AnatomyChannels`, in the layout of `append_fov`.
    """

    volume: Volume

    @classmethod
    def from_ct(cls, ct: Volume, spacing_mm: float) -> Anatomy:
        """Segment a CT and blur it to the resolution of the simulated scans.

        Args:
            ct: The CT in HU.
            spacing_mm: The voxel size of the simulated scans. The result's grid is no coarser than 2 mm, so that
                interpolation adds no blur.
        """
        fine_spacing_mm = min(spacing_mm, 2.0)
        hu, fov = compute_hu_and_fov(ct.with_data(restore_clipped_range(ct.data)), fine_spacing_mm)
        body, lungs = segment_body_and_lungs(hu, fov > 0.5)
        cavity = compute_chest_cavity_mask(lungs, fine_spacing_mm)
        coarse_bones = segment_bones(hu)
        bones = coarse_bones.with_data(coarse_bones.data.float()).resample_to(hu.grid).data
        channels = append_fov(torch.cat([hu.data - AIR_HU, body, lungs, cavity, bones], dim=1), (fov > 0.5).float())
        if spacing_mm > fine_spacing_mm:
            channels = gaussian_blur(channels, 0.37 * spacing_mm / fine_spacing_mm)
        center_lps = hu.with_data(lungs).compute_bounding_box().center_lps if lungs.any() else hu.grid.center_lps
        center_lps[2] = min(center_lps[2], hu.grid.corners_lps[:, 2].max() - MIN_SUPERIOR_MARGIN_MM)
        if (neck_lps := _find_neck_center(hu.with_data(body))) is not None:
            center_lps = neck_lps
        return cls(Volume(channels, hu.grid.apply_affine(create_affine(shift=-center_lps))))

    @cached_property
    def is_head_and_neck(self) -> bool:
        """Whether the CT includes the head."""
        return _find_neck_center(self.volume.with_data(self.volume.data[:, 1:2])) is not None

    def create_grid(self, spacing_mm: float) -> Grid:
        """Create an LPS grid with the isotropic `spacing_mm` that covers the whole CT."""
        grid = self.volume.grid
        return Grid.from_center(np.ceil(grid.extent_mm / spacing_mm), spacing_mm, grid.center_lps)


@dataclass(frozen=True)
class AnatomyChannels:
    """A warped `Anatomy`. Each tensor is (1, 1, X, Y, Z), and the masks are soft.

    Attributes:
        hu_above_air: The CT numbers minus `AIR_HU`, so that zero padding is air.
        body: The body mask.
        lungs: The lung mask.
        cavity: The mask of the chest cavity.
        bones: The bone mask.
        fov: The source CT's field of view.
    """

    hu_above_air: Tensor
    body: Tensor
    lungs: Tensor
    cavity: Tensor
    bones: Tensor
    fov: Tensor

    @classmethod
    def from_field(cls, anatomy: Anatomy, field: Field) -> AnatomyChannels:
        """Warp `anatomy` to the grid of `field`."""
        channels, fov = split_fov(field.warp_volume(anatomy.volume, padding="zeros").data)
        hu_above_air, body, lungs, cavity, bones = channels.split(1, dim=1)
        return cls(hu_above_air, body, lungs, cavity, bones, fov)

    def compute_visceral_mask(self) -> Tensor:
        """Return the soft tissue inside the cavity, where gas pockets may lie."""
        return self.cavity * self.body * (1 - self.bones) * (self.hu_above_air > MIN_VISCERA_HU_ABOVE_AIR)
