"""A synthetic trunk from the neck to the pelvis, for demos, tests and training without data."""

import numpy as np
import torch
from torch import Tensor

from ctreg.geometry.field import Field
from ctreg.geometry.grid import Grid
from ctreg.geometry.volume import Volume
from ctreg.ops.filters import gaussian_blur
from ctreg.ops.sampling import add_affine_displacement
from ctreg.simulation.motion import sample_affine, sample_elastic_deformation
from ctreg.simulation.noise import sample_smooth_noise
from ctreg.tissue import AIR_HU

# Label values
SPLEEN = 1
RIGHT_KIDNEY = 2
LEFT_KIDNEY = 3
LIVER = 5
AORTA = 7
LEFT_LUNG = 11
RIGHT_LUNG = 12

THORAX_CENTER_LPS = (0, 0, 80)
ABDOMEN_CENTER_LPS = (0, 0, -80)


def create_phantom(grid: Grid, seed: int = 0, include_aorta: bool = False) -> tuple[Volume, Volume]:
    """Create a CT in HU and its label map.

    Args:
        grid: an isotropic LPS grid.
        seed: selects the anatomy; each seed is a different patient.
        include_aorta: whether to include a contrast-enhanced aorta.
    """
    rng, cpu = np.random.default_rng(seed), torch.device("cpu")
    deformation = sample_elastic_deformation(rng, grid, 0.035, (160, 80), cpu)
    shape_variation = Field(deformation, grid, sample_affine(rng, np.zeros(3), 2, 4, 0.07))
    x, y, z = add_affine_displacement(shape_variation.compute_displacement_lps(), grid.index_to_lps).split(1, dim=1)

    def create_ellipsoid(center: tuple[float, ...], radii: tuple[float, ...]) -> Tensor:
        terms = [((axis - offset) / radius) ** 2 for axis, offset, radius in zip((x, y, z), center, radii, strict=True)]
        return torch.stack(terms).sum(0) < 1

    def sample_texture(scale_mm: float) -> Tensor:
        return sample_smooth_noise(rng, grid, scale_mm, 1, cpu)

    body_radius = torch.hypot(x / 150, y / 105)
    rib_cage = body_radius < 0.8
    heart, diaphragm = create_ellipsoid((18, -22, 45), (52, 44, 55)), create_ellipsoid((0, 0, -70), (190, 130, 88))
    lung_space = rib_cage & ~heart & ~diaphragm & (z > -60)
    lung_hu = (
        -850 + 750 * torch.exp(-(sample_texture(24) ** 2 + sample_texture(24) ** 2) / 0.08) + 20 * sample_texture(12)
    )
    tissue_texture = sample_texture(16)
    # The mask, HU and label of each structure. Later entries overwrite earlier ones.
    structures: list[tuple[Tensor, Tensor | float, int]] = [
        (body_radius < 1, -90 + 12 * tissue_texture, 0),
        (body_radius < 0.93, 45 + 12 * tissue_texture, 0),
        (rib_cage & (z < 0), torch.where(sample_texture(35) > 0.5, 30.0, -90.0), 0),
        (
            (body_radius > 0.82)
            & (body_radius < 0.9)
            & (z > -90)
            & (torch.sin((z - 0.35 * y) / 4.5 + 0.5 * sample_texture(120)) > 0.3),
            550,
            0,
        ),
        (lung_space & create_ellipsoid((70, 5, 40), (56, 80, 165)), lung_hu, LEFT_LUNG),
        (lung_space & create_ellipsoid((-68, 5, 40), (58, 82, 170)), lung_hu, RIGHT_LUNG),
        (heart, 60 + 25 * sample_texture(40), 0),
        (
            rib_cage
            & diaphragm
            & (z + 0.55 * x * (x > -60) < 30)
            & create_ellipsoid((-40, -10, -35), (95, 75, 75))
            & (z > -75 + 0.5 * x),
            110 + 8 * tissue_texture,
            LIVER,
        ),
        (rib_cage & diaphragm & create_ellipsoid((84, 32, -45), (27, 40, 48)), 135 + 8 * tissue_texture, SPLEEN),
        (create_ellipsoid((-62, 36, -150), (25, 27, 48)), 190 + 15 * tissue_texture, RIGHT_KIDNEY),
        (create_ellipsoid((58, 36, -140), (25, 27, 48)), 190 + 15 * tissue_texture, LEFT_KIDNEY),
        ((torch.hypot(x - 12, y - 31) < 11) & include_aorta, 180, AORTA),
        (torch.hypot(x, y - 62) < 18, torch.where(torch.sin(z / 4.2) > 0.8, 100.0, 350.0), 0),
    ]
    hu, labels = torch.full_like(x, AIR_HU), torch.zeros_like(x, dtype=torch.int16)
    for mask, value, label in structures:
        hu, labels = torch.where(mask, value, hu), labels.masked_fill(mask, label)
    return Volume(gaussian_blur(hu, 0.5) + 4 * sample_texture(1), grid), Volume(labels, grid)
