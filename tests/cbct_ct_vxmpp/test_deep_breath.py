"""Deep inspiration, on the phantom and on a real pair."""

import numpy as np
import pytest
import torch

from ctreg.geometry.field import Field
from ctreg.geometry.grid import Grid
from ctreg.geometry.volume import Volume
from ctreg.io.datasets import find_files_by_role
from ctreg.quality.agreement import compute_vessel_correlation
from ctreg.registration.changed_tissue import ChangedTissue
from ctreg.registration.pair import ImagePair, append_fov
from ctreg.registration.preprocessing.scans import create_image_pair
from ctreg.simulation.conebeam import ConeBeamGeometry
from ctreg.simulation.noise import sample_smooth_noise
from helpers import (
    CPU,
    DATA_DIRECTORY,
    THORAX,
    build_registrar,
    create_case_from_volumes,
    get_mean_landmark_error,
    needs_data,
    read_case_files,
)

GRID = Grid.from_center((80, 80, 50), 2)
X, Y, Z = ConeBeamGeometry(np.zeros(3), 0, 0).compute_center_offsets(GRID, CPU)
RADIUS_MM = torch.hypot(X, Y)
IS_LUNG = RADIUS_MM < 40


def create_chest(lung_hu=-850.0, cavity=None):
    hu = torch.where(IS_LUNG, lung_hu, torch.where(RADIUS_MM < 72, 20.0, -1000))
    return Volume(hu if cavity is None else hu.masked_fill(cavity, lung_hu), GRID)


def measure_changed_ml(fixed, moving, is_deep_breath, stretch=1.0):
    """Detect the change under a field that stretches the scan along S."""
    case = create_case_from_volumes(fixed, Volume(moving.data, GRID.apply_affine(np.diag([1, 1, stretch, 1]))))
    pair = create_image_pair((case.fixed, case.moving), 2.0, (-1000, 2000))
    if is_deep_breath:
        pair = pair.with_context(sliding_lungs=Volume(IS_LUNG.float(), GRID).resample_to(GRID.downsample()))
    field = Field.from_displacement(torch.cat([0 * X, 0 * Y, (stretch - 1) * Z], dim=1), GRID)
    changed_tissue = ChangedTissue.from_pair(pair, field, GRID)
    return changed_tissue.volume_ml if changed_tissue else 0


def test_density_that_follows_the_volume_is_not_changed_tissue():
    expiration, inspiration = create_chest(-300.0), create_chest(-680.0)
    assert measure_changed_ml(expiration, inspiration, is_deep_breath=False, stretch=2.2) > 200
    assert measure_changed_ml(expiration, inspiration, is_deep_breath=True, stretch=2.2) == 0
    assert measure_changed_ml(expiration, inspiration, is_deep_breath=True, stretch=1.0) > 200


@pytest.mark.parametrize(("thickness_mm", "is_reported"), [(10, False), (22, True)])
def test_only_a_thin_sheet_beside_the_lung_counts_as_a_pleural_recess(thickness_mm, is_reported):
    moving = create_chest(cavity=(40 + thickness_mm > RADIUS_MM) & (Y > 0) & (Z.abs() < 30))
    assert measure_changed_ml(create_chest(), moving, is_deep_breath=False) > 50
    assert (measure_changed_ml(create_chest(), moving, is_deep_breath=True) > 50) == is_reported


@pytest.mark.parametrize(("stretch", "is_reported"), [(1.0, True), (0.7, False)])
def test_thin_effusion_is_reported_unless_the_lungs_deflated(stretch, is_reported):
    fluid = create_chest().data.masked_fill((RADIUS_MM > 30) & IS_LUNG & (Y > 0) & (Z.abs() < 30), 20)
    assert (measure_changed_ml(create_chest(), Volume(fluid, GRID), True, stretch) > 30) == is_reported


def test_vessel_correlation_needs_enough_lung_and_the_same_vessels():
    def correlate(moving_seed, lung_radius_mm):
        images = [
            0.1 + 0.02 * sample_smooth_noise(np.random.default_rng(seed), GRID, 6, 1, CPU) for seed in (0, moving_seed)
        ]
        pair = ImagePair(*(Volume(append_fov(image, torch.ones_like(image)), GRID) for image in images))
        lungs = Volume((lung_radius_mm > RADIUS_MM).float(), GRID)
        return compute_vessel_correlation(pair.create_level(GRID, 2.0), pair.create_identity_field(), lungs)

    assert correlate(0, 60) > 0.9 and abs(correlate(1, 60)) < 0.05
    assert correlate(0, 20) is None


def test_ordinary_breath_skips_the_lung_stages(thorax_result):
    assert {"breath", "lungs"}.isdisjoint(step.stage for step in thorax_result.case_result.registration.steps)


@pytest.mark.slow
@needs_data
def test_real_deep_inspiration_is_registered_without_invented_change():
    result = build_registrar(THORAX).register(
        read_case_files(find_files_by_role(DATA_DIRECTORY / "cases/inspiration_1"))
    )
    assert {"breath", "lungs"} <= {step.stage for step in result.case_result.registration.steps}
    assert get_mean_landmark_error(result) < 1.7
    assert result.metrics["changed_tissue"] == []
    assert result.metrics["verdict"] != "fail"
