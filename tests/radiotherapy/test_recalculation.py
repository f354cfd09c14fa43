"""Accepting or rejecting a dose as a recalculation of the plan."""

import pytest
import torch

from ctreg.data.dose import Dose
from ctreg.geometry.grid import Grid
from ctreg.geometry.volume import Volume
from ctreg.ops.affine import create_affine
from ctreg.radiotherapy.recalculation import find_rejection_reason
from dicom_files import compute_beam_dose, create_dataset, create_slice_grid, get_voxel_positions

GRID = create_slice_grid(Grid.from_center((100, 100, 100), 1, (30, 0, 60)), spacing_mm=(2, 2, 2))


@pytest.mark.parametrize(
    ("plan_uid", "scale", "offset_mm", "is_couch_known", "is_accepted"),
    [
        ("1.2", 1.06, 1, True, True),
        ("1.1", 1, 25, False, True),
        ("1.2", 1, 25, False, False),
        ("1.1", 1, 40, True, False),
        ("1.2", 0.8, 0, True, False),
        ("1.1", 1 / 30, 0, True, False),
    ],
)
def test_recalculation_must_resemble_the_plan_in_the_room(plan_uid, scale, offset_mm, is_couch_known, is_accepted):
    values = torch.from_numpy(compute_beam_dose(get_voxel_positions(GRID))).float()[None, None]
    planned = Dose(Volume(values, GRID), plan_references=[create_dataset(ReferencedSOPInstanceUID="1.1")])
    couch_transform = create_affine(shift=(9, -50, 3))
    grid = GRID.apply_affine(create_affine(shift=(offset_mm, 0, 0)) @ couch_transform)
    dose = Dose(Volume(scale * values, grid), plan_references=[create_dataset(ReferencedSOPInstanceUID=plan_uid)])
    assert (find_rejection_reason(dose, planned, couch_transform, is_couch_known) is None) == is_accepted
