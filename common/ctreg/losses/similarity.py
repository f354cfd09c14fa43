"""Image similarity losses."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

from monai.losses import LocalNormalizedCrossCorrelationLoss
from torch import Tensor, cat, ones_like
from torch.autograd import Function
from torch.autograd.function import FunctionCtx

from ctreg.distributed import all_reduce_sum
from ctreg.ops.filters import compute_box_sum

LocalSimilarity = Callable[[Tensor, Tensor, Tensor], Tensor]
"""A loss of the warped image, the fixed image and the voxel weights."""

VARIANCE_FLOOR = 1e-5
"""Above float32's rounding error. With a lower value, the loss in a constant region leaves [-1, 0]."""


class _BoxSum(Function):
    """A box sum whose backward pass is the same filter, so that autograd stores no shifted slices."""

    @staticmethod
    def forward(ctx: FunctionCtx, data: Tensor, width: int) -> Tensor:
        ctx.width = width  # type: ignore[attr-defined]
        return compute_box_sum(data, width)

    @staticmethod
    def backward(ctx: FunctionCtx, *gradients: Tensor) -> tuple[Tensor, None]:
        return compute_box_sum(gradients[0], ctx.width), None  # type: ignore[attr-defined]


def _compute_weighted_mean(values: Tensor, weight: Tensor) -> Tensor:
    return all_reduce_sum((values * weight).sum()) / all_reduce_sum(weight.sum()).clamp(min=1)


@dataclass(frozen=True)
class MonaiLocalCorrelationLoss:
    """A weighted mean of MONAI's `LocalNormalizedCrossCorrelationLoss`.

    MONAI's loss takes no mask, so the images are made equal where the weight is 0, which gives no gradient there.

    Attributes:
        kernel_size: the window's width, in voxels.
    """

    kernel_size: int = 9

    @cached_property
    def loss(self) -> LocalNormalizedCrossCorrelationLoss:
        """MONAI's loss, without reduction."""
        min_variance = VARIANCE_FLOOR * self.kernel_size**3  # MONAI's variances are sums over the window.
        return LocalNormalizedCrossCorrelationLoss(
            kernel_size=self.kernel_size, reduction="none", smooth_dr=min_variance
        )

    def __call__(self, pred: Tensor, target: Tensor, weight: Tensor) -> Tensor:
        """Compute the loss, from -1 to 0.

        Args:
            pred: the warped image, (B, 1, X, Y, Z) in [0, 1].
            target: the fixed image, with the same shape and range.
            weight: the voxel weights, with the same shape and range.
        """
        return _compute_weighted_mean(self.loss(target.lerp(pred, weight), target).clamp(min=-1), weight)


@dataclass(frozen=True)
class MaskedLocalCorrelationLoss:
    """Local normalized cross-correlation whose windows exclude voxels of weight 0.

    It equals MONAI's loss wherever a window is complete, is over twice as fast, and can be captured in a CUDA graph.

    Attributes:
        kernel_size: the window's width, in voxels.
    """

    kernel_size: int = 9

    def __call__(self, pred: Tensor, target: Tensor, weight: Tensor | None = None) -> Tensor:
        """Compute the loss, from -1 to 0.

        Args:
            pred: the warped image, (B, 1, X, Y, Z) in [0, 1].
            target: the fixed image, with the same shape and range.
            weight: the voxel weights, with the same shape and range; None is 1 everywhere.
        """
        weight = ones_like(target) if weight is None else weight
        target_terms = cat([weight, weight * target, weight * target * target], dim=1)
        weight_sum, target_sum, target_square_sum = compute_box_sum(target_terms, self.kernel_size).chunk(3, dim=1)
        weighted_pred = weight * pred
        pred_terms = cat([weighted_pred, weighted_pred * pred, weighted_pred * target], dim=1)
        pred_sum, pred_square_sum, product_sum = _BoxSum.apply(pred_terms, self.kernel_size).chunk(3, dim=1)
        weight_sum = weight_sum.clamp(min=1e-3)
        min_variance = VARIANCE_FLOOR * weight_sum
        covariance = product_sum - target_sum * pred_sum / weight_sum
        target_variance = (target_square_sum - target_sum * target_sum / weight_sum).maximum(min_variance)
        pred_variance = (pred_square_sum - pred_sum * pred_sum / weight_sum).maximum(min_variance)
        squared_correlation = covariance**2 / (target_variance * pred_variance)
        return -_compute_weighted_mean(squared_correlation.clamp(max=1), weight)


def compute_correlation_loss(pred: Tensor, target: Tensor) -> Tensor:
    """Compute 1 minus the Pearson correlation of `pred` and `target`, (B, C, ...), per item and channel.

    The result is the mean over the channels in which `target` is not constant.
    """
    centered_pred, centered_target = (
        image.flatten(2) - image.flatten(2).mean(2, keepdim=True) for image in (pred, target)
    )
    variance = (centered_target * centered_target).mean(2)
    pred_variance = (centered_pred * centered_pred).mean(2)
    correlation = (centered_pred * centered_target).mean(2) / (pred_variance * variance + 1e-14).sqrt()
    has_variance = variance > 0
    return all_reduce_sum(((1 - correlation) * has_variance).sum()) / all_reduce_sum(has_variance.sum()).clamp(min=1)
