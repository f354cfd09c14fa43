"""The commissioning tests: a CT paired with itself after known transformations, following AAPM TG-132."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from enum import StrEnum
from functools import partial

import numpy as np
from scipy.spatial.transform import Rotation
from torch import Tensor

from ctreg.data.case import Case
from ctreg.data.scan import Scan
from ctreg.errors import InputError
from ctreg.geometry.grid import Grid
from ctreg.geometry.volume import Volume
from ctreg.ops.affine import create_affine, create_affine_about_center, transform_points
from ctreg.ops.filters import compute_box_max
from ctreg.simulation.conebeam import ConeBeamGeometry
from ctreg.simulation.noise import sample_white_noise
from ctreg.tissue import AIR_HU
from ctreg.transforms.masks import segment_body_and_lungs
from ctreg_vxmpp.anatomy import Anatomy
from ctreg_vxmpp.fraction_simulation import AnatomicalChange, simulate_fraction

POINT_COUNT = 5000
SPACING_MM = 2.0
NOISE_HU = 15
MIN_LENGTH_MM = 80
"""A shorter CT leaves too little tissue inside the simulated field of view after the largest motion."""
MIN_CANDIDATE_VOXELS = 500

# The values of TG-132's translation test, and of its translation and rotation test.
TRANSLATION_MM = (10, 5, 15)
ROTATION_TEST_TRANSLATION_MM = (5, 15, 20)
ROTATION_DEGREES = (-5, 8, 10)


class MotionKind(StrEnum):
    """The kind of a commissioning test. The quality check must fail an `INVALID` pair."""

    RIGID = "rigid"
    DEFORMABLE = "deformable"
    INVALID = "wrong"


@dataclass(frozen=True)
class KnownMotionCase:
    """A case with known point correspondences.

    Attributes:
        case: The two scans.
        fixed_lps: Points in the fixed scan, (N, 3) in mm.
        moving_lps: The true positions of those points in the moving scan.
    """

    case: Case
    fixed_lps: np.ndarray
    moving_lps: np.ndarray


@dataclass(frozen=True)
class CommissioningTest:
    """One commissioning test.

    Attributes:
        name: The test's name in the outputs.
        kind: The kind of transformation, which selects the measures.
        create_case: Simulates the scans. It is deferred, so that only one test's scans are in memory.
    """

    name: str
    kind: MotionKind
    create_case: Callable[[], KnownMotionCase]


def _sample_points(mask: Tensor, grid: Grid) -> np.ndarray:
    """Sample LPS points inside `mask`, at least 6 mm from its surface and from the faces of `grid`."""
    eroded = ~compute_box_max(~mask, 7)
    indices = eroded[0, 0, 3:-3, 3:-3, 3:-3].nonzero().cpu().numpy() + 3
    if len(indices) < MIN_CANDIDATE_VOXELS:
        raise InputError(
            f"--fixed has {len(indices)} voxels of tissue at least 6 mm inside the body and the simulated field of "
            f"view, but commissioning needs {MIN_CANDIDATE_VOXELS}; give a whole planning CT in HU"
        )
    return transform_points(grid.index_to_lps, np.random.default_rng(0).choice(indices, POINT_COUNT))


def _create_noisy_scan(hu: Volume, seed: int) -> Scan:
    noise = NOISE_HU * sample_white_noise(np.random.default_rng(seed), tuple(hu.data.shape), hu.data.device)
    return Scan(hu.with_data((hu.data + noise).round().short()), name="the simulated scan")


def _to_feet_first_grid(grid: Grid) -> Grid:
    return grid.apply_affine(create_affine_about_center(grid.center_lps, np.diag([-1, 1, -1])))


def _to_thick_slice_grid(grid: Grid) -> Grid:
    return grid.resize(np.ceil(grid.extent_mm / (2.5, 2.5, 5)))


def _create_linear_case(
    ct: Scan, fixed_to_moving: np.ndarray, convert_grid: Callable[[Grid], Grid] | None = None
) -> KnownMotionCase:
    """Move the patient inside the scanner: the voxels are resampled, and the header does not reveal the motion."""
    hu, fov = ct.get_hu_and_fov(SPACING_MM)
    body, _ = segment_body_and_lungs(hu, fov.data > 0.5)
    fixed_lps = _sample_points(body, hu.grid)
    grid = hu.grid.pad(20)
    if convert_grid is not None:
        grid = convert_grid(grid)
    hu_above_air = Volume(hu.data - AIR_HU, hu.grid.apply_affine(fixed_to_moving)).resample_to(grid, "zeros")
    moving = _create_noisy_scan(hu_above_air.with_data(hu_above_air.data + AIR_HU), 0)
    return KnownMotionCase(Case(ct, moving), fixed_lps, transform_points(fixed_to_moving, fixed_lps))


def _create_deformable_case(ct: Scan, change: AnatomicalChange, diameter_mm: float, severity: float) -> KnownMotionCase:
    """Simulate a fraction. A `severity` of 0 gives a second CT of full length instead of a CBCT."""
    anatomy = ct.get_cached("anatomy", partial(Anatomy.from_ct, ct.image, SPACING_MM))
    grid = anatomy.create_grid(SPACING_MM)
    geometry = ConeBeamGeometry(np.zeros(3), diameter_mm, 180 if severity else 2 * grid.extent_mm[2], severity)
    fraction = simulate_fraction(anatomy, grid, geometry, change, np.random.default_rng(0), variability=0)
    warped_fov = fraction.ground_truth.warp_volume(fraction.cbct.with_data(fraction.cbct_fov.float()), padding="zeros")
    fixed_lps = _sample_points(fraction.body & (warped_fov.data > 0.5) & fraction.ct_fov, grid)
    header_transform = create_affine(shift=TRANSLATION_MM)
    moving_hu = fraction.cbct.data.where(fraction.cbct_fov, AIR_HU).round().short()
    moving = Scan(Volume(moving_hu, grid.apply_affine(header_transform)), name="the simulated scan")
    moving_lps = transform_points(header_transform, fraction.ground_truth.map_points(fixed_lps))
    return KnownMotionCase(Case(_create_noisy_scan(fraction.ct, 1), moving), fixed_lps, moving_lps)


def iterate_commissioning_tests(ct: Scan) -> Iterator[CommissioningTest]:
    """Yield the commissioning tests of the planning CT `ct`.

    Raises:
        InputError: If `ct` is shorter than `MIN_LENGTH_MM`.
    """
    length_mm = np.ptp(ct.grid.corners_lps[:, 2])
    if round(length_mm) < MIN_LENGTH_MM:
        raise InputError(
            f"{ct.name} is {length_mm:.0f} mm long from head to feet, but commissioning needs at least "
            f"{MIN_LENGTH_MM} mm; give a whole planning CT"
        )
    shift = create_affine(shift=TRANSLATION_MM)
    rotation_matrix = Rotation.from_euler("xyz", ROTATION_DEGREES, degrees=True).as_matrix()
    rotation = create_affine_about_center(ct.grid.center_lps, rotation_matrix, ROTATION_TEST_TRANSLATION_MM)
    for name, fixed_to_moving, convert_grid in (
        ("Shift by 10, 5 and 15 mm", shift, None),
        ("Shift by 5, 15 and 20 mm; rotation by -5, 8 and 10°", rotation, None),
        ("That shift, stored feet first", shift, _to_feet_first_grid),
        ("That rotation, in slices of 5 mm", rotation, _to_thick_slice_grid),
    ):
        yield CommissioningTest(name, MotionKind.RIGID, partial(_create_linear_case, ct, fixed_to_moving, convert_grid))

    breathing = AnatomicalChange(15, gas=False)
    weight_loss = AnatomicalChange(4, bone_motion_scale=0, weight_loss_mm=7, gas=False)
    for name, change, diameter_mm, severity in (
        ("A breath of 15 mm, as a CT", breathing, 700, 0),
        ("A breath of 15 mm, as a simulated CBCT", breathing, 460, 0.7),
        ("7 mm of weight loss, as a simulated CBCT", weight_loss, 460, 0.7),
    ):
        create_case = partial(_create_deformable_case, ct, change, diameter_mm, severity)
        yield CommissioningTest(name, MotionKind.DEFORMABLE, create_case)

    mirror = create_affine_about_center(ct.grid.center_lps, np.diag([-1, 1, 1]))
    yield CommissioningTest("Mirrored, left for right", MotionKind.INVALID, partial(_create_linear_case, ct, mirror))
