"""Propagation of atlas labels to a finer grid, and their fusion by majority vote."""

import numpy as np
import pytest
import torch
from scipy import ndimage

from ctreg.geometry.field import Field
from ctreg.geometry.grid import Grid
from ctreg.geometry.volume import Volume
from ctreg.simulation.conebeam import ConeBeamGeometry
from ctreg.simulation.motion import sample_affine
from ctreg.transforms.warping import resample_labels, warp_labels
from ctreg_rcn.fusion import PropagatedLabels, fuse_labels
from helpers import CPU, for_each_seed


def fuse_rows(label_rows, atlas_values, fov_rows=None):
    """Fuse one row of voxels per atlas, and return the labels and the agreement as lists."""
    labels = torch.tensor(label_rows)
    fov_masks = torch.ones_like(labels).bool() if fov_rows is None else torch.tensor(fov_rows).bool()
    atlases = list(map(PropagatedLabels, labels, fov_masks, atlas_values, strict=True))
    fused, agreement = fuse_labels(atlases, Volume(None, Grid.from_center((labels.shape[1], 1, 1), 1)))
    return fused.data.flatten().tolist(), agreement.data.flatten().tolist()


def count_boundary_faces(labels):
    return sum(int(labels.diff(dim=axis).count_nonzero()) for axis in (2, 3, 4))


def test_majority_label_wins_and_its_vote_ratio_is_the_agreement():
    labels, agreement = fuse_rows([[1, 1, 0, 2], [1, 0, 0, 1], [1, 0, 0, 2]], [{1, 2}] * 3)
    assert labels == [1, 0, 0, 2]
    assert agreement == pytest.approx([1, 2 / 3, 1, 2 / 3])


def test_atlas_abstains_on_a_value_that_it_lacks():
    labels, _ = fuse_rows([[7, 7], [0, 1], [0, 1]], [{1, 7}, {1}, {1}])
    assert labels == [7, 1]


def test_atlas_abstains_outside_its_field_of_view():
    assert fuse_rows([[1, 0], [0, 0], [0, 0]], [{1}] * 3, fov_rows=[[1, 0], [0, 0], [0, 0]]) == ([1, 0], [1, 0])


@for_each_seed
def test_labels_warped_to_a_finer_grid_are_smooth_and_gain_no_value(seed):
    coarse_grid = Grid.from_center((24, 24, 14), (3, 3, 5))
    fine_grid = Grid.from_center((70, 70, 70), 0.9)
    rotation = sample_affine(np.random.default_rng(seed), np.zeros(3), 30, 1)
    x, y, z = ConeBeamGeometry(np.zeros(3), 0, 0).compute_center_offsets(coarse_grid, CPU)
    hemispheres = (x * x + y * y + z * z < 24**2) * torch.where(x + y / 2 > 0, 2, 9)
    labels = Volume(hemispheres.short().view(1, 1, *coarse_grid.shape), coarse_grid)

    smoothed = warp_labels(Field.from_linear(rotation, fine_grid, torch.empty(1)), labels).data
    nearest = resample_labels(labels, fine_grid.apply_affine(rotation)).data
    assert smoothed.unique().tolist() == [0, 2, 9]
    assert count_boundary_faces(smoothed) < 0.9 * count_boundary_faces(nearest)
    for value in (2, 9):
        assert ndimage.label(smoothed[0, 0] == value)[1] == 1
        assert int((smoothed == value).sum()) == pytest.approx(int((nearest == value).sum()), rel=0.03)


def test_smoothing_preserves_single_voxel_labels_and_labels_at_the_grid_boundary():
    coarse_grid = Grid.from_center((8, 9, 10), (3, 3, 5))
    labels = torch.zeros(1, 1, *coarse_grid.shape, dtype=torch.int16)
    labels[..., :3] = 3
    labels[..., 4, 4, 6] = 8
    labels[..., 3, 3, 1] = 1
    identity = Field.from_linear(np.eye(4), coarse_grid.resize((24, 27, 50)), labels)
    smoothed = warp_labels(identity, Volume(labels, coarse_grid)).data
    assert (smoothed[..., :15] > 0).all()
    assert (smoothed[..., 15:] != 3).all()
    assert [int((smoothed == value).sum()) for value in (8, 1)] == pytest.approx([45, 45], abs=10)
