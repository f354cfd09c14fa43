import numpy as np
import pytest
import torch

from ctreg.geometry.grid import Grid
from ctreg.simulation.conebeam import ConeBeamGeometry
from ctreg.simulation.phantom import LEFT_LUNG, THORAX_CENTER_LPS, create_phantom
from ctreg.transforms.intensity import calibrate_hu, restore_clipped_range
from ctreg.transforms.masks import detect_fov, segment_body_and_lungs
from helpers import CPU

GRID = Grid.from_center((112, 84, 100), 3, THORAX_CENTER_LPS)
CT, LABELS = create_phantom(GRID)
FOV_MASK = ConeBeamGeometry(np.array([40, 0, 80]), 230, 160).compute_fov_mask(GRID, CPU)


def compute_dice(a, b):
    return 2 * (a & b).sum() / (a.sum() + b.sum())


@pytest.mark.parametrize("padding", [-1000, -2048, -3024, torch.nan])
def test_fov_is_detected_for_any_padding_value(padding):
    fov_mask = detect_fov(CT.with_data(torch.where(FOV_MASK, CT.data.clamp(min=-1000), padding)))
    assert (
        fov_mask[FOV_MASK & (CT.data > -990)].all()
        and not fov_mask[~FOV_MASK].any()
        and compute_dice(fov_mask, FOV_MASK) > 0.97
    )


@pytest.mark.parametrize("fov_mask", [torch.ones_like(FOV_MASK), FOV_MASK])
def test_lungs_are_segmented_in_a_full_and_a_truncating_fov(fov_mask):
    body, lungs = segment_body_and_lungs(CT, fov_mask)
    assert compute_dice(lungs, (LABELS.data >= LEFT_LUNG) & fov_mask) > 0.93
    assert body[(LABELS.data > 0) & fov_mask].float().mean() > 0.98 and not body[CT.data < -970].any()


def test_calibration_preserves_hu_and_converts_other_scales():
    assert torch.equal(calibrate_hu(CT.data, FOV_MASK)[FOV_MASK], CT.data[FOV_MASK])
    assert (calibrate_hu(0.3 * CT.data + 900, FOV_MASK) - CT.data)[FOV_MASK].abs().mean() < 50


def test_air_is_restored_only_in_a_clipped_ct():
    hu = create_phantom(Grid.from_center((112, 84, 40), 3, (0, 0, 60)))[0].data
    restored = restore_clipped_range(hu.clamp(-125, 275))
    assert restore_clipped_range(hu) is hu and ((restored < -500) == (hu < -500)).float().mean() > 0.95
