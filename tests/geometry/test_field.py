"""Resampling, composition, inversion and Jacobians of fields."""

import numpy as np
import torch

from ctreg.geometry.field import Field
from ctreg.geometry.inverse import invert_field
from ctreg.geometry.jacobian import ALL_CORNERS, compute_min_determinant
from ctreg.ops.affine import create_affine
from ctreg.ops.sampling import add_affine_displacement
from helpers import (
    compute_rms,
    create_random_field,
    create_random_grid,
    for_each_seed,
    sample_inner_points,
)


@for_each_seed
def test_resampling_preserves_the_map(seed):
    rng = np.random.default_rng(seed)
    field = create_random_field(rng, create_random_grid(rng))
    points = sample_inner_points(rng, field.grid)
    other_grid = create_random_grid(rng).to_canonical_isotropic(1.0)
    assert compute_rms(field.resample_to(other_grid).map_points(points) - field.map_points(points)) < 0.03


@for_each_seed
def test_precompose_applies_the_step_first(seed):
    rng = np.random.default_rng(seed)
    grid = create_random_grid(rng)
    field, step = create_random_field(rng, grid), Field(create_random_field(rng, grid).deformation, grid, np.eye(4))
    points = sample_inner_points(rng, grid)
    assert (
        compute_rms(field.precompose(step.deformation).map_points(points) - field.map_points(step.map_points(points)))
        < 0.05
    )


@for_each_seed
def test_inverse_is_consistent_inside_and_outside_the_grid(seed):
    rng = np.random.default_rng(seed)
    field = create_random_field(rng, create_random_grid(rng))
    points = sample_inner_points(rng, field.grid.pad(150), 500)
    assert compute_rms(invert_field(field).map_points(field.map_points(points)) - points) < 0.06


def test_inversion_converges_where_fixed_point_iteration_diverges():
    grid = create_random_grid(np.random.default_rng(0))
    field = Field(
        add_affine_displacement(torch.zeros(1, 3, *grid.shape), create_affine(np.diag([2.5, 0, -0.7]))), grid, np.eye(4)
    )
    points = sample_inner_points(np.random.default_rng(1), grid)
    assert compute_rms(invert_field(field).map_points(field.map_points(points)) - points) < 0.05


@for_each_seed
def test_corner_determinants_equal_the_affine_determinant(seed):
    matrix = np.random.default_rng(seed).normal(0, 0.3, (3, 3))
    displacement = add_affine_displacement(torch.zeros(1, 3, 5, 6, 7), create_affine(matrix))
    assert np.allclose(compute_min_determinant(displacement, ALL_CORNERS), np.linalg.det(matrix + np.eye(3)), atol=1e-4)


def test_one_voxel_fold_is_detected_in_every_slab():
    for row in range(1, 12):
        displacement = torch.zeros(1, 3, 13, 256, 256)
        displacement[0, 0, row, 9, 9] = 1.5
        assert compute_min_determinant(displacement).min() == -0.5
