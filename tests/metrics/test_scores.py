import numpy as np
import torch
from pytest import approx

from ctreg.geometry.field import Field
from ctreg.geometry.grid import Grid
from ctreg.metrics.scores import compute_field_statistics, compute_label_dice
from ctreg.ops.affine import create_affine


def test_swapped_labels_overlap_only_in_the_union_dice():
    scores = compute_label_dice(torch.tensor([0, 1, 1, 5, 5, 9]), torch.tensor([0, 1, 5, 5, 0, 0]), [1, 5, 7])
    assert scores.per_label == {"1": approx(2 / 3), "5": approx(1 / 2), "7": None}
    assert (scores.mean, scores.union) == approx((7 / 12, 6 / 7))


def test_field_statistics_include_the_linear_part_and_count_nan_as_folded():
    field = Field(
        torch.zeros(1, 3, 5, 6, 7), Grid.from_center((5, 6, 7), (1, 2, 3)), create_affine(np.diag([2, 1, 1.5]))
    )
    assert {
        name: value for name, value in compute_field_statistics(field).to_json().items() if "lps" not in name
    } == approx({"folded_voxels": 0, "min_jacobian": 3, "max_jacobian": 3, "sd_log_jacobian": 0}, abs=1e-6)
    field.deformation[0, 0, 3:, 1:3, 4:6] = 0.5
    assert (
        compute_field_statistics(field).max_jacobian == 4.5
        and compute_field_statistics(field).max_jacobian_lps[0] == 0.5
    )
    field.deformation[0, 0, 2, 2, 2] = torch.nan
    assert compute_field_statistics(field).folded_voxels > 0
