"""Random numbers on any device, drawn from one NumPy generator."""

import numpy as np
import torch
from torch import Tensor

from ctreg.geometry.grid import Grid
from ctreg.geometry.volume import Volume
from ctreg.ops.filters import gaussian_blur

BLUR_SIGMA_VOXELS = 1.2
BLUR_ATTENUATION = 8.8
"""The factor by which that blur reduces the standard deviation of white noise."""


def sample_white_noise(rng: np.random.Generator, shape: tuple[int, ...], device: torch.device) -> Tensor:
    """Sample standard normal noise.

    Args:
        rng: the generator that seeds torch's.
        shape: the shape of the result.
        device: the device of the result.
    """
    generator = torch.Generator(device).manual_seed(int(rng.integers(2**62)))
    return torch.randn(shape, generator=generator, device=device)


def sample_smooth_noise(
    rng: np.random.Generator, grid: Grid, scale_mm: float, channel_count: int, device: torch.device
) -> Tensor:
    """Sample spatially correlated noise with a standard deviation of 1, (1, channel_count, *grid.shape).

    Args:
        rng: the random generator.
        grid: the grid of the result.
        scale_mm: the approximate width of the noise's features.
        channel_count: the number of independent channels.
        device: the device of the result.
    """
    coarse_grid = grid.resize(np.minimum(np.ceil(grid.extent_mm / scale_mm * 3) + 1, grid.shape).astype(int))
    padded_noise = sample_white_noise(rng, (1, channel_count, *(n + 4 for n in coarse_grid.shape)), device)
    values = gaussian_blur(padded_noise, BLUR_SIGMA_VOXELS)[..., 2:-2, 2:-2, 2:-2]
    return Volume(values * BLUR_ATTENUATION, coarse_grid).resample_to(grid, antialias=False).data
