"""Random anatomical variation, respiratory motion and setup error, on canonical isotropic grids."""

import numpy as np
import torch
from scipy.spatial.transform import Rotation
from torch import Tensor

from ctreg.geometry.grid import Grid
from ctreg.ops.affine import create_affine, create_affine_about_center
from ctreg.ops.filters import gaussian_blur, get_device_constant
from ctreg.ops.sampling import add_affine_displacement
from ctreg.simulation.noise import sample_smooth_noise
from ctreg.transforms.masks import fill_between

FAT_THICKNESS_MM = 12.0
NECK_LENGTH_MM = 100.0
NECK_JOINT_COUNT = 5


def sample_affine(
    rng: np.random.Generator, center: np.ndarray, degrees: float, shift_mm: float, stretch: float = 0
) -> np.ndarray:
    """Sample a 4×4 affine map. Each parameter is uniform within ± its limit.

    Args:
        rng: the random generator.
        center: the center of rotation and scaling, in LPS mm.
        degrees: the limit of each component of the rotation vector.
        shift_mm: the limit of each component of the translation.
        stretch: the limit of each axis's log scale.
    """
    rotation = Rotation.from_rotvec(rng.uniform(-degrees, degrees, 3), degrees=True).as_matrix()
    return create_affine_about_center(
        center, rotation * np.exp(rng.uniform(-stretch, stretch, 3)), rng.uniform(-shift_mm, shift_mm, 3)
    )


def sample_elastic_deformation(
    rng: np.random.Generator, grid: Grid, strain: float, scales_mm: tuple[float, ...], device: torch.device
) -> Tensor:
    """Sample a smooth deformation, (1, 3, *grid.shape) in voxels.

    Args:
        rng: the random generator.
        grid: an isotropic grid.
        strain: the maximum ratio of a component's standard deviation to its length scale.
        scales_mm: the length scales of the summed components.
        device: the device of the result.
    """
    deformations = [
        sample_smooth_noise(rng, grid, scale_mm, 3, device)
        * (rng.uniform(0.2, 1) * strain * scale_mm / grid.spacing_mm[0])
        for scale_mm in scales_mm
    ]
    return torch.stack(deformations).sum(0)


def _compute_lung_coordinates(lungs: Tensor, spacing_mm: float) -> list[Tensor]:
    """Compute the coordinates along each axis relative to the lungs' centroid, in about standard deviations."""
    mass = lungs.sum() + 1e-3
    index = [torch.arange(n, device=lungs.device).view(-1, *[1] * (2 - axis)) for axis, n in enumerate(lungs.shape[2:])]
    offsets = [i - (i * lungs).sum() / mass for i in index]
    return [offset / (((offset**2 * lungs).sum() / mass).sqrt() + 20 / spacing_mm) for offset in offsets]


def compute_chest_cavity_mask(lungs: Tensor, spacing_mm: float) -> Tensor:
    """Compute the region that slides along the chest wall: lungs, mediastinum and everything inferior to them.

    Args:
        lungs: the lung mask, (1, 1, X, Y, Z) from 0 to 1.
        spacing_mm: its isotropic voxel size.
    """
    below = lungs.flip(4).cumsum(4).flip(4) > 0
    left, posterior, _ = _compute_lung_coordinates(lungs, spacing_mm)
    spine = ~below & (left.abs() < 0.4) & (posterior > 0.3)
    return fill_between(fill_between(below, 2), 3) & ~spine


def simulate_breathing(
    rng: np.random.Generator, grid: Grid, lungs: Tensor, cavity: Tensor, amplitude_mm: float
) -> tuple[Tensor, Tensor]:
    """Sample the respiratory motion of the chest cavity and of the chest wall.

    The motion increases from the apex to the lung base, varies laterally and anteroposteriorly, and slides along the
    chest wall, which itself moves slightly.

    Args:
        rng: the random generator.
        grid: a canonical isotropic grid.
        lungs: the lung mask, (1, 1, *grid.shape) from 0 to 1.
        cavity: the result of `compute_chest_cavity_mask`.
        amplitude_mm: the approximate displacement of the diaphragm, of either sign.

    Returns:
        The deformations of the cavity and of the wall, each (1, 3, *grid.shape) in voxels.
    """
    spacing_mm = grid.spacing_mm[0]
    left, posterior, superior = _compute_lung_coordinates(lungs, spacing_mm)
    depth = ((rng.uniform(1.0, 1.5) - superior) / rng.uniform(2.0, 2.8)).clamp(min=0)
    profile = depth.clamp(max=1) ** rng.uniform(1, 2) * torch.exp(-rng.uniform(0, 1) * (depth - 1).clamp(min=0) ** 2)
    profile = profile * (1 + rng.uniform(-0.3, 0.3) * left.tanh() + rng.uniform(0, 0.4) * posterior.tanh())
    sliding_weight = gaussian_blur(cavity, np.round(rng.choice([2, 3, 4, 6, 10, 16]) / spacing_mm, 2))
    direction = get_device_constant([rng.uniform(-0.08, 0.08), rng.uniform(-0.1, 0.3), 1], lungs).view(3, 1, 1, 1)
    cavity_motion = profile * sliding_weight * direction
    wall_motion = torch.stack(
        torch.broadcast_tensors(
            -rng.uniform(0, 0.08) * left,
            rng.uniform(0, 0.12) * (1.2 - posterior).clamp(0, 3),
            rng.uniform(-0.06, 0.02) * (1.2 - posterior).clamp(0, 3),
        )
    )
    return cavity_motion * (amplitude_mm / spacing_mm), wall_motion[None] * (amplitude_mm / spacing_mm)


def simulate_neck_flexion(positions_lps: Tensor, pivot_lps: np.ndarray, rotation_degrees: np.ndarray) -> Tensor:
    """Compute the displacement in mm of a head that turns rigidly on a bending neck, while the shoulders stay.

    Args:
        positions_lps: the points to displace, (1, 3, X, Y, Z) in LPS mm.
        pivot_lps: the middle of the cervical spine.
        rotation_degrees: the head's rotation vector. Its L component is the flexion.
    """
    rotation = get_device_constant(
        Rotation.from_rotvec(rotation_degrees / NECK_JOINT_COUNT, degrees=True).as_matrix() - np.eye(3), positions_lps
    )
    offsets_mm = positions_lps - get_device_constant(pivot_lps, positions_lps).view(3, 1, 1, 1)
    # The jaw lies lower than the skull's base and moves with it, so the joints' planes descend anteriorly.
    height_mm = offsets_mm[:, 2:] - 0.5 * offsets_mm[:, 1:2].clamp(max=0)
    joint_spacing_mm = NECK_LENGTH_MM / NECK_JOINT_COUNT
    displacement_mm = torch.zeros_like(positions_lps)
    for joint_mm in (np.arange(NECK_JOINT_COUNT)[::-1] + 0.5) * joint_spacing_mm - NECK_LENGTH_MM / 2:
        lever_mm = offsets_mm + displacement_mm - get_device_constant([0, 0, joint_mm], rotation).view(3, 1, 1, 1)
        weight = torch.sigmoid((height_mm - joint_mm) * (3 / joint_spacing_mm))
        displacement_mm = displacement_mm + weight * torch.einsum("ij,bjxyz->bixyz", rotation, lever_mm)
    return displacement_mm


def simulate_weight_loss(grid: Grid, body: Tensor, depth_mm: float) -> Tensor:
    """Compute a deformation, (1, 3, *grid.shape) in voxels, that moves the skin inward and decays with depth.

    Args:
        grid: a canonical isotropic grid.
        body: the floating-point body mask, (1, 1, *grid.shape).
        depth_mm: the approximate displacement of the skin.
    """
    sigma = np.round(FAT_THICKNESS_MM / grid.spacing_mm[0], 1)
    inward = torch.cat([*torch.gradient(gaussian_blur(body, sigma), dim=(2, 3)), torch.zeros_like(body)], dim=1)
    return inward * (sigma * np.sqrt(2 * np.pi) * depth_mm / grid.spacing_mm[0])


def simulate_contraction(
    grid: Grid, center: np.ndarray, radius_mm: float, shrinkage: float, device: torch.device
) -> Tensor:
    """Compute a deformation, (1, 3, *grid.shape) in voxels, that shrinks a sphere and decays outside it.

    Args:
        grid: an isotropic grid.
        center: the sphere's center, as a voxel index.
        radius_mm: the sphere's radius.
        shrinkage: the relative decrease of the radius.
        device: the device of the result.
    """
    offset = add_affine_displacement(torch.zeros(1, 3, *grid.shape, device=device), create_affine(shift=-center))
    distance = offset.norm(dim=1, keepdim=True) * (grid.spacing_mm[0] / radius_mm)
    return offset * (-shrinkage * (1 + distance**6) ** -0.5)
