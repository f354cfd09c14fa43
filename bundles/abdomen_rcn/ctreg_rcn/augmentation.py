"""Spatial and intensity augmentation of the training patients.

The order of the random draws defines the training samples of a seed, so a resumed run depends on it.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from ctreg.geometry.field import Field
from ctreg.geometry.grid import Grid
from ctreg.ops.affine import create_affine, transform_points
from ctreg.ops.filters import gaussian_blur, get_device_constant
from ctreg.ops.sampling import add_affine_displacement
from ctreg.simulation.motion import sample_affine, sample_elastic_deformation
from ctreg.simulation.noise import sample_smooth_noise, sample_white_noise
from ctreg_rcn.patients import Patient

HOLLOW_ORGANS = ("stomach",)
PAPER_ORGANS = ("spleen", "right kidney", "left kidney", "liver")
"""The organs to which the paper's scans are masked."""

RADIUS_DIVISOR_RANGE = (0.65, 1.7)
"""The range of the factor by which an organ's radius is divided."""


def sample_deformation(
    grid: Grid, linear: np.ndarray, strength: float, rng: np.random.Generator, device: torch.device
) -> Field:
    """Sample an elastic deformation, rotation and scaling of a grid, followed by `linear`.

    Args:
        grid: The grid of the returned field.
        linear: The (4, 4) matrix from the deformed grid to the patient, in LPS mm.
        strength: The factor on all amplitudes; 0 leaves only `linear`.
        rng: The source of the random draws.
        device: The device of the returned field.
    """
    affine = sample_affine(rng, grid.center_lps, 8 * strength, 6 * strength, 0.08 * strength)
    return Field(sample_elastic_deformation(rng, grid, 0.045 * strength, (150, 60), device), grid, linear @ affine)


def sample_axial_fov(slice_count: int, probability: float, rng: np.random.Generator, device: torch.device) -> Tensor:
    """Sample the axial field of view of a shorter scan.

    Args:
        slice_count: The number of axial slices.
        probability: The probability, for either end, that it is truncated by up to 30 % of the length.
        rng: The source of the random draws.
        device: The device of the result.

    Returns:
        A (slice_count,) tensor that is 1 inside the field of view and 0 outside.
    """
    lower_margin = rng.uniform(0, 0.3) * slice_count * (rng.uniform() < probability)
    upper_margin = rng.uniform(0, 0.3) * slice_count * (rng.uniform() < probability)
    index = torch.arange(slice_count, device=device)
    return ((index >= lower_margin) & (index < slice_count - upper_margin)).float()


def _augment_intensities(image: Tensor, organs: Tensor, grid: Grid, rng: np.random.Generator) -> Tensor:
    """Simulate another contrast phase, scanner and dose on a windowed image."""
    device = image.device
    organ_offsets = rng.normal(0, 0.06, organs.shape[1])
    tissue_weight = (image * 8).clamp(max=1)
    if rng.uniform() < 0.3:  # Less contrast agent: intensities above muscle approach it.
        enhancement = (image - 0.42).clamp(min=0) * rng.uniform(0.3, 0.9)
        not_bone = (image < 0.98).float().lerp(torch.ones_like(image), organs.sum(1, keepdim=True))
        image = image - enhancement * not_bone
    image = image + (organs * get_device_constant(organ_offsets, organs).view(-1, 1, 1, 1)).sum(1, keepdim=True)
    image = image.clamp(min=0) ** np.exp(rng.normal(0, 0.15)) * rng.uniform(0.85, 1.2)
    if rng.uniform() < 0.3:
        image = gaussian_blur(image, np.array([0.5, 0.5, rng.choice([0.5, 0.9])]))
    bias = sample_smooth_noise(rng, grid, 60, 1, device) * rng.uniform(0, 0.04)
    noise = sample_white_noise(rng, tuple(image.shape), device) * rng.uniform(0, 0.04)
    return (image + (bias + noise) * tissue_weight).clamp(0, 1)


def _scale_organ(field: Field, center_lps: np.ndarray, radius_mm: float, rng: np.random.Generator) -> Field:
    """Add a random radial scaling of a sphere of the patient, which decays smoothly outside it."""
    center_index = transform_points(field.grid.lps_to_index @ np.linalg.inv(field.linear), center_lps)
    factor = np.exp(rng.uniform(*np.log(RADIUS_DIVISOR_RANGE)) * min(20 / radius_mm + 0.3, 1))
    offset = add_affine_displacement(field.deformation.clone(), create_affine(shift=-center_index))
    squared_distance = offset.square().sum(1, keepdim=True) * (factor * field.grid.spacing_mm[0] / radius_mm) ** 2
    decay = (1 + squared_distance**3).rsqrt()
    return field.with_deformation(field.deformation.addcmul(offset, decay, value=factor - 1))


def _replace_lumen_contents(image: Tensor, organ: Tensor, grid: Grid, rng: np.random.Generator) -> Tensor:
    """Fill a hollow organ with water, food or contrast agent, below a random gas-fluid level."""
    lumen = ((gaussian_blur(organ, rng.choice([0.8, 1.3, 2])) - 0.8) / 0.15).clamp(0, 1)
    mean_intensity = rng.choice([0.35, 0.45, 0.7, 1])
    contents = mean_intensity + sample_smooth_noise(rng, grid, 12, 1, image.device) * rng.uniform(0, 0.15)
    anterior_volume_ratio = lumen.sum((2, 4), keepdim=True).cumsum(3) / (lumen.sum() + 1)
    return image.lerp((contents * (anterior_volume_ratio > rng.uniform(-0.2, 0.7))).clamp(0, 1), lumen)


def _sample_patch_field(patient: Patient, grid: Grid, rng: np.random.Generator) -> Field:
    """Sample the field from a patch to the patient.

    Four patches in five lie near an organ, which is chosen regardless of its size. The others lie anywhere.
    """
    organ_indices = np.flatnonzero(patient.radii_mm)
    device = patient.organs.data.device
    center_lps = (2 * patient.centers_lps[rng.choice(organ_indices)] + patient.extent.center_lps) / 3
    max_shift_mm = (100, 60, 150) if rng.uniform() < 0.2 else (35, 25, 35)
    translation = create_affine(shift=center_lps + rng.uniform(-1, 1, 3) * max_shift_mm)
    patch_to_patient = translation @ sample_affine(rng, np.zeros(3), 6, 0, 0.1)
    scaling = create_affine(np.eye(3) * np.exp(rng.uniform(-0.12, 0.12)))
    field = sample_deformation(grid, patch_to_patient @ scaling, 1.3, rng, device)
    field = field.with_deformation(field.deformation + sample_elastic_deformation(rng, grid, 0.06, (30,), device))
    for index in rng.permutation(organ_indices)[:3]:
        field = _scale_organ(field, patient.centers_lps[index], patient.radii_mm[index], rng)
    return field


def sample_segmentation_patch(
    patient: Patient, organ_names: Sequence[str], grid: Grid, augment: bool, rng: np.random.Generator
) -> tuple[Tensor, Tensor]:
    """Sample a training patch for the segmentation network.

    Some patches are masked to `PAPER_ORGANS`, as the paper's scans are. A patient without a scan always gives a
    masked patch, with synthetic intensities.

    Args:
        patient: The patient to sample from.
        organ_names: The name of each channel of `patient.organs`.
        grid: The patch's grid, centered on the origin.
        augment: Whether to deform the patch and change its intensities.
        rng: The source of the random draws.

    Returns:
        The windowed image and the class indices (0 is background), both (1, 1, X, Y, Z).
    """
    device = patient.organs.data.device
    if augment:
        field = _sample_patch_field(patient, grid, rng)
    else:
        organ_center_lps = patient.centers_lps[rng.choice(np.flatnonzero(patient.radii_mm))]
        translation = create_affine(shift=(organ_center_lps + patient.extent.center_lps) / 2)
        field = Field.from_linear(translation, grid, patient.organs.data)
    organs = field.warp_volume(patient.organs, padding="zeros").data

    is_masked = patient.image is None or (augment and rng.uniform() < 0.07)
    is_paper_organ = [name in PAPER_ORGANS for name in organ_names]
    if is_masked and any(is_paper_organ):
        organs = organs * get_device_constant(is_paper_organ, organs).view(-1, 1, 1, 1)
    foreground = organs.sum(1, keepdim=True)
    if patient.image is None:
        intensity = rng.uniform(0.45, 0.8) + 0.04 * sample_smooth_noise(rng, grid, 12, 1, device)
        image = gaussian_blur(foreground * intensity, 0.5)
    else:
        image = field.warp_volume(patient.image, padding="zeros").data

    fov = sample_axial_fov(grid.shape[2], 0.15 * augment, rng, device)
    if augment:
        for organ, name in zip(organs.split(1, dim=1), organ_names, strict=True):
            if name in HOLLOW_ORGANS and rng.uniform() < 0.4:
                image = _replace_lumen_contents(image, organ, grid, rng)
        image = _augment_intensities(image, organs, grid, rng)
    if is_masked:
        image = image * (foreground if rng.uniform() < 0.5 else foreground > 0.5)
    classes = torch.cat([1 - foreground, organs], dim=1).max(1, keepdim=True).indices
    return image * fov, classes * fov.long()
