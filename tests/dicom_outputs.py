"""The DICOM outputs of a registration, and their comparison with plastimatch."""

from ctreg.io.images import read_labels
from ctreg.radiotherapy.rasterization import create_roi_mask

WARPED_DOSE_NAME = "fixed_dose_on_moving.dcm"
PROPAGATED_STRUCTURES_NAME = "fixed_structures_on_moving.dcm"
OBJECT_NAMES = [
    WARPED_DOSE_NAME,
    PROPAGATED_STRUCTURES_NAME,
    "deformed_ct_structures.dcm",
    "registration.dcm",
    "rigid_registration.dcm",
    "dose_of_the_day.dcm",
]

RIGID_ONLY = {"network": False, "refine": False}
"""The options that disable the deformable stages."""


def compute_dice(first_mask, second_mask):
    return float(2 * (first_mask & second_mask).sum() / (first_mask.sum() + second_mask.sum()))


def compute_rasterization_dice(structure, scan_grid, mask_directory):
    """Return the Dice of ctreg's mask of `structure`, drawn on `scan_grid`, and plastimatch's in `mask_directory`."""
    reference = read_labels(mask_directory / f"{structure.name}.nii.gz")
    mask = create_roi_mask(structure.contours, scan_grid).resample_to(reference.grid, "zeros", antialias=False)
    return compute_dice(reference.data > 0, mask.data > 0.5)
