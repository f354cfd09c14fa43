"""Automatic landmarks on a real pair: keypoints, and their positions in the other scan by local template matching.

They are a reference for the calibration of the uncertainty, and no measure of accuracy: a registration guides them.
"""

import numpy as np
import torch
from torch import Tensor

from ctreg.geometry.field import Field
from ctreg.geometry.volume import Volume
from ctreg.ops.affine import transform_points
from ctreg.ops.filters import compute_box_max, gaussian_blur
from ctreg.registration.pair import ImagePair
from ctreg.registration.similarity import HESSIAN_CHANNELS, compress_intensities, compute_normal_equations
from ctreg.registration.stages.lungs import get_fixed_lungs

SPACING_MM = 2.0
CANDIDATES_PER_KEYPOINT = 5

TEMPLATE_OFFSETS_MM = np.linspace(-5.25, 5.25, 8)
TEMPLATE_SIGMA_MM = 3.0
SEARCH_STEPS_MM = (1.5, 1.0, 0.5, 0.25)
"""Each round moves a point to the best of its 27 neighbors at this distance, so the range is their sum."""
MIN_MATCH_CORRELATION = 0.7
"""Below this, a point stays where the guiding field put it."""
POINTS_PER_CHUNK = 128


def _create_cubic_lattice(offsets: np.ndarray) -> np.ndarray:
    return np.stack(np.meshgrid(offsets, offsets, offsets), axis=-1).reshape(-1, 3)


def select_keypoints(pair: ImagePair, field: Field, count: int, rng: np.random.Generator) -> dict[str, np.ndarray]:
    """Select points of the fixed scan whose neighborhood constrains all three directions.

    Args:
        pair: the preprocessed scans.
        field: the map from fixed to moving points, which defines the common FOV.
        count: the number of points in each tissue class.
        rng: draws the candidates.

    Returns:
        Points (N, 3) in LPS mm for "real lung" and "real tissue", without a class that the common FOV lacks.
    """
    level = pair.with_context(exclusion_mask=None).create_level(pair.fixed.grid, SPACING_MM)
    grid, weight, image = level.grid.downsample(), level.warp_moving(field)[1], compress_intensities(level.fixed)
    structure = gaussian_blur(compute_normal_equations(image, image, weight).hessian, 0.7)[0].cpu()
    is_interior = ~compute_box_max(Volume(weight, level.grid).resample_to(grid).data < 0.9, 5)
    is_lung = get_fixed_lungs(pair).resample_to(grid, padding="zeros").data > 0.5
    masks = {
        "real lung": ~compute_box_max(~is_lung, 3),
        "real tissue": ~compute_box_max(is_lung | ~pair.compute_body_mask(grid), 3),
    }
    keypoints_lps = {}
    for tissue, mask in masks.items():
        indices = (mask & is_interior)[0, 0].nonzero().cpu().numpy()
        if len(indices) >= CANDIDATES_PER_KEYPOINT * count:
            i, j, k = rng.choice(indices, CANDIDATES_PER_KEYPOINT * count, replace=False).T
            matrices = structure[:, i, j, k].T[:, torch.tensor(HESSIAN_CHANNELS)]
            best = torch.linalg.eigvalsh(matrices)[:, 0].topk(count).indices.numpy()
            keypoints_lps[tissue] = transform_points(grid.index_to_lps, np.c_[i, j, k][best])
    return keypoints_lps


def match_points(fixed: Volume, moving: Volume, field: Field, fixed_lps: np.ndarray) -> np.ndarray:
    """Find each of `fixed_lps` in the moving scan, by translating its own template without any regularization.

    Args:
        fixed: the fixed scan at its full resolution.
        moving: the moving scan, likewise.
        field: gives the initial positions and the templates' deformation.
        fixed_lps: (N, 3) in LPS mm.

    Returns:
        (N, 3) in LPS mm.
    """
    fixed, moving = (scan.with_data(scan.data.float()) for scan in (fixed, moving))
    offsets_mm, neighbors = _create_cubic_lattice(TEMPLATE_OFFSETS_MM), _create_cubic_lattice(np.arange(-1, 2))
    root_weights = fixed.data.new_tensor(np.exp(-np.square(offsets_mm).sum(1) / (4 * TEMPLATE_SIGMA_MM**2)))

    def sample_templates(scan: Volume, points_lps: np.ndarray) -> Tensor:
        """Sample (..., K, 3) points, and normalize each template to a weighted mean of 0 and a norm of 1."""
        values = scan.sample_points(points_lps.reshape(-1, 3)).view(points_lps.shape[:-1])
        values = (values - (values @ root_weights**2)[..., None] / root_weights.square().sum()) * root_weights
        return values / values.norm(dim=-1, keepdim=True).clamp(min=1e-6)

    def match_chunk(points_lps: np.ndarray) -> np.ndarray:
        template_lps = points_lps[:, None] + offsets_mm
        templates = sample_templates(fixed, template_lps)[:, None]
        mapped_lps = field.map_points(template_lps.reshape(-1, 3)).reshape(len(points_lps), 1, -1, 3)
        shifts_mm = np.zeros_like(points_lps)
        for step_mm in SEARCH_STEPS_MM:
            candidates_lps = mapped_lps + (shifts_mm[:, None] + step_mm * neighbors)[:, :, None]
            correlations, best = (templates * sample_templates(moving, candidates_lps)).sum(-1).cpu().max(1)
            shifts_mm += step_mm * neighbors[best.numpy()]
        return field.map_points(points_lps) + shifts_mm * (correlations.numpy()[:, None] > MIN_MATCH_CORRELATION)

    chunks = np.split(fixed_lps, range(POINTS_PER_CHUNK, len(fixed_lps), POINTS_PER_CHUNK))
    return np.concatenate([match_chunk(chunk) for chunk in chunks])
