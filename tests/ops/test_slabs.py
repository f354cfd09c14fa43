import pickle

import numpy as np
import pytest
import torch
from scipy import ndimage

from ctreg.geometry.inverse import invert_field
from ctreg.geometry.volume import Volume
from ctreg.io.images import read_field, read_image, write_field, write_image
from ctreg.metrics.papers import compute_ssim_map
from ctreg.metrics.scores import compute_field_statistics
from ctreg.ops import slabs
from ctreg.ops.filters import gaussian_blur
from ctreg.registration.similarity import compute_normal_equations
from helpers import (
    CPU,
    create_random_field,
    create_random_grid,
    create_random_volume,
    for_each_seed,
    sample_inner_points,
)


@pytest.fixture
def enable_thin_slabs(monkeypatch):
    """A function that reduces the slab size, so that even a small volume is split into many slabs."""
    return lambda: monkeypatch.setattr(slabs, "CPU_SLAB_VOXELS", 3000)


@for_each_seed
def test_results_are_independent_of_the_slab_size(seed, enable_thin_slabs):
    rng = np.random.default_rng(seed)
    grid, oblique_grid = create_random_grid(rng).resize((26, 22, 30)), create_random_grid(rng)
    field = create_random_field(rng, grid)
    volume, second_volume = create_random_volume(rng, grid), create_random_volume(rng, grid)

    def compute_results():
        equations = compute_normal_equations(volume.data, second_volume.data, second_volume.data.abs(), 0.5)
        statistics = compute_field_statistics(field)
        return {
            "blur": gaussian_blur(volume.data, (2, 0.7, 1)),
            "oblique": volume.resample_to(oblique_grid).data,
            "finer": volume.resample_to(grid.resize((41, 30, 33)).pad(5), "zeros").data,
            "coarser": volume.resample_to(grid.resize((17, 15, 21))).data,
            "warp": field.warp_volume(volume).data,
            "jacobian": field.compute_jacobian().data,
            "ssim": compute_ssim_map(volume.data.sigmoid(), second_volume.data.sigmoid()),
            "inverse": invert_field(field).deformation,
            "negative_gradient": equations.negative_gradient,
            "hessian": equations.hessian,
            **statistics.to_json(),
        }

    expected = compute_results()
    enable_thin_slabs()
    assert len(slabs.split_into_slabs(grid.shape, CPU)) > 5
    for name, value in compute_results().items():
        assert np.allclose(value, expected[name], rtol=1e-4, atol=0.02 if name == "inverse" else 2e-4), name


def test_banded_gaussian_blur_matches_scipy():
    data, sigma = torch.rand(1, 1, 90, 70, 130, generator=torch.Generator().manual_seed(0)), (1.5, 6, 0.6)
    sums, weights = (
        ndimage.gaussian_filter(x, sigma, mode="constant", truncate=6) for x in (data[0, 0], np.ones((90, 70, 130)))
    )
    assert np.allclose(gaussian_blur(data, sigma)[0, 0], sums / weights, atol=1e-4)


@for_each_seed
@pytest.mark.parametrize("oblique", [False, True])
def test_lazy_resampling_matches_eager_resampling(seed, oblique, enable_thin_slabs, tmp_path):
    rng = np.random.default_rng(seed)
    field = create_random_field(rng, create_random_grid(rng), 2)
    grid = create_random_grid(rng) if oblique else field.grid.resize((31, 40, 37))
    volume = create_random_volume(rng, grid)
    points = sample_inner_points(rng, grid.pad(90))
    eager = field.resample_to(grid)
    enable_thin_slabs()
    lazy = pickle.loads(pickle.dumps(field.resample_lazily(grid)))
    write_field(tmp_path / "field.nii.gz", lazy)
    assert lazy.source.deformation.numel() == field.deformation.numel()
    assert np.allclose(lazy.map_points(points), eager.map_points(points), atol=1e-3)
    assert np.allclose(lazy.warp_volume(volume).data, eager.warp_volume(volume).data, atol=1e-3)
    assert np.allclose(
        read_field(tmp_path / "field.nii.gz").compute_displacement_lps(), eager.compute_displacement_lps(), atol=1e-3
    )
    assert compute_field_statistics(lazy).min_jacobian == pytest.approx(
        compute_field_statistics(eager).min_jacobian, abs=1e-3
    )


def test_image_written_in_slabs_round_trips(enable_thin_slabs, tmp_path):
    rng = np.random.default_rng(0)
    volume = create_random_volume(rng, create_random_grid(rng))
    enable_thin_slabs()
    write_image(tmp_path / "image.nii.gz", volume)
    assert torch.equal(read_image(tmp_path / "image.nii.gz").data, volume.data)


def test_volume_ml_of_boolean_and_partial_volume_masks():
    grid = create_random_grid(np.random.default_rng(0))
    ones, expected_ml = torch.ones(1, 1, *grid.shape), grid.extent_mm.prod() / 1000
    assert (Volume(ones.bool(), grid).volume_ml, Volume(ones / 4, grid).volume_ml) == pytest.approx(
        (expected_ml, expected_ml / 4)
    )
