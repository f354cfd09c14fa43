"""The refinement's convergence test, bone prior and detail similarity, and the discrete search."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from ctreg.geometry.field import Field
from ctreg.geometry.grid import Grid
from ctreg.geometry.volume import Volume
from ctreg.ops.affine import create_affine
from ctreg.registration.constraints import DisplacementPrior
from ctreg.registration.detail_correlation import DetailCorrelation
from ctreg.registration.pair import ImagePair, append_fov
from ctreg.registration.stages.refinement import LocalCorrelation, RefinementStage
from ctreg.registration.stages.search import DisplacementSearchStage
from ctreg.simulation.noise import sample_smooth_noise
from helpers import CPU, THORAX, build_bundle_component

GRID = Grid.from_center((40, 40, 40), 3)
WINDOW_HU = (-1000, 2000)
POINTS_LPS = np.random.default_rng(0).uniform(-25, 25, (100, 3))


@pytest.fixture(scope="module")
def stage():
    return RefinementStage(LocalCorrelation(), build_bundle_component(THORAX, "inference", "solver"), [(3, 12)])


def create_texture(seed, scale_mm=6):
    return sample_smooth_noise(np.random.default_rng(seed), GRID, scale_mm, 1, CPU)


def create_shifted_pair(shift_mm, artifact=0):
    """Return a lung-like texture, and the same with `artifact` added and its grid shifted by `shift_mm`."""
    image, fov = 0.1 + 0.02 * create_texture(0), torch.ones(1, 1, *GRID.shape)
    moving = Volume(append_fov((image + artifact).clamp(min=0), fov), GRID.apply_affine(create_affine(shift=shift_mm)))
    return ImagePair(Volume(append_fov(image, fov), GRID), moving, window_hu=WINDOW_HU)


def measure_error_mm(stage, pair, shift_mm):
    *_, step = stage(pair, pair.create_identity_field())
    return np.linalg.norm(step.field.map_points(POINTS_LPS) - POINTS_LPS - shift_mm, axis=1).mean()


def test_iteration_count_follows_the_remaining_motion(stage):
    iteration_counts = []

    def count_iteration(*images):
        iteration_counts[-1] += 1
        return stage.similarity(*images)

    converging = replace(stage, similarity=count_iteration, tolerance_voxels=0.1)
    for shift_mm in ((0, 0, 0), (4, 0, 2)):
        iteration_counts.append(0)
        assert measure_error_mm(converging, create_shifted_pair(shift_mm), shift_mm) < 0.3
    assert 1 == iteration_counts[0] < iteration_counts[1] < 12


def test_prior_releases_points_that_lie_far_from_it(stage):
    pair = create_shifted_pair((0, 0, 0))
    wrong_field = Field.from_displacement(torch.full((1, 3, *GRID.shape), 15.0), GRID)
    pair = pair.with_context(
        bone_prior=DisplacementPrior(wrong_field, Volume(torch.full((1, 1, 40, 40, 40), 0.02), GRID))
    )
    assert measure_error_mm(stage, pair, 0) > 3
    assert measure_error_mm(replace(stage, prior_scale_mm=8), pair, 0) < 0.3


def test_detail_similarity_is_less_disturbed_by_wide_artifacts(stage):
    shift_mm = (1.5, 0, 1)
    pair = create_shifted_pair(shift_mm, artifact=0.04 * create_texture(1, 24))
    detail_stage = replace(stage, similarity=DetailCorrelation(window_hu=WINDOW_HU))
    assert measure_error_mm(detail_stage, pair, shift_mm) < 0.8 * measure_error_mm(stage, pair, shift_mm)


def test_detail_similarity_is_the_plain_one_in_soft_tissue():
    fixed, warped = (0.335 + 0.004 * create_texture(seed) for seed in (0, 1))
    weight = torch.ones_like(fixed)
    actual, expected = (
        DetailCorrelation(window_hu=WINDOW_HU)(fixed, warped, weight),
        LocalCorrelation()(fixed, warped, weight),
    )
    assert torch.allclose(actual.negative_gradient, expected.negative_gradient, atol=1e-5)


def test_search_finds_a_shift_beyond_the_capture_range_of_the_refinement(stage):
    shift_mm = (12, -9, 15)
    pair = create_shifted_pair(shift_mm)
    assert measure_error_mm(stage, pair, shift_mm) > 10
    assert measure_error_mm(DisplacementSearchStage(spacing_mm=3, radius_mm=18), pair, shift_mm) < 0.5


def test_search_yields_nothing_without_a_common_field_of_view():
    pair = create_shifted_pair((300, 0, 0))
    assert not list(DisplacementSearchStage(spacing_mm=3, radius_mm=18)(pair, pair.create_identity_field()))
