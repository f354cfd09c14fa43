import numpy as np
import pytest
import torch
from scipy import ndimage

from ctreg.geometry.grid import Grid
from ctreg.geometry.volume import Volume
from helpers import create_random_grid, create_random_volume, for_each_seed


@for_each_seed
@pytest.mark.parametrize("kind", ["oblique", "finer", "coarser"])
def test_resampling_matches_scipy(seed, kind):
    rng = np.random.default_rng(seed)
    volume = create_random_volume(rng, create_random_grid(rng))
    grid = (
        create_random_grid(rng)
        if kind == "oblique"
        else volume.grid.to_canonical_isotropic(0.7 if kind == "finer" else 5)
    )
    matrix = volume.grid.lps_to_index @ grid.index_to_lps
    expected = ndimage.affine_transform(
        volume.data[0, 0].numpy(), matrix, output_shape=grid.shape, order=1, mode="nearest"
    )
    assert np.allclose(volume.resample_to(grid, antialias=False).data[0, 0], expected, atol=2e-4)


def test_antialiasing_suppresses_stripes_on_a_coarser_grid():
    stripes = Volume((torch.arange(120) % 2).float().expand(1, 1, 30, 30, 120), Grid.from_center((30, 30, 120), 1))
    assert (stripes.resample_to(Grid.from_center((8, 8, 30), 3, (0, 0, 0.5))).data - 0.5).abs().max() < 0.06


def test_zero_padding_leaves_the_interior_unchanged():
    ones = Volume(torch.ones(1, 1, 10, 12, 14), Grid.from_center((10, 12, 14), 2))
    padded = ones.resample_to(ones.grid.pad(6), padding="zeros")
    assert padded.data.sum() == ones.data.sum()
    assert padded.compute_bounding_box().is_close(ones.grid)
