"""Simulated follow-up scans of one abdomen with true point pairs, for the calibration run and the benchmarks."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ctreg.data.case import Case, PatientMode
from ctreg.data.scan import Scan
from ctreg.errors import InputError
from ctreg.geometry.field import Field
from ctreg.geometry.grid import Grid
from ctreg.geometry.volume import Volume
from ctreg.ops.affine import transform_points
from ctreg.ops.filters import compute_box_max, gaussian_blur, get_device_constant
from ctreg.simulation.ground_truth import GroundTruthCase
from ctreg.simulation.motion import sample_affine, sample_elastic_deformation
from ctreg.simulation.noise import sample_smooth_noise, sample_white_noise
from ctreg.simulation.phantom import ABDOMEN_CENTER_LPS, LEFT_KIDNEY, LIVER, RIGHT_KIDNEY, SPLEEN, create_phantom
from ctreg.simulation.tissue import add_gas_pockets
from ctreg.tissue import BLURRED_BODY_HU, SHADING_REFERENCE_RANGE_HU, UNENHANCED_ORGAN_HU
from ctreg.transforms.anatomy import segment_bones
from ctreg.transforms.intensity import restore_clipped_range
from ctreg.transforms.masks import fill_between

POINT_COUNT = 400
SPACING_MM = 2.5
END_MARGIN_SLICES = 8
"""No point is sampled in this many slices at either end of the scan."""
SCORED_TISSUES = ("organs", "soft", "bone")
SOLID_ORGAN_LABELS = (SPLEEN, RIGHT_KIDNEY, LEFT_KIDNEY, LIVER)


@dataclass(frozen=True)
class FollowUp:
    """How a follow-up scan differs from the baseline.

    Attributes:
        diaphragm_motion_mm: the motion of the diaphragm, of either sign.
        enhancement_ratio: the ratio of the contrast enhancement that remains.
        skeleton_strain: the strain of the deformation that includes the skeleton.
        slice_thickness_mm: the slice thickness of both scans.
        noise_hu: the standard deviation of the noise of both scans.
        has_gas: whether the follow-up gets gas pockets.
    """

    diaphragm_motion_mm: float
    enhancement_ratio: float
    skeleton_strain: float
    slice_thickness_mm: float = 5.0
    noise_hu: float = 10.0
    has_gas: bool = False


@dataclass(frozen=True)
class _TissueMasks:
    """Boolean masks of shape (1, 1, X, Y, Z). `cavity` is what moves with the breath."""

    organs: Tensor
    body: Tensor
    bone: Tensor
    cavity: Tensor

    @classmethod
    def from_scan(cls, hu: Volume, labels: Volume) -> _TissueMasks:
        """Segment `hu`, whose solid organs `labels` marks."""
        is_organ = torch.isin(labels.data, torch.tensor(SOLID_ORGAN_LABELS))
        organs = labels.with_data(is_organ.float()).resample_to(hu.grid).data > 0.5
        tissue = gaussian_blur(hu.data, 1.5) > BLURRED_BODY_HU
        body = fill_between(tissue, 2) & fill_between(tissue, 3)
        skeleton = segment_bones(hu)
        bone = (skeleton.with_data(skeleton.data.float()).resample_to(hu.grid).data > 0.3) & ~compute_box_max(organs, 3)
        organ_hull = fill_between(fill_between(gaussian_blur(organs.float(), (1, 1, 20)) > 0.05, 2), 3)
        return cls(organs, body, bone, organ_hull & ~compute_box_max(bone, 3) & body)


def _sample_motion(
    masks: _TissueMasks, grid: Grid, follow_up: FollowUp, is_sliding: bool, rng: np.random.Generator
) -> Field:
    """Return the field from the follow-up's points to the baseline's."""
    device = masks.body.device
    direction = get_device_constant([0.05, 0.25, 1], masks.body).view(3, 1, 1, 1)
    breathing = direction * (1 + 0.25 * sample_smooth_noise(rng, grid, 200, 1, device))
    breathing = breathing * (follow_up.diaphragm_motion_mm / SPACING_MM)
    breathing = breathing + sample_elastic_deformation(rng, grid, 0.025, (120, 60), device)
    weight = gaussian_blur(masks.cavity.float(), 3) * (1 - gaussian_blur(compute_box_max(masks.bone, 3).float(), 1))
    motion = gaussian_blur(breathing * (weight if is_sliding else gaussian_blur(weight, 10)), 1)
    set_up_error = sample_affine(rng, grid.center_lps, 4, 10)
    posture = sample_elastic_deformation(rng, grid, follow_up.skeleton_strain, (200,), device)
    return Field(motion + posture, grid, set_up_error)


def simulate_follow_up(
    ct: Volume, labels: Volume, follow_up: FollowUp, seed: int, point_count: int = POINT_COUNT
) -> GroundTruthCase:
    """Simulate a baseline (fixed) and a follow-up (moving) scan.

    Args:
        ct: an abdominal CT in HU.
        labels: its label map, with the values of `SOLID_ORGAN_LABELS`.
        follow_up: how the scans differ.
        seed: with an odd seed the organs slide along the body wall, and with an even one the wall moves with them.
        point_count: the number of points in each tissue class.
    """
    rng = np.random.default_rng(seed)
    hu, _ = Scan(ct.with_data(restore_clipped_range(ct.data))).get_hu_and_fov(SPACING_MM)
    grid, masks = hu.grid, _TissueMasks.from_scan(hu, labels)
    moving_to_fixed = _sample_motion(masks, grid, follow_up, bool(seed % 2), rng)

    enhancement_hu = (gaussian_blur(hu.data, 0.5) - UNENHANCED_ORGAN_HU).clamp(min=0)
    washout_hu = (1 - follow_up.enhancement_ratio) * enhancement_hu * compute_box_max(masks.cavity, 3) * ~masks.bone
    follow_up_hu = hu.data - washout_hu
    if follow_up.has_gas:
        follow_up_hu = add_gas_pockets(follow_up_hu, masks.cavity & ~compute_box_max(masks.organs, 3), grid, rng)
    output_grid = grid.resize(np.round(grid.extent_mm / (SPACING_MM, SPACING_MM, follow_up.slice_thickness_mm)))
    scans = []
    for image in (hu, moving_to_fixed.warp_volume(hu.with_data(follow_up_hu))):
        noise = follow_up.noise_hu * sample_white_noise(rng, (1, 1, *output_grid.shape), hu.data.device)
        scans.append(Scan(Volume((image.resample_to(output_grid).data + noise).round().short(), output_grid)))

    soft_tissue = masks.body & ~masks.organs & ~masks.bone & (hu.data > SHADING_REFERENCE_RANGE_HU[0])
    points_by_tissue = {}
    for tissue, mask in {"organs": masks.organs, "soft": soft_tissue, "bone": masks.bone, "air": ~masks.body}.items():
        warped_mask = moving_to_fixed.warp_volume(hu.with_data(mask.float()), padding="zeros").data > 0.9
        indices = warped_mask[0, 0, :, :, END_MARGIN_SLICES:-END_MARGIN_SLICES].nonzero().numpy()
        if len(indices):
            indices = rng.choice(indices, point_count) + np.array([0, 0, END_MARGIN_SLICES])
            moving_lps = transform_points(grid.index_to_lps, indices)
            points_by_tissue[tissue] = moving_to_fixed.map_points(moving_lps), moving_lps
    return GroundTruthCase(Case(scans[0], scans[1], patient_mode=PatientMode.INTER), points_by_tissue)


def simulate_random_follow_up(scan: Scan, seed: int, point_count: int = POINT_COUNT) -> GroundTruthCase:
    """Simulate a random follow-up. Either scan may be the more enhanced, and one moving scan in three is truncated.

    Args:
        scan: an abdominal CT with its label map.
        seed: determines the motion, the contrast phase and the noise.
        point_count: the number of points in each tissue class.

    Raises:
        InputError: if the label map is missing, or has none of `SOLID_ORGAN_LABELS`.
    """
    if scan.labels is None or not torch.isin(scan.labels.data, torch.tensor(SOLID_ORGAN_LABELS)).any():
        raise InputError(f"{scan.name} needs a label map with spleen, kidneys or liver, as {SOLID_ORGAN_LABELS}")
    rng = np.random.default_rng([seed, 1])
    follow_up = FollowUp(
        diaphragm_motion_mm=rng.choice([-34, 34]) * rng.uniform(),
        enhancement_ratio=rng.choice([0, rng.uniform(), 1]),
        skeleton_strain=0.03 * rng.uniform() ** 2,
        slice_thickness_mm=rng.choice([SPACING_MM, 3.0, 5.0]),
        noise_hu=rng.uniform(4, 18),
        has_gas=rng.uniform() < 0.5,
    )
    simulated = simulate_follow_up(scan.image, scan.labels, follow_up, seed, point_count)
    fixed, moving, points_by_tissue = (
        simulated.case.fixed.image,
        simulated.case.moving.image,
        simulated.points_by_tissue,
    )
    if rng.uniform() < 0.3:
        fixed, moving = moving, fixed
        points_by_tissue = {tissue: points[::-1] for tissue, points in points_by_tissue.items()}
    if rng.uniform() < 1 / 3:
        *plane_shape, slice_count = moving.grid.shape
        start, stop = np.round(np.array([rng.uniform(0, 0.3), rng.uniform(0.8, 1)]) * slice_count)
        moving = moving.crop(moving.grid.get_subgrid((0, 0, start), (*plane_shape, stop)))
    return GroundTruthCase(Case(Scan(fixed), Scan(moving), patient_mode=PatientMode.INTER), points_by_tissue)


def create_phantom_scan(seed: int) -> Scan:
    """Return the abdomen phantom of `seed`, with its label map."""
    return Scan(*create_phantom(Grid.from_center((136, 100, 124), SPACING_MM, ABDOMEN_CENTER_LPS), seed))
