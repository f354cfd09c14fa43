"""The planning CT, deformed to the anatomy of a fraction."""

import numpy as np

from ctreg.data.scan import Scan
from ctreg.geometry.field import Field
from ctreg.geometry.grid import Grid
from ctreg.geometry.volume import Volume
from ctreg.ops.affine import transform_points
from ctreg.registration.lung_density import compute_lung_volume_ratio
from ctreg.registration.pipeline import Registration
from ctreg.tissue import AIR_HU, LUNG_RANGE_HU, TISSUE_THRESHOLD_HU, WATER_HU
from ctreg.transforms.anatomy import segment_couch
from ctreg.transforms.warping import warp_image

COUCH_SPACING_MM = 2.0


def create_deformed_ct_grid(ct: Grid, ct_to_cbct: np.ndarray, cbct: Grid) -> Grid:
    """Create a grid with the CT's matrix and spacing along the CBCT's axes, and the extra slices that a tilt needs.

    Args:
        ct: the grid of the planning CT.
        ct_to_cbct: the 4×4 linear part of the registration, in LPS mm.
        cbct: the grid of the CBCT, in whose frame the result lies.
    """
    axes = cbct.steps_mm / cbct.spacing_mm
    aligned_ct = ct.apply_affine(ct_to_cbct)
    axis_order = aligned_ct.find_nearest_axes(axes)
    grid = Grid.from_center(np.array(ct.shape)[axis_order], ct.spacing_mm[axis_order], aligned_ct.center_lps, axes)
    spanned_slices = np.ptp(transform_points(grid.lps_to_index, aligned_ct.corners_lps)[:, 0])
    margin_slices = max(round((spanned_slices - grid.shape[0]) / 2), 0)
    return grid.get_subgrid((-margin_slices, 0, 0), np.add(grid.shape, (margin_slices, 0, 0)))


def compute_deformed_ct(ct: Volume, moving_to_fixed: Field, grid: Grid) -> Volume:
    """Warp the planning CT into the moving scan's frame. Voxels that map outside it are air.

    Args:
        ct: the fixed scan, in HU.
        moving_to_fixed: the inverse field of the registration.
        grid: the output grid, in the moving scan's frame.
    """
    return warp_image(moving_to_fixed.resample_approximately(grid), ct, fill_value=AIR_HU)


def conserve_lung_mass(ct: Volume, registration: Registration) -> Volume:
    """Divide the density of the lungs by their local change of volume, if the registration found a deep breath.

    Args:
        ct: the fixed scan in HU, on any grid.
        registration: its registration.
    """
    pair = registration.preprocessed.corrected_pair
    if pair is None or (lungs := pair.context.sliding_lungs) is None:
        return ct
    volume_ratio = compute_lung_volume_ratio(lungs, registration.transform.coarse_forward).to(ct.data.device)
    box = ct.grid.crop_to_points(lungs.compute_bounding_box().corners_lps)
    scaled = ct.with_data(ct.data.clone())
    cropped = scaled.crop(box).data
    hu = cropped.float()
    aerated_weight = (hu / LUNG_RANGE_HU[1]).clamp_(0, 1)  # Vessels and tumors keep their density.
    hu = hu.lerp(((hu - AIR_HU) / volume_ratio.resample_to(box).data + AIR_HU).clamp_(max=WATER_HU), aerated_weight)
    cropped.copy_(hu if cropped.is_floating_point() else hu.round_())
    return scaled


def split_couch(scan: Scan) -> tuple[Volume, Volume | None]:
    """Return the image of `scan` with air in place of the couch, and the couch alone, cropped; None without one."""

    def compute_couch_mask() -> Volume:
        hu, fov = scan.get_hu_and_fov(COUCH_SPACING_MM)
        return hu.with_data(segment_couch(hu, fov.data > 0.5)[0])

    ct, mask = scan.image, scan.get_cached("couch_mask", compute_couch_mask)
    if not mask.data.any():
        return ct, None
    patient = ct.with_data(ct.data.clone())
    cropped = patient.crop(ct.grid.crop_to_points(mask.compute_bounding_box().corners_lps))
    is_couch = (mask.to(ct.data.device).resample_to(cropped.grid).data > 0.5) & (cropped.data > AIR_HU)
    couch = cropped.with_data(cropped.data.masked_fill(~is_couch, AIR_HU))
    cropped.data.masked_fill_(is_couch, AIR_HU)
    return patient, couch


def insert_rigid_couch(deformed_ct: Volume, couch: Volume, fixed_to_moving: np.ndarray) -> None:
    """Draw the couch into the air of a deformed CT, in place.

    Args:
        deformed_ct: the patient in HU, in the moving frame.
        couch: the couch in HU, surrounded by air, in the fixed frame.
        fixed_to_moving: the 4×4 linear part of the registration, in LPS mm.
    """
    aligned = Volume(couch.data.to(deformed_ct.data.device) - AIR_HU, couch.grid.apply_affine(fixed_to_moving))
    cropped = deformed_ct.crop(deformed_ct.grid.crop_to_points(aligned.grid.corners_lps))
    couch_hu = aligned.resample_to(cropped.grid, padding="zeros", antialias=False).data.add_(AIR_HU).round_()
    is_visible = (cropped.data < TISSUE_THRESHOLD_HU) & (couch_hu > cropped.data)
    cropped.data.copy_(couch_hu.where(is_visible, cropped.data))
