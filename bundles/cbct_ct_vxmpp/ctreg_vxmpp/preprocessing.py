"""Preprocessing of a CT and a CBCT for the stages of the thorax bundle."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch

from ctreg.data.case import Case
from ctreg.geometry.transform import FieldsOfView
from ctreg.geometry.volume import Volume
from ctreg.io.checkpoint import Checkpoint
from ctreg.radiotherapy.region_masks import compute_registration_mask
from ctreg.registration.pair import ImagePair, append_fov
from ctreg.registration.preprocessing.case import PreprocessedCase
from ctreg.registration.preprocessing.scans import create_image_pair, to_hu_volume
from ctreg.threads import map_parallel
from ctreg.transforms.masks import segment_body_and_lungs
from ctreg_vxmpp.constraints import create_user_constraints, describe_user_constraints

MASK_SPACING_MM = 3.0
MASK_NAMES = ("body", "lungs")


def _compute_masks(pair: ImagePair, window_hu: Sequence[float]) -> ImagePair:
    """Segment the `MASK_NAMES` in both scans of `pair`."""

    def segment_scan(scan: Volume) -> Volume:
        fov = scan.data[:, -1:]
        masks = segment_body_and_lungs(to_hu_volume(scan, window_hu), fov > 0.5)
        return scan.with_data(append_fov(torch.cat(masks, dim=1), fov))

    coarse = pair.get_pyramid_level(MASK_SPACING_MM)
    return ImagePair(*map_parallel(segment_scan, (coarse.fixed, coarse.moving)))


@dataclass(frozen=True)
class ScanPreprocessor:
    """Windows and resamples both scans, and provides the body and lung masks that each step is scored by.

    Attributes:
        weights: The checkpoint that defines the window.
        spacing_mm: The isotropic spacing of the result, unless the network's finest pass has a smaller one.
    """

    weights: Checkpoint
    spacing_mm: float = 2.0

    def __call__(self, case: Case) -> PreprocessedCase:
        """Preprocess `case`, with its constraints and its `--region` and `--exclude` masks."""
        scans = (case.fixed, case.moving)
        window_hu = self.weights.settings["window_hu"]
        spacing_mm = min(self.spacing_mm, *self.weights.settings["passes_mm"])
        pair = replace(create_image_pair(scans, spacing_mm, window_hu), initial_transform=case.initial_transform)
        pair = pair.with_context(user_constraints=create_user_constraints(case))
        fields_of_view = FieldsOfView(*(scan.get_hu_and_fov(spacing_mm)[1] for scan in scans))
        compute_masks = partial(_compute_masks, pair, window_hu)
        notes = list(describe_user_constraints(case))

        mask_options = []
        if case.fixed.region or case.moving.region:
            mask_options.append("--region")
        if case.fixed.exclude or case.moving.exclude:
            mask_options.append("--exclude")
        if mask_options:
            pair = pair.apply_masks(
                compute_registration_mask(case.fixed, pair.fixed), compute_registration_mask(case.moving, pair.moving)
            )
            notes.append(
                f"{' and '.join(mask_options)} limited the registration and the verdict; nothing was measured "
                "elsewhere."
            )
        return PreprocessedCase(pair, fields_of_view, compute_masks, MASK_NAMES, notes)
