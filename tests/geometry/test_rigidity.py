import numpy as np
import torch

from ctreg.geometry.field import Field
from ctreg.geometry.grid import Grid
from ctreg.geometry.rigidity import fit_locally_rigid, fit_rigid
from ctreg.ops.affine import transform_points
from ctreg.simulation.motion import sample_affine
from helpers import create_random_grid, for_each_seed


def compute_displacement(linear, grid):
    """Compute the displacement of the affine `linear` on `grid`, (X, Y, Z, 3) in voxels."""
    return Field.from_linear(linear, grid, torch.zeros(1)).with_linear(np.eye(4)).deformation[0].movedim(0, -1)


def create_normal_equations(rng, motion, density=0.2):
    """Constrain a proportion `density` of the voxels to `motion` along one random direction, as an edge does."""
    normals = torch.from_numpy(
        rng.normal(size=(*motion.shape, 1)) * (rng.uniform(size=(*motion.shape[:3], 1, 1)) < density)
    )
    hessian = (normals @ normals.mT).float()
    return hessian, (hessian @ motion[..., None])[..., 0]


@for_each_seed
def test_rigid_fit_recovers_motion_from_edge_constraints_on_an_oblique_grid(seed):
    rng = np.random.default_rng(seed)
    grid = create_random_grid(rng).to_canonical_isotropic(8)
    expected = sample_affine(rng, grid.center_lps, 1, 5)
    fitted = fit_rigid(*create_normal_equations(rng, compute_displacement(expected, grid)), grid)
    assert (
        np.abs(transform_points(fitted, grid.corners_lps) - transform_points(expected, grid.corners_lps)).max() < 0.05
    )


@for_each_seed
def test_locally_rigid_fit_separates_two_bodies_and_decays_without_constraints(seed):
    rng, grid = np.random.default_rng(seed), Grid.from_center((60, 9, 11), 10)
    left, right = (compute_displacement(sample_affine(rng, grid.center_lps, 1, 5), grid) for _ in range(2))
    hessian, right_hand_side = create_normal_equations(rng, torch.cat([left[:15], right[15:]]), density=0.8)
    hessian[30:], right_hand_side[30:] = 0, 0
    fitted = fit_locally_rigid(hessian, right_hand_side, sigma=1.5, damping=1e-4)
    assert (fitted - left)[:8].abs().max() < 0.01 and (fitted - right)[22:30].abs().max() < 0.01
    assert fitted[45:].abs().max() < 1e-3
