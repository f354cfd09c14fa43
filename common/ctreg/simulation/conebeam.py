"""Simulation of a cone-beam CT: a limited field of view (FOV), scatter, truncation, streaks, noise and blur.

Each slice is projected with parallel beams. The degradations are applied to the projections, and the filtered
back-projection of the difference is added to the image, so that a coarse sinogram costs no resolution.
"""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ctreg.geometry.grid import Grid
from ctreg.geometry.volume import Volume
from ctreg.ops.affine import create_affine
from ctreg.ops.filters import gaussian_blur
from ctreg.ops.sampling import add_affine_displacement
from ctreg.simulation.noise import sample_smooth_noise, sample_white_noise
from ctreg.tissue import AIR_HU

WATER_ATTENUATION_PER_MM = 0.02
DETECTOR_PITCH_MM = 4.0
ANGLE_COUNT = 64
SOURCE_DISTANCE_MM = 1000
MIN_STREAK_PITCH_MM = 2.5
STREAK_SLICE_MM = 6.0
"""Sparse-view streaks are narrow within a slice, and vary slowly along the scanner's axis."""
TAPER_WIDTH_MM = 20.0
"""The patient fades out over this width at the FOV's edge, which would otherwise cast streaks of its own."""


@dataclass(frozen=True)
class ConeBeamGeometry:
    """The parameters of one acquisition.

    Attributes:
        center_lps: the center of the FOV, in LPS mm.
        diameter_mm: the FOV's diameter.
        length_mm: the FOV's length along S.
        severity: the scale of every artifact; 0 gives a clean scan with a limited FOV.
        edge_mm: the width of the partially filled band at the FOV boundary.
        view_count: the number of view directions of a sparse-view scan, such as one phase of a 4D CBCT; None if they
            are dense.
    """

    center_lps: np.ndarray
    diameter_mm: float
    length_mm: float
    severity: float = 1.0
    edge_mm: float = 0.0
    view_count: int | None = None

    def compute_center_offsets(self, grid: Grid, device: torch.device) -> tuple[Tensor, ...]:
        """Compute each voxel's L, P and S offset from the center: (1, 1, *`grid`.shape) each, in mm on `device`."""
        centered_grid = grid.apply_affine(create_affine(shift=-self.center_lps))
        zeros = torch.zeros(1, 3, *grid.shape, device=device)
        return add_affine_displacement(zeros, centered_grid.index_to_lps).split(1, dim=1)

    def compute_fov_mask(self, grid: Grid, device: torch.device) -> Tensor:
        """Compute the FOV on `grid` and `device`: a cylinder around the S axis with conical ends, (1, 1, X, Y, Z)."""
        x, y, z = self.compute_center_offsets(grid, device)
        radius = torch.hypot(x, y)
        return (radius < self.diameter_mm / 2) & (z.abs() < self.length_mm / 2 * (1 - radius / SOURCE_DISTANCE_MM))


def _create_rotation_grids(size: int, angle_count: int, device: torch.device) -> Tensor:
    """Create the `grid_sample` coordinates that rotate a square slice by each angle, (angles, size, size, 2)."""
    angle = torch.arange(angle_count, device=device).view(-1, 1, 1) * (math.pi / angle_count)
    position = (torch.arange(size, device=device) + 0.5) * (2 / size) - 1
    row, column = position[:, None], position
    return torch.stack([angle.cos() * column - angle.sin() * row, angle.sin() * column + angle.cos() * row], dim=-1)


def project_slices(slices: Tensor, angle_count: int = ANGLE_COUNT) -> Tensor:
    """Compute the parallel-beam sinogram, (`angle_count`, Z, N), of square `slices`, (Z, N, N)."""
    projections = [
        functional.grid_sample(slices.expand(len(chunk), -1, -1, -1), chunk, align_corners=False).sum(2)
        for chunk in _create_rotation_grids(slices.shape[-1], angle_count, slices.device).split(16)
    ]
    return torch.cat(projections)


def reconstruct_slices(sinogram: Tensor) -> Tensor:
    """Reconstruct slices, (Z, N, N), from a `sinogram`, (angles, Z, N), by filtered back-projection."""
    size, device = sinogram.shape[-1], sinogram.device
    lag = torch.arange(size, device=device)[:, None] - torch.arange(size, device=device)
    ramp = torch.where(lag == 0, 0.25, -(lag % 2) / (math.pi * lag) ** 2)
    filtered = (sinogram @ ramp)[:, :, None]
    coordinates = _create_rotation_grids(size, len(sinogram), device).flip(1)  # Mirrored rows invert the rotation.
    coordinates[..., 1] = 0
    back_projections = [
        functional.grid_sample(rows, chunk, align_corners=False).sum(0)
        for rows, chunk in zip(filtered.split(16), coordinates.split(16), strict=True)
    ]
    return torch.stack(back_projections).sum(0) * (math.pi / len(sinogram))


def _simulate_sparse_view_streaks(hu: Volume, geometry: ConeBeamGeometry, view_count: int) -> Tensor:
    """Compute the streaks on the grid of `hu`: the reconstruction from `view_count` views minus that from twice it."""
    pitch_mm = max(hu.grid.spacing_mm[0], MIN_STREAK_PITCH_MM)
    size = int(np.ceil(geometry.diameter_mm / pitch_mm))
    shape = (size, size, int(geometry.length_mm / STREAK_SLICE_MM) + 2)
    grid = Grid.from_center(shape, (pitch_mm, pitch_mm, STREAK_SLICE_MM), geometry.center_lps)
    density = hu.with_data(hu.data - AIR_HU).resample_to(grid, padding="zeros").data
    x, y, _ = geometry.compute_center_offsets(grid, density.device)
    density = density * ((geometry.diameter_mm / 2 - torch.hypot(x, y)) / TAPER_WIDTH_MM).clamp(0, 1)
    sinogram = project_slices(density[0, 0].permute(2, 0, 1).contiguous(), 2 * view_count)
    sinogram[1::2] *= -1
    return Volume(reconstruct_slices(sinogram).permute(1, 2, 0)[None, None], grid).resample_to(hu.grid).data


def _simulate_detector(ideal: Tensor, geometry: ConeBeamGeometry, rng: np.random.Generator) -> Tensor:
    """Add motion, scatter, photon noise and truncation to the `ideal` projections."""
    size, device, severity = ideal.shape[-1], ideal.device, geometry.severity
    # Projections are acquired at varying respiratory phases, symmetrically around the mean.
    breathing_shift = sample_white_noise(rng, (ANGLE_COUNT, 1, 1), device).tanh() * (severity * rng.uniform(0, 0.3))
    above, below = torch.cat([ideal[:, 1:], ideal[:, -1:]], dim=1), torch.cat([ideal[:, :1], ideal[:, :-1]], dim=1)
    primary = torch.exp(-ideal.lerp(torch.where(breathing_shift > 0, above, below), breathing_shift.abs()))
    scatter = gaussian_blur(primary * ideal, 12.0) * (severity * rng.uniform(0.01, 0.12))
    photons = primary + scatter
    noise = sample_white_noise(rng, tuple(ideal.shape), device) * photons.sqrt()
    photons = photons + noise * (severity * rng.uniform(0.0005, 0.003))
    measured = -photons.clamp(min=1e-5).log()
    # Truncated projections are extrapolated from the detector's edge.
    position = torch.arange(size, device=device)
    edge = max(int((size - geometry.diameter_mm / DETECTOR_PITCH_MM) / 2), 0)
    nearest = position.clamp(edge, size - 1 - edge)
    decay_mm = np.exp(rng.uniform(2.3, 5))
    extrapolated = measured[..., nearest] * torch.exp(-(position - nearest).abs() * (DETECTOR_PITCH_MM / decay_mm))
    return measured.lerp(extrapolated, min(severity, 1.0))


def _simulate_crescent_artifact(
    grid: Grid, geometry: ConeBeamGeometry, rng: np.random.Generator, device: torch.device
) -> Tensor:
    """Simulate a mismatched bow-tie filter, which brightens one side of the FOV and darkens the other."""
    x, y, _ = geometry.compute_center_offsets(grid, device)
    radius, angle = torch.hypot(x, y), rng.uniform(0, 2 * math.pi)
    side = (x * math.cos(angle) + y * math.sin(angle)) / (geometry.diameter_mm / 2)
    radial_weight = torch.exp((radius - geometry.diameter_mm / 2).clamp(max=0) / rng.uniform(8, 45))
    return radial_weight * (side + rng.uniform(-0.3, 0.5)) * rng.choice([0, rng.uniform(0, 0.45)])


def simulate_cone_beam(hu: Volume, geometry: ConeBeamGeometry, rng: np.random.Generator) -> tuple[Volume, Tensor]:
    """Simulate a CBCT from a CT.

    Args:
        hu: the CT in HU, on an isotropic LPS grid.
        geometry: the acquisition's parameters.
        rng: the random generator.

    Returns:
        The CBCT in HU, with air outside the FOV, and the boolean FOV mask, (1, 1, X, Y, Z).
    """
    grid, device, severity = hu.grid, hu.data.device, geometry.severity
    size = int(np.ceil(max(*grid.extent_mm[:2], geometry.diameter_mm) * 1.15 / DETECTOR_PITCH_MM))
    coarse_grid = Grid.from_center(
        (size, size, int(geometry.length_mm / DETECTOR_PITCH_MM) + 2), DETECTOR_PITCH_MM, geometry.center_lps
    )
    attenuation_per_hu = WATER_ATTENUATION_PER_MM * DETECTOR_PITCH_MM / 1000
    attenuation = hu.with_data((hu.data - AIR_HU) * attenuation_per_hu).resample_to(coarse_grid, padding="zeros")
    ideal = project_slices(attenuation.data[0, 0].permute(2, 0, 1).contiguous())
    error_slices = reconstruct_slices(_simulate_detector(ideal, geometry, rng) - ideal)
    artifacts = Volume(error_slices.permute(1, 2, 0)[None, None] / attenuation_per_hu, coarse_grid)
    spacing_mm = grid.spacing_mm[0]
    sigma = np.round(0.1 + severity * rng.uniform(0.5, 1.8) / spacing_mm, 1)
    image = gaussian_blur(hu.data, sigma) + artifacts.resample_to(grid).data
    if geometry.view_count:
        image = image + _simulate_sparse_view_streaks(hu, geometry, geometry.view_count)
    shading = sample_smooth_noise(rng, grid, rng.uniform(120, 300), 1, device)
    shading = shading * rng.uniform(0.02, 0.1) - rng.uniform(0, 0.08)
    crescent = _simulate_crescent_artifact(grid, geometry, rng, device)
    image = (image - AIR_HU) * (1 + severity * (shading + crescent)) + AIR_HU
    correlated_noise = sample_smooth_noise(rng, grid, rng.uniform(12, 50), 1, device) * (severity * rng.uniform(0, 22))
    noise = sample_white_noise(rng, tuple(image.shape), device) * (severity * rng.uniform(10, 50) / spacing_mm)
    image = image + correlated_noise + noise
    fov_mask = geometry.compute_fov_mask(grid, device)
    if geometry.edge_mm:
        fov_weights = gaussian_blur(fov_mask.float(), np.round(geometry.edge_mm / spacing_mm, 1) + 0.1)
        image = (image - AIR_HU) * fov_weights + AIR_HU
    return hu.with_data(torch.where(fov_mask, image.clamp(min=AIR_HU), AIR_HU)), fov_mask
