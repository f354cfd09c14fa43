"""The result of a bundle's preprocessing."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch

from ctreg.data.case import PatientMode
from ctreg.geometry.transform import FieldsOfView
from ctreg.geometry.volume import Volume
from ctreg.registration.pair import ImagePair
from ctreg.threads import locked_cached_property


@dataclass(frozen=True)
class Segmentation:
    """The organs that a bundle segmented in one scan.

    Attributes:
        probabilities: one channel for each entry of `label_values`, from 0 to 1.
        label_values: each organ's value in a label map, by name.
        mean_uncertainty: the mean probability, from 0 to 1, that a segmented voxel belongs to another class.
        segmented_ml: the segmented volume, before any correction by the scan's label map.
    """

    probabilities: Volume
    label_values: Mapping[str, int]
    mean_uncertainty: float = 0.0
    segmented_ml: float = 0.0

    @property
    def names(self) -> list[str]:
        """The organs' names, in channel order."""
        return list(self.label_values)

    def to_label_map(self) -> Volume:
        """Label each voxel with the value of its most probable organ, or 0 for the background."""
        foreground = self.probabilities.data
        background = 1 - foreground.sum(1, keepdim=True)
        class_indices = torch.cat([background, foreground], dim=1).max(1, keepdim=True).indices
        values = torch.tensor([0, *self.label_values.values()], device=foreground.device)
        dtype = torch.int16 if values.max() < 2**15 else torch.int32
        return self.probabilities.with_data(values[class_indices].to(dtype))


@dataclass(frozen=True)
class PreprocessedCase:
    """A case after a bundle's preprocessing. Tuples hold the fixed scan's entry, then the moving scan's.

    Attributes:
        pair: the input of the first stage.
        fields_of_view: the FOV of each scan.
        compute_masks: computes `masks` on first use. It must be picklable.
        mask_names: the name of each channel of `masks`.
        notes: messages for the user about how the case was treated.
        guiding_label_count: how many of the first masks are the user's labels, which then guide the registration.
        unpaired_count: the number of structures that only one scan has.
        corrected_pair: the pair after the last stage, with corrected intensities and the stages' outputs in its
            context. The pipeline sets it.
        segmentations: the organs that the bundle segmented.
        matched_labels: if masks are registered, the values of each label map that were used. The other labels are
            only propagated.
        patient_mode: the mode that the preprocessor selected; None in a bundle that has only the intra-patient one.
    """

    pair: ImagePair
    fields_of_view: FieldsOfView
    compute_masks: Callable[[], ImagePair]
    mask_names: Sequence[str]
    notes: Sequence[str] = ()
    guiding_label_count: int = 0
    unpaired_count: int = 0
    corrected_pair: ImagePair | None = None
    segmentations: tuple[Segmentation | None, Segmentation | None] = (None, None)
    matched_labels: tuple[set[int], set[int]] | None = None
    patient_mode: PatientMode | None = None

    @locked_cached_property
    def masks(self) -> ImagePair:
        """The structures that the bundle segmented or registered, on which each step's Dice is measured."""
        return self.compute_masks()

    def swap_sides(self) -> PreprocessedCase:
        """Exchange fixed and moving."""
        return replace(
            self,
            pair=self.pair.swap_sides(),
            fields_of_view=self.fields_of_view.swap_sides(),
            compute_masks=partial(ImagePair.swap_sides, self.masks),
            corrected_pair=self.corrected_pair and self.corrected_pair.swap_sides(),
            segmentations=self.segmentations[::-1],
            matched_labels=self.matched_labels and self.matched_labels[::-1],
        )
