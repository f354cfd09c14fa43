"""Rigidity constraints on the bones, and on the structures that the user keeps rigid."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from scipy.spatial.transform import Rotation
from torch import Tensor

from ctreg.geometry.field import Field
from ctreg.geometry.volume import Volume
from ctreg.ops.affine import create_affine, transform_points
from ctreg.ops.filters import compute_box_max, gaussian_blur
from ctreg.registration.pair import ImagePair
from ctreg.registration.steps import Step, StepKind
from ctreg.tissue import LUNG_TO_CHEST_WALL_HU

# The widths of the Gaussians that spread a correction into the surrounding tissue.
BONE_SIGMA_MM = 6.0
STRUCTURE_SIGMA_MM = 10.0

EDGE_SIGMA_MM = 2.0
COUPLING_SPACING_MM = 4.0
MAX_FIT_POINT_COUNT = 5000


def _blend_toward_target(field: Field, target: Field, mask: Tensor, coupling: Tensor | float, sigma_mm: float) -> Field:
    """Replace `field` by `target` where `mask` is 1, and spread that correction to nearby tissue times `coupling`."""
    spacing_mm = field.grid.spacing_mm[0]
    target_deformation = target.resample_to(field.grid).deformation
    residual = field.deformation - target_deformation
    sums = gaussian_blur(torch.cat([residual * mask, mask], dim=1), sigma_mm / spacing_mm)
    residual -= coupling * sums[:, :3] / (sums[:, 3:] + 0.05)
    feathered_mask = (1.5 * gaussian_blur(mask, EDGE_SIGMA_MM / spacing_mm)).clamp(max=1)
    target_weight = torch.maximum(mask, coupling * feathered_mask)
    return field.with_deformation(target_deformation.addcmul(residual, 1 - target_weight))


@dataclass(frozen=True)
class BoneRigidityStage:
    """Imposes the bone prior's field on the bones. Adjacent lung keeps its deformation, and therefore slides."""

    def __call__(self, pair: ImagePair, field: Field) -> Iterator[Step]:
        """Yield the constrained `field`; nothing if `pair` has no bone prior."""
        prior, bone_mask = pair.context.bone_prior, pair.context.bone_mask
        if prior is None or bone_mask is None:
            return
        fixed = pair.get_pyramid_level(COUPLING_SPACING_MM).fixed.resample_to(field.grid, padding="zeros")
        lung_hu, chest_wall_hu = LUNG_TO_CHEST_WALL_HU
        coupling = ((pair.to_hu(fixed.data[:, :1]) - lung_hu) / (chest_wall_hu - lung_hu)).clamp_(0, 1)
        coupling = -compute_box_max(-coupling, 3)  # Erode: a field voxel at the lung's edge also displaces the lung.
        mask = bone_mask.resample_to(field.grid, padding="zeros").data
        yield Step(_blend_toward_target(field, prior.field, mask, coupling, BONE_SIGMA_MM), StepKind.DEFORMABLE)


def _fit_rigid_in_mask(field: Field, mask: Volume) -> np.ndarray:
    """Fit the rigid 4×4 transform that is closest to `field` within `mask`, in the least-squares sense."""
    indices = (mask.data[0, 0] >= mask.data.max() / 2).nonzero().cpu().numpy()
    fixed_lps = transform_points(mask.grid.index_to_lps, indices[:: len(indices) // MAX_FIT_POINT_COUNT + 1])
    moving_lps = field.map_points(fixed_lps)
    # The axes of the linear registration determine the rotation of a structure that is too thin to define one.
    moving_vectors = np.vstack([moving_lps - moving_lps.mean(0), field.linear[:3, :3].T])
    fixed_vectors = np.vstack([fixed_lps - fixed_lps.mean(0), np.eye(3)])
    rotation = Rotation.align_vectors(moving_vectors, fixed_vectors)[0].as_matrix()
    return create_affine(rotation, moving_lps.mean(0) - rotation @ fixed_lps.mean(0))


@dataclass(frozen=True)
class StructureRigidityStage:
    """Imposes on each of the user's rigid structures the rigid transform that best fits the field within it."""

    def __call__(self, pair: ImagePair, field: Field) -> Iterator[Step]:
        """Yield the constrained `field`; nothing if it is linear, or if `pair` has no rigid structures."""
        masks = pair.context.user_constraints.rigid
        if not masks or not field.deformation.any():
            return
        corners_lps = np.concatenate([field.grid.corner_voxels_lps, *(mask.grid.pad(8).corners_lps for mask in masks)])
        field = field.resample_to(field.grid.extend_to_points(corners_lps))
        for mask in masks:
            rigid = Field.from_linear(_fit_rigid_in_mask(field, mask), field.grid, field.deformation)
            dilated_mask = compute_box_max(mask.resample_to(field.grid, padding="zeros").data > 0, 3).float()
            field = _blend_toward_target(field, rigid.with_linear(field.linear), dilated_mask, 1.0, STRUCTURE_SIGMA_MM)
        yield Step(field, StepKind.DEFORMABLE)
