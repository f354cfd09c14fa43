import numpy as np
import pytest
import torch
from scipy import ndimage
from torch.nn import functional

from ctreg.ops.filters import compute_box_max, compute_box_sum, compute_laplacian, downsample, gaussian_blur, upsample
from helpers import for_each_seed

DATA = torch.rand(1, 2, 6, 10, 14, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("width", [3, 9, 15])
def test_box_sum_matches_scipy(width):
    expected = ndimage.uniform_filter(DATA.numpy(), width, mode="constant", axes=(2, 3, 4)) * width**3
    assert np.allclose(compute_box_sum(DATA, width), expected, rtol=1e-4)


@for_each_seed
def test_box_max_matches_scipy(seed):
    data = torch.from_numpy(np.random.default_rng(seed).normal(size=(7, 2, 11)))
    assert np.array_equal(compute_box_max(data, 5), ndimage.maximum_filter(data, 5, mode="nearest"))


def test_laplacian_matches_scipy():
    assert np.allclose(compute_laplacian(DATA)[0, 0], -ndimage.laplace(DATA[0, 0].numpy(), mode="nearest"), atol=1e-5)


def test_downsample_and_upsample_match_torch():
    assert torch.allclose(downsample(DATA), functional.avg_pool3d(DATA, 2), atol=1e-6)
    assert torch.allclose(upsample(DATA), functional.interpolate(DATA, scale_factor=2, mode="trilinear"), atol=1e-6)


def test_gaussian_blur_preserves_a_constant():
    assert torch.allclose(gaussian_blur(torch.full_like(DATA, 3), 2.0), torch.tensor(3.0))
