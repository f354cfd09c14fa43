"""Checks that a label value denotes the same structure in all label maps that are fused."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import combinations

import torch
from torch import Tensor

from ctreg.errors import InputError
from ctreg.geometry.volume import Volume
from ctreg.registration.preprocessing.case import Segmentation
from ctreg_rcn.fusion import PropagatedLabels
from ctreg_rcn.organ_selection import ScanOrgans

MIN_SAME_STRUCTURE_DICE = 0.5
MIN_SWAPPED_DICE = 0.25
MAX_SAMPLED_VOXELS = 2**21
MIN_OVERLAP_VOXELS = 20
RENUMBERING_HINT = "a value must mean the same structure in every label map, so renumber one"


@dataclass
class OrganNumbering:
    """The label values of the segmentation network's organs in the label maps added so far.

    Attributes:
        values: By organ name, its label value and the name of the first label map that has it.
    """

    values: dict[str, tuple[int, str]] = field(default_factory=dict)

    def add_labels(self, name: str, labels: Volume, segmentation: Segmentation | None) -> None:
        """Record the organ values of a label map. This needs no registration.

        Args:
            name: The name of the label map in messages.
            labels: The label map.
            segmentation: The organs that the network segmented in the same scan; None records nothing.

        Raises:
            InputError: If an earlier map gives one of these organs another value, or one of these values another organ.
        """
        if segmentation is None:
            return
        labels = labels.to(segmentation.probabilities.data.device)
        organ_values = ScanOrgans(labels, segmentation).identify_labels({})
        for organ, value in organ_values.items():
            for other_organ, (other_value, other_name) in self.values.items():
                if (organ == other_organ) != (value == other_value):
                    raise InputError(
                        f"{name} labels the {organ} as {value}, but {other_name} labels the {other_organ} as "
                        f"{other_value}; {RENUMBERING_HINT}"
                    )
        self.values = {organ: (value, name) for organ, value in organ_values.items()} | self.values


def _subsample_labels(atlas: PropagatedLabels) -> PropagatedLabels:
    """Return `atlas` at no more than `MAX_SAMPLED_VOXELS` voxels, as flat tensors."""
    stride = 1
    while atlas.labels.numel() > MAX_SAMPLED_VOXELS * stride**3:
        stride += 1
    labels, fov_mask = (
        data[..., ::stride, ::stride, ::stride].flatten().cpu() for data in (atlas.labels, atlas.fov_mask)
    )
    return PropagatedLabels(labels, fov_mask, atlas.values)


def _count_values(data: Tensor) -> dict[int, int]:
    values, counts = torch.unique(data, return_counts=True)
    return dict(zip(values.tolist(), counts.tolist(), strict=True))


def _compute_cross_dice(first: PropagatedLabels, second: PropagatedLabels) -> dict[tuple[int, int], float]:
    """Return the Dice of each overlapping pair of a `first` and a `second` label in their common field of view."""
    mask = first.fov_mask & second.fov_mask & ((first.labels > 0) | (second.labels > 0))
    first_labels, second_labels = first.labels[mask].long(), second.labels[mask].long()
    first_counts, second_counts = _count_values(first_labels), _count_values(second_labels)
    dice = {}
    for packed_values, count in _count_values(first_labels << 32 | second_labels).items():
        first_value, second_value = divmod(packed_values, 2**32)
        if first_value and second_value and count >= MIN_OVERLAP_VOXELS:
            dice[first_value, second_value] = 2 * count / (first_counts[first_value] + second_counts[second_value])
    return dice


def _is_renumbered(
    first_value: int,
    second_value: int,
    dice: Mapping[tuple[int, int], float],
    first_values: Collection[int],
    second_values: Collection[int],
) -> bool:
    """Return whether no misregistration explains that `first_value` of one map coincides with `second_value`."""
    is_swapped = dice.get((second_value, first_value), 0) > MIN_SWAPPED_DICE
    return is_swapped or (first_value not in second_values and second_value not in first_values)


def compare_numbering(atlases: Mapping[str, PropagatedLabels]) -> Iterator[str]:
    """Yield a warning for each pair of `atlases`, given by name, in which different label values coincide.

    Adjacent structures such as vertebrae also coincide when a registration is off by one, so that case only warns.

    Raises:
        InputError: If two values are swapped, or each of two coinciding values exists in only one of the maps.
    """
    subsampled = {name: _subsample_labels(atlas) for name, atlas in atlases.items()}
    for (first_name, first), (second_name, second) in combinations(subsampled.items(), 2):
        dice = _compute_cross_dice(first, second)
        conflicts = []
        for (first_value, second_value), pair_dice in dice.items():
            same_value_dice = max(dice.get((first_value, first_value), 0), dice.get((second_value, second_value), 0))
            if first_value == second_value or pair_dice <= max(MIN_SAME_STRUCTURE_DICE, same_value_dice):
                continue
            conflict = f"label {first_value} of {first_name} coincides with label {second_value} of {second_name}"
            if _is_renumbered(first_value, second_value, dice, first.values, second.values):
                raise InputError(f"{conflict} (Dice {pair_dice:.2f}); {RENUMBERING_HINT}")
            conflicts.append(conflict)
        if conflicts:
            yield (
                f"After registration, {'; '.join(conflicts)}. These labels are numbered differently or "
                "misregistered; review them."
            )
