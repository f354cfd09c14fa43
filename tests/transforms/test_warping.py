import numpy as np
import torch

from ctreg.geometry.field import Field
from ctreg.geometry.volume import Volume
from ctreg.ops.affine import create_affine
from ctreg.transforms.warping import warp_labels
from helpers import create_random_grid, for_each_seed


@for_each_seed
def test_warped_labels_are_independent_of_the_background_extent(seed):
    rng = np.random.default_rng(seed)
    grid = create_random_grid(rng)
    labels = Volume(torch.zeros(1, 1, *grid.shape, dtype=torch.int16), grid)
    labels.data[..., 3:15, 6:20, 5:18] = torch.tensor(rng.integers(1, 9, (12, 14, 13)))
    half_voxel_shift = Field.from_linear(create_affine(shift=grid.steps_mm.sum(1) / 2), grid, labels.data)
    uncropped, cropped = (
        warp_labels(half_voxel_shift, volume).data for volume in (labels, labels.crop(labels.compute_bounding_box()))
    )
    assert torch.equal(uncropped, cropped) and uncropped.unique().tolist() == list(range(9))
    assert not warp_labels(half_voxel_shift, labels.with_data(0 * labels.data)).data.any()
