"""Label maps."""

import numpy as np
import torch
from scipy import ndimage

from ctreg.geometry.grid import Grid
from ctreg.geometry.volume import Volume
from ctreg.ops.filters import gaussian_blur

HISTOGRAM_BIN_COUNT = 200


def get_label_values(labels: Volume) -> set[int]:
    """Return the values that occur in `labels`, without the background value 0."""
    return set(torch.unique_consecutive(labels.data.flatten()).unique().tolist()) - {0}


def compute_label_boxes(labels: Volume, values: list[int]) -> dict[int, Grid]:
    """Compute the bounding box of each of the sorted `values` that occurs in `labels`, in one pass."""
    data = labels.data.cpu()
    ranks = torch.bucketize(data, data.new_tensor([0, *values]), out_int32=True)
    return {
        value: labels.grid.get_subgrid([bounds.start for bounds in slices], [bounds.stop for bounds in slices])
        for value, slices in zip(values, ndimage.find_objects(ranks[0, 0].numpy(), len(values)), strict=False)
        if slices is not None
    }


def smooth_labels(labels: Volume, sigma: np.ndarray) -> Volume:
    """Remove the staircase artifacts of upsampled `labels` with a Gaussian of `sigma` voxels per axis.

    Each label approximately keeps its volume, so that small structures do not vanish.
    """
    result = labels.with_data(torch.zeros_like(labels.data))
    boxes = compute_label_boxes(labels, sorted(get_label_values(labels)))
    max_score = labels.with_data(torch.zeros_like(labels.data, dtype=torch.float32))
    score_sum = labels.with_data(torch.zeros_like(max_score.data))
    for value, label_box in sorted(boxes.items(), key=lambda item: -np.prod(item[1].shape)):
        box = labels.grid.crop_to_points(label_box.corners_lps, margin_mm=2 * (sigma * label_box.spacing_mm).max())
        mask = labels.crop(box).data == value
        blurred = gaussian_blur(mask.float(), sigma.round(2))
        bins_above_threshold = blurred.histc(HISTOGRAM_BIN_COUNT, 0, 1.001).flip(0).cumsum(0) <= mask.count_nonzero()
        score = blurred * (0.5 / (1 - (bins_above_threshold.sum() + 0.5) / HISTOGRAM_BIN_COUNT).clamp(max=0.5))
        box_max_score = max_score.crop(box).data
        # Smaller structures are processed later, and take precedence.
        result.crop(box).data.masked_fill_(score > box_max_score.clamp(max=0.5), value)
        torch.maximum(box_max_score, score, out=box_max_score)
        score_sum.crop(box).data.add_(score)
    return result.with_data(result.data.masked_fill_(max_score.data <= 1 - score_sum.data, 0))
