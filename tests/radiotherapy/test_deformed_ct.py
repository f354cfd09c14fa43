"""The deformed CT's couch and lung density, and lung contours around tissue that turned solid."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch

from ctreg.data.scan import Scan
from ctreg.data.structures import Structure
from ctreg.geometry.field import Field
from ctreg.geometry.grid import Grid
from ctreg.geometry.volume import Volume
from ctreg.ops.affine import create_affine
from ctreg.radiotherapy.consolidation import describe_solid_lung
from ctreg.radiotherapy.deformed_ct import compute_deformed_ct, conserve_lung_mass, insert_rigid_couch, split_couch
from ctreg.registration.changed_tissue import ChangedTissue
from ctreg.registration.constraints import PairContext
from ctreg.results.regions import ChangedRegion
from ctreg.simulation.conebeam import ConeBeamGeometry
from helpers import CPU

GRID = Grid.from_center((100, 110, 40), 2)
X, Y, Z = ConeBeamGeometry(np.zeros(3), 0, 0).compute_center_offsets(GRID, CPU)
RADIUS_MM = torch.hypot(X, Y)
IS_LUNG, IS_BODY = RADIUS_MM < 40, RADIUS_MM < 70
IS_COUCH = ((Y - 90).abs() < 2) & (X.abs() < 80)
CT = Volume(torch.where(IS_LUNG, -800, torch.where(IS_BODY, 20, torch.where(IS_COUCH, -100, -1000))).short(), GRID)


def test_couch_moves_rigidly_while_the_patient_deforms():
    fixed_to_moving = create_affine(shift=(0, 6, 0))
    waves = Field.from_displacement(torch.cat([0 * X, 5 * torch.sin(X / 15), 0 * Z], dim=1), GRID)
    inverse = Field(waves.deformation, GRID, np.linalg.inv(fixed_to_moving))
    patient, couch = split_couch(Scan(CT))
    deformed = compute_deformed_ct(patient, inverse, GRID)
    insert_rigid_couch(deformed, couch, fixed_to_moving)
    is_below = Y > 86
    assert torch.equal(deformed.data[is_below], CT.data.roll(3, 3)[is_below])
    assert torch.equal(deformed.data[Y < 80], compute_deformed_ct(CT, inverse, GRID).data[Y < 80])
    assert (CT.data[IS_COUCH] == -100).all()


def test_scan_without_a_couch_is_not_split():
    scan = Scan(CT.with_data(CT.data.masked_fill(IS_COUCH, -1000)))
    assert split_couch(scan) == (scan.image, None)


@pytest.mark.parametrize(("has_deep_breath", "expected_hu"), [(True, -900), (False, -800)])
def test_lung_of_a_deep_breath_keeps_its_mass(has_deep_breath, expected_hu):
    context = PairContext(sliding_lungs=Volume(IS_LUNG.float(), GRID) if has_deep_breath else None)
    doubling = Field.from_displacement(torch.cat([0 * X, 0 * Y, Z], dim=1), GRID)
    registration = SimpleNamespace(
        preprocessed=SimpleNamespace(corrected_pair=SimpleNamespace(context=context)),
        transform=SimpleNamespace(coarse_forward=doubling),
    )
    scaled = conserve_lung_mass(CT, registration).data
    assert (scaled[IS_LUNG] == expected_hu).all()
    assert torch.equal(scaled[~IS_LUNG], CT.data[~IS_LUNG])


def create_cylinder(number, name, radius_mm):
    angles = np.linspace(0, 2 * np.pi, 60, endpoint=False)
    circle = radius_mm * np.c_[np.cos(angles), np.sin(angles)]
    return Structure(number, name, [np.c_[circle, np.full(60, z)] for z in np.arange(-39, 40, 2)])


@pytest.mark.parametrize("change_hu", [800, -800])
def test_lung_structures_and_labels_around_solid_tissue_are_named(change_hu):
    lesion = Volume(((X**2 + Y**2 + Z**2) < 20**2).short(), GRID)
    region = ChangedRegion(volume_ml=33.5, center_lps=[0, 0, 0], change_hu=change_hu)
    slice_first = Volume(CT.data.permute(0, 1, 4, 3, 2), Grid(GRID.shape[::-1], GRID.index_to_lps[:, [2, 1, 0, 3]]))
    structures = [create_cylinder(1, "Lung", 40), create_cylinder(2, "Body", 70)]
    scan = Scan(slice_first, labels=Volume(7 * IS_LUNG.short(), GRID), structures=structures)
    warnings = describe_solid_lung(scan, ChangedTissue(lesion, [region], CT))
    assert len(warnings) == (change_hu > 0)
    assert all("Lung (34 ml); label 7 (34 ml)." in warning for warning in warnings)
