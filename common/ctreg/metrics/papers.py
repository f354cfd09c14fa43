"""The metrics of both papers, by their standard definitions. docs/papers.md says where the printed ones differ."""

import torch
from monai.metrics import PSNRMetric, RMSEMetric, compute_confusion_matrix_metric
from torch import Tensor

from ctreg.geometry.volume import Volume
from ctreg.metrics.surfaces import compute_surface_distances
from ctreg.ops.filters import gaussian_blur
from ctreg.ops.slabs import compute_by_slabs

Scores = dict[str, float | None]
SSIM_RADIUS_VOXELS = 7
"""The radius of the SSIM window."""
CONFUSION_METRIC_NAMES = {"iou": "threat score", "sensitivity": "sensitivity", "specificity": "specificity"}
"""MONAI's name for each output key."""


def compute_ssim_map(a: Tensor, b: Tensor) -> Tensor:
    """Compute the SSIM at each voxel of `a` and `b`, (B, C, X, Y, Z) in [0, 1].

    The window is the standard Gaussian with a sigma of 1.5 voxels. MONAI's implementation is far slower.
    """
    blurred = [
        gaussian_blur(a, 1.5),
        gaussian_blur(b, 1.5),
        gaussian_blur((a * a).addcmul_(b, b), 1.5),
        gaussian_blur(a * b, 1.5),
    ]

    def compute_slab(rows: slice) -> Tensor:
        mean_a, mean_b, squares, product = (values[:, :, rows] for values in blurred)
        means, mean_squares = mean_a * mean_b, mean_a * mean_a + mean_b * mean_b
        return (
            (2 * means + 0.01**2)
            * (2 * (product - means) + 0.03**2)
            / ((mean_squares + 0.01**2) * (squares - mean_squares + 0.03**2))
        )

    return compute_by_slabs(compute_slab, a.shape[2:], a, b)


def compute_image_scores(fixed: Tensor, warped: Tensor, fov_mask: Tensor, window_hu: float) -> Scores:
    """Compute the RMSE, PSNR and SSIM of two images.

    Args:
        fixed: the windowed fixed image, (1, 1, X, Y, Z) in [0, 1].
        warped: the warped moving image, with the same shape and window.
        fov_mask: the voxels that are evaluated.
        window_hu: the width of the window that [0, 1] represents.
    """
    values = warped.masked_select(fov_mask)[None], fixed.masked_select(fov_mask)[None]
    return {
        "rmse_hu": window_hu * float(torch.as_tensor(RMSEMetric()(*values))),
        "psnr_db": float(torch.as_tensor(PSNRMetric(1.0)(*values))),
        "ssim": float(
            compute_ssim_map(fixed, torch.where(fov_mask, warped, fixed)).mul_(fov_mask).sum()
            / fov_mask.count_nonzero()
        ),
    }


def compute_overlap_scores(reference: Volume, prediction: Tensor, fov_mask: Tensor) -> Scores:
    """Compute the overlap metrics and the surface distances of two masks.

    Args:
        reference: the ground-truth boolean mask.
        prediction: a boolean mask on the same grid, (1, 1, X, Y, Z).
        fov_mask: the voxels that are evaluated.
    """
    reference_mask, predicted_mask = reference.data & fov_mask, prediction & fov_mask
    intersection_count, union_count = (
        (reference_mask & predicted_mask).count_nonzero(),
        (reference_mask | predicted_mask).count_nonzero(),
    )
    confusion_counts = [
        intersection_count,
        predicted_mask.count_nonzero() - intersection_count,
        fov_mask.count_nonzero() - union_count,
        reference_mask.count_nonzero() - intersection_count,
    ]
    counts = torch.stack(confusion_counts)[None, None].double()  # In MONAI's order: TP, FP, TN, FN.
    return {
        **{
            name: float(compute_confusion_matrix_metric(metric, counts))
            for name, metric in CONFUSION_METRIC_NAMES.items()
        },
        **compute_surface_distances(reference, prediction, fov_mask),
    }
