"""Coarse-to-fine application of the network, shared by training and inference."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from monai.inferers import Inferer
from torch import Tensor

from ctreg.geometry.field import Field
from ctreg.geometry.grid import Grid
from ctreg.geometry.volume import Volume
from ctreg.io.checkpoint import Checkpoint
from ctreg.networks.patches import PatchInference
from ctreg.registration.pair import ImagePair
from ctreg.registration.steps import Step, StepKind

MIN_SPACING_MM = 2.0
"""The spacing to which the scans are preprocessed."""


def run_passes(
    network: Callable[..., Tensor], pair: ImagePair, field: Field, region: Grid, spacings_mm: Sequence[float]
) -> Iterator[Field]:
    """Yield the field after each pass. A pass predicts the residual of the moving scan warped by the current field.

    Args:
        network: Maps the two images and the weight of their common field of view to a displacement in voxels.
        pair: The windowed scans.
        field: The initial field from fixed to moving points.
        region: The part of the fixed scan to register.
        spacings_mm: The image spacing of each pass.
    """
    levels = {spacing_mm: pair.create_level(region, spacing_mm) for spacing_mm in dict.fromkeys(spacings_mm)}
    for spacing_mm in spacings_mm:
        level = levels[spacing_mm]
        field = field.detach().resample_to(level.grid)
        warped, weight = level.warp_moving(field)
        field = field.precompose(network(torch.cat([level.fixed, warped], dim=1), weight))
        yield field


@dataclass(frozen=True)
class NetworkStage:
    """Runs the network with the spacings, volume size and patches that it was trained with.

    Attributes:
        weights: The checkpoint of a `VoxelMorph`.
        extra_pass_ratio: A network that reads normal equations works at any scale, so it makes one more pass at this
            ratio of its finest spacing, if the scans have that resolution.
    """

    weights: Checkpoint
    extra_pass_ratio: float = 0.75

    def __call__(self, pair: ImagePair, field: Field) -> Iterator[Step]:
        """Yield the field after each pass on `pair`, starting from `field` and within its grid."""
        run = self._run_on_whole_region if self.weights.settings["patching"] is None else self._run_on_patches
        for pass_field in run(pair, field):
            yield Step(pass_field, StepKind.DEFORMABLE)

    def _run_on_whole_region(self, pair: ImagePair, field: Field) -> Iterator[Field]:
        network = self.weights.network
        spacings_mm = list(self.weights.settings["passes_mm"])
        extra_spacing_mm = self.extra_pass_ratio * min(spacings_mm)
        if network.architecture["evidence"] and extra_spacing_mm >= max(pair.context.resolution_mm, MIN_SPACING_MM):
            spacings_mm.append(extra_spacing_mm)
        return run_passes(network, pair, field, field.grid, spacings_mm)

    def _run_on_patches(self, pair: ImagePair, field: Field) -> Iterator[Field]:
        settings, region = self.weights.settings, field.grid
        spacing_mm = min(settings["passes_mm"])
        network = partial(PatchInference(**settings["patching"]), self.weights.network)
        grid = Grid.from_center(settings["volume"], spacing_mm, region.center_lps, region.steps_mm / region.spacing_mm)
        for pass_field in run_passes(network, pair, field, grid, settings["passes_mm"]):
            yield pass_field.resample_to(region.to_canonical_isotropic(spacing_mm))


class PassesInferer(Inferer):
    """Runs the passes on a training batch.

    Args:
        passes_mm: The image spacing of each pass. The batch has the finest of them.
    """

    def __init__(self, passes_mm: Sequence[float]) -> None:
        self.passes_mm = passes_mm

    def __call__(self, inputs: Any, network: Callable[..., Tensor], *args: Any, **kwargs: Any) -> list[Tensor]:
        """Return the total displacement after each pass of `network`, in voxels on the grid of the batch `inputs`."""
        grid = Grid.from_center(inputs["fixed"].shape[2:], min(self.passes_mm))
        pair = ImagePair(Volume(inputs["fixed"], grid), Volume(inputs["moving"], grid))
        identity = Field.from_linear(np.eye(4), grid, inputs["fixed"])
        fields = run_passes(network, pair, identity, grid, self.passes_mm)
        return [field.resample_to(grid).deformation for field in fields]
