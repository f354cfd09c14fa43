"""Ray tracing along the beams."""

import numpy as np
import pytest
import torch

from ctreg.geometry.volume import Volume
from ctreg.radiotherapy.beams import Rays, average_outline_changes
from dicom_files import get_voxel_positions
from helpers import create_random_grid, for_each_seed


@for_each_seed
def test_wepl_and_surface_distance_of_a_water_sphere_equal_its_radius(seed):
    rng = np.random.default_rng(seed)
    grid = create_random_grid(rng).pad(30)
    grid = grid.resize(2 * np.array(grid.shape))
    depth_mm = 40 - np.linalg.norm(get_voxel_positions(grid) - grid.center_lps, axis=-1)
    density = depth_mm.clip(-1.5, 1.5) / 3 + 0.5
    hu = Volume(torch.from_numpy(1000 * density - 1000).float()[None, None], grid)
    directions = rng.normal(size=(5, 3))
    rays = Rays(grid.center_lps[None], directions / np.linalg.norm(directions, axis=1, keepdims=True))
    assert np.allclose(rays.compute_surface_distances_mm(hu), 40, atol=0.2)
    assert np.allclose(rays.compute_wepl_mm(hu), 40, atol=1)


def test_outlier_ray_is_excluded_from_the_outline_change():
    assert average_outline_changes(np.array([[0.1, -0.1, 0, -120], [-6, -8, -7, -7]])) == pytest.approx([0, -7])
