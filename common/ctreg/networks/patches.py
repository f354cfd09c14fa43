"""Sliding-window inference on overlapping patches."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import product

import torch
from torch import Tensor


@dataclass(frozen=True)
class PatchInference:
    """Runs a network on overlapping patches, and blends their displacements.

    Attributes:
        size: the patch size per axis, in voxels.
        step: the stride between patches per axis, in voxels.
        middle: the width per axis, in voxels, of the central part of an overlap, in which neighbors are blended.
    """

    size: Sequence[int]
    step: Sequence[int]
    middle: Sequence[int]

    def iterate_windows(self, shape: Sequence[int]) -> Iterator[tuple[slice, ...]]:
        """Yield the slices of each patch in a volume of `shape`. The last patch of an axis ends at the border."""
        starts = [
            [*range(0, length - size, step), max(length - size, 0)]
            for length, size, step in zip(shape, self.size, self.step, strict=True)
        ]
        for corner in product(*starts):
            yield tuple(
                slice(start, min(start + size, length))
                for start, size, length in zip(corner, self.size, shape, strict=True)
            )

    def _compute_blend_weights(self, axis: int, window: slice, length: int, device: torch.device) -> Tensor:
        """Compute weights that are 0 in a patch's inner margins and ramp up, since a plain mean is discontinuous."""
        margin = (self.size[axis] - self.step[axis] - self.middle[axis]) / 2
        positions = torch.arange(window.stop - window.start, device=device) + 0.5
        ramp = ((positions - margin) / max(self.middle[axis], 1e-3)).clamp(0, 1)
        ones = torch.ones_like(ramp)
        return (ramp if window.start > 0 else ones) * (ramp.flip(0) if window.stop < length else ones)

    def __call__(self, network: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
        """Apply `network` to the patches of `inputs`, each (B, C, X, Y, Z), and return the blend, (B, 3, X, Y, Z)."""
        shape, device = inputs[0].shape[2:], inputs[0].device
        weighted_sum, weight_sum = inputs[0].new_zeros(len(inputs[0]), 3, *shape), inputs[0].new_zeros(shape)
        for window in self.iterate_windows(shape):
            x, y, z = (self._compute_blend_weights(axis, window[axis], shape[axis], device) for axis in range(3))
            weight = x[:, None, None] * y[:, None] * z
            index = (slice(None), slice(None), *window)
            weighted_sum[index] += weight * network(*(tensor[index] for tensor in inputs))
            weight_sum[window] += weight
        return weighted_sum / weight_sum
