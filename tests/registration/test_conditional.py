"""A stage's result is discarded if it matches gas at the expense of the anatomy."""

import numpy as np
import pytest
import torch

from ctreg.geometry.field import Field
from ctreg.geometry.grid import Grid
from ctreg.geometry.volume import Volume
from ctreg.registration.pair import ImagePair, append_fov
from ctreg.registration.stages.conditional import ConditionalStage, FallbackStage, compute_squared_difference
from ctreg.registration.steps import Step, StepKind
from ctreg.simulation.noise import sample_smooth_noise
from helpers import CPU

GRID = Grid.from_center((48, 48, 48), 2)
SHIFT_VOXELS = 4


def create_pair(has_tissue_moved):
    """Return faint texture with a gas pocket. The pocket moves along L, and the texture only if `has_tissue_moved`."""
    texture = 0.33 + 0.004 * sample_smooth_noise(np.random.default_rng(0), GRID, 5, 1, CPU)
    is_gas = torch.zeros_like(texture, dtype=torch.bool)
    is_gas[..., 14:30, 16:32, 16:32] = True
    moving = texture.roll(SHIFT_VOXELS * has_tissue_moved, 2).masked_fill(is_gas.roll(SHIFT_VOXELS, 2), 0)
    images = texture.masked_fill(is_gas, 0), moving
    return ImagePair(*(Volume(append_fov(image, torch.ones_like(image)), GRID) for image in images))


def follow_gas(pair, field):
    deformation = torch.zeros(1, 3, *GRID.shape)
    deformation[:, 0] = SHIFT_VOXELS
    yield Step(Field(deformation, GRID, field.linear), StepKind.DEFORMABLE)


def is_result_kept(stage, pair):
    steps = list(stage(pair, pair.create_identity_field()))
    return bool(steps and steps[-1].field.deformation.any())


@pytest.mark.parametrize("has_tissue_moved", [True, False])
def test_result_is_kept_only_if_the_texture_moved_with_the_gas(has_tissue_moved):
    pair = create_pair(has_tissue_moved)
    conditional = ConditionalStage(follow_gas, follow_gas, compute_squared_difference, 0.96, checks_texture=True)
    assert is_result_kept(conditional, pair) == has_tissue_moved
    assert is_result_kept(FallbackStage(follow_gas, texture_check_ratio=0.7), pair) == has_tissue_moved
    assert is_result_kept(FallbackStage(follow_gas), pair)
