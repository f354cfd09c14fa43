import numpy as np

from ctreg.geometry.grid import Grid
from ctreg.ops.affine import create_affine, transform_points
from helpers import create_random_grid, for_each_seed


@for_each_seed
def test_canonical_grid_covers_the_scan_with_axes_near_lps(seed):
    grid = create_random_grid(np.random.default_rng(seed))
    canonical = grid.to_canonical_isotropic(3)
    index = transform_points(canonical.lps_to_index, grid.corners_lps)
    assert (index > -0.51).all() and (index < np.array(canonical.shape) - 0.49).all()
    assert np.allclose(canonical.spacing_mm, 3) and (canonical.steps_mm.diagonal() > 1).all()


@for_each_seed
def test_canonical_grid_is_invariant_to_axis_order_and_flips(seed):
    grid = create_random_grid(np.random.default_rng(seed))
    flipped = grid.index_to_lps @ create_affine(np.diag([-1, 1, 1]), (grid.shape[0] - 1, 0, 0))
    permuted = Grid(tuple(grid.shape[i] for i in (2, 0, 1)), flipped[:, [2, 0, 1, 3]])
    assert permuted.to_canonical_isotropic(2.5).is_close(grid.to_canonical_isotropic(2.5))


@for_each_seed
def test_cropping_to_the_corners_of_a_subgrid_returns_that_subgrid(seed):
    grid = create_random_grid(np.random.default_rng(seed))
    box = grid.get_subgrid((2, 3, 4), (10, 20, 15))
    assert grid.crop_to_points(box.corners_lps).is_close(box)
