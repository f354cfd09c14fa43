"""The registration mask that `--region` and `--exclude` define."""

import torch
from scipy import ndimage
from torch import Tensor

from ctreg.data.scan import RegionOfInterest, Scan
from ctreg.errors import InputError
from ctreg.geometry.grid import Grid
from ctreg.geometry.volume import Volume
from ctreg.radiotherapy.rasterization import create_roi_mask

REGION_MARGIN_MM = 12.0
"""Includes a region's own edges in the registration."""

EXCLUDE_MARGIN_MM = 3.0
"""Excludes the edges of an excluded region too."""

MAX_ROI_VOXEL_COUNT = 2**21


def _create_dilated_mask(roi: RegionOfInterest, scan: Grid, grid: Grid, margin_mm: float, option: str) -> Tensor:
    """Return `roi` on `grid`, dilated by `margin_mm`. `option` names it in an error."""
    if isinstance(roi, Volume):
        masks = [roi.with_data((roi.data > 0).float())]
    else:
        masks = [
            create_roi_mask(structure.contours, scan, MAX_ROI_VOXEL_COUNT) for structure in roi if structure.contours
        ]
    union = torch.zeros(1, 1, *grid.shape, dtype=torch.bool)
    for mask in masks:
        union |= mask.resample_to(grid, padding="zeros").data > 0.1
    if not union.any():
        raise InputError(f"{option} covers no part of its scan's anatomy")
    distance_mm = ndimage.distance_transform_edt(~union[0, 0].numpy(), grid.spacing_mm)
    return torch.from_numpy(distance_mm <= margin_mm)[None, None]


def compute_registration_mask(scan: Scan, reference: Volume) -> Tensor:
    """Compute the mask that is 1 inside `scan.region` and outside `scan.exclude`, and 0 elsewhere.

    Args:
        scan: the scan with its regions, either of which may be None.
        reference: a volume in that scan's frame, whose grid, dtype and device the result has.

    Raises:
        InputError: if a region or the result is empty.
    """
    mask = torch.ones(1, 1, *reference.grid.shape, dtype=torch.bool)
    if scan.region is not None:
        mask &= _create_dilated_mask(scan.region, scan.grid, reference.grid, REGION_MARGIN_MM, "--region")
    if scan.exclude is not None:
        mask &= ~_create_dilated_mask(scan.exclude, scan.grid, reference.grid, EXCLUDE_MARGIN_MM, "--exclude")
    if not mask.any():
        raise InputError("--exclude leaves nothing to match")
    return mask.to(reference.data)
