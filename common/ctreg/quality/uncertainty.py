"""The 95 % error bound of a registration: quantile regression on its features, fitted to simulated pairs."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import torch
from torch import Tensor, nn

from ctreg.geometry.volume import Volume
from ctreg.ops.filters import upsample
from ctreg.quality.uncertainty_features import UncertaintyFeatures
from ctreg.registration.pair import ImagePair
from ctreg.registration.steps import Step
from ctreg.storage.digest import compute_checksum

COVERAGE = 0.95
QUANTILES = (0.5, 0.8, COVERAGE)
"""The last is the error bound. Fitting the others too extracts information from the points below that bound."""

HIDDEN_WIDTH = 24
CONTEXT_WIDTH = 4
UNCERTAINTY_RANGE_MM = (0.25, 100.0)
MIN_CHANGED_TISSUE_UNCERTAINTY_MM = 10.0
"""Tissue without a correspondence has no true position, so no simulation can calibrate its error."""

VOXELS_PER_CHUNK = 2**15


class ErrorModel(nn.Module):
    """A multilayer perceptron from a point's features to the quantiles of its registration error.

    Args:
        local_feature_count: the channels of `FeatureMaps.local`.
        context_feature_count: the channels of `FeatureMaps.context`.
    """

    def __init__(self, local_feature_count: int, context_feature_count: int) -> None:
        super().__init__()
        self.context = nn.Sequential(
            nn.Linear(context_feature_count, HIDDEN_WIDTH), nn.ReLU(True), nn.Linear(HIDDEN_WIDTH, CONTEXT_WIDTH)
        )
        self.head = nn.Sequential(
            nn.Linear(local_feature_count + CONTEXT_WIDTH, HIDDEN_WIDTH),
            nn.ReLU(True),
            nn.Linear(HIDDEN_WIDTH, HIDDEN_WIDTH),
            nn.ReLU(True),
            nn.Linear(HIDDEN_WIDTH, len(QUANTILES)),
        )

    def forward(self, local: Tensor, context: Tensor) -> Tensor:
        """Map the features `local` and `context`, each (N, C), to the logarithms (N, 3) of `QUANTILES` in mm."""
        return self.head(torch.cat([local, self.context(context)], dim=1))


def _apply_voxelwise(layers: nn.Module, channels: Tensor) -> Tensor:
    """Apply `layers` to the feature vector of each voxel of `channels` (1, C, X, Y, Z)."""
    chunks = channels[0].flatten(1).split(VOXELS_PER_CHUNK, dim=1)
    return torch.cat([layers(chunk.T).T for chunk in chunks], dim=1).view(1, -1, *channels.shape[2:])


@dataclass(frozen=True)
class UncertaintyEstimator:
    """Estimates the distance from each mapped point within which the true point lies with a probability of 95 %.

    Attributes:
        path: the state dict of the calibrated `ErrorModel`.
        features: computes the model's input.
        checksum: the checksum of that file, which identifies the model in a result's provenance.
    """

    path: str | Path = field(repr=False)
    features: UncertaintyFeatures = UncertaintyFeatures()
    checksum: str = field(init=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "checksum", compute_checksum(Path(self.path)))

    @cached_property
    def model(self) -> ErrorModel:
        """The model, loaded on first use without advancing the global random state."""
        weights = torch.load(self.path, map_location="cpu", weights_only=True)
        local_feature_count = weights["head.0.weight"].shape[1] - CONTEXT_WIDTH
        with torch.random.fork_rng(devices=[]):
            model = ErrorModel(local_feature_count, weights["context.0.weight"].shape[1])
        model.load_state_dict(weights)
        return model

    def __call__(self, pair: ImagePair, steps: Sequence[Step]) -> Volume:
        """Return the error bound in mm, in the fixed frame, of the last of the `steps` that registered `pair`."""
        features = self.features(pair, steps)
        model = self.model.to(features.local.data.device)
        context = upsample(_apply_voxelwise(model.context, features.context.data))
        bound_mm = _apply_voxelwise(model.head, torch.cat([features.local.data, context], dim=1))[:, -1:].exp()
        bound_mm = bound_mm.maximum(MIN_CHANGED_TISSUE_UNCERTAINTY_MM * features.change_weight)
        return features.local.with_data(bound_mm.clamp_(*UNCERTAINTY_RANGE_MM))
