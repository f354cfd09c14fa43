import numpy as np
import torch

from ctreg.geometry.grid import Grid
from ctreg.simulation.conebeam import ConeBeamGeometry, project_slices, reconstruct_slices, simulate_cone_beam
from ctreg.simulation.phantom import THORAX_CENTER_LPS, create_phantom


def test_reconstruction_inverts_projection_of_an_off_center_object():
    slices = torch.zeros(2, 64, 64)
    slices[0, 12:30, 35:45] = 1
    assert (reconstruct_slices(project_slices(slices)) - slices).abs().mean() < 0.01


def test_severity_scales_the_artifacts():
    ct, _ = create_phantom(Grid.from_center((84, 64, 60), 4, THORAX_CENTER_LPS))
    errors = []
    for severity in (0, 1):
        scan, fov_mask = simulate_cone_beam(
            ct, ConeBeamGeometry(np.array([20, 0, 80]), 260, 160, severity), np.random.default_rng(0)
        )
        assert (scan.data[~fov_mask] == -1000).all()
        errors.append((scan.data - ct.data)[fov_mask].abs().mean())
    assert errors[0] < 1 and 20 < errors[1] < 250


def test_fewer_views_give_stronger_streaks_without_a_bias():
    ct, _ = create_phantom(Grid.from_center((84, 64, 20), 4, THORAX_CENTER_LPS))
    deviations = []
    for view_count in (20, 60):
        geometry = ConeBeamGeometry(ct.grid.center_lps, 400, 60, severity=0, view_count=view_count)
        scan, fov_mask = simulate_cone_beam(ct, geometry, np.random.default_rng(0))
        errors_hu = (scan.data - ct.data)[fov_mask & (ct.data > -200)]
        assert errors_hu.mean().abs() < 5
        deviations.append(errors_hu.std())
    assert deviations[0] > 2 * deviations[1] > 5
