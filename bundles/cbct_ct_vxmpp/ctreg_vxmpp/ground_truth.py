"""Simulated fractions with true point pairs in the whole patient, for the calibration run and the benchmarks."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from scipy import ndimage
from torch import Tensor

from ctreg.data.case import Case
from ctreg.data.scan import Scan
from ctreg.geometry.volume import Volume
from ctreg.ops.affine import transform_points
from ctreg.ops.filters import compute_box_max
from ctreg.simulation.conebeam import ConeBeamGeometry
from ctreg.simulation.ground_truth import GroundTruthCase
from ctreg.simulation.motion import sample_affine
from ctreg.simulation.noise import sample_white_noise
from ctreg.tissue import AIR_HU, MIN_SAMPLED_BONE_HU
from ctreg_vxmpp.anatomy import Anatomy
from ctreg_vxmpp.example import phantom_ct
from ctreg_vxmpp.fraction_simulation import (
    AnatomicalChange,
    SimulatedFraction,
    sample_cone_beam_geometry,
    simulate_fraction,
)

POINT_COUNT = 400
SPACING_MM = 2
COARSE_SPACING_MM = (5, 5, 6)
NEAR_LESION_MM = 15
MAX_DISTANCE_FROM_FOV_MM = 40
SCORED_TISSUES = ("lung", "soft", "bone", "near", "unseen")
"""`near` is tissue beside the lesion, and `unseen` is bone just outside the field of view."""


@dataclass(frozen=True)
class GroundTruthFraction(GroundTruthCase):
    """A simulated planning CT and CBCT.

    Attributes:
        true_hu: the anatomy during the fraction, in the moving scan's frame.
        lesion_mask: where the anatomy changed, in the fixed scan's frame.
    """

    true_hu: Volume
    lesion_mask: Volume


def _compute_tissue_masks(fraction: SimulatedFraction) -> dict[str, Tensor]:
    """Return the mask, on the planning CT, of each tissue class in which points are sampled."""

    def dilate_mask(mask: Tensor, distance_mm: float) -> Tensor:
        distances_mm = ndimage.distance_transform_edt(~mask[0, 0].numpy(), fraction.ct.grid.spacing_mm)
        return torch.from_numpy(distances_mm < distance_mm)

    body, lungs, lesion = fraction.body, fraction.lungs, fraction.lesion
    cbct_fov = fraction.cbct.with_data(fraction.cbct_fov.float())
    in_fov = fraction.ground_truth.warp_volume(cbct_fov, padding="zeros").data > 0.5
    interior = ~compute_box_max(~(in_fov & fraction.ct_fov), 7)
    bone = fraction.bones & (fraction.ct.data > MIN_SAMPLED_BONE_HU)
    return {
        "lung": lungs & ~lesion & interior,
        "soft": body & ~lungs & ~fraction.bones & ~lesion & interior,
        "bone": bone & interior,
        "near": dilate_mask(lesion, NEAR_LESION_MM) & ~lesion & lesion.any() & body & interior,
        "unseen": bone & ~in_fov & dilate_mask(in_fov, MAX_DISTANCE_FROM_FOV_MM),
        "edge": body & in_fov & ~interior,
        "beyond": body & ~in_fov,
        "air": ~body & fraction.ct_fov,
    }


def simulate_ground_truth(
    anatomy: Anatomy,
    change: AnatomicalChange,
    geometry: ConeBeamGeometry,
    rng: np.random.Generator,
    *,
    output_spacing_mm: Sequence[float] | None = None,
    shape_variation: float = 0,
    point_count: int = POINT_COUNT,
) -> GroundTruthFraction:
    """Simulate one fraction, with a random set-up error in the CBCT's header.

    Args:
        anatomy: the planning CT, prepared for `SPACING_MM`.
        change: how the fraction differs from the plan.
        geometry: the CBCT's field of view and artefacts.
        rng: the source of all random numbers.
        output_spacing_mm: the voxel size of both scans; by default `SPACING_MM`.
        shape_variation: how much the patient's shape is randomised first; 0 keeps it.
        point_count: the number of points in each tissue class.
    """
    grid = anatomy.create_grid(SPACING_MM)
    fraction = simulate_fraction(anatomy, grid, geometry, change, rng, shape_variation)
    header_transform = sample_affine(rng, geometry.center_lps, 3, 30)
    points_by_tissue = {}
    for tissue, mask in _compute_tissue_masks(fraction).items():
        if mask.any():
            fixed_lps = transform_points(grid.index_to_lps, rng.choice(mask[0, 0].nonzero().numpy(), point_count))
            moving_lps = transform_points(header_transform, fraction.ground_truth.map_points(fixed_lps))
            points_by_tissue[tissue] = fixed_lps, moving_lps

    cbct = fraction.cbct.with_data(fraction.cbct.data.where(fraction.cbct_fov, AIR_HU))
    images = [fraction.ct, cbct.crop(cbct.with_data(fraction.cbct_fov).compute_bounding_box())]
    if output_spacing_mm is not None:
        images = [image.resample_to(image.grid.resize(image.grid.extent_mm // output_spacing_mm)) for image in images]
    fixed, moving = (image.with_data(image.data.round().short()) for image in images)
    return GroundTruthFraction(
        Case(Scan(fixed), Scan(Volume(moving.data, moving.grid.apply_affine(header_transform)))),
        points_by_tissue,
        true_hu=Volume(fraction.treatment_ct.data, grid.apply_affine(header_transform)),
        lesion_mask=Volume(fraction.lesion, grid),
    )


def simulate_random_fraction(scan: Scan, seed: int, point_count: int = POINT_COUNT) -> GroundTruthFraction:
    """Simulate any change that training includes. One pair in seven is of two CTs, and one in four has worse artefacts.

    Args:
        scan: the planning CT.
        seed: determines the change, the geometry and the noise.
        point_count: the number of points in each tissue class.
    """
    rng = np.random.default_rng(seed)
    anatomy = Anatomy.from_ct(scan.image, SPACING_MM)
    change = AnatomicalChange.from_rng(rng, 45, anatomy.is_head_and_neck)
    geometry = sample_cone_beam_geometry(rng, rng.uniform(0.3, 2))
    output_spacing_mm = None
    if rng.uniform() < 1 / 7:
        geometry = ConeBeamGeometry(np.zeros(3), 480, 320, 0.1)
        output_spacing_mm = [(2, 2, 2), (2, 2, 3), (2, 2, 5), COARSE_SPACING_MM][seed % 4]
    fraction = simulate_ground_truth(
        anatomy,
        replace(change, gas=rng.uniform() < 0.6),
        geometry,
        rng,
        output_spacing_mm=output_spacing_mm,
        shape_variation=rng.choice([0, 0.5]),
        point_count=point_count,
    )
    # Both scans come from one CT and so have the same noise, which real scans never do.
    fixed = fraction.case.fixed.image
    noise = rng.uniform(3, 15) * sample_white_noise(rng, tuple(fixed.data.shape), fixed.data.device)
    return replace(
        fraction, case=replace(fraction.case, fixed=Scan(fixed.with_data(fixed.data + noise.round().short())))
    )


def create_phantom_scan(seed: int) -> Scan:
    """Return the thorax phantom of `seed`."""
    return Scan(phantom_ct(seed))
