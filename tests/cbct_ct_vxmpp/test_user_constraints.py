"""Landmark- and contour-guided registration (`--steer`), and rigid structures (`--keep_rigid`)."""

from dataclasses import replace

import numpy as np
import pytest
import torch

import ctreg
from ctreg.data.points import Points
from ctreg.geometry.field import Field
from ctreg.geometry.grid import Grid
from ctreg.io.images import write_image
from ctreg.io.points import write_points
from ctreg.ops.affine import transform_points
from ctreg.registration.stages.guidance import fit_landmarks
from ctreg.report.summary import create_summary_row
from ctreg.simulation.conebeam import ConeBeamGeometry
from ctreg_vxmpp.example import phantom_ct
from dicom_files import create_sphere_contours, write_rtstruct
from helpers import (
    CPU,
    THORAX,
    build_registrar,
    create_random_field,
    create_random_grid,
    for_each_seed,
    read_case_files,
    sample_inner_points,
)

GUIDED_LPS = np.array([-65.0, 0, 70])
DISTANT_LPS = np.array([[70.0, 10, 90], [-60, 0, 170]])


def create_sphere_mask(image, center_lps, radius_mm):
    x, y, z = ConeBeamGeometry(center_lps, 0, 0).compute_center_offsets(image.grid, CPU)
    return image.with_data((x**2 + y**2 + z**2 < radius_mm**2).short())


def compute_max_distance_change_mm(points, mapped_points):
    return (torch.pdist(torch.tensor(mapped_points)) - torch.pdist(torch.tensor(points))).abs().max()


@pytest.fixture(scope="module")
def ct():
    """The part of a thorax phantom that contains the test points."""
    phantom = phantom_ct(spacing_mm=3)
    return phantom.crop(phantom.grid.crop_to_points(np.array([[-105, -40, 20], [95, 75, 185]])))


@pytest.fixture
def identical_scans(ct, tmp_path):
    """The files of a case whose true field is the identity, so that only the constraints cause motion."""
    write_image(tmp_path / "ct.nii.gz", ct)
    return {"fixed": tmp_path / "ct.nii.gz", "moving": tmp_path / "ct.nii.gz"}


@for_each_seed
def test_landmarks_are_fitted_on_any_grid(seed):
    rng = np.random.default_rng(seed)
    field = create_random_field(rng, create_random_grid(rng).to_canonical_isotropic(2))
    fixed_lps = sample_inner_points(rng, field.grid, 3)
    moving_lps = field.map_points(fixed_lps) + rng.uniform(-2, 2, (3, 3))
    assert np.abs(fit_landmarks(field, fixed_lps, moving_lps).map_points(fixed_lps) - moving_lps).max() < 0.2


def test_large_correction_does_not_widen_the_kernel_of_a_small_one():
    identity = Field.from_linear(np.eye(4), Grid.from_center((80, 40, 40), 4), torch.empty(1))
    fixed_lps = np.array([[-100.0, 0, 0], [100, 0, 0]])
    offsets_mm = np.array([[25, 0, 0], [3, 0, 0]])
    field = fit_landmarks(identity, fixed_lps, fixed_lps + offsets_mm)
    assert np.allclose(field.map_points(fixed_lps), fixed_lps + offsets_mm, atol=0.05)
    nearby_lps = fixed_lps + (0, 30, 0)
    expected_mm = offsets_mm[:, 0] * np.exp(-((30 / np.array([50, 8])) ** 2) / 2)
    assert (field.map_points(nearby_lps) - nearby_lps)[:, 0] == pytest.approx(expected_mm, rel=0.03, abs=0.05)


def test_aligned_landmark_next_to_a_large_correction_stays_aligned_without_folding():
    identity = Field.from_linear(np.eye(4), Grid.from_center((60, 40, 40), 4), torch.empty(1))
    fixed_lps = np.array([[0.0, 0, 0], [40, 0, 0]])
    moving_lps = np.array([[20.0, 0, 0], [40, 0, 0]])
    field = fit_landmarks(identity, fixed_lps, moving_lps)
    assert np.allclose(field.map_points(fixed_lps), moving_lps, atol=0.05)
    assert field.compute_jacobian().data.min() > 0.3


def test_landmarks_guide_locally_and_every_output_flags_their_score(identical_scans, tmp_path):
    fixed_lps = GUIDED_LPS + [[0, 0, 0], [0, 30, -20]]
    points = {"fixed_points": tmp_path / "fixed.csv", "moving_points": tmp_path / "moving.csv"}
    write_points(points["fixed_points"], Points(fixed_lps))
    write_points(points["moving_points"], Points(fixed_lps + [[6, 0, -8], [0, 0, 0]]))
    result = ctreg.register(**identical_scans, **points, steer="Points", network=False, device="cpu")
    assert result.metrics["after"]["landmark_error_mm"]["max"] < 0.5
    assert result.metrics["field"]["folded_voxels"] == 0
    assert np.abs(result.warp_points(DISTANT_LPS, onto="moving") - DISTANT_LPS).max() < 0.3
    assert result.metrics["points_steered"]
    assert create_summary_row(result.record)["points_steered"]
    assert "they steered the match" in result.summary()
    assert "the points steered the match" in result.report()


def test_selected_label_guides_without_initial_overlap_and_the_other_is_only_scored(identical_scans, ct):
    def create_labels(shift_mm, radius_mm):
        guiding = create_sphere_mask(ct, GUIDED_LPS + shift_mm, radius_mm)
        return ct.with_data(guiding.data + 2 * create_sphere_mask(ct, DISTANT_LPS[0] + shift_mm, 10).data)

    labels = {"fixed_labels": create_labels((0, 0, 0), 11), "moving_labels": create_labels((0, 12, -18), 10)}
    case = read_case_files(identical_scans, **labels, steer="label 1")
    metrics = build_registrar(THORAX, network=False).register(case).metrics
    assert [(row["dice"] > 0.85, row["steered"]) for row in metrics["structures"]] == [(True, True), (False, False)]
    assert metrics["labels_steered"]
    assert metrics["field"]["folded_voxels"] == 0


@pytest.mark.slow
def test_structure_contoured_on_both_scans_guides(half_scale_dicom_dataset, half_scale_phantom, tmp_path):
    dataset = half_scale_dicom_dataset
    fixed_ptv = create_sphere_contours(dataset.grids[0], half_scale_phantom.fixed.points.lps.mean(0), 22)
    moving_ptv = create_sphere_contours(dataset.grids[1], half_scale_phantom.moving.points.lps.mean(0) + (5, 0, 0), 17)
    fixed, moving = dataset.files["fixed"], dataset.files["moving"]
    result = ctreg.register(
        fixed,
        moving,
        fixed_structures=write_rtstruct(tmp_path / "plan.dcm", fixed, {"PTV": fixed_ptv, "Boost": fixed_ptv[3:-3]}),
        moving_structures=write_rtstruct(tmp_path / "fraction.dcm", moving, {"ptv": moving_ptv}),
        steer="PTV",
        device="cpu",
    )
    rows = {row["name"]: row for row in result.metrics["structures"]}
    assert rows["PTV"]["dice"] > 0.93
    assert [rows[name]["steered"] for name in ("PTV", "ptv", "Boost")] == [True, True, False]
    assert "PTV (steered the match)" in result.report().replace("</button>", "")


@pytest.mark.slow
def test_rigid_structure_preserves_distances_and_follows_the_mean_motion(thorax, thorax_result):
    landmarks_lps = thorax.fixed.points.lps
    mask = create_sphere_mask(thorax.fixed.image, landmarks_lps[landmarks_lps[:, 2].argsort()[150]], 25)
    points_lps = transform_points(mask.grid.index_to_lps, mask.data[0, 0].nonzero().numpy())[::20]
    result = build_registrar(THORAX).register(replace(thorax, fixed=replace(thorax.fixed, keep_rigid=mask)))
    unconstrained_lps = thorax_result.warp_points(points_lps, onto="moving")
    constrained_lps = result.warp_points(points_lps, onto="moving")
    assert compute_max_distance_change_mm(points_lps, unconstrained_lps) > 2
    assert compute_max_distance_change_mm(points_lps, constrained_lps) < 0.05
    assert np.linalg.norm(constrained_lps.mean(0) - unconstrained_lps.mean(0)) < 0.2
    assert result.metrics["field"]["folded_voxels"] == 0
    assert "--keep_rigid" in result.summary()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"steer": "points"}, "needs --fixed_points and --moving_points"),
        ({"steer": "labels"}, "needs --fixed_labels and --moving_labels"),
        ({"steer": "PTV"}, "must be drawn on both scans"),
        ({"steer": "PTW"}, "did you mean 'PTV'"),
        ({"keep_rigid": "Cord"}, "there is no structure 'Cord'"),
    ],
)
def test_constraint_without_its_input_is_rejected(half_scale_dicom_dataset, options, message):
    with pytest.raises(ctreg.InputError, match=message):
        read_case_files(half_scale_dicom_dataset.files | options)
