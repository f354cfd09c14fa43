"""Simulation of a treatment fraction: a planning CT, a CBCT and the ground-truth field, all from one CT.

The order of the random draws defines the data of a seed, on which resumed training runs and benchmarks depend.
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ctreg.geometry.field import Field
from ctreg.geometry.grid import Grid
from ctreg.geometry.jacobian import compute_min_determinant
from ctreg.geometry.volume import Volume
from ctreg.ops.affine import create_affine, create_affine_about_center
from ctreg.ops.filters import compute_box_max, compute_box_sum, gaussian_blur
from ctreg.ops.sampling import add_affine_displacement
from ctreg.simulation.conebeam import ConeBeamGeometry, simulate_cone_beam
from ctreg.simulation.motion import (
    sample_affine,
    sample_elastic_deformation,
    simulate_breathing,
    simulate_contraction,
    simulate_neck_flexion,
    simulate_weight_loss,
)
from ctreg.simulation.tissue import (
    add_contrast_agent,
    add_gas_pockets,
    add_solid_tissue,
    sample_voxel_index,
    simulate_effusion,
    simulate_lesion,
)
from ctreg.tissue import AIR_HU, LUNG_VOLUME_RATIO_RANGE
from ctreg_vxmpp.anatomy import Anatomy, AnatomyChannels

CHEST_WALL_SIGMAS_MM = (4.5, 4.5, 16.0)
"""A blur along L, P and S that merges the ribs into one wall, along which the lung can slide without folding."""

DEEP_BREATH_PROBABILITY = 0.2
SPARSE_VIEW_PROBABILITY = 0.3
MAX_NECK_FLEXION_DEGREES = 12.0

LESIONS = ("shrinks", "erodes", "melts", "collapses", "fills", "drains")
"""The kinds of lesion change.

In this order: elastic tumor regression, which pulls the lung inward; partial and complete inelastic regression;
atelectasis; a pleural effusion that appears; and one that resolves.
"""


@dataclass(frozen=True)
class AnatomicalChange:
    """The difference between a fraction's anatomy and the plan's, apart from the setup error.

    Attributes:
        breath_mm: The signed displacement of the diaphragm.
        strain: The amplitude of the random elastic deformation.
        bone_motion_scale: The factor on the bones' breathing motion and bending; at 0 they move as one rigid body.
        deforms_bones: Whether the bones also deform with the adjacent soft tissue, which real bones do not.
        weight_loss_mm: The inward displacement of the skin; negative for a weight gain.
        lesion: One of `LESIONS`, or None.
        gas: Whether each scan gets independent gas pockets.
        couch_mm: The lateral displacement of the couch relative to the patient.
        neck_flexion_degrees: The head's rotation about the left-right axis. It also turns and tilts by up to half that.
    """

    breath_mm: float
    strain: float = 0.012
    bone_motion_scale: float = 1.0
    deforms_bones: bool = False
    weight_loss_mm: float = 0.0
    lesion: str | None = None
    gas: bool = True
    couch_mm: float = 0.0
    neck_flexion_degrees: float = 0.0

    @classmethod
    def from_rng(cls, rng: np.random.Generator, max_breath_mm: float, is_head_and_neck: bool) -> AnatomicalChange:
        """Sample a training change.

        Args:
            rng: The source of the random draws.
            max_breath_mm: The largest displacement of the diaphragm.
            is_head_and_neck: Whether the neck bends, instead of the chest breathing.
        """
        # Some samples have little or no motion, or the network would predict motion between identical scans.
        scale = rng.choice([0, 0.15, 1], p=[0.05, 0.15, 0.8])
        if is_head_and_neck:
            return cls(
                breath_mm=0,
                strain=scale * rng.uniform(0.002, 0.02),
                weight_loss_mm=scale * rng.choice([0, rng.uniform(-3, 10)], p=[0.3, 0.7]),
                gas=False,
                neck_flexion_degrees=scale * rng.uniform(-1, 1) * MAX_NECK_FLEXION_DEGREES,
            )
        if rng.uniform() < DEEP_BREATH_PROBABILITY:
            breath_mm = max_breath_mm * rng.choice([-1, 1]) * rng.uniform(0.6, 1)
            return cls(breath_mm, strain=rng.uniform(0.008, 0.02), bone_motion_scale=rng.uniform(1, 2))
        return cls(
            breath_mm=scale * max_breath_mm * rng.choice([-1, 1]) * rng.uniform() ** 1.5,
            strain=scale * rng.uniform(0.002, 0.02),
            bone_motion_scale=rng.choice([0.0, 1.0], p=[0.35, 0.65]),
            deforms_bones=rng.uniform() < 0.3,
            weight_loss_mm=scale * rng.choice([0, rng.uniform(-4, 10)], p=[0.7, 0.3]),
            lesion=LESIONS[rng.integers(len(LESIONS))] if rng.uniform() < 0.5 else None,
            couch_mm=rng.uniform(-20, 20),
        )


@dataclass(frozen=True)
class SimulatedFraction:
    """A planning CT and a CBCT on one grid. All masks are boolean and (1, 1, X, Y, Z).

    Attributes:
        ct: The planning CT in HU.
        ct_fov: Its field of view.
        cbct: The CBCT in HU.
        cbct_fov: Its field of view.
        treatment_ct: The fraction's anatomy in HU, without the CBCT's artifacts.
        ground_truth: The ground-truth field from the CT's points to the CBCT's.
        body: The body on the planning CT.
        lungs: The lungs on the planning CT.
        bones: The bones on the planning CT.
        lesion: The union of the lesion before and after its change, on the planning CT.
    """

    ct: Volume
    ct_fov: Tensor
    cbct: Volume
    cbct_fov: Tensor
    treatment_ct: Volume
    ground_truth: Field
    body: Tensor
    lungs: Tensor
    bones: Tensor
    lesion: Tensor


def sample_cone_beam_geometry(rng: np.random.Generator, severity: float | None = None) -> ConeBeamGeometry:
    """Sample a full-fan or half-fan scan around the center of an `Anatomy`.

    Args:
        rng: The source of the random draws.
        severity: The strength of the artifacts; None samples it from 0 to 1.5.
    """
    diameter_mm = rng.choice([rng.uniform(230, 290), rng.uniform(400, 480)])
    center_lps = rng.uniform(-1, 1, 3) * (75, 35, 25) * (1 if diameter_mm < 300 else 0.4)
    severity = rng.uniform(0, 1.5) if severity is None else severity
    length_mm = rng.uniform(110, 260)
    edge_mm = rng.choice([0, rng.uniform(1, 4)])
    view_count = int(rng.integers(24, 64)) if severity and rng.uniform() < SPARSE_VIEW_PROBABILITY else None
    return ConeBeamGeometry(center_lps, diameter_mm, length_mm, severity, edge_mm, view_count)


def _sample_patient_field(anatomy: Anatomy, grid: Grid, variability: float, rng: np.random.Generator) -> Field:
    """Sample the reflection, affine transform and deformation that make a new patient of the CT."""
    device, shift_range_mm = anatomy.volume.data.device, (-10, 10) if anatomy.is_head_and_neck else (-110, 30)
    reflection = create_affine_about_center(grid.center_lps, np.diag([rng.choice([-1, 1]) if variability else 1, 1, 1]))
    affine = sample_affine(rng, grid.center_lps, 8 * variability, 10 * variability, 0.15 * variability)
    linear = create_affine(shift=(0, 0, variability * rng.uniform(*shift_range_mm))) @ affine @ reflection
    return Field(sample_elastic_deformation(rng, grid, 0.04 * variability, (160, 70), device), grid, linear)


def _sample_lesion(
    kind: str | None, grid: Grid, lungs: Tensor, fov: Tensor, rng: np.random.Generator
) -> tuple[Tensor, Tensor, Tensor | float]:
    """Sample a lesion in the lungs within `fov`.

    Returns:
        The signed depth in mm inside the lesion at planning and at the fraction, both in the fraction's frame, and the
        displacement in voxels that its contraction causes.
    """
    absent = torch.full_like(lungs, -100)
    if kind is None:
        return absent, absent, 0.0
    center_index = sample_voxel_index((lungs > 0.5) & fov, rng)
    radius_mm = rng.uniform(12, 32)
    if kind in ("fills", "drains"):
        depth_mm = simulate_effusion(grid, lungs, center_index, radius_mm)
    else:
        depth_mm = simulate_lesion(rng, grid, center_index, radius_mm, lungs.device)
    depth_mm = depth_mm.where(compute_box_max(lungs, 3) > 0.5, absent)
    if kind == "shrinks":
        shrinkage = rng.uniform(0.15, 0.4)
        depth_mm -= shrinkage * radius_mm
        return depth_mm, depth_mm, simulate_contraction(grid, center_index, radius_mm, shrinkage, lungs.device)
    if kind == "erodes":
        return depth_mm, depth_mm - rng.uniform(0.3, 0.7) * radius_mm, 0.0
    return (depth_mm, absent, 0.0) if kind in ("melts", "drains") else (absent, depth_mm, 0.0)


def _sample_ground_truth(
    anatomy: AnatomyChannels,
    contraction: Tensor | float,
    grid: Grid,
    geometry: ConeBeamGeometry,
    change: AnatomicalChange,
    rng: np.random.Generator,
) -> Field:
    """Compose the skeleton's motion with that of the soft tissue relative to it, leaving a small rigid residual."""
    device, spacing_mm = anatomy.body.device, grid.spacing_mm[0]
    visceral_motion, wall_motion = simulate_breathing(rng, grid, anatomy.lungs, anatomy.cavity, change.breath_mm)
    soft_motion = visceral_motion + contraction + sample_elastic_deformation(rng, grid, change.strain, (90, 45), device)
    if change.weight_loss_mm:
        soft_motion = soft_motion + simulate_weight_loss(grid, anatomy.body, change.weight_loss_mm)
    if not change.deforms_bones:
        sigmas = np.array(CHEST_WALL_SIGMAS_MM) / spacing_mm
        mobility = (1 - 8 * gaussian_blur(anatomy.bones, sigmas)).clamp(min=0)
        soft_motion = soft_motion * gaussian_blur(mobility, sigmas / 1.5)
    bone_motion = (
        wall_motion + sample_elastic_deformation(rng, grid, change.strain, (180,), device)
    ) * change.bone_motion_scale
    if change.neck_flexion_degrees:
        rotation_degrees = change.neck_flexion_degrees * np.array([1, *rng.uniform(-0.5, 0.5, 2)])
        positions_lps = add_affine_displacement(torch.zeros_like(bone_motion), grid.index_to_lps)
        bone_motion = bone_motion + simulate_neck_flexion(positions_lps, np.zeros(3), rotation_degrees) / spacing_mm

    # Remove the mean translation of the bones in the field of view, as a rigid registration would.
    weight = geometry.compute_fov_mask(grid, device) * (anatomy.bones + 0.01 * anatomy.body)
    mean_motion = ((bone_motion + soft_motion) * weight).sum((2, 3, 4), keepdim=True) / weight.sum().clamp(min=1)
    bone_motion = bone_motion - mean_motion
    residual_scale = rng.choice([0.15, 1])
    setup_error = sample_affine(rng, geometry.center_lps, 1.5 * residual_scale, 3 * residual_scale)
    setup_motion = Field.from_linear(setup_error, grid, anatomy.body).compute_displacement_lps() / spacing_mm
    return Field(soft_motion, grid, np.eye(4)).precompose(bone_motion + setup_motion)


def _shift_couch(hu: Tensor, body: Tensor, shift_voxels: int) -> Tensor:
    """Shift everything outside `body` along the first spatial axis."""
    is_outside = compute_box_max(body, 3) < 0.1
    return hu.where(~is_outside, hu.where(is_outside, AIR_HU).roll(shift_voxels, 2))


def simulate_fraction(
    anatomy: Anatomy,
    grid: Grid,
    geometry: ConeBeamGeometry,
    change: AnatomicalChange,
    rng: np.random.Generator,
    variability: float = 1.0,
) -> SimulatedFraction:
    """Simulate a planning CT and a CBCT. Both are warped from the source CT, so the ground truth needs no inversion.

    Args:
        anatomy: The source CT.
        grid: The isotropic LPS grid of both scans. The anatomy's center lies at the origin.
        geometry: The CBCT's field of view and artifacts.
        change: The difference between the two anatomies.
        rng: The source of the random draws.
        variability: The strength of the deformation that makes a new patient of the source CT. At 0, the planning CT
            also gets no contrast agent.
    """
    device, spacing_mm = anatomy.volume.data.device, grid.spacing_mm[0]
    patient_field = _sample_patient_field(anatomy, grid, variability, rng)
    treated = AnatomyChannels.from_field(anatomy, patient_field)
    planned_depth_mm, treated_depth_mm, contraction = _sample_lesion(
        change.lesion, grid, treated.lungs, geometry.compute_fov_mask(grid, device), rng
    )
    ground_truth = _sample_ground_truth(treated, contraction, grid, geometry, change, rng)
    planned = AnatomyChannels.from_field(anatomy, patient_field.precompose(ground_truth.deformation))

    # The lungs conserve mass, so their density is lower where they are more inflated.
    jacobian = functional.pad(compute_min_determinant(ground_truth.deformation), (0, 1, 0, 1, 0, 1), value=1)[:, None]
    volume_ratio = compute_box_sum(jacobian.clamp(*LUNG_VOLUME_RATIO_RANGE), 3) / 27
    density_ratio = (volume_ratio - 1) * planned.lungs * rng.uniform(0, 1) + 1
    depths_mm = ground_truth.warp_volume(Volume(torch.cat([planned_depth_mm, treated_depth_mm], dim=1), grid)).data
    planned_hu = add_solid_tissue(planned.hu_above_air * density_ratio + AIR_HU, depths_mm[:, :1], spacing_mm)
    if variability:
        planned_hu = add_contrast_agent(planned_hu, grid, rng)
    treated_hu = treated.hu_above_air + AIR_HU
    if couch_shift_voxels := round(change.couch_mm / spacing_mm):
        treated_hu = _shift_couch(treated_hu, treated.body, couch_shift_voxels)
    if change.gas:
        planned_hu = add_gas_pockets(planned_hu, planned.compute_visceral_mask(), grid, rng)
        treated_hu = add_gas_pockets(treated_hu, treated.compute_visceral_mask(), grid, rng)
    treated_ct = Volume(add_solid_tissue(treated_hu, treated_depth_mm, spacing_mm), grid)
    cbct, cbct_fov = simulate_cone_beam(treated_ct, geometry, rng)
    return SimulatedFraction(
        ct=Volume(planned_hu, grid),
        ct_fov=planned.fov > 0.5,
        cbct=cbct,
        cbct_fov=cbct_fov & (treated.fov > 0.5),
        treatment_ct=treated_ct,
        ground_truth=ground_truth,
        body=planned.body > 0.5,
        lungs=planned.lungs > 0.5,
        bones=planned.bones > 0.5,
        lesion=depths_mm.amax(1, keepdim=True) > 0,
    )
