"""A dose mapped onto another scan's anatomy, with the dose bounds that the registration's uncertainty implies."""

from dataclasses import dataclass, replace
from functools import cache
from itertools import product

import numpy as np
import torch
from torch import Tensor

from ctreg.geometry.grid import Grid
from ctreg.geometry.transform import MIN_FOV_WEIGHT, Transform
from ctreg.geometry.volume import Volume
from ctreg.ops.affine import transform_points
from ctreg.ops.sampling import (
    compute_normalized_coordinates,
    get_index_to_normalized,
    sample_normalized,
    transform_vectors,
)
from ctreg.radiotherapy.dose_warping import MAX_SPACING_MM
from ctreg.radiotherapy.structure_dose import StructureDose
from ctreg.threads import locked_cached_property
from ctreg.transforms.warping import warp_image

MAX_DOSE_VOXEL_COUNT = 2**22
MAX_BOUNDS_VOXEL_COUNT = 2**19
FOV_SPACING_MM = 4.0

MAX_POINT_SAMPLE_COUNT = 2**14
"""Up to this many voxels, sampling point by point is faster than a separable interpolation."""

MIN_BOUNDED_DOSE_RATIO = 0.05
"""Dose bounds are computed in the bounding box of the voxels with at least this ratio of the maximum dose."""

BOUNDS_MARGIN_MM = 15

ERROR_DIRECTIONS = np.concatenate([np.eye(3), -np.eye(3), np.array(list(product((-1, 1), repeat=3))) / np.sqrt(3)])
"""The 14 unit vectors along which a point's uncertainty sphere is sampled."""


def _subdivide_grid(grid: Grid) -> Grid:
    """Subdivide a dose grid as far as `MAX_DOSE_VOXEL_COUNT` allows, so that a second interpolation loses little."""
    factors = np.ceil(grid.spacing_mm / MAX_SPACING_MM - 1e-3)
    while (np.array(grid.shape) * factors).prod() > MAX_DOSE_VOXEL_COUNT and factors.max() > 1:
        finest_axis = np.where(factors > 1, grid.spacing_mm / factors, np.inf).argmin()
        factors[finest_axis] -= 1
    shape = (np.array(grid.shape) - 1) * factors + 1
    return Grid.from_center(shape, grid.spacing_mm / factors, grid.center_lps, grid.steps_mm / grid.spacing_mm)


def create_bounds_grid(dose: Volume, grid: Grid) -> Grid:
    """Crop `grid` to the significant part of `dose`, and coarsen it to about `MAX_BOUNDS_VOXEL_COUNT` voxels."""
    significant = dose.with_data(dose.data >= MIN_BOUNDED_DOSE_RATIO * dose.data.max())
    box = grid.crop_to_points(significant.compute_bounding_box().corners_lps, margin_mm=BOUNDS_MARGIN_MM)
    spacing_mm = max(MAX_SPACING_MM, np.cbrt(box.extent_mm.prod() / MAX_BOUNDS_VOXEL_COUNT))
    return box.resize(np.ceil(box.extent_mm / spacing_mm).clip(min=2))


def compute_dose_bounds(dose: Volume, transform: Transform, grid: Grid) -> Volume | None:
    """Compute the extremes of the dose on each mapped point's uncertainty sphere.

    Args:
        dose: a dose in the moving scan's frame, on the CPU.
        transform: the registration.
        grid: the output grid, in the fixed scan's frame.

    Returns:
        Two channels, the minimum and the maximum, each minus the dose at the mapped point. None if `transform` has no
        uncertainty.
    """
    if transform.uncertainty_mm is None:
        return None
    field = transform.coarse_forward.to("cpu").resample_to(grid)
    uncertainty_mm = transform.uncertainty_mm[0].resample_to(grid).data
    coordinates = compute_normalized_coordinates(
        field.deformation, dose.grid.lps_to_index @ field.linear @ grid.index_to_lps, dose.grid.shape
    )
    lps_to_normalized = get_index_to_normalized(dose.grid.shape) @ dose.grid.lps_to_index
    nominal = sample_normalized(dose.data, coordinates)
    lower, upper = nominal.clone(), nominal.clone()
    for direction in transform_vectors(lps_to_normalized, torch.tensor(ERROR_DIRECTIONS).float()):
        displaced = sample_normalized(dose.data, coordinates.addcmul(uncertainty_mm, direction.view(3, 1, 1, 1)))
        torch.minimum(lower, displaced, out=lower)
        torch.maximum(upper, displaced, out=upper)
    return Volume(torch.cat([lower - nominal, upper - nominal], dim=1), grid)


def _compute_common_fov(transform: Transform) -> Volume:
    grid = transform.fields_of_view.fixed.grid.to_canonical_isotropic(FOV_SPACING_MM)
    return Volume(transform.compute_common_fov(grid), grid)


@dataclass(frozen=True)
class MappedDose:
    """The dose that each point of one scan's anatomy received. All volumes lie in that scan's frame, on the CPU.

    Attributes:
        dose: zero where it is unknown. Beyond its grid, it is unknown too.
        bounds: two channels, the largest decrease (negative) and increase that the registration's uncertainty allows.
        jacobian: each voxel's volume when it was irradiated, divided by its volume in this scan.
        dose_per_fraction: each voxel's dose-weighted mean dose per fraction, for EQD2.
        extended_dose: `dose` with an upper estimate where it is unknown within its grid.
        imaged: from 0 to 1, the weight of each voxel in the common field of view.
    """

    dose: Volume
    bounds: Volume | None = None
    jacobian: Volume | None = None
    dose_per_fraction: Volume | None = None
    extended_dose: Volume | None = None
    imaged: Volume | None = None

    @classmethod
    def from_transform(cls, transform: Transform, dose: Volume, reference_dose: Volume | None = None) -> MappedDose:
        """Map a dose onto the fixed scan's anatomy.

        Args:
            transform: the registration.
            dose: a dose in the moving scan's frame.
            reference_dose: a dose in the fixed scan's frame that determines the output grids. By default it is `dose`,
                moved by the linear part of `transform`.
        """
        fixed_to_moving = transform.coarse_forward.to("cpu")
        reference = reference_dose or Volume(dose.data, dose.grid.apply_affine(np.linalg.inv(fixed_to_moving.linear)))
        grid = _subdivide_grid(reference.grid)
        field = fixed_to_moving.resample_approximately(grid)
        return cls(
            dose=warp_image(field, dose, fill_value=0.0),
            bounds=compute_dose_bounds(dose, transform, create_bounds_grid(reference, grid)),
            jacobian=fixed_to_moving.compute_jacobian(),
            extended_dose=field.warp_volume(dose),
            imaged=_compute_common_fov(transform),
        )

    def with_fraction_count(self, fraction_count: int) -> MappedDose:
        """Return this dose as delivered in `fraction_count` equal fractions."""
        return replace(self, dose_per_fraction=self.dose.with_data(self.dose.data / fraction_count))

    @locked_cached_property
    def max_dose(self) -> float:
        """The maximum over the dose grid."""
        return float(self.dose.data.max())

    def sample_structure(self, mask: Volume) -> StructureDose:
        """Sample the dose at the non-zero voxels of a structure's partial-volume `mask`."""
        index = mask.data.flatten().nonzero()[:, 0]

        @cache
        def get_points_lps() -> np.ndarray:
            return transform_points(mask.grid.index_to_lps, mask.data[0, 0].nonzero().numpy())

        def sample_volume(volume: Volume) -> Tensor:
            if len(index) <= MAX_POINT_SAMPLE_COUNT:
                return volume.sample_points(get_points_lps()).T.squeeze(0)
            return volume.resample_to(mask.grid, antialias=False).data[0].flatten(1)[:, index].squeeze(0)

        def is_within(grid: Grid) -> Tensor:
            if grid.contains(mask.grid.corner_voxels_lps).all():
                return torch.ones(len(index), dtype=torch.bool)
            return torch.from_numpy(grid.contains(get_points_lps()))

        voxels_ml = mask.data.flatten()[index] * mask.grid.voxel_ml
        if self.jacobian:
            voxels_ml = voxels_ml * sample_volume(self.jacobian)
        dose, is_in_grid = sample_volume(self.dose), is_within(self.dose.grid)
        extended_dose = sample_volume(self.extended_dose) if self.extended_dose else dose
        bounds = imaged = per_fraction_ratio = None
        if self.bounds:
            bounds = sample_volume(self.bounds) * is_within(self.bounds.grid)
        if self.imaged:
            imaged = ((sample_volume(self.imaged) > MIN_FOV_WEIGHT) & is_within(self.imaged.grid)).float()
        if self.dose_per_fraction:
            per_fraction_ratio = sample_volume(self.dose_per_fraction) / dose.clamp(min=1e-6)
        beyond_grid_ratio = float(voxels_ml[~is_in_grid].sum() / voxels_ml.sum())
        return StructureDose(
            voxels_ml,
            dose * is_in_grid,
            extended_dose,
            bounds,
            imaged,
            beyond_grid_ratio,
            self.max_dose,
            per_fraction_ratio,
        )
