"""What a course keeps of each registered fraction."""

from collections.abc import Collection
from dataclasses import dataclass, field

from pydicom import Dataset

from ctreg.io.export.course import FractionInputs
from ctreg.radiotherapy.mapped_dose import MappedDose
from ctreg.radiotherapy.structure_dose import STATISTICS, is_sufficiently_imaged
from ctreg.results.course import FractionStructure
from ctreg.results.dose import DoseRanges, DoseStatistics
from ctreg.results.fraction import FractionMetrics
from ctreg.results.registration import RegistrationRecord
from ctreg.results.structures import StructureRecord


@dataclass(frozen=True)
class FractionResult:
    """One imaged fraction after its registration. It has either a `record` or an `error_message`.

    Attributes:
        inputs: its objects in the export.
        directory_name: the path of its result, relative to the course's output directory.
        record: the registration's metrics.
        error_message: why it could not be read or registered.
        is_cached: whether an earlier run registered it.
    """

    inputs: FractionInputs
    directory_name: str
    record: RegistrationRecord | None = field(default=None, repr=False)
    error_message: str | None = None
    is_cached: bool = False

    @property
    def date(self) -> str:
        """The date of its CBCT, as YYYY-MM-DD."""
        return self.inputs.cbct.stamp.iso_date

    @property
    def metrics(self) -> FractionMetrics | None:
        """Its comparison with the plan; None if it has no dose, since it was not registered or that failed."""
        return self.record.fraction_metrics if self.record else None


@dataclass(frozen=True)
class RegistrationInfo:
    """The properties of a fraction's registration that its record lacks.

    Attributes:
        dicom_reference: a reference to its DICOM registration object.
        is_deformable: whether it has a deformation.
    """

    dicom_reference: Dataset
    is_deformable: bool


@dataclass(frozen=True)
class FractionDose:
    """The dose of one fraction, which is loaded only while it is summed.

    Attributes:
        mapped_dose: on the planning CT, as if all fractions were like this one.
        registration: the registration that mapped it.
    """

    mapped_dose: MappedDose
    registration: RegistrationInfo


def _create_fraction_structure(structure: StructureRecord, is_target: bool, is_deformable: bool) -> FractionStructure:
    comparison = structure.doses["fixed"]
    assert comparison.after is not None and structure.roi_number is not None and structure.volume_ml is not None
    dose = DoseStatistics(**{name: value for name, value in comparison.after.get_fields().items() if name != "dvh"})
    # A structure that was propagated rigidly keeps its volume, but the tissue in it does not.
    volume_change = structure.tissue_volume_change if structure.is_rigid else structure.volume_change
    ratio_outside_ptv = structure.ratio_outside_ptv
    # The registration knows only the targets by type or name, so it gave one that `--targets` names an organ's limit.
    if is_target and not is_sufficiently_imaged(structure.ratio_outside_fov, is_target):
        unknown_statistics = dict.fromkeys(STATISTICS)
        dose = dose.replace(**unknown_statistics, ranges=DoseRanges(**unknown_statistics))
        volume_change = ratio_outside_ptv = None
    return FractionStructure(
        name=structure.name,
        roi_number=structure.roi_number,
        volume_ml=structure.volume_ml,
        volume_change=volume_change if is_deformable else None,
        shift_mm=structure.shift_mm,
        shift_lps=structure.shift_lps,
        ptv_name=structure.ptv_name,
        ratio_outside_ptv=ratio_outside_ptv,
        uncertainty_mm=structure.uncertainty_mm,
        ratio_outside_fov=structure.ratio_outside_fov,
        eroded_ratio=structure.eroded_ratio,
        planned_d95_gy=comparison.before.d95,
        dose=dose,
    )


def list_fraction_structures(
    record: RegistrationRecord, target_numbers: Collection[int], is_deformable: bool
) -> list[FractionStructure]:
    """Return the plan's structures that were located in a fraction, without the values that were not measured.

    Args:
        record: the fraction's registration.
        target_numbers: the ROI numbers of the course's targets, which must lie in the field of view.
        is_deformable: whether the registration has a deformation. A rigid one measures no volume change.
    """
    return [
        _create_fraction_structure(structure, structure.roi_number in target_numbers, is_deformable)
        for structure in record.structures
        if structure.side == "fixed" and structure.has_field("shift_mm")
    ]
