"""The DICOM objects of a result."""

from dataclasses import dataclass, replace

import numpy as np
from pydicom import Dataset

from ctreg.analysis.case_result import CaseResult
from ctreg.data.attributes import create_reference
from ctreg.data.series import Series
from ctreg.geometry.fold_correction import MINIMAL_FOLD_CORRECTION
from ctreg.io.dicom.dose import WARPED_DOSE_COMMENT, create_dose_object
from ctreg.io.dicom.dose_sum import SOP_REFERENCE_GROUP
from ctreg.io.dicom.objects import SeriesStamp
from ctreg.io.dicom.registration import create_deformable_registration, create_rigid_registration
from ctreg.io.dicom.series import create_series
from ctreg.io.dicom.structures import create_structure_set
from ctreg.ops.affine import is_rigid
from ctreg.radiotherapy.propagation import Propagation
from ctreg.threads import locked_cached_property

MAX_REASON_BYTES = 700
"""The length of the verdict's reasons in a free-text attribute, which has at most 1024 bytes."""

DVF_SPACING_MM = 3.0
"""The spacing of the vectors in registration.dcm, which is finer than the 4 mm of the refinement's last field."""


@dataclass(frozen=True)
class DicomObjects:
    """One set of DICOM objects that reference each other.

    Each is None where it does not apply, unless both scans are DICOM series, and if the verdict is `fail`.

    Attributes:
        case_result: the registered case.
    """

    case_result: CaseResult

    @locked_cached_property
    def _series(self) -> tuple[Series, Series] | None:
        """The fixed and the moving series, if any object may be written."""
        fixed, moving = self.case_result.case.fixed.series, self.case_result.case.moving.series
        return (fixed, moving) if fixed and moving and self._status != "fail" else None

    @property
    def _status(self) -> str:
        return self.case_result.verdict.status

    @property
    def _verdict_text(self) -> str:
        reasons = " ".join(self.case_result.verdict.reasons).replace("\\", "/")
        truncated_reasons = reasons.encode()[:MAX_REASON_BYTES].decode(errors="ignore")
        return f"Verdict on the registration: {self._status}. {truncated_reasons}"

    def _create_stamp(self, parent_series: Series) -> SeriesStamp:
        """Return the stamp of the fraction's scan, for an object in the study of `parent_series`.

        An inter-patient result uses that of `parent_series`, so that no data of one patient appears in the other's.
        """
        fraction_series = self.case_result.fraction_scan.series
        series = fraction_series if fraction_series and self.case_result.case.is_intra_patient else parent_series
        return SeriesStamp.from_header(series.first_header)

    @locked_cached_property
    def _deformable_object(self) -> Dataset:
        assert self._series is not None
        fixed, moving = self._series
        fixed_grid = self.case_result.case.fixed.grid
        # One more vector beyond each face lets a reader interpolate up to the scan's edge.
        grid = fixed_grid.resize(np.ceil(fixed_grid.extent_mm / DVF_SPACING_MM - 1e-3)).pad(1)
        field = MINIMAL_FOLD_CORRECTION(self.case_result.registration.transform.coarse_forward, grid).output_field
        return create_deformable_registration(field, fixed, moving, self._create_stamp(fixed))

    @property
    def deformable_registration(self) -> Dataset | None:
        """The Deformable Spatial Registration object of an intra-patient case."""
        return self._deformable_object if self._series and self.case_result.case.is_intra_patient else None

    @locked_cached_property
    def rigid_registration(self) -> Dataset | None:
        """The Spatial Registration object of an intra-patient case whose linear stage is rigid."""
        fixed_to_moving = self.case_result.registration.linear_field.linear
        if not (self._series and self.case_result.case.is_intra_patient and is_rigid(fixed_to_moving)):
            return None
        fixed, moving = self._series
        return create_rigid_registration(np.linalg.inv(fixed_to_moving), fixed, moving, self._create_stamp(fixed))

    @property
    def transform_object(self) -> Dataset:
        """The object that contains the whole transform: the rigid one if no deformable stage ran."""
        if not self.case_result.registration.is_deformable and self.rigid_registration:
            return self.rigid_registration
        return self._deformable_object

    @locked_cached_property
    def deformed_ct(self) -> Series | None:
        """The deformed CT, as a series in the moving scan's study."""
        deformed_ct = self.case_result.compute_deformed_ct() if self._series else None
        if self._series is None or deformed_ct is None:
            return None
        fixed, moving = self._series
        comment = self._verdict_text
        if changed_tissue := self.case_result.changed_tissue:
            comment += f" {changed_tissue.volume_ml:.0f} ml of changed tissue has the calibrated CBCT's density."
        description = f"deformed CT ({self._status})"
        stamp = self._create_stamp(moving)
        return create_series(deformed_ct, moving.first_header, description, stamp, fixed, comment.strip())

    def create_deformed_ct_structure_set(self) -> Dataset | None:
        """Create the RT Structure Set of the fixed scan's structures on the deformed CT."""
        series, propagation = self.deformed_ct, self.case_result.onto_moving
        if series is None or not propagation.source.structures:
            return None
        structures = propagation.propagate_structures(series.grid)
        description = f"deformed CT's structures ({self._status})"
        stamp = self._create_stamp(series)
        return create_structure_set(structures, series, description, "DS", stamp, self._verdict_text)

    def create_propagated_structure_set(self, propagation: Propagation) -> Dataset | None:
        """Create the RT Structure Set of the structures of `propagation` on its target scan."""
        series = propagation.target.series
        if not (self._series and propagation.structures and series):
            return None
        direction, label_prefix = (
            ("to", "TO") if propagation.target is self.case_result.fraction_scan else ("from", "FR")
        )
        description = f"structures ({self._status}) carried {direction}"
        stamp = self._create_stamp(series)
        return create_structure_set(
            propagation.structures, series, description, label_prefix, stamp, self._verdict_text
        )

    def create_warped_dose(self, propagation: Propagation) -> Dataset | None:
        """Create the RT Dose of the warped dose of `propagation` on its target scan."""
        series = propagation.target.series
        if not (self._series and propagation.dose and series):
            return None
        references = [create_reference(self.transform_object)]
        return create_dose_object(propagation.dose, series, WARPED_DOSE_COMMENT, self._create_stamp(series), references)

    def create_fraction_dose(self) -> Dataset | None:
        """Create the RT Dose of the fraction dose on the planning CT."""
        analysis = self.case_result.fraction_analysis
        if not (self._series and analysis):
            return None
        ct = analysis.registration.case.fixed
        assert ct.dose is not None and ct.series is not None
        dose = replace(ct.dose, volume=analysis.mapped_dose.dose)
        recalculated = analysis.recalculated_dose
        if recalculated:  # It may belong to a copy of the plan, which has another UID.
            plans = [
                plan.group_dataset(SOP_REFERENCE_GROUP) for plan in recalculated.plan_references
            ] or dose.plan_references
            dose = replace(
                dose,
                plan_references=plans,
                summation_type="PLAN",
                source_references=[*recalculated.source_references, *dose.source_references],
            )
        origin = "recalculated" if recalculated else "held fixed in the room"
        comment = (
            f"As if all fractions were like this day. The dose was {origin}, and warped back. {self._verdict_text}"
        )
        stamp, references = self._create_stamp(ct.series), [create_reference(self.transform_object)]
        return create_dose_object(dose, ct.series, comment.rstrip("."), stamp, references, "dose of the day")
