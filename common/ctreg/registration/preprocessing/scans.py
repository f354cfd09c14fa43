"""Preprocessing of two CTs or CBCTs of one patient into an image pair."""

from collections.abc import Sequence

import numpy as np
from torch import Tensor

from ctreg.data.scan import Scan
from ctreg.errors import InputError
from ctreg.geometry.volume import Volume
from ctreg.ops.filters import compute_box_sum, downsample
from ctreg.registration.constraints import PairContext
from ctreg.registration.pair import ImagePair, append_fov, split_fov
from ctreg.threads import run_parallel
from ctreg.tissue import MIN_SHADED_TISSUE_HU
from ctreg.transforms.anatomy import remove_couch, segment_bones
from ctreg.transforms.intensity import apply_window, invert_window, require_hu, restore_clipped_range

MIN_TISSUE_ML = 20
CROP_MARGIN_MM = 14


def create_input_channels(hu: Volume, fov: Tensor, window_hu: Sequence[float]) -> Volume:
    """Window a scan and append its FOV, which fades out over its last two voxels, where a CBCT is least reliable.

    Args:
        hu: the scan in HU.
        fov: (1, 1, X, Y, Z) on the same grid, from 0 to 1.
        window_hu: the CT numbers that map to 0 and 1.
    """
    faded_fov = (compute_box_sum(fov, 3) * (2 / 27)).sub_(1).clamp_(min=0).mul_(fov)
    return hu.with_data(append_fov(apply_window(hu.data, *window_hu), faded_fov))


def preprocess_scan(scan: Scan, spacing_mm: float, window_hu: Sequence[float]) -> Volume:
    """Resample a scan, crop it to the bounding box of its tissue, remove the couch and window it.

    Args:
        scan: a CT or CBCT in HU.
        spacing_mm: the isotropic spacing of the result.
        window_hu: the CT numbers that map to 0 and 1.

    Returns:
        The image and its FOV, in the form of `append_fov`, on a grid with even sizes.

    Raises:
        InputError: if the scan is not in HU, or has less than `MIN_TISSUE_ML` of tissue.
    """
    require_hu(scan.image.data, scan.name)
    restored = restore_clipped_range(scan.image.data)
    if restored is not scan.image.data:
        scan = Scan(scan.image.with_data(restored), name=scan.name)
    hu, fov = (volume.to(scan.image.data.device) for volume in scan.get_hu_and_fov(spacing_mm))
    # Most of a 6-voxel cube must be tissue, which excludes the couch's thin shell.
    is_tissue = compute_box_sum(downsample((hu.data > MIN_SHADED_TISSUE_HU).float()), 3) > 20
    tissue = Volume(is_tissue, hu.grid.downsample())
    if tissue.volume_ml < MIN_TISSUE_ML:
        raise InputError(f"{scan.name} shows no anatomy: it is empty, uniform or only air")
    grid = hu.grid.crop_to_points(tissue.compute_bounding_box().corners_lps, margin_mm=CROP_MARGIN_MM)
    grid = grid.get_subgrid((0, 0, 0), np.add(grid.shape, np.mod(grid.shape, 2)))
    cropped_hu, cropped_fov = hu.resample_to(grid), fov.resample_to(grid, padding="zeros").data
    return create_input_channels(remove_couch(cropped_hu, cropped_fov > 0.5), cropped_fov, window_hu)


def to_hu_volume(scan: Volume, window_hu: Sequence[float]) -> Volume:
    """Convert `scan`, preprocessed with `window_hu`, to one channel in HU."""
    return scan.with_data(invert_window(split_fov(scan.data)[0], *window_hu))


def compute_bone_mask(scan: Volume, window_hu: Sequence[float]) -> Volume:
    """Segment the bones of `scan`, preprocessed with `window_hu`, as a float mask."""
    mask = segment_bones(to_hu_volume(scan, window_hu))
    return mask.with_data(mask.data.float())


def create_image_pair(scans: Sequence[Scan], spacing_mm: float, window_hu: Sequence[float]) -> ImagePair:
    """Preprocess two scans in parallel, and segment the fixed scan's bones. The fixed scan caches its results.

    Args:
        scans: the fixed and the moving scan.
        spacing_mm: the isotropic spacing of the pair.
        window_hu: the CT numbers that map to 0 and 1.
    """
    fixed_scan, moving_scan = scans
    cache_key = ("preprocessed", spacing_mm, *window_hu, fixed_scan.image.data.device)

    def preprocess_fixed_scan() -> tuple[Volume, Volume]:
        channels = preprocess_scan(fixed_scan, spacing_mm, window_hu)
        return channels, compute_bone_mask(channels, window_hu)

    (fixed, bone_mask), moving = run_parallel(
        lambda: fixed_scan.get_cached(cache_key, preprocess_fixed_scan),
        lambda: preprocess_scan(moving_scan, spacing_mm, window_hu),
    )
    context = PairContext(
        resolution_mm=max(float(np.cbrt(scan.grid.spacing_mm.prod())) for scan in scans),
        has_region=any(scan.region is not None for scan in scans),
        bone_mask=bone_mask,
        source_scans=scans,
    )
    return ImagePair(fixed, moving, window_hu=window_hu, context=context)
