"""Simulation of tissue that is present in only one scan. Images are in HU, on canonical isotropic grids."""

import numpy as np
import torch
from torch import Tensor

from ctreg.geometry.grid import Grid
from ctreg.ops.affine import create_affine
from ctreg.ops.sampling import add_affine_displacement
from ctreg.simulation.noise import sample_smooth_noise
from ctreg.tissue import SOLID_TUMOR_HU


def sample_voxel_index(mask: Tensor, rng: np.random.Generator) -> np.ndarray:
    """Sample with `rng` the index, (3,), of a voxel of `mask`, (1, 1, X, Y, Z). An empty mask gives (0, 0, 0)."""
    cumulative_count = mask.flatten().cumsum(0)
    flat_index = torch.searchsorted(cumulative_count, (cumulative_count[-1] * rng.uniform()).long() + 1) % len(
        cumulative_count
    )
    return np.array(np.unravel_index(int(flat_index), mask.shape[2:]), float)


def simulate_lesion(
    rng: np.random.Generator, grid: Grid, center: np.ndarray, radius_mm: float, device: torch.device
) -> Tensor:
    """Compute the signed depth in mm, positive inside, of an irregular sphere, as (1, 1, *grid.shape).

    Args:
        rng: the random generator.
        grid: the grid of the result.
        center: the lesion's center, as a voxel index.
        radius_mm: its mean radius.
        device: the device of the result.
    """
    stretch = np.diag(grid.spacing_mm * np.exp(rng.uniform(-0.25, 0.25, 3)))
    offset = add_affine_displacement(
        torch.zeros(1, 3, *grid.shape, device=device), create_affine(stretch) @ create_affine(shift=-center)
    )
    return radius_mm * (1 + 0.1 * sample_smooth_noise(rng, grid, 30, 1, device)) - offset.norm(dim=1, keepdim=True)


def simulate_effusion(grid: Grid, lungs: Tensor, center: np.ndarray, height_mm: float) -> Tensor:
    """Compute the signed depth in mm, positive inside, of a pleural effusion at the posterior of one lung.

    Args:
        grid: a canonical grid.
        lungs: the lung mask, (1, 1, *grid.shape) from 0 to 1.
        center: a voxel index that selects the side.
        height_mm: the effusion's anteroposterior thickness.
    """
    x, y = (torch.arange(n, device=lungs.device).view(-1, *[1] * (2 - i)) for i, n in enumerate(grid.shape[:2]))
    is_same_side = (x - grid.shape[0] / 2) * (center[0] - grid.shape[0] / 2) > 0
    return ((y - (y * is_same_side * (lungs > 0.5)).max()) * grid.spacing_mm[1] + height_mm).where(
        is_same_side, -height_mm
    )


def add_solid_tissue(hu: Tensor, depth_mm: Tensor, spacing_mm: float) -> Tensor:
    """Replace air with soft tissue where `depth_mm` is positive.

    Args:
        hu: the image, (1, 1, X, Y, Z).
        depth_mm: the signed depth, from `simulate_lesion` or `simulate_effusion`.
        spacing_mm: the voxel size, which is the width of the partial-volume transition.
    """
    return hu.lerp(hu.clamp(min=SOLID_TUMOR_HU), (depth_mm / spacing_mm + 0.5).clamp(0, 1))


def add_gas_pockets(hu: Tensor, mask: Tensor, grid: Grid, rng: np.random.Generator) -> Tensor:
    """Add random pockets of gas or of contrast agent.

    Args:
        hu: the image, (1, 1, *grid.shape).
        mask: the region that may contain pockets, from 0 to 1.
        grid: the image's grid.
        rng: the random generator.
    """
    noise = sample_smooth_noise(rng, grid, rng.uniform(25, 60), 1, hu.device)
    pockets = (noise - rng.uniform(1.1, 3.2)).mul(4).clamp(0, 1)
    return hu.lerp(torch.full_like(hu, int(rng.choice([-900, -900, 300]))), pockets * mask)


def add_contrast_agent(hu: Tensor, grid: Grid, rng: np.random.Generator) -> Tensor:
    """Enhance soft tissue by a random, spatially varying amount. Planning CTs are often enhanced, and CBCTs never.

    Args:
        hu: the image, (1, 1, *grid.shape).
        grid: the image's grid.
        rng: the random generator.
    """
    uptake = (sample_smooth_noise(rng, grid, 70, 1, hu.device) + 0.5).clamp(0, 2) * rng.choice([0, rng.uniform(20, 90)])
    return hu + uptake * (hu / 50).clamp(0, 1)
