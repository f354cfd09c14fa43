import numpy as np
import pytest
import torch

from ctreg.devices import ITERATIONS_PER_SYNC
from ctreg.geometry import fold_correction
from ctreg.geometry.field import Field
from ctreg.geometry.fold_correction import FoldCorrection
from ctreg.geometry.jacobian import compute_min_determinant
from ctreg.geometry.volume import Volume
from ctreg.metrics.scores import compute_field_statistics
from helpers import create_random_field, create_random_grid, for_each_seed


def create_folded_case(seed, amplitude_voxels):
    """Create a random field that is cropped to 10³ voxels around its worst fold, and a larger oblique output grid."""
    rng = np.random.default_rng(seed)
    field = create_random_field(rng, create_random_grid(rng), amplitude_voxels)
    determinants = compute_min_determinant(field.deformation)[0]
    worst_cell = np.array(np.unravel_index(int(determinants.argmin()), determinants.shape))
    start = np.clip(worst_cell - 5, 0, np.array(field.grid.shape) - 10)
    grid = field.grid.get_subgrid(start, start + 10)
    cropped = Field(Volume(field.deformation, field.grid).crop(grid).data, grid, field.linear)
    assert compute_min_determinant(cropped.deformation).min() < 0
    return cropped, create_random_grid(rng, grid.center_lps).crop_to_points(grid.corner_voxels_lps)


@for_each_seed
@pytest.mark.parametrize("amplitude_voxels", [5, 12])
def test_output_field_satisfies_min_jacobian_on_any_grid(seed, amplitude_voxels, monkeypatch):
    # The guarantee holds for any iteration limit, and a low one reaches the later attempts sooner.
    monkeypatch.setattr(fold_correction, "MAX_ITERATIONS", 10)
    corrected = FoldCorrection(0.1)(*create_folded_case(seed, amplitude_voxels))
    assert compute_field_statistics(corrected.output_field).min_jacobian > 0.0999


def test_deformation_is_smoothed_and_scaled_if_local_correction_fails(monkeypatch):
    monkeypatch.setattr(fold_correction, "MAX_ITERATIONS", 0)
    corrected = FoldCorrection(0.1)(*create_folded_case(0, 40))
    assert compute_field_statistics(corrected.output_field).min_jacobian > 0.0999
    warnings, failures = corrected.describe_problems("field")
    assert corrected.is_scaled and not warnings and "folded too much" in failures[0]


@pytest.mark.parametrize("device_type", ["cpu", "cuda"])
def test_isolated_fold_is_corrected_locally_on_a_copy(device_type, monkeypatch):
    monkeypatch.setitem(ITERATIONS_PER_SYNC, "cpu", ITERATIONS_PER_SYNC[device_type])
    rng = np.random.default_rng(0)
    field = create_random_field(rng, create_random_grid(rng), 0.3)
    field.deformation[0, 0, 10, 10, 10] += 3
    original = field.deformation.clone()
    corrected = FoldCorrection(0.1)(field, field.grid).field
    assert compute_min_determinant(corrected.deformation).min() > 0
    assert 0 < (corrected.deformation != original).any(1).sum() < 60
    assert torch.equal(field.deformation, original)
