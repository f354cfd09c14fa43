"""Simulated CT and CBCT pairs with known landmarks, for the demo, the tests and the benchmarks."""

import numpy as np
import torch

from ctreg.data.case import Case
from ctreg.data.points import Points
from ctreg.data.scan import Scan
from ctreg.geometry.grid import Grid
from ctreg.geometry.volume import Volume
from ctreg.ops.affine import create_affine, transform_points
from ctreg.ops.filters import compute_box_mean
from ctreg.simulation.conebeam import ConeBeamGeometry
from ctreg.simulation.motion import sample_affine
from ctreg.simulation.phantom import THORAX_CENTER_LPS, create_phantom
from ctreg.tissue import AIR_HU
from ctreg_vxmpp.anatomy import Anatomy
from ctreg_vxmpp.fraction_simulation import AnatomicalChange, simulate_fraction

LANDMARK_COUNT = 300
PHANTOM_EXTENT_MM = (340, 250, 330)


def simulate_case(
    ct: Volume, seed: int, motion_mm: float = 18, diameter_mm: float = 280, spacing_mm: float = 2
) -> Case:
    """Simulate a planning CT and a short, off-center CBCT whose header has a rotation and a large offset.

    Args:
        ct: The chest CT in HU that both scans are derived from.
        seed: The seed of the motion, the artifacts and the landmarks.
        motion_mm: The displacement of the diaphragm.
        diameter_mm: The diameter of the CBCT's field of view.
        spacing_mm: The isotropic voxel size of both scans.

    Returns:
        A case with corresponding landmarks in the part of the lungs that the CBCT covers.
    """
    rng = np.random.default_rng(seed)
    anatomy = Anatomy.from_ct(ct, spacing_mm)
    grid = anatomy.create_grid(spacing_mm)
    geometry = ConeBeamGeometry(np.array([rng.choice([-35, 35]), 0, -25]), diameter_mm, length_mm=180)
    fraction = simulate_fraction(anatomy, grid, geometry, AnatomicalChange(motion_mm), rng, variability=0)

    cbct_fov = fraction.cbct.with_data(fraction.cbct_fov)
    smoothed_fov = cbct_fov.with_data(compute_box_mean(compute_box_mean(cbct_fov.data.float())))
    is_inside_fov = fraction.ground_truth.warp_volume(smoothed_fov, padding="zeros").data > 0.99
    candidate_indices = (fraction.lungs & is_inside_fov)[0, 0].nonzero().cpu().numpy()
    fixed_lps = transform_points(grid.index_to_lps, rng.choice(candidate_indices, LANDMARK_COUNT))

    header_shift = create_affine(shift=rng.choice([-1, 1], 3) * 200)
    header_transform = header_shift @ sample_affine(rng, geometry.center_lps, degrees=3, shift_mm=80)
    moving_lps = transform_points(header_transform, fraction.ground_truth.map_points(fixed_lps))
    cbct = fraction.cbct.with_data(torch.where(cbct_fov.data, fraction.cbct.data, AIR_HU).round().short())
    cbct = cbct.crop(cbct_fov.compute_bounding_box())
    return Case(
        Scan(fraction.ct.with_data(fraction.ct.data.round().short()), points=Points(fixed_lps), name="--fixed"),
        Scan(Volume(cbct.data, cbct.grid.apply_affine(header_transform)), points=Points(moving_lps), name="--moving"),
    )


def phantom_ct(seed: int = 100, spacing_mm: float = 2) -> Volume:
    """Create the CT of a thorax phantom, in HU.

    Args:
        seed: The seed of the anatomy.
        spacing_mm: The isotropic voxel size.
    """
    grid = Grid.from_center(np.ceil(np.array(PHANTOM_EXTENT_MM) / spacing_mm), spacing_mm, THORAX_CENTER_LPS)
    return create_phantom(grid, seed)[0]


def phantom_case(seed: int = 100, spacing_mm: float = 2) -> Case:
    """Create a planning CT and a CBCT of a thorax phantom, with corresponding landmarks.

    Args:
        seed: The seed of the anatomy and of its motion.
        spacing_mm: The isotropic voxel size of both scans.
    """
    return simulate_case(phantom_ct(seed, spacing_mm), seed, spacing_mm=spacing_mm)
