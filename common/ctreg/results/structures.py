"""The entries of `structures` in metrics.json: one for each label value and each structure of either scan."""

from typing import Annotated, Literal

from ctreg.results.dose import DoseComparison
from ctreg.results.record import Record, declare_json_key

type Side = Literal["fixed", "moving"]


class OverlapScores(Record):
    """The agreement of two masks inside the common field of view. A score is None if a mask is empty there.

    Attributes:
        dice: the Dice coefficient.
        mean_distance_mm: the mean symmetric surface distance.
        hd95_mm: the 95th percentile Hausdorff distance.
        hausdorff_mm: the Hausdorff distance.
    """

    dice: float | None = None
    mean_distance_mm: float | None = None
    hd95_mm: float | None = None
    hausdorff_mm: float | None = None


class UncertaintyStatistics(Record):
    """The 95 % error bound on a structure's surface, in mm.

    Attributes:
        mean: its mean over the whole surface.
        p95: its 95th percentile over the whole surface.
        mean_in_fov: its mean inside the common field of view; None if no part of the surface lies there.
    """

    mean: float
    p95: float
    mean_in_fov: Annotated[float | None, declare_json_key("shown")] = None


class RatioOutsidePtv(Record):
    """The ratio of a structure's volume outside its PTV: as planned (`before`), and in the fraction (`after`)."""

    before: float
    after: float | None


class StructurePosition(Record):
    """Where a structure of the plan lay in a fraction. A value is None if too little of the structure was imaged.

    Attributes:
        shift_lps: the displacement of the imaged part's centroid from its planned position in the room, in mm.
        shift_mm: the length of `shift_lps`.
        eroded_ratio: the ratio of its imaged soft tissue that now has the density of lung or gas.
        target_kind: `clinical` for a GTV, CTV or ITV, `planning` for a PTV, and None for any other structure.
        ptv_name: the enclosing PTV; set only if there is one, like `ratio_outside_ptv`.
    """

    shift_lps: list[float] | None = None
    shift_mm: float | None = None
    eroded_ratio: Annotated[float | None, declare_json_key("eroded")] = None
    target_kind: Annotated[str | None, declare_json_key("target")] = None
    ptv_name: Annotated[str | None, declare_json_key("ptv")] = None
    ratio_outside_ptv: Annotated[RatioOutsidePtv | None, declare_json_key("outside_ptv")] = None


class StructureGeometry(Record):
    """A label or structure, and its change in volume.

    Attributes:
        name: the ROI name, or `label N`.
        side: the scan that it was drawn on.
        roi_number: the DICOM ROI Number; not set for a label, like `color` and `is_rigid`.
        color: the RGB display colour, from 0 to 255.
        is_rigid: whether it was propagated by the rigid registration alone.
        ratio_outside_fov: the ratio of its volume outside the common field of view.
        uncertainty_mm: set if the registration has an uncertainty.
        volume_ml: its volume as drawn; set if it has closed contours.
        volume_change: the relative change, from the Jacobian; None if too little of it was imaged.
        tissue_volume_change: for a rigid structure, the relative change of the tissue inside it.
    """

    name: str
    side: Side = "fixed"
    roi_number: Annotated[int | None, declare_json_key("number")] = None
    color: Annotated[list[int] | None, declare_json_key("colour")] = None
    is_rigid: Annotated[bool, declare_json_key("rigid")] = False
    ratio_outside_fov: Annotated[float, declare_json_key("outside_view")] = 0.0
    uncertainty_mm: UncertaintyStatistics | None = None
    volume_ml: float | None = None
    volume_change: float | None = None
    tissue_volume_change: float | None = None


class StructureRecord(StructurePosition, OverlapScores, StructureGeometry):
    """All measurements of one label or structure. The JSON object is flat, so it inherits its groups of fields.

    The `OverlapScores` are set if the other scan has the same label or structure, and the `StructurePosition` if it
    belongs to the plan of a fraction.

    Attributes:
        counterpart_name: the corresponding structure of the other scan.
        linear_overlap: the overlap after the linear stage alone.
        doses: its dose statistics, by the scan that the dose belongs to.
        is_guiding: whether it guided the registration, so that its scores are no independent check.
        is_propagated_only: whether it is a label that a registration of label shapes did not use.
    """

    counterpart_name: Annotated[str | None, declare_json_key("twin")] = None
    linear_overlap: Annotated[OverlapScores | None, declare_json_key("linear")] = None
    doses: Annotated[dict[Side, DoseComparison], declare_json_key("dose")] = {}
    is_guiding: Annotated[bool, declare_json_key("steered")] = False
    is_propagated_only: Annotated[bool, declare_json_key("carried_only")] = False
