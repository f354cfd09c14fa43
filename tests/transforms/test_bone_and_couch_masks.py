import numpy as np
import pytest
import torch

from ctreg.geometry.grid import Grid
from ctreg.geometry.volume import Volume
from ctreg.simulation.conebeam import ConeBeamGeometry
from ctreg.transforms.anatomy import remove_couch, segment_bones
from ctreg.transforms.hounsfield import compute_hu_and_fov
from helpers import CPU

GRID = Grid.from_center((150, 130, 50), 2)
X, Y, Z = ConeBeamGeometry(np.zeros(3), 0, 0).compute_center_offsets(GRID, CPU)
BODY_RADIUS = torch.hypot(X / 130, Y / 90)
RIBS = (BODY_RADIUS > 0.8) & (BODY_RADIUS < 0.87) & (torch.sin(Z / 4) > 0.2)
VERTEBRA, HEART, KIDNEY = (torch.hypot(X - x, Y - y) < r for x, y, r in ((0, 54, 16), (10, -36, 28), (65, 40, 20)))
ARCH = ((torch.hypot(X, Y - 72) - 11).abs() < 2.5) & (Y > 64)
COUCH = ((Y - 105).abs() < 2) | ((Y - 120 + X**2 / 2000).abs() < 2)


def create_trunk():
    hu = torch.where(BODY_RADIUS < 1, 20.0, -1000)
    for mask, value in ((HEART, 400), (KIDNEY, 220), (VERTEBRA, 250), (RIBS | ARCH, 600)):
        hu[mask] = value
    return Volume(hu, GRID)


def test_bone_mask_includes_ribs_and_vertebra_and_excludes_enhanced_organs_and_couch():
    ct = create_trunk()
    bones = segment_bones(ct.with_data(ct.data.masked_fill(COUCH, 500)))
    bones = bones.with_data(bones.data.float()).resample_to(GRID).data > 0.5
    assert bones[RIBS].float().mean() > 0.9 and bones[VERTEBRA].float().mean() > 0.8
    assert not bones[HEART | COUCH].any() and bones[KIDNEY & (BODY_RADIUS < 0.7)].float().mean() < 0.01


def test_couch_removal_preserves_the_patient():
    ct = create_trunk()
    cleaned = remove_couch(ct.with_data(ct.data.masked_fill(COUCH, -100)), torch.ones_like(COUCH))
    assert torch.equal(cleaned.data, ct.data)


@pytest.mark.parametrize("axes", [(0, 1, 2), (2, 1, 0)])
def test_partially_filled_end_slices_are_outside_the_fov(axes):
    values = create_trunk().data + 1000
    for index, fill_ratio in ((0, 0.3), (1, 0.75), (-1, 0.5)):
        values[..., index] *= fill_ratio
    grid = Grid(tuple(GRID.shape[i] for i in axes), GRID.index_to_lps[:, [*axes, 3]])
    _, fov_weights = compute_hu_and_fov(Volume(values.permute(0, 1, *(2 + i for i in axes)) - 1000, grid), 2)
    assert fov_weights[0, 0, 75, 65].round().tolist() == [0, 0, *[1] * 47, 0]


def test_circular_fov_includes_air_clipped_to_the_padding_value():
    radius = torch.hypot(X, Y + 10)
    _, fov_weights = compute_hu_and_fov(create_trunk().with_data(create_trunk().data.where(radius < 105, -1000)), 2)
    assert (
        (BODY_RADIUS[radius < 95] > 1).any()
        and fov_weights[radius < 95].min() > 0.99
        and fov_weights[radius > 107].max() < 0.01
    )
