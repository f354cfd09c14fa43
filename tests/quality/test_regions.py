"""Connected regions of a quality check."""

import numpy as np
import pytest
import torch

from ctreg.geometry.grid import Grid
from ctreg.geometry.volume import Volume
from ctreg.quality.regions import describe_region, find_regions


@pytest.fixture
def regions():
    mask = torch.zeros(1, 1, 30, 20, 20, dtype=torch.bool)
    mask[..., :6, :6, :6] = mask[..., 10:20, 10:, 10:] = mask[..., 28:, :2, :2] = True
    return find_regions(Volume(mask, Grid.from_center((30, 20, 20), 4)))


def test_regions_are_labeled_by_decreasing_volume_and_small_ones_are_omitted(regions):
    assert [region.volume_ml for region in regions.records] == pytest.approx([64, 13.824])
    assert regions.records[0].center_lps == [0, 20, 20]
    assert regions.region_labels.data[0, 0, [15, 0, 29], [15, 0, 0], [15, 0, 0]].tolist() == [1, 2, 0]


def test_description_names_the_anatomical_direction_from_the_reference(regions):
    assert describe_region(regions.records[0], np.zeros(3)) == "64 ml around 0, 20, 20 mm (central)"
    assert describe_region(regions.records[0], np.array([40, 20, -40])).endswith("(right superior)")
