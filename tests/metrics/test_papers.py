import numpy as np
import pytest
import SimpleITK as sitk
import torch
from monai.metrics import compute_average_surface_distance, compute_hausdorff_distance
from monai.metrics.regression import compute_ssim_and_cs

from ctreg.metrics.papers import compute_image_scores, compute_overlap_scores, compute_ssim_map
from ctreg.metrics.scores import compute_label_dice
from ctreg.metrics.surfaces import compute_surface_distances
from helpers import create_random_grid, create_random_volume, for_each_seed


def create_image_pair(seed):
    rng = np.random.default_rng(seed)
    grid = create_random_grid(rng)
    a = create_random_volume(rng, grid)
    return a, a.data + 0.5 * create_random_volume(rng, grid).data


@for_each_seed
def test_overlap_scores_match_itk(seed):
    a, b = create_image_pair(seed)
    scores = compute_overlap_scores(a.with_data(a.data > 0), b > 0, torch.ones_like(b, dtype=torch.bool))
    scores["dice"] = compute_label_dice((a.data > 0).int(), (b > 0).int(), [1]).mean
    itk_filter = sitk.LabelOverlapMeasuresImageFilter()
    itk_filter.Execute(*(sitk.GetImageFromArray((x[0, 0] > 0).numpy().astype(np.uint8)) for x in (b, a.data)))
    specificity = float(((a.data <= 0) & (b <= 0)).sum() / (a.data <= 0).sum())
    assert [scores[key] for key in ("dice", "iou", "sensitivity", "specificity")] == pytest.approx(
        [
            itk_filter.GetDiceCoefficient(),
            itk_filter.GetJaccardCoefficient(),
            1 - itk_filter.GetFalseNegativeError(),
            specificity,
        ],
        abs=1e-5,
    )


@for_each_seed
def test_surface_distances_match_monai_in_mm(seed):
    a, b = create_image_pair(seed)
    masks, options = (a.data > 0.3, b > 0.3), {"include_background": True, "spacing": a.grid.spacing_mm.tolist()}
    expected = [
        compute_average_surface_distance(*masks, symmetric=True, **options),
        compute_hausdorff_distance(*masks, percentile=95, **options),
        compute_hausdorff_distance(*masks, **options),
    ]
    actual = compute_surface_distances(a.with_data(masks[0]), masks[1])
    assert list(actual.values()) == pytest.approx([float(value) for value in expected], abs=1e-4)


def test_fov_boundary_is_not_a_surface():
    a, _ = create_image_pair(0)
    mask, fov_mask = a.data > 0, (torch.arange(a.grid.shape[2]) < 12).expand_as(a.data)
    assert compute_surface_distances(a.with_data(mask), mask & fov_mask, fov_mask)["hausdorff_mm"] == 0


def test_image_scores_match_their_definitions_and_monai_ssim():
    a, b = (values.sigmoid() for values in (create_image_pair(0)[0].data, create_image_pair(0)[1]))
    expected, _ = compute_ssim_and_cs(a, b, 3, [11] * 3, [1.5] * 3)
    # MONAI's window has a smaller radius.
    assert torch.allclose(compute_ssim_map(a, b)[..., 5:-5, 5:-5, 5:-5], expected, atol=5e-3)
    fov_mask = a > 0.5
    rmse, scores = float((a - b)[fov_mask].square().mean().sqrt()), compute_image_scores(a, b, fov_mask, 400)
    assert (scores["rmse_hu"], scores["psnr_db"]) == pytest.approx((400 * rmse, -20 * np.log10(rmse)), rel=1e-4)
