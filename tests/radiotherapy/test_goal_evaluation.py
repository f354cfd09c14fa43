"""Evaluating a goal where the dose is partly unknown."""

import numpy as np
import pytest
import torch

from ctreg.data.goals import Constraint, Goal
from ctreg.data.scan import Scan
from ctreg.data.structures import Structure
from ctreg.geometry.grid import Grid
from ctreg.geometry.volume import Volume
from ctreg.radiotherapy.goals import evaluate_goals
from ctreg.radiotherapy.mapped_dose import MappedDose
from ctreg.radiotherapy.rasterization import create_roi_mask
from dicom_files import compute_beam_dose, create_slice_grid, create_sphere_contours, get_voxel_positions
from helpers import for_each_seed

CENTER_LPS = np.array([30, 0, 60])
GRID = create_slice_grid(Grid.from_center((100, 100, 100), 1, CENTER_LPS), spacing_mm=(2, 2, 2))
LOWER_HALF = GRID.get_subgrid((0, 0, 0), (25, 50, 50))


def create_volume(function, grid=GRID):
    return Volume(torch.from_numpy(function(get_voxel_positions(grid))).float()[None, None], grid)


def create_uniform_volume(value, grid=GRID):
    return Volume(torch.full((1, 1, *grid.shape), float(value)), grid)


def evaluate_goal(dose, constraint, radius_mm=15, offset_mm=(0, 0, 0)):
    """Evaluate `constraint` on a spherical organ."""
    organ = Structure(1, "Organ", create_sphere_contours(GRID, CENTER_LPS + offset_mm, radius_mm))
    return evaluate_goals([Goal(organ, constraint)], dose, Scan(create_uniform_volume(0), structures=[organ]))[0]


@for_each_seed
def test_minimum_mean_and_maximum_of_a_tiny_structure_are_ordered(seed):
    rng = np.random.default_rng(seed)
    dose, sphere = MappedDose(create_volume(compute_beam_dose)), (rng.uniform(1.2, 3), rng.uniform(20, 30, 3))
    minimum, mean, maximum = (evaluate_goal(dose, Constraint(name), *sphere).value for name in ("min", "mean", "max"))
    assert minimum < mean < maximum
    assert evaluate_goal(dose, Constraint("D", 2, "ml"), *sphere).value == maximum


@pytest.mark.parametrize(
    ("constraint", "status", "value"),
    [
        (Constraint("mean", limit=18), "unchecked", None),
        (Constraint("mean", limit=40), "unchecked", None),
        (Constraint("mean", limit=10), "missed", 15),
        (Constraint("V", 20, limit=60), "unchecked", None),
        (Constraint("max", limit=45), "met", 30),
    ],
)
def test_dose_beyond_the_grid_is_unknown(constraint, status, value):
    result = evaluate_goal(MappedDose(create_uniform_volume(30, LOWER_HALF)), constraint)
    assert (result.status, result.value) == (status, value and pytest.approx(value, abs=0.1))


@pytest.mark.parametrize(("limit_gy", "status"), [(33, "met"), (31, "undecided"), (29, "missed")])
def test_best_estimate_decides_a_miss_and_the_range_decides_a_pass(limit_gy, status):
    dose = create_uniform_volume(30)
    bounds = dose.with_data(torch.cat([dose.data - 32, dose.data - 28], dim=1))
    result = evaluate_goal(MappedDose(dose, bounds), Constraint("max", limit=limit_gy))
    assert result.status == status
    assert result.range == pytest.approx([28, 32], abs=0.01)


def test_structure_beyond_a_grid_that_ends_in_zeros_has_no_statistics():
    dose = create_volume(lambda points: 60.0 * (points[..., 2] < 40), LOWER_HALF)
    mask = create_roi_mask(create_sphere_contours(GRID, CENTER_LPS + (0, 0, 30), 10), GRID)
    statistics = MappedDose(dose).sample_structure(mask).summarize(60)
    assert statistics.to_json() == {"mean": None, "d95": None, "d2": None, "curve": None, "outside_dose_grid": 1}


@pytest.mark.parametrize(("imaged_side", "expected"), [(1, "met"), (-1, "unchecked")])
def test_maximum_is_known_only_if_the_hot_voxels_were_imaged(imaged_side, expected):
    imaged = create_volume(lambda points: imaged_side * (points[..., 2] - 60) > -5)
    dose = MappedDose(create_volume(lambda points: points[..., 2] - 40), imaged=imaged)
    assert evaluate_goal(dose, Constraint("max", limit=45)).status == expected
    assert evaluate_goal(dose, Constraint("D", 95, at_most=False, limit=1)).status == "unchecked"
