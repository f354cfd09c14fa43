"""Conversion of `--steer` and `--keep_rigid` to the landmarks and masks that the stages read."""

from collections.abc import Iterator

import torch

from ctreg.data.case import Case
from ctreg.data.point_pairs import pair_points
from ctreg.data.scan import Scan
from ctreg.data.structures import Structure
from ctreg.errors import InputError
from ctreg.geometry.volume import Volume
from ctreg.io.guidance import MAX_CONTOURS
from ctreg.radiotherapy.rasterization import create_roi_mask
from ctreg.registration.constraints import UserConstraints
from ctreg.transforms.labels import get_label_values

MASK_SPACING_MM = 2.0
MAX_RASTERIZED_VOXELS = 2**21


def _resample_mask(mask: Volume, device: torch.device) -> Volume:
    """Return `mask` as a partial-volume mask on a canonical isotropic grid around its bounding box."""
    box = mask.compute_bounding_box()
    cropped = Volume(mask.crop(box).data.float().to(device), box)
    return cropped.resample_to(box.to_canonical_isotropic(MASK_SPACING_MM).pad(2 * MASK_SPACING_MM), padding="zeros")


def _create_label_mask(labels: Volume | None, value: int, scan: Scan) -> Volume:
    assert labels is not None
    return _resample_mask(labels.with_data(labels.data == value), scan.image.data.device)


def _create_structure_mask(structure: Structure, scan: Scan) -> Volume:
    mask = create_roi_mask(structure.contours, scan.grid, MAX_RASTERIZED_VOXELS) if structure.contours else None
    if mask is None or not mask.data.any():
        raise InputError(
            f"the structure {structure.name!r} encloses nothing, so neither --steer nor --keep_rigid can use it"
        )
    return _resample_mask(mask, scan.image.data.device)


def _create_rigid_masks(scan: Scan) -> list[Volume]:
    """Return one mask for each rigid body: each structure, or each value of the mask, of `--keep_rigid`."""
    region = scan.keep_rigid
    if not isinstance(region, Volume):
        return [_create_structure_mask(structure, scan) for structure in region or ()]
    values = sorted(get_label_values(region))
    if not 0 < len(values) <= MAX_CONTOURS:
        raise InputError(f"--keep_rigid needs a mask with 1 to {MAX_CONTOURS} values besides 0, not {len(values)}")
    return [_create_label_mask(region, value, scan) for value in values]


def create_user_constraints(case: Case) -> UserConstraints:
    """Create the landmark pairs, contour pairs and rigid masks that the options of `case` select.

    Raises:
        InputError: If a selected structure is empty, or the `--keep_rigid` mask has no or too many values.
    """
    fixed, moving, guidance = case.fixed, case.moving, case.guidance
    points = pair_points(fixed.points, moving.points) if guidance.points and fixed.points and moving.points else None
    contours = [
        (_create_label_mask(fixed.labels, value, fixed), _create_label_mask(moving.labels, value, moving))
        for value in guidance.labels
    ]
    contours += [
        (_create_structure_mask(fixed_structure, fixed), _create_structure_mask(moving_structure, moving))
        for fixed_structure, moving_structure in guidance.structures
    ]
    return UserConstraints(points, contours, _create_rigid_masks(fixed))


def describe_user_constraints(case: Case) -> Iterator[str]:
    """Yield a note for the user on each kind of constraint that `case` has."""
    if case.guidance:
        names = ["the points", *case.guidance.names] if case.guidance.points else case.guidance.names
        yield f"These steered the registration, so their scores are not an independent check: {', '.join(names)}."
    if case.fixed.keep_rigid is not None:
        yield "--keep_rigid constrained its structures to rigid motion, regardless of the image content there."
