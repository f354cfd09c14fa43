"""Selection of the organs to register, and of each scan's source for them: its label map or the segmentation."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ctreg.errors import InputError
from ctreg.geometry.grid import Grid
from ctreg.geometry.volume import Volume
from ctreg.registration.preprocessing.case import Segmentation
from ctreg.transforms.labels import get_label_values
from ctreg.transforms.warping import resample_labels
from ctreg_rcn.organs import compute_label_box, compute_label_masks

MaskSource = int | str
"""A value of a label map, or the name of an organ that the network segmented."""

MAX_LABEL_COUNT = 32
MASK_MARGIN_MM = 16
MIN_SAME_ORGAN_DICE = 0.4
"""A label denotes a segmented organ if their Dice exceeds this."""

MIN_COVERED_RATIO = 0.3
"""A segmented organ is not registered itself if the labels that both maps have cover this ratio of it."""

MIRRORED_ORGANS = ({"left kidney", "right kidney"}, {"liver", "spleen"})
"""In a mirrored scan, the network may confuse the organs of such a pair. The quality check diagnoses that."""


@dataclass(frozen=True)
class ScanOrgans:
    """The sources of organ masks for one scan.

    Attributes:
        labels: The user's label map, or None if there is none or it must not guide the registration.
        segmentation: The organs that the network segmented, or None.
    """

    labels: Volume | None
    segmentation: Segmentation | None

    def _iterate_organ_labels(self) -> Iterator[tuple[str, Tensor]]:
        """Yield each segmented organ's name and the label values of its voxels."""
        if self.labels and self.segmentation:
            probabilities = self.segmentation.probabilities
            labels = resample_labels(self.labels, probabilities.grid).data[0, 0]
            for name, probability in zip(self.segmentation.names, probabilities.data[0], strict=True):
                yield name, labels[probability > 0.5]

    def find_covered_organs(self, values: Collection[int]) -> set[str]:
        """Return the names of the segmented organs of which the labels `values` cover over `MIN_COVERED_RATIO`."""
        return {
            name
            for name, labels in self._iterate_organ_labels()
            if torch.isin(labels, labels.new_tensor(list(values))).float().mean() > MIN_COVERED_RATIO
        }

    def identify_labels(self, network_values: Mapping[str, int]) -> dict[str, int]:
        """Identify the label value of each segmented organ that has a value to itself, in any numbering.

        Args:
            network_values: The network's label values by organ name. If the map turns out to use this numbering, it
                also identifies the organs that the network missed.

        Returns:
            The label values by organ name.
        """
        if not (self.labels and self.segmentation):
            return {}
        voxel_ratio = self.labels.grid.spacing_mm.prod() / self.segmentation.probabilities.grid.spacing_mm.prod()
        candidates = {}
        for name, labels in self._iterate_organ_labels():
            if labels.any():
                value = int(labels[labels > 0].mode().values)
                label_size = float((self.labels.data == value).count_nonzero()) * voxel_ratio
                if 2 * int((labels == value).sum()) > MIN_SAME_ORGAN_DICE * (len(labels) + label_size):
                    candidates[name] = value
        candidate_values = list(candidates.values())
        organ_values = {name: value for name, value in candidates.items() if candidate_values.count(value) == 1}
        if 2 * len(organ_values) > len(network_values) and organ_values.items() <= network_values.items():
            label_values = get_label_values(self.labels)
            return {name: value for name, value in network_values.items() if value in label_values}
        return organ_values

    def create_masks(self, sources: Sequence[MaskSource], spacing_mm: float) -> Volume:
        """Create one soft mask for each source. Where a label and a segmented organ overlap, the label has priority.

        Args:
            sources: The source of each channel.
            spacing_mm: The spacing of the result's canonical isotropic grid, which encloses all masks.
        """
        values = [source for source in sources if isinstance(source, int)]
        labels = self.labels if values else None
        segmentation = self.segmentation if len(values) < len(sources) else None
        boxes: list[Grid] = []
        if segmentation:
            boxes.append(segmentation.probabilities.grid)
        if labels:
            boxes.append(compute_label_box(labels, values))
        grid = boxes[0].extend_to_points(np.concatenate([box.corner_voxels_lps for box in boxes]))
        grid = grid.to_canonical_isotropic(spacing_mm).pad(MASK_MARGIN_MM)

        masks: dict[MaskSource, Tensor] = {}
        unlabeled = torch.tensor(1.0)
        if labels:
            cropped = labels.crop(labels.grid.crop_to_points(boxes[-1].corners_lps, margin_mm=10))
            label_masks = compute_label_masks(cropped, values, grid).data
            masks.update(zip(values, label_masks[0], strict=True))
            unlabeled = 1 - label_masks.sum(1)
        if segmentation:
            probabilities = segmentation.probabilities.resample_to(grid, padding="zeros").data[0]
            masks.update(zip(segmentation.names, probabilities * unlabeled, strict=True))
        return Volume(torch.stack([masks[source] for source in sources])[None], grid)


def check_common_values(fixed: ScanOrgans, moving: ScanOrgans, maps_name: str) -> Iterator[str]:
    """Yield a note for each label value that would register an organ to its mirror image.

    Args:
        fixed: The fixed scan's organs.
        moving: The moving scan's organs.
        maps_name: The name of the two label maps in messages.

    Raises:
        InputError: If a value denotes two different organs in the two maps that are not `MIRRORED_ORGANS`.
    """
    moving_organs = {value: organ for organ, value in moving.identify_labels({}).items()}
    for fixed_organ, value in fixed.identify_labels({}).items():
        moving_organ = moving_organs.get(value, fixed_organ)
        if moving_organ == fixed_organ:
            continue
        conflict = f"{value} is the {fixed_organ} in the fixed scan, but the {moving_organ} in the moving scan"
        if {fixed_organ, moving_organ} not in MIRRORED_ORGANS:
            raise InputError(
                f"{maps_name} are numbered differently: label {conflict}. Renumber one, or give --use_labels False"
            )
        yield f"Label {conflict}: the label maps are numbered differently, or one scan is mirrored."


def _compare_label_values(fixed: Volume, moving: Volume, maps_name: str) -> tuple[list[int], int]:
    """Return the values that both label maps have, and the number of values that only one has."""
    fixed_values, moving_values = get_label_values(fixed), get_label_values(moving)
    common_values = sorted(fixed_values & moving_values)
    if not common_values:
        raise InputError(f"{maps_name} have no label value in common")
    if len(common_values) > MAX_LABEL_COUNT:
        raise InputError(
            f"{maps_name} share {len(common_values)} labels, but at most {MAX_LABEL_COUNT} can steer the "
            "registration; see --use_labels"
        )
    return common_values, len(fixed_values ^ moving_values)


@dataclass(frozen=True)
class OrganSelection:
    """The masks to register: first the label values that both maps have, then the organs that those do not cover.

    Attributes:
        names: The name of each mask.
        sources: The source of each mask in the fixed and in the moving scan.
        common_values: The label values that both maps have.
        notes: Messages for the user. If there are common values, the first says that the labels steered.
        unpaired_count: The number of labels, or without common values of organs, that only one scan has.
    """

    names: list[str]
    sources: tuple[list[MaskSource], list[MaskSource]]
    common_values: list[int]
    notes: list[str]
    unpaired_count: int

    @classmethod
    def from_scans(
        cls, fixed: ScanOrgans, moving: ScanOrgans, network_values: Mapping[str, int], maps_name: str
    ) -> OrganSelection:
        """Select the masks that both scans can provide.

        Args:
            fixed: The fixed scan's organs.
            moving: The moving scan's organs.
            network_values: The segmentation network's label values by organ name.
            maps_name: The name of the two label maps in messages.

        Raises:
            InputError: If two label maps have no or too many common values, or are numbered differently.
        """
        common_values: list[int] = []
        covered_organs: set[str] = set()
        notes = []
        unpaired_count = 0
        if fixed.labels and moving.labels:
            common_values, unpaired_count = _compare_label_values(fixed.labels, moving.labels, maps_name)
            notes.append("The label maps steered the registration, so their Dice is not an independent check.")
            notes += check_common_values(fixed, moving, maps_name)
            covered_organs = fixed.find_covered_organs(common_values) | moving.find_covered_organs(common_values)

        sources_by_side: dict[str, dict[str, MaskSource]] = {}
        for side, organs in (("fixed", fixed), ("moving", moving)):
            organ_values = organs.identify_labels(network_values)
            covered_organs |= {name for name, value in organ_values.items() if value in common_values}
            segmented_names = organs.segmentation.names if organs.segmentation else []
            sources_by_side[side] = {name: name for name in segmented_names} | organ_values
        fixed_sources, moving_sources = sources_by_side.values()
        paired_organs = (fixed_sources.keys() & moving_sources.keys()) - covered_organs
        unpaired_organs = fixed_sources.keys() ^ moving_sources.keys()
        names = [name for name in network_values if name in paired_organs]
        if not common_values:
            unpaired_count = len(unpaired_organs)

        for side, sources in sources_by_side.items():
            if used_labels := [f"label {sources[name]} ({name})" for name in names if sources[name] != name]:
                notes.append(
                    f"In the {side} scan, these labels were registered instead of the automatically segmented organs: "
                    f"{', '.join(used_labels)}."
                )
            if not common_values:
                notes += [
                    f"No {name} was found in the {side} scan, so it was left out of the registration."
                    for name in network_values
                    if name in unpaired_organs and name not in sources
                ]
        return cls(
            names=[*(f"label {value}" for value in common_values), *names],
            sources=(
                [*common_values, *(fixed_sources[name] for name in names)],
                [*common_values, *(moving_sources[name] for name in names)],
            ),
            common_values=common_values,
            notes=notes,
            unpaired_count=unpaired_count,
        )
