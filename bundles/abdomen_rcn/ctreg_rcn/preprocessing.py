"""Preprocessing of two abdominal CTs: organ and context masks between patients, or the images within a patient."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import compress
from typing import cast

import torch

from ctreg.data.case import Case, PatientMode
from ctreg.data.scan import Scan
from ctreg.errors import InputError
from ctreg.geometry.transform import FieldsOfView, create_full_fov
from ctreg.geometry.volume import Volume
from ctreg.io.checkpoint import Checkpoint
from ctreg.ops.filters import compute_box_sum
from ctreg.registration.constraints import UserConstraints
from ctreg.registration.pair import ImagePair
from ctreg.registration.preprocessing.case import PreprocessedCase, Segmentation
from ctreg.registration.preprocessing.scans import create_image_pair
from ctreg.threads import map_parallel
from ctreg.transforms.intensity import require_hu
from ctreg.transforms.masks import compute_non_padding_mask
from ctreg_rcn.context_masks import create_context_volume
from ctreg_rcn.network import RecursiveCascades
from ctreg_rcn.organ_selection import OrganSelection, ScanOrgans
from ctreg_rcn.organs import (
    MIN_MASKED_ORGAN_RATIO,
    TISSUE_THRESHOLD,
    compute_organ_fov,
    create_registration_channels,
    crop_empty_slices,
    crop_to_tissue,
    get_windowed_image,
    is_ct,
    resample_windowed,
)
from ctreg_rcn.same_patient import SamePatientClassifier
from ctreg_rcn.segmentation_network import compute_mean_uncertainty, get_min_volumes_ml

INTRA_PATIENT_SPACING_MM = 2.0
BORDERLINE_SCORE_RATIO = 0.8
"""A same-patient score above this ratio of the classifier's threshold gives `BORDERLINE_NOTE`."""
BORDERLINE_NOTE = (
    "The scans were registered as two patients', but their same-patient score is close to the threshold. If they show "
    "one patient, give --same_patient True."
)


def _compute_fov(scan: Scan) -> Volume:
    """Exclude only the scanner's padding: a masked or clipped background was imaged, and contains no organ."""
    full_fov = create_full_fov(scan.grid)
    is_imaged = compute_non_padding_mask(scan.image)
    return full_fov if is_imaged.all() else Volume(is_imaged, scan.grid).resample_to(full_fov.grid)


def _select_channel(volume: Volume, index: int) -> Volume:
    return volume.with_data(volume.data[:, [index]])


@dataclass(frozen=True)
class _SegmentedScan:
    """One scan after segmentation.

    Attributes:
        image: The windowed image.
        segmentation: The organs, or None if the network did not run or detected none.
        has_context: Whether the scan is a CT that is not masked to its organs.
    """

    image: Volume
    segmentation: Segmentation | None
    has_context: bool


@dataclass(frozen=True)
class OrganPreprocessor:
    """Segments the organs, selects the masks to register, and selects the inter- or intra-patient mode.

    Attributes:
        weights: The checkpoint of a `RecursiveCascades`.
        use_labels: Whether the user's label maps guide the registration.
        classifier: Selects the mode unless `same_patient` does, and gives the initial rigid transform.
        wide_window_hu: The window of the images in the intra-patient mode.
        same_patient: Whether both scans show one patient, or None if the user does not know.
        spacing_mm: The spacing of the organ masks.
        context_spacing_mm: Their spacing if both scans have context and no common label guides the registration.
    """

    weights: Checkpoint
    use_labels: bool
    classifier: SamePatientClassifier
    wide_window_hu: Sequence[float]
    same_patient: bool | None = None
    spacing_mm: float = 2.0
    context_spacing_mm: float = 3.0

    def _fit_to_foreground(self, hu: Volume, organs: Volume) -> Volume:
        """Partition the foreground of a masked scan among `organs`, since its edge is more exact than theirs."""
        grid = organs.grid.to_canonical_isotropic(self.spacing_mm).pad(2 * self.spacing_mm)
        organs = organs.resample_to(grid, padding="zeros")
        background_hu = hu.data.float().nan_to_num(torch.inf).min().clamp(min=self.weights.settings["window_hu"][0])
        foreground = hu.with_data((hu.data > background_hu).float()).resample_to(organs.grid, padding="zeros").data
        dilated = organs.data + 0.01 * compute_box_sum(organs.data, 5)
        return organs.with_data(foreground * dilated / dilated.sum(1, keepdim=True).clamp(min=0.02))

    def _segment_scan(self, scan: Scan, has_both_label_maps: bool) -> _SegmentedScan:
        """Segment the organs. With both label maps, a masked scan or one that is no CT needs no segmentation."""
        organ_values = self.weights.settings["organs"]
        network = cast(RecursiveCascades, self.weights.network).finder
        image = get_windowed_image(scan, self.weights)
        tissue = image.with_data(image.data > TISSUE_THRESHOLD)
        has_tissue = bool(tissue.data.any())
        has_context = has_tissue and is_ct(scan.image)
        min_masked_ml = MIN_MASKED_ORGAN_RATIO * tissue.volume_ml
        if has_both_label_maps and scan.labels:
            has_context = has_context and scan.labels.with_data(scan.labels.data > 0).volume_ml < min_masked_ml
            if not has_context or network is None:
                return _SegmentedScan(image, None, has_context)
        require_hu(scan.image.data, scan.name)
        if network is None:
            raise InputError(
                f"the checkpoint {self.weights.path} has no organ finder (segmentation network); give both label maps"
            )
        if not has_tissue:
            return _SegmentedScan(image, None, has_context)
        organs = scan.get_cached(
            ("organs", self.weights.sha256, str(self.weights.device)),
            lambda: network.segment_organs(crop_to_tissue(image), get_min_volumes_ml(organ_values)),
        )
        if organs is None:
            return _SegmentedScan(image, None, has_context)

        mean_uncertainty, segmented_ml = compute_mean_uncertainty(organs), organs.volume_ml
        if segmented_ml > min_masked_ml:
            organs = self._fit_to_foreground(scan.image, organs)
            has_context = False
        is_detected = (organs.data.amax((0, 2, 3, 4)) > 0.5).tolist()
        detected_values = dict(compress(organ_values.items(), is_detected))
        probabilities = organs.with_data(organs.data[:, is_detected])
        segmentation = Segmentation(probabilities, detected_values, mean_uncertainty, segmented_ml)
        return _SegmentedScan(image, segmentation, has_context)

    def _select_organs(self, case: Case, segmented: Sequence[_SegmentedScan]) -> tuple[OrganSelection, list[Volume]]:
        """Return the selection, and the fixed and the moving scan's masks for it."""
        organ_values = self.weights.settings["organs"]
        fixed = ScanOrgans(case.fixed.labels if self.use_labels else None, segmented[0].segmentation)
        moving = ScanOrgans(case.moving.labels if self.use_labels else None, segmented[1].segmentation)
        for scan, organs in ((case.fixed, fixed), (case.moving, moving)):
            if not (organs.segmentation or (fixed.labels and moving.labels)):
                raise InputError(
                    f"{scan.name} shows none of these organs: {', '.join(organ_values)}. It must be an abdominal CT "
                    "in HU"
                )
        maps_name = f"{case.fixed.labels_name} and {case.moving.labels_name}"
        selection = OrganSelection.from_scans(fixed, moving, organ_values, maps_name)
        if not selection.names:
            raise InputError(f"{case.fixed.name} and {case.moving.name} show no organ in common")
        has_context = all(scan.has_context for scan in segmented)
        spacing_mm = self.context_spacing_mm if has_context and not selection.common_values else self.spacing_mm
        masks = map_parallel(
            lambda side: (fixed, moving)[side].create_masks(selection.sources[side], spacing_mm), (0, 1)
        )
        return selection, masks

    def _select_patient_mode(self, case: Case, inter_patient: PreprocessedCase, anatomy: ImagePair) -> PreprocessedCase:
        """Return `inter_patient`; or, if the scans show one patient, a copy that registers the images instead."""
        if self.same_patient is False:
            return inter_patient
        score, rigid = self.classifier(anatomy)
        if not self.same_patient and score <= self.classifier.threshold:
            if score > BORDERLINE_SCORE_RATIO * self.classifier.threshold:
                return replace(inter_patient, notes=[*inter_patient.notes, BORDERLINE_NOTE])
            return inter_patient

        organs = inter_patient.masks
        contours = [
            (_select_channel(organs.fixed, index), _select_channel(organs.moving, index))
            for index in range(inter_patient.guiding_label_count)
        ]
        pair = create_image_pair((case.fixed, case.moving), INTRA_PATIENT_SPACING_MM, self.wide_window_hu)
        pair = replace(pair, initial_transform=rigid)
        pair = pair.with_context(user_constraints=UserConstraints(contours=contours), organ_pair=organs)
        reason = "--same_patient is set" if self.same_patient else "The fine structure of the spines correlates"
        notes = [f"{reason}, so the scans were registered as one patient's: by intensity, with the bones kept rigid."]
        if contours:  # Of the notes on the masks, only the one that the labels steered still applies.
            notes.append(inter_patient.notes[0])
        return replace(inter_patient, pair=pair, notes=notes, patient_mode=PatientMode.INTRA, matched_labels=None)

    def __call__(self, case: Case) -> PreprocessedCase:
        """Preprocess `case`.

        Raises:
            InputError: If the scans have no organ or label in common, or `same_patient` is set for masked scans.
        """
        window_hu = self.weights.settings["window_hu"]
        uses_masked_ct = self.weights.settings["match"] == "masked_ct"
        scans = (case.fixed, case.moving)
        has_both_label_maps = bool(self.use_labels and case.fixed.labels and case.moving.labels)
        segmented = [self._segment_scan(scan, has_both_label_maps) for scan in scans]
        selection, organs = self._select_organs(case, segmented)
        fovs = [_compute_fov(scan) for scan in scans]
        images = [crop_empty_slices(scan.image) for scan in segmented]

        masks, masked_cts = [], []
        for side, scan in enumerate(scans):
            fov = compute_organ_fov(images[side].grid if segmented[side].has_context else scan.grid, organs[side])
            masks.append(create_registration_channels(organs[side], None, fov))
            if uses_masked_ct:
                require_hu(scan.image.data, scan.name)
                image = resample_windowed(scan.image, organs[side].grid, window_hu)
                masked_cts.append(create_registration_channels(organs[side], image.data, fov))
        fixed_values, moving_values = (
            {source for source in sources if isinstance(source, int)} for sources in selection.sources
        )
        preprocessed = PreprocessedCase(
            pair=ImagePair(*(masked_cts or masks), padding="border"),
            fields_of_view=FieldsOfView(*fovs),
            compute_masks=partial(ImagePair, *masks, padding="border"),
            mask_names=selection.names,
            notes=selection.notes,
            guiding_label_count=len(selection.common_values),
            unpaired_count=selection.unpaired_count,
            segmentations=(segmented[0].segmentation, segmented[1].segmentation),
            matched_labels=(fixed_values, moving_values),
            patient_mode=PatientMode.INTER,
        )

        if not uses_masked_ct and all(scan.has_context for scan in segmented):
            fixed_context, moving_context = map_parallel(
                lambda side: create_context_volume(images[side], window_hu, organs[side], fovs[side]), (0, 1)
            )
            if fixed_context and moving_context:
                anatomy = ImagePair(fixed_context, moving_context)
                preprocessed = replace(preprocessed, pair=preprocessed.pair.with_context(anatomy_pair=anatomy))
                return self._select_patient_mode(case, preprocessed, anatomy)
        if self.same_patient:
            raise InputError("--same_patient needs two whole CTs in HU, and weights that do not register masked CTs")
        return preprocessed
