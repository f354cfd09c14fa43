"""Lung that turned solid, which a propagated lung contour still encloses."""

import torch

from ctreg.data.scan import Scan
from ctreg.geometry.volume import Volume
from ctreg.quality.surface_uncertainty import MAX_LABEL_COUNT
from ctreg.quality.verdict import format_list
from ctreg.radiotherapy.rasterization import get_roi_masks
from ctreg.registration.change_detection import CORE_SPACING_MM, FINE_SPACING_MM
from ctreg.registration.changed_tissue import ChangedTissue
from ctreg.tissue import TISSUE_THRESHOLD_HU
from ctreg.transforms.labels import compute_label_boxes, get_label_values

MIN_SOLID_ML = 10
MIN_AERATED_RATIO = 0.5
"""A structure is lung if more than this ratio of it is aerated on the fixed scan, which the body's outline is not."""


def _list_masks(scan: Scan) -> dict[str, Volume]:
    """Return the partial-volume mask of each structure and label of `scan`, by name."""
    roi_masks = get_roi_masks(scan)
    masks = {structure.name: roi_masks[structure.number] for structure in scan.structures if structure.contours}
    if labels := scan.labels:
        for value, box in compute_label_boxes(labels, sorted(get_label_values(labels))[:MAX_LABEL_COUNT]).items():
            masks[f"label {value}"] = Volume(labels.crop(box).data == value, box)
    return masks


def describe_solid_lung(scan: Scan, changed_tissue: ChangedTissue) -> list[str]:
    """Return a warning that names the lung structures and labels of `scan` in which `changed_tissue` became denser."""
    is_denser = torch.tensor([False, *(region.change_hu > 0 for region in changed_tissue.regions)])
    solid = changed_tissue.region_labels.with_data(is_denser[changed_tissue.region_labels.data.cpu().long()])
    if solid.volume_ml < MIN_SOLID_ML or not (scan.structures or scan.labels):
        return []
    hu = scan.get_hu_and_fov(FINE_SPACING_MM)[0].to("cpu")
    aerated = hu.with_data(hu.data < TISSUE_THRESHOLD_HU).resample_to(hu.grid.to_canonical_isotropic(CORE_SPACING_MM))
    entries = []
    for name, mask in _list_masks(scan).items():
        inside = mask.to("cpu").resample_to(solid.grid, padding="zeros").data
        solid_ml = solid.with_data(inside * solid.data).volume_ml
        if solid_ml < MIN_SOLID_ML:
            continue
        weight = mask.to("cpu").resample_to(aerated.grid, padding="zeros").data
        if (weight * aerated.data).sum() > MIN_AERATED_RATIO * weight.sum():
            entries.append(f"{name} ({solid_ml:.0f} ml)")
    if not entries:
        return []
    return [
        f"Propagated contours include lung that is now solid or fluid: {format_list(entries, 8)}. Their volumes and "
        "doses count it as lung; edit them where the report shows changed tissue."
    ]
