"""The recognition of a head-and-neck CT, and the flexion of its neck."""

import numpy as np
import pytest
import torch
from scipy.spatial.distance import pdist

from ctreg.geometry.field import Field
from ctreg.geometry.grid import Grid
from ctreg.geometry.volume import Volume
from ctreg.simulation.conebeam import ConeBeamGeometry
from ctreg.simulation.motion import simulate_neck_flexion
from ctreg_vxmpp.anatomy import Anatomy
from ctreg_vxmpp.example import phantom_ct
from helpers import CPU

GRID = Grid.from_center((60, 40, 64), 6)
X, Y, Z = ConeBeamGeometry(np.zeros(3), 0, 0).compute_center_offsets(GRID, CPU)


@pytest.mark.parametrize("seed", range(3))
def test_head_turns_rigidly_and_the_shoulders_stay(seed):
    rng = np.random.default_rng(seed)
    rotation_degrees = np.array([12, *rng.uniform(-6, 6, 2)])
    field = Field.from_displacement(simulate_neck_flexion(torch.cat([X, Y, Z], 1), np.zeros(3), rotation_degrees), GRID)
    head_lps, shoulders_lps = (rng.uniform(-40, 40, (30, 3)) + (0, 0, height_mm) for height_mm in (130, -140))
    assert np.allclose(field.map_points(shoulders_lps), shoulders_lps, atol=0.05)
    assert np.allclose(pdist(field.map_points(head_lps)), pdist(head_lps), atol=0.05)
    assert np.linalg.norm(field.map_points(head_lps) - head_lps, axis=1).mean() > 20
    assert field.compute_jacobian().data.min() > 0.4


def test_ct_with_a_head_is_centered_on_its_neck():
    is_body = torch.where(Z < -60, torch.hypot(X / 170, Y / 100) < 1, torch.hypot(X, Y) < torch.where(Z < 20, 50, 75))
    anatomy = Anatomy.from_ct(Volume(torch.where(is_body & (Z < 170), 20.0, -1000), GRID), 4)
    assert anatomy.is_head_and_neck
    assert np.allclose(-anatomy.volume.grid.center_lps, (0, 0, -25), atol=5)


def test_chest_ct_is_not_head_and_neck():
    assert not Anatomy.from_ct(phantom_ct(spacing_mm=6), 4).is_head_and_neck
