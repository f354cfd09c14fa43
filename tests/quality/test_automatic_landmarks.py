"""Automatic landmarks on real pairs, for the calibration."""

import numpy as np
import pytest

from ctreg.geometry.field import Field
from ctreg.geometry.grid import Grid
from ctreg.geometry.volume import Volume
from ctreg.ops.affine import create_affine
from ctreg.quality.automatic_landmarks import match_points, select_keypoints
from ctreg.registration.stages.lungs import get_fixed_lungs
from ctreg.simulation.noise import sample_smooth_noise, sample_white_noise
from ctreg.workflows.calibration import create_reference_pair
from helpers import CPU, THORAX, build_bundle_component, build_registrar

GRID = Grid.from_center((48, 40, 36), (1.0, 1.2, 1.5))
POINTS_LPS = np.random.default_rng(0).uniform(-10, 10, (150, 3))


def create_texture(seed):
    return Volume(sample_smooth_noise(np.random.default_rng(seed), GRID, 8, 1, CPU), GRID)


@pytest.mark.parametrize("seed", range(3))
def test_matching_corrects_the_guiding_field(seed):
    rng, fixed = np.random.default_rng(seed), create_texture(seed)
    shift_mm = rng.uniform(-40, 40, 3)
    moving = Volume(3 * fixed.data + 100, GRID.apply_affine(create_affine(shift=shift_mm)))
    field = Field.from_linear(create_affine(shift=shift_mm + rng.uniform(-2, 2, 3)), GRID, fixed.data)
    errors_mm = np.linalg.norm(match_points(fixed, moving, field, POINTS_LPS) - POINTS_LPS - shift_mm, axis=1)
    assert np.quantile(errors_mm, 0.9) < 0.4


def test_point_without_a_match_stays_where_the_field_put_it():
    fixed, moving = (
        create_texture(0),
        Volume(sample_white_noise(np.random.default_rng(1), (1, 1, *GRID.shape), CPU), GRID),
    )
    assert np.allclose(
        match_points(fixed, moving, Field.from_linear(np.eye(4), GRID, fixed.data), POINTS_LPS), POINTS_LPS
    )


def test_keypoints_lie_in_their_tissue_class(thorax_result):
    registration = thorax_result.case_result.registration
    pair = registration.preprocessed.pair
    keypoints_lps = select_keypoints(pair, registration.transform.coarse_forward, 50, np.random.default_rng(0))
    lung_weights = {tissue: get_fixed_lungs(pair).sample_points(points) for tissue, points in keypoints_lps.items()}
    assert lung_weights["real lung"].min() > 0.9 and lung_weights["real tissue"].max() < 0.1
    assert [len(points) for points in keypoints_lps.values()] == [50, 50]


def test_users_landmarks_take_precedence(coarse_phantom):
    reference = create_reference_pair(build_registrar(THORAX).pipeline, coarse_phantom)
    assert list(reference.points_by_tissue) == ["landmarks"]
    assert np.array_equal(reference.points_by_tissue["landmarks"][1], coarse_phantom.moving.points.lps)


def test_each_real_pair_is_loaded_beside_the_simulated_ones(coarse_phantom_files, tmp_path):
    fixed, moving = coarse_phantom_files["fixed"], coarse_phantom_files["moving"]
    (tmp_path / "cases.csv").write_text(f"case,patient,fixed,moving\na,1,{fixed},{moving}\nb,2,{fixed},\n")
    job = build_bundle_component(THORAX, "calibrate", "job", dataset_dir=str(tmp_path / "cases.csv"), pairs=3)
    assert len(job.list_loaders()) == 4
